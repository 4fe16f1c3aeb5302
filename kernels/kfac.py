"""K-FAC around its products: 24 bytes a float32 element for the moments, 20 for the norms and 12 for the step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fastopt.kernels import adam
from fastopt.kernels.precision import load, store
from fastopt.kernels.rule import OnStacks, Rule
from fastopt.kernels.runtime import inline
from fastopt.kernels.sweep import Sweep
from fastopt.kernels.trust_ratio import large_root


class Scalars(NamedTuple):
    moments: adam.Moments
    direction: adam.Direction
    lr: float
    kept: float


class Squares(NamedTuple):
    adam: float
    kfac: float


class Grafting(NamedTuple):
    """The scalars, once the norms are known."""

    scalars: Scalars
    gain: float  # ‖u‖ / ‖d‖
    by_adam: bool
    by_kfac: bool


@inline
def prepare(c: tl.tuple, state: tl.tuple) -> Scalars:
    c1, c2 = adam.correction(c.beta1, state.step), adam.correction(c.beta2, state.step)
    direction = adam.Direction(1.0 / c1, 1.0 / tl.sqrt(c2), c.eps)
    return Scalars(adam.averaging(c), direction, c.lr, 1.0 - c.lr * c.weight_decay)


@inline
def kfac_moments(tile: tl.tuple, s: Scalars) -> None:
    m, _ = adam.update_moments(tile, load(tile.grad), s.moments)
    store(tile.direction, m)


def precondition(stack: Tensor, states: Sequence[Any]) -> None:
    """M ← (Ḡ + δI)⁻¹ · M · (Ā + δI)⁻¹ in place, for each matrix whose layer has inverses."""
    room = torch.empty_like(stack[0])
    for matrix, (inverses,) in zip(stack, states):
        if inverses is not None:
            oriented = matrix.T if inverses.is_transposed else matrix
            half = room.view(oriented.shape)
            _multiply(inverses.outputs, oriented, half)
            _multiply(inverses.inputs, half.T, oriented.T)  # the inverses are symmetric


def _multiply(blocks: list[Tensor], matrix: Tensor, out: Tensor) -> None:
    sizes = list(map(len, blocks))
    for block, rows, result in zip(blocks, matrix.split(sizes), out.split(sizes)):
        torch.mm(block, rows, out=result)


@inline
def held_still(direction: tl.tensor, grad: tl.tensor, moment: tl.tensor) -> tl.tensor:
    return tl.where((grad == 0) & (moment == 0), 0.0, direction)


@inline
def kfac_norms(tile: tl.tuple, s: Scalars) -> Squares:
    d = held_still(load(tile.direction), load(tile.grad), load(tile.exp_avg))
    store(tile.direction, d)
    return Squares(adam.direction(load(tile.exp_avg), load(tile.exp_avg_sq), s.direction), d)


@inline
def _begin_step(s: Scalars, squares: Squares, state: tl.tuple, numel: tl.tensor) -> Grafting:
    d_norm = large_root(squares.kfac)
    return Grafting(s, large_root(squares.adam) / d_norm, d_norm == 0, d_norm != 0)


@inline
def kfac_step(tile: tl.tuple, grafting: Grafting) -> None:
    s = grafting.scalars
    u = adam.direction(load(tile.exp_avg), load(tile.exp_avg_sq), s.direction)
    update = tl.where(grafting.by_adam, u, grafting.gain * load(tile.direction))
    store(tile.weight, tl.fma(-s.lr, update, s.kept * load(tile.weight)))


_MOMENTS = ("exp_avg", "exp_avg_sq")
_SOURCES = dict.fromkeys(_MOMENTS, "by_adam") | {"direction": "by_kfac"}
_SWEEPS = (
    Sweep(kfac_moments, reads=("grad", *_MOMENTS), overwrites=("direction",)),
    OnStacks(lambda direction, c, states: precondition(direction, states)),
    Sweep(kfac_norms, reads=("grad", *_MOMENTS, "direction"), sums=Squares, sums_squares=True),
    Sweep(kfac_step, reads=("weight",), reads_if=_SOURCES, begin=_begin_step, backwards=True),
)
# Long rounds keep their four launches few beside the products, even for layers of 4,096 × 4,096.
RULE = Rule(Scalars, prepare, _SWEEPS, scratch={"direction": torch.float32}, stacks_in_a_round=4)
