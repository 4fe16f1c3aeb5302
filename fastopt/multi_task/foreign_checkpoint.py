"""Loading a wrapped optimizer that is not fastopt's. `torch.optim` takes almost anything, and fails at a later step."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor, optim

from fastopt.core import checks, validation
from fastopt.core.checkpoint import detached_copy
from fastopt.core.checks import plain
from fastopt.core.declarations import STEP, Slot
from fastopt.reference.adam import MOMENTS

_ADAM = (STEP, *MOMENTS, Slot("max_exp_avg_sq", only_if="amsgrad"))
_SLOTS: dict[type, tuple[Slot, ...]] = {
    optim.Adadelta: (STEP, Slot("square_avg"), Slot("acc_delta")),
    optim.Adagrad: (STEP, Slot("sum")),
    optim.Adam: _ADAM,
    optim.Adamax: (STEP, Slot("exp_avg"), Slot("exp_inf")),
    optim.AdamW: _ADAM,
    optim.ASGD: (STEP, Slot("eta", ()), Slot("mu", ()), Slot("ax")),
    optim.NAdam: (STEP, *MOMENTS, Slot("mu_product", ())),
    optim.RAdam: (STEP, *MOMENTS),
    optim.RMSprop: (
        STEP,
        Slot("square_avg"),
        Slot("momentum_buffer", only_if="momentum"),
        Slot("grad_avg", only_if="centered"),
    ),
    optim.Rprop: (STEP, Slot("prev"), Slot("step_size")),
    optim.SGD: (Slot("momentum_buffer", optional=True),),
    optim.SparseAdam: (STEP, *MOMENTS),
}
_HALLMARKS: dict[type, tuple[str, ...]] = {  # these all have a momentum
    optim.Muon: ("ns_steps", "ns_coefficients"),
    optim.RMSprop: ("alpha", "centered"),
    optim.SGD: ("dampening",),
}
_PARAMETER_SHAPED = ("exp_avg", "momentum_buffer", "square_avg")  # in any other class that has them
_FLAGS_OR_NONE = ("foreach", "fused")
_RANGES: dict[Any, checks.Range] = {
    "betas": checks.DECAY,
    "eps": checks.NON_NEGATIVE,
    "rho": checks.FRACTION,
    (optim.RMSprop, "alpha"): checks.FRACTION,
}


def load(optimizer: optim.Optimizer, state_dict: dict[str, Any]) -> None:
    """Load a copy of a checkpoint that has passed `check_groups`, or else raise `ValueError` and change nothing."""
    before = optimizer.state, optimizer.param_groups
    hallmarks = _HALLMARKS.get(type(optimizer)) or validation.hallmarks_among(optimizer.defaults)
    for live, saved in zip(optimizer.param_groups, state_dict["param_groups"]):
        validation.check_algorithm(live, saved, hallmarks)
    # It would drop a setting that the checkpoint lacks, as one that was saved without an optimizer does.
    groups = [live | saved for live, saved in zip(optimizer.param_groups, state_dict["param_groups"])]
    for live, group in zip(optimizer.param_groups, groups):
        _check_settings(optimizer, live, group)
        if group.get("capturable") and any(param.is_cpu for param in live["params"]):  # it was saved on a GPU
            group["capturable"] = live.get("capturable")
        for param, saved in validation.saved_states([live], state_dict | {"param_groups": [group]}):
            _check_state(optimizer, group, param, saved)
    states = {key: state for key, state in state_dict["state"].items() if state is not None}
    try:
        if isinstance(optimizer, optim.Adagrad):
            for live, group in zip(optimizer.param_groups, groups):
                for param, key in zip(live["params"], group["params"]):
                    states[key] = _for_adagrad(param, group, states.get(key))
        # A copy, since it would share memory with what it is given.
        optimizer.load_state_dict(detached_copy(state_dict | {"state": states, "param_groups": groups}))
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        optimizer.state, optimizer.param_groups = before
        raise ValueError(f"{type(optimizer).__name__} fails on it ({error!r})") from error


def _for_adagrad(param: Tensor, group: dict[str, Any], saved: dict[str, Any] | None) -> dict[str, Any]:
    """Complete a state for PyTorch 2.10's Adagrad, which makes none in a step and may keep a plain `step`."""
    if not saved:
        return optim.Adagrad([param], initial_accumulator_value=group["initial_accumulator_value"]).state[param]
    return saved if isinstance(saved["step"], Tensor) else saved | {"step": torch.tensor(float(saved["step"]))}


def _check_settings(optimizer: optim.Optimizer, live: dict[str, Any], saved: dict[str, Any]) -> None:
    """Check the settings of `torch.optim`'s classes.

    Another package's setting may be None in one run and a number in the next.
    """
    if type(optimizer) not in _SLOTS:
        return
    for key in optimizer.defaults.keys() & live.keys():
        if not _is_like(plain(saved[key]), False if key in _FLAGS_OR_NONE else live[key]):
            raise ValueError(f"its {key!r} is {saved[key]!r}, where this optimizer has {live[key]!r}")
        if allowed := _RANGES.get((type(optimizer), key), _RANGES.get(key)):
            for value in saved[key] if key == "betas" else [saved[key]]:
                if not allowed.low <= float(value) <= allowed.high:
                    raise ValueError(f"its {key!r} is {saved[key]!r}, and must be {allowed.text}")


def _is_like(saved: Any, live: Any) -> bool:
    if isinstance(live, bool):
        return saved is None or (isinstance(saved, int) and saved in (0, 1))
    if isinstance(live, Real | Tensor):
        return isinstance(saved, Real) or (isinstance(saved, Tensor) and saved.numel() == 1)
    if isinstance(live, list | tuple):
        return isinstance(saved, list | tuple) and len(saved) == len(live) and all(map(_is_like, saved, live))
    return True


def _check_state(optimizer: Any, group: dict[str, Any], param: Tensor, saved: dict[str, Any]) -> None:
    if type(optimizer) not in _SLOTS:
        for key in saved.keys() & _PARAMETER_SHAPED:
            if isinstance(saved[key], Tensor) and saved[key].shape != param.shape:
                problem = f"its {key!r} has the shape {tuple(saved[key].shape)}, for {checks.describe(param)}"
                raise ValueError(problem)
        return
    if isinstance(buffer := saved.get("momentum_buffer"), Tensor) and buffer.is_sparse:  # as SGD's is, for a table
        saved = saved | {"momentum_buffer": torch.empty(buffer.shape, dtype=buffer.dtype, device="meta")}
    slots = [slot for slot in _SLOTS[type(optimizer)] if not slot.only_if or group[slot.only_if]]
    validation.check_state(param, saved, slots)
    if isinstance(step := saved.get("step"), Tensor) and not step.is_floating_point():
        raise ValueError(f"its 'step' is a tensor of {step.dtype}, where torch.optim needs a float")
