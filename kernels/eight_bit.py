"""The 8-bit moments of `reference/engine/eight_bit.py`.

A tile's scales have an entry for each wide access, so that a thread loads its own, and shares only within its warp.
"""

import triton.language as tl

from fastopt.core.declarations import BLOCK
from fastopt.core.formats import LARGEST_UNIT
from fastopt.kernels.runtime import INTERPRETED, inline

_BLOCK, _LARGEST_UNIT = tl.constexpr(BLOCK), tl.constexpr(LARGEST_UNIT)
_HAS_ASSEMBLY = tl.constexpr(not INTERPRETED)


@inline
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """1 / x for numbers near 1, in one instruction. A division takes eight, to allow for the ends of the range."""
    if _HAS_ASSEMBLY:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)
    else:
        result = 1.0 / x
    return result


@inline
def _repeated(values: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(values[:, None], [values.shape[0], LENGTH // values.shape[0]]), [LENGTH])


@inline
def _largest_of_each(values: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return tl.max(tl.reshape(values, [COUNT, values.shape[0] // COUNT]), 1)


@inline
def _scales_of(values: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    bits = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF  # as integers, magnitudes keep their order and NaN is largest
    largest = _largest_of_each(_largest_of_each(bits, COUNT), values.shape[0] // _BLOCK)
    return _repeated(largest, COUNT).to(tl.float32, bitcast=True)


@inline
def encode(moment: tl.tensor, noise: tl.tensor, SCALES: tl.constexpr, SIGNED: tl.constexpr) -> tuple:
    """The codes as int32, and that many scales. `noise` has 16 random bits for each element."""
    LENGTH: tl.constexpr = moment.shape[0]
    values, uniform = moment if SIGNED else tl.sqrt(moment), noise.to(tl.float32) * 2.0**-16
    scales = _scales_of(values, SCALES)
    divisors = tl.where(scales == 0, 1.0, scales)
    if SIGNED:
        lifts = tl.where(divisors < 2.0**-64, 2.0**64, 1.0)  # the reciprocal of a subnormal would overflow
        x = values * _repeated(lifts, LENGTH) * _repeated(1.0 / (divisors * lifts), LENGTH)
        codes = tl.floor(tl.fma(254.0 * x, _reciprocal(1.0 + tl.abs(x)), uniform)).to(tl.int32)
        codes = tl.maximum(tl.minimum(codes, 127), -127)
    else:
        codes = tl.fma(values, _repeated(255.0 / divisors, LENGTH), uniform).to(tl.int32)
        codes = tl.maximum(tl.minimum(codes, 255), tl.where(values > 0, 1, 0))
    return codes, scales


@inline
def decode(codes: tl.tensor, scales: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    code = codes.to(tl.int32).to(tl.float32)
    if SIGNED:
        moment = code * _reciprocal(254.0 - tl.abs(code)) * _repeated(scales, codes.shape[0])
    else:
        units = tl.where(scales == float("inf"), _LARGEST_UNIT, scales * (1 / 255))
        root = code * _repeated(units, codes.shape[0])
        moment = root * root
    return moment
