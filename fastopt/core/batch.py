"""The tensors that one set of launches works on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress, count, repeat
from operator import contains, is_, itemgetter, ne
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.core import sharding
from fastopt.core.declarations import Slot
from fastopt.core.matrices import MatrixForm, matrices_of
from fastopt.core.strides import dense_strides, is_dense, lies_like
from fastopt.core.watch import Form, Watch

Row = dict[str, Any]  # one parameter's tensors, by column
WORKING = "working"  # in `dtype_like`, the parameter's working dtype


class Operands(NamedTuple):
    """A step's parameters, and the tensors that are new at each step, such as their gradients."""

    params: list[Tensor]
    groups: list[int]  # the place of each one's Config
    columns: dict[str, list[Any]]  # a tensor or None for each parameter
    dtype_like: Mapping[str, str] = {}  # columns that, for one parameter, always have the dtype of another
    merge_groups: Sequence[int] = ()  # in a merge, what each parameter's sums count toward
    unmanaged: int = 0  # how many parameters at the end are not the optimizer's own

    @property
    def unmanaged_params(self) -> list[Tensor]:
        return self.params[len(self.params) - self.unmanaged :]

    def of(self, index: int) -> Row:
        """The operands that one parameter has at this step."""
        return {name: column[index] for name, column in self.columns.items() if column[index] is not None}


class Signature(NamedTuple):
    """What the parameters of one batch have in common."""

    device: torch.device
    dtypes: tuple[tuple[str, torch.dtype], ...]  # of the weight, and of each column of the operands
    slots: tuple[Slot, ...]
    plain: bool = True  # false for tensor subclasses whose values are not at their `data_ptr()`
    mesh: Any = None
    stochastic: bool = False  # whether the weights are rounded stochastically
    algorithm: str = ""  # the name of the first-order algorithm, if there is one
    matrix_form: MatrixForm | None = None  # for an algorithm that is not element-wise
    replicated: bool = False  # whether all ranks of the `clip_group` have these parameters

    def describes(self, param: Tensor) -> bool:
        found = (param.device, param.dtype, sharding.mesh_of(param), is_plain(sharding.local(param)))
        return found == (self.device, dict(self.dtypes)["weight"], self.mesh, self.plain)


def picker(indices: list[int], length: int) -> Callable[[list[Any]], list[Any]]:
    """A function that takes those entries from a list of that length."""
    if indices == list(range(length)):
        return lambda column: column
    return lambda column: list(map(column.__getitem__, indices))


class Batch:
    """Parameters that share a signature and a backend, and never a weight's memory.

    A backend sees them as `columns` of plain, real tensors: "weight", one for each slot, and the operands'.
    Those are bound for one step. Forms stay the same for as long as the batch lives, and addresses may not.
    """

    def __init__(
        self, signature: Signature, backend: str, operands: Operands, indices: list[int], mesh_sum: Any = None
    ) -> None:
        self.signature, self.backend, self.indices, self.mesh_sum = signature, backend, indices, mesh_sum
        self.device, self.slots = signature.device, signature.slots
        self.kind = repr(signature._replace(mesh=None))
        self._pick = picker(indices, len(operands.params))
        self.params, self.groups = self._pick(operands.params), self._pick(operands.groups)
        self.own_groups = set(self.groups)
        self.merge_groups = self._pick(list(operands.merge_groups)) if operands.merge_groups else []
        # False where another rank adds the same values to a sum.
        self.counted = [mesh_sum is None or mesh_sum.counts(param) for param in self.params]
        self.mesh_ranks = frozenset(() if signature.mesh is None else signature.mesh.mesh.flatten().tolist())
        form = signature.matrix_form
        self.matrices = [] if form is None else [matrices_of(param, form) for param in self.params]
        self.peers: Any = None  # the ranks that hold the matrices' other shards
        self._coded = [slot.stores for slot in self.slots if slot.kind == "codes"]
        # Stochastic rounding goes by each element's index, and so needs to know where the shards lie.
        self.needs_noise = signature.stochastic or bool(self._coded)
        self.first_indices = list(map(sharding.first_index, self.params)) if self.needs_noise else []
        self.operand_names = tuple(operands.columns)
        self.dtypes = {name: dtype.to_real() for name, dtype in signature.dtypes}
        self._is_wrapped = signature.mesh is not None or any(dtype.is_complex for _, dtype in signature.dtypes)

        self.columns: dict[str, list[Any]] = {}
        self.addresses: dict[str, list[int]] = {}  # of weights and state; a new dict whenever any has changed
        self.moved: list[tuple[str, int]] = []  # the columns and places where they changed at this step
        self.misplaced: set[tuple[str, int]] = set()  # operands that do not pair with their weight by address
        self.obstacle = ""  # what keeps the kernels from its GPU, if the user has not been told
        self.with_gaps = [place for place, param in enumerate(self.params) if not is_dense(sharding.local(param))]
        self.table: Any = None  # what its backend keeps of it from step to step

        self.arrays = ["weight", *(slot.key for slot in self.slots if slot.shape != ())]  # the columns that may move
        self._scalars = [slot.key for slot in self.slots if slot.shape == () and slot.kind != "diagnostic"]
        self._diagnostics = [slot.key for slot in self.slots if slot.kind == "diagnostic"]
        self._getters = {slot.key: itemgetter(slot.key) for slot in self.slots}
        self._watches: dict[str, Watch] = {}
        self._kept: dict[str, list[Tensor]] = {}

    @classmethod
    def empty(cls, device: torch.device, backend: str) -> "Batch":
        return cls(Signature(device, (), ()), backend, Operands([], [], {}), [])

    def presence(self, name: str) -> list[bool] | None:
        """Where that column of operands has a tensor at this step; None for everywhere."""
        return self._watches[name].present if self.params else None

    def having(self, name: str, values: list[Any]) -> list[Any]:
        """Keep the values, one for each parameter, of the parameters that have that operand at this step."""
        present = self.presence(name)
        return values if present is None else list(compress(values, present))

    def rows(self, having: str) -> Iterator[tuple[int, Row]]:
        """The place and the tensors of each parameter that has that operand."""
        numbered = list(enumerate(zip(*self.columns.values())))
        for place, tensors in self.having(having, numbered):
            yield place, dict(zip(self.columns, tensors))

    def copy_misplaced_operands(self) -> None:
        """Put copies that pair with their weights by address in the place of operands that do not."""
        columns = self.columns
        for name in self.operand_names:
            columns[name] = columns[name].copy()  # the caller's stay as they are
        for name, place in self.misplaced:
            if (source := columns[name][place]) is not None:
                columns[name][place] = torch.empty_like(columns["weight"][place], dtype=source.dtype).copy_(source)

    def bind(self, operands: Operands, states: list[dict[str, Any]]) -> bool:
        """Take this step's tensors, and say whether the batch still describes them.

        It runs at every step, so its loops are in C.
        """
        if self._coded and any(_any_has(states, key) for key in self._coded):
            return False  # a float32 moment has been assigned
        columns = {"weight": self.params}
        for key, get in self._getters.items():
            columns[key] = list(map(get, states))
        if self._is_wrapped:
            self._redistribute(operands)
        for name, column in operands.columns.items():
            columns[name] = self._pick(column)
        if self._is_wrapped:
            columns = {name: list(map(_local_and_real, column)) for name, column in columns.items()}
        self.columns = columns
        if not self._watches:
            self._start_watching()
            self.remember_scalars(states)
        return self._state_is_valid() and all(map(self._operands_are_valid, self.operand_names))

    def _redistribute(self, operands: Operands) -> None:
        """Shard each operand as its parameter is. That may take a collective, so it is done in place and only once."""
        for column in operands.columns.values():
            for index, param in zip(self.indices, self.params):
                if column[index] is not None:
                    column[index] = sharding.placed_like(column[index], param)

    def _start_watching(self) -> None:
        columns = self.columns
        self._watches = {name: Watch(list(map(Form.of, columns[name]))) for name in self.arrays}
        layouts = [(self.device, weight.shape, dense_strides(weight)) for weight in columns["weight"]]
        for name in self.operand_names:
            self._watches[name] = Watch([Form(Tensor, self.dtypes[name], *layout) for layout in layouts])
        self.addresses = {name: list(map(Tensor.data_ptr, columns[name])) for name in self.arrays}

    def remember_scalars(self, states: list[dict[str, Any]]) -> None:
        scalars = {name: list(map(self._getters[name], states)) for name in self._scalars + self._diagnostics}
        self.addresses = self.addresses | {name: list(map(Tensor.data_ptr, each)) for name, each in scalars.items()}
        # While these aliases live their addresses cannot be reused, and so are all that there is to check.
        self._aliases = [tensor.detach() for column in scalars.values() for tensor in column]
        self._kept = {name: scalars[name] for name in self._diagnostics}  # known by identity

    def _state_is_valid(self) -> bool:
        columns, addresses = self.columns, self.addresses
        for name in self._scalars:
            if list(map(Tensor.data_ptr, columns[name])) != addresses[name]:
                return False
        self.moved = []
        for name in self.arrays:
            if self._watches[name].changes(columns[name]):
                return False
            if (found := list(map(Tensor.data_ptr, columns[name]))) != addresses[name]:
                self.addresses = self.addresses | {name: found}
                self.moved += zip(repeat(name), _places_that_differ(found, addresses[name]))
        return not self._kept or self._diagnostics_are_valid()

    def _diagnostics_are_valid(self) -> bool:
        """Whoever moves a diagnostic in place moves its tensor's other state too, or every tensor's diagnostics."""
        suspects = {0, *map(itemgetter(1), self.moved)}
        for name, kept in self._kept.items():
            if not all(map(is_, self.columns[name], kept)):
                return False
            for place in suspects:
                if kept[place].data_ptr() != self.addresses[name][place]:
                    return False
        return True

    def _operands_are_valid(self, name: str) -> bool:
        """An operand may change how it lies in memory, which the backends allow for, and nothing else."""
        column, watch = self.columns[name], self._watches[name]
        for place, new in watch.changes(column).items():
            old = watch.forms[place]
            if (new.dtype, new.device, new.shape, new.layout) != (old.dtype, old.device, old.shape, old.layout):
                return False
            if self.signature.plain and not is_plain(column[place]):
                return False
            watch.forms[place] = new
            self.misplaced.discard((name, place))
            if not lies_like(column[place], self.columns["weight"][place]):
                self.misplaced.add((name, place))
        return True


def _places_that_differ(first: list[int], second: list[int]) -> Iterator[int]:
    return compress(count(), map(ne, first, second))


def _any_has(states: list[dict[str, Any]], key: str) -> bool:
    return any(map(contains, states, repeat(key)))


def is_plain(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def _local_and_real(tensor: Any) -> Any:
    shard = sharding.local(tensor)
    return torch.view_as_real(shard.resolve_conj()) if shard is not None and shard.is_complex() else shard
