"""Defining and launching kernels, compiled or interpreted."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from fastopt.kernels import cuda

INTERPRETED: bool = triton.knobs.runtime.interpret
DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


def inline(function: Callable[..., Any]) -> Any:
    """Mark a function that kernels call. The interpreter would spend 0.4 ms on entering a jitted one."""
    return function if INTERPRETED else triton.jit(function)


def launch(
    kernel: Any, device: torch.device, grid: tuple[int, ...], *arguments: Any, **constants: Any
) -> None:
    if INTERPRETED:
        import numpy

        with numpy.errstate(all="ignore"):  # a GPU does not warn of a NaN in a lane that is discarded
            kernel[grid](*arguments, **constants)
        return
    with cuda.made_current(device):
        # Unfused, the wide and the narrow loop round alike, so results do not depend on addresses.
        constants.setdefault("enable_fp_fusion", False)
        kernel[grid](*arguments, **constants)


@triton.jit
def _probe(out: tl.tensor) -> None:
    tl.store(out, tl.sum(tl.arange(0, 32), 0))


def probe(device: torch.device) -> None:
    """Raise unless Triton can build and launch a kernel for this device."""
    launch(_probe, device, (1,), torch.empty(1, dtype=torch.int32, device=device), num_warps=1)
