"""Noticing, cheaply, that a tensor is no longer what a plan was made for."""

from collections.abc import Callable, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_not, ne
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.compat import guards
from fastopt.compat.tensors import is_zero_without_memory


class Form(NamedTuple):
    """Everything about a tensor but its values and its address."""

    type: type
    dtype: torch.dtype
    device: torch.device
    shape: torch.Size
    strides: tuple[int, ...]
    layout: torch.layout = torch.strided
    is_negated: bool = False
    is_conjugated: bool = False
    is_zero_without_memory: bool = False


_READERS = (
    type, attrgetter("dtype"), attrgetter("device"), attrgetter("shape"),
    Tensor.stride, attrgetter("layout"), Tensor.is_neg, Tensor.is_conj, is_zero_without_memory,
)  # fmt: skip


def forms_of(tensors: Sequence[Tensor]) -> list[Any]:
    """As plain tuples, which equal `Form`s and take no Python call to make."""
    return list(zip(*(map(read, tensors) for read in _READERS)))


class Watch:
    """Remembers the forms of a column of tensors, any of which may be None at any step. It keeps none alive."""

    def __init__(self, forms: list[Any]) -> None:
        self.forms = forms
        self.present: list[bool] | None = None  # where the last column had a tensor; None for everywhere
        self._guard: Callable[..., bool] | None = None
        self._repeats: list[int] = []

    def changes(self, column: list[Any]) -> list[int]:
        """Where the column has a tensor of another form."""
        if self.present is None and self._passes_guard(column):
            return []
        mask = list(map(is_not, column, repeat(None)))
        tensors = list(compress(column, mask))
        present = None if len(tensors) == len(column) else mask
        is_steady = present == self.present
        if is_steady and present is not None and self._passes_guard(tensors):
            return []
        # A guard is several times as fast as this, but is worth building only for gaps that stay where they are.
        self.present, self._guard = present, None
        differs = map(ne, forms_of(tensors), compress(self.forms, mask))
        changed = list(compress(compress(range(len(column)), mask), differs))
        if is_steady and not changed:
            last_places = dict(zip(map(id, tensors), range(len(tensors))))
            self._repeats = sorted(set(range(len(tensors))).difference(last_places.values()))
            self._guard = guards.guard(self._distinct(tensors)) if tensors else lambda: True
        return changed

    def _passes_guard(self, tensors: list[Any]) -> bool:
        return self._guard is not None and self._guard(*(self._distinct(tensors) if self._repeats else tensors))

    def _distinct(self, tensors: list[Any]) -> list[Any]:
        """Two parameters may share one gradient, and a guard refuses a tensor that it meets twice."""
        distinct = tensors.copy()
        for place in self._repeats:
            distinct[place] = None if tensors[place] is None else tensors[place].detach()
        return distinct
