"""One update's new curvature and inverses, held back until it is known that the update is taken."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from fastopt.second_order import factorise
from fastopt.second_order.block import Block, Running, divisors


class Refresh:
    def __init__(
        self, groups: Mapping[Block, dict[str, Any]], statistics: Mapping[Block, list[Tensor]], due: bool
    ) -> None:
        """Blend the statistics in, and start every inversion that is `due` or has never been made."""
        self.running: dict[Block, Running] = {}
        self.inverses: dict[Block, list[Tensor]] = {}
        self._failed: list[str] = []
        self._unseen: list[str] = []
        self._problems: dict[Block, list[factorise.Damped]] = {}
        self._checks: dict[Block, list[Tensor]] = {}
        for block, group in groups.items():
            running = block.blended(statistics[block], group) if block in statistics else block.running
            if running is None:
                self._unseen.append(block.name)
                continue
            self.running[block] = running
            if not due and block.inverse is not None:
                continue
            if block.shape is not None and block.shape.is_matrix:
                dampings = block.shape.dampings(running.averages, float(group["damping"]) + running.l2_reg)
                self._problems[block] = list(map(factorise.Damped, running.averages, dampings))
            else:
                self.inverses[block] = divisors(running, group)
            if block.inverse is None or block in self._problems:
                self._checks[block] = [running.started]
        results = iter(factorise.invert([each for problems in self._problems.values() for each in problems]))
        for block, problems in self._problems.items():
            inverses, successes = zip(*(next(results) for _ in problems))
            self.inverses[block] = list(inverses)
            self._checks[block] += successes

    def questions(self) -> list[Tensor]:
        """The flags that the host must read before `settle`."""
        return [flag for flags in self._checks.values() for flag in flags]

    def settle(self, answers: Iterator[float]) -> None:
        """Retry what failed. A layer for which nothing works keeps the preconditioner that it has."""
        for block, flags in self._checks.items():
            started, *successes = (next(answers) for _ in flags)
            inverses: list[Any] = self.inverses.pop(block)
            for index, succeeded in enumerate(successes):
                if started and not succeeded:
                    inverses[index] = factorise.retry(self._problems[block][index])
            if started and all(inverse is not None for inverse in inverses):
                self.inverses[block] = inverses
            else:
                self._failed.append(block.name)

    def warnings(self) -> list[str]:
        failed = (
            "The curvature of layer {!r} could not be inverted, so it keeps its previous preconditioner, or the "
            "identity. Raise the damping, and check that its inputs and gradients are finite."
        )
        unseen = (
            "Layer {!r} has not been called on an update that captures, so its preconditioner is still the "
            "identity. Lower curvature_interval if this lasts."
        )
        return [*map(failed.format, self._failed), *map(unseen.format, self._unseen)]

    def inverse_of(self, block: Block) -> list[Tensor] | None:
        return self.inverses.get(block, block.inverse)

    def commit(self) -> None:
        for block, running in self.running.items():
            block.running, block.inverse = running, self.inverse_of(block)
