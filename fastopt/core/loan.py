"""The tensors that a `state_dict()` shares with the optimizer, from when it is taken until the next step or load.

`torch.distributed.checkpoint` loads by writing into those. PyTorch counts each tensor's writes, so that shows both what
a lenient load has left out, and which tensors still belong to a blank checkpoint.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fastopt.compat.tensors import version_of
from fastopt.core import sharding
from fastopt.core.state import States


class _Lent(NamedTuple):
    version: int
    is_blank: bool


class Loan:
    def __init__(self) -> None:
        self._lent: Any = None  # by the tensors, which it does not keep alive

    def __reduce__(self) -> tuple:
        return Loan, ()

    def __bool__(self) -> bool:
        return self._lent is not None

    def begin(self, states: States, is_blank: bool) -> None:
        self._lent = self._lent or WeakIdKeyDictionary()
        for _, _, tensor in _tensors(states.values()):
            if is_blank or tensor not in self._lent:
                self._lent[tensor] = _Lent(_version(tensor), is_blank)

    def end(self) -> None:
        self._lent = None

    def end_except_in(self, states: Iterable[Any]) -> None:
        """A blank checkpoint that is loaded as it was taken must still stay blank."""
        kept = [(tensor, self._lent[tensor]) for _, _, tensor in _tensors(states) if self._is_still_blank(tensor)]
        self._lent = WeakIdKeyDictionary(kept) if kept else None

    def leave_blanks_behind(self, states: States, only: str | None = None) -> None:
        """Go on with copies of a blank checkpoint's tensors. One at a time, in case nobody has kept it."""
        with torch.inference_mode(False), torch.no_grad():
            for state, key, tensor in _tensors(states.values() if self else ()):
                if self._is_still_blank(tensor) and only in (None, key):
                    state[key] = tensor.clone()

    def was_written(self, tensor: Any) -> bool:
        return self._has(tensor) and _version(tensor) != self._lent[tensor].version

    def is_untouched(self, tensor: Any) -> bool:
        """Whether it was lent, and has not been written since. An empty shard tells nothing."""
        return self._has(tensor) and not self.was_written(tensor) and sharding.local(tensor).numel() > 0

    def was_blank(self, tensor: Any) -> bool:
        return self._has(tensor) and self._lent[tensor].is_blank

    def _is_still_blank(self, tensor: Tensor) -> bool:
        return self.was_blank(tensor) and not self.was_written(tensor)

    def _has(self, tensor: Any) -> bool:
        return self._lent is not None and isinstance(tensor, Tensor) and tensor in self._lent


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(sharding.local(tensor))


def _tensors(states: Iterable[Any]) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    for state in states:
        for key in list(state) if isinstance(state, dict) else ():
            if isinstance(state[key], Tensor):
                yield state, key, state[key]
