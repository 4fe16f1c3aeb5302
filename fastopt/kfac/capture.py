"""Summing A = Σ a aᵀ and G = Σ g gᵀ over the rows of every call and backward pass since the last step."""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastopt.compat import autograd
from fastopt.compat.modules import own_weight
from fastopt.compat.precision import full_precision
from fastopt.kfac.layers import Layer
from fastopt.second_order import layers as kinds
from fastopt.second_order import taps
from fastopt.second_order.signals import Call, add_gram, spans

_PATIENCE = 3  # measuring steps
Sums = dict[Layer, list[Tensor]]  # one for each of a layer's factors, as `add_gram` leaves them


class Capture(taps.Listener):
    def __init__(self, current_layers: Callable[[], list[Layer]]) -> None:
        super().__init__()
        self._current_layers = weakref.WeakMethod(current_layers)
        self._silent_steps: Counter[Layer] = Counter()
        self.clear()

    def clear(self) -> None:
        self._accumulated: Sums = {}
        self._returned: Sums = {}  # by `autograd.grad`, as the multi-task classes get their gradients
        self._passes: dict[Layer, autograd.Pass] = {}

    def sums(self) -> Sums:
        """Of the layers that have a gradient."""
        return {
            layer: own for layer, own in (self._returned | self._accumulated).items() if layer.weight.grad is not None
        }

    def unmeasured(self, layers: list[Layer], of_all_ranks: Sums) -> list[Layer]:
        """At a measuring step, the layers whose hooks have just been silent for too long beside their gradients."""
        heard, found = self.sums(), []
        for layer in layers:
            if layer in heard:
                self._silent_steps[layer] = 0
            elif (grad := layer.weight.grad) is not None:
                self._silent_steps[layer] += 1
                if self._silent_steps[layer] != _PATIENCE:
                    continue
                # An idle expert's gradient is zero, or has come from another rank.
                if grad.any() and not any(total.any() for total in of_all_ranks.get(layer, ())):
                    found.append(layer)
                else:
                    self._silent_steps[layer] = 0
        return found

    def site_for(self, layer: Layer, x: Tensor, output: Any) -> taps.Site | None:
        if own_weight(layer.module) is not layer.weight and (current := self._current_layers()):
            layer = next((each for each in current() if each.module is layer.module), layer)
        is_wanted = layer.weight.requires_grad and own_weight(layer.module) is layer.weight
        return taps.Site(self, layer, layer.weight) if is_wanted and isinstance(output, Tensor) else None

    def record(self, site: taps.Site, x: Tensor, g: Tensor, accumulates: bool) -> None:
        layer: Layer = site.layer
        sums = self._accumulated if accumulates else self._returned
        if accumulates and not (layer in self._passes and self._passes[layer].is_running):
            self._passes[layer] = autograd.Pass()
            self._discard_with_the_gradient(layer)
        module, kind = layer.module, layer.kind
        call = Call(module, kind, kind.batched(module, x), kind.batched(module, g), layer.dtype)
        if g.numel() == 0 or not (kinds.is_stock(module) or call.fits_its_layer()):
            return
        with torch.no_grad(), full_precision(g.device):
            if layer not in sums:
                sums[layer] = layer.blank_sums()
            for span in spans([call]):
                a, g = call.inputs(span).flatten(0, 1), call.outputs(span).flatten(0, 1)
                a = a.where(g.abs().amax(1, keepdim=True) != 0, 0)  # such as padding
                rows = [a] * len(layer.inputs) + [g] * len(layer.outputs)
                for total, factor, own in zip(sums[layer], layer.factors, rows):
                    add_gram(total, own[:, factor.span])

    def _discard_with_the_gradient(self, layer: Layer) -> None:
        """Earlier passes do not count if `model.zero_grad()` has cleared their gradients, as after an overflow."""
        if (grad := layer.weight.grad) is None:
            self._accumulated.pop(layer, None)
        elif layer in self._accumulated:
            is_cleared = ~grad.any()
            for total in self._accumulated[layer]:
                total.masked_fill_(is_cleared, 0)
