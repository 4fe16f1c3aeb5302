"""Each parameter's state and each group's counter: making them, and making them conform to a parameter that changes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.core import checks, sharding
from fastopt.core.declarations import Group, Slot, blocked_axis, group_counter, scales_shape
from fastopt.core.formats import REMAINDER, Formats, has_a_stray_remainder
from fastopt.core.strides import lies_like

States = MutableMapping[Any, dict[str, Any]]  # `Optimizer.state`, which the user may replace


class Member(NamedTuple):
    """A parameter, as its optimizer would step it."""

    param: Tensor
    group: Group
    slots: tuple[Slot, ...]
    algorithm: str = ""  # the name of the first-order algorithm, if there is one
    has_many_matrices: bool | None = None  # None if the algorithm is element-wise
    is_replicated: bool = False  # whether all ranks of the `clip_group` have it


MemberOf = Callable[[Tensor, Group], Member]


class State(defaultdict):
    """`Optimizer.state`, which is made when it is first needed, or when asked whether there is any.

    `torch.distributed.checkpoint` asks, and if there is none it takes a fake step, which would shift every
    counter. It then loads only the keys that it finds here.
    """

    fill: Callable[[], Any] | None = None  # a weak reference to the method that makes the state

    def __bool__(self) -> bool:
        if self.fill is not None and (fill := self.fill()) is not None:
            fill()
        return True


class StateKeeper:
    """Keeps the state that it is handed in the optimizer's formats."""

    def __init__(self, formats: Formats, counter: str | None) -> None:
        """`counter` is the key under which each group counts its steps, if it does."""
        self.formats, self.counter = formats, counter

    def conformed(self, param: Tensor, state: Any, slots: Sequence[Slot], taken: set[int]) -> dict[str, Any]:
        """The state, or None, as `slots` describe it. It stays as it is, and tensors that conform are not copied.

        `taken` collects addresses, so that no two entries end up as one tensor.
        """
        state = self.formats.converted(param, state or {}, slots)
        conformed = {key: value for key, value in state.items() if key != REMAINDER.key}
        # The weights that it belongs to may be loaded later, so it waits for a step. All shards keep the same keys.
        if has_a_stray_remainder(param, state) and (sharding.is_sharded_type(param) or differs(state[REMAINDER.key])):
            slots = (*slots, REMAINDER)
        for slot in slots:
            conformed[slot.key] = conform(param, value_in(state, slot), slot, taken)
        return conformed

    def fill(self, states: States, members: Iterable[Member]) -> None:
        """Give each member that is trainable, or has any state, all of its state."""
        conformed = {}
        for param, _, slots, *_ in members:
            state = states.get(param) or {}
            if (param.requires_grad or state) and not has_form(param, state, slots):
                # State of another shape is saved as it is, and a step refuses it.
                with torch.no_grad(), suppress(ValueError):
                    conformed[param] = self.conformed(param, state, slots, set())
        store(states, conformed)

    def provide(
        self, states: States, groups: list[Group], slots: Mapping[Tensor, Sequence[Slot]], unmanaged: Iterable[Tensor]
    ) -> dict[Tensor, dict[str, Any]]:
        """Conform the counters and the state of a plan's members. That of `unmanaged` ones is only returned."""
        taken = {sharding.local(param).data_ptr() for param in slots} - {0}
        conformed = {p: self.conformed(p, states.get(p), wanted, taken) for p, wanted in slots.items() if wanted}
        counters = [self._counter(group, groups, count, taken) for group, count in zip(groups, self.counters(groups))]
        outside = {param: conformed.pop(param) for param in unmanaged if param in conformed}
        store(states, conformed)
        for group, counter in zip(groups, counters):
            group[str(self.counter)] = counter
        return outside

    def counters(self, groups: list[Group]) -> list[Any]:
        return [group.get(self.counter) for group in groups] if self.counter else []

    def new_counter(self, group: Group, groups: list[Group], count: Any) -> Tensor:
        """Until a step, a counter stays off the meta device, where it would have no value to save."""
        with torch.inference_mode(False):
            return self._counter(group, groups, count, set(), on_meta=False).clone()

    def _counter(self, group: Group, groups: list[Group], count: Any, taken: set[int], on_meta: bool = True) -> Tensor:
        """The count as a tensor on the device of the group's first parameter, or else of any group's."""
        home = next((each["params"][0] for each in (group, *groups) if each["params"]), torch.empty(0))
        home = home if on_meta or not home.is_meta else torch.empty(0, device="cpu")
        return conform(home, count, group_counter(str(self.counter)), taken)


def store(states: States, new: Mapping[Tensor, dict[str, Any]]) -> None:
    """Update each parameter's own dict, which the user may hold."""
    seen: set[int] = set()
    for param, state in new.items():
        live = states.get(param)
        if live is None or id(live) in seen:
            live = states[param] = {}
        seen.add(id(live))
        live.clear()
        live.update(state)


def value_in(state: Mapping[str, Any], slot: Slot) -> Any:
    """Values that come without their flag count as started, and missing ones do not."""
    if slot.start_of:
        return state.get(slot.start_of) is not None and state.get(slot.key, True)
    return state.get(slot.key)


def differs(value: Any, initial: float = 0.0) -> bool:
    """Whether any of this rank's values is another than the initial one. It waits for the device."""
    if isinstance(value, Tensor):
        shard = sharding.local(value)
        return not value.is_meta and bool((shard != initial if initial else shard).any())
    return value is not None and value != initial


def has_form(param: Tensor, state: dict[str, Any], slots: Sequence[Slot]) -> bool:
    """Whether a checkpoint of this state has the right keys, dtypes and shapes, wherever it is kept."""
    return (REMAINDER.key not in state or REMAINDER in slots) and all(
        isinstance(value := state.get(slot.key), Tensor)
        and (slot.kind != "codes" or slot.stores not in state)  # as when a float32 moment is assigned beside its codes
        and not value.is_meta
        and value.dtype == slot.dtype_for(param)
        and value.shape == slot.shape_for(param)
        and (slot.shape is not None or sharding.is_placed_like(value, param))
        for slot in slots
    )


def conform(param: Tensor, value: Any, slot: Slot, taken: set[int]) -> Tensor:
    dtype, shape = slot.dtype_for(param), slot.shape_for(param)
    if isinstance(value, Tensor) and value.is_meta and not param.is_meta:
        value = None
    if isinstance(value, Tensor) and value.shape != shape:
        if shape == () and value.numel() == 1:
            value = value.reshape(())
        elif sharding.local(value).ne(slot.initial).any():
            raise _invalid_state(param, slot, f"shape {tuple(value.shape)}")
        else:
            value = None  # never used, so a parameter that has been resized loses nothing
    if not isinstance(value, Tensor):
        if value is not None and (shape != () or not isinstance(value, int | float)):
            raise _invalid_state(param, slot, f"type {type(value).__name__}")
        return _blank(param, slot, dtype).fill_(slot.initial if value is None else value)

    value = sharding.placed_like(value, param if slot.shape is None else None)
    shard = sharding.local(value)
    if (
        value.dtype == dtype
        and value.device == param.device
        and not value.requires_grad
        and (lies_like(shard, sharding.local(param)) if slot.lies_like_its_weight else shard.is_contiguous())
        and (address := shard.data_ptr()) not in taken
    ):
        if address:
            taken.add(address)
        return value
    conformed = _blank(param, slot, dtype)
    sharding.local(conformed).copy_(shard)
    return conformed


def _blank(param: Tensor, slot: Slot, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):  # it must outlive an inference-mode block that first asked for it
        if slot.lies_like_its_weight:
            return torch.empty_like(param.detach(), dtype=dtype)
        if slot.shape is not None:
            return torch.empty(slot.shape, dtype=dtype, device=param.device)
        shard_shape = sharding.local(param).shape
        shape = scales_shape(shard_shape, blocked_axis(param.shape)) if slot.kind == "scales" else shard_shape
        return sharding.as_shard_of(torch.empty(shape, dtype=dtype, device=param.device), slot.shape_for(param), param)


def _invalid_state(param: Tensor, slot: Slot, found: str) -> ValueError:
    return ValueError(
        f"The state {slot.key!r} has {found}, which does not fit {checks.describe(param)}. Load a checkpoint "
        "of this model, or start that parameter afresh with `del optimizer.state[parameter]`."
    )
