"""What the calls of one accumulation cycle add up to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastopt.compat.tensors import add_each, add_each_, copy_each, divide_each
from fastopt.core.declarations import working_dtype
from fastopt.first_order.clipping import largest_magnitude
from fastopt.torchsso.layer import ModelLayer, by_index, filled


def blank(param: Tensor) -> Tensor:
    return torch.empty_like(param, dtype=working_dtype(param.dtype))


@dataclass
class CycleSums:
    """Gradients and statistics, summed over some calls. Whatever a call did not reach counts as zero."""

    calls: int = 0
    grads: dict[Tensor, Tensor] = field(default_factory=dict)
    statistics: dict[ModelLayer, list[Tensor]] = field(default_factory=dict)
    owned: bool = False  # whether the gradients are in the working dtype and layout, and may be written

    def plus(self, call: "CycleSums") -> "CycleSums":
        """These sums with one more call. Neither is written, so that a refused update loses nothing."""
        grads = {param: blank(param) for param in call.grads}
        copy_each(list(grads.values()), list(call.grads.values()))
        if both := [param for param in grads if param in self.grads]:
            add_each_([grads[p] for p in both], [self.grads[p].to(grads[p]) for p in both])
        grads |= {param: blank(param).copy_(grad) for param, grad in self.grads.items() if param not in grads}
        statistics = self.statistics | call.statistics
        for layer in self.statistics.keys() & call.statistics.keys():
            statistics[layer] = list(add_each(self.statistics[layer], call.statistics[layer]))
        return CycleSums(self.calls + call.calls, grads, statistics, owned=True)

    def overflowed(self, scale: Tensor) -> Tensor:
        peak = largest_magnitude(self.grads.values())
        return torch.zeros_like(scale, dtype=torch.bool) if peak is None else ~peak.isfinite().to(scale.device)

    def mean_statistics(self) -> dict[ModelLayer, list[Tensor]]:
        if self.calls == 1:
            return self.statistics
        return {layer: list(divide_each(each, self.calls)) for layer, each in self.statistics.items()}

    def saved(self, params: Sequence[Tensor], layers: Sequence[ModelLayer]) -> dict[str, Any]:
        """The sums as a checkpoint holds them, with zeros for what is absent, so that the keys never change."""
        return {
            "has_grad": tuple(param in self.grads for param in params),
            "has_statistics": tuple(layer in self.statistics for layer in layers),
            "grads": by_index([self.grads[p] if p in self.grads else blank(p).zero_() for p in params]),
            "statistics": {
                str(index): by_index(self.statistics.get(layer) or layer.zeros())
                for index, layer in enumerate(layers)
                if layer.roles
            },
        }

    @classmethod
    def read(
        cls, calls: int, saved: dict[str, Any], params: Sequence[Tensor], layers: Sequence[ModelLayer]
    ) -> "CycleSums":
        grads = zip(params, filled(saved["grads"], list(map(blank, params))), saved["has_grad"])
        statistics = {
            layer: filled(saved["statistics"][str(index)], layer.zeros())
            for index, layer in enumerate(layers)
            if saved["has_statistics"][index] and layer.roles
        }
        return cls(calls, {param: grad for param, grad, present in grads if present}, statistics, owned=True)
