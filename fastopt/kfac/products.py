"""d = (Ḡ + δI)⁻¹ · m · (Ā + δI)⁻¹, in a product for each block of either side."""

from collections.abc import Mapping
from operator import is_
from typing import Any

import torch
from torch import Tensor

from fastopt.kfac.layers import Factor, Layer


class Products:
    """A layer's inverses, arranged for the way that its weight lies in memory."""

    def __init__(self, layer: Layer, state: Mapping[str, Any]) -> None:
        self._layer, self._strides = layer, layer.weight.stride()
        self._inverses = [state[factor.inverse] for factor in layer.factors]
        self._right, self._left = self._inverses[: len(layer.inputs)], self._inverses[len(layer.inputs) :]
        self._axes: list[int] | None = None
        weight = layer.weight.detach()
        if weight.dim() > 2 and len(self._right) == 1 and not weight.is_contiguous():
            # As for channels_last. Reordering Ā's inverse once saves two copies of m at each step.
            self._axes = [0, *sorted(range(1, weight.dim()), key=weight.stride, reverse=True)]
            order = torch.arange(weight[0].numel(), device=weight.device).view(weight[:1].shape)
            order = order.permute(self._axes).flatten()
            self._right = [self._right[0].index_select(0, order).index_select(1, order)]

    def are_of(self, state: Mapping[str, Any]) -> bool:
        current = (state[factor.inverse] for factor in self._layer.factors)
        return self._strides == self._layer.weight.stride() and all(map(is_, current, self._inverses))

    def __call__(self, m: Tensor, out: Tensor) -> Tensor:
        layer, target = self._layer, self._matrix(out)
        half = torch.empty(target.shape, dtype=m.dtype, device=m.device)
        _multiply(layer.outputs, self._left, self._matrix(m), half)
        _multiply(layer.inputs, self._right, half.T, target.T)  # the inverses are symmetric
        if target.data_ptr() != out.data_ptr():  # it could not be viewed as a matrix
            arranged = self._arranged(out)
            arranged.copy_(target.view(arranged.shape))
        return out

    def _arranged(self, tensor: Tensor) -> Tensor:
        return self._layer.kind.oriented(tensor) if self._axes is None else tensor.permute(self._axes)

    def _matrix(self, tensor: Tensor) -> Tensor:
        return self._arranged(tensor).flatten(1)


def _multiply(side: list[Factor], inverses: list[Tensor], matrix: Tensor, out: Tensor) -> None:
    if len(side) == 1:
        torch.mm(inverses[0], matrix, out=out)
        return
    for factor, inverse in zip(side, inverses):
        torch.mm(inverse, matrix[factor.span], out=out[factor.span])
