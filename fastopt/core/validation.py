"""Whether a checkpoint is whole, and is this optimizer's. Each check raises a `ValueError` that names the problem."""

import math
import reprlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from fastopt.compat.tensors import tensors_in
from fastopt.core import checks
from fastopt.core.declarations import Slot

_STATE_MARKS = {"exp_avg_sq", "exp_avg_sq_codes", "exp_inf"}  # any other unknown entry is the user's own, and is kept
_SAY_NOTHING = {"lr", "eps", "weight_decay", "maximize", "foreach", "fused", "capturable", "differentiable"}
_ADDED_BY_PYTORCH = {"initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum", "param_names"}
# Adam's relatives all keep the same two moments, so only a setting that one has and the other lacks tells them apart.
_OF_ADAMS_RELATIVES = {
    "amsgrad", "correct_bias", "momentum_decay", "grad_averaging", "step_counter", "factor_decay", "nesterov",
}  # fmt: skip


@contextmanager
def refusing(owner: str) -> Iterator[None]:
    """Turn a problem into the refusal of a load. Nothing may be changed inside it."""
    try:
        yield
    except ValueError as problem:
        cause = str(problem).removesuffix(".")
        raise ValueError(
            f"{owner} cannot load this checkpoint: {cause}. Nothing has been changed."
        ) from problem.__cause__


def check_outline(state_dict: Any) -> None:
    """Refuse a checkpoint without `torch.optim`'s containers, so that they can be read without further checks."""
    if not isinstance(state_dict, Mapping):
        raise ValueError(f"it is {_found(state_dict)}; pass the dict that state_dict() returned")
    if not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError(f"it has the keys {list(state_dict)}, where an optimizer's has state and param_groups")
    states, groups = state_dict["state"], state_dict["param_groups"]
    if not isinstance(states, Mapping):
        raise ValueError(f"its 'state' is {_found(states)}, not a dict")
    if not _is_list(groups) or not groups or not all(isinstance(group, Mapping) for group in groups):
        raise ValueError(f"its 'param_groups' is {_found(groups)}, not a list of dicts")
    for listed in (group.get("params") for group in groups):
        if not _is_list(listed) or not any(all(isinstance(key, kind) for key in listed) for kind in (Integral, str)):
            raise ValueError(f"a group's 'params' is {_found(listed)}, not a list of indices or of names")
        for key in listed:
            if not isinstance(states.get(key), Mapping | None):
                raise ValueError(f"the state of parameter {key!r} is {_found(states[key])}, not a dict")


def check_groups(groups: list[dict[str, Any]], state_dict: dict[str, Any]) -> None:
    saved_groups = state_dict["param_groups"]
    sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (groups, saved_groups))
    if sizes != saved_sizes:
        problem = f"its parameter groups have the sizes {saved_sizes}, and this optimizer's {sizes}"
        raise ValueError(f"{problem}; build it with the same groups")
    for param, state in saved_states(groups, state_dict):
        if not param.is_meta and any(tensor.is_meta for tensor in tensors_in(state)):
            raise ValueError(f"its state for {checks.describe(param)} is on the meta device, and so has no values")


def hallmarks_among(defaults: Mapping[str, Any]) -> Collection[str]:
    """The settings by which a group shows that it is this algorithm's, unless its class names its own."""
    return ("betas",) if "betas" in defaults else defaults.keys() - _SAY_NOTHING


def check_algorithm(group: Mapping[str, Any], saved: Mapping[str, Any], hallmarks: Collection[str]) -> None:
    """A saved group may lack settings, or have the user's own. With others in place of its hallmarks, it is foreign."""
    unknown = saved.keys() - group.keys() - _ADDED_BY_PYTORCH
    if hallmarks and unknown and saved.keys().isdisjoint(hallmarks):
        problem = f"its groups have {sorted(unknown, key=str)} and none of {sorted(hallmarks)}"
    elif "betas" not in hallmarks:
        return
    elif relatives := unknown & _OF_ADAMS_RELATIVES:
        problem = f"its groups have {sorted(relatives)}"
    elif _is_radams(saved) and not _is_radams(group):
        problem = "its groups have 'decoupled_weight_decay' and no 'amsgrad', as RAdam's do"
    else:
        return
    raise ValueError(f"{problem}, so it is another algorithm's; load it into the class that saved it")


def _is_radams(group: Mapping[str, Any]) -> bool:
    return "decoupled_weight_decay" in group and group.keys().isdisjoint(("amsgrad", "fused"))


def check_state(param: Tensor, saved: dict[str, Any], slots: Sequence[Slot]) -> None:
    if saved and (missing := [slot.key for slot in slots if not slot.optional and saved.get(slot.key) is None]):
        raise ValueError(f"a parameter's state lacks {missing}, so it is damaged or another algorithm's")
    if foreign := sorted(saved.keys() & _STATE_MARKS - {slot.key for slot in slots}):
        raise ValueError(f"a parameter's state has {foreign}, so it is another algorithm's")
    for slot in slots:
        value, shape = saved.get(slot.key), slot.shape_for(param)
        if shape == ():
            (check_count if slot.kind == "counter" else _check_number)(slot.key, value)
        elif value is not None and not _is_like(value, shape, slot.dtype_for(param)):
            raise ValueError(f"its {slot.key!r} is {_found(value)}, for {checks.describe(param)}")


def check_count(key: str, value: Any) -> None:
    _check_number(key, value)
    if value is not None and not getattr(value, "is_meta", False) and not 0 <= float(value) < math.inf:
        raise ValueError(f"its {key!r} is {float(value)}, which is no count of steps")


def _check_number(key: str, value: Any) -> None:
    is_tensor_of_one = isinstance(value, Tensor) and _is_like(value, (1,) * value.dim(), torch.int64)
    if not (is_tensor_of_one or isinstance(value, int | float | None)):
        raise ValueError(f"its {key!r} is {_found(value)}, not a number")


def difference(saved: Any, model: Any, name: str) -> str | None:
    """Where `saved` lacks an entry that `model` has, or has one of another type or shape. Integers are counts."""
    if isinstance(model, Mapping) and isinstance(saved, Mapping):
        if missing := [key for key in model if key not in saved]:
            return f"its {name} lacks {missing}"
        return next(filter(None, (difference(saved[key], model[key], f"{name}[{key!r}]") for key in model)), None)
    if _is_list(model) and _is_list(saved) and len(saved) == len(model):
        return next(filter(None, (difference(*pair, name) for pair in zip(saved, model))), None)
    if isinstance(model, Tensor):
        is_valid = _is_like(saved, model.shape, model.dtype)
    elif isinstance(model, Integral):
        is_valid = isinstance(saved, Integral) and int(saved) >= 0
    else:
        is_valid = isinstance(model, Real) and isinstance(saved, Real)
    return None if is_valid else f"its {name} is {_found(saved)}, where this optimizer has {_found(model)}"


def saved_states(groups: list[dict[str, Any]], state_dict: dict[str, Any]) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    """Each parameter with its saved state, which may be keyed by index or by name."""
    for group, saved in zip(groups, state_dict["param_groups"]):
        for param, key in zip(group["params"], saved["params"]):
            yield param, state_dict["state"].get(key) or {}


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _is_like(value: Any, shape: Sequence[int], dtype: torch.dtype) -> bool:
    """A float may stand for any real dtype, since some tools cast whole checkpoints."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.shape != shape:
        return False
    return value.is_complex() == dtype.is_complex and (value.is_floating_point() or not dtype.is_floating_point)


def _found(value: Any) -> str:
    if isinstance(value, Tensor):
        layout = "" if value.layout == torch.strided else "sparse "
        return f"a {layout}{str(value.dtype).removeprefix('torch.')} tensor of the shape {tuple(value.shape)}"
    return reprlib.repr(value)
