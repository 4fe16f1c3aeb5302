"""Muon for a tensor that holds several matrices, such as Q, K and V: two sweeps, around the products of each part.

U goes through float32, since one part may be too small beside another for float16.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fastopt.kernels import muon, newton_schulz
from fastopt.kernels.precision import store
from fastopt.kernels.rule import OnStacks, Rule
from fastopt.kernels.runtime import inline
from fastopt.kernels.sweep import Sweep


@inline
def prepare(c: tl.tuple, state: tl.tuple) -> muon.Scalars:
    whole = muon.prepare(c, state)
    return muon.Scalars(whole.momentum, whole.eps, whole.kept, whole.kept_if_growing, c.lr)  # each part has its scale


@inline
def split_momentum(tile: tl.tuple, s: muon.Scalars) -> None:
    momentum, update = muon.momentum_and_update(tile, s.momentum)
    store(tile.momentum_buffer, momentum)
    store(tile.x, update)


def orthogonalise_parts(stack: Tensor, c: Any, splits: Sequence[Any]) -> None:
    """Each part of each matrix becomes s · X. Neighbours of one size go through the products together."""
    first = 0
    for (axis, sizes), alike in groupby(splits):
        matrices, start = stack[first : (first := first + len(list(alike)))], 0
        for size, run in groupby(sizes):
            count = len(list(run))
            parts = matrices.narrow(1 + axis, start, count * size).unflatten(1 + axis, (count, size))
            _orthogonalise(parts.movedim(1 + axis, 1), c)
            start += count * size


def _orthogonalise(parts: Tensor, c: Any) -> None:
    """`parts` is a view of [matrices, parts of each, rows, columns]."""
    norms = torch.linalg.vector_norm(parts, dim=(2, 3), keepdim=True, dtype=torch.float64)  # which no spike overflows
    x = torch.empty(parts.shape, dtype=torch.float16, device=parts.device)
    torch.div(parts, norms.clamp_(c.eps, torch.finfo(torch.float32).max).float(), out=x)
    newton_schulz.iterate(x.flatten(0, 1), c.polynomials)
    torch.mul(x, c.scale(*parts.shape[2:]), out=parts)


_SWEEPS = (
    Sweep(split_momentum, reads=("grad", "momentum_buffer"), overwrites=("x",)),
    OnStacks(orthogonalise_parts, settings=("polynomials", "eps", "adjust_lr_fn")),
    muon.STEP,
)
RULE = Rule(
    muon.Scalars, prepare, _SWEEPS, {"holds_still": (*_SWEEPS[:-1], muon.HELD_STEP)}, scratch={"x": torch.float32}
)
