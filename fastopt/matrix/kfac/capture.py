"""Summing A = Σ a aᵀ and G = Σ g gᵀ over the rows of every call and backward pass since the last step."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastopt.compat import autograd
from fastopt.compat.matmul_precision import full_precision
from fastopt.compat.modules import own_weight
from fastopt.core import gradients
from fastopt.curvature import layers as kinds
from fastopt.curvature import taps
from fastopt.curvature.signals import Call, add_gram, spans
from fastopt.matrix.kfac.layers import Layer

FactorSums = dict[Layer, list[Tensor]]  # one for each of a layer's factors, as `add_gram` leaves them


class Capture(taps.Listener):
    """While it is active, it notes each layer's output dtype. It sums rows if it `measures`, and overdue ones."""

    def __init__(self, layer_of: Callable[[nn.Module], Layer | None]) -> None:
        """`layer_of` is asked about a module whose weight is not the one that its hook was made for."""
        super().__init__()
        self._layer_of, self.measures = weakref.WeakMethod(layer_of), True
        self.called: set[Layer] = set()  # on any step that measured
        self.reset()

    def reset(self) -> None:
        self.dtypes: dict[Layer, torch.dtype] = {}
        self.forget_gradients()

    def forget_gradients(self) -> None:
        self._accumulated: FactorSums = {}
        self._returned: FactorSums = {}  # by `autograd.grad`, or taken from `.grad` again, as by the multi-task classes
        self._passes: dict[tuple[Layer, bool], autograd.Pass] = {}

    def sums(self) -> FactorSums:
        """The sums of the layers that have a gradient."""
        every = self._returned | self._accumulated
        return {layer: sums for layer, sums in every.items() if layer.weight.grad is not None}

    def is_tapping(self, layer: Layer) -> bool:
        return self.active or layer.is_overdue

    def site_for(self, layer: Layer | None, x: Tensor, output: Any) -> taps.Site | None:
        if layer and own_weight(layer.module) is not layer.weight:
            layer_of = self._layer_of()
            layer = layer_of and layer_of(layer.module)
        if layer is None or not layer.weight.requires_grad or not isinstance(output, Tensor):
            return None
        if output.requires_grad:
            self.dtypes[layer] = output.dtype
        if not self.measures and not layer.is_overdue:
            return None
        self.called.add(layer)
        return taps.Site(self, layer, layer.weight)

    def record(self, site: taps.Site, x: Tensor, g: Tensor, accumulates: bool) -> None:
        layer: Layer = site.layer
        accumulates = accumulates and not gradients.is_set_aside(layer.weight)
        sums = self._accumulated if accumulates else self._returned
        if (layer, accumulates) not in self._passes or not self._passes[layer, accumulates].is_running:
            self._passes[layer, accumulates] = autograd.Pass()
            if accumulates:
                self._discard_with_the_gradient(layer)
            else:
                self._discard_if_spoilt(layer)
        module, kind = layer.module, layer.kind
        call = Call(module, kind, kind.batched(module, x), kind.batched(module, g), layer.dtype)
        if g.numel() == 0 or not (kinds.is_stock(module) or call.matches_its_layer()):
            return
        with torch.no_grad(), full_precision(g.device):
            if layer not in sums:
                sums[layer] = layer.blank_sums()
            for span in spans([call]):
                a, g = call.inputs(span).flatten(0, 1), call.outputs(span).flatten(0, 1)
                a = a.where(g.abs().amax(1, keepdim=True) != 0, 0)  # such as padding
                rows = [a] * len(layer.inputs) + [g] * len(layer.outputs)
                for total, factor, signal in zip(sums[layer], layer.factors, rows):
                    add_gram(total, signal[:, factor.span])

    def _discard_with_the_gradient(self, layer: Layer) -> None:
        """Earlier passes do not count if `model.zero_grad()` has cleared their gradients, as after an overflow."""
        if (grad := layer.weight.grad) is None:
            self._accumulated.pop(layer, None)
        elif layer in self._accumulated:
            is_cleared = ~grad.any()
            for total in self._accumulated[layer]:
                total.masked_fill_(is_cleared, 0)

    def _discard_if_spoilt(self, layer: Layer) -> None:
        """Drop the sums of an earlier `autograd.grad` if they are not finite.

        Nothing else shows that it was dropped.
        """
        if totals := self._returned.get(layer):
            is_spoilt = ~torch.cat([total.diagonal() for total in totals]).isfinite().all()
            for total in totals:
                total.masked_fill_(is_spoilt, 0)
