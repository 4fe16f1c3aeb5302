"""The launch constants, which `python -m bench --tune` sweeps. docs/performance.md gives their reasons."""

from dataclasses import dataclass

# For kernels in which ptxas, left to choose, spills a few words to fit one more program.
ROOMY_REGISTERS = 168
ALL_REGISTERS = 255


@dataclass
class Tuning:
    warps: int = 4
    min_chunk: int = 4096  # elements per program
    max_programs: int = 16384  # beyond this, chunks grow, which bounds the partial sums to add up

    @property
    def tile(self) -> int:
        """Elements per iteration: 8 a thread are one 16-byte access of a 16-bit dtype."""
        return 8 * 32 * self.warps

    def chunk(self, elements: int, cost: int = 1) -> int:
        """Elements per program. `cost` is how many times the usual its partial sums are to make and keep."""
        chunk = max(self.min_chunk, self.tile) * min(cost, 4)
        while chunk * self.max_programs < elements * cost and chunk < 2**30:
            chunk *= 2
        return chunk


TUNING = Tuning()
