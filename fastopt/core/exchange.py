"""Bringing each matrix of a stack whole to one rank, and its result back to all the ranks that hold it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
    """The ranks that hold the shards of the same matrices as this one. Calling it sums a tensor over them.

    They use only the mesh's own groups, since all ranks of the world would have to join in making another.
    """

    def __init__(self, mesh: Any, mesh_dims: tuple[int, ...]) -> None:
        self.mesh, self.groups = mesh, {dim: mesh.get_group(dim) for dim in mesh_dims}
        self.ranks = {}  # along each dimension, as its group numbers them, which may be in another order
        for dim, group in self.groups.items():
            line = list(mesh.get_coordinate())
            line[dim] = slice(None)
            self.ranks[dim] = [dist.get_group_rank(group, rank) for rank in mesh.mesh[tuple(line)].tolist()]

    def __call__(self, values: Tensor) -> Tensor:
        return sharding.sum_on_mesh(self.mesh, list(self.groups.values()), values)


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


class AmongReplicas(Exchange):
    """Every rank has every matrix, so only the results travel."""

    def __init__(self, shape: tuple[int, int], group: Any) -> None:
        super().__init__(shape)
        self._group, self.ranks = group, dist.get_world_size(group)

    @contextmanager
    def whole(self, stack: Tensor) -> Iterator[tuple[Tensor, range]]:
        own_share = _shares(len(stack), self.ranks)[dist.get_rank(self._group)]
        yield stack[own_share.start : own_share.stop].unflatten(2, self._shape), own_share
        # A sum with zeros works in place and for uneven shares. An all-gather would need padding to equal ones.
        stack[: own_share.start].zero_()
        stack[own_share.stop :].zero_()
        dist.all_reduce(stack, group=self._group)


class AmongShards(Exchange):
    """Each rank has a shard of every matrix. Each cut is undone by one all-to-all, and made again by another."""

    def __init__(self, shape: tuple[int, int], peers: Peers, axes: tuple[int, ...], cuts: tuple[Cut, ...]) -> None:
        super().__init__(shape)
        self._peers, self.ranks = peers, math.prod(cut.parts for cut in cuts)
        self._cuts = [(cut, own_shard_shape(peers.mesh, axes, cuts[:made])) for made, cut in enumerate(cuts)]

    @contextmanager
    def whole(self, stack: Tensor) -> Iterator[tuple[Tensor, range]]:
        indices = range(len(stack))
        with ExitStack() as cuts:
            for cut, uncut_shape in reversed(self._cuts):
                stack, share = cuts.enter_context(_without_cut(stack, self._peers, cut, uncut_shape))
                indices = indices[share.start : share.stop]
            yield stack.unflatten(2, self._shape), indices


@contextmanager
def _without_cut(stack: Tensor, peers: Peers, cut: Cut, shape: tuple[int, ...]) -> Iterator[tuple[Tensor, range]]:
    """Gives this rank's share of the stack, with the pieces that the cut has made joined to that `shape`."""
    group, ranks = peers.groups[cut.mesh_dim], peers.ranks[cut.mesh_dim]
    shares, sizes = _shares(len(stack), cut.parts), _chunk_sizes(shape[cut.axis], cut.parts)
    own_share = shares[dist.get_rank(group)]
    before, after = (len(own_share), stack.shape[1], *shape[: cut.axis]), shape[cut.axis + 1 :]
    shapes = [(*before, sizes[ranks.index(rank)], *after) for rank in range(cut.parts)]
    sent, received = [len(share) * math.prod(stack.shape[1:]) for share in shares], list(map(math.prod, shapes))

    message = sharding.as_message(peers.mesh, stack).view(-1)
    arrived = message.new_empty(sum(received))
    dist.all_to_all_single(arrived, message, received, sent, group=group)
    by_rank = [part.view(shape) for part, shape in zip(arrived.split(received), shapes)]
    pieces = [by_rank[rank] for rank in ranks]
    joined = torch.cat(pieces, len(before)).contiguous().to(stack.device)  # `cat` may infer channels_last

    yield joined.flatten(2), own_share

    copy_each(pieces, joined.split(sizes, len(before)))
    dist.all_to_all_single(message, arrived, sent, received, group=group)
    if message.device != stack.device:
        stack.copy_(message.view(stack.shape))


def _shares(matrices: int, ranks: int) -> list[range]:
    bounds = [-(-matrices * rank // ranks) for rank in range(ranks + 1)]
    return list(map(range, bounds, bounds[1:]))


def _chunk_sizes(size: int, parts: int) -> list[int]:
    """The sizes that `torch.chunk` gives. The last ones may be short, or empty."""
    full = -(-size // parts)
    return [max(0, min(full, size - part * full)) for part in range(parts)]
