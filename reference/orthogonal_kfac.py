"""Muon's step on K-FAC's direction. Newton-Muon (Du and Su, 2026) does the same with the inputs' factor alone.

https://arxiv.org/abs/2604.01472
"""

import math
from typing import Annotated, Any, NamedTuple

from torch import Tensor

from fastopt.core import checks
from fastopt.core.declarations import FADING_NORM, Algorithm, Fraction, NonNegative, Rate
from fastopt.reference.engine.norms import NeedsNorms, norms
from fastopt.reference.engine.scalars import add_scaled, at_least
from fastopt.reference.kfac import hold_still, preconditioned
from fastopt.reference.muon import MOMENTUM, orthogonalised


class Config(NamedTuple):
    lr: Rate
    weight_decay: NonNegative
    momentum: Fraction
    eps: NonNegative
    polynomials: Annotated[tuple, checks.triples]


def orthogonal_kfac(weight: Tensor, grad: Tensor, state: Any, c: Config) -> NeedsNorms[None]:
    # B ← μB + (1 − μ)g,  U = (1 − μ)g + μB
    update = grad.lerp(state.momentum_buffer.lerp_(grad, 1 - c.momentum), c.momentum)
    if state.inverses is not None:
        update = preconditioned(update, state.inverses)  # U ← (Ḡ + δI)⁻¹ · U · (Ā + δI)⁻¹
    x = orthogonalised(update, c.polynomials, c.eps)
    # θ ← (1 − lr · λ)θ − lr · 0.2 · √(rows · columns) · X / ‖X‖, a step whose root mean square is about AdamW's
    (x_norm,) = yield from norms(x)
    gain = 0.2 * math.sqrt(weight.numel()) / at_least(x_norm, FADING_NORM)
    state.round_moments()
    hold_still(x, grad, state.momentum_buffer)
    weight.mul_(1 - c.lr * c.weight_decay)
    add_scaled(weight, x, -c.lr * gain)


ORTHOGONAL_KFAC = Algorithm("orthogonal_kfac", Config, (MOMENTUM,), orthogonal_kfac)
