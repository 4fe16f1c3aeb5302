"""AdamW (Loshchilov and Hutter, 2019), as `torch.optim.AdamW` computes it.

https://arxiv.org/abs/1711.05101
"""

from typing import Any, NamedTuple

from torch import Tensor

from fastopt.core.declarations import STEP, Algorithm, Decay, NonNegative, Rate, Slot
from fastopt.reference.adam import MOMENTS, adam_direction, with_weight_decay
from fastopt.reference.engine.scalars import add_scaled


class Config(NamedTuple):
    lr: Rate
    beta1: Decay
    beta2: Decay
    eps: NonNegative
    weight_decay: NonNegative
    decoupled_weight_decay: bool  # a group that turns it off gets Adam's L2 penalty, as in torch.optim
    amsgrad: bool
    maximize: bool


def adamw(weight: Tensor, grad: Tensor, state: Any, c: Config) -> None:
    grad = with_weight_decay(weight, grad, c)
    # θ ← θ − lr · m̂ / (√v̂ + ε), after updating m and v
    add_scaled(weight, adam_direction(grad, state, c, amsgrad=c.amsgrad), -c.lr)


_SLOTS = (STEP, *MOMENTS, Slot("max_exp_avg_sq", only_if="amsgrad"))
ADAMW = Algorithm("adamw", Config, _SLOTS, adamw, elementwise=True)
PLAIN_ADAMW = {"decoupled_weight_decay": True, "amsgrad": False, "maximize": False}  # for a class without these
