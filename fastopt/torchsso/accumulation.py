"""Joining the batches whose gradients are summed in `.grad`, as Lightning and Trainer sum them, into one batch."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.compat.autograd import Pass
from fastopt.core.state import differs
from fastopt.first_order.clipping import largest_magnitude
from fastopt.torchsso.layer import ModelLayer
from fastopt.torchsso.samples import Forward


class Measured(NamedTuple):
    """A layer's statistics for one batch."""

    statistics: list[Tensor]
    samples: int
    rows: int  # the samples times their positions


class _Sums(NamedTuple):
    """What a layer's statistics are multiples of, and which simply adds up over batches."""

    values: list[Tensor]
    rows: Tensor


class Accumulation:
    """The batches before the latest. The sum of all their losses counts as a mean over all their samples."""

    def __init__(self) -> None:
        self.is_spent = False  # whether the optimizer has cleared or used the gradients
        self._latest: weakref.WeakSet[Any] = weakref.WeakSet()  # the calls of the latest batch
        self._forwards: set[Forward] = set()  # and their forward passes
        self._batch = 0
        self._pass: Pass | None = None
        self._params: dict[ModelLayer, Tensor] = {}
        self._forget_earlier_batches()

    def _forget_earlier_batches(self) -> None:
        self._sums: dict[ModelLayer, _Sums] = {}
        self._samples: Any = 0
        self._is_unjoinable: Any = False

    def add_call(self, site: Any) -> None:
        """A backward pass that writes `.grad` has reached this call of a layer."""
        self._batch, self._params[site.layer] = site.batch, site.param
        self._latest.add(site)
        self._forwards.add(site.forward)
        if not self._is_in_a_pass():
            self._pass = Pass()

    def _is_in_a_pass(self) -> bool:
        return self._pass is not None and self._pass.is_running

    def begins_another_batch(self, site: Any) -> bool:
        has_passes_of_its_own = site.forward not in self._forwards and not self._is_in_a_pass()
        return bool(self._params) and (site.batch != self._batch or site in self._latest or has_passes_of_its_own)

    def close_batch(self, latest: dict[ModelLayer, Measured], next_site: Any, can_join: bool) -> None:
        # `model.zero_grad()` tells the optimizer nothing, and only the device knows whether it left zeros.
        if (peak := largest_magnitude(param.grad for param in self._params.values())) is None:
            self._forget_earlier_batches()
        else:
            self._sums, self._samples = self._plus(latest)
            self._keep_only_if(peak != 0, self._is_unjoinable | (next_site in self._latest or not can_join))
        self._latest.clear()
        self._forwards.clear()

    def _keep_only_if(self, condition: Tensor, is_unjoinable: Any) -> None:
        self._samples = self._samples * condition
        self._is_unjoinable = is_unjoinable is not False and is_unjoinable & condition
        for values, rows in self._sums.values():
            for tensor in (*values, rows):
                tensor.masked_fill_(~condition.to(tensor.device), 0)

    def _plus(self, batch: dict[ModelLayer, Measured]) -> tuple[dict[ModelLayer, _Sums], Any]:
        sums = dict(self._sums)
        for layer, (statistics, samples, rows) in batch.items():
            values = [each / factor for each, factor in zip(statistics, _factors(layer, statistics, samples, rows))]
            sums[layer] = _Sums(values, statistics[0].new_full((), rows))
            if (earlier := self._sums.get(layer)) and _shapes(earlier.values) == _shapes(values):
                for new, old in zip((*values, sums[layer].rows), (*earlier.values, earlier.rows)):
                    new.add_(old)
        return sums, self._samples + max((each.samples for each in batch.values()), default=0)

    def joined(self, latest: dict[ModelLayer, Measured]) -> dict[ModelLayer, list[Tensor]]:
        """The statistics of all batches together, or nothing if there is only one."""
        if differs(self._is_unjoinable):
            raise RuntimeError(
                "Several backward passes were summed in .grad, and their curvatures cannot be joined. That takes "
                "curv_type='Cov' and a forward pass for each. Add the losses and call backward() once, or accumulate "
                "with acc_steps and step(closure)."
            )
        if not self._sums:
            return {}
        sums, samples = self._plus(latest)
        return {
            layer: list(map(torch.mul, values, _factors(layer, values, samples.to(rows), rows.clamp(min=1))))
            for layer, (values, rows) in sums.items()
            if layer in latest or _shapes(values) == _shapes(layer.zeros())
        }


def _factors(layer: ModelLayer, statistics: list[Tensor], samples: Any, rows: Any) -> list[Any]:
    assert layer.shape is not None
    return layer.shape.factors(len(statistics), samples, rows)


def _shapes(tensors: list[Tensor]) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors]
