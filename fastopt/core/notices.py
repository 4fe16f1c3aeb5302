"""Telling the user, once, that something they asked for is not happening."""

import functools
import inspect
import reprlib
import warnings
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any

import torch.distributed as dist
from torch import Tensor

from fastopt.compat import ddp
from fastopt.core import checks, sharding
from fastopt.core.declarations import Group

_NOT_SETTINGS = {"params", "model", "optimizer", "foreach", "DEVICE"}
_OF_GROUPS = {"moments", "ema_decay", "ema_warmup", "cautious_wd"}  # though `defaults` may lack them
_OF_THE_WHOLE = {"max_grad_norm"}  # though LAMB's `defaults` has it


class Notices:
    def __init__(self, owner: str) -> None:
        self.owner = owner
        self._said: set[str] = set()
        self._keys: list[str] = []  # of groups, that are names of keywords
        self._outline: list[Any] = []

    def say(self, message: str, subject: str = "") -> None:
        """Warn once for each `subject`, or else once for each message."""
        if (subject or message) not in self._said:
            self._said.add(subject or message)
            warnings.warn(message, stacklevel=3)

    def of_ignored_keys(self, optimizer: Any, value_of: Callable[[str, Any], Any]) -> None:
        """Warn if a group has a keyword that holds for the whole optimizer. This runs at every step.

        `value_of(keyword, default)` is the value that takes effect.
        """
        groups = optimizer.param_groups
        if self._outline_of(groups) == self._outline:
            return
        of_groups = (optimizer.defaults.keys() | _OF_GROUPS) - _OF_THE_WHOLE
        keywords = {name: default for name, default in _keywords(optimizer.__class__).items() if name not in of_groups}
        self._keys = [key for key in keywords if any(key in group for group in groups)]
        self._outline = self._outline_of(groups)
        for key in self._keys:
            used = _comparable(value_of(key, keywords[key]))
            for value in (group[key] for group in groups if key in group and _comparable(group[key]) != used):
                self.say(
                    f"{self.owner} ignores {key}={reprlib.repr(value)} in a parameter group, since the constructor's "
                    f"{key} holds for all groups. Pass it there, or give that group its own optimizer.",
                    subject=key,
                )

    def _outline_of(self, groups: list[Group]) -> list[Any]:
        outline: list[Any] = [sum(map(len, groups))]
        for key in self._keys:
            outline += map(id, map(dict.get, groups, repeat(key)))
        return outline

    def of_uneven_inputs(self, wrappers: Iterable[Any]) -> None:
        """Warn if a DDP wrapper lets ranks leave early, since the optimizer is about to communicate."""
        if any(map(ddp.lets_ranks_leave_early, wrappers)):
            self.say(
                "This fastopt optimizer communicates between ranks, which DDP's Join does not stand in for. If a rank "
                "runs out of inputs early, the others will hang or abort. Give all ranks the same number of batches, "
                "or pass throw_on_early_termination=True to Join."
            )


@functools.cache
def _keywords(cls: type) -> dict[str, Any]:
    """The keywords of the constructor that fastopt gives the class, with their defaults."""
    public = next(base for base in cls.__mro__ if base.__module__.startswith("fastopt.") and "__init__" in vars(base))
    parameters = inspect.signature(public).parameters
    return {name: parameters[name].default for name in parameters if name not in _NOT_SETTINGS}


def _comparable(value: Any) -> Any:
    if isinstance(value, sharding.GroupHandle):
        return value.group
    if sharding.is_distributed() and value is dist.group.WORLD:
        return None
    value = checks.plain(value.tolist() if isinstance(value, Tensor) else value)
    return list(value) if isinstance(value, tuple) else value
