"""Saving an optimizer as a plain checkpoint, and loading one in three steps: upgrade, validate, commit."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.compat import fsdp
from fastopt.compat.tensors import map_tensors
from fastopt.core import checks, sharding, validation
from fastopt.core.declarations import Group, Slot
from fastopt.core.formats import AVERAGE_UPDATES, LARGEST_SEED, REMAINDER, SEED, has_a_stray_remainder, suits_8_bits
from fastopt.core.loan import Loan
from fastopt.core.model import first_places
from fastopt.core.state import Member, MemberOf, StateKeeper, States, differs

StateDict = dict[str, Any]
_RUN_SETTINGS = ("backend", "moments", "clip_group", "process_group")  # wrappers copy keywords into groups
_PAST_ANY_WARM_UP = 2**60


class Reading(NamedTuple):
    """What a class has made of a checkpoint, without changing anything."""

    common: StateDict  # without what only that class saves
    commit: Callable[[], None] | None = None  # takes on the rest, and cannot fail
    member_of: MemberOf | None = None  # if the slots will be others after that


class Loaded(NamedTuple):
    """A checkpoint that has been validated."""

    groups: list[Group]
    states: list[tuple[Member, dict[str, Any]]]
    others: dict[Any, Any]  # entries of the state that belong to no parameter


# Saving


def saved(groups: list[Group], states: States, is_blank: bool) -> StateDict:
    """The checkpoint in `torch.optim`'s form. It shares the tensors of the state, and nothing else."""
    params = [param for group in groups for param in group["params"]]
    places = first_places(params)
    is_for_ranks = sharding.world_size() > 1 or any(map(_is_sharded, params))
    saved_states = {}
    for key, state in states.items():
        if not isinstance(key, Tensor):
            saved_states[key] = state
        elif id(key) in places:
            saved_states[places[id(key)]] = _for_ranks(key, state, is_blank) if is_for_ranks else dict(state)
    saved_groups = [
        map_tensors(_copy, _settings(group)) | {"params": [places[id(param)] for param in group["params"]]}
        for group in groups
    ]
    return {"state": saved_states, "param_groups": saved_groups}


def _settings(group: Group) -> Group:
    """In plain values, since a scheduler or the user may have written anything."""
    return checks.plain({key: value for key, value in group.items() if key not in ("params", *_RUN_SETTINGS)})


def _is_sharded(param: Tensor) -> bool:
    return sharding.is_sharded_type(param) or fsdp.is_flattened(param)


def _for_ranks(param: Tensor, state: dict[str, Any], is_blank: bool) -> dict[str, Any]:
    """With a float32 remainder. Neither NCCL nor gloo carries int16, and FSDP1 wants one dtype for all arrays.

    Its values stay the same, since `dcp.load` converts those of an int16 file. A whole tensor's goes to host memory,
    unless it is blank: `set_state_dict` takes a new optimizer's checkpoint as its pattern, and wants one device.
    """
    if not isinstance(remainder := state.get(REMAINDER.key), Tensor):
        return dict(state)
    stays = is_blank or _is_sharded(param) or remainder.is_meta
    return state | {REMAINDER.key: (remainder if stays else remainder.cpu()).float()}


def is_blank(members: Iterable[Member], states: States, counters: Iterable[Any]) -> bool:
    """Whether the state is as it was before the first step. Where no small entry shows that, the arrays do."""
    if any(map(differs, counters)):
        return False
    for member in members:
        state, small = states.get(member.param) or {}, [slot for slot in member.slots if slot.shape is not None]
        if any(differs(state.get(slot.key), slot.initial) for slot in small or member.slots if slot != REMAINDER):
            return False
    return True


# Loading, first step


def upgraded(state_dict: Any) -> StateDict:
    """A checkpoint of any release as format 4, in new dicts. Every upgrade of an old format belongs here.

    Formats 1 and 2 need none. Format 3 kept a stochastic weight's seed in the lowest bits of a float64 scalar,
    and its average had no count, as it did not warm up.
    """
    validation.check_outline(state_dict)
    groups, states = list(map(dict, state_dict["param_groups"])), dict(state_dict["state"])
    for index in (index for group in groups for index in group["params"] if index in states):
        state = states[index] = dict(states[index] or {})
        is_float32_lamb = "step" not in state and _is_scalar(state.get("adam_norm"), torch.float32)
        carrier = "weight_norm" if is_float32_lamb else "step"
        if _is_scalar(state.get(carrier), torch.float64):
            seed = sharding.local(state[carrier]).view(torch.int64) & LARGEST_SEED
            state[carrier] = state[carrier].float()
            if seed:
                state[SEED.key] = seed
        has_started = state.get("ema") is not None and _number_in(state.get("ema_started", True))
        if has_started and _number_in(state.get(AVERAGE_UPDATES.key, 0)) == 0:
            state[AVERAGE_UPDATES.key] = torch.tensor(_PAST_ANY_WARM_UP, device="cpu")
    return {**state_dict, "state": states, "param_groups": groups}


def _number_in(value: Any) -> Any:
    """The value of a tensor of one element. Any other tensor gives None, and is left to the checks."""
    has_one = isinstance(value, Tensor) and value.layout == torch.strided and value.numel() == 1 and not value.is_meta
    return sharding.local(value).item() if has_one else None if isinstance(value, Tensor) else value


def _is_scalar(value: Any, dtype: torch.dtype) -> bool:
    return isinstance(value, Tensor) and value.dtype == dtype and value.numel() == 1 and not value.is_meta


# Second step


def validated_groups(
    groups: list[Group],
    saved: StateDict,
    keeper: StateKeeper,
    hallmarks: Collection[str],
    check: Callable[[Group], None],
) -> list[Group]:
    """The groups as they will be. A setting that the checkpoint lacks keeps its value."""
    loaded = []
    for group, saved_group in zip(groups, saved["param_groups"]):
        validation.check_algorithm(group, saved_group, hallmarks)
        kept = {key: value for key, value in saved_group.items() if key not in ("params", *_RUN_SETTINGS)}
        loaded.append(group | detached_copy(kept))
        try:
            check(loaded[-1])
        except ValueError as error:
            raise ValueError(f"a group has a bad setting ({error})") from None
        if keeper.counter:
            count = saved_group.get(keeper.counter)
            if count is None and any(map(saved["state"].get, saved_group["params"])):
                raise ValueError(f"its groups have no {keeper.counter!r}, so it is another algorithm's")
            validation.check_count(keeper.counter, count)
            loaded[-1][keeper.counter] = keeper.new_counter(group, groups, count)
    return loaded


def validated(
    groups: list[Group], saved: StateDict, states: States, keeper: StateKeeper, loan: Loan, member_of: MemberOf
) -> Loaded:
    """`groups` are the validated ones. A parameter that has state, and none in the checkpoint, starts afresh."""
    group_of = {param: group for group in groups for param in group["params"]}
    loaded, as_saved = [], []
    for param, state in dict(validation.saved_states(groups, saved)).items():
        if state or states.get(param):
            member = member_of(param, group_of[param])
            state, slots = keeper.formats.as_saved(state, member.slots)
            validation.check_state(param, state, (*slots, REMAINDER) if has_a_stray_remainder(param, state) else slots)
            loaded.append((member, _with_the_loaded_remainder(member, state, states)))
            as_saved.append((member._replace(slots=tuple(slots)), state))
    if loan:
        _check_moments_arrived(as_saved, states, loan, keeper.counter)
    indices = {key for group in saved["param_groups"] for key in group["params"]}
    return Loaded(groups, loaded, {key: value for key, value in saved["state"].items() if key not in indices})


def _with_the_loaded_remainder(member: Member, saved: dict[str, Any], states: States) -> dict[str, Any]:
    """A float32 run's checkpoint has no remainder, and one from before any step is `load_float32_state_dict`'s."""
    own = (states.get(member.param) or {}).get(REMAINDER.key)
    if REMAINDER not in member.slots or REMAINDER.key in saved or own is None or not is_blank([member], states, ()):
        return saved
    return saved | {REMAINDER.key: own}


def _check_moments_arrived(
    loaded: list[tuple[Member, dict[str, Any]]], states: States, loan: Loan, counter: str | None
) -> None:
    """Refuse a lenient load that has brought counts, and has left a moment as the optimizer lent it."""
    lent = {member.param: states.get(member.param) or {} for member, _ in loaded}
    written = [value for state in lent.values() for value in state.values() if loan.was_written(value)]

    def is_left_out(param: Tensor, key: str, moment: Any) -> bool:
        own = lent[param].get(key)
        if loan.was_blank(moment) or (written and loan.was_blank(own)):  # the second may have been copied since
            return (loan.is_untouched(moment) or loan.is_untouched(own)) and not differs(moment)
        return loan.is_untouched(moment) and any(map(Tensor.dim, written))  # counts alone may have been edited

    def is_brought(slot: Slot, value: Any) -> bool:
        return not loan.is_untouched(value) and differs(value, slot.initial)

    moments = [(each, key, state) for each, state in loaded for key in _last_moment(each.slots)]
    left_out = [(each, key, state) for each, key, state in moments if is_left_out(each.param, key, state.get(key))]
    large = Counter(key for each, key, _ in moments if suits_8_bits(each.param))
    missing_formats = large.keys() - (large - Counter(key for each, key, _ in left_out if suits_8_bits(each.param)))
    for member, key, state in left_out:
        # A parameter without a count of its own may be new, so other entries speak only if a whole format is missing.
        has_own_count = any(slot.kind == "counter" and not slot.optional for slot in member.slots)
        is_under_way = any(is_brought(slot, state.get(slot.key)) for slot in member.slots if slot.shape == ())
        if not is_under_way and not has_own_count and key in missing_formats and suits_8_bits(member.param):
            others = (is_brought(slot, own.get(slot.key)) for each, own in loaded for slot in each.slots if slot.moment)
            is_under_way = differs(member.group.get(counter or "")) or any(others)
        if is_under_way:
            raise ValueError(
                f"it has a step count, but for {checks.describe(member.param)} its {key!r} was never filled in, as "
                "when allow_partial_load meets moments of the other format. Load it with the moments= that it was "
                'saved with, which is "float32" for another package\'s, and set optimizer.moments afterwards'
            )


def _last_moment(slots: Sequence[Slot]) -> list[str]:
    """The key of the last moment's values or scales, in a list that is empty if there is no moment."""
    return [slot.key for slot in slots if slot.moment or slot.kind == "scales"][-1:]


# Third step


def commit(loaded: Loaded, groups: list[Group], states: States, keeper: StateKeeper, in_place: bool) -> None:
    """Take on copies. They go `in_place` only for a CUDA graph, since an earlier checkpoint may share those."""
    written: set[int] = set()

    def taken_on(new: Any, old: Any, is_shared: bool, is_in_the_graph: bool) -> Any:
        if is_in_the_graph and _is_same_form(old, new) and id(old) not in written:
            written.add(id(old))
            sharding.local(old).copy_(sharding.local(new))
            return old
        # `dcp.load` fills the optimizer's own tensors, which then stay.
        return detached_copy(new) if is_shared and new is not old else new

    _keep_rate_tensors(groups, loaded.groups)
    for group, new in zip(groups, loaded.groups):
        group.update({key: taken_on(new[key], group.get(key), False, in_place and key != "lr") for key in new})
    # A parameter at a time, so that there is never a second copy of all the state.
    for (param, _, slots, *_), state in _safe_from_overwriting(loaded.states, states) if in_place else loaded.states:
        old, theirs = states.get(param) or {}, {0, *map(memory_of, state.values())}
        in_the_graph = [slot.key for slot in slots if in_place]
        states[param] = {
            key: taken_on(value, old.get(key), memory_of(value) in theirs, key in in_the_graph)
            for key, value in keeper.conformed(param, state, slots, set()).items()
        }
    states.update(detached_copy(loaded.others))


def _safe_from_overwriting(
    loaded: list[tuple[Member, dict[str, Any]]], states: States
) -> list[tuple[Member, dict[str, Any]]]:
    """The loaded states, with a copy of any tensor that is live state in another place."""
    live = {memory_of(value) for state in states.values() if isinstance(state, dict) for value in state.values()} - {0}

    def safe(param: Tensor, key: str, value: Any) -> Any:
        return value.clone() if memory_of(value) in live and value is not states.get(param, {}).get(key) else value

    return [(each, {key: safe(each.param, key, value) for key, value in state.items()}) for each, state in loaded]


def _is_same_form(old: Any, new: Any) -> bool:
    return (
        isinstance(old, Tensor)
        and isinstance(new, Tensor)
        and not old.is_inference()
        and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
        and old.stride() == new.stride()
        and sharding.is_placed_like(old, new)
    )


def _keep_rate_tensors(groups: list[Group], loaded: list[Group]) -> None:
    """Put each loaded rate into the tensor that its group has, which a graph or the user may hold."""
    values: dict[int, float] = {}
    for group, new in zip(groups, loaded):
        old = group.get("lr")
        if isinstance(old, Tensor) and not old.is_meta:
            rate = float(new["lr"])
            # Groups that shared one tensor can go on sharing it only if they still agree.
            shares = values.setdefault(id(old), rate) == rate
            new["lr"] = old.fill_(rate) if shares else torch.full_like(old, rate)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def detached_copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _copy(value)
    if isinstance(value, dict):
        return {key: detached_copy(item) for key, item in value.items()}
    return copy.deepcopy(value)


def memory_of(value: Any) -> int:
    shard = sharding.local(value)
    is_plain = type(shard) in (Tensor, torch.nn.Parameter) and shard.layout == torch.strided
    return shard.untyped_storage().data_ptr() if is_plain else 0
