"""The pieces of Adam that LAMB, RAdam and RangerLars share. Nothing here waits for the device."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.reference.batch import Batch, Row, Step
from fastopt.reference.layout import lies_like, memory_order
from fastopt.reference.precision import scalar_dtype

_ENDLESS = torch.full((), math.inf, dtype=torch.float32, device="cpu")


class Direction(NamedTuple):
    """The scalars in gain · m / (root_gain · √v + eps)."""

    gain: Tensor | float
    root_gain: Tensor | float
    eps: Tensor | float


class Scratch:
    """One buffer that a step's tensors use in turn. A CPU keeps it, as fresh memory costs more than arithmetic."""

    def __init__(self, batch: Batch, name: str = "main") -> None:
        self._size = max(map(Tensor.numel, batch.held["weight"]), default=0)
        if batch.device.type == "cpu" and batch.cache is None:
            batch.cache = {}
        self._buffers, self._name = {} if batch.cache is None else batch.cache, name

    def like(self, dense: Tensor) -> Tensor:
        buffer = self._buffers.get(self._name)
        if buffer is None:
            with torch.inference_mode(False):
                buffer = self._buffers[self._name] = torch.empty(self._size, dtype=dense.dtype, device=dense.device)
        return buffer.as_strided(dense.shape, dense.stride())


def is_on_host(tensor: Tensor) -> bool:
    """Whether reading its values is no wait."""
    return tensor.is_cpu


def number(scalar: Tensor | float) -> Any:
    return scalar.tolist() if isinstance(scalar, Tensor) and is_on_host(scalar) else scalar


def read_gradient(row: Row, weight: Tensor, factor: Tensor | float | None, l2: float, scratch: Scratch) -> Tensor:
    """factor · g + l2 · θ in the working dtype. It may be `.grad` itself, so it must not be written."""
    grad, moment = row["grad"], row["exp_avg"]
    if grad.dtype != moment.dtype:
        grad = scratch.like(moment).copy_(grad)
    if factor is not None and not (type(factor) is float and factor == 1):
        grad = torch.mul(grad, factor, out=scratch.like(moment))
    return torch.add(grad, weight, alpha=l2, out=scratch.like(moment)) if l2 else grad


def update_moments(row: Row, grad: Tensor, beta1: float, beta2: float, averaging: bool = True) -> None:
    if averaging:
        row["exp_avg"].lerp_(grad, 1 - beta1)
    else:
        row["exp_avg"].mul_(beta1).add_(grad)
    row["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)


def direction(row: Row, scalars: Direction, scratch: Scratch) -> Tensor:
    root = torch.sqrt(row["exp_avg_sq"], out=scratch.like(row["exp_avg_sq"]))
    denominator = root.mul_(scalars.root_gain).add_(scalars.eps)
    return torch.div(row["exp_avg"], denominator, out=denominator).mul_(scalars.gain)


def can_fuse(row: Row, grad: Tensor, scalars: Direction) -> bool:
    moment = row["exp_avg"]
    on_host = all(type(scalar) is float for scalar in scalars) and is_on_host(moment) and type(moment) is Tensor
    return on_host and bool(scalars.root_gain) and lies_like(grad, moment)


def add_direction_fused(target: Tensor, row: Row, grad: Tensor, beta1: float, beta2: float, scalars: Any) -> None:
    """`update_moments`, then target += `direction`, in the one pass of PyTorch's Adam for the CPU.

    An infinite step count turns its own bias corrections off.
    """
    tensors = (target, grad.data, row["exp_avg"], row["exp_avg_sq"])  # it would mark `.grad` itself as written
    lists: list[Any] = [[tensor if tensor.is_contiguous() else memory_order(tensor)] for tensor in tensors]
    lists += [[], [_ENDLESS]]
    lr, eps = -scalars.gain / scalars.root_gain, scalars.eps / scalars.root_gain
    fused_adam: Any = torch._fused_adam_
    fused_adam(*lists, lr=lr, beta1=beta1, beta2=beta2, weight_decay=0.0, eps=eps, amsgrad=False, maximize=False)


def rectified_directions(batch: Batch, settings: Sequence[Any], at_five: bool) -> list[Direction]:
    """RAdam's direction for each tensor's coming step. `at_five`: whether ρ = 5 already rectifies."""
    members: dict[tuple[float, float, float], list[int]] = {}
    for index, group in enumerate(batch.groups):
        s = settings[group]
        members.setdefault((s.beta1, s.beta2, s.eps), []).append(index)
    directions: dict[int, Direction] = {}
    for (beta1, beta2, eps), indices in members.items():
        t = torch.stack([batch.held["step"][i] for i in indices]).to(scalar_dtype(batch.device)) + 1
        correction1, correction2 = 1 - beta1**t, 1 - beta2**t
        limit = 2 / (1 - beta2) - 1
        rho = limit - 2 * t * beta2**t / correction2
        rectified = rho >= 5 if at_five else rho > 5
        rectifier = (correction2 * (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)).sqrt()
        scalars = (
            torch.where(rectified, rectifier, 1) / correction1,
            rectified.to(t.dtype),
            torch.where(rectified, eps, torch.ones_like(t)),
        )
        dtype = batch.held["exp_avg"][0].dtype
        directions.update(
            zip(indices, map(Direction, *(x.tolist() if is_on_host(x) else x.to(dtype) for x in scalars)))
        )
    return [directions[index] for index in range(len(batch.groups))]


def loss_scaling(step: Step) -> tuple[Tensor | None, Tensor | None]:
    """The factor that unscales gradients, and whether they overflowed; None where there is no scaler."""
    scale, found_inf = step.grad_scale, step.found_inf
    return (
        None if scale is None else 1 / scale.to(scalar_dtype(scale.device)),
        None if found_inf is None else found_inf != 0,
    )


def advance_counters(step: Step, skip: Tensor | None) -> None:
    for counter, advances in zip(step.counters, step.advances):
        if advances:
            counter.add_(1 if skip is None else ~skip)


def may_hold(flag: Tensor) -> bool:
    """False only where a flag can be seen to be false without a wait, which saves a CPU needless passes."""
    return not is_on_host(flag) or bool(flag.tolist())


@contextmanager
def undone_if(skip: Tensor | None, row: Row, names: Sequence[str] | None = None) -> Iterator[None]:
    """Restore the row's weight and state where `skip` holds, since branching on it would be a wait."""
    if skip is None or not may_hold(skip):
        yield
        return
    before = [(row[name], row[name].clone()) for name in names or row if name in row and name != "grad"]
    yield
    for tensor, old in before:
        torch.where(skip, old, tensor, out=tensor)
