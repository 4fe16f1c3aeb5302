"""An order of an optimizer's parameters that all ranks share, for random bits and for sums over shards."""

from itertools import chain

import torch.distributed as dist
from torch import Tensor, nn

from fastopt.compat import modules
from fastopt.core import sharding


def agreed_places(params: list[Tensor], groups: list[int], model: nn.Module | None = None) -> list[int]:
    """Ranks may list their parameters in different orders, as from a set of names, and must still agree.

    So on several ranks, each group goes by its model's order, and the groups by their first parameters. For the usual
    listings that changes nothing. Comparing orders would take a collective, which some ranks might never join.
    """
    places = list(range(len(params)))
    if len(params) < 2 or not sharding.is_distributed() or dist.get_world_size() == 1:
        return places
    in_the_model = {key: place for place, key in enumerate(_in_model_order(params, model))}
    own = [in_the_model[id(param)] for param in params]
    first_of_group: dict[int, int] = {}
    for group, place in zip(groups, own):
        first_of_group[group] = min(place, first_of_group.get(group, place))
    order = sorted(places, key=lambda index: (first_of_group[groups[index]], own[index]))
    return sorted(places, key=order.__getitem__)  # where each index stands in that order


def _in_model_order(params: list[Tensor], model: nn.Module | None) -> list[int]:
    """Their ids: first those of the module that holds most, and last any that no module holds."""
    listed = {id(param): place for place, param in enumerate(params)}
    found = modules.on_the_heap() if model is None else [model]
    held = ({id(p): name for name, p in each.named_parameters() if id(p) in listed} for each in found)
    # The heap's own order differs between processes.
    ordered = sorted(held, key=lambda names: (-len(names), list(names.values()), list(map(listed.get, names))))
    return list(dict.fromkeys(chain(*ordered, listed)))
