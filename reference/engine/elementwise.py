"""Running element-wise equations, on whatever pieces and shards a tensor comes in.

At a norm, a shard needs the other ranks, and a piece the other pieces. To pause them all there would hold temporaries
the size of the model, so their work is dropped instead, and run again once that norm is known.
"""

import torch
from torch import Tensor

from fastopt.core.batch import Batch, Row
from fastopt.first_order.declarations import OverShards, Stages
from fastopt.reference.engine.norms import resume, squared_norm
from fastopt.reference.engine.update import TensorUpdate, WorkingTensors, pieces_of


def update_all(batch: Batch, updates: list[TensorUpdate]) -> Stages:
    # Each tensor's whole squared norms, for each `yield` that its equations have reached.
    known: dict[TensorUpdate, list[Tensor]] = {update: [] for update in updates}
    while updates:
        waiting = {}
        for update in updates:
            squares = _attempt(update, known[update])
            if squares is not None:
                waiting[update] = squares
        if not waiting:
            return
        sums = torch.cat([squares * batch.counted[update.place] for update, squares in waiting.items()])
        if batch.mesh_sum is not None:
            sums = yield OverShards(sums)
        updates = list(waiting)
        for update, squares in zip(updates, sums.split(list(map(len, waiting.values())))):
            known[update].append(squares)


def _attempt(update: TensorUpdate, known: list[Tensor]) -> Tensor | None:
    """Update the tensor, or else return this rank's part of the first squared norms that are not known."""
    pieces = pieces_of(update.batch, update.row)
    parts = [_attempt_piece(update, piece, first, known) for first, piece in pieces]
    squares = [part for part in parts if part is not None]
    return sum(squares[1:], squares[0]) if squares else None


def _attempt_piece(update: TensorUpdate, piece: Row, first: int, known: list[Tensor]) -> Tensor | None:
    is_part = update.algorithm.needs_norms and (update.batch.mesh_sum is not None or piece is not update.row)
    working = WorkingTensors(update, piece, first, may_be_dropped=is_part)
    answers = iter(known)
    equations = update.algorithm.reference(working.weight, working.grad, working.state, update.config)
    tensors = resume(equations, None)  # which runs them up to their first norms, or to their end
    while tensors:
        squares = torch.stack([squared_norm(working.for_a_norm(tensor)) for tensor in tensors])
        answer = next(answers, None) if is_part else squares
        if answer is None:
            return squares
        tensors = resume(equations, answer)
    working.store()
    return None
