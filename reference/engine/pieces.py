"""Cutting a tensor's work into pieces, whose float32 temporaries do not undo what its format saves."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from fastopt.core.batch import Row
from fastopt.core.declarations import BLOCK, Slot

_ON_A_CPU, _ELSEWHERE = 1 << 17, 1 << 22  # elements; a GPU pays a launch for each operation on each piece


class Span(NamedTuple):
    """A run of consecutive elements, in whole blocks."""

    first: int
    elements: tuple  # an index into the tensor
    scales: tuple  # and one into its scales


def spans(tensor: Tensor, scales: Tensor | None) -> list[Span]:
    shape, limit = tensor.shape, _ON_A_CPU if tensor.is_cpu else _ELSEWHERE
    if tensor.numel() <= limit:
        return [Span(0, (...,), (...,))]
    last = (tensor if scales is None else scales).dim() - 1
    axis = next((axis for axis in range(last) if math.prod(shape[axis + 1 :]) <= limit), last)
    inner = math.prod(shape[axis + 1 :])
    whole_blocks = BLOCK // math.gcd(inner, BLOCK)
    count, found = max(1, limit // inner // whole_blocks) * whole_blocks, []
    for number, outer in enumerate(itertools.product(*map(range, shape[:axis]))):
        for start in range(0, shape[axis], count):
            along_axis = slice(start, start + count)
            blocks = along_axis if axis < last else slice(start * inner // BLOCK, (start + count) * inner // BLOCK)
            found.append(Span((number * shape[axis] + start) * inner, (*outer, along_axis), (*outer, blocks)))
    return found


def cut(row: Row, slots: Sequence[Slot]) -> Iterator[tuple[int, Row]]:
    """Each piece's first index and its tensors. All but the last get copies of the scalars, which each will update."""
    scalars = {slot.key for slot in slots if slot.shape is not None}
    scales = [slot.key for slot in slots if slot.kind == "scales"]
    all_spans = spans(row["weight"], row[scales[0]] if scales else None)
    if len(all_spans) == 1:
        yield 0, row
        return
    for span in all_spans:
        piece = {key: row[key][span.scales if key in scales else span.elements] for key in row.keys() - scalars}
        yield span.first, piece | {key: row[key] if span is all_spans[-1] else row[key].clone() for key in scalars}
