"""Clipping all gradients together inside the step, and skipping a step whose norm is not finite."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastopt.compat.tensors import norm_of_each
from fastopt.core import checks, sharding
from fastopt.core.batch import Batch
from fastopt.core.plan import Plan
from fastopt.first_order.declarations import Clipping, Step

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

    def sum_over_all(self, plan: Plan, values: dict[Batch, Tensor]) -> Tensor:
        total = plan.sum_over_all(values)
        return total if self.group is None else sharding.sum_over(self.group.group, total)


def limits(max_grad_norm: Any, skip_nonfinite: Any) -> tuple[float, bool] | None:
    """The two settings, checked, or None if neither needs the norm."""
    skips = checks.flag("skip_nonfinite", skip_nonfinite)
    if max_grad_norm is None:
        return (math.inf, True) if skips else None
    return _MAX_NORM.check("max_grad_norm", max_grad_norm), skips


def was_skipped(step: Step) -> Tensor | None:
    """A flag on the device, or None if the step could not have been."""
    if step.clipping is None or not step.clipping.skip_nonfinite:
        return _or_overflowed(None, step.found_inf)
    return _or_overflowed(~step.clipping.grad_norm.isfinite(), step.found_inf)


def will_be_skipped(grads: Iterable[Tensor | None], skip_nonfinite: bool, found_inf: Any) -> Tensor | None:
    """Predict a skip.

    That takes a pass over the gradients, and misses a norm that overflows or that other ranks spoil.
    """
    return _or_overflowed(has_nonfinite(grads) if skip_nonfinite else None, found_inf)


def has_nonfinite(grads: Iterable[Tensor | None]) -> Tensor | None:
    dense = [grad for grad in grads if grad is not None and grad.layout == torch.strided and grad.numel()]
    if not dense:
        return None
    return ~torch.stack([peak.to(dense[0].device) for peak in norm_of_each(dense, torch.inf)]).isfinite().all()


def _or_overflowed(flag: Tensor | None, found_inf: Any) -> Tensor | None:
    if not isinstance(found_inf, Tensor):
        return torch.ones((), dtype=torch.bool, device="cpu") if found_inf else flag
    overflowed = sharding.local(found_inf).reshape(()) != 0
    return overflowed if flag is None else flag | overflowed.to(flag.device)
