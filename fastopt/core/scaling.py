"""What the classes that take `scaler=` need of a `GradScaler` beyond its public methods."""

from typing import Any

import torch
from torch import Tensor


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
