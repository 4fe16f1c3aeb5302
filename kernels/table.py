"""The host's side of a multi-tensor launch: it packs a batch as `layout.py` declares, and uploads it."""

import copy
import functools
from array import array
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from fastopt.core.batch import Batch
from fastopt.core.declarations import Slot, working_dtype
from fastopt.core.strides import is_dense
from fastopt.kernels import cuda, runtime
from fastopt.kernels.layout import Counts, GroupFacts, layout_of
from fastopt.kernels.tuning import TUNING
from fastopt.kernels.workspace import Chunks, Workspace

_LANES = 32  # tensors for each program of a per-tensor kernel


class Table:
    """Describes a batch to the kernels. Each step uploads a new copy, so a captured graph's stays as it saw it."""

    def __init__(
        self,
        batch: Batch,
        header: type,
        configs: Sequence[Any],
        group_slots: Sequence[Slot] = (),
        with_weights: bool = True,
    ) -> None:
        weights, working = batch.columns["weight"], working_dtype(batch.dtypes["weight"])
        columns = (*batch.dtypes.items(), *((slot.key, slot.dtype or working) for slot in batch.slots))
        config: Any = type(configs[0]) if configs else None
        self.layout = layout = layout_of(header, config, (*group_slots, *batch.slots), columns)
        self.device, self.tensors, self.tuning = batch.device, len(weights), copy.copy(TUNING)
        self.numels = list(map(Tensor.numel, weights))
        self.elements = sum(self.numels)
        self.workspace = Workspace(batch.device)

        self._groups_at = layout.rows_at + self.tensors * layout.row.words
        self._packed = array("q", bytes(8 * (self._groups_at + len(configs) * layout.group_words)))
        self._host = torch.frombuffer(self._packed, dtype=torch.int64)
        layout.counts.struct.pack_into(self._packed, 0, *Counts(self.tensors, len(configs), self._groups_at))
        self._write("group", (self._groups_at + group * layout.group_words for group in batch.groups))
        self._write("whole_numel", map(Tensor.numel, batch.params))
        self._write("counted", batch.counted)
        self._write("vector", batch.vectors or range(self.tensors))

        # Kernels pair elements by address, so a weight with gaps goes through a dense copy.
        self._dense_weights = {
            place: self.workspace.keep(functools.partial(torch.empty_like, weight))
            for place, weight in enumerate(weights)
            if with_weights and not is_dense(weight)
        }
        self._addresses: dict[str, list[int]] = {}
        self._chunks: dict[int, Chunks] = {}
        self._variants: dict[tuple, Any] = {}
        self._send = cuda.Uploader(self.device, self.workspace.tensors)

    def upload(
        self,
        batch: Batch,
        header: tuple,
        configs: Sequence[Any],
        counters: Sequence[Tensor] = (),
        advances: Sequence[bool] = (),
    ) -> None:
        """Send this step's header, addresses and settings. A tensor in the header stands for its address."""
        values = [value.data_ptr() if isinstance(value, Tensor) else value or 0 for value in header]
        self.layout.header.struct.pack_into(self._packed, 8 * self.layout.header_at, *values)
        if batch.addresses is not self._addresses:
            self._write_weights_and_state(batch)
        self._write_operands(batch)
        self._write_groups(configs, counters, advances)
        self.words = self._send(self._host)

    def _write(self, column: str, values: Iterable[int]) -> None:
        row = self.layout.row
        self._packed[self.layout.rows_at + row.offset(column) : self._groups_at : row.words] = array("q", values)

    def _write_weights_and_state(self, batch: Batch) -> None:
        for name, addresses in batch.addresses.items():
            if addresses is not self._addresses.get(name):
                self._write(name, addresses)
        self._addresses = batch.addresses
        if self._dense_weights:
            weights = enumerate(batch.columns["weight"])
            self._write("weight", (self._dense_weights.get(place, weight).data_ptr() for place, weight in weights))

    def _write_operands(self, batch: Batch) -> None:
        columns = batch.columns
        if batch.misplaced:
            columns.update(
                {name: columns[name].copy() for name in batch.operand_names}
            )  # the caller's stay as they are
        for name, place in batch.misplaced:
            if (source := columns[name][place]) is not None:
                columns[name][place] = torch.empty_like(columns["weight"][place], dtype=source.dtype).copy_(source)
        for name in batch.operand_names:
            if batch.presence(name) is None:
                self._write(name, list(map(Tensor.data_ptr, columns[name])))
            else:
                self._write(name, [0 if tensor is None else tensor.data_ptr() for tensor in columns[name]])

    def _write_groups(self, configs: Sequence[Any], counters: Sequence[Tensor], advances: Sequence[bool]) -> None:
        pack, at = self.layout.group_struct.pack_into, 8 * self._groups_at
        addresses = map(Tensor.data_ptr, counters) if counters else repeat(0)
        for config, counter, advance in zip(configs, addresses, advances or repeat(False)):
            single = double = 0
            lr: Any = getattr(config, "lr", 0.0)
            if type(lr) is not float:
                single, double = (lr.data_ptr(), 0) if lr.dtype == torch.float32 else (0, lr.data_ptr())
                config = config._replace(lr=0.0)
            pack(self._packed, at, *GroupFacts(counter, advance, single, double), *config)
            at += 8 * self.layout.group_words

    def copy_weights_in(self, batch: Batch) -> None:
        for place, dense in self._dense_weights.items():
            dense.copy_(batch.columns["weight"][place])

    def copy_weights_out(self, batch: Batch, having: str) -> None:
        for place, dense in self._dense_weights.items():
            if batch.columns[having][place] is not None:
                batch.columns["weight"][place].copy_(dense)

    def chunks(self, size: int) -> Chunks:
        if size not in self._chunks:
            self._chunks[size] = Chunks(self.workspace, self.numels, size)
        return self._chunks[size]

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        runtime.launch(kernel, self.device, grid, *arguments, memo=self._variants, **constants)

    def launch_per_tensor(self, kernel: Any, *arguments: Any, **constants: Any) -> None:
        """A thread for each tensor."""
        grid = (-(-self.tensors // _LANES),)
        self.launch(kernel, grid, self.words, *arguments, LAYOUT=self.layout, LANES=_LANES, num_warps=1, **constants)

    def launch_per_chunk(
        self, kernel: Any, chunks: Chunks, *arguments: Any, times: tuple[int, ...] = (), **constants: Any
    ) -> None:
        """A program for each chunk, or several `times` along further axes of the grid."""
        runtime.launch(
            kernel, self.device, (chunks.count, *times), self.words, chunks.records, *arguments,
            memo=self._variants, LAYOUT=self.layout, num_warps=self.tuning.warps, **constants,
        )  # fmt: skip
