"""PyTorch's fused Adam, which makes one pass over memory. It pairs elements by their addresses."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

try:
    from torch._C import _AutoDispatchBelowADInplaceOrView
    from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

    _ADAM: Any = torch._fused_adam_
    _ADAMW: Any = torch._fused_adamw_
    IS_AVAILABLE = True
except (ImportError, AttributeError):  # it only saves time, and the reference can do without
    IS_AVAILABLE = False


def runs_on(device: torch.device, rates: Iterable[Tensor | float]) -> bool:
    if not IS_AVAILABLE:
        return False
    if device.type == "meta":
        return not any(isinstance(lr, Tensor) for lr in rates)
    return device.type in _get_fused_kernels_supported_devices()


def step(*lists: list[Tensor], lr: Tensor | float, decoupled_weight_decay: bool, **settings: Any) -> None:
    """The lists are of weights, gradients, both moments, the largest second ones, and counts that include this step."""
    fused = _ADAMW if decoupled_weight_decay else _ADAM
    if isinstance(lr, Tensor) and not lr.is_cpu:
        lr = lr.float()
    with _AutoDispatchBelowADInplaceOrView():  # or it would mark the gradients as written
        fused(*lists, lr=lr, **settings)
