"""One tensor's update, from reading it out of its format to storing it again."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fastopt.core.batch import Batch, Row
from fastopt.core.declarations import Algorithm, Scalar, scalar_dtype, working_dtype
from fastopt.core.formats import LARGEST_SEED, SEED_STRIDE
from fastopt.first_order.declarations import Averaging
from fastopt.reference.average import update_average
from fastopt.reference.engine import pieces
from fastopt.reference.engine.noise import Noise
from fastopt.reference.engine.precision import read_weight, round_stochastically, with_true_zeros, write_weight
from fastopt.reference.engine.scalars import assign_if, cond, number
from fastopt.reference.engine.state import WorkingState


@dataclass(eq=False)
class TensorUpdate:
    """What one tensor's step depends on."""

    algorithm: Algorithm
    batch: Batch
    place: int
    row: Row
    config: Any
    group_count: Any
    grad_factor: Scalar
    skip: Tensor | bool
    averaging: Averaging | None = None
    first_index: int = 0  # of the shard in the whole tensor

    def restart_seed(self) -> None:
        """Move the seed on at step 1, so that a count that was reset in place draws new bits."""
        if (seed := self.row.get("seed")) is not None:
            count = self.row["step"] + 1 if "step" in self.row else self.group_count
            moved = cond(count == 1, lambda: (seed + SEED_STRIDE) & LARGEST_SEED, lambda: seed)
            seed.copy_(cond(self.skip, lambda: seed, lambda: moved))


class WorkingTensors:
    """The weight, gradient and state of a tensor, or of the piece that starts at `first`, in the working dtype."""

    def __init__(self, update: TensorUpdate, row: Row, first: int = 0, may_be_dropped: bool = False) -> None:
        """Work that may be dropped or skipped is done on copies, so that even an interrupt leaves nothing of it."""
        self._update, self._stored = update, row
        if may_be_dropped or update.skip is not False:
            row = row | {name: tensor.clone() for name, tensor in row.items() if name not in update.batch.operand_names}
        self._row = row
        self.state = self._working_state(first)
        self.weight, self.grad = read_weight(row), working_gradient(row, update.grad_factor)

    def for_a_norm(self, tensor: Tensor) -> Tensor:
        """What counts for the norm of a tensor that the equations have yielded."""
        return with_true_zeros(self._row, tensor) if tensor is self.weight else tensor

    def store(self) -> None:
        """Write back what the equations have changed, unless the step is skipped."""
        update, row, state = self._update, self._row, self.state
        state.round_moments()
        if update.batch.signature.stochastic:
            round_stochastically(row["weight"], self.weight, state.noise.uniform("weight"))
        else:
            write_weight(row, self.weight)
        if update.averaging is not None:
            updates = number(state.ema_updates.to(scalar_dtype(update.batch.device)))
            update_average(state, read_weight(row), updates, *update.averaging)
        is_taken = ~update.skip if isinstance(update.skip, Tensor) else not update.skip
        for name, stored in self._stored.items():
            if row[name] is not stored:
                assign_if(is_taken, stored, row[name].detach)

    def _working_state(self, first: int) -> WorkingState:
        """The state as the equations see it, with its counters advanced."""
        update, batch, row = self._update, self._update.batch, self._row
        state = WorkingState(row, batch.slots)
        if update.group_count is not None:
            setattr(state, str(update.algorithm.group_counter), update.group_count)
        for slot in batch.slots:
            if slot.kind == "counter":
                setattr(state, slot.key, number(row[slot.key].add_(1).to(scalar_dtype(batch.device))))
        if batch.needs_noise:
            state.noise = Noise(state.step, row.get("seed", 0), first + update.first_index, like=row["weight"])
        return state


def pieces_of(batch: Batch, row: Row) -> Iterable[tuple[int, Row]]:
    """Each piece's first index and its tensors. Only the smaller formats are worth cutting for."""
    return pieces.cut(row, batch.slots) if batch.needs_noise else [(0, row)]


def working_gradient(row: Row, factor: Scalar) -> Tensor:
    """The gradient in the weight's working dtype. It may be `.grad` itself, so the equations must not write to it."""
    grad = row["grad"].to(working_dtype(row["weight"].dtype))
    return grad * factor if isinstance(factor, Tensor) or factor != 1 else grad
