"""Refusing a step after one that an error interrupted, since part of that one would be taken twice."""

from collections.abc import Callable
from typing import Any

from fastopt.core.state import differs


class Writing:
    """Knows whether a step has begun to write and has not ended."""

    def __init__(self, is_under_way: bool = False) -> None:
        self._is_under_way = is_under_way
        self._is_skipped: Callable[[], Any] | None = None

    def __reduce__(self) -> tuple:
        return Writing, (self._was_interrupted(),)

    def begin(self, is_skipped: Callable[[], Any] | None = None) -> None:
        """`is_skipped` gives a flag on the device, or None. It is asked only after an interruption."""
        self._is_under_way, self._is_skipped = True, is_skipped

    def end(self) -> None:
        self._is_under_way, self._is_skipped = False, None

    def refuse_if_interrupted(self, owner: str) -> None:
        if self._is_under_way and self._was_interrupted():
            raise RuntimeError(
                f"An error interrupted {owner}'s last step after it had begun to write, so some or all parameters "
                "have taken that step. Load a checkpoint, or call the optimizer's zero_grad() to go on from here."
            )

    def _was_interrupted(self) -> bool:
        """A step that is skipped writes nothing."""
        return self._is_under_way and not (self._is_skipped and differs(self._is_skipped()))


def end_writing(optimizer: Any) -> None:
    optimizer._writing.end()
