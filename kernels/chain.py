"""The element-wise stages of a second-order update; see `reference/chain.py`.

A sweep ends wherever a norm is needed. One that no group's settings call for is not launched.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from fastopt.core.batch import Batch
from fastopt.kernels import access, loop, sums
from fastopt.kernels.adam import plus_share
from fastopt.kernels.layout import record_of
from fastopt.kernels.loop_spec import spec_of
from fastopt.kernels.precision import Cell, load, store, store_if
from fastopt.kernels.runtime import Launch, inline, kernel_named
from fastopt.kernels.sweep import Sweep
from fastopt.kernels.table import Table
from fastopt.kernels.tuning import ROOMY_REGISTERS
from fastopt.torchsso.declarations import NORM_EPS, SMALLEST_NORM, Chain

_SMALLEST_NORM, _NORM_EPS = tl.constexpr(SMALLEST_NORM), tl.constexpr(NORM_EPS)


class Header(NamedTuple):
    factor: float
    gathered: bool
    kl_clip: float  # 0 for none


class Known(NamedTuple):
    """What a stage's scalars are made from, beside the tensor's Config. The sums are the last stage's."""

    header: Header
    weight_square: float
    direction_square: float
    kl_sum: float
    has_divisor: bool


class Squares(NamedTuple):
    weight: float
    direction: float


@inline
def _norm_ratio(numerator: tl.tensor, weight_square: tl.tensor, square: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    ratio = tl.where(tl.sqrt(weight_square) > _SMALLEST_NORM, numerator / (tl.sqrt(square) + _NORM_EPS), 1.0)
    return tl.where(wanted, ratio, 1.0).to(tl.float32)


@inline
def _lars(known: Known, wanted: tl.tensor) -> tl.tensor:
    return _norm_ratio(tl.sqrt(known.weight_square), known.weight_square, known.direction_square, wanted)


# d ← correction · EMA(MOM(gain · d + decay · θ)), before the preconditioner and after it


class Smoothing(NamedTuple):
    gain: float
    decay: float
    momentum: float
    average: float
    kept: float  # 1 − average
    correction: float
    has_momentum: bool
    has_average: bool
    from_direction: bool
    from_grad: bool


@inline
def _smoothing(
    gain: tl.tensor, decay: tl.tensor, momentum: tl.tensor, average: tl.tensor, correction: tl.tensor,
    gathered: tl.tensor,
) -> Smoothing:  # fmt: skip
    return Smoothing(
        gain=tl.cast(gain, tl.float32),
        decay=tl.cast(decay, tl.float32),
        momentum=tl.cast(momentum, tl.float32),
        average=tl.cast(average, tl.float32),
        kept=tl.cast(1.0 - average, tl.float32),
        correction=tl.cast(correction, tl.float32),
        has_momentum=momentum != 0,
        has_average=average != 1,
        from_direction=gathered,
        from_grad=gathered == 0,
    )


@inline
def _begin_raw(c: tl.tuple, known: Known) -> Smoothing:
    return _smoothing(known.header.factor, c.raw_decay, c.raw_momentum, c.raw_average, 1.0, known.header.gathered)


@inline
def _begin_smooth(c: tl.tuple, known: Known) -> Smoothing:
    limit = known.header.kl_clip
    clip = tl.where(limit > 0, tl.where(known.kl_sum <= limit, 1.0, tl.sqrt(limit / known.kl_sum)), 1.0)
    return _smoothing(clip, c.decay, c.momentum, c.average, c.correction, tl.full([], True, tl.int1))


@inline
def _blend(buffer: Cell, d: tl.tensor, old: tl.tensor, new: tl.tensor, is_on: tl.tensor) -> tl.tensor:
    """If it is on, buffer ← old · buffer + new · d, and d ← buffer."""
    blended = tl.fma(old, load(buffer), new * d)
    store_if(is_on, buffer, blended)
    return tl.where(is_on, blended, d)


@inline
def _smooth(tile: tl.tuple, d: tl.tensor, s: Smoothing) -> Squares:
    weight = load(tile.weight)
    d = _blend(tile.momentum_buffer, plus_share(s.gain * d, s.decay, weight), s.momentum, 1.0, s.has_momentum)
    d = s.correction * _blend(tile.grad_ema, d, s.kept, s.average, s.has_average)
    store(tile.direction, d)
    return Squares(weight, d)


@inline
def chain_raw(tile: tl.tuple, s: Smoothing) -> Squares:
    return _smooth(tile, load(tile.direction) + load(tile.grad), s)  # one of the two loads as 0


@inline
def chain_smooth(tile: tl.tuple, s: Smoothing) -> Squares:
    return _smooth(tile, load(tile.direction), s)


# d ← gain · d / divisor


class Dividing(NamedTuple):
    gain: float
    lr: float  # 0 where a matrix is the preconditioner, whose term of the KL sum comes from there
    has_divisor: bool


class KLSum(NamedTuple):
    term: float


@inline
def _begin_dividing(c: tl.tuple, known: Known) -> Dividing:
    return Dividing(_lars(known, c.raw_lars), tl.where(c.by_matrix, 0.0, c.lr).to(tl.float32), known.has_divisor)


@inline
def chain_divide(tile: tl.tuple, s: Dividing, so_far: KLSum) -> KLSum:
    d = s.gain * load(tile.direction)
    divided = tl.where(s.has_divisor, d / load(tile.divisor), d)
    store(tile.direction, divided)
    return KLSum(tl.fma(s.lr * d, s.lr * divided, so_far.term))


# θ ← θ − lr · gain · d, and then θ ← gain · θ


class Moving(NamedTuple):
    gain: float
    lr: float


@inline
def _begin_step(c: tl.tuple, known: Known) -> Moving:
    return Moving(_lars(known, c.lars), c.lr.to(tl.float32))


@inline
def chain_step(tile: tl.tuple, s: Moving, so_far: Squares) -> Squares:
    d = s.gain * load(tile.direction)
    weight = tl.fma(-s.lr, d, load(tile.weight))
    store(tile.output, d)
    store(tile.weight, weight)
    return Squares(tl.fma(weight, weight, so_far.weight), so_far.direction)


class Rescaling(NamedTuple):
    gain: float
    is_on: bool


@inline
def _begin_rescaling(c: tl.tuple, known: Known) -> Rescaling:
    return Rescaling(_norm_ratio(c.target_norm, known.weight_square, known.weight_square, True), c.target_norm > 0)


@inline
def chain_rescale(tile: tl.tuple, s: Rescaling) -> None:
    store_if(s.is_on, tile.weight, s.gain * load(tile.weight))


_BUFFERS = {"momentum_buffer": "has_momentum", "grad_ema": "has_average"}
_SOURCES = {"direction": "from_direction", "grad": "from_grad"}
_RAW = Sweep(chain_raw, ("weight",), _SOURCES | _BUFFERS, sums=Squares, sums_squares=True, begin=_begin_raw)
_DIVIDE = Sweep(chain_divide, ("direction",), {"divisor": "has_divisor"}, sums=KLSum, begin=_begin_dividing)
_SMOOTH = Sweep(chain_smooth, ("weight", "direction"), _BUFFERS, sums=Squares, sums_squares=True, begin=_begin_smooth)
_STEP = Sweep(chain_step, ("weight", "direction"), overwrites=("output",), sums=Squares, begin=_begin_step)
_RESCALE = Sweep(chain_rescale, (), {"weight": "is_on"}, begin=_begin_rescaling)


def _sweep(
    table: tl.tensor, kl_sum: tl.tensor, chunks: tl.tensor, squares: tl.tensor, partials: tl.tensor,
    LAYOUT: tl.constexpr, LOOP: tl.constexpr, SQUARES: tl.constexpr,
) -> None:  # fmt: skip
    work = loop.own_work(table, chunks, LAYOUT, LOOP)
    earlier = access.unpack(squares + work.chunk.tensor * SQUARES.words, SQUARES)
    has_divisor = access.column(work.row, "divisor", LAYOUT) != 0
    known = Known(access.header(table, LAYOUT), earlier.weight, earlier.direction, tl.load(kl_sum), has_divisor)
    scalars = LOOP.begin(access.config(table + access.column(work.row, "group", LAYOUT), LAYOUT), known)
    loop.run(
        work,
        access.column(work.row, "direction", LAYOUT) != 0,
        scalars,
        loop.Common(1.0, 0, 0.0),
        partials,
        LAYOUT,
        LOOP,
    )


def _build(table: Table, stage: Sweep) -> tuple[Launch, sums.Adder]:
    spec, squares = spec_of(stage, table.layout, table.tuning.warps), record_of(Squares)
    chunks = table.chunks(spec.tile)
    add_up = (
        sums.over_the_batch(table, chunks) if stage.sums is KLSum else sums.per_tensor(table, chunks, squares.words)
    )
    launch = table.per_chunk(
        kernel_named(spec.name, _sweep), chunks, sums.room_per_tensor(table, squares.words),
        sums.partials_of(table, chunks, spec.entries),
        LOOP=spec, SQUARES=squares, maxnreg=ROOMY_REGISTERS,
    )  # fmt: skip
    return launch, add_up


def _run(table: Table, stage: Sweep, with_sums: bool, kl_sum: Tensor | None = None) -> Tensor | None:
    """A stage whose settings call for no sums ignores what it finds in their place."""
    launch, add_up = table.once(_build, stage)
    launch(table.words, sums.room_for_a_total(table) if kl_sum is None else kl_sum)
    return add_up() if with_sums else None


def raw_stage(batch: Batch, chain: Chain) -> Tensor | None:
    if batch.table is None:
        batch.table = Table(batch, Header, chain.configs, having="direction")
    table: Table = batch.table
    table.upload(batch, Header(chain.factor, chain.gathered, chain.kl_clip or 0.0), chain.configs)
    table.copy_weights_in(batch)
    _run(table, _RAW, any(c.raw_lars for c in chain.configs))
    return _run(table, _DIVIDE, chain.kl_clip is not None)


def final_stage(batch: Batch, chain: Chain, kl_sum: Tensor | None) -> None:
    table: Table = batch.table
    rescales = any(c.target_norm for c in chain.configs)
    table.copy_weights_in(batch)
    _run(table, _SMOOTH, any(c.lars for c in chain.configs), kl_sum)
    _run(table, _STEP, rescales)
    if rescales:
        _run(table, _RESCALE, False)
    table.copy_weights_out(batch)
