"""Loads and stores of 16-bit values and of a weight's remainder; see `reference/precision.py`.

bfloat16 is converted by its bits, since Triton's interpreter truncates where a GPU rounds.
"""

import triton.language as tl

from fastopt.kernels.runtime import inline


@inline
def widen(values: tl.tensor) -> tl.tensor:
    if values.dtype == tl.bfloat16:
        wide = (values.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = values.to(tl.float32)
    return wide


@inline
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.bfloat16:
        bits = values.to(tl.int32, bitcast=True)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        rounded = tl.where(values == values, nearest_even, 0x7FC0).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = values.to(dtype)
    return rounded


@inline
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """As float32, and zero outside the mask."""
    return widen(tl.load(pointers, mask=mask, other=0.0))


@inline
def store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), mask=mask)


@inline
def _float16_exponent(rounded: tl.tensor) -> tl.tensor:
    """The exponent bits of the power of two that sets float16's spacing around each value."""
    exponent = rounded.to(tl.int32, bitcast=True) & 0x7F800000
    return tl.minimum(tl.maximum(exponent, (127 - 14) << 23), (127 + 15) << 23)


@inline
def load_weight(weights: tl.tensor, remainders: tl.tensor, mask: tl.tensor, COMPENSATED: tl.constexpr) -> tuple:
    """The exact weight, and its square as norms count it."""
    rounded = load(weights, mask)
    value = rounded
    if COMPENSATED:
        remainder = tl.load(remainders, mask=mask, other=0).to(tl.int32)
        if weights.dtype.element_ty == tl.float16:
            unit = (_float16_exponent(rounded) - (26 << 23)).to(tl.float32, bitcast=True)
            value = rounded + remainder.to(tl.float32) * unit
        else:
            remainder = tl.where((rounded == 0) & (remainder < 0), 0, remainder)
            value = (rounded.to(tl.int32, bitcast=True) + remainder).to(tl.float32, bitcast=True)
    square = value * value
    if COMPENSATED:
        square = tl.where(rounded == 0, 0.0, square)
    return value, square


@inline
def store_weight(
    weights: tl.tensor, remainders: tl.tensor, value: tl.tensor, mask: tl.tensor, COMPENSATED: tl.constexpr
) -> None:
    stored = narrow(value, weights.dtype.element_ty)
    tl.store(weights, stored, mask=mask)
    if COMPENSATED:
        rounded = widen(stored)
        finite = tl.abs(rounded) < float("inf")
        if weights.dtype.element_ty == tl.float16:
            per_unit = (((127 + 26) << 23) - (_float16_exponent(rounded) - (127 << 23))).to(tl.float32, bitcast=True)
            units = tl.where(finite, (value - rounded) * per_unit, 0.0)
            # Adding 1.5 · 2²³ leaves the nearest integer in the low bits.
            dropped = (units + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000
        else:
            dropped = tl.where(finite, value.to(tl.int32, bitcast=True) - rounded.to(tl.int32, bitcast=True), 0)
        tl.store(remainders, tl.minimum(dropped, 32767).to(tl.int16), mask=mask)
