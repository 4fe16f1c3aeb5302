"""Reading autograd's graph and state. Its nodes are known only by the names of their classes."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils._pytree import tree_leaves


class Survey(NamedTuple):
    leaves: list[Tensor]
    checkpoints: list[Any]  # reentrant ones, whose own backward passes `autograd.grad` cannot see into
    compiled_outputs: set[tuple[Any, int]]  # the outputs of compiled regions that are used
    custom: list[Any]  # every node that runs code other than PyTorch's own, in Python or C++

    @property
    def graphed(self) -> list[Any]:
        """The nodes that replay a backward pass from `torch.cuda.make_graphed_callables`."""
        return [node for node in self.custom if type(node).__name__ == "GraphedBackward"]


def survey(roots: Iterable[Tensor | GradientEdge]) -> Survey:
    """Walk the graph behind some tensors or edges."""
    edges = (get_gradient_edge(root) if isinstance(root, Tensor) else root for root in roots)
    found, seen, pending = Survey([], [], set(), []), set(), [(edge.node, edge.output_nr) for edge in edges]
    while pending:
        node: Any
        node, output = pending.pop()
        if node is None:
            continue
        kind = type(node).__name__
        if kind == "CompiledFunctionBackward":
            found.compiled_outputs.add((node, output))
        if node not in seen:
            seen.add(node)
            if isinstance(node, BackwardCFunction) or kind == "CppFunction":
                found.custom.append(node)
            if kind == "AccumulateGrad":
                found.leaves.append(node.variable)
            elif isinstance(node, BackwardCFunction) and "Checkpoint" in kind:
                found.checkpoints.append(node)
            pending += node.next_functions
    return found


def _keeps_its_function(checkpoint: Any) -> bool:
    """PyTorch's checkpoint keeps its function under this name, and so do those that were modelled on it."""
    return callable(getattr(checkpoint, "run_function", None))


@contextmanager
def surveying_recomputations(checkpoints: Iterable[Any], report: Callable[[Survey], None]) -> Iterator[None]:
    """Report the graph that each checkpoint rebuilds, just before it runs its own backward pass through it."""
    originals = []

    def watch(node: Any) -> None:
        function = node.run_function

        def recompute(*args: Any, **kwargs: Any) -> Any:
            outputs = function(*args, **kwargs)
            inner = survey(each for each in tree_leaves(outputs) if isinstance(each, Tensor) and each.requires_grad)
            inputs = set(map(id, tree_leaves((args, kwargs))))  # leaves that the checkpoint has made for itself
            report(inner._replace(leaves=[leaf for leaf in inner.leaves if id(leaf) not in inputs]))
            for nested in filter(_keeps_its_function, inner.checkpoints):
                watch(nested)
            return outputs

        originals.append((node, function))
        node.run_function = recompute

    try:
        for node in filter(_keeps_its_function, checkpoints):
            watch(node)
        yield
    finally:
        for node, function in reversed(originals):
            node.run_function = function


def is_product_with(tensor: Tensor, factor: Tensor) -> bool:
    other = getattr(tensor.grad_fn, "_saved_other", None)
    return isinstance(other, Tensor) and other.data_ptr() == factor.data_ptr()


def current_backward_pass() -> int | None:
    """Autograd's number for the pass that is under way."""
    number = torch._C._current_graph_task_id()
    return None if number == -1 else number


class Pass:
    """The backward pass that is under way when this is made."""

    def __init__(self) -> None:
        alive = {None}
        finish = alive.clear  # autograd calls it at the end, or drops it after an error
        self._alive = weakref.ref(alive)
        torch.autograd.Variable._execution_engine.queue_callback(finish)

    @property
    def is_running(self) -> bool:
        """Whether the pass is under way, or is waiting for a pass inside it, such as a reentrant checkpoint's."""
        return bool(self._alive())


def is_batched(grad: Tensor) -> bool:
    """Whether it stands for many, as in a backward pass under `vmap` or with `is_grads_batched`."""
    return torch._C._functorch.is_legacy_batchedtensor(grad) or torch._C._functorch.is_batchedtensor(grad)


def is_transforming() -> bool:
    """Whether this runs under `torch.func` or in forward mode."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_inside_a_function() -> bool:
    """Whether this runs in a custom function's `forward`, as a reentrant checkpoint's first pass does."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def fate_of_gradient(param: Tensor) -> Literal["accumulated", "returned", "not needed"]:
    """What the backward pass that is under way does with this parameter's gradient."""
    if torch.autograd._is_checkpoint_valid():  # it was not told which gradients to work out
        return "accumulated"
    try:
        return "accumulated" if torch._C._will_engine_execute_node(get_gradient_edge(param).node) else "not needed"
    except RuntimeError:  # its answer for one of `autograd.grad`'s inputs
        return "returned"
