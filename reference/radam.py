"""RAdam (Liu et al., 2020), as `torch.optim.RAdam` computes it.

https://arxiv.org/abs/1908.03265
"""

from typing import Any, NamedTuple

from torch import Tensor

from fastopt.core.declarations import STEP, Algorithm, Decay, NonNegative, Rate, Scalar
from fastopt.reference.adam import MOMENTS, bias_corrections, update_moments, with_weight_decay
from fastopt.reference.engine.scalars import add_scaled, cond


class Config(NamedTuple):
    lr: Rate
    beta1: Decay
    beta2: Decay
    eps: NonNegative
    weight_decay: NonNegative
    decoupled_weight_decay: bool
    maximize: bool


def rectified_direction(grad: Tensor, state: Any, c: Any, from_five: bool = False) -> Tensor:
    """Update the moments, and return r · m̂ · √c₂ / (√v + ε) once ρ > 5, and m̂ until then.

    With `from_five`, ρ = 5 is already enough.
    """
    m, v = update_moments(grad, state, c)
    t = state.step
    c1, c2 = bias_corrections(t, c)
    rho_limit = 2 / (1 - c.beta2) - 1
    rho = rho_limit - 2 * t * c.beta2**t / c2
    is_tractable = rho >= 5 if from_five else rho > 5

    def rectified() -> Tensor:
        return (m / v.sqrt().add_(c.eps)).mul_(rectification(rho, rho_limit) * c2**0.5 / c1)

    return cond(is_tractable, rectified, lambda: m / c1)


def rectification(rho: Scalar, rho_limit: float) -> Scalar:
    return ((rho - 4) * (rho - 2) * rho_limit / ((rho_limit - 4) * (rho_limit - 2) * rho)) ** 0.5


def radam(weight: Tensor, grad: Tensor, state: Any, c: Config) -> None:
    grad = with_weight_decay(weight, grad, c)
    add_scaled(weight, rectified_direction(grad, state, c), -c.lr)


RADAM = Algorithm("radam", Config, (STEP, *MOMENTS), radam, elementwise=True)
