"""The base of every class that owns parameter groups: state, backend, planning and checkpoints."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastopt.core import backends, checkpoint, checks, sharding
from fastopt.core.plan import Plan, Roster
from fastopt.core.state import REMAINDER, Slot, State, fit, fit_state
from fastopt.kernels import cuda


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
        self._listed: list[list[Tensor]] = []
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
        self._listed.append(list(group["params"]))
        if self._counter:
            group[self._counter] = self._fit_counter(group, set()).clone()

    def _fit_counter(self, group: dict[str, Any], taken: set[int]) -> Tensor:
        assert self._counter
        params = group["params"] or next((g["params"] for g in self.param_groups if g["params"]), [torch.empty(0)])
        return fit(params[0], group.get(self._counter), Slot(self._counter, (), torch.int64), taken)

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
        """accelerate and others replace a group's parameters in place; their state goes with them."""
        current = {id(param) for param in self._listing()[0]}
        for before, group in zip(self._listed, self.param_groups):
            if len(before) == len(group["params"]):
                for old, new in zip(before, group["params"]):
                    if id(old) not in current and old in self.state:
                        state = self.state.pop(old)
                        if old.shape == new.shape and not self.state.get(new):
                            self.state[new] = state
        self._listed[:] = [list(group["params"]) for group in self.param_groups]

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
        counters = [self._fit_counter(group, taken) for group in self.param_groups if self._counter]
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
        self._fill_state()
        state_dict = super().state_dict()
        for group in state_dict.get("param_groups", ()):
            for key in checkpoint.RUN_SETTINGS:
                group.pop(key, None)
        return self._own_state_dict(state_dict)

    def _fill_state(self) -> None:
        self._follow_swapped_parameters()
        fitted = {}
        with torch.no_grad():
            for param in self._stateful_parameters():
                usable = param.dtype in self._dtypes and not torch.nn.parameter.is_lazy(param)
                if usable and param.requires_grad and self._lacks_state(param):
                    fitted[param] = self._fit(param, self.state.get(param) or {}, set())
        self._store(fitted)

    def _stateful_parameters(self) -> list[Tensor]:
        return self._listing()[0]

    def _own_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Add what a subclass keeps outside `state` and the groups."""
        return state_dict

    def _lacks_state(self, param: Tensor) -> bool:
        state = self.state.get(param) or {}
        values = [state.get(slot.key) for slot in self._all_slots(param)]
        return any(not isinstance(value, Tensor) or value.is_meta for value in values) or any(
            slot.shape is None and not sharding.is_placed_like(value, param)
            for slot, value in zip(self._all_slots(param), values)
        )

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
        states = {}
        for param, saved in checkpoint.saved_states(self.param_groups, state_dict):
            if saved or self.state.get(param):
                states[param] = self._read_state(param, saved)
        groups = [
            self._read_group(group, saved, any(state_dict["state"].get(key) for key in saved["params"]))
            for group, saved in zip(self.param_groups, state_dict["param_groups"])
        ]

        written: set[int] = set()
        checkpoint.keep_rate_tensors(self.param_groups, groups)
        for group, loaded in zip(self.param_groups, groups):
            checkpoint.overwrite(group, loaded, [self._counter or ""], written)
        for param, state in states.items():
            own = {key: value for key, value in (self.state.get(param) or {}).items() if key in state}
            checkpoint.overwrite(own, state, [slot.key for slot in self._all_slots(param)], written)
            states[param] = own
        self._store(states)
        indices = {key for group in state_dict["param_groups"] for key in group["params"]}
        for key, value in state_dict["state"].items():
            if key not in indices:
                self.state[key] = checkpoint.detached_copy(value)

    def _read_state(self, param: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
        if saved:
            checkpoint.check_state(self._name, saved, self._required_state)
        for slot in self._all_slots(param):
            value, shape = saved.get(slot.key), param.shape if slot.shape is None else slot.shape
            if isinstance(value, Tensor) and shape != () and value.shape != shape:
                problem = f"its {slot.key!r} has the shape {tuple(value.shape)}, for {checks.describe(param)}"
                raise checkpoint.refuse(self._name, problem)
        saved = self._upgraded(saved)
        fitted = self._fit(param, saved, set())
        return {k: checkpoint.detached_copy(v) if _may_alias(v, saved.get(k)) else v for k, v in fitted.items()}

    def _read_group(self, group: dict[str, Any], saved: dict[str, Any], has_state: bool) -> dict[str, Any]:
        ignored = ("params", *checkpoint.RUN_SETTINGS)
        loaded = group | {key: checkpoint.detached_copy(value) for key, value in saved.items() if key not in ignored}
        self._check_group(loaded)
        if self._counter:
            if has_state and self._counter not in saved:
                problem = f"its groups have no {self._counter!r}, so it is another algorithm's"
                raise checkpoint.refuse(self._name, problem)
            loaded[self._counter] = self._fit_counter(group | {self._counter: saved.get(self._counter)}, set()).clone()
        return loaded

    def __getstate__(self) -> dict[str, Any]:
        # As in torch.optim, hooks and a scheduler's patch of `step` stay behind.
        kept = {key: value for key, value in vars(self).items() if not key.startswith("_optimizer_") and key != "step"}
        return kept | {"_plan": None, "_guest_state": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(state.get("state"), State):
            self._link_state()


def _may_alias(fitted: Any, saved: Any) -> bool:
    if not isinstance(fitted, Tensor) or not isinstance(saved, Tensor):
        return fitted is saved
    return sharding.local(fitted).untyped_storage().data_ptr() == sharding.local(saved).untyped_storage().data_ptr()
