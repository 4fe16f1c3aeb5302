"""Adam's moments and direction (Kingma and Ba, 2015), on which the other first-order algorithms build.

https://arxiv.org/abs/1412.6980
"""

from typing import Any

import torch
from torch import Tensor

from fastopt.core.declarations import Scalar, Slot

MOMENTS = (Slot("exp_avg", moment=1), Slot("exp_avg_sq", moment=2))


def with_weight_decay(weight: Tensor, grad: Tensor, c: Any) -> Tensor:
    """The gradient to descend, as in `torch.optim`. Decoupled decay shrinks the weight, and an L2 penalty joins g."""
    if c.maximize:
        grad = -grad
    if c.weight_decay and c.decoupled_weight_decay:
        weight.mul_(1 - c.lr * c.weight_decay)
    elif c.weight_decay:
        grad = grad.add(weight, alpha=c.weight_decay)
    return grad


def update_moments(grad: Tensor, state: Any, c: Any, averaging: bool = True) -> tuple[Tensor, Tensor]:
    """m ← β₁m + (1 − β₁)g and v ← β₂v + (1 − β₂)g². Without `averaging`, all of g joins m."""
    m = state.exp_avg.mul_(c.beta1).add_(grad, alpha=1 - c.beta1 if averaging else 1)
    v = state.exp_avg_sq.mul_(c.beta2).addcmul_(grad, grad, value=1 - c.beta2)
    state.round_moments()  # with 8 bits, the step goes by what has been stored
    return m, v


def bias_corrections(step: Scalar, c: Any) -> tuple[Scalar, Scalar]:
    """c₁ = 1 − β₁ᵗ and c₂ = 1 − β₂ᵗ, which give m̂ = m / c₁ and v̂ = v / c₂."""
    return 1 - c.beta1**step, 1 - c.beta2**step


def adam_direction(
    grad: Tensor, state: Any, c: Any, *, bias_correction: bool = True, averaging: bool = True, amsgrad: bool = False
) -> Tensor:
    """Update the moments, and return m̂ / (√v̂ + ε). With `amsgrad`, v is the largest so far."""
    m, v = update_moments(grad, state, c, averaging)
    if amsgrad:
        v = torch.maximum(state.max_exp_avg_sq, v, out=state.max_exp_avg_sq)
    c1, c2 = bias_corrections(state.step, c) if bias_correction else (1.0, 1.0)
    return (m / c1).div_(v.sqrt().div_(c2**0.5).add_(c.eps))
