"""How values are stored. A rule calls `load` and `store` on a `Cell`, and sees float32 whatever the format.

`reference/precision.py` has the same formats.
"""

from typing import Any, NamedTuple

import triton.language as tl

from fastopt.kernels.runtime import INTERPRETED, inline

_ROUND_BY_BITS = tl.constexpr(INTERPRETED)  # the interpreter truncates to bfloat16, where a GPU rounds


class Stored(NamedTuple):
    raw: Any  # the values as they are in memory
    pointers: Any


class Cell(NamedTuple):
    """Some elements of one column, already loaded."""

    main: Stored
    remainder: Any  # a `Stored`, or () if the column has none
    mask: Any
    factor: Any  # () or (factor,), for a gradient that is to be unscaled and clipped


@inline
def load(cell: Cell) -> tl.tensor:
    value = widen(cell.main.raw)
    if len(cell.remainder) != 0:
        value = _with_remainder(value, cell.remainder.raw.to(tl.int32), cell.main.raw.dtype)
    for index in tl.static_range(len(cell.factor)):
        value *= cell.factor[index]
    return value


@inline
def store(cell: Cell, value: tl.tensor) -> None:
    _store(cell, value, cell.mask)


@inline
def store_if(condition: tl.tensor, cell: Cell, value: tl.tensor) -> None:
    _store(cell, value, tl.where(condition, cell.mask, False))


@inline
def _store(cell: Cell, value: tl.tensor, mask: tl.tensor) -> None:
    rounded = narrow(value, cell.main.pointers.dtype.element_ty)
    tl.store(cell.main.pointers, rounded, mask=mask)
    if len(cell.remainder) != 0:
        tl.store(cell.remainder.pointers, _remainder(value, rounded).to(tl.int16), mask=mask)


@inline
def as_norms_count_it(cell: Cell, value: tl.tensor) -> tl.tensor:
    """A weight that was overwritten with zero has no norm. In bfloat16, its remainder's square underflows."""
    if len(cell.remainder) != 0 and cell.main.raw.dtype == tl.float16:
        value = tl.where(widen(cell.main.raw) == 0, 0.0, value)
    return value


@inline
def widen(values: tl.tensor) -> tl.tensor:
    if values.dtype == tl.bfloat16:
        wide = (values.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = values.to(tl.float32)
    return wide


@inline
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if _ROUND_BY_BITS and dtype == tl.bfloat16:
        bits = values.to(tl.int32, bitcast=True)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        rounded = tl.where(values == values, nearest_even, 0x7FC0).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = tl.cast(values, dtype)
    return rounded


@inline
def _with_remainder(rounded: tl.tensor, remainder: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.float16:
        unit = (_float16_exponent(rounded) - (26 << 23)).to(tl.float32, bitcast=True)
        value = tl.fma(remainder.to(tl.float32), unit, rounded)
        stays_finite = tl.abs(value) < 65520.0
    else:
        value = (rounded.to(tl.int32, bitcast=True) + remainder).to(tl.float32, bitcast=True)
        stays_finite = tl.abs(value) < (2 - 2.0**-8) * 2.0**127
    # Beside a weight that was overwritten with zero, infinity or the largest number, the remainder is stale.
    return tl.where(stays_finite, value, rounded)


@inline
def _remainder(value: tl.tensor, stored: tl.tensor) -> tl.tensor:
    """It is arbitrary where the stored value is not finite, and is then ignored."""
    rounded = widen(stored)
    if stored.dtype == tl.float16:
        per_unit = (((127 + 26) << 23) - (_float16_exponent(rounded) - (127 << 23))).to(tl.float32, bitcast=True)
        # Adding 1.5 · 2²³ leaves the nearest integer in the low bits.
        dropped = tl.fma(value - rounded, per_unit, 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000
    else:
        dropped = value.to(tl.int32, bitcast=True) - rounded.to(tl.int32, bitcast=True)
    return tl.minimum(dropped, 32767)


@inline
def _float16_exponent(rounded: tl.tensor) -> tl.tensor:
    """The exponent bits of the power of two that sets float16's spacing around each value."""
    exponent = rounded.to(tl.int32, bitcast=True) & 0x7F800000
    return tl.minimum(tl.maximum(exponent, (127 - 14) << 23), (127 + 15) << 23)
