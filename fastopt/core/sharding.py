"""DTensor parameters: their local shards, and sums over the ranks that hold the others."""

import math
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fastopt.compat.dtensor import shard_offsets

BUCKET_ELEMENTS = 1 << 24
_SAMPLES = 64
FOR_SEPARATE_MODELS = (
    "Wrap the model in DDP, or seed the ranks alike. If they train models of their own, as an ensemble or the stages "
    "of a pipeline do, pass process_group=False."
)
Item = TypeVar("Item")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def is_sharded_type(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and absent from some builds
    return module is not None and isinstance(tensor, module.DTensor)


def mesh_of(tensor: Any) -> Any:
    return tensor.device_mesh if is_sharded_type(tensor) else None


def local(tensor: Any) -> Tensor:
    if not is_sharded_type(tensor):
        return tensor
    shard = tensor.to_local()
    return shard.wait() if hasattr(shard, "wait") else shard


def is_placed_like(tensor: Any, param: Any) -> bool:
    mesh = mesh_of(param)
    return mesh_of(tensor) == mesh and (mesh is None or tensor.placements == param.placements)


def placed_like(tensor: Any, param: Any) -> Tensor:
    """The same values, cut as the parameter is. This reduces a `Partial` tensor."""
    if is_placed_like(tensor, param):
        return tensor
    if mesh_of(tensor) == mesh_of(param):
        return tensor.redistribute(placements=param.placements)
    whole = tensor.full_tensor() if is_sharded_type(tensor) else tensor
    if not is_sharded_type(param):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole.detach(), param.device_mesh, param.placements, src_data_rank=None)


def cuts(tensor: Any) -> list[tuple[int, int]]:
    """Each axis along which it is sharded, and into how many parts."""
    placements = zip(tensor.placements, tensor.device_mesh.shape) if is_sharded_type(tensor) else ()
    return [(placement.dim, parts) for placement, parts in placements if hasattr(placement, "dim")]


def first_index(tensor: Any) -> int:
    """How many elements the earlier shards have. Along the first axis, that is the index of this one's first."""
    if not is_sharded_type(tensor):
        return 0
    shard_shape, elements = local(tensor).shape, 0
    for axis, offset in enumerate(shard_offsets(tensor)):
        elements += math.prod(shard_shape[:axis]) * offset * math.prod(tensor.shape[axis + 1 :])
    return elements


def as_shard_of(shard: Tensor, shape: tuple[int, ...], param: Any) -> Tensor:
    """A contiguous tensor of that whole shape which is cut as the parameter is."""
    if not is_sharded_type(param):
        return shard
    from torch.distributed.tensor import DTensor

    strides = torch.empty(shape, device="meta").stride()
    whole = DTensor.from_local(shard, param.device_mesh, param.placements, shape=torch.Size(shape), stride=strides)
    return whole.to(param.device)  # FSDP may have offloaded the shards to the CPU


class MeshSum:
    """Adds up, over one mesh, values that each rank derived from its shards of some parameters."""

    def __init__(self, params: list[Any]) -> None:
        self.mesh = mesh = params[0].device_mesh
        if any(placement.is_partial() for param in params for placement in param.placements):
            raise RuntimeError("A parameter with a Partial placement cannot be stepped. Redistribute it first.")
        self.dims = [d for d in range(mesh.ndim) if any(not p.placements[d].is_replicate() for p in params)]
        self.groups = [mesh.get_group(dim) for dim in self.dims]
        if self.dims and mesh.ndim > 1 and mesh.size() == dist.get_world_size():
            # One collective for all dimensions, which also gives replicas the very same bits.
            self.dims, self.groups = list(range(mesh.ndim)), [dist.group.WORLD]

    def counts(self, param: Any) -> bool:
        """Whether this rank speaks for its shard; of a shard's replicas, only the first does."""
        coordinate = self.mesh.get_coordinate()
        return all(coordinate[dim] == 0 or not param.placements[dim].is_replicate() for dim in self.dims)

    def __call__(self, values: Tensor) -> Tensor:
        return sum_on_mesh(self.mesh, self.groups, values)


def as_message(mesh: Any, values: Tensor) -> Tensor:
    """The values on the mesh's device, since FSDP may have offloaded the shards to the CPU."""
    return values if values.device.type == mesh.device_type else values.to(mesh.device_type)


def sum_on_mesh(mesh: Any, groups: list[Any], values: Tensor) -> Tensor:
    summed = as_message(mesh, values)
    for group in groups:
        dist.all_reduce(summed, group=group)
    return summed.to(values.device)


def sum_over(group: Any, values: Tensor) -> Tensor:
    """An all-reduce that also works on a rank whose values are on the CPU for want of parameters."""
    if values.is_cpu and torch.cuda.is_available() and dist.get_backend(group) not in ("gloo", "mpi"):
        values = values.to(torch.device("cuda"))
    dist.all_reduce(values, group=group)
    return values


def message_device(param: Tensor) -> torch.device:
    """The device for a message about that parameter. FSDP may have offloaded its shard to the CPU."""
    mesh = mesh_of(param)
    return param.device if mesh is None else torch.device(mesh.device_type)


def highest(numbers: list[int], param: Tensor, groups: list[Any]) -> list[int]:
    """Each number's maximum over the ranks that the groups span. It waits for the parameter's device."""
    message = torch.tensor(numbers, dtype=torch.int64, device=message_device(param))
    for group in groups:
        dist.all_reduce(message, dist.ReduceOp.MAX, group=group)
    return message.tolist()


def is_same_everywhere(value: object, param: Tensor, groups: list[Any]) -> bool:
    """Whether its `repr` is the same on all ranks that the groups span. It waits for the parameter's device."""
    checksum = zlib.crc32(repr(value).encode())
    return sum(highest([checksum, -checksum], param, groups)) == 0


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """A hash of each tensor's shape and bits: their sum, which wraps around, and a sample. It waits for the device."""
    samples = []
    for tensor in tensors:
        bits = tensor.detach().resolve_conj().contiguous().view(-1).view(torch.int16)
        sample = torch.cat([bits.sum(0, keepdim=True, dtype=torch.int16), bits[:: len(bits) // _SAMPLES | 1]])
        samples.append(sample.to(tensors[0].device))
    numbers = iter(torch.cat(samples).tolist() if samples else ())
    found = ((tensor.shape, list(islice(numbers, len(sample)))) for tensor, sample in zip(tensors, samples))
    return [zlib.crc32(repr(each).encode()) for each in found]


def from_first_rank(values: Tensor, param: Tensor, groups: list[Any]) -> Tensor:
    message = values.to(message_device(param))
    for group in groups:
        dist.broadcast(message, group=group, group_src=0)
    return message.to(values.device)


class GroupHandle:
    """A process group that lets its holder be copied, and pickled if the group is the default one."""

    def __init__(self, group: Any = None) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ValueError(f"{group!r} is not a process group. Pass dist.group.WORLD or one from dist.new_group.")
        # Collectives take None as the default.
        self.group = None if group is None or group is dist.group.WORLD else group

    def __deepcopy__(self, memo: dict) -> "GroupHandle":
        return self


class DataParallelGroup:
    """The ranks that a `process_group=` argument stands for: a group, None for the default one, or False for none."""

    def __init__(self, process_group: Any = None) -> None:
        self._is_named = process_group is not None
        self._handle = None if process_group is False else GroupHandle(process_group)

    @property
    def group(self) -> Any:
        return self._handle and self._handle.group

    @property
    def averages(self) -> bool:
        return self._handle is not None and is_distributed() and dist.get_world_size(self.group) > 1

    def check_same_weights(self, params: Sequence[Tensor], advice: str = FOR_SEPARATE_MODELS) -> None:
        """Refuse ranks that are no replicas, before they average anything. It waits for the device."""
        whole = [param for param in params if param.layout == torch.strided and not param.is_meta]
        if self.averages and whole and not is_same_everywhere(checksums(whole), whole[0], [self.group]):
            raise RuntimeError(f"The ranks hold different weights, so their work cannot be combined. {advice}")

    def check_wrapper(self, ddp: Any) -> None:
        if not self._is_named and ddp.process_group.size() != dist.get_world_size():
            raise RuntimeError("DDP averages over only some of the ranks. Pass its group as process_group=.")


def buckets(
    items: Iterable[Item], facts: Callable[[Item], tuple[torch.device, torch.dtype, int]]
) -> Iterator[list[Item]]:
    """The items of each message. `facts` gives an item's device, dtype and number of elements."""
    waiting: dict[tuple, list[Item]] = {}
    sizes: Counter[tuple] = Counter()
    for item in items:
        device, dtype, size = facts(item)
        waiting.setdefault((device, dtype), []).append(item)
        sizes[device, dtype] += size
        if sizes[device, dtype] >= BUCKET_ELEMENTS:
            del sizes[device, dtype]
            yield waiting.pop((device, dtype))
    yield from waiting.values()
