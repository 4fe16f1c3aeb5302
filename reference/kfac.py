"""K-FAC's direction (Martens and Grosse, 2015) at the length of AdamW's step (grafting: Agarwal et al., 2020).

A layer's curvature is taken to be Ḡ ⊗ Ā, where Ā is the second moment of its inputs and Ḡ is that of the gradients at
its outputs. The inverse of a Kronecker product is the product of the inverses, so it acts on a matrix from both sides.

    Ā ← decay · Ā + (1 − decay) · A / mean(diag A), with A = Σ a aᵀ over the layer's inputs a, and Ḡ likewise

In `matrix/kfac/`, `capture.py` adds up A and G, `factors.py` averages them, and `refresh.py` inverts them. Both sides
have a mean eigenvalue of 1, and so get the same damping δ, which the paper splits between them by π.

https://arxiv.org/abs/1503.05671 and https://arxiv.org/abs/2002.11803
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.core.declarations import STEP, Algorithm, Decay, NonNegative, Rate
from fastopt.reference.adam import MOMENTS, adam_direction
from fastopt.reference.engine.norms import NeedsNorms, large_norms
from fastopt.reference.engine.scalars import add_scaled, cond


class Config(NamedTuple):
    lr: Rate
    beta1: Decay
    beta2: Decay
    eps: NonNegative
    weight_decay: NonNegative


class Inverses(NamedTuple):
    """The diagonal blocks of (Ḡ + δI)⁻¹ and of (Ā + δI)⁻¹, all of which are symmetric."""

    outputs: list[Tensor]
    inputs: list[Tensor]
    is_transposed: bool  # whether the layer's weight is [inputs, outputs]


def preconditioned(matrix: Tensor, inverses: Inverses) -> Tensor:
    """(Ḡ + δI)⁻¹ · matrix · (Ā + δI)⁻¹, for a matrix of [outputs, inputs]."""
    if inverses.is_transposed:
        return _blocks_times(inverses.inputs, _blocks_times(inverses.outputs, matrix.T).T)
    return _times_blocks(_blocks_times(inverses.outputs, matrix), inverses.inputs)


def _blocks_times(blocks: list[Tensor], matrix: Tensor) -> Tensor:
    rows = matrix.split(list(map(len, blocks)))
    return torch.cat([block @ strip for block, strip in zip(blocks, rows)])


def _times_blocks(matrix: Tensor, blocks: list[Tensor]) -> Tensor:
    columns = matrix.split(list(map(len, blocks)), dim=1)
    return torch.cat([strip @ block.T for block, strip in zip(blocks, columns)], dim=1)


def hold_still(direction: Tensor, grad: Tensor, moment: Tensor) -> None:
    """The products mix a layer's elements, and would move those whose gradients the user masks."""
    direction.masked_fill_((grad == 0) & (moment == 0), 0)


def kfac(weight: Tensor, grad: Tensor, state: Any, c: Config) -> NeedsNorms[None]:
    u = adam_direction(grad, state, c)  # m̂ / (√v̂ + ε), after updating m and v
    d = preconditioned(state.exp_avg, state.inverses)  # (Ḡ + δI)⁻¹ · m · (Ā + δI)⁻¹
    hold_still(d, grad, state.exp_avg)
    # θ ← (1 − lr · λ)θ − lr · ‖u‖ · d / ‖d‖, or AdamW's step if d is zero
    u_norm, d_norm = yield from large_norms(u, d)
    weight.mul_(1 - c.lr * c.weight_decay)
    add_scaled(weight, cond(d_norm == 0, lambda: u, lambda: d.mul_(u_norm / d_norm)), -c.lr)


KFAC = Algorithm("kfac", Config, (STEP, *MOMENTS), kfac)
