"""The tensors that a `state_dict()` shares with the optimizer, from when it is taken until the next step or load.

`torch.distributed.checkpoint` loads by writing into those. PyTorch counts each tensor's writes, so that shows both what
a lenient load has left out, and which tensors still belong to a blank checkpoint.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastopt.compat.tensors import version_of
from fastopt.core import sharding
from fastopt.core.state import States, differs


class Loan:
    def __init__(self) -> None:
        self._versions: dict[int, int] = {}  # by the tensors' ids, so as to keep none alive
        self._blank: set[int] = set()

    def __reduce__(self) -> tuple:
        return Loan, ()

    def __bool__(self) -> bool:
        return bool(self._versions)

    def begin(self, states: States, is_blank: bool) -> None:
        for _, _, tensor in _tensors(states.values()):
            self._versions.setdefault(id(tensor), _version(tensor))
            if is_blank:
                self._blank.add(id(tensor))

    def end(self) -> None:
        self._versions, self._blank = {}, set()

    def end_except_in(self, states: Iterable[Any]) -> None:
        """A blank checkpoint that is loaded as it was taken must still stay blank."""
        kept = {id(tensor) for _, _, tensor in _tensors(states) if self._is_still_blank(tensor)}
        self._versions, self._blank = {key: self._versions[key] for key in kept}, kept

    def leave_blanks_behind(self, states: States) -> None:
        """Go on with copies of a blank checkpoint's tensors. One at a time, in case nobody has kept it."""
        with torch.inference_mode(False), torch.no_grad():
            for state, key, tensor in _tensors(states.values() if self._blank else ()):
                if self._is_still_blank(tensor):
                    state[key] = tensor.clone()
        self.end()

    def has_been_filled(self, states: States) -> bool:
        return any(self._was_written(tensor) for _, _, tensor in _tensors(states.values()))

    def was_brought(self, own: Any, loaded: Any) -> bool:
        """Whether a load has put a value in the place of a tensor that was lent."""
        return (self._was_written(own) or (self.was_blank(own) and loaded is not own)) and differs(loaded)

    def was_left_out(self, own: Any, loaded: Any, has_been_filled: bool) -> bool:
        """Whether a tensor comes back as it was lent, or as a copy of that from a checkpoint that was filled in."""
        if id(own) not in self._versions or self._was_written(own) or not sharding.local(own).numel():
            return False
        return loaded is own or (has_been_filled and self.was_blank(own) and not differs(loaded))

    def was_blank(self, tensor: Any) -> bool:
        return id(tensor) in self._blank

    def _is_still_blank(self, tensor: Tensor) -> bool:
        return self.was_blank(tensor) and not self._was_written(tensor)

    def _was_written(self, tensor: Any) -> bool:
        return id(tensor) in self._versions and _version(tensor) != self._versions[id(tensor)]


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(sharding.local(tensor))


def _tensors(states: Iterable[Any]) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    for state in states:
        for key in list(state) if isinstance(state, dict) else ():
            if isinstance(state[key], Tensor):
                yield state, key, state[key]
