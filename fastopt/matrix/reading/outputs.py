"""Finding a model's output layers by evidence. There may be several, or none."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from fastopt.compat import transformers

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

# The kinds of evidence, strongest first, as `summary()` gives them.
LISTED = "in output_layers"
NAMED = "the output layer, as the model says"
VOCABULARY = "the output layer, with an output for each token"
LABELS = "the output layer, with an output for each label"
CUSTOMARY = "the output layer, by its name"
LAST = "the output layer"

_CUSTOMARY = re.compile(
    r"(?!conv_head$|pre_|multi_|attention_)(\w+_)?(heads?|classifiers?|logits|score|pred)(_?\d+|_dist)?"
    r"|unembed(ding)?|readout|regressor|(final|output)_layers?"
)
_CUSTOMARY_FOR_A_LAYER = ("fc", "output", "conv_out", "proj_out")  # as a container's name, these say nothing
_BLOCK_NAME = re.compile(r"(^|_)(block|layer)s?($|_|\d)")
_BLOCK_CLASS = re.compile("Block|Layer")
_WRAPPED = ("model", "module", "net", "network")  # what a training module calls the model that it holds


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, (nn.Linear, transformers.conv1d() or nn.Linear))


def found_in(model: nn.Module) -> dict[nn.Module, str]:
    """The strongest evidence for each output layer, and for each module inside one, such as an adapter."""
    outside_blocks = list(_outside_blocks(model, has_whole_models=isinstance(model, nn.ModuleList)))
    customary = [layer for name, module in outside_blocks if _is_customary(name, module) for layer in _ends_of(module)]
    # A hidden layer may be as wide as the vocabulary by chance, but then another layer takes that width in.
    taken_in = {_sides(layer)[0] for layer in _layers_in(model)}
    layers, final = [module for _, module in outside_blocks if _is_layer(module)], _layers_in(model)[-1:]
    held = [layer for name, part in _parts(model) if name in _WRAPPED for layer in _last_layer(part)]
    unread = {layer for layer in (*layers, *final, *held) if _sides(layer)[1] not in taken_in}
    last = [*_last_layer(model), *unread.intersection(held)]
    ends = {*customary, *last, *unread, *(layer for layer in final if layer in layers)}
    vocabularies, labels = _vocabularies(model), _sizes_named(model, ("num_labels", "num_classes"))
    evidence = {
        LAST: last,
        CUSTOMARY: customary,
        LABELS: [layer for layer in ends if _sides(layer)[1] in labels],
        VOCABULARY: [layer for layer in ends if _sides(layer)[1] in vocabularies],
        NAMED: [layer for layers in named_by_each_model(model).values() for layer in layers],
    }
    return {inner: reason for reason, layers in evidence.items() for inner in with_insides(layers)}


def with_insides(modules: Iterable[nn.Module]) -> set[nn.Module]:
    return {inner for module in modules for inner in module.modules()}


def named_by_each_model(model: nn.Module) -> dict[nn.Module, list[nn.Module]]:
    """What transformers' or timm's method names. Each module is asked, as the model may be part of a larger one."""
    found: dict[nn.Module, list[nn.Module]] = {}
    for module in model.modules():
        for method in ("get_output_embeddings", "get_classifier"):
            answer = getattr(module, method)() if callable(getattr(type(module), method, None)) else ()
            for layer in answer if isinstance(answer, list | tuple) else [answer]:
                if isinstance(layer, nn.Module) and list(layer.parameters()):
                    found.setdefault(module, []).append(layer)
    return found


def _bare(module: nn.Module) -> nn.Module:
    """The layer that a PEFT wrapper stands for, or else the module itself."""
    children = dict(module.named_children())
    inner = children.get("base_layer", children.get("original_module"))
    return module if inner is None else _bare(inner)


def _is_layer(module: nn.Module) -> bool:
    return is_linear(_bare(module)) or isinstance(_bare(module), CONVOLUTIONS)


def _sides(layer: nn.Module) -> tuple[int, int]:
    """Its numbers of inputs and of outputs."""
    bare: Any = _bare(layer)
    if isinstance(bare, CONVOLUTIONS):
        return bare.in_channels, bare.out_channels
    return (bare.in_features, bare.out_features) if isinstance(bare, nn.Linear) else (bare.nx, bare.nf)


def _parts(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """The children that have parameters. PEFT puts a prompt encoder after the model, though it comes before."""
    children = ((name, child) for name, child in module.named_children() if name != "prompt_encoder")
    return [(name, child) for name, child in children if next(child.parameters(), None) is not None]


def _layers_in(module: nn.Module) -> list[nn.Module]:
    return [module] if _is_layer(module) else [layer for _, child in _parts(module) for layer in _layers_in(child)]


def _outside_blocks(module: nn.Module, has_whole_models: bool = False) -> Iterator[tuple[str, nn.Module]]:
    """Each module's own name and the module, without what is inside a repeated block or a layer."""
    parts = _parts(module)
    uses = Counter(type(child) for _, child in parts)
    for name, child in parts:
        yield name, child
        is_one_of_many = not has_whole_models and (uses[type(child)] > 1 or isinstance(module, nn.ModuleList))
        is_repeated = name.isdigit() and (is_one_of_many or _BLOCK_CLASS.search(type(child).__name__))
        if not (_is_layer(child) or is_repeated or _BLOCK_NAME.search(name)):
            yield from _outside_blocks(child)


def _is_customary(name: str, module: nn.Module) -> bool:
    return bool(_CUSTOMARY.fullmatch(name)) or (name in _CUSTOMARY_FOR_A_LAYER and _is_layer(module))


def _ends_of(head: nn.Module) -> list[nn.Module]:
    """A head's last layer, or that of each of several heads."""
    if isinstance(head, nn.ModuleList | nn.ModuleDict):
        return [layer for each in head.children() for layer in _ends_of(each)]
    # PEFT trains a copy beside the `original_module`.
    if isinstance(copies := getattr(head, "modules_to_save", None), nn.ModuleDict):
        return [*_ends_of(_bare(head)), *_ends_of(copies)]
    return _layers_in(head)[-1:]


def _last_layer(model: nn.Module) -> list[nn.Module]:
    """The layer in the last place of the model itself, inside any wrappers, if a layer is there."""
    if _is_layer(model):
        return [model]
    # Attention ends in a hidden matrix, and timm's models would have named theirs.
    if (
        not (parts := _parts(model))
        or isinstance(model, nn.MultiheadAttention)
        or hasattr(type(model), "get_classifier")
    ):
        return []
    name, last = parts[-1]
    is_a_block = re.search(r"\d|block|^layer$", name) is not None
    is_wrapped = len(parts) == 1 and not is_a_block and next(model.parameters(recurse=False), None) is None
    return _last_layer(last) if is_wrapped or _is_layer(last) else []


def _vocabularies(model: nn.Module) -> set[int]:
    tables = {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}
    return _sizes_named(model, ("vocab_size",)) or tables


def _sizes_named(model: nn.Module, names: Iterable[str]) -> set[int]:
    """The values of those attributes, in any module or its config."""
    holders = (holder for module in model.modules() for holder in (module, vars(module).get("config")))
    return {size for holder in holders for name in names if type(size := getattr(holder, name, None)) is int}
