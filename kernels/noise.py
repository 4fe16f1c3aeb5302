"""The random bits of `reference/engine/noise.py`."""

import triton.language as tl

from fastopt.core.formats import LARGEST_SEED, SEED_STRIDE
from fastopt.kernels.runtime import inline

_LARGEST_SEED, _SEED_STRIDE = tl.constexpr(LARGEST_SEED), tl.constexpr(SEED_STRIDE)


@inline
def mix(x: tl.tensor) -> tl.tensor:
    """Hash 32 bits. int64 and uint32 values give the same result."""
    x = x & 0xFFFFFFFF
    for _ in tl.static_range(2):
        x = ((x >> 16) ^ x) * 0x45D9F3B & 0xFFFFFFFF
    return (x >> 16) ^ x


@inline
def own_seed(address: tl.tensor, step: tl.tensor, is_stepped: tl.tensor) -> tl.tensor:
    """The seed of a stochastic weight, which moves on at step 1."""
    pointer = address.to(tl.pointer_type(tl.int64))
    seed = tl.load(pointer, is_stepped, 0)
    restarts = tl.where(step == 1, is_stepped, False)
    seed = tl.where(restarts, (seed + _SEED_STRIDE) & _LARGEST_SEED, seed)
    tl.store(pointer, seed, restarts)
    return seed


@inline
def seed_of(step: tl.tensor, own_seed: tl.tensor, first_index: tl.tensor) -> tl.tensor:
    """What a shard's elements add their own indices to, before they are hashed."""
    return mix(mix(step.to(tl.int64)) + own_seed) + first_index


@inline
def sixteen_bits(hashes: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    return (hashes * FACTOR >> 16).to(tl.int32)
