"""The table that `summary()` returns."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastopt.core.declarations import Slot
from fastopt.reference.muon import Split


class Line(NamedTuple):
    layer: str
    cls: str
    method: str
    reason: str
    state_bytes: int


def state_bytes(param: Tensor, slots: Iterable[Slot]) -> int:
    """The bytes of that state, over all ranks."""
    if nn.parameter.is_lazy(param):
        return 0
    return sum(torch.Size(slot.shape_for(param)).numel() * slot.dtype_for(param).itemsize for slot in slots)


def matrices(param: Tensor, has_many: bool, split: Split | None) -> str:
    """The matrices that Muon's step takes a tensor for, in words."""
    sides = [str(side) for side in (param.shape[-2:] if has_many else (param.shape[0], param.shape[1:].numel()))]
    if split is not None:
        sides[split.axis] = f"({' + '.join(map(str, split.sizes))})"
    return f"{f'{param.shape[:-2].numel()} matrices' if has_many else 'a matrix'} of {' × '.join(sides)}"


def formatted(lines: Sequence[Line], method: str) -> str:
    """The table as text. Its last line says how many layers get `method`, and adds up the bytes."""
    count = sum(line.method == method for line in lines)
    verdict = f"{count} {'layer gets' if count == 1 else 'layers get'} {method}"
    total = Line("total", "", "", verdict, sum(line.state_bytes for line in lines))
    cells = [("layer", "class", "gets", "why", "state bytes")]
    cells += [(*line[:-1], f"{line.state_bytes:,}") for line in (*lines, total)]
    *widths, last_width = (max(map(len, column)) for column in zip(*cells))
    return "\n".join("  ".join([*map(str.ljust, row, widths), row[-1].rjust(last_width)]) for row in cells)
