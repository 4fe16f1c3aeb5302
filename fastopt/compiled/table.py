"""A batch as `runner.c` sees it."""

import ctypes
from array import array
from collections.abc import Iterable, Sequence
from itertools import chain, product
from typing import Any

import torch
from torch import Tensor

from fastopt.compat import threads
from fastopt.compiled.build import library_of
from fastopt.core.backends import CannotCompile
from fastopt.core.batch import Batch
from fastopt.core.strides import dense_strides, is_lazy_view, joined_axes

_ARRAYS = ("numels", "first_indices", "addresses", "axes", "programs", "numbers", "sums")


class _Fields(ctypes.Structure):
    _fields_ = (
        ("tensors", ctypes.c_int64),
        *((name, ctypes.c_void_p) for name in _ARRAYS),
        ("sums_per_tensor", ctypes.c_int64),
    )


def program_in(source: str) -> int:
    """Build a program, and return its address."""
    return ctypes.addressof(ctypes.c_char.in_dll(library_of(source), "program"))


def address_of(values: array) -> int:
    return values.buffer_info()[0]


class Table:
    """What stays the same for as long as the batch lives.

    A tensor's elements are swept in its weight's order in memory, or by their indices where random bits and blocks
    depend on those. Any column that lies otherwise gets a list of axes, along which the runner copies small pieces.
    """

    def __init__(self, batch: Batch, names: Iterable[str], having: str) -> None:
        """`having` is the operand without which a tensor sits a step out."""
        if not threads.PARALLEL_FOR:
            raise CannotCompile("this build of PyTorch does not lend its threads to C code")
        self._run = library_of('#include "runner.c"').run
        self._run.restype = ctypes.c_bool
        self._names, self._having, weights = list(names), having, batch.columns["weight"]
        self._numels = array("q", map(Tensor.numel, weights))
        self._first_indices = array("q", batch.first_indices or [0] * len(weights))
        self._orders = [_order_of_axes(weight, by_indices=batch.needs_noise) for weight in weights]
        out_of_order = (place for place, weight in enumerate(weights) if _axes_of(weight, self._orders[place]))
        self._may_be_out_of_order = set(product(self._names, out_of_order))

    def bound(self, batch: Batch) -> "BoundTable":
        """The table with this step's addresses."""
        columns, suspects = batch.columns, self._may_be_out_of_order | batch.misplaced
        addresses = array("q", chain.from_iterable(_addresses(batch, name, columns[name]) for name in self._names))
        axes = array("q", bytes(8 * len(addresses) if suspects else 0))
        kept: list[Any] = [addresses, axes]
        for name, place in suspects:
            tensor, weight = columns[name][place], columns["weight"][place]
            if tensor is None or tensor.shape != weight.shape:  # scalars and scales are always in order
                continue
            entry = self._names.index(name) * len(self._numels) + place
            if is_lazy_view(tensor):
                kept.append(tensor := torch.empty_like(weight, dtype=tensor.dtype).copy_(tensor))
                addresses[entry] = tensor.data_ptr()
            if own_axes := _axes_of(tensor, self._orders[place]):
                kept.append(own_axes)
                axes[entry] = address_of(own_axes)
        fields = _Fields(len(self._numels), *map(address_of, (self._numels, self._first_indices, addresses, axes)))
        return BoundTable(self._run, fields, batch.presence(self._having), kept)


class BoundTable:
    def __init__(self, run: Any, fields: _Fields, present: list[bool] | None, kept: list[Any]) -> None:
        """`kept` is what the fields point to."""
        self._run, self._fields, self._present, self._kept = run, fields, present, kept

    def blank_sums(self, count: int) -> Tensor:
        return torch.zeros(self._fields.tensors, count, dtype=torch.float64, device="cpu")

    def run(self, programs: Sequence[int], numbers: Iterable[int], sweeps: range, sums: Tensor) -> None:
        """Each tensor has the address of its program, or 0, and that of its numbers, and a row of sums to add to."""
        if self._present is not None:
            programs = [program if is_present else 0 for program, is_present in zip(programs, self._present)]
        fields, arrays = self._fields, (array("q", programs), array("q", numbers))
        fields.programs, fields.numbers = map(address_of, arrays)
        fields.sums, fields.sums_per_tensor = sums.data_ptr(), sums.shape[1]
        arguments = (ctypes.byref(fields), sweeps.start, sweeps.stop, threads.PARALLEL_FOR, torch.get_num_threads())
        if not threads.call(self._run, *arguments):
            raise MemoryError("There is no memory left for a step's partial sums.")


def _addresses(batch: Batch, name: str, column: list[Any]) -> Iterable[int]:
    if name in batch.addresses:
        return batch.addresses[name]
    if name in batch.operand_names and batch.presence(name) is not None:
        return [0 if tensor is None else tensor.data_ptr() for tensor in column]
    return map(Tensor.data_ptr, column)


def _order_of_axes(weight: Tensor, by_indices: bool) -> list[int]:
    """From the fastest to the slowest."""
    last_first = list(reversed(range(weight.dim())))
    return last_first if by_indices else sorted(last_first, key=dense_strides(weight).__getitem__)


def _axes_of(tensor: Tensor, order: list[int]) -> array | None:
    """The sizes and strides in that order, or None if that is the order of its memory."""
    axes = joined_axes((tensor.shape[axis], tensor.stride(axis)) for axis in order)
    if tensor.numel() <= 1 or axes == [(tensor.numel(), 1)]:
        return None
    return array("q", chain(*axes, (0, 0)))
