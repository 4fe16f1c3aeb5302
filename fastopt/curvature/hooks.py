"""The part of an optimizer that hears from the model."""

from collections.abc import Collection
from typing import Any, Generic, TypeVar

from torch import nn

from fastopt.compat import fsdp
from fastopt.core import sharding
from fastopt.core.model import Model
from fastopt.curvature.taps import Listener

OwnListener = TypeVar("OwnListener", bound=Listener)


class Hooks(Generic[OwnListener]):
    def __init__(self, owner: str, model: Model, listener: OwnListener) -> None:
        self._owner, self._model, self.listener = owner, model, listener

    def close(self) -> None:
        """Remove the optimizer's hooks from the model, as deleting the optimizer does. It cannot step afterwards.

        Example:
            >>> import torch, fastopt
            >>> optimizer = fastopt.KFAC(torch.nn.Linear(8, 2))
            >>> optimizer.close()
        """
        self.listener.close()
        self.listener.reset()

    def refuse_if_closed(self) -> None:
        if not self.listener.close.alive:
            raise RuntimeError(f"This {self._owner} has been closed. Build a new one, and load its state_dict().")

    def ddp_wrappers(self) -> Collection[Any]:
        """A wrapper outside the model shows only when the layers run inside it, and the listener notes that."""
        return {*self._model.ddp_wrappers(), *self.listener.ddp_wrappers}


def refuse_shards(owner: str, model: nn.Module, advice: str) -> None:
    is_cut = any(fsdp.is_flattened(param) or sharding.is_sharded_type(param) for param in model.parameters())
    if is_cut or any(map(fsdp.is_fully_sharded, model.modules())):
        raise RuntimeError(
            f"{owner} needs whole layers, not the shards of FSDP1, FSDP2 or another DTensor layout. {advice}."
        )
