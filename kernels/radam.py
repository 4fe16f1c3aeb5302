"""RAdam in one sweep: 28 bytes a float32 element."""

from collections.abc import Sequence

import triton
import triton.language as tl

from fastopt.kernels import access, adam, precision
from fastopt.reference.batch import Batch, Stages, Step
from fastopt.reference.radam import Settings


@triton.jit
def _radam_rules(rows: tl.tensor, fresh: tl.tensor, rules: tl.tensor) -> None:
    tensor, row, exists = access.own_tensors(rows, fresh)
    lr, beta1, beta2, eps, decay, decoupled, maximize = access.settings(access.group_of(row, fresh), 7)
    unscale, skip = adam.loss_scaling(fresh)
    t = adam.advance_step(row, access.only_if(~skip, exists))
    gain, root_gain, eps = adam.rectified_direction(beta1, beta2, eps, t, False)
    factor, l2 = unscale * (1.0 - 2.0 * maximize), decay * (1.0 - decoupled)
    rule = adam.Rule(skip, factor, l2, beta1, 1.0 - beta1, beta2, 1.0 - beta2, lr * gain, root_gain, eps)
    adam.store_scalars(rules, tensor, exists, 0, rule)
    adam.store_scalars(rules, tensor, exists, 10, (1.0 - lr * decay * decoupled,))


@triton.jit
def _radam_sweep(
    rows: tl.tensor, owners: tl.tensor, fresh: tl.tensor, rules: tl.tensor,
    WEIGHT: tl.constexpr, GRAD: tl.constexpr, COMPENSATED: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    chunk = access.locate(rows, owners, tl.program_id(0))
    rule = adam.load_rule(rules, chunk.tensor)
    if rule.skip != 0:
        return
    (kept,) = adam.load_scalars(rules, chunk.tensor, 10, 1)
    grads = access.given(chunk.row, fresh, 0)
    for loop in tl.static_range(2):
        at = adam.tensors_of(chunk, grads, WEIGHT, GRAD, loop == 0)
        tile, low, high = access.tiles(chunk, grads, loop == 0, TILE)
        while tile * TILE < high:
            offsets, mask = access.elements(tile, low, high, TILE)
            weight = precision.load_weight(at.weight + offsets, at.remainder + offsets, mask, COMPENSATED)[0]
            grad = adam.load_gradient(at.grad + offsets, mask, weight, rule)
            m, v = adam.update_moments(at, offsets, mask, grad, rule)
            weight = kept * weight - adam.direction(m, v, rule)
            precision.store_weight(at.weight + offsets, at.remainder + offsets, weight, mask, COMPENSATED)
            tile += 1


def radam(batch: Batch, settings: Sequence[Settings], step: Step) -> Stages:
    launch = adam.begin(batch, settings, step)
    table = launch.table
    table.per_tensor(_radam_rules, launch.rules)
    table.stage_in(batch)
    table.sweep(_radam_sweep, launch.rules, **launch.dtypes)
    table.stage_out(batch)
    yield from ()  # it needs nothing from other batches
