"""How a weight is stored: a 16-bit one as its rounded value, and a remainder that makes it exact."""

import torch
from torch import Tensor

from fastopt.core.batch import Row
from fastopt.core.declarations import working_dtype


def read_weight(row: Row) -> Tensor:
    """The weight in its working dtype: the tensor itself, or a 16-bit one's exact value."""
    weight, remainder = row["weight"], row.get("remainder")
    rounded = weight.to(working_dtype(weight.dtype))
    if remainder is None:
        return rounded
    if weight.dtype == torch.float16:
        value = rounded.addcmul(remainder, _float16_unit(rounded))
    else:
        value = (rounded.view(torch.int32) + remainder).view(torch.float32)
    # Beside a weight that was overwritten with zero, infinity or the largest number, the remainder is stale.
    return torch.where(value.to(weight.dtype).isfinite(), value, rounded, out=value)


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


def as_norms_count_it(row: Row, value: Tensor) -> Tensor:
    """A weight that was overwritten with zero has no norm, whatever remainder it has left."""
    return value.masked_fill(row["weight"] == 0, 0) if "remainder" in row else value


def _float16_unit(rounded: Tensor) -> Tensor:
    """1/65,536 of the spacing of float16 numbers around each value."""
    power_of_two = (rounded.view(torch.int32) & 0x7F800000).view(torch.float32)
    return power_of_two.clamp_(2.0**-14, 2.0**15).mul_(2.0**-26)
