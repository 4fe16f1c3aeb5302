"""Dividing a model into layers, and choosing each one's curvature."""

import warnings
from collections.abc import Collection, Mapping

from torch import Tensor, nn

from fastopt.core import checks
from fastopt.core.model import named_modules_in, spellings, tied_parameters
from fastopt.curvature import eligibility
from fastopt.curvature import layers as kinds
from fastopt.torchsso.layer import ModelLayer
from fastopt.torchsso.shapes import SHAPES

_WIDEST_FACTOR = 16_384


def layers_of(
    model: nn.Module, curv_shapes: Mapping[str, str], skip_layers: Collection[str | type]
) -> list[tuple[ModelLayer, list[Tensor]]]:
    """A layer for each module that has parameters of its own. A tied parameter goes to the first."""
    for name, shape in curv_shapes.items():
        if not isinstance(name, str):
            raise ValueError(f"Invalid curv_shapes key: {name!r}; curv_shapes must map names of classes or modules")
        checks.choice(f"curv_shapes[{name!r}]", shape, SHAPES)
    _warn_of_unknown_keys(model, curv_shapes)
    skipped, tied = named_modules_in(model, skip_layers), tied_parameters(model)
    layers, plain = [], []
    taken: set[Tensor] = set()
    for name, module in model.named_modules():
        params = dict(sorted(module.named_parameters(recurse=False), key=lambda item: item[0] != "weight"))
        free = {role: param for role, param in params.items() if param not in taken}
        taken.update(free.values())
        layer = ModelLayer(name or type(module).__name__, module, list(free))
        if params and module not in skipped:
            reason = _choose_curvature(layer, module, params, tied, _shape_named(name, module, curv_shapes))
            if reason and any(param.requires_grad for param in params.values()):
                plain.append(f"{layer.name} ({reason})")
        if free:
            layer.follow(list(free.values()))
            _warn_of_a_wide_factor(layer)
            layers.append((layer, list(free.values())))
    if plain:
        warnings.warn(
            f"These layers get no curvature, so their preconditioner is the identity: {', '.join(plain)}. "
            "Name them in skip_layers to silence this.",
            stacklevel=3,
        )
    return layers


def _keys_for(name: str, module: nn.Module) -> list[str]:
    """The keys of `curv_shapes` that could stand for the module, the most particular first."""
    return [*spellings(name), *(cls.__name__ for cls in type(module).__mro__)]


def _shape_named(name: str, module: nn.Module, curv_shapes: Mapping[str, str]) -> str | None:
    return next((curv_shapes[key] for key in _keys_for(name, module) if key in curv_shapes), None)


def _warn_of_unknown_keys(model: nn.Module, curv_shapes: Mapping[str, str]) -> None:
    layers_with_parameters = ((n, m) for n, m in model.named_modules() if list(m.parameters(recurse=False)))
    known = kinds.CLASS_NAMES.union(*(_keys_for(*each) for each in layers_with_parameters))
    if unknown := [key for key in curv_shapes if key not in known]:
        warnings.warn(
            f"The curv_shapes keys {unknown} match no layer of the model, and so have no effect. Use a layer's class, "
            "such as 'Linear', or its name in model.named_modules().",
            stacklevel=4,
        )


def _warn_of_a_wide_factor(layer: ModelLayer) -> None:
    side = max(layer.shape.sides(layer.roles), default=0) if layer.shape and layer.roles else 0
    if side > _WIDEST_FACTOR:
        warnings.warn(
            f"Layer {layer.name!r} has a Kronecker factor of side {side:,}. Each of its several copies takes "
            f"{4 * side**2 / 1e9:.1f} GB, and inverting it is slow. Put {layer.name!r}: 'Diag' in curv_shapes, or name "
            "it in skip_layers.",
            stacklevel=4,
        )


def _choose_curvature(
    layer: ModelLayer, module: nn.Module, params: dict[str, nn.Parameter], tied: set[Tensor], listed: str | None
) -> str | None:
    """Give the layer its kind and shape, or return why it has none."""
    kind, label, shape = kinds.kind_of(module), type(module).__name__, SHAPES[listed or ""]
    obstacle = eligibility.obstacle(module, tied)
    if kind is None:
        return label if obstacle == eligibility.UNKNOWN_KIND else obstacle
    if kind.elementwise and listed == "Kron":
        raise ValueError(f"Layer {layer.name!r} is a {label}, which has no Kronecker factors. Use 'Diag' for it.")
    if kind.opt_in and listed is None:
        return f"{label} is not in curv_shapes"
    if obstacle == eligibility.LAZY:
        raise ValueError(f"Layer {layer.name!r} is lazy. Run the model once before building the optimizer.")
    if obstacle:
        return obstacle
    if not tied.isdisjoint(params.values()):
        return "a tied bias"
    if next(module.children(), None) is not None or params.keys() - {"weight", "bias"}:
        return f"a {label} with parts of its own"
    layer.kind, layer.shape = kind, shape
    return None
