"""Sorting a step's tensors into batches, and keeping that order for as long as it holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from operator import is_, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.core import backends, sharding
from fastopt.core.watch import Watch
from fastopt.reference.batch import Batch

States = Mapping[Tensor, dict[str, Any]]


class Roster(NamedTuple):
    """A step's parameters, each with its group and what it is given, such as its gradient."""

    params: list[Tensor]
    groups: list[int]
    given: dict[str, list[Any]]  # a column called "output" is written, and may have a dtype of its own
    guests: int = 0  # how many parameters at the end are not the optimizer's own

    def active(self) -> list[int]:
        """Where each parameter that is given anything is first listed."""
        first: dict[int, int] = {}
        for index, (param, *tensors) in enumerate(zip(self.params, *self.given.values())):
            if any(tensor is not None for tensor in tensors):
                first.setdefault(id(param), index)
        return list(first.values())

    def gaps(self) -> list[list[bool]]:
        return [list(map(is_, column, repeat(None))) for column in self.given.values()]


@dataclass
class Part:
    """A batch, with its backend and its place in the roster."""

    batch: Batch
    package: str
    indices: list[int]
    params: list[Tensor]
    keys: tuple[str, ...] = ()
    mesh_sum: sharding.MeshSum | None = None
    wrapped: bool = False  # DTensor or complex, which backends see as plain real tensors

    def function(self, algorithm: str, name: str | None = None) -> Any:
        return getattr(backends.module(self.package, algorithm), name or algorithm)

    def bind(self, roster: Roster, states: States) -> None:
        own = list(map(states.__getitem__, self.params)) if self.keys else []
        held = {"weight": self.params} | {key: list(map(itemgetter(key), own)) for key in self.keys}
        given = roster.given
        if len(self.indices) != len(roster.params):
            given = {name: [column[index] for index in self.indices] for name, column in given.items()}
        if self.wrapped:
            held = {name: list(map(_plain, column)) for name, column in held.items()}
            given = {name: list(map(_plain_given, column, self.params)) for name, column in given.items()}
        self.batch.held, self.batch.given = held, given


def _plain(tensor: Tensor) -> Tensor:
    shard = sharding.local(tensor)
    return torch.view_as_real(shard) if shard.is_complex() else shard


def _plain_given(tensor: Tensor | None, param: Tensor) -> Tensor | None:
    return None if tensor is None else _plain(sharding.placed_like(tensor, param).resolve_conj())


class Plan:
    """The parts of a step. `bind` tells whether they still describe a later step's tensors."""

    def __init__(self, roster: Roster, keys: Mapping[int, tuple[str, ...]], backend: str) -> None:
        """`keys` names the state of each active parameter, by its place in the roster."""
        self._params, self._groups, self._gaps = roster.params, roster.groups, roster.gaps()
        self._has_gaps = any(map(any, self._gaps))
        self._watch: Watch | None = None
        self._addresses: list[int] = []

        meshes: dict[Any, list[Tensor]] = {}
        members: dict[tuple, list[int]] = {}
        for index, turn in zip(keys, _turns([sharding.local(roster.params[index]) for index in keys])):
            param = roster.params[index]
            tensors = [t for column in roster.given.values() if (t := column[index]) is not None]
            mesh = sharding.mesh_of(param)
            meshes.setdefault(mesh, []).append(param)
            shards = map(sharding.local, (param, *tensors))
            plain = all(type(shard).__torch_dispatch__ is Tensor.__torch_dispatch__ for shard in shards)
            output = roster.given["output"][index] if "output" in roster.given else param
            key = (
                turn,
                param.device,
                (param.dtype, tensors[0].dtype, output.dtype),
                plain,
                keys[index],
                mesh,
            )
            members.setdefault(key, []).append(index)
        mesh_sums = {mesh: sharding.MeshSum(params) for mesh, params in meshes.items() if mesh is not None}

        self.parts: list[Part] = []
        for (_, device, dtypes, plain, state_keys, mesh), indices in sorted(
            members.items(), key=lambda m: m[0][0]
        ):
            params, mesh_sum = [roster.params[index] for index in indices], mesh_sums.get(mesh)
            if mesh_sum is not None and not mesh_sum.groups:
                mesh_sum = None
            batch = Batch(
                device,
                groups=[roster.groups[index] for index in indices],
                sizes=[param.numel() for param in params],
                counted=[mesh_sum is None or mesh_sum.counts(param) for param in params],
                sharded=mesh_sum is not None,
            )
            package = backends.choose(backend, device, dtypes, plain).package
            wrapped = mesh is not None or dtypes[0].is_complex
            self.parts.append(Part(batch, package, indices, params, state_keys, mesh_sum, wrapped))

    def bind(self, roster: Roster, states: States, others: Sequence[Any] = ()) -> bool:
        """Give each batch its tensors. `others` are further tensors whose addresses kernels rely on."""
        if not (
            roster.groups == self._groups
            and all(map(is_, roster.params, self._params))
            and roster.gaps() == self._gaps
        ):
            return False
        try:
            held, given = list(others), []
            for part in self.parts:
                part.bind(roster, states)
                held += chain.from_iterable(part.batch.held.values())
                given += chain.from_iterable(part.batch.given.values())
            if self._has_gaps:
                given = [tensor for tensor in given if tensor is not None]
            addresses = list(map(Tensor.data_ptr, held))
            if self._watch is None:
                self._watch, self._addresses = Watch(held + given), addresses
                return True
            return addresses == self._addresses and self._watch.matches(held + given)
        except (KeyError, TypeError, AttributeError, RuntimeError):
            # State is missing or a tensor is of a new kind. Planning again mends that, or names the fault.
            if self._watch is None:
                raise
            return False

    def release(self) -> None:
        """Let go of the step's tensors, so that `zero_grad` frees the gradients."""
        for part in self.parts:
            part.batch.held, part.batch.given = {}, {}

    def sum_over_shards(self, values: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Sum each part's values, keyed by its place, over its mesh: one collective for all parts of a mesh."""
        summed = dict(values)
        for mesh_sum in dict.fromkeys(self.parts[place].mesh_sum for place in values):
            if mesh_sum is not None:
                places = [place for place in values if self.parts[place].mesh_sum is mesh_sum]
                if len(places) == 1:
                    summed[places[0]] = mesh_sum(values[places[0]])
                    continue
                joined = mesh_sum(torch.cat([values[place].reshape(-1) for place in places]))
                for place, piece in zip(places, joined.split([values[place].numel() for place in places])):
                    summed[place] = piece.view(
                        values[place].shape
                    ).clone()  # aligned, as kernels are built for
        return summed

    def total(self, values: Mapping[int, Tensor]) -> Tensor:
        """The sum of the parts' values over all parts and shards, on the first one's device."""
        by_mesh: dict[sharding.MeshSum | None, list[Tensor]] = {}
        for place, value in values.items():
            by_mesh.setdefault(self.parts[place].mesh_sum, []).append(value)
        return _add(
            [_add(own) if mesh_sum is None else mesh_sum(_add(own)) for mesh_sum, own in by_mesh.items()]
        )


def _add(values: list[Tensor]) -> Tensor:
    return sum((value.to(values[0]) for value in values[1:]), values[0])


def _turns(weights: list[Tensor]) -> list[int]:
    """Weights that may share memory get different turns, in their order, and so never race."""
    extents = []
    for index, weight in enumerate(weights):
        if weight.numel() and (start := weight.data_ptr()) and not weight.is_meta:
            reach = sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride())) + 1
            extents.append((start, start + reach * weight.element_size(), index))
    clusters: list[list[int]] = []
    end = 0
    for start, stop, index in sorted(extents):
        if start >= end:
            clusters.append([])
        clusters[-1].append(index)
        end = max(end, stop)
    turns = [0] * len(weights)
    for cluster in clusters:
        for turn, index in enumerate(sorted(cluster)):
            turns[index] = turn
    return turns
