"""The sweeps of an algorithm that is not element-wise, with the host's work on stacks of matrices between them.

Scratch for a whole model would take too much memory. So from the first sweep that needs scratch, the rule runs in
rounds of a few stacks. Each round's sweeps take a range of the table's chunks, none of which spans two matrices.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.compat.matmul_precision import float32_sums, full_precision
from fastopt.core import matrices
from fastopt.core.batch import Batch
from fastopt.first_order.declarations import OverShards, Stages, Step
from fastopt.kernels import sums
from fastopt.kernels.layout import MatrixChunk, record_of
from fastopt.kernels.loop_spec import spec_of
from fastopt.kernels.rule import OnStacks, Rule
from fastopt.kernels.runtime import Launch, dry_run, kernel_named
from fastopt.kernels.step import Header, run_matrix_sweep
from fastopt.kernels.sweep import Sweep
from fastopt.kernels.table import Table
from fastopt.kernels.tuning import SWEEP_REGISTERS
from fastopt.kernels.workspace import Chunks

LARGEST_ROUND = 64 << 20  # bytes of scratch, unless one stack has more
_ALIGNMENT = 128  # elements, at which each stack starts. cuBLAS has slower kernels for others


class Round(NamedTuple):
    """Places in scratch are in elements, and are counted through all of a step's rounds."""

    stacks: list[tuple[int, matrices.Stack]]  # each with the place where it starts
    origin: int


class MatrixTable(Table):
    """A table whose tensors are matrices. It keeps the rounds for as long as the same tensors have gradients."""

    def __init__(self, batch: Batch, rule: Rule, step: Step) -> None:
        super().__init__(batch, Header, step.configs, "grad", scratch=tuple(rule.scratch.items()))
        self._rule, self._bytes_per_element = rule, sum(dtype.itemsize for dtype in rule.scratch.values()) or 1
        self._write("rows", (each.geometry.rows for each in batch.matrices))
        self._write("columns", (each.geometry.columns for each in batch.matrices))

        # Matrices are numbered in the order of the stacks. A tensor without any gets an empty one.
        self._extents: list[tuple[int, int, int]] = []
        self._first_matrices = [0] * self.tensors
        for place in matrices.stacking_order(batch):
            _, number, numel = batch.matrices[place]
            self._first_matrices[place] = len(self._extents)
            self._extents += [(place, index * numel, numel) for index in range(number)] or [(place, 0, 0)]

        # Scratch is kept, and has room for whichever tensors have gradients, so that a CUDA graph allocates none of it.
        stacks = matrices.stacks_of(batch, None, self._bytes_per_element, step.replicas)
        sizes = [stack.elements for stack in stacks] if rule.scratch else []
        room = min(
            rule.stacks_in_a_round * LARGEST_ROUND // self._bytes_per_element, sum(sizes) + _ALIGNMENT * self.tensors
        )
        self._capacity = _aligned(max([room, *sizes]))  # of each column
        self._scratch = self.workspace.scratch("scratch", self._capacity * self._bytes_per_element, torch.uint8)

        self._matrix_chunks: dict[int, Chunks] = {}
        self._arranged_for: Any = None
        self._rounds: list[Round] = []
        self._launches: dict[int | None, dict[Sweep, tuple[Launch, sums.Adder | None]]] = {}

    def arrange(self, batch: Batch, passes: Sequence[Sweep | OnStacks], step: Step) -> None:
        """Sort the stacks into rounds. Call it before the upload, which carries each tensor's place in scratch."""
        names = [name for each_pass in passes if isinstance(each_pass, OnStacks) for name in each_pass.settings]
        settings = list(map(attrgetter(*names), step.configs)) if names else []
        if (arrangement := (batch.presence("grad"), settings, passes)) == self._arranged_for:
            return
        stacks = matrices.stacks_of(batch, batch.presence("grad"), self._bytes_per_element, step.replicas, settings)
        starts, places = _places_in_scratch(stacks, self.tensors)
        self._write("scratch_at", places)
        self._rounds = _rounds(stacks, starts, self._capacity)
        self._launches, self._arranged_for = {}, arrangement

    def run(self, batch: Batch, passes: Sequence[Sweep | OnStacks], step: Step, totals: Tensor) -> Stages:
        needs_scratch = [isinstance(each, OnStacks) or self._touches_scratch(each) for each in passes]
        leading = needs_scratch.index(True) if any(needs_scratch) else len(passes)
        totals = yield from self._run_passes(batch, passes, slice(leading), step, totals, None)
        if not any(needs_scratch):
            return
        for number in range(len(self._rounds)):
            yield from self._run_passes(batch, passes, slice(leading, None), step, totals, number)

    def _touches_scratch(self, sweep: Sweep) -> bool:
        return not self._rule.scratch.keys().isdisjoint(sweep.columns)

    def _run_passes(
        self, batch: Batch, passes: Sequence[Sweep | OnStacks], part: slice, step: Step, totals: Tensor,
        number: int | None,
    ) -> Any:  # fmt: skip
        """Run some passes on the round of that number, or on the whole batch, and return the last sums."""
        own_round = None if number is None else self._rounds[number]
        if number not in self._launches:
            sweeps = [each_pass for each_pass in passes if isinstance(each_pass, Sweep)]
            own_sweeps = (each_pass for each_pass in passes[part] if isinstance(each_pass, Sweep))
            self._launches[number] = {sweep: self._build(sweep, sweeps, own_round) for sweep in own_sweeps}
        for each_pass in passes[part]:
            if isinstance(each_pass, Sweep):
                launch, add_up = self._launches[number][each_pass]
                launch(self.words, totals)
                if add_up is not None:
                    totals = add_up() if batch.peers is None else (yield OverShards(add_up()))
            elif own_round is not None and not dry_run.is_on:
                with full_precision(self.device), float32_sums():
                    self._run_on_stacks(each_pass, own_round, batch, step)
        return totals

    def _run_on_stacks(self, each_pass: OnStacks, own_round: Round, batch: Batch, step: Step) -> None:
        dtypes = self._rule.scratch.values()
        parts = self._scratch.split([self._capacity * dtype.itemsize for dtype in dtypes])
        for start, stack in own_round.stacks:
            shape, first = (len(stack.members), 1, stack.local_numel), start - own_round.origin
            columns = [part.view(dtype)[first : first + stack.elements] for part, dtype in zip(parts, dtypes)]
            with ExitStack() as exchanges:
                shares = [exchanges.enter_context(stack.exchange.whole(each.view(shape))) for each in columns]
                if places := [stack.members[index][0] for index in shares[0][1]]:
                    states = [step.host_states.get(batch.indices[place]) for place in places]
                    each_pass.function(
                        *(share[:, 0] for share, _ in shares), step.configs[batch.groups[places[0]]], states
                    )

    def _build(self, sweep: Sweep, sweeps: list[Sweep], own_round: Round | None) -> tuple[Launch, sums.Adder | None]:
        """A sweep's launch, and what adds up its sums, if it has any."""
        spec = spec_of(sweep, self.layout, self.tuning.warps, averages=sweep is sweeps[-1], by_matrix=True)
        chunks = self._chunks_of_matrices(spec.tile)
        swept, origin = range(chunks.count), 0
        if own_round is not None:
            first, last = own_round.stacks[0][1].members[0], own_round.stacks[-1][1].members[-1]
            swept = chunks.between(*(self._first_matrices[place] + index for place, index in (first, last)))
            origin = own_round.origin
        earlier = [each.sums for each in sweeps[: sweeps.index(sweep)] if each.sums]
        prepared = self._rule.prepared(self.layout.has_average)
        kernel = kernel_named(spec.name, run_matrix_sweep, ("first_chunk", "origin", "capacity"))
        launch = Launch(
            kernel, self.device, (len(swept),),
            self._scratch, chunks.records, self.room_for(prepared), sums.partials_of(self, chunks, spec.entries),
            swept.start, origin, self._capacity,
            LAYOUT=self.layout, LOOP=spec, PREPARED=prepared, TOTALS=record_of(earlier[-1]) if earlier else None,
            num_warps=self.tuning.warps, maxnreg=SWEEP_REGISTERS,
        )  # fmt: skip
        if not spec.sums:
            return launch, None
        return launch, sums.per_matrix(self, chunks, len(self._extents), len(swept), spec.entries, spec.name)

    def _chunks_of_matrices(self, tile: int) -> Chunks:
        size = self.tuning.chunk(self.elements, tile)
        if size not in self._matrix_chunks:
            self._matrix_chunks[size] = Chunks(self.workspace, self._extents, size, MatrixChunk)
        return self._matrix_chunks[size]


def _places_in_scratch(stacks: list[matrices.Stack], tensors: int) -> tuple[list[int], list[int]]:
    """Where each stack starts, and where each tensor does. A tensor's matrices follow each other without a gap."""
    starts, places, end = [], [0] * tensors, 0
    for stack in stacks:
        begins_a_tensor = stack.members[0][1] == 0
        starts.append(_aligned(end) if begins_a_tensor else end)
        for position, (place, index) in enumerate(stack.members):
            if index == 0:
                places[place] = starts[-1] + position * stack.local_numel
        end = starts[-1] + stack.elements
    return starts, places


def _rounds(stacks: list[matrices.Stack], starts: list[int], capacity: int) -> list[Round]:
    rounds: list[Round] = []
    for start, stack in zip(starts, stacks):
        if not rounds or start + stack.elements > rounds[-1].origin + capacity:
            rounds.append(Round([], origin=start))
        rounds[-1].stacks.append((start, stack))
    return rounds


def _aligned(elements: int) -> int:
    return -(-elements // _ALIGNMENT) * _ALIGNMENT
