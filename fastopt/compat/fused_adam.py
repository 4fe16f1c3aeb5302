"""PyTorch's Adam for the CPU, which makes one pass over memory."""

import math
from typing import Any

import torch
from torch import Tensor

_ENDLESS = torch.full((), math.inf, dtype=torch.float32, device="cpu")  # a step count with no bias correction


def subtract_direction(
    target: Tensor, grad: Tensor, m: Tensor, v: Tensor, *, beta1: float, beta2: float, lr: float, eps: float
) -> None:
    """Update the moments, and then target −= lr · m / (√v + eps). All four tensors are contiguous."""
    fused_adam: Any = torch._fused_adam_
    lists: Any = [target], [grad.data], [m], [v], [], [_ENDLESS]  # it would mark `grad` itself as written
    fused_adam(*lists, lr=lr, beta1=beta1, beta2=beta2, weight_decay=0.0, eps=eps, amsgrad=False, maximize=False)
