"""Sorting a step's tensors into batches, and keeping those for as long as they hold."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, partial
from itertools import chain, repeat
from operator import add, attrgetter, is_, itemgetter, le
from typing import Any

import torch
from torch import Tensor

from fastopt.core import backends, checks, cuda, exchange, matrices, sharding
from fastopt.core.batch import WORKING, Batch, Operands, Signature, is_plain, picker
from fastopt.core.declarations import Slot, working_dtype
from fastopt.core.formats import REMAINDER, SEED
from fastopt.core.notices import Notices
from fastopt.core.state import Member, States, has_form
from fastopt.core.strides import bytes_spanned

_MESH = attrgetter("mesh_sum")


class Planner:
    """Keeps an optimizer's plan for as long as it holds, and refuses the tensors that no plan could take."""

    def __init__(self, dtypes: Collection[torch.dtype], needs_whole_tensors: bool, notices: Notices) -> None:
        self._dtypes, self._needs_whole_tensors, self._notices = dtypes, needs_whole_tensors, notices
        self.plan: Plan | None = None
        self.is_captured = False  # whether a CUDA graph has the addresses of the state
        self._context: tuple = ()
        self._earlier: dict[int, Signature] = {}

    def __reduce__(self) -> tuple:
        return Planner, (self._dtypes, self._needs_whole_tensors, self._notices)

    def bound(self, operands: Operands, context: tuple, states: States, counters: list[Any]) -> "Plan | None":
        """The plan, bound to these tensors, if it still describes them. `context` is whatever else it depends on."""
        plan, self.plan = self.plan, None  # its tables go before the next one's are made
        if plan is not None and context == self._context:
            try:
                self.plan = plan if plan.bind(operands, states, counters) else None
            except (KeyError, TypeError, AttributeError, RuntimeError):
                self.plan = None  # state is missing or a tensor is of a new kind; planning mends that, or says so
            if self.plan is None:
                self._earlier = plan.signatures()
        self._context = context
        return self.plan

    def make(
        self, operands: Operands, order: Iterable[int], member_at: Callable[[int], Member], states: States, backend: str
    ) -> "Plan":
        """Plan for the operands at those places. The last plan's members stay if they can, as gradients may return."""
        earlier, self._earlier = self._earlier, {}
        signatures, seen, unmanaged = {}, set(), set(map(id, operands.unmanaged_params))
        for index in order:
            param = operands.params[index]
            present, before = operands.of(index), earlier.get(id(param))
            if id(param) in seen or not (present or before):
                continue
            seen.add(id(param))
            member = member_at(index)
            if present:
                signatures[index] = self._signature(operands, index, member)
            elif before and self._can_stay(member, before, None if id(param) in unmanaged else states.get(param) or {}):
                signatures[index] = before
        if any(map(cuda.is_capturing, {signature.device for signature in signatures.values()})):
            raise RuntimeError(
                f"{self._notices.owner} must take a step with these parameters and gradients before a CUDA graph "
                "captures one; otherwise each replay would set its state up again."
            )
        return Plan(operands, signatures, backend, self._notices)

    def keep(self, plan: "Plan", operands: Operands, states: States, counters: list[Tensor]) -> None:
        """Bind a new plan, once its members have their state."""
        plan.keep_counters(counters)
        if not plan.bind(operands, states, counters):
            raise RuntimeError(
                f"{self._notices.owner} was given a gradient whose shard does not fit its parameter's. Shard both "
                "alike, or call zero_grad() and run backward again."
            )
        self.plan = plan

    def follow_load(self, states: States, counters: list[Tensor]) -> None:
        """Keep the plan over a load, which may have undone the warm-up for a CUDA graph."""
        try:
            if self.plan is not None:
                self.plan.follow_load(states, counters)
        except (KeyError, TypeError):  # the checkpoint has other state
            self.plan = None

    def _signature(self, operands: Operands, index: int, member: Member) -> Signature:
        owner, param, present, like = self._notices.owner, member.param, operands.of(index), operands.dtype_like
        self._check(param)
        # A column that the parameter lacks takes its dtype from one that it is like.
        found = {WORKING: working_dtype(param.dtype)}
        for name, tensor in present.items():
            checks.gradient(owner, param, tensor, self._dtypes)
            found[like.get(name, name)] = tensor.dtype
        return Signature(
            param.device,
            (("weight", param.dtype), *((name, found[like.get(name, name)]) for name in operands.columns)),
            member.slots,
            all(is_plain(sharding.local(tensor)) for tensor in (param, *present.values())),
            sharding.mesh_of(param),
            SEED in member.slots,
            member.algorithm,
            None if member.has_many_matrices is None else matrices.form_of(owner, param, member.has_many_matrices),
            member.is_replicated,
        )

    def _check(self, param: Tensor) -> None:
        if self._needs_whole_tensors:
            checks.not_flattened(self._notices.owner, param)
        checks.steppable(self._notices.owner, param, self._dtypes)

    def _can_stay(self, member: Member, signature: Signature, state: dict[str, Any] | None) -> bool:
        """Whether a member without operands causes no refusal, and needs no new state. An unmanaged one has None."""
        param, slots = member.param, member.slots
        try:
            self._check(param)
        except (TypeError, RuntimeError):
            return False
        if signature.slots != slots or not signature.describes(param):
            return False
        if state is None or not slots:
            return True
        return has_form(param, state, slots) and all(state[slot.key].device == param.device for slot in slots)


class Plan:
    """The batches of a step. Its members may come without operands at any later step, and are then left alone."""

    def __init__(self, operands: Operands, signatures: Mapping[int, Signature], backend: str, notices: Notices) -> None:
        """`signatures` has each member's signature, by its place in the operands."""
        self.batches = _batches(operands, signatures, backend)
        self.slots: dict[Tensor, tuple[Slot, ...]] = {operands.params[i]: each.slots for i, each in signatures.items()}
        self.with_remainders = [param for param, slots in self.slots.items() if REMAINDER in slots]
        self._notices = notices
        self._tried_for: Any = None
        # It lets unmanaged parameters share a launch with the others, and is never saved.
        self.unmanaged_state: dict[Tensor, dict[str, Any]] = {}
        self._params, self._groups, self._merge_groups = operands.params, operands.groups, operands.merge_groups
        members = {id(operands.params[index]) for index in signatures}
        self._outsiders = [index for index, param in enumerate(operands.params) if id(param) not in members]
        self._spans = [bytes_spanned(sharding.local(param)) for batch in self.batches for param in batch.params]
        self._has_state = any(batch.slots for batch in self.batches)
        self._state_keys: list[Any] | None = None
        self._pick_states: list[Any] = []

    def signatures(self) -> dict[int, Signature]:
        """The members' signatures, by the members' ids."""
        return {id(param): batch.signature for batch in self.batches for param in batch.params}

    def try_kernels(
        self,
        backend: str,
        launches: Callable[[Batch], object],
        selection: Any = (),
        has_shortcut: Callable[[Batch], bool] = lambda batch: False,
    ) -> None:
        """Build every kernel of a step before the first runs. A batch for which that fails goes to the reference.

        `selection` has the settings that decide which kernels a step launches.
        """
        if selection == self._tried_for:
            return
        for batch in self.batches:
            # A capture runs nothing, and so needs no dry run.
            if batch.backend == backends.KERNELS and not cuda.is_capturing(batch.device):
                batch.backend = backends.choose_by_dry_run(backend, batch.device, partial(launches, batch))
            if batch.obstacle and not has_shortcut(batch):
                self._notices.say(backends.slow_step_warning(batch.device, batch.obstacle), subject="the reference")
        self._tried_for = selection

    def try_compiling(self, backend: str, build: Callable[[Batch], object]) -> None:
        """Build every loop of a step before the first runs. A batch for which that fails goes to the reference."""
        for batch in self.batches:
            if batch.backend == backends.COMPILED:
                batch.backend = backends.choose_by_building(backend, partial(build, batch))

    def keep_counters(self, counters: list[Tensor]) -> None:
        """Have each group's counter advanced by the last batch on its device, when the others have read it."""
        for device in dict.fromkeys(counter.device for counter in counters):
            if all(batch.device != device for batch in self.batches):
                self.batches.append(Batch.empty(device, backends.REFERENCE))
        last = {batch.device: batch for batch in self.batches}
        self.advances = {batch: [last[counter.device] is batch for counter in counters] for batch in self.batches}
        self.counters = list(map(Tensor.detach, counters))  # while these aliases live, their addresses are not reused
        self._counter_addresses = list(map(Tensor.data_ptr, counters))

    def follow_load(self, states: States, counters: list[Tensor]) -> None:
        """Take a checkpoint's scalars for the old ones. `bind` follows arrays that have moved."""
        for batch, batch_states in zip(self.batches, self._states_of_batches(states)):
            batch.remember_scalars(batch_states)
        self.keep_counters(counters)

    def add_empty_batch(self, device: torch.device) -> None:
        """Give a batch to a step that has no members or counters, and must still join a sum."""
        self.batches.append(Batch.empty(device, backends.REFERENCE))
        self.advances[self.batches[-1]], self._state_keys = [], None

    def bind(self, operands: Operands, states: States, counters: list[Any]) -> bool:
        """Give each batch its tensors, and say whether the plan still describes them."""
        if not (
            operands.groups == self._groups
            and list(map(Tensor.data_ptr, counters)) == self._counter_addresses
            and operands.merge_groups == self._merge_groups
            and all(map(is_, operands.params, self._params))
        ):
            return False
        if self._outsiders and any(map(self._reaches_an_outsider, operands.columns.values())):
            return False
        has_moved = False
        for batch, batch_states in zip(self.batches, self._states_of_batches(states)):
            if batch.params and not batch.bind(operands, batch_states):
                return False
            has_moved = has_moved or bool(batch.moved)
        return not has_moved or (self._moved_tensors_are_distinct() and self._weights_are_apart())

    def _reaches_an_outsider(self, column: list[Any]) -> bool:
        """Whether a parameter that is no member has an operand in that column."""
        return not all(map(is_, map(column.__getitem__, self._outsiders), repeat(None)))

    def _states_of_batches(self, states: States) -> list[list[dict[str, Any]]]:
        """The states of each batch's parameters. They are found by place, since hashing a tensor calls into Python."""
        if not self._has_state:
            return [[] for _ in self.batches]
        if self.unmanaged_state:
            states = {**states, **self.unmanaged_state}
        keys = self._state_keys
        if keys is None or len(states) != len(keys) or not all(map(is_, states, keys)):
            places = {id(key): place for place, key in enumerate(states)}
            by_batch = ([places[id(param)] for param in batch.params] for batch in self.batches)
            self._pick_states, self._state_keys = [picker(each, len(places)) for each in by_batch], list(states)
        values = list(states.values())
        return [pick(values) for pick in self._pick_states]

    def _moved_tensors_are_distinct(self) -> bool:
        """Whether each weight or state that has a new address is the only one there."""
        batches = [batch for batch in self.batches if batch.params]
        moved = {batch.addresses[name][place] for batch in batches for name, place in batch.moved} - {0}
        every = chain.from_iterable(batch.addresses[name] for batch in batches for name in batch.arrays)
        return sum(map(moved.__contains__, every)) == len(moved)

    def _weights_are_apart(self) -> bool:
        """Whether each weight ends before the next one in memory starts."""
        starts = list(chain.from_iterable(batch.addresses["weight"] for batch in self.batches if batch.params))
        ends = sorted(map(add, starts, self._spans))
        return all(map(le, ends, sorted(starts)[1:]))

    def __enter__(self) -> "Plan":
        return self

    def __exit__(self, *exception: object) -> None:
        """Let go of the step's tensors, so that `zero_grad` frees the gradients."""
        for batch in self.batches:
            batch.columns = {}

    def sum_over_shards(self, values: Mapping[Batch, Tensor], by_matrix: bool = False) -> dict[Batch, Tensor]:
        """Sum each batch's values over its mesh, or its matrices' peers. Batches share a collective if they can."""
        summed: dict[Batch, Tensor] = {}
        for mesh_sum, on_mesh in _by_ranks(values, _peers_or_mesh if by_matrix else _MESH).items():
            pieces = list(on_mesh.values())
            if len(pieces) == 1:
                pieces = [mesh_sum(pieces[0])]
            else:
                joined = mesh_sum(torch.cat([piece.reshape(-1) for piece in pieces]))
                parts = joined.split([piece.numel() for piece in pieces])
                # Copies are aligned, as kernels are built for.
                pieces = [part.view(piece.shape).clone() for part, piece in zip(parts, pieces)]
            summed.update(zip(on_mesh, pieces))
        return summed

    def sum_over_all(self, values: Mapping[Batch, Tensor]) -> Tensor:
        """The sum of the batches' values over all batches and shards, in the place of one of them."""
        if len(values) == 1 and next(iter(values)).mesh_sum is None:
            return next(iter(values.values()))
        # The batches' own order depends on idle members, and so on when the run was resumed.
        totals = []
        for mesh_sum, on_mesh in _by_ranks(values, _MESH).items():
            total = _add([on_mesh[batch] for batch in sorted(on_mesh, key=attrgetter("kind"))])
            totals.append(total if mesh_sum is None else mesh_sum(total))
        return _add(totals)


def _peers_or_mesh(batch: Batch) -> Any:
    return batch.peers or batch.mesh_sum


def _by_ranks(values: Mapping[Batch, Tensor], ranks_of: Callable[[Batch], Any]) -> dict[Any, dict[Batch, Tensor]]:
    by_ranks: dict[Any, dict[Batch, Tensor]] = {}
    for batch, value in values.items():
        by_ranks.setdefault(ranks_of(batch), {})[batch] = value
    return by_ranks


def _add(values: list[Tensor]) -> Tensor:
    """Add the values into the first, which saves a temporary."""
    for value in values[1:]:
        values[0].add_(value.to(values[0]))
    return values[0]


def _batches(operands: Operands, signatures: Mapping[int, Signature], backend: str) -> list[Batch]:
    meshes: dict[Any, list[Tensor]] = {}
    members: dict[tuple[int, Signature], list[int]] = {}
    orders = _orders([sharding.local(operands.params[index]) for index in signatures])
    for (index, signature), order in zip(signatures.items(), orders):
        meshes.setdefault(signature.mesh, []).append(operands.params[index])
        members.setdefault((order, signature), []).append(index)
    mesh_sums = {mesh: sharding.MeshSum(params) for mesh, params in meshes.items() if mesh is not None}

    batches, peers_on = [], cache(exchange.Peers)
    for order, signature in sorted(members, key=itemgetter(0)):
        mesh_sum, choice = mesh_sums.get(signature.mesh), backends.choose(backend, signature)
        sharded = mesh_sum is not None and mesh_sum.groups
        batch = Batch(signature, choice.package, operands, members[order, signature], mesh_sum if sharded else None)
        batch.obstacle = choice.reason if choice.needs_a_warning else ""
        if signature.matrix_form is not None and signature.matrix_form.mesh_dims:
            batch.peers = peers_on(signature.mesh, signature.matrix_form.mesh_dims)
        batches.append(batch)
    return batches


def _orders(weights: list[Tensor]) -> list[int]:
    """Number the weights that may share memory 0, 1, 2 and so on. Each number gets its own batch, so none race."""
    extents = [
        (start, start + bytes_spanned(weight), index)
        for index, weight in enumerate(weights)
        if weight.numel() and (start := weight.data_ptr()) and not weight.is_meta
    ]
    clusters: list[list[int]] = []
    end = 0
    for start, stop, index in sorted(extents):
        if start >= end:
            clusters.append([])
        clusters[-1].append(index)
        end = max(end, stop)
    orders = [0] * len(weights)
    for cluster in clusters:
        for order, index in enumerate(sorted(cluster)):
            orders[index] = order
    return orders
