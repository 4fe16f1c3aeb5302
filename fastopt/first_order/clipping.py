"""Clipping all gradients together inside the step, and skipping a step whose norm is not finite."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastopt.compat.tensors import norm_of_each
from fastopt.core import checks, sharding
from fastopt.core.batch import Batch
from fastopt.core.plan import Plan
from fastopt.first_order.declarations import Clipping, Step

SAFE_PEAK = 1e9  # with no larger element, G² is far from overflowing
_MAX_NORM = checks.Range(math.ulp(0.0), math.inf, "> 0, or None for no clipping")


class Clipper:
    """Has the tensor that receives the norm of all gradients, and the ranks over which that is summed."""

    def __init__(self, group: Any) -> None:
        self.group = None if group is None else sharding.GroupHandle(group)
        self._norm: Tensor | None = None

    def clipping(self, plan: Plan, params: Sequence[Tensor], max_norm: float, skip_nonfinite: bool) -> Clipping:
        if not plan.batches:  # a rank without gradients must still join the sum
            plan.add_empty_batch(params[0].device if params else torch.device("cpu"))
        first = plan.batches[0]
        dtype = torch.float64 if first.dtypes.get("weight") == torch.float64 else torch.float32
        if self._norm is None or (self._norm.device, self._norm.dtype) != (first.device, dtype):
            with torch.inference_mode(False):
                self._norm = torch.zeros((), dtype=dtype, device=first.device)
        return Clipping(max_norm, skip_nonfinite, self._norm)

    def sum_over_all(self, plan: Plan, squares: dict[Batch, Tensor]) -> Tensor:
        """G², in which a gradient that several ranks of the group have counts once."""
        if self.group is None:
            return plan.sum_over_all(squares)
        ranks = dist.get_process_group_ranks(self.group.group or dist.group.WORLD)
        for batch, square in squares.items():
            # The sum over a mesh leaves the whole square on each of its ranks.
            copies = len(ranks) if batch.signature.replicated else len(batch.mesh_ranks.intersection(ranks))
            if copies > 1:
                square.div_(copies)
        return sharding.sum_over(self.group.group, plan.sum_over_all(squares))


def limits(max_grad_norm: Any, skip_nonfinite: Any) -> tuple[float, bool] | None:
    """The two settings, checked, or None if neither needs the norm."""
    skips = checks.flag("skip_nonfinite", skip_nonfinite)
    if max_grad_norm is None:
        return (math.inf, True) if skips else None
    return _MAX_NORM.check("max_grad_norm", max_grad_norm), skips


def is_skipped(step: Step, square: Tensor | None) -> Tensor | None:
    """A flag on the device, or None if the step cannot be skipped. `square` is G², if the step has worked it out."""
    if square is None or step.clipping is None or not step.clipping.skip_nonfinite:
        return _or_overflowed(None, step.found_inf)
    return _or_overflowed(~(square.reshape(()) <= step.clipping.largest_square), step.found_inf)


def peak_before_a_step(grads: Iterable[Tensor | None], skip_nonfinite: bool, found_inf: Any) -> Tensor | None:
    """The gradients' largest magnitude, or None if the step cannot be skipped. If it is not finite, the step will be.

    Otherwise the step is taken, unless the peak is above `SAFE_PEAK` or another rank's gradients enter the norm.
    """
    peak, overflowed = largest_magnitude(grads) if skip_nonfinite else None, _or_overflowed(None, found_inf)
    if overflowed is None:
        return peak
    return (
        torch.where(overflowed, torch.inf, 0.0)
        if peak is None
        else peak.masked_fill(overflowed.to(peak.device), torch.inf)
    )


def largest_magnitude(grads: Iterable[Tensor | None]) -> Tensor | None:
    dense = [grad for grad in grads if grad is not None and grad.layout == torch.strided and grad.numel()]
    return torch.stack([peak.to(dense[0].device) for peak in norm_of_each(dense, torch.inf)]).amax() if dense else None


def _or_overflowed(flag: Tensor | None, found_inf: Any) -> Tensor | None:
    if not isinstance(found_inf, Tensor):
        return torch.ones((), dtype=torch.bool, device="cpu") if found_inf else flag
    overflowed = sharding.local(found_inf).reshape(()) != 0
    return overflowed if flag is None else flag | overflowed.to(flag.device)
