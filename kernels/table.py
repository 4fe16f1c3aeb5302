"""The host's side of a multi-tensor launch: it packs a batch as `layout.py` declares, and uploads it."""

import copy
import functools
import struct
from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, count, repeat
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastopt.core import cuda
from fastopt.core.batch import Batch
from fastopt.core.declarations import Slot, working_dtype
from fastopt.core.strides import dense_axes
from fastopt.first_order.declarations import Averaging
from fastopt.kernels.layout import Axis, Columns, Counts, GroupFacts, Indexing, Record, layout_of
from fastopt.kernels.runtime import Launch
from fastopt.kernels.tuning import TUNING
from fastopt.kernels.workspace import Chunks, Workspace

_LANES = 32  # tensors for each program of a per-tensor kernel
_EMPTY = 16  # the address of a tensor without elements, since its own, 0, means that there is no tensor
_RATE_FIELDS = {torch.float32: "lr_float32", torch.float64: "lr_float64"}
_WITHOUT_A_COUNTER = GroupFacts(counter=0, advances=False)
Built = TypeVar("Built")


class Table:
    """Describes a batch to the kernels. Each step uploads it anew, and so does each replay of a graph."""

    def __init__(
        self,
        batch: Batch,
        header: type,
        configs: Sequence[Any],
        having: str,
        group_slots: Sequence[Slot] = (),
        with_weights: bool = True,
        scratch: Columns | None = None,
    ) -> None:
        """`having` is the operand without which a tensor sits a step out. A table of matrices has `scratch`."""
        weights, working = batch.columns["weight"], working_dtype(batch.dtypes["weight"])
        columns = (*batch.dtypes.items(), *((slot.key, slot.dtype or working) for slot in batch.slots))
        config: Any = type(configs[0]) if configs else None
        axes = list(map(dense_axes, weights)) if batch.needs_noise or scratch is not None else []
        slots, indexing = (*group_slots, *batch.slots), _indexing(batch, axes)
        self.layout = layout = layout_of(header, config, slots, columns, indexing, scratch)
        self.device, self.tensors, self.tuning = batch.device, len(weights), copy.copy(TUNING)
        self._having, self._numels = having, list(map(Tensor.numel, weights))
        self._all_elements = sum(self._numels)
        self._has_empty_tensors, self.merge_groups = 0 in self._numels, batch.merge_groups or range(self.tensors)
        self.workspace = Workspace(batch.device)

        self._groups_at = layout.rows_at + self.tensors * layout.row.words
        self._packed = array("q", bytes(8 * (self._groups_at + len(configs) * layout.group_words)))
        self._pack_column = struct.Struct(f"{self.tensors}q").pack
        layout.counts.struct.pack_into(self._packed, 0, *Counts(self.tensors, len(configs), self._groups_at))
        self._write("group", (self._groups_at + group * layout.group_words for group in batch.groups))
        self._write("whole_numel", map(Tensor.numel, batch.params))
        self._write("counted", batch.counted)
        self._write("merge_group", self.merge_groups)
        if batch.needs_noise:
            self._write("first_index", batch.first_indices)
        if axes:
            self._write_axes(axes)

        # Kernels pair elements by address, so a weight with gaps goes through a dense copy.
        self._dense_weights = {
            place: self.workspace.keep(functools.partial(torch.empty_like, weights[place]))
            for place in (batch.with_gaps if with_weights else [])
        }
        self._addresses: dict[str, list[int]] = {}
        self._chunks: dict[int, Chunks] = {}
        self._built: dict[tuple, Any] = {}
        self.words = self.workspace.scratch("table", len(self._packed), torch.int64)
        self._send = cuda.Uploader(
            torch.frombuffer(self._packed, dtype=torch.int64), self.words, self.workspace.tensors
        )

    def upload(
        self,
        batch: Batch,
        header: tuple,
        configs: Sequence[Any],
        counters: Sequence[Tensor] = (),
        advances: Sequence[bool] = (),
        averaging: Sequence[Averaging | None] = (),
    ) -> None:
        """Send this step's header, addresses and settings."""
        self.layout.header.struct.pack_into(self._packed, 8 * self.layout.header_at, *header)
        if batch.addresses is not self._addresses:
            self._write_weights_and_state(batch)
        self._write_operands(batch)
        self._write_groups(configs, counters, advances, averaging)
        self._send()
        # This sets the chunks' size, and so the order of each sum. Idle tensors do not count: a resumed run has others.
        present = batch.presence(self._having)
        active = self._all_elements if present is None else sum(compress(self._numels, present))
        self.elements = 1 << active.bit_length()

    def _write(self, column: str, values: Iterable[int], within: int = 0) -> None:
        row = self.layout.row
        words = array("q", self._pack_column(*values))  # faster than making the array from the numbers
        self._packed[self.layout.rows_at + row.offset(column) + within : self._groups_at : row.words] = words

    def _write_axes(self, axes: list[list[tuple[int, int]]]) -> None:
        self._write("in_order", (len(of_tensor) == 1 for of_tensor in axes))
        for index, name in enumerate(self.layout.axes()):
            each = [Axis(*of_tensor[index]) if index < len(of_tensor) else Axis(size=1, stride=0) for of_tensor in axes]
            for field in Axis._fields:
                self._write(name, map(attrgetter(field), each), within=self.layout.row.inner(name).offset(field))

    def _write_weights_and_state(self, batch: Batch) -> None:
        for name, addresses in batch.addresses.items():
            if addresses is not self._addresses.get(name):
                self._write(name, addresses)
        self._addresses = batch.addresses
        if self._dense_weights:
            weights = enumerate(batch.columns["weight"])
            self._write("weight", (self._dense_weights.get(place, weight).data_ptr() for place, weight in weights))

    def _write_operands(self, batch: Batch) -> None:
        if batch.misplaced:
            batch.copy_misplaced_operands()
        columns = batch.columns
        for name in batch.operand_names:
            if batch.presence(name) is None and not self._has_empty_tensors:
                self._write(name, map(Tensor.data_ptr, columns[name]))
            else:
                self._write(name, [0 if tensor is None else tensor.data_ptr() or _EMPTY for tensor in columns[name]])

    def _write_groups(
        self,
        configs: Sequence[Any],
        counters: Sequence[Tensor],
        advances: Sequence[bool],
        averaging: Sequence[Averaging | None],
    ) -> None:
        pack, size, at = self.layout.group_struct.pack_into, 8 * self.layout.group_words, 8 * self._groups_at
        numbers_of = self.layout.numbers_of
        for group, config in enumerate(configs):
            facts = GroupFacts(counters[group].data_ptr(), advances[group]) if counters else _WITHOUT_A_COUNTER
            if averaging and (own := averaging[group]) is not None:
                facts = facts._replace(ema_share=1 - own.decay, ema_warms_up=own.warms_up)
            lr: Any = getattr(config, "lr", 0.0)
            if type(lr) is not float:
                facts, config = facts._replace(**{_RATE_FIELDS[lr.dtype]: lr.data_ptr()}), config._replace(lr=0.0)
            pack(self._packed, at + group * size, *facts, *(config if numbers_of is None else numbers_of(config)))

    def copy_weights_in(self, batch: Batch) -> None:
        for place, dense in self._dense_weights.items():
            dense.copy_(batch.columns["weight"][place])

    def copy_weights_out(self, batch: Batch) -> None:
        for place, dense in self._dense_weights.items():
            if batch.columns[self._having][place] is not None:
                batch.columns["weight"][place].copy_(dense)

    def chunks(self, tile: int, only_reads: int = 0, cost: int = 1) -> Chunks:
        """The tensors' chunks, of the size that `Tuning.chunk` gives for this step."""
        size = self.tuning.chunk(self.elements, tile, only_reads, cost)
        if size not in self._chunks:
            self._chunks[size] = Chunks(self.workspace, list(zip(count(), repeat(0), self._numels)), size)
        return self._chunks[size]

    def room_for(self, record: Record) -> Tensor:
        """Room for one such record for each tensor, in 32-bit words."""
        return self.workspace.scratch("prepared", self.tensors * record.words, torch.int32)

    def once(self, build: Callable[..., Built], *key: Any) -> Built:
        """`build(table, *key)`, worked out at its first use. Launches are built so, to keep a step's Python short."""
        if (built := self._built.get((build, key, self.elements))) is None:
            built = self._built[build, key, self.elements] = build(self, *key)
        return built

    def per_tensor(self, kernel: Any, *arguments: Any, **constants: Any) -> Launch:
        """A launch with a thread for each tensor."""
        grid = (-(-self.tensors // _LANES),)
        return Launch(kernel, self.device, grid, *arguments, LAYOUT=self.layout, LANES=_LANES, num_warps=1, **constants)

    def per_chunk(
        self, kernel: Any, chunks: Chunks, *arguments: Any, times: tuple[int, ...] = (), **constants: Any
    ) -> Launch:
        """A launch with a program for each chunk, or several `times` along further axes of the grid."""
        constants |= {"LAYOUT": self.layout, "num_warps": self.tuning.warps}
        return Launch(kernel, self.device, (chunks.count, *times), chunks.records, *arguments, **constants)


def _indexing(batch: Batch, axes: list[list[tuple[int, int]]]) -> Indexing | None:
    if not axes:
        return None
    most, longest = max(map(len, axes)), max(map(Tensor.numel, batch.columns["weight"]))
    return Indexing(batch.needs_noise, batch.signature.stochastic, most, is_long=most > 1 and longest >= 2**31)
