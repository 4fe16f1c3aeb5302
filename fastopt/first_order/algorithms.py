"""An optimizer's algorithms, and what follows from their declarations."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from fastopt.core import config
from fastopt.core.declarations import Algorithm, Group
from fastopt.first_order.declarations import Part


class Algorithms:
    def __init__(self, each: Sequence[Algorithm], other_keys: Iterable[str]) -> None:
        """`other_keys` are the settings that a Config depends on without having a field of their name."""
        self.each = each
        self.slots = tuple(dict.fromkeys(slot for algorithm in each for slot in algorithm.slots))
        self._switches = [slot.only_if for slot in self.slots if slot.only_if]
        self._readers = [config.Reader(algorithm.config, other_keys) for algorithm in each]

    def parts(
        self, groups: list[Group], config_for: Callable[[Algorithm, Group], Any], *context: Any
    ) -> dict[str, Part]:
        """Each algorithm with each group's Config. `context` is whatever else `config_for` depends on."""
        return {
            algorithm.name: Part(algorithm, read(groups, partial(config_for, algorithm), *context))
            for algorithm, read in zip(self.each, self._readers)
        }

    def switches(self, groups: list[Group]) -> list[Any]:
        """The settings that turn slots on."""
        return [bool(group.get(key)) for key in self._switches for group in groups]


def need_whole_tensors(owner: str, algorithms: Sequence[Algorithm]) -> bool:
    are_elementwise = all(each.elementwise for each in algorithms)
    if any(each.group_counter for each in algorithms) and (len(algorithms) > 1 or not are_elementwise):
        raise TypeError(f"{owner} must count with STEP. A group counter needs one element-wise algorithm.")
    return not are_elementwise or any(each.needs_norms for each in algorithms)
