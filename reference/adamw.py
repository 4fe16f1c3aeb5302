"""AdamW (Loshchilov and Hutter, 2019), as `torch.optim.AdamW` computes it.

https://arxiv.org/abs/1711.05101
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.core.declarations import STEP, Algorithm, Decay, NonNegative, Rate, Slot
from fastopt.reference.adam import MOMENTS, adam_direction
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
    cautious_wd: bool = False


def adamw(weight: Tensor, grad: Tensor, state: Any, c: Config) -> None:
    grad = -grad if c.maximize else grad
    if c.weight_decay and not c.decoupled_weight_decay:
        grad = grad.add(weight, alpha=c.weight_decay)
    u = adam_direction(grad, state, c, amsgrad=c.amsgrad)  # m̂ / (√v̂ + ε), after updating m and v
    # θ ← (1 − lr · λ)θ − lr · u
    if c.weight_decay and c.decoupled_weight_decay:
        decay(weight, u, c)
    add_scaled(weight, u, -c.lr)


def decay(weight: Tensor, update: Tensor, c: Any) -> None:
    """θ ← (1 − lr · λ)θ. Cautious decay spares the elements that the update moves away from zero.

    https://arxiv.org/abs/2510.12402
    """
    if c.cautious_wd:
        torch.where(update * weight < 0, weight, weight * (1 - c.lr * c.weight_decay), out=weight)
    else:
        weight.mul_(1 - c.lr * c.weight_decay)


_SLOTS = (STEP, *MOMENTS, Slot("max_exp_avg_sq", only_if="amsgrad"))
ADAMW = Algorithm("adamw", Config, _SLOTS, adamw, elementwise=True)
PLAIN_ADAMW = {"decoupled_weight_decay": True, "amsgrad": False, "maximize": False}  # for a class without these
