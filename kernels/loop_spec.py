"""What the loop needs to know at compile time, for one sweep over one kind of table."""

import functools
from typing import Any

import triton.language as tl

from fastopt.core import formats
from fastopt.kernels.layout import Constant, Layout, counting, named_tuple, own_names, record_of
from fastopt.kernels.runtime import INTERPRETED
from fastopt.kernels.sweep import Sweep

_ELEMENTS_PER_THREAD = 8
_INTERPRETED_TILE = 2048  # the interpreter's time is per tile, whatever its size


class LoopSpec(Constant):
    """A sweep over one layout. Its streams are the table's columns in which the sweep's cells are stored."""

    def __init__(
        self, sweep: Sweep, layout: Layout, warps: int, averages: bool = False, by_matrix: bool = False
    ) -> None:
        """With `averages`, storing a weight also updates its average, if it has one.

        With `by_matrix`, its chunks are `MatrixChunk`s.
        """
        self.by_matrix = by_matrix
        self.update, self.begin, self.backwards = sweep.update, sweep.begin, sweep.backwards
        self.name, self.dtype, self.part = sweep.update.__name__, layout.dtype, layout.part
        self.sums: Any = sweep.sums and record_of(sweep.sums)
        self.entries = self.sums.words if self.sums else 0
        self.sums_squares = sweep.sums_squares
        self._unread = sweep.overwrites

        cells = sweep.columns
        self._kinds = {self.main(cell): "codes" if self.part(cell, "codes") else "values" for cell in cells}
        self._kinds |= {
            key: kind for cell in cells for kind in ("remainder", "scales") if (key := self.part(cell, kind))
        }
        self._kinds |= dict.fromkeys(filter(layout.is_scratch, cells), "scratch")
        self._conditions = {  # which hold for all that a cell is stored in
            stream: condition
            for cell, condition in sweep.reads_if.items()
            for stream in filter(None, (self.main(cell), self.part(cell, "scales")))
        }
        self._average = self.part("weight", "average") if averages else ""
        self._kinds |= {self._average: "values"} if self._average else {}
        self.Tile, self.Streams = named_tuple("Tile", cells), named_tuple("Streams", list(self._kinds))

        indexing = layout.indexing
        stochastic = ["weight"] if indexing and indexing.stochastic_weights else []
        self._noisy = [cell for cell in cells if cell in stochastic or self.part(cell, "codes")]
        self.has_noise = bool(self._noisy)
        # Noise, blocks and matrices go by an element's index, so such a loop walks those, and works out the addresses.
        self.Axes = named_tuple("Axes", layout.axes() if self.has_noise or by_matrix else [])
        self.has_axes = bool(self.Axes._fields)  # Triton 3.6 cannot take `len` of what `axes` returns
        self.index_dtype = tl.int64 if indexing and indexing.is_long else tl.uint32

        self._sizes = {name: layout.itemsize(name) for name in self._kinds}
        per_element = [size for name, size in self._sizes.items() if self._kinds[name] != "scales"]
        # Elements in a wide access. One number for all streams gives them one layout, so no thread hands values on.
        self.width, self.bytes_per_element = 16 // max(per_element), sum(per_element)
        if self.has_noise and self.sums:
            self.width = 4  # with more, its registers would not hold the sums
        self.tile = _INTERPRETED_TILE if INTERPRETED else 32 * warps * self.width
        # A sweep that reads little takes more tiles at once, to keep as many bytes in flight, if it has the registers.
        more = 1 if self.has_noise else max(1, 16 // self.bytes_per_element)
        self.tiles_at_once = 1 if INTERPRETED else _ELEMENTS_PER_THREAD // self.width * more
        code = [getattr(function, "cache_key", None) for function in (self.update, self.begin)]
        noise = list(map(self.noise_factor, cells))
        geometry = (by_matrix, self.sums_squares, self.width, self.tile, self.tiles_at_once, self._kinds, noise)
        self._identify(self.name, code, self.sums, self._conditions, self._unread, self.backwards, geometry, layout)

    def cells(self) -> Any:
        return own_names(self.Tile)

    def streams(self) -> Any:
        return own_names(self.Streams)

    def axes(self) -> Any:
        return own_names(self.Axes)

    def tiles(self, wide: bool) -> Any:
        """The tiles of an iteration, counted from its first."""
        return counting(self.tiles_at_once if wide else 1)

    def main(self, cell: str) -> str:
        return self.part(cell, "codes") or cell

    def average(self, cell: str) -> str:
        return self._average if cell == "weight" else ""

    def noise_factor(self, cell: str) -> int:
        """The factor that gives a cell its random bits, or 0 if it is not rounded stochastically."""
        return formats.noise_factor(cell) if cell in self._noisy else 0

    def has_scales(self, stream: str) -> bool:
        return self._kinds[stream] == "scales"

    def follows_axes(self, stream: str, wide: bool) -> bool:
        return self.has_axes and not wide and self._kinds[stream] in ("values", "remainder")

    def alignment(self, stream: str, wide: bool) -> int:
        return self._sizes[stream] * (self.width if wide and not self.has_scales(stream) else 1)

    def is_read(self, stream: str) -> bool:
        return stream not in self._unread

    def condition(self, stream: str) -> str:
        return self._conditions.get(stream, "")


spec_of = functools.cache(LoopSpec)
