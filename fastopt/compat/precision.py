"""Turning off autocast and TF32. PyTorch has an old and a new setting for TF32, and raises where they disagree."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

_PRODUCTS: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]


@contextmanager
def full_precision(*devices: torch.device) -> Iterator[None]:
    """float32 products are worked out in float32."""
    with ExitStack() as stack:
        for device in devices:
            if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
                stack.enter_context(torch.autocast(device.type, enabled=False))
        settings = [each.fp32_precision for each in _PRODUCTS]
        if not {"none", "ieee"}.issuperset(settings):
            for each, setting in zip(_PRODUCTS, settings):
                is_inherited = setting == torch.backends.fp32_precision  # type: ignore[attr-defined]
                stack.callback(setattr, each, "fp32_precision", "none" if is_inherited else setting)
            with suppress(RuntimeError):  # only the new one was set
                stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        yield
