"""The random bits of `reference/noise.py`."""

import triton.language as tl

from fastopt.kernels.runtime import inline


@inline
def mix(x: tl.tensor) -> tl.tensor:
    """Of int64 or uint32 values, with the same result."""
    x = x & 0xFFFFFFFF
    for _ in tl.static_range(2):
        x = ((x >> 16) ^ x) * 0x45D9F3B & 0xFFFFFFFF
    return (x >> 16) ^ x


@inline
def seed_of(step: tl.tensor, place: tl.tensor, first_index: tl.tensor) -> tl.tensor:
    """What a shard's elements add their own indices to, before they are hashed."""
    return mix(mix(step.to(tl.int64)) + place) + first_index


@inline
def sixteen_bits(hashes: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    return (hashes * FACTOR >> 16).to(tl.int32)
