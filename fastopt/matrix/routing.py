"""Which of a model's parameters are hidden matrices. A shape cannot tell, since an embedding has two axes too."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastopt.compat import transformers
from fastopt.core.model import skipped_modules

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


class Route(NamedTuple):
    matrices: str | None  # the value of that key in its group, or None for AdamW's step
    reason: str = ""  # why it takes AdamW's


def routes(model: nn.Module, skip_layers: Collection[str | type]) -> dict[Tensor, Route]:
    """A route for each of the model's parameters. A tied one is a hidden matrix only if it is one in every use."""
    skipped, outputs = skipped_modules(model, skip_layers), _output_layers(model)
    found: dict[Tensor, Route] = {}
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False):
            if module in skipped:
                route = Route(None, "in skip_layers")
            elif module in outputs:
                route = Route(None, "the output layer")
            else:
                route = _route_of(module, name, param)
            if param not in found or (found[param].matrices and not route.matrices):
                found[param] = route
    return found


def _route_of(module: nn.Module, name: str, param: Tensor) -> Route:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return Route(None, "an embedding")
    if param.dim() < 2:
        return Route(None, "fewer than two axes")
    if param.is_complex():
        return Route(None, "a complex weight")
    if name == "weight" and isinstance(module, _CONVOLUTIONS):
        return Route("flatten") if module.groups == 1 else Route(None, "a grouped convolution")
    if name == "weight" and _is_linear(module):
        return Route("flatten")
    if name in _PROJECTIONS and isinstance(module, nn.MultiheadAttention):
        return Route("flatten")
    if transformers.are_stacked_experts(module, param):
        return Route("batch")
    return Route(None, "not the weight of a layer that Muon knows")


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, (nn.Linear, transformers.conv1d() or nn.Linear))


def named_output_layers(model: nn.Module) -> set[nn.Module]:
    """What transformers' or timm's method names, and the modules inside that, such as adapters."""
    return _with_insides(layer for layers in _outputs_by_model(model).values() for layer in layers)


def _outputs_by_model(model: nn.Module) -> dict[nn.Module, list[nn.Module]]:
    """Each module is asked, since the model may be inside a wrapper, or be a part of a larger one."""
    found: dict[nn.Module, list[nn.Module]] = {}
    for module in model.modules():
        for method in ("get_output_embeddings", "get_classifier"):
            answer = getattr(module, method)() if callable(getattr(type(module), method, None)) else ()
            for layer in answer if isinstance(answer, list | tuple) else [answer]:
                if isinstance(layer, nn.Module) and list(layer.parameters()):
                    found.setdefault(module, []).append(layer)
    return found


def _output_layers(model: nn.Module) -> set[nn.Module]:
    """The named ones, and the last linear layer unless it is in a model that has named its own."""
    named = named_output_layers(model)
    # PEFT puts its prompt encoders after the model, and its adapters beside the `base_layer` that they stand for.
    linear = [module for name, module in model.named_modules() if _is_linear(module) and "prompt_encoder" not in name]
    if not linear or linear[-1] in _with_insides(_outputs_by_model(model)):
        return named
    adapted = [module for module in model.modules() if "base_layer" in dict(module.named_children())]
    return named | _with_insides([linear[-1], *(module for module in adapted if linear[-1] in module.modules())])


def _with_insides(modules: Iterable[nn.Module]) -> set[nn.Module]:
    return {inner for module in modules for inner in module.modules()}


def split_groups(groups: Iterable[dict[str, Any]], routes: dict[Tensor, Route]) -> list[dict[str, Any]]:
    """Each group becomes one for each route that its parameters take, with the same settings otherwise."""
    split = []
    for group in groups:
        wants_adamw = not group.get("use_muon", True) or group.get("use_fallback")  # the second is timm's key
        by_route: dict[str | None, list[Tensor]] = {"flatten": [], "batch": [], None: []}
        for param in group["params"]:
            by_route[None if wants_adamw else routes[param].matrices].append(param)
        for matrices, params in by_route.items():
            if params:
                split.append(group | {"params": params, "use_muon": matrices is not None, "matrices": matrices})
    return split
