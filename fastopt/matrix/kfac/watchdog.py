"""Warning of layers that are listed as preconditioned and are not."""

import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fastopt.core.notices import Notices
from fastopt.matrix.kfac import factors
from fastopt.matrix.kfac.layers import Layer

PATIENCE = 3  # measuring steps
_LARGEST_FACTORS, _LARGEST_RATIO = 64e6, 20  # in bytes, and over AdamW's state

NOT_INVERTED = (
    "The factors of layer {!r} could not be inverted, so it keeps its previous inverses, or goes without. Raise the "
    "damping."
)
_UNMEASURED = (
    "KFAC sees gradients but no curvature for the layers {}, so they keep their old factors, or go without K-FAC. That "
    "happens if their forward hooks do not run, or if their outputs do not reach the loss on the steps that measure. "
    "Call the layers themselves, outside any graph, or change curvature_interval, or name them in skip_layers."
)
NOTHING = (
    "KFAC preconditions none of its parameters, so every one takes AdamW's step. print(optimizer.summary()) says why "
    "for each layer."
)
_LARGE = (
    "KFAC's factors will take {:,.0f} MB, which is {:,.0f} times AdamW's state. That is usual for LoRA's thin layers, "
    "where K-FAC does not pay. Use AdamW or Muon, or lower max_factor_size, or name layers in skip_layers."
)


def names_of(layers: Iterable[Layer]) -> str:
    return reprlib.repr([layer.name for layer in layers])


def warn_of_large_factors(layers: Iterable[Layer], params: Iterable[Tensor], notices: Notices) -> None:
    size = sum(factors.bytes_of(layer) for layer in layers if layer.weight.requires_grad)
    trained = (param for param in params if param.requires_grad and not torch.nn.parameter.is_lazy(param))
    adamws = 8 * sum(map(Tensor.numel, trained))
    if size > max(_LARGEST_FACTORS, _LARGEST_RATIO * adamws):
        notices.say(_LARGE.format(size / 1e6, size / adamws), subject="large factors")


class Watchdog:
    """The watchdog goes by the outcome: a layer has gradients, and its factors do not change, whatever the cause."""

    def __init__(self) -> None:
        self.misses: dict[Layer, Tensor] = {}  # measuring steps in a row with a gradient and no usable sums
        self.reported: set[Layer] = set()
        self._unprepared_steps: Counter[Layer] = Counter()  # with a gradient and no inverses

    def warnings(
        self, layers: list[Layer], stale: Iterable[Layer], states: Mapping[Any, Any], interval: int
    ) -> list[str]:
        """The warnings that are due after a step.

        `stale` are the layers that have run out of patience on measuring steps.
        """
        found = [layer for layer in stale if layer not in self.reported]
        for layer in layers:
            grad, state = layer.weight.grad, states[layer.weight]
            if grad is None or state[factors.READY] or layer in self.reported or layer in found:
                continue
            self._unprepared_steps[layer] += 1
            is_overdue = self._unprepared_steps[layer] % (PATIENCE * interval) == 0
            if is_overdue and not grad.is_meta and grad.any() and not factors.has_started(layer.inputs, state):
                found.append(layer)
        self.reported.update(found)
        return [_UNMEASURED.format(names_of(found))] if found else []
