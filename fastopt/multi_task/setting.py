"""What a distributed run means for the tasks' backward passes, and the set-ups that cannot be right."""

import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastopt.core import sharding, wrappers


class Setting:
    """The process group to average over, and the wrappers around the model."""

    def __init__(self, process_group: Any = None) -> None:
        self._named = process_group is not None
        self._handle = None if process_group is False else sharding.GroupHandle(process_group)
        self._roots: list[nn.Module] | None = None
        self._data_parallel: list[Any] = []
        self._fully_sharded: list[nn.Module] = []
        self._replicated: list[Tensor] = []  # the model's parameters, managed or not
        self._agreed = False
        self._everything: list[weakref.ref] | None = None

    def __reduce__(self) -> tuple:
        return Setting, (), {"_named": self._named, "_handle": self._handle}  # a copy looks around afresh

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
                self._replicated = wrappers.parameters_in_order(self._data_parallel or self._roots, managed)
        if any(map(wrappers.defers_gradient_sync, self._fully_sharded)):
            raise RuntimeError(
                "With gradient synchronisation turned off, FSDP would add the tasks' gradients together. Leave "
                "set_requires_gradient_sync on; calling backward(losses) several times accumulates."
            )
        whole = reentrant or bool(self._fully_sharded) or any(map(sharding.is_sharded_type, managed))
        for ddp in self._data_parallel:
            self._check(ddp, whole)
        return whole

    def unseen(self, reentrant: bool) -> list[Tensor]:
        """Parameters that a pass may reach though its graph does not show them: in a reentrant checkpoint, any."""
        if not reentrant or self._fully_sharded:
            return []
        if self._everything is None:
            self._everything = list(map(weakref.ref, wrappers.live(nn.Parameter)))
        alive = (reference() for reference in self._everything)
        return [param for param in alive if param is not None and param.is_leaf and not nn.parameter.is_lazy(param)]

    def listed_alike(self, managed: Sequence[Tensor]) -> list[Tensor]:
        """The managed parameters and, if every rank found the same model around them, its others."""
        if not self._agreed and managed and not self._fully_sharded:
            own = zlib.crc32(repr([tuple(param.shape) for param in self._replicated]).encode())
            highest = torch.tensor([own, -own], device=managed[0].device)
            dist.all_reduce(highest, dist.ReduceOp.MAX, group=self.group)
            if sum(highest.tolist()) != 0:  # such as an averaged copy that only one rank keeps
                self._replicated = []
            self._agreed = True
        return list(dict.fromkeys([*managed, *self._replicated]))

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
