"""The table's layout, declared once. The host packs these records and the kernels read them, both by name.

A table is an array of 64-bit words: `Counts`, a header, a row for each tensor, and then each group's record.
"""

import collections
import functools
import hashlib
import struct
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import torch

from fastopt.core import formats
from fastopt.core.declarations import Slot
from fastopt.kernels.runtime import DTYPES

Address = Annotated[Any, "address"]  # of a tensor's first element; 0 for no tensor
Columns = tuple[tuple[str, torch.dtype], ...]


def address_of(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class Counts(NamedTuple):
    tensors: int
    groups: int
    first_group: int  # in words from the table's start


class TensorFacts(NamedTuple):
    """A row starts with these, and goes on with an address for each column."""

    group: int  # where its group's record is, in words from the table's start
    merge_group: int  # in a merge, what its sums count toward
    whole_numel: int  # of all its shards together
    counted: bool  # false where another rank adds the same values to a sum


class NoiseFacts(NamedTuple):
    """If anything is rounded stochastically, a row ends with this, out of the way of what each program reads."""

    first_index: int  # of the shard in the whole tensor


class Axis(NamedTuple):
    size: int
    stride: int


class MatrixFacts(NamedTuple):
    """The further facts that a row has in a table of matrices."""

    rows: int  # of each whole matrix
    columns: int
    scratch_at: int  # where the tensor's first element lies in a scratch column


class Indexing(NamedTuple):
    """What a kernel is compiled for if it goes by the elements' indices, as noise and matrices need."""

    has_noise: bool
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
    ema_warms_up: bool = False


class Chunk(NamedTuple):
    """The elements that one program sweeps. An array of these lasts as long as the table does."""

    tensor: int
    start: int  # in elements from the tensor's first
    length: int


class MatrixChunk(NamedTuple):
    """A `Chunk` that lies within one matrix."""

    tensor: int
    start: int
    length: int
    matrix: int  # counted through all tensors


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


@functools.cache
def _numbers(config: Any) -> tuple[type, Callable[[Any], list[Any]] | None]:
    """A Config as kernels see it, and unless that is the Config itself, a function that gives its numbers."""
    hints = get_type_hints(config)
    choices = {key: list(filter(None, get_args(hint))) for key, hint in hints.items() if get_origin(hint) is Literal}
    kept = [key for key, hint in hints.items() if (get_origin(hint) or hint) not in (str, tuple)]
    if not choices and len(kept) == len(hints):
        return config, None
    hints |= {key: NamedTuple(key, [(text, bool) for text in texts]) for key, texts in choices.items()}  # type: ignore

    def numbers_of(values: Any) -> list[Any]:
        numbers = []
        for key in kept:
            value = getattr(values, key)
            numbers += [value == text for text in choices[key]] if key in choices else [value]
        return numbers

    return NamedTuple(config.__name__, [(key, hints[key]) for key in kept]), numbers_of  # type: ignore


class Layout(Constant):
    """Where each record and column lies, in the tables for one kind of batch."""

    def __init__(
        self, header: type, config: type | None, slots: Sequence[Slot], columns: Columns, indexing: Indexing | None,
        scratch: Columns | None,
    ) -> None:  # fmt: skip
        """`columns` are the weight's, the slots' and the operands'. Of `slots`, a group counter has no column."""
        self.slots, self._dtypes, self._scratch = slots, dict(columns + (scratch or ())), dict(scratch or ())
        self.counts, self.group = record_of(Counts), record_of(GroupFacts)
        self.chunk, self.matrix_chunk = record_of(Chunk), record_of(MatrixChunk)
        numbers, self.numbers_of = _numbers(config or _Nothing)
        self.header, self.config = record_of(header), record_of(numbers)
        self.indexing, self.has_noise = indexing, indexing is not None and indexing.has_noise
        self.has_seed = formats.SEED in slots
        self.has_average = bool(self.part("weight", "average"))
        facts = get_type_hints(TensorFacts)
        self._axes = [f"axis{axis}" for axis in range(indexing.axes)] if indexing and indexing.axes > 1 else []
        if indexing:
            # Whether the elements lie in memory by their indices. If not, an `Axis` for each says how they do.
            facts |= {"in_order": bool} | dict.fromkeys(self._axes, Axis)
        facts |= dict.fromkeys(dict(columns), Address)
        facts |= get_type_hints(MatrixFacts) if scratch is not None else {}
        facts |= get_type_hints(NoiseFacts) if self.has_noise else {}
        self.row = Record(NamedTuple("Row", list(facts.items())))  # type: ignore[arg-type]
        self.header_at = self.counts.words
        self.rows_at = self.header_at + self.header.words
        self.config_at = self.group.words
        self.group_words = self.config_at + self.config.words
        self.group_struct = struct.Struct(self.group.format + self.config.format)

        self._kinds: dict[str, str] = {slot.key: slot.kind for slot in slots if slot.shape == ()}
        self._kinds |= {"rows": "fact", "columns": "fact"} if scratch is not None else {}
        self.ScalarState = named_tuple("ScalarState", list(self._kinds))
        records = (self.counts, self.chunk, self.matrix_chunk, self.group, self.header, self.config, self.row)
        self._identify("Layout", records, slots, columns, indexing, scratch)

    def is_scratch(self, column: str) -> bool:
        return column in self._scratch

    def scratch_before(self, column: str) -> int:
        """The bytes that an element has in the scratch columns before that one."""
        return sum(map(self.itemsize, takewhile(column.__ne__, self._scratch)))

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
        """The names of a row's `Axis` fields, from the last axis to the first.

        There are none if every tensor is in order.
        """
        return self._axes


layout_of = functools.cache(Layout)
