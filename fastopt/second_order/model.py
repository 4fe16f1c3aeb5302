"""Dividing a model into blocks, and choosing each one's curvature."""

import warnings
from collections import Counter
from collections.abc import Collection, Mapping

from torch import Tensor, nn

from fastopt.core import checks
from fastopt.second_order import layers
from fastopt.second_order.block import Block
from fastopt.second_order.shapes import SHAPES, Kron


def blocks_of(
    model: nn.Module, curv_shapes: Mapping[str, str], skip_layers: Collection[str | type]
) -> list[tuple[Block, list[Tensor]]]:
    """A block for each module that has parameters of its own. A tied parameter goes to the first."""
    for name, shape in curv_shapes.items():
        if not isinstance(name, str):
            raise ValueError(f"Invalid curv_shapes key: {name!r}; curv_shapes must map class names such as 'Linear'")
        checks.choice(f"curv_shapes[{name!r}]", shape, SHAPES)
    skipped = _skipped_modules(model, skip_layers)
    owners = Counter(param for module in model.modules() for param in module.parameters(recurse=False))
    blocks, plain = [], []
    taken: set[Tensor] = set()
    for name, module in model.named_modules():
        own = dict(sorted(module.named_parameters(recurse=False), key=lambda item: item[0] != "weight"))
        free = {role: param for role, param in own.items() if param not in taken}
        taken.update(free.values())
        block = Block(name or type(module).__name__, module, list(free))
        if own and module not in skipped:
            reason = _choose_curvature(block, module, own, any(owners[p] > 1 for p in own.values()), curv_shapes)
            if reason and any(param.requires_grad for param in own.values()):
                plain.append(f"{block.name} ({reason})")
        if free:
            block.follow(list(free.values()))
            blocks.append((block, list(free.values())))
    if plain:
        warnings.warn(
            f"These layers get no curvature, so their preconditioner is the identity: {', '.join(plain)}. "
            "Name them in skip_layers to silence this.",
            stacklevel=3,
        )
    return blocks


def _choose_curvature(
    block: Block, module: nn.Module, own: dict[str, nn.Parameter], tied: bool, curv_shapes: Mapping[str, str]
) -> str | None:
    """Give the block its kind and shape, or return why it has none."""
    kind, label = layers.kind_of(module), type(module).__name__
    listed = next((cls.__name__ for cls in type(module).__mro__ if cls.__name__ in curv_shapes), None)
    if kind is None:
        return f"a grouped {label}" if isinstance(module, nn.Conv2d) else label
    shape = SHAPES[curv_shapes[listed] if listed else ""]
    if kind.elementwise and isinstance(shape, Kron):
        raise ValueError(f"Layer {block.name!r} is a {label}, which has no Kronecker factors. Use 'Diag' for it.")
    if kind.opt_in and listed is None:
        return f"{label} is not in curv_shapes"
    if tied:
        return "a tied weight"
    if next(module.children(), None) is not None or "weight" not in own or own.keys() - {"weight", "bias"}:
        return f"a {label} with parts of its own"
    if any(map(nn.parameter.is_lazy, own.values())):
        raise ValueError(f"Layer {block.name!r} is lazy. Run the model once before building the optimizer.")
    if own["weight"].numel() == 0:
        return "it is empty"
    block.kind, block.shape = kind, shape
    return None


def _skipped_modules(model: nn.Module, skip_layers: Collection[str | type]) -> set[nn.Module]:
    named = list(model.named_modules(remove_duplicate=False))
    skipped: set[nn.Module] = set()
    for entry in [skip_layers] if isinstance(skip_layers, str | type) else skip_layers:
        if isinstance(entry, type):
            matches = [module for _, module in named if issubclass(type(module), entry)]
        else:
            matches = [m for name, m in named if entry in (name, name.removeprefix("module."), type(m).__name__)]
            if not matches:
                raise ValueError(f"Invalid skip_layers entry: {entry!r}; it must be a class, or name a module")
        skipped.update(inner for module in matches for inner in module.modules())
    return skipped
