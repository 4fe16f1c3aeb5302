"""The two sweeps that LAMB and RangerLars share: 24 and 16 bytes a float32 element.

The first updates the moments and sums what the norms need. The second works u out again, which is
cheaper than storing it, and applies it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastopt.kernels import access, adam, precision, sums
from fastopt.kernels.runtime import inline
from fastopt.kernels.tuning import ROOMY_REGISTERS
from fastopt.reference.batch import Batch, PerTensor, Stages


class Trust(NamedTuple):
    """The scalars that follow a tensor's `adam.Rule`."""

    lr: Any
    decay: Any  # this multiple of θ joins u
    shrink: Any  # θ loses this share of itself before its norm is taken
    caution: Any
    cap: Any  # of the ratio; 0 for no ratio at all


@inline
def _load_trust(rules: tl.tensor, tensor: tl.tensor) -> Trust:
    return Trust(*adam.load_scalars(rules, tensor, 10, 5))


@inline
def _masked_direction(
    m: tl.tensor, v: tl.tensor, grad: tl.tensor, mask: tl.tensor, rule: adam.Rule, trust: Trust
) -> tuple:
    """Adam's direction, and where caution keeps it. A product drops the rest, so that a NaN still shows."""
    update = tl.where(mask, adam.direction(m, v, rule), 0.0)
    kept = tl.where(trust.caution == 0, 1.0, tl.where(update * grad > 0, 1.0, 0.0))
    return update * kept, kept


@triton.jit
def _moments_sweep(
    rows: tl.tensor, owners: tl.tensor, fresh: tl.tensor, rules: tl.tensor, partials: tl.tensor,
    WEIGHT: tl.constexpr, GRAD: tl.constexpr, COMPENSATED: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    chunk = access.locate(rows, owners, tl.program_id(0))
    rule, trust = adam.load_rule(rules, chunk.tensor), _load_trust(rules, chunk.tensor)
    if rule.skip != 0:
        return
    access.advance_counters(fresh, TILE // 8)
    # Caution rescales the direction by its mask's mean, so there λθ can join only once that is known.
    decay = tl.where(trust.caution == 0, trust.decay, 0.0)
    grads = access.given(chunk.row, fresh, 0)
    weight_squares = tl.full([TILE], 0.0, tl.float32)
    update_squares, overlaps, counts = weight_squares, weight_squares, weight_squares
    for loop in tl.static_range(2):
        at = adam.tensors_of(chunk, grads, WEIGHT, GRAD, loop == 0)
        tile, low, high = access.tiles(chunk, grads, loop == 0, TILE)
        while tile * TILE < high:
            offsets, mask = access.elements(tile, low, high, TILE)
            weight, square = precision.load_weight(at.weight + offsets, at.remainder + offsets, mask, COMPENSATED)
            grad = adam.load_gradient(at.grad + offsets, mask, weight, rule)
            m, v = adam.update_moments(at, offsets, mask, grad, rule)
            update, kept = _masked_direction(m, v, grad, mask, rule, trust)
            update += adam.share(decay, weight)
            weight_squares += square
            update_squares += update * update
            overlaps += update * weight
            counts += kept
            tile += 1
    counted = access.is_counted(chunk.row)
    sums.store_partial(partials, 0, tl.where(counted, tl.sum(weight_squares, 0), 0.0))
    sums.store_partial(partials, 1, tl.where(counted, tl.sum(update_squares, 0), 0.0))
    overlap, count = tl.full([], 0.0, tl.float32), tl.full([], 0.0, tl.float32)
    if counted & (trust.caution != 0):
        overlap, count = tl.sum(overlaps, 0), tl.sum(counts, 0)
    sums.store_partial(partials, 2, overlap)
    sums.store_partial(partials, 3, count)


@inline
def _ratio(chunk: access.Chunk, totals: tl.tensor, trust: Trust) -> tuple:
    """The trust ratio and caution's rescaling. A tensor's first chunk records the diagnostics."""
    own = totals + chunk.tensor * 4
    weight_square, update_square = tl.load(own).to(tl.float32), tl.load(own + 1).to(tl.float32)
    boost = tl.full([], 1.0, tl.float32)
    if trust.caution != 0:
        size = tl.maximum(access.whole_size(chunk.row), 1).to(tl.float32)
        boost = tl.div_rn(size, tl.maximum(tl.load(own + 3).to(tl.float32), 1e-3 * size))
        cross = 2.0 * boost * trust.decay * tl.load(own + 2).to(tl.float32)
        update_square = tl.abs(boost * boost * update_square + cross + trust.decay * trust.decay * weight_square)
    weight_norm = tl.sqrt_rn(weight_square) * tl.abs(1.0 - trust.shrink)
    update_norm = tl.sqrt_rn(update_square)
    adapts = (trust.cap > 0) & (weight_norm > 0) & (update_norm > 0)
    ratio = tl.div_rn(weight_norm, update_norm)
    ratio = tl.where(adapts, tl.where(ratio > trust.cap, trust.cap, ratio), 1.0)
    if chunk.is_first:
        diagnostics = (weight_norm, update_norm, ratio)
        for index in tl.static_range(3):
            tl.store(access.held(chunk.row, 5 + index).to(tl.pointer_type(tl.float32)), diagnostics[index])
    return ratio, boost


@triton.jit
def _apply_sweep(
    rows: tl.tensor, owners: tl.tensor, fresh: tl.tensor, rules: tl.tensor, totals: tl.tensor,
    WEIGHT: tl.constexpr, GRAD: tl.constexpr, COMPENSATED: tl.constexpr, LOOKAHEAD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    # Backwards, so that it starts on what the first sweep left in the L2 cache.
    chunk = access.locate(rows, owners, tl.num_programs(0) - 1 - tl.program_id(0))
    rule, trust = adam.load_rule(rules, chunk.tensor), _load_trust(rules, chunk.tensor)
    if rule.skip != 0:
        return
    ratio, boost = _ratio(chunk, totals, trust)
    if LOOKAHEAD:
        starts, synchronises, alpha = adam.load_scalars(rules, chunk.tensor, 15, 3)
    grads = access.given(chunk.row, fresh, 0)
    for loop in tl.static_range(2):
        at = adam.tensors_of(chunk, grads, WEIGHT, GRAD, loop == 0)
        slows = access.pointer(access.held(chunk.row, 8), chunk, tl.float32, loop == 0)
        tile, low, high = access.tiles(chunk, grads, loop == 0, TILE)
        while tile * TILE < high:
            offsets, mask = access.elements(tile, low, high, TILE)
            old = precision.load_weight(at.weight + offsets, at.remainder + offsets, mask, COMPENSATED)[0]
            m, v = precision.load(at.exp_avg + offsets, mask), precision.load(at.exp_avg_sq + offsets, mask)
            if LOOKAHEAD:
                slow = precision.load(slows + offsets, access.only_if(synchronises > starts, mask))
                update = adam.direction(m, v, rule)
            else:
                grad = adam.load_gradient(at.grad + offsets, access.only_if(trust.caution != 0, mask), old, rule)
                update = boost * _masked_direction(m, v, grad, mask, rule, trust)[0]
            weight = old - adam.share(trust.shrink, old) - trust.lr * ratio * (update + adam.share(trust.decay, old))
            if LOOKAHEAD:
                slow = tl.where(starts != 0, old, slow)
                slow = tl.where(synchronises != 0, slow + alpha * (weight - slow), slow)
                tl.store(slows + offsets, slow, mask=access.only_if(starts + synchronises != 0, mask))
                weight = tl.where(synchronises != 0, slow, weight)
            precision.store_weight(at.weight + offsets, at.remainder + offsets, weight, mask, COMPENSATED)
            tile += 1


def trust_ratio_step(batch: Batch, launch: adam.Launch) -> Stages:
    table = launch.table
    table.stage_in(batch)
    table.sweep(_moments_sweep, launch.rules, sums.partials_of(table), maxnreg=ROOMY_REGISTERS, **launch.dtypes)
    totals = sums.per_tensor(table, 4)
    if batch.sharded:
        totals = yield PerTensor(totals)
    table.sweep(_apply_sweep, launch.rules, totals, LOOKAHEAD="slow_buffer" in batch.held, **launch.dtypes)
    table.stage_out(batch)
