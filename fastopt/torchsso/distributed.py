"""DistributedSecondOrderOptimizer: each rank keeps the curvature of some layers, and updates those."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from fastopt.compat.tensors import map_tensors
from fastopt.core import sharding
from fastopt.core.docstrings import documented
from fastopt.torchsso import checkpoint
from fastopt.torchsso.optimizer import SecondOrderOptimizer
from fastopt.torchsso.ranks import SeveralRanks


@documented
class DistributedSecondOrderOptimizer(SecondOrderOptimizer):
    """`SecondOrderOptimizer` on several ranks, each of which keeps the curvature of some layers.

    Every rank has the whole model, with equal initial parameters and no DDP wrapper, and its own batch. An update
    averages the ranks' gradients and statistics, and leaves all ranks with the same parameters. It replaces torchsso's
    class of this name.

    Args:
        process_group: The ranks that train together. `None` is the default group.
        placement: How layers are given to ranks: `"in_order"`, or `"balanced"` by the work of inverting them.

    Attributes:
        local_param_groups: The groups that this rank updates.

    Example:
        >>> import torch, fastopt
        >>> model = torch.nn.Linear(8, 2)
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> optimizer = fastopt.DistributedSecondOrderOptimizer(model, "Cov", {}, {"damping": 0.1})
        >>> model(torch.randn(4, 8)).square().mean().backward()
        >>> optimizer.step()
        >>> dist.destroy_process_group()

    Paper:
        Osawa et al., "Large-Scale Distributed Second-Order Optimization Using Kronecker-Factored Approximate Curvature
        for Deep Convolutional Neural Networks", 2019. https://arxiv.org/abs/1811.12019
    """

    _ranks: SeveralRanks

    def __init__(self, *arguments: Any, process_group: Any = None, placement: str = "in_order", **options: Any) -> None:
        if not sharding.is_distributed():
            raise RuntimeError(
                f"{self._name} needs a process group. Start the script with `torchrun --nproc-per-node N`, and call "
                "torch.distributed.init_process_group() first. One process needs only SecondOrderOptimizer."
            )
        self._ranks = SeveralRanks(process_group, placement)
        super().__init__(*arguments, **options)

    @property
    def local_param_groups(self) -> list[dict[str, Any]]:
        """The groups that this rank updates."""
        return self._stateful_groups()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if len(self.param_groups) >= len(self._layers) and self._progress.updates:
            raise RuntimeError("A new group would move layers to other ranks. Add it before the first update.")
        super().add_param_group(param_group)

    def full_state_dict(self) -> dict[str, Any]:
        """Return a checkpoint of every layer, on the CPU, where `state_dict()` has only this rank's.

        Call it on all ranks, when `is_updated()` is true. It loads on any number of ranks, and into one process.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> import torch.distributed as dist
            >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            >>> optimizer = fastopt.DistributedSecondOrderOptimizer(model, "Cov", {}, {"damping": 0.1})
            >>> len(optimizer.full_state_dict()["state"])
            2
            >>> dist.destroy_process_group()
        """
        if not self.is_updated():
            raise RuntimeError("full_state_dict() needs a finished cycle. Call it when is_updated() is true.")
        full = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), self.state_dict())
        own_groups = {index: full["param_groups"][index] for index in self._ranks.owned(self._layers)}
        shares: list[Any] = [None] * self._ranks.rank_and_size()[1]
        dist.all_gather_object(shares, (full["state"], own_groups), group=self._ranks.handle.group)
        full["state"] = {key: state for states, _ in shares for key, state in states.items()}
        full["param_groups"] = [shares[owner][1][index] for index, owner in enumerate(self._ranks.owners(self._layers))]
        full["param_groups"][0][checkpoint.PROGRESS]["place"] = (0, 1)
        return full

    def float32_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """Return `model.state_dict()` with each 16-bit parameter in float32, including what rounding dropped from it.

        Call it on all ranks, since only the one that updates a layer has what was dropped.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2, dtype=torch.bfloat16)
            >>> import torch.distributed as dist
            >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            >>> optimizer = fastopt.DistributedSecondOrderOptimizer(model, "Cov", {}, {"damping": 0.1})
            >>> optimizer.float32_state_dict(model)["weight"].dtype
            torch.float32
            >>> dist.destroy_process_group()
        """
        return super().float32_state_dict(model)

    def _float32_weight(self, param: Tensor) -> Tensor:
        weight = super()._float32_weight(param)
        for owner, group in zip(self._ranks.owners(self._layers), self.param_groups):
            if self._keeper.formats.slots_of_weight(param) and id(param) in map(id, group["params"]):
                weight = weight.contiguous()
                dist.broadcast(weight, group=self._ranks.handle.group, group_src=owner)
        return weight

    def _check_first_step(self) -> None:
        super()._check_first_step()
        advice = "Seed the ranks alike, or broadcast the weights. Models of their own each need a SecondOrderOptimizer."
        trained = [param for param in self._params() if param.requires_grad]
        sharding.DataParallelGroup(self._ranks.handle.group).check_same_weights(trained, advice)

    def _check_ddp(self) -> None:
        """Averaging what DDP has averaged changes nothing."""
        self._notices.of_uneven_inputs(self._hooks.ddp_wrappers())
