"""What a distributed run means for the tasks' backward passes, and the set-ups that cannot be right."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from fastopt.core import sharding, wrappers


class Setting:
    """The process group to average over, and the wrappers around the model."""

    def __init__(self, process_group: Any) -> None:
        self._named = process_group is not None
        self._handle = None if process_group is False else sharding.GroupHandle(process_group)
        self._roots: list[nn.Module] | None = None
        self._data_parallel: list[Any] = []
        self._fully_sharded: list[nn.Module] = []
        self.replicated: list[Tensor] = []  # the model's parameters, managed or not

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_roots": None, "_data_parallel": [], "_fully_sharded": [], "replicated": []}

    @property
    def group(self) -> Any:
        return self._handle and self._handle.group

    @property
    def averages(self) -> bool:
        return self._handle is not None and sharding.is_distributed() and dist.get_world_size(self.group) > 1

    def needs_whole_passes(self, managed: Sequence[Tensor], leaves: Sequence[Tensor], reentrant: bool) -> bool:
        """Whether `autograd.grad` would miss gradients here. Raises where a backward pass would be wrong too."""
        if not sharding.is_distributed():
            return reentrant
        if self._roots is None:
            self._roots = wrappers.enclosing_modules([*managed, *leaves])
            self._data_parallel = wrappers.data_parallel(self._roots)
            self._fully_sharded = wrappers.fully_sharded(self._roots)
            if not self._fully_sharded:  # FSDP swaps its modules' parameters as they run
                self.replicated = wrappers.parameters_in_order(self._roots, managed)
        if any(map(wrappers.defers_gradient_sync, self._fully_sharded)):
            raise RuntimeError(
                "With gradient synchronisation turned off, FSDP would add the tasks' gradients together. Leave "
                "set_requires_gradient_sync on; calling backward(losses) several times accumulates."
            )
        whole = reentrant or bool(self._fully_sharded) or any(map(sharding.is_sharded_type, managed))
        for ddp in self._data_parallel:
            self._check(ddp, whole)
        return whole

    def _check(self, ddp: Any, whole: bool) -> None:
        if ddp.static_graph:
            raise RuntimeError(
                "DDP's static_graph=True expects one backward pass a step, not one per task. Turn it off."
            )
        if whole and ddp.require_forward_param_sync:
            raise RuntimeError(
                "Reentrant checkpointing needs a backward pass per task, whose gradients DDP would mix. Use "
                "use_reentrant=False, or run the forward pass under model.no_sync(); merge() does the averaging."
            )
        if not self._named and ddp.process_group.size() != dist.get_world_size():
            raise RuntimeError("DDP averages over only some of the ranks. Pass its group as process_group=.")
