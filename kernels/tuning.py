"""The launch constants, which `python -m bench --tune` sweeps."""

from dataclasses import dataclass

# Left to choose, ptxas spills a few words to fit one more program, or spreads a tile's loads to save registers.
SWEEP_REGISTERS = 128  # so four programs fit a multiprocessor, with 48 KB of loads in flight. CUB has 32 on an H100
ROOMY_REGISTERS = 168
ALL_REGISTERS = 255

_READ_ONLY_BYTES = 64 * 1024  # below this, a program that only reads spends an estimated 40% on its prologue
_BUSY_PROGRAMS = 512  # about four for each multiprocessor of an H100


@dataclass
class Tuning:
    warps: int = 4  # with 8 elements a thread, which is two 16-byte accesses of float32
    min_chunk: int = 4096  # elements a program. A million elements give each of an H100's multiprocessors two
    max_programs: int = 16384  # beyond this, chunks grow, so that any tensor's partial sums take few iterations

    def chunk(self, elements: int, tile: int, only_reads: int = 0, cost: int = 1) -> int:
        """The elements for each program. `elements` is the step's total, rounded up to a power of two.

        `only_reads` is the bytes an element, for a sweep that writes nothing back. `cost` is the cost of a program's
        partial sums, as a multiple of the usual: a Gram matrix has up to 36 of them.
        """
        chunk = max(self.min_chunk, tile) * min(cost, 4)
        while 0 < chunk * only_reads < _READ_ONLY_BYTES and 4 * chunk * _BUSY_PROGRAMS <= elements:
            chunk *= 2
        while chunk * self.max_programs < elements * cost and chunk < 2**30:
            chunk *= 2
        return chunk


TUNING = Tuning()
