"""Moments in 8 bits: a code for each element, and for each block a scale s, which is its largest magnitude.

With x = m / s, a first moment's code is the signed 127 · 2x / (1 + |x|), which is FlashOptim's curve.
A second moment's is the unsigned 255 · √v / s. Blocks with an element that is not finite have a scale that is not.
"""

import torch
from torch import Tensor

from fastopt.core.declarations import BLOCK
from fastopt.core.formats import LARGEST_UNIT
from fastopt.reference.engine.scalars import recorded_whole


def encode(moment: Tensor, codes: Tensor, scales: Tensor, uniform: Tensor) -> None:
    """Fill `codes` and `scales`. Random numbers in `uniform` round stochastically, and halves to the nearest."""
    values = moment if codes.is_signed() else moment.sqrt()
    scales.copy_(largest_of_each_block(values, like=scales))
    x = values / for_each_element(scales, like=codes)
    x.masked_fill_(x.isnan(), 0)
    if codes.is_signed():
        codes.copy_((127 * 2 * x / (1 + x.abs()) + uniform).floor_().clamp_(-127, 127))
    else:
        # A root that was rounded to zero would leave ε alone to divide the step by.
        codes.copy_(torch.maximum((255 * x + uniform).floor_().clamp_(max=255), values > 0))


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    code = codes.float()
    if codes.is_signed():
        return for_each_element(scales, like=codes) * (code / (2 * 127 - code.abs()))
    return (code * for_each_element((scales / 255).clamp(max=LARGEST_UNIT), like=codes)).square_()


@recorded_whole
def largest_of_each_block(values: Tensor, like: Tensor) -> Tensor:
    """The largest magnitudes, or NaN where a block has one."""
    return values.abs().reshape(-1, BLOCK).amax(1).view(like.shape)


@recorded_whole
def for_each_element(scales: Tensor, like: Tensor) -> Tensor:
    return scales.reshape(-1, 1).expand(-1, BLOCK).reshape(like.shape)
