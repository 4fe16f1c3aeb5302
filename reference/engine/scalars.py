"""Arithmetic with scalars that are numbers on a CPU, and 0-dim tensors where reading one would be a synchronisation.

Operators work on both. A branch does not, so the equations use `cond` and `assign_if` in place of `if`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from fastopt.core.declarations import Scalar

# Marks a function that the compiled reference records as one operation, as it does PyTorch's own.
recorded_whole: Any = wrap_torch_function(lambda first, *others, **named: (first,))


def is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def number(scalar: Any) -> Any:
    """The scalar as a Python number, if it can be read at no cost."""
    return scalar.tolist() if isinstance(scalar, Tensor) and is_on_host(scalar) else scalar


@recorded_whole
def cond(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """One of two results. On a device both are worked out, so neither function may change the other's input."""
    condition = number(condition)
    if isinstance(condition, Tensor):
        return torch.where(condition, if_true(), if_false())
    return if_true() if condition else if_false()


def assign_if(condition: Any, target: Tensor, value: Callable[[], Tensor]) -> None:
    if (result := cond(condition, value, lambda: target)) is not target:
        target.copy_(result)


def at_least(scalar: Scalar, low: float) -> Scalar:
    return scalar.clamp(min=low) if isinstance(scalar, Tensor) else max(scalar, low)


def at_most(scalar: Scalar, high: float) -> Scalar:
    return scalar.clamp(max=high) if isinstance(scalar, Tensor) else min(scalar, high)


def add_scaled(target: Tensor, tensor: Tensor, scale: Scalar) -> Tensor:
    """target += scale · tensor."""
    return target.addcmul_(tensor, scale) if isinstance(scale, Tensor) else target.add_(tensor, alpha=scale)
