"""The layers that missed the last step that measured, and are therefore measured at their next call."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fastopt.core.state import differs
from fastopt.matrix.kfac.layers import Layer


class Overdue:
    """Only the device knows whether the step that made up for a layer was skipped.

    Such a layer stays listed until the next step that measures, with a flag that says whether its sums still count.
    """

    def __init__(self, weights: Iterable[Tensor] = ()) -> None:
        self._flags: dict[Tensor, Tensor | None] = dict.fromkeys(weights)

    def mark(self, layers: Iterable[Layer]) -> None:
        """Tell the layers, whose hooks ask them."""
        for layer in layers:
            layer.is_overdue = bool(self._flags) and layer.weight in self._flags

    def flag_of(self, layer: Layer) -> Tensor | None:
        """Whether the layer is still overdue, or None if that is certain."""
        flag = self._flags[layer.weight]
        return None if flag is None else flag.to(layer.weight.device)

    def made_up_for(self, layer: Layer, was_skipped: Tensor | None) -> None:
        if was_skipped is None:
            del self._flags[layer.weight]
            return
        flag, was_skipped = self.flag_of(layer), was_skipped.to(layer.weight.device)
        with torch.inference_mode(False):
            self._flags[layer.weight] = was_skipped.clone() if flag is None else flag & was_skipped

    def weights(self) -> list[Tensor]:
        """The weights of the layers that are overdue. It waits for the device."""
        return [weight for weight, flag in self._flags.items() if flag is None or differs(flag)]
