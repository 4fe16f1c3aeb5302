"""Defining and launching kernels, compiled or interpreted."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
import triton.language as tl

from fastopt.kernels import cuda

INTERPRETED: bool = triton.knobs.runtime.interpret
DTYPES = {
    torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16,
    torch.int16: tl.int16, torch.int32: tl.int32, torch.int64: tl.int64, torch.bool: tl.int8,
}  # fmt: skip
_OPTIONS = {
    "enable_fp_fusion": False,  # so that the wide and the narrow loop round alike
    "enable_reflect_ftz": False,  # or `tl.sqrt` would take a subnormal second moment for zero
}


class _Rehearsal(threading.local):
    is_on = False


_rehearsal = _Rehearsal()


def inline(function: Callable[..., Any]) -> Any:
    """Mark a function that kernels call. The interpreter would spend 0.4 ms on entering a jitted one."""
    return function if INTERPRETED else triton.jit(function)


@functools.cache
def kernel_named(name: str, function: Any) -> Any:
    """A kernel that serves many sweeps, under the name of one, which is what a profiler then shows."""
    if INTERPRETED:  # it finds a function in its source by name
        return triton.jit(function)
    twin = types.FunctionType(function.__code__, function.__globals__, name)
    twin.__qualname__, twin.__annotations__ = name, function.__annotations__
    return triton.jit(twin)


def launch(
    kernel: Any, device: torch.device, grid: tuple[int, ...], *arguments: Any, memo: Any = None, **constants: Any
) -> None:
    """Launch on the device's current stream.

    With a dict as `memo`, later launches skip Triton's search for the variant, which is most of their time.
    The caller vouches that its tensors keep their dtypes and are 16-byte aligned.
    """
    if INTERPRETED:
        import numpy

        with numpy.errstate(all="ignore"):  # a GPU does not warn of a NaN in a lane that is discarded
            kernel[grid](*arguments, **constants)
        return
    grid = (0,) if _rehearsal.is_on else grid
    key = (kernel.fn, *constants.values())
    with cuda.made_current(device):
        if memo is not None and (known := memo.get(key)):
            compiled, fixed = known
            compiled[(*grid, 1, 1)[:3]](*arguments, *fixed)
            return
        compiled = kernel[grid](*arguments, **_OPTIONS | constants)
    if memo is not None and compiled is not None:
        memo[key] = compiled, [constants[name] for name in kernel.arg_names[len(arguments) :]]


@contextlib.contextmanager
def building_only() -> Iterator[None]:
    """Launches compile and load their kernels, and run no program."""
    _rehearsal.is_on = True
    try:
        yield
    finally:
        _rehearsal.is_on = False


@triton.jit
def _probe(out: tl.tensor) -> None:
    tl.store(out, tl.sum(tl.arange(0, 32), 0))


def probe(device: torch.device) -> None:
    """Raise unless Triton can build and launch a kernel for this device."""
    launch(_probe, device, (1,), torch.empty(1, dtype=torch.int32, device=device), num_warps=1)
