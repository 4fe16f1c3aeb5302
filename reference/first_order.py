"""Runs an algorithm's equations over a batch, and does what they leave out.

That is loss scaling, clipping, counters, formats, the average, skipped steps and sums over shards. Nothing here makes
the host synchronise with a device.
"""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastopt.core.batch import Batch, Row
from fastopt.core.declarations import Algorithm, Scalar, scalar_dtype, working_dtype
from fastopt.core.stages import OverAllTensors, OverShards, Stages, Step
from fastopt.reference import pieces
from fastopt.reference.average import AVERAGE, update_average
from fastopt.reference.noise import LARGEST_SEED, SEED_STRIDE, Noise
from fastopt.reference.norms import squared_norm
from fastopt.reference.precision import read_weight, round_stochastically, with_true_zeros, write_weight
from fastopt.reference.scalars import assign_if, cond, number
from fastopt.reference.state import WorkingState


def take_step(batch: Batch, algorithm: Algorithm, step: Step) -> Stages:
    rows = dict(batch.rows(having="grad"))
    factor, skip = yield from _scaling_and_clipping(batch, rows, step)
    configs = [config._replace(lr=number(config.lr)) for config in step.configs]
    counts = [number(counter.to(scalar_dtype(batch.device)) + 1) for counter in step.counters] or [None] * len(configs)
    for counter, advances in zip(step.counters, step.advances):
        if advances:
            counter.add_(~skip if isinstance(skip, Tensor) else not skip)

    for place, row in rows.items() if batch.seeds else ():
        count = row["step"] + 1 if "step" in row else counts[batch.groups[place]]
        _restart_seed(batch.seeds[place], count, skip)

    updates = [
        _Update(algorithm, batch, place, row, configs[batch.groups[place]], counts[batch.groups[place]], factor, skip)
        for place, row in rows.items()
    ]
    for update in updates if step.preconditioners else ():
        update.precondition = step.preconditioners.get(batch.indices[update.place])
    for update in updates if AVERAGE in batch.slots else ():
        update.ema_decay = step.ema_decays[batch.groups[update.place]]
    while wanted := {update: squares for update in updates if (squares := update.attempt()) is not None}:
        sums = torch.cat([squares * batch.counted[update.place] for update, squares in wanted.items()])
        if batch.mesh_sum is not None:
            sums = yield OverShards(sums)
        updates = list(wanted)
        for update, squares in zip(updates, sums.split(list(map(len, wanted.values())))):
            update.known.append(squares)


def _restart_seed(seed: Tensor, count: Any, skip: Tensor | bool) -> None:
    moved = cond(count == 1, lambda: (seed + SEED_STRIDE) & LARGEST_SEED, lambda: seed)
    seed.copy_(cond(skip, lambda: seed, lambda: moved))


def _scaling_and_clipping(
    batch: Batch, rows: dict[int, Row], step: Step
) -> Generator[OverAllTensors, Tensor, tuple[Scalar, Tensor | bool]]:
    """What every gradient is multiplied by, and whether the step is skipped."""
    wide, clipping = scalar_dtype(batch.device), step.clipping
    factor: Any = 1.0 if step.grad_scale is None else 1 / step.grad_scale.to(wide)
    skip: Any = False if step.found_inf is None else step.found_inf != 0
    if clipping is not None:
        counted = (row for place, row in rows.items() if batch.counted[place])
        squares = [squared_norm(_gradient(piece, factor)) for row in counted for _, piece in _pieces(batch, row)]
        own = torch.stack([torch.zeros((), dtype=wide, device=batch.device), *squares]).sum(0, keepdim=True)
        norm = (yield OverAllTensors(own)).sqrt().reshape(())
        if clipping.grad_norm.device == batch.device:
            clipping.grad_norm.copy_(norm)
        if clipping.skip_nonfinite:
            skip = skip | ~norm.isfinite()
        if clipping.max_norm < torch.inf:
            factor = factor / (norm / clipping.max_norm).clamp(min=1)
    return number(factor), number(skip)


@dataclass(eq=False)
class _Update:
    """One tensor's.

    At a norm, a shard needs the other ranks, and a piece the other pieces. To pause them all there would hold
    temporaries the size of the model, so their work is undone instead, and run again once that norm is known.
    """

    algorithm: Algorithm
    batch: Batch
    place: int
    row: Row
    config: Any
    group_count: Any
    factor: Scalar
    skip: Tensor | bool
    precondition: Any = None
    ema_decay: float | None = None
    known: list[Tensor] = field(default_factory=list)  # the squared norms, at each place that takes some

    def attempt(self) -> Tensor | None:
        """Update the tensor, or else return its part of the first squared norms that are not known."""
        parts: list[Any] = []
        for first, piece in _pieces(self.batch, self.row):
            is_part = self.algorithm.needs_norms and (self.batch.mesh_sum is not None or piece is not self.row)
            may_undo = is_part or self.skip is not False
            before = [
                (tensor, tensor.clone())
                for name, tensor in piece.items()
                if may_undo and name not in self.batch.operand_names
            ]
            parts.append(self._run_equations(piece, first, iter(self.known) if is_part else None))
            for tensor, old in before:
                assign_if(parts[-1] is not None or self.skip, tensor, old.detach)
        return None if parts[0] is None else sum(parts[1:], parts[0])

    def _run_equations(self, row: Row, first: int, answers: Iterator[Tensor] | None) -> Tensor | None:
        state, weight, answer = self._state(row, first), read_weight(row), None
        equations = self.algorithm.reference(weight, _gradient(row, self.factor), state, self.config)
        while equations is not None and (tensors := _resume(equations, answer)):
            squares = torch.stack([squared_norm(with_true_zeros(row, t) if t is weight else t) for t in tensors])
            answer = squares if answers is None else next(answers, None)
            if answer is None:
                return squares
        state.round_moments()
        if self.batch.signature.stochastic:
            round_stochastically(row["weight"], weight, state.noise.uniform("weight"))
        else:
            write_weight(row, weight)
        if self.ema_decay is not None:
            update_average(state.ema, state.ema_started, read_weight(row), self.ema_decay)
        return None

    def _state(self, row: Row, first: int) -> WorkingState:
        batch, state = self.batch, WorkingState(row, self.batch.slots)
        state.precondition = self.precondition
        if self.group_count is not None:
            setattr(state, str(self.algorithm.group_counter), self.group_count)
        for slot in batch.slots:
            if slot.kind == "counter":
                setattr(state, slot.key, number(row[slot.key].add_(1).to(scalar_dtype(batch.device))))
        if batch.needs_noise:
            first += batch.first_indices[self.place]
            place = batch.places[self.place] + (batch.seeds[self.place] if batch.seeds else 0)
            state.noise = Noise(state.step, place, first, like=row["weight"])
        return state


def _pieces(batch: Batch, row: Row) -> Iterable[tuple[int, Row]]:
    return pieces.cut(row, batch.slots) if batch.needs_noise else [(0, row)]


def _gradient(row: Row, factor: Scalar) -> Tensor:
    """In the weight's working dtype. It may be `.grad` itself, so the equations must not write to it."""
    grad = row["grad"].to(working_dtype(row["weight"].dtype))
    return grad * factor if isinstance(factor, Tensor) or factor != 1 else grad


def _resume(equations: Any, answer: Tensor | None) -> tuple[Tensor, ...]:
    try:
        return equations.send(answer)
    except StopIteration:
        return ()
