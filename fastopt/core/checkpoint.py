"""Reading a `state_dict`: checking that it fits, and copying it into tensors that graphs may hold."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.core import checks, sharding
from fastopt.core.declarations import Slot


class _Mark(NamedTuple):
    """A group key that gives an algorithm away. Any other unknown key is the user's own, and is kept."""

    key: str
    algorithm: str
    unless: tuple[str, ...] = ()  # keys of another algorithm that has this one too

    def is_on(self, group: dict[str, Any]) -> bool:
        return self.key in group and group.keys().isdisjoint(self.unless)


_MARKS = (
    _Mark("amsgrad", "Adam or AdamW"),
    _Mark("correct_bias", "transformers' AdamW"),
    _Mark("momentum_decay", "NAdam"),
    _Mark("nesterov", "SGD"),
    _Mark("centered", "RMSprop"),
    _Mark("decoupled_weight_decay", "RAdam", unless=("amsgrad", "fused")),
    _Mark("grad_averaging", "LAMB"),
    _Mark("step_counter", "RangerLars"),
    _Mark("relax_factor", "MetaBalance"),
    _Mark("factor_decay", "KFAC"),
    _Mark("grad_ema_decay", "SecondOrderOptimizer"),
)
_STATE_MARKS = {"exp_avg_sq", "exp_avg_sq_codes", "exp_inf"}  # likewise, for Adam's relatives and Adamax
RUN_SETTINGS = ("backend", "moments", "clip_group", "process_group")  # wrappers copy keywords into groups


def refuse(owner: str, problem: str) -> ValueError:
    return ValueError(f"{owner} cannot load this checkpoint: {problem}. Nothing has been changed.")


def check_groups(owner: str, groups: list[dict[str, Any]], state_dict: dict[str, Any]) -> None:
    if not {"state", "param_groups"} <= state_dict.keys():
        raise refuse(owner, f"it has the keys {list(state_dict)}, where an optimizer's has state and param_groups")
    saved_groups = state_dict["param_groups"]
    sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (groups, saved_groups))
    if sizes != saved_sizes:
        raise refuse(owner, f"its parameter groups have the sizes {saved_sizes}, and this optimizer's {sizes}")
    for group, saved in zip(groups, saved_groups):
        for mark in _MARKS:
            if mark.is_on(saved) and not mark.is_on(group):
                raise refuse(owner, f"its group key {mark.key!r} belongs to {mark.algorithm}; load it into that")


def check_state(owner: str, param: Tensor, saved: dict[str, Any], slots: Sequence[Slot]) -> None:
    if saved and (missing := [slot.key for slot in slots if not slot.optional and slot.key not in saved]):
        raise refuse(owner, f"a parameter's state has {list(saved)} but not {missing}, so it is another algorithm's")
    if foreign := sorted(saved.keys() & _STATE_MARKS - {slot.key for slot in slots}):
        raise refuse(owner, f"a parameter's state has {foreign}, so it is another algorithm's")
    for slot in slots:
        value, shape = saved.get(slot.key), slot.shape_for(param)
        if isinstance(value, Tensor):
            found, fits = f"the shape {tuple(value.shape)}", value.numel() == 1 if shape == () else value.shape == shape
        else:
            is_blank = value is None and slot.kind not in ("codes", "scales")  # either is of no use without the other
            found, fits = f"the value {value!r}", is_blank or (shape == () and isinstance(value, int | float))
        if not fits:
            raise refuse(owner, f"its {slot.key!r} has {found}, for {checks.describe(param)}")


def check_shapes(owner: str, groups: list[dict[str, Any]], state_dict: dict[str, Any]) -> None:
    """For `torch.optim`'s classes, which load state of any shape and fail, or broadcast, at the next step."""
    for param, saved in saved_states(groups, state_dict):
        for key in saved.keys() & {"exp_avg", "momentum_buffer", "square_avg"}:
            if isinstance(saved[key], Tensor) and saved[key].shape != param.shape:
                raise refuse(owner, f"its {key!r} has the shape {tuple(saved[key].shape)}, not {tuple(param.shape)}")


def saved_states(groups: list[dict[str, Any]], state_dict: dict[str, Any]) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    """Each parameter with its saved state, which may be keyed by index or by name."""
    for group, saved in zip(groups, state_dict["param_groups"]):
        for param, key in zip(group["params"], saved["params"]):
            yield param, state_dict["state"].get(key) or {}


def detached_copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return {key: detached_copy(item) for key, item in value.items()}
    return copy.deepcopy(value)


def safe_from_overwriting(
    states: dict[Tensor, dict[str, Any]], live: Mapping[Any, dict[str, Any]]
) -> dict[Tensor, dict[str, Any]]:
    """The saved states, with a copy of any tensor that is live state in another place."""
    own = (state for state in live.values() if isinstance(state, dict))
    memory = {_memory_of(value) for state in own for value in state.values()} - {0}
    return {
        param: {
            key: value.clone() if _memory_of(value) in memory and value is not live.get(param, {}).get(key) else value
            for key, value in saved.items()
        }
        for param, saved in states.items()
    }


def _memory_of(value: Any) -> int:
    shard = sharding.local(value)
    return shard.untyped_storage().data_ptr() if type(shard) is Tensor else 0


def overwrite(target: dict[str, Any], source: dict[str, Any], keys: Collection[str], written: set[int]) -> None:
    """Update `target` with copies. A tensor under one of `keys` is written in place, if it can be."""
    for key, value in source.items():
        old = target.get(key)
        if key in keys and _same_form(old, value) and id(old) not in written:
            written.add(id(old))
            sharding.local(old).copy_(sharding.local(value))
        elif value is not old or key in keys:
            target[key] = detached_copy(value)


def _same_form(old: Any, new: Any) -> bool:
    return (
        isinstance(old, Tensor)
        and not old.is_inference()
        and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
        and old.stride() == new.stride()
        and sharding.is_placed_like(old, new)
    )


def keep_rate_tensors(groups: list[dict[str, Any]], loaded: list[dict[str, Any]]) -> None:
    """Put each loaded rate into the tensor that its group has, which a graph or the user may hold."""
    values: dict[int, float] = {}
    for group, new in zip(groups, loaded):
        old = group.get("lr")
        if isinstance(old, Tensor) and not old.is_meta:
            rate = float(new["lr"])
            # Groups that shared one tensor can go on sharing it only if they still agree.
            shares = values.setdefault(id(old), rate) == rate
            new["lr"] = old.fill_(rate) if shares else torch.full_like(old, rate)
