"""An optimizer's parameter groups and each parameter's state, as they are added, replaced and copied."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastopt.compat.optimizer import LeanStep, attributes_to_copy
from fastopt.core import backends, checks, replacement
from fastopt.core.declarations import Slot, group_counter
from fastopt.core.formats import HALVES, REMAINDER, STOCHASTIC
from fastopt.core.notices import Notices, WithKeywords
from fastopt.core.plain import plain
from fastopt.core.proxies import WorksThroughProxies
from fastopt.core.state import State, conform, conform_state, has_form

Group = dict[str, Any]


class WithGroups(WorksThroughProxies, WithKeywords, LeanStep):
    """A subclass gives `_config` and `_slots`."""

    _dtypes: ClassVar[tuple[torch.dtype, ...]] = checks.FLOATS
    _backends: ClassVar[tuple[str, ...]] = backends.NAMES
    _needs_whole_tensors: ClassVar[bool] = True
    _compensations: ClassVar[tuple[bool | str, ...]] = (True, False)
    _counter: ClassVar[str | None] = None  # the key under which each group counts its steps
    _hallmarks: ClassVar[tuple[str, ...]] = ()  # settings by which its checkpoints are known, if its others are common

    def __init__(self, params: Any, defaults: Group, backend: str, compensate: bool | str) -> None:
        self._set_up(backend, compensate)
        self._check_group(defaults)
        super().__init__(with_dicts_for_groups(params), plain(defaults))
        self.state = State(dict)
        self._link_state()

    def _link_state(self) -> None:
        self.state.fill = weakref.WeakMethod(self._fill_state)  # type: ignore[attr-defined]

    def _set_up(self, backend: str, compensate: bool | str) -> None:
        self.backend, self.compensate = backend, compensate
        self._check_run_settings()
        self._listed: list[int] = []  # the parameters, by id, so as not to keep replaced ones alive
        self._shapes, self._notices = replacement.Shapes(), Notices()

    def _check_run_settings(self) -> None:
        checks.choice("backend", self.backend, self._backends)
        if isinstance(self.compensate, str):
            checks.choice("compensate", self.compensate, self._compensations)
        else:
            checks.flag("compensate", self.compensate)

    def _config(self, group: Group) -> Any:
        """The group's settings, checked, as the backends take them."""
        raise NotImplementedError

    def _slots(self, param: Tensor, group: Group) -> Sequence[Slot]:
        """The state of that parameter in that group."""
        raise NotImplementedError

    def _upgraded(self, state: dict[str, Any]) -> dict[str, Any]:
        """A parameter's state in today's form, where a checkpoint or the user left another."""
        return state

    @property
    def _name(self) -> str:
        return type(self).__name__

    # Groups

    def _check_group(self, group: Group) -> None:
        if "lr" in group:
            checks.rate_of(group, synchronise=True)
        self._config(group)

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
            param_group.update({key: plain(param_group[key]) for key in self.defaults.keys() & param_group.keys()})
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            self._check_members(group)
        except (ValueError, RuntimeError):
            self.param_groups.pop()
            raise
        self._listed += map(id, group["params"])
        self._shapes.add(group["params"])
        if self._counter:
            group[self._counter] = self._resting_counter(group, group.get(self._counter))

    def _check_members(self, group: Group) -> None:
        """Refuse a new group for a parameter that no step could take."""

    def _check_keys(self) -> None:
        self._notices.of_ignored_keys(self)

    def _conform_counter(self, group: Group, count: Any, taken: set[int], on_meta: bool = True) -> Tensor:
        """The count as a tensor on the device of the group's first parameter, or else of any group's."""
        home = next((each["params"][0] for each in (group, *self.param_groups) if each["params"]), torch.empty(0))
        home = home if on_meta or not home.is_meta else torch.empty(0, device="cpu")
        return conform(home, count, group_counter(str(self._counter)), taken)

    def _resting_counter(self, group: Group, count: Any) -> Tensor:
        """Make a new counter. Until a step it stays off the meta device, where it would have no value to save."""
        with torch.inference_mode(False):
            return self._conform_counter(group, count, set(), on_meta=False).clone()

    def _counters(self) -> list[Any]:
        return [group.get(self._counter) for group in self.param_groups] if self._counter else []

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

    def _follow_swapped_parameters(self) -> None:
        """accelerate and others replace parameters by moved or sharded copies; their state goes with them."""
        params = self._params()
        for old, new in replacement.copies(self._listed, params, self.state):
            self._hand_over(old, new)
        self._listed = list(map(id, params))

    def _hand_over(self, old: Tensor, new: Tensor) -> None:
        self.state[new] = self.state.pop(old)

    def _has_flat_buffers(self) -> bool:
        return self._shapes.are_flattened(self._params())

    def _refuse_flat_buffers(self) -> None:
        if self._needs_whole_tensors and self._has_flat_buffers():
            raise RuntimeError(
                f"{self._name} needs whole tensors, but its parameters have been replaced by flat buffers, as "
                "DeepSpeed's ZeRO and its own 16-bit modes do. Use DDP, or else fastopt.AdamW or fastopt.RAdam. If "
                "they are new parameters, build a new optimizer."
            )

    # State

    def _all_slots(self, param: Tensor, group: Group) -> tuple[Slot, ...]:
        slots = tuple(self._slots(param, group))
        return (*slots, REMAINDER) if self._has_remainder(param) else slots

    def _has_remainder(self, param: Tensor) -> bool:
        return bool(self.compensate) and self.compensate != STOCHASTIC and param.dtype in HALVES

    def _is_stochastic(self, param: Tensor) -> bool:
        return self.compensate == STOCHASTIC and param.dtype in HALVES

    def _conform(self, param: Tensor, state: dict[str, Any], slots: Sequence[Slot], taken: set[int]) -> dict[str, Any]:
        return conform_state(param, self._upgraded(state), slots, taken)

    def _fill_state(self) -> None:
        self._follow_swapped_parameters()
        conformed = {}
        for group in self._stateful_groups():
            for param in filter(self._can_have_state, group["params"]):
                state, slots = self.state.get(param) or {}, self._all_slots(param, group)
                if (param.requires_grad or state) and not has_form(param, state, slots):
                    # State of another shape is saved as it is, and a step refuses it.
                    with torch.no_grad(), suppress(ValueError):
                        conformed[param] = self._conform(param, state, slots, set())
        self._store(conformed)

    def _can_have_state(self, param: Tensor) -> bool:
        return param.dtype in self._dtypes and not param.is_meta and not torch.nn.parameter.is_lazy(param)

    def _stateful_groups(self) -> list[Group]:
        return self.param_groups

    def _store(self, states: dict[Tensor, dict[str, Any]]) -> None:
        """Update each parameter's own dict, which the user may hold."""
        seen: set[int] = set()
        for param, state in states.items():
            live = self.state.get(param)
            if live is None or id(live) in seen:
                live = self.state[param] = {}
            seen.add(id(live))
            live.clear()
            live.update(state)

    # Copies

    def __getstate__(self) -> dict[str, Any]:
        keys = {id(key): key for key in self.state}  # ids mean nothing in a copy, and these objects go with it
        return attributes_to_copy(self) | {"_listed": list(map(keys.get, self._listed))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_listed" in state:
            self._listed = list(map(id, state["_listed"]))
        if isinstance(state.get("state"), State):
            self._link_state()


def with_dicts_for_groups(params: Any) -> Any:
    """Turn each group into a dict, since `torch.optim` takes no other mapping."""
    if not isinstance(params, Sequence):
        return params
    return [dict(each) if isinstance(each, Mapping) and not isinstance(each, dict) else each for each in params]
