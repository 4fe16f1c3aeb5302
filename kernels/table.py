"""The host's side of a multi-tensor launch. `access.py` reads what is written here."""

import struct
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from fastopt.kernels import cuda, runtime
from fastopt.kernels.tuning import TUNING
from fastopt.reference.batch import Batch
from fastopt.reference.layout import is_dense, lies_like

ROW_WORDS = 20
HEADER_WORDS = 8
GROUP_PREFIX_WORDS = 4


class Table:
    """Describes a batch to the kernels, in three arrays of 64-bit words on its device.

    rows:    per tensor, its length, first chunk, chunk size, where its group and its given tensors
             are in `fresh`, its whole size, whether it is counted, the low bits of its addresses,
             its vector, and then the address of each of `columns`, or 0.
    owners:  per chunk, which is one program's work, its tensor.
    fresh:   what may change at every step: a header, a record per group, the given addresses.
             A new one is uploaded each time and the other two are never written, so a captured
             graph's tables stay as it saw them.
    """

    def __init__(
        self, batch: Batch, columns: Sequence[str], groups: int, settings: int, vectors: int = 0, cost: int = 1
    ) -> None:
        """Chunks' sums are added up per tensor, or into that many `vectors`."""
        weights = batch.held["weight"]
        self.device, self.tensors = batch.device, len(weights)
        self.tile, self.warps = TUNING.tile, TUNING.warps
        self.record = struct.Struct(f"{GROUP_PREFIX_WORDS}q{settings}d")
        self.group_words = GROUP_PREFIX_WORDS + settings
        self.groups = groups
        self._column = struct.Struct(f"{self.tensors}q")
        self._present = [sum(tensor is not None for tensor in column) for column in batch.given.values()]

        # Kernels pair elements by address, so a tensor that lies otherwise goes through a copy.
        self.staged_weights = {
            index: torch.empty_like(weight)
            for index, weight in enumerate(weights)
            if "weight" in columns and not is_dense(weight)
        }
        self.staged_given = [
            (name, index)
            for name, column in batch.given.items()
            for index, tensor in enumerate(column)
            if tensor is not None and not lies_like(tensor, weights[index])
        ]

        self.chunk = TUNING.chunk(sum(map(Tensor.numel, weights)), cost)
        counts = [max(1, -(-weight.numel() // self.chunk)) for weight in weights]
        self.first_chunks = [0, *accumulate(counts)]
        self.chunks = self.first_chunks[-1]
        words = array("q", chain.from_iterable(self._row(batch, columns, i) for i in range(self.tensors)))
        for index, count in enumerate(counts):
            words += array("q", [index]) * count
        bounds = self.first_chunks
        if vectors:
            bounds = [self.first_chunks[bisect_left(batch.vectors, vector)] for vector in range(vectors + 1)]
        words += array("q", [0] * (len(words) % 2) + bounds)  # 16-byte aligned, as kernels are built for
        fixed = cuda.upload(torch.frombuffer(words, dtype=torch.int64), self.device)
        self.rows, self.owners = fixed, fixed[self.tensors * ROW_WORDS :]
        self.chunk_bounds = fixed[-len(bounds) :]
        self._owned = [fixed, *self.staged_weights.values()]
        self._upload = cuda.Uploader(self.device, self._owned)
        self._workspaces: dict[str, Tensor] = {}
        self._variants: dict[tuple, Any] = {}

    def _row(self, batch: Batch, columns: Sequence[str], index: int) -> list[int]:
        tensors = {name: column[index] for name, column in batch.held.items()}
        tensors["weight"] = self.staged_weights.get(index, tensors["weight"])
        addresses = [tensors[name].data_ptr() if name in tensors else 0 for name in columns]
        low_bits = 0
        for name, address in zip(columns, addresses):
            if address and tensors[name].shape == tensors["weight"].shape:
                low_bits |= address & 15
        row = [
            tensors["weight"].numel(),
            self.first_chunks[index],
            self.chunk,
            HEADER_WORDS + batch.groups[index] * self.group_words,
            HEADER_WORDS + self.groups * self.group_words + index,
            batch.sizes[index],
            batch.counted[index],
            low_bits,
            batch.vectors[index] if batch.vectors else index,
            *addresses,
        ]
        return row + [0] * (ROW_WORDS - len(row))

    def workspace(self, name: str, size: int, dtype: torch.dtype = torch.float64) -> Tensor:
        """Scratch memory that lasts as long as the table. Each step writes it before reading it."""
        if name not in self._workspaces:
            self._workspaces[name] = torch.empty(size, dtype=dtype, device=self.device)
            self._owned.append(self._workspaces[name])
        return self._workspaces[name]

    def refresh(
        self,
        batch: Batch,
        records: Sequence[bytes] = (),
        pointers: Sequence[Tensor | None] = (),
        numbers: Sequence[float] = (),
    ) -> None:
        """Upload this step's values.

        The header is the counts of tensors and groups, a record's length, three `pointers` and two `numbers`.
        """
        given = batch.given
        if self.staged_given:
            given = batch.given = {name: list(column) for name, column in given.items()}  # keeps copies alive
            for name, index in self.staged_given:
                source, weight = given[name][index], batch.held["weight"][index]
                given[name][index] = torch.empty_like(weight, dtype=source.dtype).copy_(source)
        header = [0 if tensor is None else tensor.data_ptr() for tensor in (*pointers, None, None, None)[:3]]
        counts = (self.tensors, self.groups, self.group_words)
        words = bytearray(struct.pack("6q2d", *counts, *header, *(*numbers, 0, 0)[:2]))
        words += b"".join(records)
        for column, present in zip(given.values(), self._present):
            if present == self.tensors:
                words += self._column.pack(*map(Tensor.data_ptr, column))
            elif present:
                words += self._column.pack(*[0 if tensor is None else tensor.data_ptr() for tensor in column])
            else:
                words += bytes(self._column.size)
        self.fresh = self._upload(torch.frombuffer(words, dtype=torch.int64))

    def records(
        self, settings: Sequence[Any], counters: Sequence[Tensor] = (), advances: Sequence[bool] = ()
    ) -> list[bytes]:
        """Per group: its counter, whether to advance it, a float32 and a float64 `lr` tensor, its settings."""
        addresses = [counter.data_ptr() for counter in counters] or [0] * len(settings)
        pack, records = self.record.pack, []
        for group, counter, advance in zip(settings, addresses, advances or [False] * len(settings)):
            lr = group[0]
            if isinstance(lr, float):
                records.append(pack(counter, advance, 0, 0, *group))
            else:
                slots = (lr.data_ptr(), 0) if lr.dtype == torch.float32 else (0, lr.data_ptr())
                records.append(pack(counter, advance, *slots, 0.0, *group[1:]))
        return records

    def stage_in(self, batch: Batch) -> None:
        for index, staged in self.staged_weights.items():
            staged.copy_(batch.held["weight"][index])

    def stage_out(self, batch: Batch) -> None:
        for index, staged in self.staged_weights.items():
            batch.held["weight"][index].copy_(staged)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        runtime.launch(kernel, self.device, grid, *arguments, memo=self._variants, **constants)

    def sweep(self, kernel: Any, *arguments: Any, times: tuple[int, ...] = (), **constants: Any) -> None:
        """Launch a program per chunk, or several `times` along further axes of the grid."""
        runtime.launch(
            kernel, self.device, (self.chunks, *times), self.rows, self.owners, self.fresh, *arguments,
            memo=self._variants, TILE=self.tile, num_warps=self.warps, **constants,
        )  # fmt: skip

    def per_tensor(self, kernel: Any, *arguments: Any, **constants: Any) -> None:
        """Launch a thread per tensor."""
        self.launch(kernel, (-(-self.tensors // 32),), self.rows, self.fresh, *arguments, num_warps=1, **constants)


def table_of(batch: Batch, columns: Sequence[str], settings: Sequence[Any]) -> Table:
    if batch.cache is None:
        batch.cache = Table(batch, columns, len(settings), len(settings[0]))
    return batch.cache
