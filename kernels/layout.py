"""The table's layout, declared once. The host packs these records and the kernels read them, both by name.

A table is an array of 64-bit words: `Counts`, a header, a row for each tensor, and then each group's record.
"""

import collections
import functools
import hashlib
import struct
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, get_origin, get_type_hints

import torch

from fastopt.core import formats
from fastopt.core.declarations import Slot
from fastopt.kernels.runtime import DTYPES

Address = Annotated[Any, "address"]  # of a tensor's first element; 0 for no tensor


def address_of(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class Counts(NamedTuple):
    tensors: int
    groups: int
    first_group: int  # in words from the table's start


class TensorFacts(NamedTuple):
    """A row starts with these, and goes on with an address for each column."""

    group: int  # where its group's record is, in words from the table's start
    vector: int  # in a merge, what its sums count toward
    whole_numel: int  # of all its shards together
    counted: bool  # false where another rank adds the same values to a sum


class NoiseFacts(NamedTuple):
    """If anything is rounded stochastically, a row ends with these, out of the way of what each program reads."""

    place: int  # of the parameter in its optimizer
    seed: int  # the address of a stochastic weight's, or 0
    first_index: int  # of the shard in the whole tensor


class Axis(NamedTuple):
    size: int
    stride: int


class Rounding(NamedTuple):
    """What a kernel is compiled for, in a batch that needs noise."""

    stochastic_weights: bool
    axes: int  # the most that any tensor has, when those that lie as one are joined
    is_long: bool  # whether an index along several axes needs more than 32 bits


class GroupFacts(NamedTuple):
    """A group's record starts with these, and goes on with its Config."""

    counter: Address
    advances: bool  # whether this batch is the one that increments the counter
    lr_float32: Address = 0  # where `lr` is a tensor, one of these two has it, and the Config has 0
    lr_float64: Address = 0
    ema_share: float = 0.0  # of a new weight in its average


class Chunk(NamedTuple):
    """One program's work. An array of these lasts as long as the table does."""

    tensor: int
    start: int  # in elements from the tensor's first
    length: int


class Constant:
    """An object that kernels take as a `tl.constexpr`. Triton tells those apart, and caches by, their `repr`."""

    def _identify(self, name: str, *everything: Any) -> None:
        self._repr = f"{name}_{hashlib.sha256(repr(everything).encode()).hexdigest()[:16]}"

    def __repr__(self) -> str:
        return self._repr

    @staticmethod
    def get(record: Any, name: Any) -> Any:
        """`getattr` for a kernel. Triton 3.6's own drops a tuple's field names, as does adding two tuples."""
        return getattr(record, getattr(name, "value", name))


def named_tuple(name: str, fields: Sequence[str]) -> Any:
    return collections.namedtuple(name, fields)


def own_names(cls: Any) -> Any:
    """A NamedTuple's field names, in a form that a kernel's list comprehension can walk."""
    return cls._make(cls._fields)


@functools.cache
def counting(count: int) -> Any:
    """`range(count)`, in such a form."""
    return named_tuple("Range", [f"at{index}" for index in range(count)])(*range(count))


class Record(Constant):
    """A NamedTuple laid out as a word for each field. A field that is itself a NamedTuple lies within it."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self._kinds = {name: _kind(hint) for name, hint in get_type_hints(cls, include_extras=True).items()}
        self._offsets, self.words = {}, 0
        for name, kind in self._kinds.items():
            self._offsets[name] = self.words
            self.words += kind.words if isinstance(kind, Record) else 1
        self.format = "".join(_format(kind) for kind in self._kinds.values())
        self.struct = struct.Struct(self.format)
        self._identify(cls.__name__, self._kinds)

    def names(self) -> Any:
        return own_names(self.cls)

    def offset(self, name: str) -> int:
        return self._offsets[name]

    def kind(self, name: str) -> str:
        return "record" if isinstance(kind := self._kinds[name], Record) else kind

    def inner(self, name: str) -> Any:
        return self._kinds[name]


record_of = functools.cache(Record)


def _kind(hint: Any) -> Any:
    if hasattr(hint, "_fields"):
        return record_of(hint)
    if get_origin(hint) is Annotated:
        hint = int if hint == Address else hint.__origin__
    return "bool" if hint is bool else "int" if hint is int else "float"


def _format(kind: Any) -> str:
    return kind.format if isinstance(kind, Record) else "d" if kind == "float" else "q"


class _Nothing(NamedTuple):
    pass


class Layout(Constant):
    """Of the tables for one kind of batch."""

    def __init__(
        self, header: type, config: type | None, slots: Sequence[Slot], columns: Sequence[tuple[str, torch.dtype]],
        rounding: Rounding | None,
    ) -> None:  # fmt: skip
        """`columns` are the weight's, the slots' and the operands'. Of `slots`, a group counter has no column."""
        self.slots, self._dtypes = slots, dict(columns)
        self.counts, self.chunk, self.group = record_of(Counts), record_of(Chunk), record_of(GroupFacts)
        self.header, self.config = record_of(header), record_of(config or _Nothing)
        self.rounding, self.has_noise = rounding, rounding is not None
        self.has_average = bool(self.part("weight", "average"))
        facts = get_type_hints(TensorFacts)
        self._axes = [f"axis{axis}" for axis in range(rounding.axes)] if rounding and rounding.axes > 1 else []
        if rounding:
            # Whether the elements lie in memory by their indices. If not, an `Axis` for each says how they do.
            facts |= {"in_order": bool} | dict.fromkeys(self._axes, Axis)
        facts |= dict.fromkeys(self._dtypes, Address) | (get_type_hints(NoiseFacts) if rounding else {})
        self.row = Record(NamedTuple("Row", list(facts.items())))  # type: ignore[arg-type]
        self.header_at = self.counts.words
        self.rows_at = self.header_at + self.header.words
        self.config_at = self.group.words
        self.group_words = self.config_at + self.config.words
        self.group_struct = struct.Struct(self.group.format + self.config.format)

        self._kinds = {slot.key: slot.kind for slot in slots if slot.shape == ()}
        self.ScalarState = named_tuple("ScalarState", list(self._kinds))
        self._identify(
            "Layout", self.counts, self.chunk, self.group, self.header, self.config, self.row, slots, columns, rounding
        )

    def dtype(self, column: str) -> Any:
        return DTYPES[self._dtypes[column]]

    def itemsize(self, column: str) -> int:
        return self._dtypes[column].itemsize

    def scalar_slots(self) -> Any:
        return own_names(self.ScalarState)

    def kind(self, slot: str) -> str:
        return self._kinds[slot]

    def part(self, column: str, kind: str) -> str:
        return formats.part_of(self.slots, column, kind)

    def axes(self) -> list[str]:
        """Their fields in a row, from the last axis to the first. There are none if every tensor is in order."""
        return self._axes


layout_of = functools.cache(Layout)
