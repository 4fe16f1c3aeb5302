"""Each task's gradient total, from `backward` until `merge`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastopt.core.declarations import working_dtype


@dataclass
class Entry:
    param: Tensor
    grads: list[Tensor | None]  # per task, all of one dtype
    owned: bool = False  # autograd's tensors may be shared or expanded, and are never written
    reached_by: int = 0  # a bit per task, for a parameter that is not managed and so has one total


class Totals:
    def __init__(self, tasks: int | None) -> None:
        self.tasks = tasks
        self.pending = False
        self.scale: Tensor | None = None  # of the losses
        self.entries: dict[int, Entry] = {}  # by the parameter's id

    def clear(self) -> None:
        self.pending, self.scale, self.entries = False, None, {}

    def add(self, task: int, param: Tensor, grad: Tensor) -> None:
        entry = self.entries.get(id(param))
        if entry is None:
            entry = self.entries[id(param)] = Entry(param, [None] * (self.tasks or 0))
        grads = entry.grads
        if not entry.owned:
            if grads[task] is None and all(other is None or other.dtype == grad.dtype for other in grads):
                grads[task] = grad
                return
            grads[:] = [None if other is None else _wide_copy(param, other) for other in grads]
            entry.owned = True
        total = grads[task]
        grads[task] = _wide_copy(param, grad) if total is None else total.add_(grad)


def _wide_copy(param: Tensor, grad: Tensor) -> Tensor:
    return torch.empty_like(param, dtype=working_dtype(param.dtype), device=grad.device).copy_(grad)
