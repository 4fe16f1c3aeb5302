"""DistributedSecondOrderOptimizer: each rank keeps the curvature of some layers, and updates those."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastopt.compat.tensors import map_tensors
from fastopt.core import sharding
from fastopt.core.declarations import working_dtype
from fastopt.second_order import checkpoint, exchange
from fastopt.second_order.cycle import Sums
from fastopt.second_order.optimizer import SecondOrderOptimizer


class DistributedSecondOrderOptimizer(SecondOrderOptimizer):
    """`SecondOrderOptimizer`, with the same arguments, over the ranks of `process_group`; replaces torchsso's.

    Every rank has the whole model, with equal initial parameters and no DDP wrapper, and its own batch.
    An update averages the ranks' gradients and statistics, and leaves all with the same parameters.
    """

    def __init__(self, *args: Any, process_group: Any = None, **kwargs: Any) -> None:
        if not sharding.is_distributed():
            raise RuntimeError(
                f"{self._name} needs a process group. Start the script with `torchrun --nproc-per-node N`, and call "
                "torch.distributed.init_process_group() first. One process needs only SecondOrderOptimizer."
            )
        self._handle = sharding.GroupHandle(process_group)
        super().__init__(*args, **kwargs)

    @property
    def local_param_groups(self) -> list[dict[str, Any]]:
        """The groups that this rank updates."""
        return self.param_groups[self._owned()]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if len(self.param_groups) >= len(self._blocks) and self._progress.updates:
            raise RuntimeError("A new group would move layers to other ranks. Add it before the first update.")
        super().add_param_group(param_group)

    def full_state_dict(self) -> dict[str, Any]:
        """Every layer's state, on the CPU. Call it on all ranks, between cycles; it loads on any number of them."""
        if not self.is_updated():
            raise RuntimeError("full_state_dict() needs a finished cycle. Call it when is_updated() is true.")
        full = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), self.state_dict())
        shares: list[Any] = [None] * self._place()[1]
        dist.all_gather_object(shares, (full["state"], full["param_groups"][self._owned()]), group=self._handle.group)
        full["state"] = {key: state for states, _ in shares for key, state in states.items()}
        full["param_groups"] = [group for _, groups in shares for group in groups]
        full["param_groups"][0][checkpoint.PROGRESS]["place"] = (0, 1)
        return full

    def _place(self) -> tuple[int, int]:
        return dist.get_rank(self._handle.group), dist.get_world_size(self._handle.group)

    def _run_of(self, rank: int) -> slice:
        length, longer = divmod(len(self._blocks), self._place()[1])
        return slice(*(each * length + min(each, longer) for each in (rank, rank + 1)))

    def _owned(self) -> slice:
        return self._run_of(self._place()[0])

    def _stateful_groups(self) -> list[dict[str, Any]]:
        return self.local_param_groups

    def _refuse_ddp(self, wrappers: Iterable[Any]) -> None:
        """Averaging what DDP has averaged changes nothing."""

    def _runs(self) -> list[exchange.Run]:
        layers = [(b, [p for p in g["params"] if p.requires_grad]) for b, g in zip(self._blocks, self.param_groups)]
        return [layers[self._run_of(rank)] for rank in range(self._place()[1])]

    def _carrier(self, working: bool) -> Tensor:
        """An empty tensor of the device and dtype that a message travels in."""
        params = [param for param in self._listing()[0] if param.is_floating_point()]
        dtype = functools.reduce(torch.promote_types, {param.dtype for param in params})
        return params[0].new_empty(0, dtype=working_dtype(dtype) if working else dtype)

    def _gathered(self, sums: Sums, overflow: Tensor | None) -> tuple[Sums, Tensor | None]:
        carrier, capturing = self._carrier(working=True), self._recorder.active
        return exchange.reduce_to_owners(self._runs(), sums, overflow, capturing, carrier, self._handle.group)

    def _sum_over_ranks(self, value: Tensor | None) -> Tensor:
        total = self._carrier(working=True).new_zeros(1, dtype=torch.float64)
        return sharding.sum_over(self._handle.group, total if value is None else total.copy_(value))

    def _share_parameters(self) -> None:
        exchange.share_parameters(self._runs(), self._carrier(working=False), self._handle.group)
