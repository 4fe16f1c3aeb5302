"""Random bits that are a hash of where and when they are used, so that a resumed run and every replica get the same."""

from typing import Any

import torch
from torch import Tensor

from fastopt.core.formats import noise_factor


def mix(x: Any) -> Any:
    """A hash of 32 bits, of an int or an int64 tensor. Its products fit in int64."""
    x = x & 0xFFFFFFFF
    x = ((x >> 16) ^ x) * 0x45D9F3B & 0xFFFFFFFF
    x = ((x >> 16) ^ x) * 0x45D9F3B & 0xFFFFFFFF
    return (x >> 16) ^ x


class Noise:
    """Random bits for the elements of a tensor, or of the piece of it that starts at the index `first`."""

    def __init__(self, step: Tensor | float, seed: Tensor | int, first: int, like: Tensor) -> None:
        start = mix(mix(step.long() if isinstance(step, Tensor) else int(step)) + seed)
        self._hashes = mix(start + torch.arange(first, first + like.numel(), device=like.device)).view(like.shape)

    def uniform(self, column: str) -> Tensor:
        """Multiples of 2⁻¹⁶ in [0, 1)."""
        return ((self._hashes * noise_factor(column) & 0xFFFFFFFF) >> 16).float() / 65536
