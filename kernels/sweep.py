"""What an algorithm says about one pass over the elements. `loop.py` has the loop that it is compiled into."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class Sweep:
    """One pass over every element."""

    update: Any  # (tile, scalars), or with `sums` (tile, scalars, sums) -> sums. The tile has a `Cell` for each column
    reads: tuple[str, ...]
    reads_if: Mapping[str, str] = field(default_factory=dict)  # columns that load as 0 unless that scalar is true
    overwrites: tuple[str, ...] = ()  # columns that are stored without being read
    sums: type | None = None  # a NamedTuple of what it adds up over each tensor
    # Whether `update` is (tile, scalars) -> values, whose squares are summed without overflow. It may run twice.
    sums_squares: bool = False
    begin: Any = None  # (scalars, the last sweep's sums, state, numel) -> what `update` gets as its scalars
    backwards: bool = False  # so as to start on what the last sweep left in the L2 cache

    @property
    def columns(self) -> list[str]:
        return [*self.reads, *self.reads_if, *self.overwrites]
