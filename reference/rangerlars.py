"""RangerLars: RAdam's direction, a capped trust ratio, then Lookahead (Zhang et al., 2019).

https://arxiv.org/abs/1907.08610
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.core.declarations import STEP, Algorithm, Decay, Fraction, NonNegative, Period, Rate, Slot, group_counter
from fastopt.first_order.declarations import MAX_TRUST_RATIO
from fastopt.reference.adam import MOMENTS
from fastopt.reference.engine.norms import TRUST_DIAGNOSTICS, NeedsNorms, norm_ratio, norms, record_trust
from fastopt.reference.engine.scalars import add_scaled, assign_if, at_most
from fastopt.reference.radam import rectified_direction

# The original saved no slow weights.
LOOKAHEAD = (
    Slot("slow_buffer", optional=True),
    Slot("slow_started", (), torch.bool, optional=True, start_of="slow_buffer"),
)


class Config(NamedTuple):
    lr: Rate
    beta1: Decay
    beta2: Decay
    eps: NonNegative
    weight_decay: NonNegative
    alpha: Fraction
    k: Period
    layer_adaptation: bool = True


def rangerlars(weight: Tensor, grad: Tensor, state: Any, c: Config) -> NeedsNorms[None]:
    slow = state.slow_buffer
    assign_if(~state.slow_started, slow, lambda: weight)
    state.slow_started.fill_(True)

    update = rectified_direction(grad, state, c, from_five=True)
    if c.weight_decay:
        update.add_(weight, alpha=c.weight_decay)
    weight_norm, update_norm = yield from norms(weight, update)
    ratio = at_most(norm_ratio(weight_norm, update_norm), MAX_TRUST_RATIO) if c.layer_adaptation else 1.0
    add_scaled(weight, update, -c.lr * ratio)
    record_trust(state, weight_norm, update_norm, ratio)

    synchronises = state.step_counter % c.k == 0
    assign_if(synchronises, slow, lambda: slow.lerp(weight, c.alpha))
    assign_if(synchronises, weight, lambda: slow)


_SLOTS = (group_counter("step_counter"), STEP, *MOMENTS, *TRUST_DIAGNOSTICS, *LOOKAHEAD)
RANGERLARS = Algorithm("rangerlars", Config, _SLOTS, rangerlars, elementwise=True)
