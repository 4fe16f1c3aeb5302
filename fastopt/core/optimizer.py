"""The base of every class that owns parameter groups: state, backend, planning and checkpoints."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastopt.core import backends, checkpoint, checks, sharding, wrappers
from fastopt.core.plan import Plan, Roster
from fastopt.core.state import REMAINDER, Slot, State, fit, fit_state, has_form
from fastopt.kernels import cuda

_COUNTER = Slot("step", (), torch.int64)


class Optimizer(torch.optim.Optimizer):
    """A subclass gives `_slots` and `_settings`, and steps inside `_planned`."""

    _dtypes: ClassVar[tuple[torch.dtype, ...]] = checks.FLOATS
    _needs_whole_tensors: ClassVar[bool] = True
    _counter: ClassVar[str | None] = None  # the key under which each group counts its steps
    _required_state: ClassVar[tuple[str, ...]] = ()  # what any checkpoint of this algorithm has

    def __init__(self, params: Any, defaults: dict[str, Any], backend: str, compensate: bool) -> None:
        self._set_up(backend, compensate)
        self._check_group(defaults)
        super().__init__(params, defaults)
        self.state = State(dict)
        self._link_state()

    def _link_state(self) -> None:
        self.state.fill = weakref.WeakMethod(self._fill_state)  # type: ignore[attr-defined]

    def _set_up(self, backend: str, compensate: bool) -> None:
        self.backend = checks.choice("backend", backend, backends.NAMES)
        self.compensate = compensate
        self._plan: Plan | None = None
        self._planned_for: tuple = ()
        self._listed: list[list[int]] = []  # each group's parameters, by id
        self._guest_state: dict[Tensor, dict[str, Any]] = {}  # lets guests share a launch; never saved

    def _settings(self, group: dict[str, Any]) -> Any:
        """The group's hyperparameters, checked, as the backends take them."""
        raise NotImplementedError

    def _slots(self, param: Tensor) -> Sequence[Slot]:
        raise NotImplementedError

    def _upgraded(self, state: dict[str, Any]) -> dict[str, Any]:
        """A parameter's state in today's form, where a checkpoint or the user left another."""
        return state

    @property
    def _name(self) -> str:
        return type(self).__name__

    # Groups

    def _check_group(self, group: dict[str, Any]) -> None:
        if "lr" in group:
            checks.learning_rate(group["lr"], wait=True)
        self._settings(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        self._listed.append(list(map(id, group["params"])))
        if self._counter:
            group[self._counter] = self._resting_counter(group, group.get(self._counter))

    def _counter_home(self, group: dict[str, Any]) -> Tensor:
        """A tensor on the device where the group's counter belongs."""
        return next((each["params"][0] for each in (group, *self.param_groups) if each["params"]), torch.empty(0))

    def _resting_counter(self, group: dict[str, Any], count: Any) -> Tensor:
        """A new counter. Until a step it stays off the meta device, where it would have no value to save."""
        home = self._counter_home(group)
        return fit(torch.empty(0, device="cpu") if home.is_meta else home, count, _COUNTER, set()).clone()

    def _counters(self) -> list[Any]:
        return [group.get(self._counter) for group in self.param_groups] if self._counter else []

    def _listing(self) -> tuple[list[Tensor], list[int]]:
        """Every parameter, and the group of each."""
        params: list[Tensor] = []
        groups: list[int] = []
        for index, group in enumerate(self.param_groups):
            own = group["params"]
            params.extend(own)
            groups += [index] * len(own)
        return params, groups

    def _follow_swapped_parameters(self) -> None:
        """accelerate and others replace parameters by moved or sharded copies; their state goes with them."""
        current = set(map(id, self._listing()[0]))
        orphans = {id(key): key for key in self.state if id(key) not in current}
        for before, group in zip(self._listed, self.param_groups):
            for key, new in zip(before, group["params"]):
                if key in orphans and not self.state.get(new) and _is_copy(new, orphans[key]):
                    self.state[new] = self.state.pop(orphans.pop(key))
        self._listed[:] = [list(map(id, group["params"])) for group in self.param_groups]

    # Steps

    @staticmethod
    def _run_closure(closure: Callable[[], Any] | None) -> Any:
        if closure is None:
            return None
        with torch.enable_grad():
            return closure()

    def _refuse_capture(self, params: list[Tensor]) -> None:
        if params and cuda.is_capturing(params[0].device):
            raise RuntimeError(f"{self._name} keeps part of its state on the host. Call it outside the CUDA graph.")

    def _all_slots(self, param: Tensor) -> Sequence[Slot]:
        rounds = self.compensate and param.dtype in (torch.bfloat16, torch.float16)
        return (*self._slots(param), REMAINDER) if rounds else self._slots(param)

    def _fit(self, param: Tensor, state: dict[str, Any], taken: set[int]) -> dict[str, Any]:
        return fit_state(param, self._upgraded(state), self._all_slots(param), taken)

    @contextmanager
    def _planned(self, roster: Roster, *context: Any) -> Iterator[Plan]:
        """The plan for these tensors, bound to them. Every refusal comes before it is yielded.

        `context` is whatever else the slots depend on.
        """
        context = (self.backend, self.compensate, len(self.param_groups), *context)
        plan = self._plan
        try:
            if plan is None or context != self._planned_for or not self._bind(plan, roster):
                plan = self._plan = None
                plan = self._make_plan(roster)
                self._plan, self._planned_for = plan, context
            yield plan
        finally:
            if plan is not None:
                plan.release()

    def _bind(self, plan: Plan, roster: Roster) -> bool:
        return plan.bind(roster, {**self.state, **self._guest_state} if roster.guests else self.state, self._counters())

    def _make_plan(self, roster: Roster) -> Plan:
        checks.choice("backend", self.backend, backends.NAMES)
        params = {index: roster.params[index] for index in roster.active()}
        if any(map(cuda.is_capturing, {param.device for param in params.values()})):
            raise RuntimeError(
                f"{self._name} must take a step with these parameters and gradients before a CUDA graph captures "
                "one; otherwise each replay would set its state up again."
            )
        for index, param in params.items():
            if self._needs_whole_tensors:
                checks.not_flattened(self._name, param)
            checks.steppable(self._name, param, self._dtypes)
            for column in roster.given.values():
                if column[index] is not None:
                    checks.gradient(self._name, param, column[index], self._dtypes)
        slots = {index: self._all_slots(param) for index, param in params.items()}
        plan = Plan(roster, slots, self.backend)

        self._follow_swapped_parameters()
        taken = {sharding.local(param).data_ptr() for param in params.values()} - {0}
        fitted = {p: self._fit(p, self.state.get(p) or {}, taken) for index, p in params.items() if slots[index]}
        counters = [fit(self._counter_home(g), n, _COUNTER, taken) for g, n in zip(self.param_groups, self._counters())]
        self._guest_state = {p: fitted.pop(p) for p in roster.params[::-1][: roster.guests] if p in fitted}
        self._store(fitted)
        for group, counter in zip(self.param_groups, counters):
            group[self._counter] = counter  # type: ignore[index]
        self._complete_plan(plan, roster)
        self._bind(plan, roster)
        return plan

    def _complete_plan(self, plan: Plan, roster: Roster) -> None:
        """Add whatever else lasts as long as a plan."""

    def _store(self, states: dict[Tensor, dict[str, Any]]) -> None:
        """Update each parameter's own dict, which the user may hold."""
        seen: set[int] = set()
        for param, state in states.items():
            own = self.state.get(param)
            if own is None or id(own) in seen:
                own = self.state[param] = {}
            seen.add(id(own))
            own.clear()
            own.update(state)

    # Checkpoints

    @torch._disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        """As `torch.optim`'s, with state for every trainable parameter, so that a fresh one is a template."""
        # accelerate passes the state through a checkpoint before it shards, when all of it may not fit.
        if not wrappers.is_being_prepared():
            self._fill_state()
        listed = set(map(id, self._listing()[0]))
        removed = [key for key in self.state if isinstance(key, Tensor) and id(key) not in listed]
        aside = {key: self.state.pop(key) for key in removed}
        try:
            state_dict = super().state_dict()
        finally:
            self.state.update(aside)
        for group in state_dict.get("param_groups", ()):
            for key in checkpoint.RUN_SETTINGS:
                group.pop(key, None)
        return self._own_state_dict(state_dict)

    def _fill_state(self) -> None:
        self._follow_swapped_parameters()
        fitted = {}
        with torch.no_grad():
            for param in self._stateful_parameters():
                usable = param.dtype in self._dtypes and not (param.is_meta or torch.nn.parameter.is_lazy(param))
                state = self.state.get(param) or {}
                if usable and param.requires_grad and not has_form(param, state, self._all_slots(param)):
                    with suppress(ValueError):  # state that does not fit is saved as it is; a step refuses it
                        fitted[param] = self._fit(param, state, set())
        self._store(fitted)

    def _stateful_parameters(self) -> list[Tensor]:
        return self._listing()[0]

    def _own_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Add what a subclass keeps outside `state` and the groups."""
        return state_dict

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy a checkpoint into the existing state. One that does not fit raises and changes nothing."""
        state_dict = state_dict.copy()
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            if (changed := pre_hook(self, state_dict)) is not None:
                state_dict = changed
        with torch.no_grad():
            self._load(state_dict)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _load(self, state_dict: dict[str, Any]) -> None:
        checkpoint.check_groups(self._name, self.param_groups, state_dict)
        self._follow_swapped_parameters()
        states = {p: s for p, s in checkpoint.saved_states(self.param_groups, state_dict) if s or self.state.get(p)}
        for param, saved in states.items():
            checkpoint.check_state(self._name, param, saved, self._all_slots(param), self._required_state)
        groups = [
            self._read_group(group, saved, any(state_dict["state"].get(key) for key in saved["params"]))
            for group, saved in zip(self.param_groups, state_dict["param_groups"])
        ]

        written: set[int] = set()
        checkpoint.keep_rate_tensors(self.param_groups, groups)
        for group, loaded in zip(self.param_groups, groups):
            checkpoint.overwrite(group, loaded, [self._counter or ""], written)
        # A parameter at a time, so that there is never a second copy of all the state.
        for param, saved in checkpoint.safe_from_overwriting(states, self.state).items():
            old, slots = self.state.get(param) or {}, [slot.key for slot in self._all_slots(param)]
            state = self._fit(param, saved, set())
            own = {key: value for key, value in old.items() if key in state}
            checkpoint.overwrite(own, state, slots, written)
            states[param] = own
        self._store(states)
        indices = {key for group in state_dict["param_groups"] for key in group["params"]}
        for key, value in state_dict["state"].items():
            if key not in indices:
                self.state[key] = checkpoint.detached_copy(value)

    def _read_group(self, group: dict[str, Any], saved: dict[str, Any], has_state: bool) -> dict[str, Any]:
        ignored = ("params", *checkpoint.RUN_SETTINGS)
        loaded = group | {key: checkpoint.detached_copy(value) for key, value in saved.items() if key not in ignored}
        self._check_group(loaded)
        if self._counter:
            if has_state and self._counter not in saved:
                problem = f"its groups have no {self._counter!r}, so it is another algorithm's"
                raise checkpoint.refuse(self._name, problem)
            loaded[self._counter] = self._resting_counter(group, saved.get(self._counter))
        return loaded

    def __getstate__(self) -> dict[str, Any]:
        # As in torch.optim, hooks and a scheduler's patch of `step` stay behind.
        kept = {key: value for key, value in vars(self).items() if not key.startswith("_optimizer_") and key != "step"}
        return kept | {"_plan": None, "_guest_state": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(state.get("state"), State):
            self._link_state()


def _is_copy(new: Tensor, old: Tensor) -> bool:
    if new.shape != old.shape or new.is_meta or old.is_meta:
        return False
    shard = sharding.local(new.detach())
    return torch.equal(shard, sharding.local(sharding.placed_like(old.detach(), new)).to(shard))
