"""UPGrad."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fastopt.core import backends
from fastopt.core.batch import Batch
from fastopt.core.merge import Merge
from fastopt.multi_task.weighting import Weighting
from fastopt.multi_task.wrapper import Wrapped, Wrapper


class _Projections(Weighting):
    def __call__(self, batch: Batch, merge: Merge, sums: Tensor) -> Tensor:
        return backends.function(batch.backend, "upgrad")(batch, merge, sums)


class UPGrad(Wrapper):
    """Projects each task's gradient onto the directions that oppose no task, and adds them (Quinton and Rey, 2024).

    With K = G / tr G + 1e-4 · I for the Gram matrix G, the weights are Σᵢ argmin vᵀKv subject to v ≥ eᵢ.
    """

    _checkpoint_key = "upgrad"

    def __init__(
        self,
        optimizer: Wrapped,
        num_tasks: int | Iterable[str],
        *,
        reduction: str = "sum",
        group_by: str = "model",
        scaler: torch.amp.GradScaler | None = None,
        cpu_offload: bool = False,
        process_group: Any = None,
        model: nn.Module | None = None,
        backend: str = "auto",
    ) -> None:
        options = {"scaler": scaler, "cpu_offload": cpu_offload, "process_group": process_group, "model": model}
        super().__init__(optimizer, num_tasks, _Projections(reduction, group_by), **options, backend=backend)
