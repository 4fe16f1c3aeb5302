"""Random bits that are a hash of where and when they are used, so that a resumed run and every replica get the same."""

from typing import Any

import torch
from torch import Tensor

from fastopt.core.formats import noise_factor
from fastopt.reference.engine.scalars import recorded_whole


def mix(x: Any) -> Any:
    """A hash of the lowest 32 bits of an int or an integer tensor, in the lowest 32 bits of the result."""
    for _ in range(2):
        x = (_upper_half(x) ^ x) * 0x45D9F3B
    return _upper_half(x) ^ x


def _upper_half(x: Any) -> Any:
    return x >> 16 & 0xFFFF


@recorded_whole
def indices(like: Tensor) -> Tensor:
    """Each element's index, as an int32."""
    return torch.arange(like.numel(), dtype=torch.int32, device=like.device).view(like.shape)


class Noise:
    """Random bits for the elements of a tensor, or of the piece of it that starts at the index `first`."""

    def __init__(self, step: Tensor | float, seed: Tensor | int, first: int, like: Tensor) -> None:
        start = mix(mix(step.long() if isinstance(step, Tensor) else int(step)) + seed) + first
        self._hashes = mix(indices(like) + (start & 0xFFFFFFFF))  # which wraps around, as the products do

    def uniform(self, column: str) -> Tensor:
        """Multiples of 2⁻¹⁶ in [0, 1)."""
        return _upper_half(self._hashes * noise_factor(column)).float() / 65536
