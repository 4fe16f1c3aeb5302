"""Which of a model's layers are preconditioned, and into which blocks their sides are cut."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fastopt.compat.modules import own_weight
from fastopt.core.declarations import working_dtype
from fastopt.core.model import named_modules_in, tied_parameters
from fastopt.curvature import eligibility
from fastopt.curvature import layers as kinds
from fastopt.reference.kfac import Inverses

_MOST_BLOCKS = 4  # a longer side is a vocabulary's


class Factor(NamedTuple):
    """One diagonal block of A or of G, with its keys in the weight's state."""

    span: slice
    average: str
    inverse: str

    @property
    def size(self) -> int:
        return self.span.stop - self.span.start


@dataclass(eq=False)
class Layer:
    name: str
    module: Any
    kind: kinds.Kind
    weight: Tensor
    shape: torch.Size  # of the weight, when its sides were cut
    inputs: list[Factor]
    outputs: list[Factor]
    is_overdue: bool = False  # whether its next call is measured, at whichever step

    @property
    def factors(self) -> list[Factor]:
        return self.inputs + self.outputs

    @property
    def is_stepped(self) -> bool:
        """As in `torch.optim`, a frozen weight is stepped for as long as it has a `.grad`."""
        return self.weight.requires_grad or self.weight.grad is not None

    @property
    def dtype(self) -> torch.dtype:
        return working_dtype(self.weight.dtype)

    def as_matrix(self, tensor: Any) -> Tensor:
        """A tensor of the weight's shape as [outputs, inputs]."""
        return self.kind.oriented(tensor).flatten(1)

    def inverses(self, blocks: list[Tensor]) -> Inverses:
        """Sort a block for each of the layer's `factors` into its two sides."""
        return Inverses(blocks[len(self.inputs) :], blocks[: len(self.inputs)], self.kind.is_transposed)

    def blank_sums(self) -> list[Tensor]:
        return list(map(self.zeros, self.factors))

    def zeros(self, factor: Factor) -> Tensor:
        return torch.zeros(factor.size, factor.size, dtype=self.dtype, device=self.weight.device)


class Verdict(NamedTuple):
    """Whether K-FAC preconditions a module that has parameters of its own."""

    name: str
    module: nn.Module
    layer: Layer | None
    reason: str = ""  # why it is not preconditioned


def survey(
    model: nn.Module,
    params: Collection[Tensor],
    skip_layers: Collection[str | type],
    max_size: int,
    with_adamw: Mapping[nn.Module, str],
) -> Iterator[Verdict]:
    """Judge each of the model's modules. `params` are the optimizer's, and `with_adamw` has output layers' evidence."""
    tied, listed = tied_parameters(model), set(params)
    attention = (module for module in model.modules() if isinstance(module, nn.MultiheadAttention))
    excluded: dict[nn.Module, str] = {module.out_proj: "used without being called" for module in attention}
    excluded |= with_adamw
    skipped = named_modules_in(model, skip_layers)
    for name, module in model.named_modules():
        if not parametrize.is_parametrized(module) and next(module.parameters(recurse=False), None) is None:
            continue
        name, kind, weight = name or type(module).__name__, kinds.kind_of(module), own_weight(module)
        if module in skipped:
            reason = "in skip_layers"
        elif kind is not None and kind.elementwise:
            reason = eligibility.UNKNOWN_KIND
        else:
            reason = eligibility.obstacle(module, tied) or excluded.get(module, "")
        if reason or kind is None or weight is None or weight not in listed:
            yield Verdict(name, module, None, reason or "not in the optimizer")
            continue
        outputs = len(kind.oriented(weight.detach()))
        sides = _cut("input", weight.numel() // outputs, max_size), _cut("output", outputs, max_size)
        if max(map(len, sides)) <= _MOST_BLOCKS:
            yield Verdict(name, module, Layer(name, module, kind, weight, weight.shape, *sides))
        else:
            yield Verdict(name, module, None, f"a side of over {_MOST_BLOCKS} × max_factor_size")


def _cut(side: str, size: int, max_size: int) -> list[Factor]:
    """Cut a side into blocks that are equal, or else longer by one at the start."""
    count = -(-size // max_size)
    length, longer = divmod(size, count)
    bounds = [block * length + min(block, longer) for block in range(count + 1)]
    return [Factor(slice(*bounds[k : k + 2]), f"{side}_factor{k}", f"{side}_inverse{k}") for k in range(count)]
