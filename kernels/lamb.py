"""LAMB: a sweep for the gradients' norm, then the two of the trust ratio. 44 bytes a float32 element."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from fastopt.kernels import access, adam, precision, sums
from fastopt.kernels.trust_ratio import Trust, trust_ratio_step
from fastopt.kernels.tuning import ROOMY_REGISTERS
from fastopt.reference.batch import Batch, Stages, Step, Total
from fastopt.reference.lamb import Clipping, Settings


@triton.jit
def _gradient_sweep(
    rows: tl.tensor, owners: tl.tensor, fresh: tl.tensor, partials: tl.tensor,
    GRAD: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    chunk = access.locate(rows, owners, tl.program_id(0))
    scale = access.scalar_at(access.header_pointer(fresh, 0), tl.float32, 1.0)
    unscale = tl.div_rn(tl.full([], 1.0, tl.float32), scale)
    grads = access.given(chunk.row, fresh, 0)
    # With one tensor to read, it takes a longer tile to keep as many bytes in flight.
    squares = tl.full([4 * TILE], 0.0, tl.float32)
    for loop in tl.static_range(2):
        first = access.pointer(grads, chunk, GRAD, loop == 0)
        tile, low, high = access.tiles(chunk, grads, loop == 0, 4 * TILE)
        while tile * (4 * TILE) < high:
            offsets, mask = access.elements(tile, low, high, 4 * TILE)
            grad = precision.load(first + offsets, mask) * unscale
            squares += grad * grad
            tile += 1
    sums.store_partial(partials, 0, tl.where(access.is_counted(chunk.row), tl.sum(squares, 0), 0.0))


@triton.jit
def _lamb_rules(rows: tl.tensor, fresh: tl.tensor, rules: tl.tensor, grad_square: tl.tensor) -> None:
    tensor, row, exists = access.own_tensors(rows, fresh)
    group = access.group_of(row, fresh)
    lr, beta1, beta2, eps, decay, l2, decoupled, max_lr, corrects, averages, caution, adapt, trust_clip = (
        access.settings(group, 13)
    )
    factor, skip = adam.loss_scaling(fresh)
    max_norm, skip_nonfinite = access.header_number(fresh, 0), access.header_number(fresh, 1)
    norm = tl.sqrt(tl.load(grad_square, mask=max_norm >= 0, other=0.0))
    shown = access.header_pointer(fresh, 2)
    tl.store(shown.to(tl.pointer_type(tl.float32)), norm, mask=(shown != 0) & (tl.program_id(0) == 0))
    skip = skip | ((skip_nonfinite != 0) & ~(norm < float("inf")))
    factor = tl.where((max_norm <= 0) | (norm <= max_norm), factor, factor / (norm / max_norm))

    t = access.coming_count(group).to(tl.float64)
    gain = 1.0 / (1.0 - corrects * adam.power(beta1, t))
    root_gain = 1.0 / tl.sqrt(1.0 - corrects * adam.power(beta2, t))
    rule = adam.Rule(skip, factor, l2, beta1, 1.0 - averages * beta1, beta2, 1.0 - beta2, gain, root_gain, eps)
    adam.store_scalars(rules, tensor, exists, 0, rule)
    shrink = decoupled * lr * tl.where(max_lr > 0, lr / max_lr, 1.0)
    cap = tl.where(adapt == 0, 0.0, tl.where(trust_clip != 0, 1.0, float("inf")))
    adam.store_scalars(rules, tensor, exists, 10, Trust(lr, decay, shrink, caution, cap))


def lamb(batch: Batch, settings: Sequence[Settings], step: Step, clipping: Clipping | None) -> Stages:
    if clipping is None:
        launch = adam.begin(batch, settings, step, numbers=(-math.inf,))  # no norm is read
        grad_square = launch.table.workspace("total", 1)
    else:
        writable = clipping.shown.device == batch.device and clipping.shown.dtype == torch.float32
        numbers = (clipping.max_norm or 0.0, clipping.skip_nonfinite)
        launch = adam.begin(batch, settings, step, clipping.shown if writable else None, numbers)
        partials = sums.partials_of(launch.table)
        launch.table.sweep(_gradient_sweep, partials, GRAD=launch.dtypes["GRAD"], maxnreg=ROOMY_REGISTERS)
        grad_square = yield Total(sums.total(launch.table))
    launch.table.per_tensor(_lamb_rules, launch.rules, grad_square)
    yield from trust_ratio_step(batch, launch)
