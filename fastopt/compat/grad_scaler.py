"""What fastopt needs of a `GradScaler` beyond its public methods."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastopt.compat import callers

_FUSES_SCALING = "_step_supports_amp_scaling"
# The entries of its `state_dict`, and their types. Asking a scaler would wait for the device.
STATE = {"scale": 1.0, "growth_factor": 1.0, "backoff_factor": 1.0, "growth_interval": 1, "_growth_tracker": 0}


def leave_scaling_to(optimizer: object, fused: bool) -> None:
    """With `fused`, a scaler always calls `step`, and sets the attributes that `scale_and_overflow` reads."""
    setattr(optimizer, _FUSES_SCALING, fused)


def scale_and_overflow(optimizer: object) -> tuple[Any, Any]:
    return getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)


def refuse_the_question(cls: type, error: Callable[[Any], Exception]) -> None:
    """Make `scaler.step(optimizer)` raise for that class. It first asks whether the step unscales."""

    def answer(optimizer: Any) -> bool:
        if isinstance(sys._getframe(1).f_locals.get("self"), torch.amp.GradScaler):  # frameworks ask too
            raise error(optimizer)
        return False

    setattr(cls, _FUSES_SCALING, property(answer))


def is_stepping() -> bool:
    """Whether a scaler has led to this call, through a wrapper that did not pass its question on."""
    return callers.calling_object("_maybe_opt_step", torch.amp.GradScaler) is not None


def scale_for(scaler: Any, tensors: Sequence[Tensor]) -> Tensor:
    """The scale, as if a loss were scaled. Its first use fixes its device, which must be of the scaler's type."""
    home = next((tensor for tensor in tensors if tensor.device.type == scaler._device), tensors[0])
    return scaler.scale(torch.ones((), dtype=torch.float32, device=home.device))


def is_in_use(scaler: Any) -> bool:
    """Whether it has scaled a loss. Before that, its `step` and `update` raise."""
    return scaler is not None and scaler.is_enabled() and scaler._scale is not None


def scale_of(scaler: Any) -> Tensor | None:
    """The scale as a tensor; `get_scale` would wait for the device."""
    return scaler._scale if is_in_use(scaler) else None


def hand_over(scaler: Any, wrapper: object, inner: object) -> None:
    """Let `unscale_(wrapper)` count for the optimizer inside it, whose gradients would be unscaled twice."""
    records = scaler._per_optimizer_states
    if id(wrapper) in records:
        records[id(inner)] = records.pop(id(wrapper))


def update(scaler: Any, owner: object, overflow: Tensor) -> None:
    """Advance the scale after a step whose overflow was checked elsewhere."""
    found_inf = overflow.to(torch.float32).reshape(())
    scaler._per_optimizer_states[id(owner)]["found_inf_per_device"] = {found_inf.device: found_inf}
    scaler.update()


def undo_unscale(scaler: Any, owner: object, grads: list[Tensor]) -> None:
    """Scale the gradients again if `unscale_(owner)` was called, as for clipping. An overflow stays one."""
    record = scaler._per_optimizer_states.pop(id(owner), None) if is_in_use(scaler) else None
    if record and record["found_inf_per_device"]:
        found = torch.stack([flag.to(scaler._scale.device) for flag in record["found_inf_per_device"].values()])
        factor = torch.where(found.any(), torch.nan, scaler._scale).reshape(())
        for grad in grads:
            grad.mul_(factor.to(grad.device))
