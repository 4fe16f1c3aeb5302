"""The groups of a checkpoint that is not sorted as today: format 3's `for_model` made others, and PyTorch makes none.

Such a checkpoint does not name its parameters, so format 3's rules must be kept to tell which they are.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastopt.core.declarations import Group
from fastopt.core.model import named_modules_in, spellings
from fastopt.first_order.averaging import BUFFER_KEYS
from fastopt.matrix.muon import splits
from fastopt.matrix.muon.sorting import by_route, tensor_of
from fastopt.matrix.reading import outputs
from fastopt.matrix.reading.routes import Route, Rules, route_of


class Given(NamedTuple):
    """A group as the user gave it. It holds the model's parameters by name, as sharding may replace them."""

    members: list[tuple[str | Tensor, bool]]  # each with whether it was trainable
    routing: Group
    is_initial: bool

    @classmethod
    def of(cls, group: Group, model: nn.Module, is_initial: bool) -> "Given":
        names = {param: spellings(name)[-1] for name, param in model.named_parameters()}
        members = [(names.get(param, param), param.requires_grad) for param in map(tensor_of, group["params"])]
        routing: Group = {
            key: group[key] for key in ("use_muon", "use_fallback", "matrices", "split_sizes") if key in group
        }
        return cls(members, routing, is_initial)


def matching(saved: Sequence[Group], given: list[Given], model: nn.Module, rules: Rules) -> list[Group] | None:
    """The parameters and the routing of each saved group, or None if no way of grouping the user's gives those."""
    by_name = {spellings(name)[-1]: param for name, param in model.named_parameters(remove_duplicate=False)}
    keys = [key for group in saved for key in group["params"]]
    if all(isinstance(key, str) and spellings(key)[-1] in by_name for key in keys):  # as in distributed checkpoints
        return [{"params": [by_name[spellings(key)[-1]] for key in group["params"]]} for group in saved]
    if any(isinstance(name, str) and name not in by_name for group in given for name, _ in group.members):
        return None
    wanted = [_outline(group) for group in saved]
    return next(
        (each for each in _groupings(given, by_name, model, rules) if list(map(_outline, each)) == wanted), None
    )


def with_settings(found: list[Group], groups: list[Group], defaults: Group) -> list[Group]:
    """What `matching` has found, as whole groups. Each has the settings of the one that now holds its first member."""
    if [list(map(id, each["params"])) for each in found] == [list(map(id, each["params"])) for each in groups]:
        return groups
    group_of = {param: group for group in groups for param in group["params"]}
    whole = []
    for each in found:
        source = group_of.get(next(iter(each["params"]), None), defaults)
        settings = {key: value for key, value in source.items() if key not in ("param_names", *BUFFER_KEYS)}
        whole.append(settings | {"use_muon": True, "matrices": None} | each)
    return whole


def _outline(group: Group) -> tuple:
    matrices, _ = splits.unpacked(group)
    return len(group["params"]), bool(group.get("use_muon", True)), matrices


def _groupings(
    given: list[Given], by_name: Mapping[Any, Tensor], model: nn.Module, rules: Rules
) -> Iterator[list[Group]]:
    def groups(are_initial: bool, with_frozen: bool = True) -> list[Group]:
        return [
            each.routing | {"params": [by_name.get(key, key) for key, trains in each.members if trains or with_frozen]}
            for each in given
            if each.is_initial == are_initial
        ]

    def sort(unsorted: list[Group], routes: Mapping[Tensor, Route]) -> list[Group]:
        return [part for group in unsorted if group["params"] for part in by_route(group, routes)]

    old = _routes_of_format_3(model, rules)
    initial = [sort(groups(True, with_frozen=False), old), sort(groups(True), old), groups(True)]
    for first, later in itertools.product(initial, (groups(False), sort(groups(False), rules.routes(model)))):
        yield first + later


def _routes_of_format_3(model: nn.Module, rules: Rules) -> dict[Tensor, Route]:
    with_adamw = named_modules_in(model, rules.skip_layers) | _output_layers_of_format_3(model)
    with_adamw |= {module for module in model.modules() if isinstance(module, nn.RNNBase | nn.RNNCellBase)}
    found: dict[Tensor, Route] = {}
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False):
            if param not in found or found[param].matrices:
                found[param] = Route(None) if module in with_adamw else route_of(module, name, param)
    return found


def _output_layers_of_format_3(model: nn.Module) -> set[nn.Module]:
    """The named ones, and the last linear layer with its adapters, unless it is in a model that names its own."""
    by_model = outputs.named_by_each_model(model)
    named = outputs.with_insides(layer for layers in by_model.values() for layer in layers)
    linear = [each for name, each in model.named_modules() if outputs.is_linear(each) and "prompt_encoder" not in name]
    if not linear or linear[-1] in outputs.with_insides(by_model):
        return named
    adapted = [module for module in model.modules() if "base_layer" in dict(module.named_children())]
    return named | outputs.with_insides([linear[-1], *(module for module in adapted if linear[-1] in module.modules())])
