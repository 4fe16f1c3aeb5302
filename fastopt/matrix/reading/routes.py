"""Which of a model's parameters are hidden matrices. A shape cannot tell, since an embedding has two axes too."""

from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastopt.compat import transformers
from fastopt.core import checks
from fastopt.core.model import listed_layers, named_modules_in
from fastopt.matrix.reading import outputs
from fastopt.matrix.reading.projections import split_of
from fastopt.reference.muon import Split

_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


class Route(NamedTuple):
    matrices: str | None  # the value of that key in its group, or None for AdamW's step
    reason: str = ""  # why it takes AdamW's
    split: Split | None = None


class Rules(NamedTuple):
    """What the user has said about a model's layers."""

    skip_layers: Collection[str | type] = ()
    output_layers: Collection[str | type] | None = None
    split: bool = True

    @classmethod
    def read(cls, skip_layers: Any, output_layers: Any, split: Any) -> "Rules":
        named = None if output_layers is None else tuple(listed_layers(output_layers))
        return cls(tuple(listed_layers(skip_layers)), named, checks.flag("split", split))

    def outputs(self, model: nn.Module) -> dict[nn.Module, str]:
        """The evidence for each output layer, and for each module inside one."""
        if self.output_layers is None:
            return outputs.found_in(model)
        return dict.fromkeys(named_modules_in(model, self.output_layers, "output_layers"), outputs.LISTED)

    def routes(self, model: nn.Module) -> dict[Tensor, Route]:
        """A route for each parameter. A tied one is a hidden matrix only if it is one in every use."""
        reasons = self.outputs(model) | dict.fromkeys(named_modules_in(model, self.skip_layers), "in skip_layers")
        places = {child: (parent, name) for parent in model.modules() for name, child in parent.named_children()}
        found: dict[Tensor, Route] = {}
        for module in model.modules():
            for name, param in module.named_parameters(recurse=False):
                route = Route(None, reasons[module]) if module in reasons else route_of(module, name, param)
                if route.matrices and self.split:
                    parent, own_name = places.get(module, (None, ""))
                    route = route._replace(split=split_of(parent, own_name, module, name))
                if param not in found or (found[param].matrices and not route.matrices):
                    found[param] = route
        return found


def route_of(module: nn.Module, name: str, param: Tensor) -> Route:
    """The route of a parameter of a hidden layer."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return Route(None, "an embedding")
    if nn.parameter.is_lazy(param):
        return Route(None, "lazy, and not yet called")
    if param.dim() < 2:
        return Route(None, "fewer than two axes")
    if not param.is_floating_point():
        return Route(None, "a complex or quantized weight")
    if name == "weight" and isinstance(module, outputs.CONVOLUTIONS):
        return Route("flatten") if module.groups == 1 else Route(None, "a grouped convolution")
    if name == "weight" and outputs.is_linear(module):
        return Route("flatten")
    if name in _PROJECTIONS and isinstance(module, nn.MultiheadAttention):
        return Route("flatten")
    if name.startswith("weight_") and isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return Route("flatten")
    if transformers.are_stacked_experts(module, param):
        return Route("batch")
    return Route(None, "not the weight of a layer that Muon knows")
