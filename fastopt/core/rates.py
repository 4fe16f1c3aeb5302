"""Learning rates that are tensors."""

from typing import Any

import torch
from torch import Tensor

from fastopt.kernels import cuda


def rates_on(device: torch.device, settings: list[Any]) -> list[Any]:
    """The settings with each tensor rate where this device's backend can read it without a wait."""
    return [s if type(s.lr) is float else s._replace(lr=_rate_on(device, s.lr)) for s in settings]


def _rate_on(device: torch.device, lr: Tensor) -> Tensor | float:
    if lr.is_cpu and device.type != "cpu":
        if cuda.is_capturing(device):
            raise RuntimeError(f"A CUDA graph would freeze a rate that is on the CPU. Put the lr tensor on {device}.")
        return float(lr)
    return lr.to(device, lr.dtype if lr.dtype == torch.float64 else torch.float32).reshape(())
