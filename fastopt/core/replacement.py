"""Parameters that have taken the places of others in an optimizer's groups."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastopt.core import sharding
from fastopt.core.state import States

Places = dict[int, Tensor]  # parameters, by their places in the optimizer


class Roster:
    """An optimizer's parameters as they last were. It keeps none alive."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self._shapes: Counter[torch.Size] = Counter()
        self._were_parameters = True

    def add(self, params: Sequence[Tensor]) -> None:
        self.ids += map(id, params)
        self._shapes += _shapes(params)
        self._were_parameters &= _are_parameters(params)

    def hand_state_over(self, params: Sequence[Tensor], states: States) -> None:
        """accelerate and others replace parameters by moved or sharded copies; their state goes with them."""
        current, earlier = set(map(id, params)), set(self.ids)
        orphans = {id(key): key for key in states if id(key) not in current}
        left = {place: orphans.pop(key) for place, key in enumerate(self.ids) if key in orphans}
        come = {place: p for place, p in enumerate(params) if left and id(p) not in earlier and not states.get(p)}
        for old, new in _copies(left, come):
            states[new] = states.pop(old)
        self.ids = list(map(id, params))

    def are_flattened(self, params: Sequence[Tensor]) -> bool:
        """Whether tensors that are no longer `Parameter`s have replaced them, and are not simply copies of them."""
        if _are_parameters(params):
            self._shapes = _shapes(params) or self._shapes
            return False
        return self._were_parameters and _shapes(params) != self._shapes

    def __bool__(self) -> bool:
        return bool(self._shapes)


def _are_parameters(params: Sequence[Tensor]) -> bool:
    return all(isinstance(param, nn.Parameter) for param in params)


def _shapes(params: Sequence[Tensor]) -> Counter[torch.Size]:
    return Counter(param.shape for param in params if not nn.parameter.is_lazy(param))


def _copies(left: Places, come: Places) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair equal parameters: first those that have the same place, and then the others in their order."""
    left, come = ({place: p for place, p in each.items() if _has_values(p)} for each in (left, come))
    for place in [place for place in come if place in left]:
        if left[place].shape == come[place].shape and torch.equal(_like(left[place], come[place]), _own(come[place])):
            yield left.pop(place), come.pop(place)

    by_shape: dict[torch.Size, list[int]] = {}
    for place, old in left.items():
        by_shape.setdefault(old.shape, []).append(place)
    by_corner: dict[tuple, dict[str, deque[int]]] = {}  # for each form that has come
    for new in come.values():
        form = (new.shape, new.dtype, sharding.mesh_of(new), getattr(new, "placements", None))
        if form not in by_corner:
            by_corner[form] = {}
            for place in filter(left.__contains__, by_shape.get(new.shape, ())):
                by_corner[form].setdefault(_corner(_like(left[place], new)), deque()).append(place)
        candidates = by_corner[form].get(_corner(_own(new)), deque())
        equal = (place for place in candidates if place in left and torch.equal(_like(left[place], new), _own(new)))
        if (found := next(equal, None)) is not None:
            candidates.remove(found)
            yield left.pop(found), new


def _has_values(param: Tensor) -> bool:
    return not (param.is_meta or nn.parameter.is_lazy(param))


def _own(param: Tensor) -> Tensor:
    return sharding.local(param.detach())


def _like(old: Tensor, new: Tensor) -> Tensor:
    """What this rank would hold of `old`, had it been moved, cast and sharded as `new` is."""
    return sharding.local(sharding.placed_like(old.detach(), new)).to(_own(new))


def _corner(shard: Any) -> str:
    """A few values, which tell most tensors apart."""
    return repr(shard[(slice(4),) * shard.dim()].tolist())
