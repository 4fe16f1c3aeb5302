"""The dtypes that arithmetic runs in, and the remainder that makes a 16-bit weight exact."""

import functools

import torch
from torch import Tensor

from fastopt.reference.batch import Row
from fastopt.reference.layout import memory_order

_ROW = 1024  # float32 adds this many squares with an error near 1e-7; 50 million are off by 4e-3


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.itemsize < 4 else dtype


@functools.cache
def scalar_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64  # Apple's GPUs have no float64


def squared_norm(tensor: Tensor) -> Tensor:
    """Σx² as a float64 scalar, accurate at any size."""
    values, wide = memory_order(tensor), scalar_dtype(tensor.device)
    if values.numel() <= 8 * _ROW:
        values = values.double() if wide == torch.float64 else values.float()
        return values.dot(values)
    tail = values.numel() % _ROW
    norms = torch.linalg.vector_norm(values[tail:].view(-1, _ROW), dim=1, dtype=working_dtype(values.dtype))
    return squared_norm(norms) + squared_norm(values[:tail]) if tail else squared_norm(norms)


def read_weight(row: Row) -> Tensor:
    """The weight in its working dtype: the tensor itself, or a 16-bit one's exact value."""
    weight, remainder = row["weight"], row.get("remainder")
    value = weight.to(working_dtype(weight.dtype))
    if remainder is None:
        return value
    if weight.dtype == torch.float16:
        return value.addcmul_(remainder, _float16_unit(value))
    # A weight that was overwritten with zero must not borrow from its sign bit.
    value.view(torch.int32).add_(torch.where((value == 0) & (remainder < 0), 0, remainder))
    return value


def write_weight(row: Row, value: Tensor) -> None:
    """Store what `read_weight` returned, after it was changed in place."""
    weight, remainder = row["weight"], row.get("remainder")
    if value is weight:
        return
    weight.copy_(value)
    if remainder is None:
        return
    rounded = weight.float()
    if weight.dtype == torch.float16:
        dropped = ((value - rounded) / _float16_unit(rounded)).round_()
    else:
        dropped = value.view(torch.int32) - rounded.view(torch.int32)
    remainder.copy_(torch.where(rounded.isfinite(), dropped, 0).clamp_(-32768, 32767))


def squared_weight_norm(row: Row, value: Tensor) -> Tensor:
    """‖θ‖², which is zero for a zeroed weight whatever remainder it has left."""
    return squared_norm(value.masked_fill(row["weight"] == 0, 0) if "remainder" in row else value)


def _float16_unit(rounded: Tensor) -> Tensor:
    """1/65,536 of the spacing of float16 numbers around each value."""
    power_of_two = (rounded.view(torch.int32) & 0x7F800000).view(torch.float32)
    return power_of_two.clamp_(2.0**-14, 2.0**15).mul_(2.0**-26)
