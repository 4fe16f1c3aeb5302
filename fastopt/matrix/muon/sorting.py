"""Sorting the user's groups by what their parameters are in the model."""

from collections.abc import Mapping
from itertools import compress
from typing import Any

from torch import Tensor, nn

from fastopt.core import checks
from fastopt.core.declarations import Group
from fastopt.matrix.reading.routes import Route

_OUTSIDE = Route(None, "outside the model")


def tensor_of(entry: Any) -> Any:
    """A group may list pairs of a name and a parameter."""
    return entry[1] if isinstance(entry, tuple) else entry


def by_route(group: Group, routes: Mapping[Tensor, Route]) -> list[Group]:
    """A group for each route that its parameters take, with the same settings otherwise."""
    if not group["params"] or group.get("matrices") or group.get("split_sizes") is not None:
        return [group]  # the user has said how to read them
    wants_adamw = not group.get("use_muon", True) or group.get("use_fallback")  # the second is timm's key
    members: dict[str | None, list[Any]] = {"flatten": [], "batch": [], None: []}
    for entry in group["params"]:
        param = tensor_of(entry)
        matrices = routes.get(param, _OUTSIDE).matrices
        if matrices is None and group.get("use_muon") and not nn.parameter.is_lazy(param) and param.dim() == 2:
            matrices = "flatten"
        members[None if wants_adamw else matrices].append(entry)
    return [
        group | {"params": params, "use_muon": matrices is not None, "matrices": matrices}
        for matrices, params in members.items()
        if params
    ]


def with_adamws_eps(group: Any) -> Any:
    """An `"eps"` that the user has given to a group with AdamW's step is AdamW's."""
    if isinstance(group, dict) and "eps" in group and not checks.flag("use_muon", group.get("use_muon", True)):
        group.setdefault("adam_eps", group["eps"])
    return group


def remove_from(group: Group, params: set[Tensor]) -> None:
    stays = [param not in params for param in group["params"]]
    group.update({key: list(compress(group[key], stays)) for key in ("params", "param_names") if key in group})
