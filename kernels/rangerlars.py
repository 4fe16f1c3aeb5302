"""RangerLars: the two sweeps of the trust ratio. 40 bytes a float32 element, and 48 when it synchronises."""

from collections.abc import Sequence

import triton
import triton.language as tl

from fastopt.kernels import access, adam
from fastopt.kernels.trust_ratio import Trust, trust_ratio_step
from fastopt.reference.batch import Batch, Stages, Step
from fastopt.reference.rangerlars import MAX_TRUST_RATIO, Settings


@triton.jit
def _rangerlars_rules(rows: tl.tensor, fresh: tl.tensor, rules: tl.tensor, CAP: tl.constexpr) -> None:
    tensor, row, exists = access.own_tensors(rows, fresh)
    group = access.group_of(row, fresh)
    lr, beta1, beta2, eps, decay, alpha, k = access.settings(group, 7)
    unscale, skip = adam.loss_scaling(fresh)
    taken = access.only_if(~skip, exists)
    gain, root_gain, eps = adam.rectified_direction(beta1, beta2, eps, adam.advance_step(row, taken), True)
    zero = tl.full([], 0.0, tl.float32)
    rule = adam.Rule(skip, unscale, zero, beta1, 1.0 - beta1, beta2, 1.0 - beta2, gain, root_gain, eps)
    adam.store_scalars(rules, tensor, exists, 0, rule)
    adam.store_scalars(rules, tensor, exists, 10, Trust(lr, decay, zero, zero, zero + CAP))

    started = access.held(row, 9).to(tl.pointer_type(tl.int8))
    starts = tl.load(started, mask=taken, other=1) == 0
    tl.store(started, 1, mask=starts)
    synchronises = access.coming_count(group) % k.to(tl.int64) == 0
    adam.store_scalars(rules, tensor, exists, 15, (starts, synchronises, alpha))


def rangerlars(batch: Batch, settings: Sequence[Settings], step: Step) -> Stages:
    launch = adam.begin(batch, settings, step)
    launch.table.per_tensor(_rangerlars_rules, launch.rules, CAP=MAX_TRUST_RATIO)
    yield from trust_ratio_step(batch, launch)
