"""Giving a model's tensors other values for a while, so that what is taken from it meanwhile keeps those values."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fastopt.compat import fsdp
from fastopt.compat.modules import persistent_buffers
from fastopt.core import sharding
from fastopt.core.checkpoint import memory_of


class Substitution:
    """A tensor gets other memory, and later its own again. So training goes on at the addresses that it had.

    FSDP2 and CUDA graphs read the tensor's own memory, so there that is overwritten, and restored from a copy.
    """

    def __init__(self, params: Iterable[Tensor], modules: Iterable[nn.Module], is_captured: bool) -> None:
        """Making one changes nothing."""
        params = list(params)
        self._sharded = fsdp.modules_holding(params) if any(map(sharding.is_sharded_type, params)) else []
        self._buffers = persistent_buffers(modules)
        self._is_captured, self._hooks = is_captured, list[Any]()
        self._of_fsdp = {param for module in self._sharded for param, _ in fsdp.parameters(module)}
        self._memory: dict[Tensor, Tensor] = {}  # by the plain tensor that it belongs to
        self._copies: dict[Tensor, Tensor] = {}

    @property
    def buffers(self) -> list[Tensor]:
        return [buffer for _, _, buffer in self._buffers]

    @torch.inference_mode(False)
    @torch.no_grad()
    def begin(self, values: Iterable[tuple[Tensor, Tensor]]) -> None:
        """`values` has each tensor once, with a new tensor that nothing else holds."""
        self._reshard()
        for tensor, value in values:
            shard, value = sharding.local(tensor), sharding.local(value)
            if tensor in self._of_fsdp or self._is_captured:
                self._copies.setdefault(shard, shard.detach().clone())
                shard.copy_(value)
            if tensor not in self._of_fsdp:
                self._memory[shard] = shard.data
                shard.data = value
        overwritten = set(map(memory_of, self._copies)) - {0}
        for module in self._sharded:
            self._hooks.append(module.register_state_dict_post_hook(functools.partial(_copy_entries, overwritten)))
        torch.clear_autocast_cache()  # which may hold casts of the other weights

    @torch.no_grad()
    def end(self) -> None:
        """Undo however much has been done. It may be called again after an interrupt."""
        for hook in self._hooks:
            hook.remove()
        self._reshard()
        for shard, memory in self._memory.items():
            shard.data = memory
        for shard, copy in reversed(self._copies.items()):  # tensors may share memory
            shard.copy_(copy)
        for module, name, buffer in self._buffers:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
        torch.clear_autocast_cache()

    def _reshard(self) -> None:
        for module in self._sharded:
            fsdp.drop_gathered_weights(module)


def _copy_entries(memory: set[int], module: nn.Module, entries: dict[str, Any], *_: Any) -> None:
    for name, entry in entries.items():
        if not isinstance(entry, nn.Parameter) and memory_of(entry) in memory:
            entries[name] = entry.clone()
