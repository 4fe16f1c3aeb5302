"""An order of an optimizer's parameters that all ranks share, for what they exchange by position."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from fastopt.compat import fsdp
from fastopt.core import sharding


def first_places(params: list[Tensor]) -> dict[int, int]:
    """The place where each parameter is first listed, by its id."""
    places: dict[int, int] = {}
    for place, param in enumerate(params):
        places.setdefault(id(param), place)
    return places


def agreed_order(params: list[Tensor], groups: Iterable[Mapping[str, Any]], model: nn.Module | None) -> list[int]:
    """The parameters' places, in an order that does not depend on how a rank has listed them, as from a set of names.

    First come those of the model or of FSDP2's modules, then those that their groups name, and then the rest by their
    forms. Only among unnamed parameters of one form does the list's order count.
    """
    if sharding.world_size() == 1:
        return list(range(len(params)))
    in_a_module = first_places(fsdp.all_parameters() if model is None else list(model.parameters()))
    names = {id(param): name for group in groups for param, name in zip(group["params"], group.get("param_names", ()))}

    def key(place: int) -> tuple[float, str, str]:
        param = params[place]
        return in_a_module.get(id(param), math.inf), names.get(id(param), ""), _form(param)

    return sorted(range(len(params)), key=key)


def _form(param: Any) -> str:
    if nn.parameter.is_lazy(param):
        return ""
    return repr((tuple(param.shape), param.dtype, param.placements if sharding.is_sharded_type(param) else None))
