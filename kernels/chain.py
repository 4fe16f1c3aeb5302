"""The element-wise stages of a second-order update; see `reference/chain.py`.

A sweep ends wherever a norm is needed. One that no group's settings call for is not launched.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastopt.kernels import access, adam, precision, sums
from fastopt.kernels.runtime import DTYPES, inline
from fastopt.kernels.table import Table, table_of
from fastopt.kernels.tuning import ROOMY_REGISTERS
from fastopt.reference.batch import Batch
from fastopt.reference.chain import NORM_EPS, SMALLEST_NORM, Chain

_COLUMNS = ("weight", "remainder", "momentum_buffer", "grad_ema")
_SMALLEST_NORM, _NORM_EPS = tl.constexpr(SMALLEST_NORM), tl.constexpr(NORM_EPS)


class _Scalars(NamedTuple):
    gain: Any  # what d, or the weight when rescaling, is first multiplied by
    decay: Any
    momentum: Any
    average: Any
    kept: Any  # 1 - average
    correction: Any
    lr: Any


@inline
def _norm_ratio(numerator: tl.tensor, weight_norm: tl.tensor, square: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.where(wanted & (weight_norm > _SMALLEST_NORM), numerator / (tl.sqrt(square) + _NORM_EPS), 1.0)


@inline
def _scalars(chunk: access.Chunk, fresh: tl.tensor, totals: tl.tensor, STAGE: tl.constexpr) -> _Scalars:
    s = access.settings(access.group_of(chunk.row, fresh), 12)
    (lr, raw_decay, raw_momentum, raw_average, raw_lars, decay, momentum, average, lars, correction, target, _) = s
    own = totals + 2 * chunk.tensor
    if STAGE == "raw":
        gain, decay, momentum, average = access.header_number(fresh, 0), raw_decay, raw_momentum, raw_average
        correction = tl.full([], 1.0, tl.float64)
    elif STAGE == "smooth":
        kl_clip = access.header_number(fresh, 1)
        kl_sum = tl.load(totals, mask=kl_clip > 0, other=0.0)
        gain = tl.where(kl_sum <= kl_clip, 1.0, tl.sqrt(kl_clip / kl_sum))
    elif STAGE == "rescale":
        square = tl.load(own)
        gain = _norm_ratio(target, tl.sqrt(square), square, target > 0)
    else:
        wanted = (raw_lars if STAGE == "precondition" else lars) != 0
        weight_norm = tl.sqrt(tl.load(own, mask=wanted, other=0.0))
        gain = _norm_ratio(weight_norm, weight_norm, tl.load(own + 1, mask=wanted, other=0.0), wanted)
    return _Scalars(
        gain.to(tl.float32), decay.to(tl.float32), momentum.to(tl.float32), average.to(tl.float32),
        (1.0 - average).to(tl.float32), correction.to(tl.float32), lr.to(tl.float32),
    )  # fmt: skip


@inline
def _blend(
    buffers: tl.tensor, mask: tl.tensor, d: tl.tensor, old: tl.tensor, new: tl.tensor, on: tl.tensor
) -> tl.tensor:
    """If it is `on`, buffer ← old · buffer + new · d, and d ← buffer."""
    mask = access.only_if(on, mask)
    blended = old * precision.load(buffers, mask) + new * d
    tl.store(buffers, blended, mask=mask)
    return tl.where(on, blended, d)


@triton.jit(do_not_specialize=["gathered"])
def _chain_sweep(
    rows: tl.tensor, owners: tl.tensor, fresh: tl.tensor, partials: tl.tensor, totals: tl.tensor, gathered: tl.int32,
    STAGE: tl.constexpr, WEIGHT: tl.constexpr, GRAD: tl.constexpr, COMPENSATED: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    chunk = access.locate(rows, owners, tl.program_id(0))
    s, group = _scalars(chunk, fresh, totals, STAGE), access.group_of(chunk.row, fresh)
    if STAGE == "rescale":  # noqa: SIM102, as the first is decided when compiling
        if access.setting(group, 10) == 0:
            return
    direction, divisor = access.given(chunk.row, fresh, 0), access.given(chunk.row, fresh, 1)
    grad = access.given(chunk.row, fresh, 2 if STAGE == "raw" else 3)
    firsts, seconds = tl.full([TILE], 0.0, tl.float32), tl.full([TILE], 0.0, tl.float32)
    for loop in tl.static_range(2):
        tile, low, high = access.tiles(chunk, direction | divisor | grad, loop == 0, TILE)
        while tile * TILE < high:
            offsets, mask = access.elements(tile, low, high, TILE)
            weights = access.pointer(access.held(chunk.row, 0), chunk, WEIGHT, loop == 0) + offsets
            remainders = access.pointer(access.held(chunk.row, 1), chunk, tl.int16, loop == 0) + offsets
            directions = access.pointer(direction, chunk, tl.float32, loop == 0) + offsets
            grads = access.pointer(grad, chunk, GRAD, loop == 0) + offsets
            if STAGE == "precondition":
                d = s.gain * precision.load(directions, mask)
                divisors = access.pointer(divisor, chunk, tl.float32, loop == 0) + offsets
                result = tl.div_rn(d, tl.load(divisors, mask=access.only_if(divisor != 0, mask), other=1.0))
                tl.store(directions, result, mask=mask)
                firsts += d * result
            else:
                weight = precision.load_weight(weights, remainders, mask, COMPENSATED)[0]
                if STAGE == "rescale":
                    precision.store_weight(weights, remainders, s.gain * weight, mask, COMPENSATED)
                elif STAGE == "step":
                    d = s.gain * precision.load(directions, mask)
                    precision.store(grads, d, mask)
                    weight -= s.lr * d
                    precision.store_weight(weights, remainders, weight, mask, COMPENSATED)
                else:
                    d = precision.load(directions, access.only_if(gathered != 0, mask))
                    if STAGE == "raw":
                        d += precision.load(grads, access.only_if(gathered == 0, mask))
                    d = s.gain * d + adam.share(s.decay, weight)
                    momenta = access.pointer(access.held(chunk.row, 2), chunk, tl.float32, loop == 0) + offsets
                    d = _blend(momenta, mask, d, s.momentum, 1.0, s.momentum != 0)
                    averages = access.pointer(access.held(chunk.row, 3), chunk, tl.float32, loop == 0) + offsets
                    d = s.correction * _blend(averages, mask, d, s.kept, s.average, s.kept != 0)
                    tl.store(directions, d, mask=mask)
                    seconds += d * d
                firsts += weight * weight
            tile += 1
    if STAGE == "precondition":
        share = tl.where(access.setting(group, 11) == 0, s.lr.to(tl.float64) * s.lr, 0.0)
        sums.store_partial(partials, 0, share * tl.sum(firsts, 0))
    elif STAGE != "rescale":
        sums.store_partial(partials, 0, tl.sum(firsts, 0))
        sums.store_partial(partials, 1, tl.sum(seconds, 0))


def _sweep(batch: Batch, stage: str, totals: Tensor | None = None, gathered: bool = True) -> None:
    table: Table = batch.cache
    partials = sums.partials_of(table)
    table.sweep(
        _chain_sweep, partials, partials if totals is None else totals, int(gathered), STAGE=stage,
        WEIGHT=DTYPES[batch.held["weight"][0].dtype], GRAD=DTYPES[batch.given["output"][0].dtype],
        COMPENSATED="remainder" in batch.held, maxnreg=ROOMY_REGISTERS,
    )  # fmt: skip


def _norms_if(table: Table, needed: bool) -> Tensor | None:
    return sums.per_tensor(table, 2) if needed else None


def raw_stage(batch: Batch, chain: Chain) -> Tensor | None:
    table = table_of(batch, _COLUMNS, chain.settings)
    table.refresh(batch, table.records(chain.settings), numbers=(chain.factor, chain.kl_clip or 0.0))
    table.stage_in(batch)
    _sweep(batch, "raw", gathered=chain.gathered)
    _sweep(batch, "precondition", _norms_if(table, any(s.raw_lars for s in chain.settings)))
    return None if chain.kl_clip is None else sums.total(table)


def final_stage(batch: Batch, chain: Chain, kl_sum: Tensor | None) -> None:
    table: Table = batch.cache
    table.stage_in(batch)
    _sweep(batch, "smooth", kl_sum)
    _sweep(batch, "step", _norms_if(table, any(s.lars for s in chain.settings)))
    if any(s.target_norm for s in chain.settings):
        _sweep(batch, "rescale", sums.per_tensor(table, 2))
    table.stage_out(batch)
