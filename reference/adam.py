"""The pieces of Adam that LAMB, RAdam and RangerLars share. Nothing here waits for the device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.reference.batch import Batch, Row, Step
from fastopt.reference.precision import scalar_dtype, working_dtype


class Direction(NamedTuple):
    """The scalars in gain · m / (root_gain · √v + eps)."""

    gain: Tensor | float
    root_gain: Tensor | float
    eps: Tensor | float


class Scratch:
    """One buffer that a step's tensors use in turn. Fresh memory costs a CPU more than the arithmetic."""

    def __init__(self, batch: Batch) -> None:
        weights = batch.held["weight"]
        self.buffer = torch.empty(
            max(map(Tensor.numel, weights), default=0),
            dtype=working_dtype(weights[0].dtype) if weights else torch.float32,
            device=batch.device,
        )

    def like(self, dense: Tensor) -> Tensor:
        return self.buffer.as_strided(dense.shape, dense.stride())


def read_gradient(row: Row, weight: Tensor, factor: Tensor | float | None, l2: float, scratch: Scratch) -> Tensor:
    """factor · g + l2 · θ in the working dtype. It may be `.grad` itself, so it must not be written."""
    grad, moment = row["grad"], row["exp_avg"]
    if grad.dtype != moment.dtype:
        grad = scratch.like(moment).copy_(grad)
    if factor is not None:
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
        directions.update(zip(indices, map(Direction, *(x.to(dtype).unbind() for x in scalars))))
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
    return not flag.is_cpu or bool(flag.tolist())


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
