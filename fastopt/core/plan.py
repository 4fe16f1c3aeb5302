"""Sorting a step's tensors into batches, and keeping that order for as long as it holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress, repeat
from operator import is_, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.core import backends, sharding
from fastopt.core.state import Slot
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
    slots: Sequence[Slot] = ()
    mesh_sum: sharding.MeshSum | None = None
    wrapped: bool = False  # DTensor or complex, which backends see as plain real tensors
    present: Sequence[list[bool] | None] = ()  # per given column, where it has a tensor; None for everywhere

    def function(self, algorithm: str, name: str | None = None) -> Any:
        return getattr(backends.module(self.package, algorithm), name or algorithm)

    def bind(self, roster: Roster, states: list[dict[str, Any]]) -> None:
        held = {"weight": self.params} | {s.key: list(map(itemgetter(s.key), states)) for s in self.slots}
        given = roster.given
        if self.wrapped:
            for column in given.values():
                for index, param in zip(self.indices, self.params):
                    if column[index] is not None:  # kept, as it may take a collective that must not be repeated
                        column[index] = sharding.placed_like(column[index], param)
        if len(self.indices) != len(roster.params):
            given = {name: [column[index] for index in self.indices] for name, column in given.items()}
        if self.wrapped:
            held = {name: list(map(_plain, column)) for name, column in held.items()}
            given = {name: list(map(_plain, column)) for name, column in given.items()}
        self.batch.held, self.batch.given = held, given


def _plain(tensor: Any) -> Any:
    shard = sharding.local(tensor)
    return torch.view_as_real(shard.resolve_conj()) if shard is not None and shard.is_complex() else shard


class Plan:
    """The parts of a step. `bind` tells whether they still describe a later step's tensors."""

    def __init__(self, roster: Roster, slots: Mapping[int, Sequence[Slot]], backend: str) -> None:
        """`slots` has the state of each active parameter, by its place in the roster."""
        self.parts = _parts(roster, slots, backend)
        self._params, self._groups, self._gaps = roster.params, roster.groups, roster.gaps()
        for part in self.parts:
            masks = ([not gaps[index] for index in part.indices] for gaps in self._gaps)
            part.present = [None if all(mask) else mask if any(mask) else [] for mask in masks]
        self._state_keys: list[Any] = []
        self._state_places: list[list[int]] = []
        self._watch: Watch | None = None
        self._addresses: list[int] = []
        self._scalars: list[Tensor] = []
        self._diagnostics: list[Tensor] = []

    def bind(self, roster: Roster, states: States, counters: Sequence[Any] = ()) -> bool:
        """Give each batch its tensors. This runs at every step, so its loops are all inside C."""
        if not (
            roster.groups == self._groups and all(map(is_, roster.params, self._params)) and roster.gaps() == self._gaps
        ):
            return False
        try:
            scalars = list(counters)
            arrays: list[Tensor] = []
            given: list[Tensor] = []
            diagnostics: list[Tensor] = []
            for part, own in zip(self.parts, self._states_of_parts(states)):
                part.bind(roster, own)
                arrays += part.batch.held["weight"]
                for slot in part.slots:
                    column = part.batch.held[slot.key]
                    if slot.diagnostic:  # known by identity; one address shows if all were moved in place
                        diagnostics += column
                        scalars.append(column[0])
                    else:
                        (scalars if slot.shape == () else arrays).extend(column)
                for column, mask in zip(part.batch.given.values(), part.present):
                    given += column if mask is None else compress(column, mask)
            addresses = list(map(Tensor.data_ptr, chain(scalars, arrays)))
            if self._watch is None:
                self._watch, self._addresses = Watch(arrays + given), addresses
                # While these are kept, their addresses cannot be reused, and so are all there is to check.
                self._scalars, self._diagnostics = (list(map(Tensor.detach, scalars + diagnostics)), diagnostics)
                return True
            same = addresses == self._addresses and all(map(is_, diagnostics, self._diagnostics))
            return same and self._watch.matches(arrays + given)
        except (KeyError, TypeError, AttributeError, RuntimeError):
            # State is missing or a tensor is of a new kind. Planning again mends that, or names the fault.
            if self._watch is None:
                raise
            return False

    def _states_of_parts(self, states: States) -> list[list[dict[str, Any]]]:
        """Found by place, since hashing a tensor is a call into Python."""
        if not any(part.slots for part in self.parts):
            return [[] for _ in self.parts]
        if len(states) != len(self._state_keys) or not all(map(is_, states, self._state_keys)):
            places = {id(key): place for place, key in enumerate(states)}
            self._state_places = [[places[id(param)] for param in part.params] for part in self.parts]
            self._state_keys = list(states)
        values = list(states.values())
        return [list(map(values.__getitem__, places)) for places in self._state_places]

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
                    summed[place] = piece.view(values[place].shape).clone()  # aligned, as kernels are built for
        return summed

    def total(self, values: Mapping[int, Tensor]) -> Tensor:
        """The sum of the parts' values over all parts and shards, on the first one's device."""
        by_mesh: dict[sharding.MeshSum | None, list[Tensor]] = {}
        for place, value in values.items():
            by_mesh.setdefault(self.parts[place].mesh_sum, []).append(value)
        return _add([_add(own) if mesh_sum is None else mesh_sum(_add(own)) for mesh_sum, own in by_mesh.items()])


def _parts(roster: Roster, slots: Mapping[int, Sequence[Slot]], backend: str) -> list[Part]:
    meshes: dict[Any, list[Tensor]] = {}
    members: dict[tuple, list[int]] = {}
    for index, turn in zip(slots, _turns([sharding.local(roster.params[index]) for index in slots])):
        param = roster.params[index]
        given = [tensor for column in roster.given.values() if (tensor := column[index]) is not None]
        output = roster.given["output"][index] if "output" in roster.given else param
        dtypes, mesh = (param.dtype, given[0].dtype, output.dtype), sharding.mesh_of(param)
        shards = map(sharding.local, (param, *given))
        plain = all(type(shard).__torch_dispatch__ is Tensor.__torch_dispatch__ for shard in shards)
        meshes.setdefault(mesh, []).append(param)
        members.setdefault((turn, param.device, dtypes, plain, mesh), []).append(index)
    mesh_sums = {mesh: sharding.MeshSum(params) for mesh, params in meshes.items() if mesh is not None}

    parts = []
    for key in sorted(members, key=itemgetter(0)):
        (_, device, dtypes, plain, mesh), indices = key, members[key]
        params = [roster.params[index] for index in indices]
        mesh_sum = mesh_sums[mesh] if mesh is not None and mesh_sums[mesh].groups else None
        batch = Batch(
            device,
            groups=[roster.groups[index] for index in indices],
            sizes=[param.numel() for param in params],
            counted=[mesh_sum is None or mesh_sum.counts(param) for param in params],
            sharded=mesh_sum is not None,
        )
        package = backends.choose(backend, device, dtypes, plain).package
        wrapped = mesh is not None or dtypes[0].is_complex
        parts.append(Part(batch, package, indices, params, slots[indices[0]], mesh_sum, wrapped))
    return parts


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
