"""What LAMB and RangerLars share: the step θ ← θ − lr · ‖θ‖/‖u‖ · u, in two sweeps.

The first updates the moments and sums the squares. The second works u out again, which is cheaper than storing it.
"""

from typing import NamedTuple

import torch
import triton.language as tl

from fastopt.core.declarations import SHRINKING
from fastopt.kernels.precision import Cell, store, with_true_zeros
from fastopt.kernels.runtime import inline

_SHRINKING, _LARGEST = tl.constexpr(SHRINKING), tl.constexpr(torch.finfo(torch.float32).max)


class Squares(NamedTuple):
    weight: float
    update: float


@inline
def add_squares(so_far: tl.tuple, weight_cell: Cell, weight: tl.tensor, update: tl.tensor) -> Squares:
    weight = with_true_zeros(weight_cell, weight)
    return Squares(tl.fma(weight, weight, so_far.weight), tl.fma(update, update, so_far.update))


@inline
def trust_ratio(
    weight_norm: tl.tensor, update_norm: tl.tensor, adapts: tl.tensor, cap: tl.tensor, state: tl.tuple
) -> tl.tensor:
    """‖θ‖ / ‖u‖ up to the cap, or 1 where that does not apply. It also writes the diagnostics."""
    ratio = weight_norm / update_norm
    ratio = tl.where(ratio > cap, cap, ratio)  # unlike a minimum, this keeps a NaN
    ratio = tl.where(adapts, tl.where(weight_norm > 0, tl.where(update_norm > 0, ratio, 1.0), 1.0), 1.0)
    store(state.weight_norm, weight_norm)
    store(state.adam_norm, update_norm)
    store(state.trust_ratio, ratio)
    return ratio


@inline
def root(square: tl.tensor) -> tl.tensor:
    """The root in float32, so that a square that underflows there counts as zero, as in the originals."""
    return tl.sqrt(square.to(tl.float32))


@inline
def large_root(square: tl.tensor) -> tl.tensor:
    """`root`, for a square that may overflow in float32. It is at most the largest finite number."""
    large = root(square * _SHRINKING * _SHRINKING) * (1 / _SHRINKING)
    return tl.where(square > _LARGEST, tl.minimum(large, _LARGEST), root(square))
