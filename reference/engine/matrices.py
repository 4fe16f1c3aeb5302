"""Running equations that are not element-wise. They get one whole matrix at a time, wherever its shards lie.

Each rank reads its own shards out of their formats, and stores them again. So the moments of a shard, or of a stack of
experts, are rounded to 8 bits only after the equations have run.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastopt.compat.matmul_precision import full_precision
from fastopt.compat.tensors import copy_each
from fastopt.core import matrices
from fastopt.core.batch import Batch
from fastopt.core.declarations import working_dtype
from fastopt.first_order.declarations import Step
from fastopt.reference.engine.norms import resume, squared_norm
from fastopt.reference.engine.state import WorkingState
from fastopt.reference.engine.update import TensorUpdate, WorkingTensors


class _OpenTensor:
    """A tensor between reading and storing. Each of its arrays is a row of elements for each matrix."""

    def __init__(self, update: TensorUpdate, moments: Sequence[str], host_state: Any) -> None:
        self._update, self._moments = update, moments
        self._host_state = {} if host_state is None else host_state._asdict()
        self._working = working = WorkingTensors(update, update.row)
        self._arrays = [working.grad, working.weight, *(getattr(working.state, key) for key in moments)]
        _, number, local_numel = update.batch.matrices[update.place]
        self._rows = [array.contiguous().view(number, local_numel) for array in self._arrays]

    def arrays_of(self, index: int) -> list[Tensor]:
        """The gradient, the weight and the state of one matrix."""
        return [rows[index] for rows in self._rows]

    def run_equations(self, grad: Tensor, weight: Tensor, *moments: Tensor, are_copies: bool = False) -> None:
        stored = self._working.state
        state = WorkingState(vars(stored) | self._host_state | dict(zip(self._moments, moments)), slots=())
        if len(self._rows[0]) == 1 and not are_copies:
            vars(state).update(coded=stored.coded, round_moments=stored.round_moments)
        equations = self._update.algorithm.reference(weight, grad, state, self._update.config)
        tensors = resume(equations, None)
        while tensors:
            tensors = resume(equations, torch.stack(list(map(squared_norm, tensors))))

    def store(self) -> None:
        for array, rows in zip(self._arrays[1:], self._rows[1:]):
            if not array.is_contiguous():
                array.copy_(rows.view(array.shape))
        self._working.store()


def update_all(batch: Batch, updates: list[TensorUpdate], step: Step) -> None:
    arrays = (slot for slot in batch.slots if slot.shape is None and slot.kind in ("value", "codes"))
    moments = [slot.stores or slot.key for slot in arrays]
    bytes_per_element = (2 + len(moments)) * working_dtype(batch.dtypes["weight"]).itemsize
    unopened = {update.place: update for update in updates}
    tensors: dict[int, _OpenTensor] = {}
    for stack in matrices.stacks_of(batch, batch.presence("grad"), bytes_per_element, step.replicas):
        for place in dict.fromkeys(place for place, _ in stack.members if place in unopened):
            tensors[place] = _OpenTensor(unopened.pop(place), moments, step.host_states.get(batch.indices[place]))
        update_stack = _update_alone if stack.exchange.ranks == 1 else _update_with_other_ranks
        with full_precision(batch.device):
            update_stack(stack, tensors)
        for place, index in stack.members:
            if index == batch.matrices[place].number - 1:
                tensors.pop(place).store()
    for update in unopened.values():  # this rank has none of their matrices, and still counts the step
        WorkingTensors(update, update.row).store()


def _update_alone(stack: matrices.Stack, tensors: dict[int, _OpenTensor]) -> None:
    shape = (stack.geometry.rows, stack.geometry.columns)
    for place, index in stack.members:
        tensors[place].run_equations(*(array.view(shape) for array in tensors[place].arrays_of(index)))


def _update_with_other_ranks(stack: matrices.Stack, tensors: dict[int, _OpenTensor]) -> None:
    arrays = [tensors[place].arrays_of(index) for place, index in stack.members]
    packed = torch.stack(list(map(torch.stack, arrays)))
    with stack.exchange.whole(packed) as (share, indices):
        for whole_arrays, index in zip(share, indices):
            tensors[stack.members[index][0]].run_equations(*whole_arrays, are_copies=True)
    for (_, *written), (_, *results) in zip(arrays, packed):  # not the gradient
        copy_each(written, results)
