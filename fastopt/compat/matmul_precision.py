"""Turning off autocast, TF32 and sums in float16.

PyTorch has an old and a new setting for TF32, and raises where they disagree.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_PRODUCTS: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]


class _Float32Products:
    """The settings are the whole process's, and each GPU's backward pass has a thread. The last to leave restores."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._saved: tuple[str, list[str]] | None = None

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._saved = _turn_off()
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0 and self._saved is not None:
                _restore(*self._saved)


def _turn_off() -> tuple[str, list[str]] | None:
    """Turn TF32 off, and return what the old setting and the new ones were, if any had to change."""
    new = [each.fp32_precision for each in _PRODUCTS]
    if {"none", "ieee"}.issuperset(new):
        return None
    for each in _PRODUCTS:
        each.fp32_precision = "ieee"  # with which the old setting can be read, whatever it is
    old = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    return old, new


def _restore(old: str, new: list[str]) -> None:
    torch.set_float32_matmul_precision(old)  # which also overwrites the new ones
    for each, setting in zip(_PRODUCTS, new):
        each.fp32_precision = "none"  # it then follows its backend's setting, as it may have done before
        if each.fp32_precision != setting:
            each.fp32_precision = setting


_FLOAT32_PRODUCTS = _Float32Products()


@contextmanager
def full_precision(*devices: torch.device) -> Iterator[None]:
    """float32 products are worked out in float32."""
    with ExitStack() as stack:
        for device in devices:
            if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
                stack.enter_context(torch.autocast(device.type, enabled=False))
        with _FLOAT32_PRODUCTS:
            yield


@contextmanager
def float32_sums() -> Iterator[None]:
    """cuBLAS accumulates float16 products in float32, whatever the user has set.

    It may cut a long sum into parts. For one matrix this has it add those in float32 too. PyTorch's product of a stack
    of several never reads that setting, so cuBLAS may round their parts to float16.
    """
    settings: Any = torch.backends.cuda.matmul
    reduction = settings.allow_fp16_reduced_precision_reduction, settings.allow_fp16_reduced_precision_reduction_split_k
    accumulation = settings.allow_fp16_accumulation
    settings.allow_fp16_reduced_precision_reduction, settings.allow_fp16_accumulation = (False, reduction[1]), False
    try:
        yield
    finally:
        settings.allow_fp16_reduced_precision_reduction, settings.allow_fp16_accumulation = reduction, accumulation
