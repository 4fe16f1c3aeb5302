"""Counting updates on the host, though only the device knows which steps it has skipped."""

from collections.abc import Iterator

import torch
from torch import Tensor


class Clock:
    """Until it is settled, `updates` counts skipped steps too, and so runs ahead.

    The true count therefore cannot reach an update that measures or inverts before `updates` does. Settling only on
    those updates finds each of them, and no other step waits.
    """

    def __init__(self, updates: int = 0) -> None:
        self.updates = updates
        self._skipped: Tensor | None = None

    def advance(self, skipped: Tensor | None) -> None:
        """`skipped` says whether this step was, if it could have been."""
        if skipped is not None:
            with torch.inference_mode(False):
                self._skipped = skipped.int() if self._skipped is None else self._skipped + skipped.to(self._skipped)
        self.updates += 1

    def questions(self) -> list[Tensor]:
        return [] if self._skipped is None else [self._skipped]

    def settle(self, answers: Iterator[float]) -> bool:
        """Returns whether `updates` was right."""
        skipped = 0 if self._skipped is None else int(next(answers))
        self.updates, self._skipped = self.updates - skipped, None
        return skipped == 0
