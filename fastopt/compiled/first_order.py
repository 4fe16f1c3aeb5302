"""A first-order step on a batch: a sweep for the gradients' norm if it clips, and then the recorded ones."""

import functools
from array import array
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.compiled import recording
from fastopt.compiled.graph import Program, Unrecordable
from fastopt.compiled.source import source_of
from fastopt.compiled.table import BoundTable, Table, address_of, program_in
from fastopt.core.backends import CannotCompile
from fastopt.core.batch import Batch
from fastopt.core.declarations import Algorithm, Scalar
from fastopt.first_order.declarations import OverShards, Stages, Step
from fastopt.reference.average import AVERAGE
from fastopt.reference.engine.first_order import advance_counters, scaling_and_clipping

# With their sources, by the algorithm, the kind of batch and the outline of the settings. Each takes other branches.
_recorded: dict[tuple, list[tuple[Program, str]]] = defaultdict(list)


class _Variant(NamedTuple):
    program: Program
    address: int


class Prepared:
    """A batch's table and built programs, and what each of its groups runs at this step."""

    def __init__(self, batch: Batch, algorithm: Algorithm) -> None:
        self.table = Table(batch, recording.columns_of(batch), having="grad")
        self.gradient_norm = 0
        self.variants: dict[int, _Variant] = {}
        self.numbers: dict[int, array] = {}
        self._algorithm = algorithm
        self._built: dict[tuple, list[_Variant]] = defaultdict(list)

    def follow(self, batch: Batch, step: Step) -> None:
        if step.clipping is not None and not self.gradient_norm:
            self.gradient_norm = program_in(source_of(recording.gradient_norm(batch)))
        for group in batch.own_groups:
            numbers = [0.0] * len(recording.FACTS)
            outline = recording.split(step.configs[group], numbers)
            self.variants[group], self.numbers[group] = self._variant(batch, outline, numbers), array("d", numbers)

    def _variant(self, batch: Batch, outline: tuple, numbers: list[float]) -> _Variant:
        for variant in self._built[outline]:
            if variant.program.holds_for(numbers):
                return variant
        known = _recorded[self._algorithm, batch.kind, outline]
        if not any(program.holds_for(numbers) for program, _ in known):
            program = recording.step(batch, self._algorithm, outline, numbers)
            known.append((program, source_of(program)))
        program, source = next(each for each in known if each[0].holds_for(numbers))
        self._built[outline].append(_Variant(program, program_in(source)))
        return self._built[outline][-1]


def prepare(batch: Batch, algorithm: Algorithm, step: Step) -> None:
    """Record and build whatever this step needs that earlier ones did not. It writes to no tensor."""
    try:
        batch.table = batch.table or Prepared(batch, algorithm)
        batch.table.follow(batch, step)
    except Unrecordable as error:
        raise CannotCompile(f"the equations of {algorithm.name!r} cannot be recorded, since {error}") from error


def take_step(batch: Batch, algorithm: Algorithm, step: Step) -> Stages:
    prepared: Prepared = batch.table
    table = prepared.table.bound(batch)
    square_of_gradients = functools.partial(_square_of_gradients, batch, table, prepared.gradient_norm)
    factor, skip = yield from scaling_and_clipping(batch, step, square_of_gradients)
    counts = advance_counters(batch, step, skip)
    if skip and batch.mesh_sum is None:
        return

    has_average = AVERAGE in batch.slots
    for group, numbers in prepared.numbers.items():
        numbers[recording.GRAD_FACTOR], numbers[recording.GROUP_COUNT] = factor, counts[group] or 0
        if has_average and (averaging := step.averaging[group]) is not None:
            numbers[recording.EMA_DECAY], numbers[recording.EMA_WARMS_UP] = averaging
    addresses = list(map({group: address_of(own) for group, own in prepared.numbers.items()}.__getitem__, batch.groups))
    variants = list(map(prepared.variants.__getitem__, batch.groups))
    programs = [0 if skip else variant.address for variant in variants]
    all_terms = [variant.program.terms for variant in prepared.variants.values()]
    sums, last = table.blank_sums(max(sum(map(len, terms)) for terms in all_terms)), max(map(len, all_terms))

    if batch.mesh_sum is None:
        table.run(programs, addresses, range(last + 1), sums)
        return
    for sweep in range(last + 1):
        table.run(programs, addresses, range(sweep, sweep + 1), sums)
        yield from _add_up_over_shards(batch, variants, sweep, sums)


def _square_of_gradients(batch: Batch, table: BoundTable, program: int, factor: Scalar) -> Tensor:
    numbers, sums = array("d", [float(factor)]), table.blank_sums(1)
    table.run([program * is_counted for is_counted in batch.counted], [address_of(numbers)] * len(sums), range(1), sums)
    return sums.sum()


def _add_up_over_shards(batch: Batch, variants: list[_Variant], sweep: int, sums: Tensor) -> Stages:
    """Make that sweep's sums the whole tensors'. The message is the reference's, which another rank may be running."""
    entries: list[Any] = []
    for place, (program, _) in batch.having("grad", list(enumerate(variants))):
        first, end = (sum(map(len, program.terms[:count])) for count in (sweep, sweep + 1))
        entries += [(place, index, batch.counted[place]) for index in range(first, end)]
    if entries:
        places, indices, are_counted = torch.tensor(entries, device="cpu").T
        sums[places, indices] = yield OverShards(sums[places, indices] * are_counted)
