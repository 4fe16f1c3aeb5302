"""UPGrad."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from fastopt.core import backends
from fastopt.core.batch import Batch
from fastopt.core.docstrings import documented
from fastopt.multi_task.declarations import Merge
from fastopt.multi_task.weighting import Weighting
from fastopt.multi_task.wrapper import Wrapped, Wrapper


class _Projections(Weighting):
    def __call__(self, batch: Batch, merge: Merge, sums: Tensor) -> Tensor:
        return backends.function(batch.backend, "upgrad")(batch, merge, sums)


@documented
class UPGrad(Wrapper):
    """Projects each task's gradient onto the directions that oppose no task, and adds the projections.

    The result is that of TorchJD's `UPGrad` times the number of tasks. Call `backward(losses)` in place of
    `loss.backward()`, and then `step()`.

    Formula:
        K = G / tr G + 0.0001 · I, for the Gram matrix Gᵢⱼ = ⟨gᵢ, gⱼ⟩
        w = Σᵢ argmin vᵀKv subject to v ≥ eᵢ
        .grad += Σᵢ wᵢ · gᵢ

    Example:
        >>> import torch, fastopt
        >>> model = torch.nn.Linear(8, 2)
        >>> optimizer = fastopt.UPGrad(torch.optim.AdamW(model.parameters()), num_tasks=2)
        >>> losses = list(model(torch.randn(4, 8)).square().mean(0))
        >>> optimizer.backward(losses)
        >>> optimizer.step()

    Paper:
        Quinton and Rey, "Jacobian Descent for Multi-Objective Optimization", 2024.
        https://arxiv.org/abs/2406.16232
    """

    _checkpoint_key = "upgrad"

    def __init__(self, optimizer: Wrapped, num_tasks: int | Iterable[str], **options: Any) -> None:
        super().__init__(optimizer, num_tasks, _Projections(), **options)
