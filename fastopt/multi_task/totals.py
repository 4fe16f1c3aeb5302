"""Each task's gradient total, from `backward` until `merge`."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fastopt.core.declarations import working_dtype
from fastopt.multi_task import sparse


@dataclass
class Entry:
    param: Tensor
    grads: list[Tensor | None]  # per task, all of one dtype and layout
    owned: bool = False  # autograd's tensors may be shared or expanded, and are never written
    is_sparse: bool = False

    def own(self) -> None:
        """Hold the same values in dense tensors of the working dtype, which may be written."""
        if not self.owned:
            self.grads = [None if grad is None else _wide_copy(self.param, grad) for grad in self.grads]
            self.owned, self.is_sparse = True, False

    def can_hold(self, task: int, grad: Tensor) -> bool:
        """Whether the gradient can be that task's total as it is."""
        alike = all(other is None or other.dtype == grad.dtype for other in self.grads)
        return alike and self.grads[task] is None and not (self.owned or self.is_sparse or grad.is_sparse)


@dataclass
class Totals:
    entries: dict[int, Entry] = field(default_factory=dict)  # by the parameter's id
    is_pending: bool = False  # whether `backward` has been called
    given: int = 0  # a bit for each task that it had a loss for
    scale: Tensor | None = None  # of the losses
    is_interrupted: bool = False  # set around writes that cannot be undone, and so left set if they are interrupted

    def add(self, found: list[dict[Tensor, Tensor]], managed: set[int]) -> None:
        """Add each task's gradients, or else raise and add none: all that allocates comes before the first write."""
        drafts: dict[int, Entry] = {}
        additions: list[tuple[Entry, int, Tensor]] = []
        for reaching, grads in enumerate(found):
            while grads:  # so that one that has been copied is let go
                param, grad = grads.popitem()
                task = reaching if id(param) in managed else 0
                entry = drafts.get(id(param)) or self._draft(param, task)
                entry = drafts[id(param)] = entry or Entry(param, [None] * len(found), is_sparse=grad.is_sparse)
                if grad.is_sparse:
                    grad = sparse.own_copy(grad, working_dtype(param.dtype))
                if entry.is_sparse and grad.is_sparse:
                    total = entry.grads[task]
                    entry.grads[task] = grad if total is None else sparse.plus(total, grad)
                elif entry.can_hold(task, grad):
                    entry.grads[task] = grad
                else:
                    entry.own()
                    if entry.grads[task] is None:
                        entry.grads[task] = _wide_copy(param, grad)
                    else:
                        additions.append((entry, task, grad))
        self.is_interrupted = True
        for entry, task, grad in additions:
            entry.grads[task].add_(grad)  # type: ignore[union-attr]
        self.entries |= drafts
        self.is_interrupted = False

    def _draft(self, param: Tensor, task: int) -> Entry | None:
        if (entry := self.entries.get(id(param))) is None:
            return None
        if entry.grads[task] is not None and not entry.is_sparse:
            entry.own()  # in the original, whose autograd tensors would otherwise outlive all the copying
        return replace(entry, grads=list(entry.grads))


def _wide_copy(param: Tensor, grad: Tensor) -> Tensor:
    blank = torch.empty_like(param, dtype=working_dtype(param.dtype), device=grad.device)
    return blank.zero_().add_(grad) if grad.is_sparse else blank.copy_(grad)
