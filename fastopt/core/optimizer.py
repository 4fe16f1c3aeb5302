"""The base of every class that owns parameter groups. It has the groups and the settings, and holds the other parts."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastopt.compat import callers, lightning
from fastopt.compat.dynamo import never_compiled
from fastopt.compat.optimizer import attributes_to_copy, load_with_hooks, make_step_lean, save_with_hooks
from fastopt.core import backends, checkpoint, checks, cuda, validation
from fastopt.core.batch import Operands
from fastopt.core.checkpoint import Reading, StateDict
from fastopt.core.declarations import Group
from fastopt.core.formats import REMAINDER, Formats, has_a_stray_remainder
from fastopt.core.loan import Loan
from fastopt.core.model import Model
from fastopt.core.notices import Notices
from fastopt.core.overwrites import Overwrites
from fastopt.core.plan import Plan, Planner
from fastopt.core.replacement import Roster
from fastopt.core.state import Member, State, StateKeeper, has_form, store
from fastopt.core.writing import Writing


def forwarded(*path: str) -> Any:
    """A public attribute that belongs to a part of an object."""
    part, name = attrgetter(".".join(path[:-1])), path[-1]
    return property(attrgetter(".".join(path)), lambda self, new: setattr(part(self), name, new))


class Optimizer(torch.optim.Optimizer):
    """A subclass gives `_config` and `_member`, and steps inside `with self._planned(operands) as plan`.

    Args:
        model: The module that holds the parameters, with its DDP or FSDP2 wrapper. It tells their order on several
            ranks, and which wrappers they run under.
        backend: `"auto"` runs the Triton kernels on an NVIDIA GPU, the compiled reference on a CPU, and the
            pure-PyTorch reference elsewhere. `"triton"`, `"compiled"` or `"reference"` insists on one of them.
    """

    _dtypes: ClassVar[tuple[torch.dtype, ...]] = checks.FLOATS
    _backends: ClassVar[tuple[str, ...]] = backends.NAMES
    _needs_whole_tensors: ClassVar[bool] = True
    _needs_the_model: ClassVar[bool] = False
    _counter: ClassVar[str | None] = None  # the key under which each group counts its steps
    _hallmarks: ClassVar[tuple[str, ...]] = ()  # settings by which its checkpoints are known, if its others are common
    _made_by_attaching: ClassVar[tuple[str, ...]] = ()  # the attributes that a copy makes anew

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        lightning.complete_if_a_proxy(cls, Optimizer)

    def __init__(
        self, params: Any, defaults: Group, formats: Formats, *, model: nn.Module | None = None, backend: str = "auto"
    ) -> None:
        self.backend = backend
        self._notices = Notices(self._name)
        self._model = Model(model, self._needs_the_model)
        self._roster, self._keeper, self._loan = Roster(), StateKeeper(formats, self._counter), Loan()
        self._planner = Planner(self._dtypes, self._needs_whole_tensors, self._notices)
        self._writing, self._overwrites = Writing(), Overwrites()
        self._check_run_settings()
        self._check_group(defaults)
        make_step_lean(type(self))
        super().__init__(with_dicts_for_groups(params), checks.plain(defaults))
        self.state = State(dict)
        self.state.fill = weakref.WeakMethod(self._fill_state)

    # What a subclass gives

    def _config(self, group: Group) -> Any:
        """The group's settings, checked, as the backends take them."""
        raise NotImplementedError

    def _member(self, param: Tensor, group: Group) -> Member:
        """How that parameter is stepped in that group, and with which state."""
        raise NotImplementedError

    def _stateful_groups(self) -> list[Group]:
        return self.param_groups

    def _check_members(self, group: Group) -> None:
        """Refuse a new group for a parameter that no step could take."""

    def _check_operands(self, operands: Operands) -> None:
        """Refuse, or warn of, what a new plan is about to take in."""

    def _order(self, params: list[Tensor]) -> Iterable[int]:
        """The parameters' places, in the order in which a plan has them."""
        return range(len(params))

    def _save_own(self, state_dict: StateDict) -> None:
        """Add what the class keeps outside the state and the groups."""

    def _read_own(self, state_dict: StateDict) -> Reading:
        """Take the class's own part out of a checkpoint, whose dicts are copies. Raise `ValueError` if it is bad."""
        return Reading(state_dict)

    def _attach(self) -> None:
        """Make what a copy does not share."""

    # Groups and settings

    @property
    def _name(self) -> str:
        return type(self).__name__

    def add_param_group(self, param_group: Group) -> None:
        """Add a group of parameters, after checking its settings.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> optimizer = fastopt.AdamW([model.weight])
            >>> optimizer.add_param_group({"params": [model.bias], "weight_decay": 0.0})
            >>> len(optimizer.param_groups)
            2
        """
        (param_group,) = with_dicts_for_groups([param_group])
        if isinstance(param_group, dict):
            self._check_group(self.defaults | param_group)
            # Now too, since a scheduler copies the rate into its own checkpoint.
            param_group.update(
                {key: checks.plain(param_group[key]) for key in self.defaults.keys() & param_group.keys()}
            )
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            self._check_members(group)
        except (ValueError, RuntimeError):
            self.param_groups.pop()
            raise
        self._roster.add(group["params"])
        if self._counter:
            group[self._counter] = self._keeper.new_counter(group, self.param_groups, group.get(self._counter))

    def _check_group(self, group: Group) -> None:
        if "lr" in group:
            checks.rate_of(group, synchronise=True)
        self._config(group)

    def _check_run_settings(self) -> None:
        checks.choice("backend", self.backend, self._backends)
        self._keeper.formats.check()

    def _check_keys(self) -> None:
        self._notices.of_ignored_keys(self, self._value_of_keyword)

    def _value_of_keyword(self, name: str, default: Any) -> Any:
        return getattr(self, name, getattr(self, f"_{name}", default))

    def _params(self) -> list[Tensor]:
        """Every parameter, group after group."""
        return list(chain.from_iterable(group["params"] for group in self.param_groups))

    def _params_and_groups(self) -> tuple[list[Tensor], list[int]]:
        """Every parameter, and the index of its group."""
        params: list[Tensor] = []
        groups: list[int] = []
        for index, group in enumerate(self.param_groups):
            members = group["params"]
            params.extend(members)
            groups += [index] * len(members)
        return params, groups

    def _members(self) -> Iterator[Member]:
        """The parameters that can have state."""
        for group in self._stateful_groups():
            for param in group["params"]:
                if param.dtype in self._dtypes and not param.is_meta and not nn.parameter.is_lazy(param):
                    yield self._member(param, group)

    # A step

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients. After a step that an error interrupted, it also lets the run go on from there.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> optimizer = fastopt.AdamW(model.parameters())
            >>> model(torch.randn(4, 8)).square().mean().backward()
            >>> optimizer.zero_grad()
            >>> model.weight.grad is None
            True
        """
        super().zero_grad(set_to_none)
        self._writing.end()

    def _planned(self, operands: Operands, *context: Any) -> Plan:
        """The plan for these operands, bound to them. It refuses a bad tensor before any state changes.

        `context` is whatever else the slots or the tables depend on.
        """
        self._check_keys()
        context = (self.backend, self._keeper.formats.compensate, len(self.param_groups), *context)
        plan = self._planner.bound(operands, context, self.state, self._keeper.counters(self.param_groups))
        plan = plan or self._new_plan(operands)
        self._loan.end()
        return plan

    def _new_plan(self, operands: Operands) -> Plan:
        groups, params = self.param_groups, operands.params
        group_of = {id(param): group for group in groups for param in group["params"]}

        def member_at(place: int) -> Member:
            return self._member(params[place], group_of.get(id(params[place]), self.defaults))

        self._check_run_settings()
        self._refuse_flat_buffers()
        self._check_operands(operands)
        plan = self._planner.make(operands, self._order(params), member_at, self.state, self.backend)
        self._prepare_to_write_state()
        plan.unmanaged_state = self._keeper.provide(self.state, groups, plan.slots, operands.unmanaged_params)
        self._planner.keep(plan, operands, self.state, self._keeper.counters(groups))
        return plan

    def _has_flat_buffers(self) -> bool:
        return self._roster.are_flattened(self._params())

    def _refuse_flat_buffers(self) -> None:
        if self._needs_whole_tensors and self._has_flat_buffers():
            raise RuntimeError(
                f"{self._name} needs whole tensors, but its parameters have been replaced by flat buffers, as "
                "DeepSpeed's ZeRO and its own 16-bit modes do. Use DDP, or else fastopt.AdamW or fastopt.RAdam. If "
                "they are new parameters, make each an nn.Parameter."
            )

    def _refuse_capture(self, params: list[Tensor]) -> None:
        if cuda.is_in_a_capture() or (params and cuda.is_capturing(params[0].device)):
            raise RuntimeError(
                f"{self._name} keeps part of its state on the host, which a replay would not update. Run its steps, "
                "and the forward and backward passes for them, outside the CUDA graph."
            )

    # State

    def _follow_replaced_parameters(self) -> None:
        self._roster.hand_state_over(self._params(), self.state)

    def _fill_state(self) -> None:
        self._follow_replaced_parameters()
        self._keeper.fill(self.state, self._members())

    def _prepare_to_write_state(self) -> None:
        self._follow_replaced_parameters()
        self._loan.leave_blanks_behind(self.state)

    def _remainders(self) -> Callable[[Tensor], Tensor | None]:
        """A function that gives a parameter's remainder, to be written, if it keeps one."""
        self._follow_replaced_parameters()
        self._loan.leave_blanks_behind(self.state, only=REMAINDER.key)
        members = {member.param: member for member in self._members() if REMAINDER in member.slots}

        def remainder_of(param: Tensor) -> Tensor | None:
            state = self.state.get(param) or {}
            if param not in members or not (param.requires_grad or state):
                return None
            if not has_form(param, state, members[param].slots):
                store(self.state, {param: self._keeper.conformed(param, state, members[param].slots, set())})
            return self.state[param][REMAINDER.key]

        return remainder_of

    # Checkpoints

    @never_compiled
    def state_dict(self) -> dict[str, Any]:
        """Return a checkpoint in the form of `torch.optim`'s, which holds only tensors and plain values.

        Every trainable parameter has state in it. From before the first step it stays blank, and starts the optimizer
        again when it is loaded. A later one shares the optimizer's tensors, so save it or copy it before the next step.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> optimizer = fastopt.AdamW(model.parameters())
            >>> sorted(optimizer.state_dict()["state"][0])
            ['exp_avg', 'exp_avg_sq', 'step']
        """
        return save_with_hooks(self, self._save)

    def _save(self) -> StateDict:
        # accelerate passes the state through a checkpoint before it shards, when all of it may not fit.
        if not callers.is_being_prepared():
            self._fill_state()
        with torch.inference_mode(False), torch.no_grad():
            is_blank = checkpoint.is_blank(self._members(), self.state, self._keeper.counters(self.param_groups))
            if is_blank:  # or a load into this checkpoint would fill an earlier one too
                self._loan.leave_blanks_behind(self.state)
            state_dict = checkpoint.saved(self.param_groups, self.state, is_blank)
            self._save_own(state_dict)
            if is_blank and self._planner.is_captured:  # a graph goes on writing the same tensors
                return checkpoint.detached_copy(state_dict)
            self._loan.begin(self.state, is_blank)
        if is_blank:
            self._planner.plan = None  # so that the next step leaves these tensors to the checkpoint
        return state_dict

    @never_compiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy a checkpoint into the optimizer. One that does not fit raises `ValueError` and changes nothing.

        Args:
            state_dict: What `state_dict()` returned, on any device, in this release or an earlier one.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> saved = fastopt.AdamW(model.parameters(), lr=0.5).state_dict()
            >>> optimizer = fastopt.AdamW(model.parameters())
            >>> optimizer.load_state_dict(saved)
            >>> optimizer.param_groups[0]["lr"]
            0.5
        """
        load_with_hooks(self, state_dict, self._load)

    def _load(self, state_dict: StateDict) -> None:
        groups, states, keeper = self.param_groups, self.state, self._keeper
        self._follow_replaced_parameters()
        with validation.refusing(self._name):
            state_dict = checkpoint.upgraded(state_dict)

            validation.check_groups(groups, state_dict)
            common, commit_own, member_of = self._read_own(state_dict)
            hallmarks = self._hallmarks or validation.hallmarks_among(self.defaults)
            new_groups = checkpoint.validated_groups(groups, common, keeper, hallmarks, self._check_group)
            loaded = checkpoint.validated(new_groups, common, states, keeper, self._loan, member_of or self._member)

        self._loan.end_except_in(common["state"].values())
        checkpoint.commit(loaded, groups, states, keeper, in_place=self._planner.is_captured)
        if commit_own is not None:
            commit_own()
        self._planner.follow_load(states, keeper.counters(groups))
        if any(has_a_stray_remainder(member.param, state) for member, state in loaded.states):
            self._planner.plan = None  # a new one adds it to the weight
        self._writing.end()
        self._overwrites = Overwrites()  # the model may be loaded before or after

    # Copies

    def __getstate__(self) -> dict[str, Any]:
        kept = {key: value for key, value in attributes_to_copy(self).items() if key not in self._made_by_attaching}
        keys = {id(key): key for key in self.state}  # ids mean nothing in a copy, and these objects go with it
        return kept | {"_listed": list(map(keys.get, self._roster.ids))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "_listed"})
        if isinstance(self.state, State):
            self.state.fill = weakref.WeakMethod(self._fill_state)
        if "_listed" in state:
            self._roster.ids = list(map(id, state["_listed"]))
            self._attach()


def run_closure(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def with_dicts_for_groups(params: Any) -> Any:
    """Turn each group into a dict, since `torch.optim` takes no other mapping."""
    if not isinstance(params, Sequence):
        return params
    return [dict(each) if isinstance(each, Mapping) and not isinstance(each, dict) else each for each in params]
