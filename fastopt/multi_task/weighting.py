"""What a multi-task method is: the tasks' Gram matrix in, their weights out."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastopt.core import checks
from fastopt.core.batch import Batch
from fastopt.core.declarations import Slot
from fastopt.multi_task.declarations import Merge


class Weighting:
    """A method needs only `__call__`. The rest is for one that has settings or running statistics."""

    by_norms: ClassVar[bool] = False  # it needs only each tensor's norms, and is called for each batch of tensors
    writes_statistics = False  # so that a call cannot be repeated
    is_foreign: ClassVar[bool] = False  # the user's own, which launches none of our kernels and may differ by rank

    reduction, group_by = "sum", "model"  # a wrapper sets its own

    def __call__(self, batch: Batch, merge: Merge, sums: Tensor) -> Tensor:
        """The weights, as `merge.completed` gives them. `batch` stands for a device and its backend."""
        raise NotImplementedError

    def check_settings(self) -> None:
        checks.choice("reduction", self.reduction, ("sum", "mean"))
        checks.choice("group_by", self.group_by, ("model", "param_group", "tensor"))

    def config(self, group: dict[str, Any]) -> Any:
        """The settings that it reads from a parameter group."""
        return None

    def slots(self, tasks: int) -> Sequence[Slot]:
        """What it keeps for each parameter."""
        return ()

    def follow(self, tasks: int, groups: int, device: torch.device, dtype: torch.dtype) -> Tensor | None:
        """Adapt what it keeps to the whole model. It may return a counter, for the merger to count finite merges in."""
        return None

    def state_dict(self) -> dict[str, Any]:
        return {}

    def validation_error(self, saved: dict[str, Any]) -> str | None:
        """Why the method cannot load that, if it cannot."""
        return None

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        pass
