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
    torch.int8: tl.int8, torch.uint8: tl.uint8,
}  # fmt: skip
_OPTIONS = {
    "enable_fp_fusion": False,  # so that the wide and the narrow loop round alike
    "enable_reflect_ftz": False,  # or `tl.sqrt` would take a subnormal second moment for zero
    "sanitize_overflow": False,  # a hash wraps around, also under TRITON_DEBUG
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


class Launch:
    """A kernel with its grid, its constants, and all its arguments but the first few, which a call gives.

    Only the first call has Triton search for the variant, which is most of a launch's time on the host. So the
    tensors of later calls must have the same dtypes, and be 16-byte aligned.
    """

    def __init__(
        self, kernel: Any, device: torch.device, grid: tuple[int, ...], *arguments: Any, **constants: Any
    ) -> None:
        self.kernel, self._device, self._grid = kernel, device, (*grid, 1, 1)[:3]
        self._arguments, self._constants = arguments, _OPTIONS | constants
        self._run: Callable[..., None] | None = None

    def __call__(self, *first: Any) -> None:
        """Launch on the device's current stream."""
        if self._run is None:
            self._compile_and_run(first)
        elif cuda.is_current(self._device):
            self._run(*first, *self._arguments)
        else:
            with cuda.made_current(self._device):
                self._run(*first, *self._arguments)

    def _compile_and_run(self, first: tuple) -> None:
        arguments = (*first, *self._arguments)
        if INTERPRETED:
            import numpy

            with numpy.errstate(all="ignore"):  # a GPU does not warn of a NaN in a lane that is discarded
                self.kernel[self._grid](*arguments, **self._constants)
            return
        with cuda.made_current(self._device):
            compiled = self.kernel[(0,) if _rehearsal.is_on else self._grid](*arguments, **self._constants)
            if compiled is not None and not _rehearsal.is_on:
                self._arguments += tuple(self._constants[name] for name in self.kernel.arg_names[len(arguments) :])
                self._run = compiled[self._grid]


@contextlib.contextmanager
def building_only() -> Iterator[None]:
    """The first call of a `Launch` compiles and loads its kernel, and runs no program."""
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
    Launch(_probe, device, (1,), num_warps=1)(torch.empty(1, dtype=torch.int32, device=device))
