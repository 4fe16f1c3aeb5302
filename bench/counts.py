"""Costs that can be counted on any device: launches, bytes moved, waits and memory. None of them is a time."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_NO_LAUNCH = (
    "empty",
    "new_empty",
    "lift_fresh",
    "detach",
    "alias",
    "_record_function",
    "set_",
    "is_",
    "sym_",
    "_pin_memory",
    "record_stream",
)


@dataclass
class Counts:
    kernels: list[str] = field(default_factory=list)
    operations: list[str] = field(default_factory=list)  # PyTorch's, a `_foreach` one counted once
    collectives: list[str] = field(default_factory=list)
    reads: int = 0  # of a tensor's values by the host; each is a wait, if the tensor is on a GPU
    operand_bytes: int = 0  # that PyTorch's operations read and write, with each tensor counted once for each

    @property
    def launches(self) -> int:
        return len(self.kernels) + len(self.operations)


class _Operations(TorchDispatchMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts, self.paused = counts, False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, result = func.overloadpacket.__name__, func(*args, **(kwargs or {}))
        if self.paused or func.is_view or name.startswith(_NO_LAUNCH):
            pass
        elif name == "_local_scalar_dense":
            self.counts.reads += 1
        elif "c10d" in func.namespace:
            self.counts.collectives.append(name)
        else:
            self.counts.operations.append(name)
            self.counts.operand_bytes += _bytes_moved(func, args, kwargs or {}, result)
        return result


def _bytes_moved(func, args: tuple, kwargs: dict, result: object) -> int:
    """The least that an operation must move: it reads each input once, and writes each output once."""
    schema, name = func._schema.arguments, func.overloadpacket.__name__
    given = dict(zip((argument.name for argument in schema), args)) | kwargs
    outputs = {each.name for each in schema if each.alias_info and each.alias_info.is_write}
    if name.startswith("_fused_adam"):
        outputs.discard("grads")  # which it writes only to unscale them
    unread = {"self"} if name.removeprefix("_foreach_") in ("copy_", "fill_", "zero_") else {"out"}
    read = [value for key, value in given.items() if key not in unread]
    return _bytes_in(read) + _bytes_in([given.get(key) for key in outputs] or result)


def _bytes_in(nested: object) -> int:
    tensors = {id(each): each for each in tree_leaves(nested) if isinstance(each, torch.Tensor)}
    return sum(tensor.nbytes for tensor in tensors.values() if tensor.layout == torch.strided)


@contextmanager
def seeing_launches(report: Callable[[str], object], around: Callable = nullcontext) -> Iterator[None]:
    """Report the name of each kernel that runs, and run it in a context. One that is only being built is left out."""
    try:
        from fastopt.kernels import runtime
    except ImportError:  # without Triton there are none
        yield
        return
    launch = runtime.Launch.__call__

    def seen(own, *arguments):
        if not runtime.dry_run.is_on and own.kernel.__name__ != "_probe":
            report(own.kernel.__name__)
        with around():
            launch(own, *arguments)

    with mock.patch.object(runtime.Launch, "__call__", seen):
        yield


def count(call: Callable[[], object]) -> Counts:
    """What a call issues."""
    counts, tolist = Counts(), torch.Tensor.tolist
    operations = _Operations(counts)

    def counted_tolist(tensor):
        counts.reads += 1
        return tolist(tensor)

    # The interpreter copies a kernel's arguments, which a GPU does not.
    kernels = seeing_launches(counts.kernels.append, lambda: mock.patch.object(operations, "paused", True))
    with kernels, mock.patch.object(torch.Tensor, "tolist", counted_tolist), operations:
        call()
    return counts


class _Allocations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        old = set(map(id, _storages((args, kwargs))))
        for storage in _storages(result):
            if id(storage) not in old:
                old.add(id(storage))
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def _storages(nested: object) -> list[torch.UntypedStorage]:
    tensors = [each for each in tree_leaves(nested) if isinstance(each, torch.Tensor)]
    parts = (part for each in tensors for part in ((each._indices(), each._values()) if each.is_sparse else (each,)))
    return [part.untyped_storage() for part in parts]


def peak_bytes(call: Callable[[], object]) -> int:
    """The most memory that the tensors made during a call hold at one time."""
    with _Allocations() as allocations:
        call()
    return allocations.peak


def kept_bytes(optimizer: torch.optim.Optimizer) -> int:
    """The memory of its weights, their gradients and its state. What several tensors share counts once."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    pending = [value for param in params for value in (param, param.grad, *optimizer.state[param].values())]
    sizes = {}
    while pending:
        if hasattr(value := pending.pop(), "__tensor_flatten__"):  # a subclass that holds plain tensors
            pending += (getattr(value, name) for name in value.__tensor_flatten__()[0])
        elif isinstance(value, torch.Tensor):
            sizes[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
    return sum(sizes.values())
