"""Bringing each matrix of a stack whole to one rank, and its result back to all the ranks that hold it."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fastopt.compat.tensors import copy_each
from fastopt.core import sharding


class Cut(NamedTuple):
    """A dimension of a mesh that divides an axis as `torch.chunk` does."""

    axis: int
    parts: int
    mesh_dim: int


def cuts_of(param: Any) -> list[Cut]:
    """A parameter's cuts, in the order in which they were made.

    FSDP2 marks its cut as strided if tensor parallelism came first.
    """
    if (mesh := sharding.mesh_of(param)) is None:
        return []
    placements = sorted(enumerate(param.placements), key=lambda each: hasattr(each[1], "split_factor"))
    cuts = (Cut(each.dim % param.dim(), mesh.size(dim), dim) for dim, each in placements if hasattr(each, "dim"))
    return [cut for cut in cuts if cut.parts > 1]


def own_shard_shape(mesh: Any, axes: Sequence[int], cuts: Sequence[Cut]) -> tuple[int, ...]:
    shape = list(axes)
    for cut in cuts:
        shape[cut.axis] = _chunk_sizes(shape[cut.axis], cut.parts)[mesh.get_coordinate()[cut.mesh_dim]]
    return tuple(shape)


class Peers:
    """The ranks that hold the shards of the same matrices as this one. Calling it sums a tensor over them."""

    def __init__(self, mesh: Any, mesh_dims: tuple[int, ...]) -> None:
        self.mesh, self._mesh_dims = mesh, mesh_dims
        coordinate = mesh.get_coordinate()
        self._grid = mesh.mesh[tuple(slice(None) if dim in mesh_dims else coordinate[dim] for dim in range(mesh.ndim))]
        if len(mesh_dims) == 1:
            self.group = mesh.get_group(mesh_dims[0])
        else:
            self.group = _group_of(dist.group.WORLD, tuple(sorted(self._grid.flatten().tolist())))
        self.order_for = functools.cache(self._order_for)

    def _order_for(self, cuts: tuple[Cut, ...]) -> list[int]:
        """The peers' ranks in their group, in the order of the shards that those cuts make."""
        grid = self._grid.permute([self._mesh_dims.index(cut.mesh_dim) for cut in cuts])
        return [dist.get_group_rank(self.group, rank) for rank in grid.flatten().tolist()]

    def __call__(self, values: Tensor) -> Tensor:
        return sharding.sum_on_mesh(self.mesh, [self.group], values)


@functools.cache
def _group_of(world: Any, ranks: tuple[int, ...]) -> Any:
    return world if len(ranks) == world.size() else dist.new_group(list(ranks), use_local_synchronization=True)


class Exchange:
    """The base exchange sends nothing. It serves matrices that this rank has whole and works on alone."""

    ranks = 1

    def __init__(self, shape: tuple[int, int]) -> None:
        self._shape = shape

    @contextmanager
    def whole(self, stack: Tensor) -> Iterator[tuple[Tensor, range]]:
        """Gives this rank's share of the matrices whole, and their indices. What is written there reaches `stack`.

        `stack` is [matrices, arrays for each, this rank's elements], and the share is [matrices, arrays, r, c].
        """
        yield stack.unflatten(2, self._shape), range(len(stack))

    def _shares(self, stack: Tensor) -> list[range]:
        bounds = [-(-len(stack) * rank // self.ranks) for rank in range(self.ranks + 1)]
        return list(map(range, bounds, bounds[1:]))


class AmongReplicas(Exchange):
    """Every rank has every matrix, so only the results travel."""

    def __init__(self, shape: tuple[int, int], group: Any) -> None:
        super().__init__(shape)
        self._group, self.ranks = group, dist.get_world_size(group)

    @contextmanager
    def whole(self, stack: Tensor) -> Iterator[tuple[Tensor, range]]:
        own_share = self._shares(stack)[dist.get_rank(self._group)]
        yield stack[own_share.start : own_share.stop].unflatten(2, self._shape), own_share
        # A sum with zeros works in place and for uneven shares. An all-gather would need padding to equal ones.
        stack[: own_share.start].zero_()
        stack[own_share.stop :].zero_()
        dist.all_reduce(stack, group=self._group)


class AmongShards(Exchange):
    """Each rank has a shard of every matrix. It takes one all-to-all there, and one back."""

    def __init__(self, shape: tuple[int, int], peers: Peers, axes: tuple[int, ...], cuts: tuple[Cut, ...]) -> None:
        super().__init__(shape)
        self._peers, self._cuts, self._order = peers, cuts, peers.order_for(cuts)
        shards = dict(zip(self._order, _split(torch.empty(0, 0, *axes, device="meta"), cuts)))
        self.ranks = len(shards)
        self._shard_shapes = [shards[rank].shape[2:] for rank in range(self.ranks)]

    @contextmanager
    def whole(self, stack: Tensor) -> Iterator[tuple[Tensor, range]]:
        group, shares = self._peers.group, self._shares(stack)
        own_share = shares[dist.get_rank(group)]
        shapes = [(len(own_share), stack.shape[1], *shape) for shape in self._shard_shapes]
        sent, received = [len(share) * stack[0].numel() for share in shares], list(map(math.prod, shapes))

        message = sharding.as_message(self._peers.mesh, stack).view(-1)
        arrived = message.new_empty(sum(received))
        dist.all_to_all_single(arrived, message, received, sent, group=group)
        by_rank = [part.view(shape) for part, shape in zip(arrived.split(received), shapes)]
        shards = [by_rank[rank] for rank in self._order]
        joined = _join(shards, self._cuts).to(stack.device)

        yield joined.view(*joined.shape[:2], *self._shape), own_share

        copy_each(shards, _split(joined, self._cuts))
        dist.all_to_all_single(message, arrived, sent, received, group=group)
        if message.device != stack.device:
            stack.copy_(message.view(stack.shape))


def _chunk_sizes(size: int, parts: int) -> list[int]:
    """The sizes that `torch.chunk` gives. The last ones may be short, or empty."""
    full = -(-size // parts)
    return [max(0, min(full, size - part * full)) for part in range(parts)]


def _split(whole: Tensor, cuts: Sequence[Cut]) -> list[Tensor]:
    """Views of the shards of [matrices, arrays, a matrix's axes]."""
    if not cuts:
        return [whole]
    axis = 2 + cuts[0].axis
    chunks = whole.split(_chunk_sizes(whole.shape[axis], cuts[0].parts), axis)
    return [shard for chunk in chunks for shard in _split(chunk, cuts[1:])]


def _join(shards: list[Tensor], cuts: Sequence[Cut]) -> Tensor:
    """The reverse of `_split`."""
    if not cuts:
        return shards[0]
    each = len(shards) // cuts[0].parts
    chunks = [_join(shards[first : first + each], cuts[1:]) for first in range(0, len(shards), each)]
    return torch.cat(chunks, 2 + cuts[0].axis).contiguous()  # `cat` may infer channels_last
