"""Where a DTensor's shard lies in the whole tensor."""

from typing import Any


def shard_offsets(tensor: Any) -> tuple[int, ...]:
    """The index of the shard's first element along each axis."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1]
