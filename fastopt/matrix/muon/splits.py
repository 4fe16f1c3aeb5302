"""Which of Muon's tensors hold several matrices, by the model's word or by their group's."""

import json
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

from torch import Tensor

from fastopt.core import checks
from fastopt.core.declarations import Group
from fastopt.reference.muon import Split


class Splits:
    """The fused projections that the model has shown. They go by place, as sharding may replace the parameters."""

    def __init__(self, by_place: Mapping[tuple[int, int], Split] = {}) -> None:
        self.by_place = dict(by_place)  # the index of a group, and one in that group

    @classmethod
    def of(cls, groups: list[Group], by_param: Mapping[Tensor, Split | None]) -> "Splits":
        places = (
            ((number, index), p) for number, group in enumerate(groups) for index, p in enumerate(group["params"])
        )
        return cls({place: split for place, param in places if (split := by_param.get(param))})

    def by_param(self, groups: list[Group]) -> dict[Tensor, Split]:
        return dict(self._pairs(groups))

    def get(self, groups: list[Group], param: Tensor) -> Split | None:
        return next((split for each, split in self._pairs(groups) if each is param), None)

    def of_each_place(self, groups: list[Group]) -> dict[int, Split]:
        """With those that groups give by hand, by a tensor's place among all parameters."""
        first = [0, *accumulate(len(group["params"]) for group in groups)]
        found = {first[number] + index: split for (number, index), split in self._within(groups)}
        for number, group in enumerate(groups):
            if split := by_hand(group):
                found |= dict.fromkeys(range(first[number], first[number + 1]), split)
        return found

    def are_like(self, other: "Splits") -> bool:
        """Whether each group has the same splits, in whatever order a rank has listed its parameters."""
        own, others = ([(number, split) for (number, _), split in each.by_place.items()] for each in (self, other))
        return sorted(own) == sorted(others)

    def _within(self, groups: list[Group]) -> Iterable[tuple[tuple[int, int], Split]]:
        """The user may have taken parameters out."""
        for (number, index), split in self.by_place.items():
            if number < len(groups) and index < len(groups[number]["params"]):
                yield (number, index), split

    def _pairs(self, groups: list[Group]) -> Iterable[tuple[Tensor, Split]]:
        return ((groups[number]["params"][index], split) for (number, index), split in self._within(groups))

    def save(self, saved_groups: list[Group], are_sorted: bool) -> None:
        """A group's `matrices` becomes JSON of its value and its splits. A first one that is shows sorted groups.

        `torch.distributed.checkpoint` would miss a new key in earlier releases' files, and takes tuples apart.
        """
        for number, group in enumerate(saved_groups):
            own = [(index, *split) for (each, index), split in self.by_place.items() if each == number]
            if own or (are_sorted and number == 0):
                group["matrices"] = json.dumps({"matrices": group["matrices"], "splits": own})

    @classmethod
    def taken_from(cls, saved_groups: list[Group]) -> "Splits":
        """The reverse of `save`."""
        by_place: dict[tuple[int, int], Split] = {}
        for number, group in enumerate(saved_groups):
            if has_splits(group):
                group["matrices"], own = unpacked(group)
                by_place |= {(number, index): split for index, split in own.items()}
        return cls(by_place)


def has_splits(saved_group: Group) -> bool:
    matrices = saved_group.get("matrices")
    return isinstance(matrices, str) and matrices.startswith("{")


def unpacked(saved_group: Group) -> tuple[str | None, dict[int, Split]]:
    """A group's own `matrices`, and the splits of its tensors by their index."""
    if not has_splits(saved_group):
        return saved_group.get("matrices"), {}
    try:
        saved = json.loads(saved_group["matrices"])
        splits = {int(index): Split(int(axis), tuple(map(int, sizes))) for index, axis, sizes in saved["splits"]}
        return saved["matrices"], splits
    except (KeyError, TypeError, ValueError):
        raise ValueError("a group's 'matrices' is damaged") from None


def by_hand(group: Group) -> Split | None:
    if (sizes := group.get("split_sizes")) is None:
        return None
    if not isinstance(sizes := checks.plain(sizes), list | tuple) or not sizes:
        raise checks.invalid("split_sizes", group["split_sizes"], "a list with the number of rows of each part")
    return Split(0, tuple(checks.integer("split_sizes", size) for size in sizes))


def check(param: Tensor, has_many_matrices: bool, split: Any) -> None:
    sides = param.shape[-2:] if has_many_matrices else (param.shape[:1].numel(), param.shape[1:].numel())
    if param.dim() < 2 or split.axis not in (0, 1) or sum(split.sizes) != sides[split.axis] or min(split.sizes) < 1:
        raise ValueError(
            f"Parts of the sizes {list(split.sizes)} do not make up the {'columns' if split.axis else 'rows'} of "
            f'{checks.describe(param)}. Give it a group whose "split_sizes" do, or one with none.'
        )
