"""The one place where a backend is chosen. A backend is a package with a module per algorithm."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

import torch

from fastopt.kernels import cuda

NAMES = ("auto", "triton", "reference")
KERNELS, REFERENCE = "fastopt.kernels", "fastopt.reference"
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.complex64)
_warned: set[str] = set()
_failed_rehearsals: dict[torch.device, str] = {}


class Choice(NamedTuple):
    package: str
    reason: str


@functools.cache
def module(package: str, name: str) -> ModuleType:
    return importlib.import_module(f"{package}.{name}")


def function(package: str, name: str) -> Any:
    """The function that has its module's name."""
    return getattr(module(package, name), name)


def choose(backend: str, device: torch.device, dtypes: Iterable[torch.dtype] = (), plain: bool = True) -> Choice:
    """`plain` is false for tensor subclasses whose values are not at their `data_ptr()`."""
    if backend == "reference":
        return Choice(REFERENCE, 'backend="reference" was asked for')
    simulated = backend == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if not (simulated or cuda.is_nvidia(device)):
        obstacle: str | None = f"{device} is not an NVIDIA GPU"
    elif unsupported := [dtype for dtype in dtypes if dtype not in _KERNEL_DTYPES]:
        obstacle = f"the kernels take float32, bfloat16 and float16, not {unsupported[0]}"
    elif not plain:
        obstacle = "the kernels do not take tensor subclasses other than DTensor"
    else:
        obstacle = _failed_rehearsals.get(device) or _build_failure(device)
        if obstacle and backend == "auto" and obstacle not in _warned:
            _warned.add(obstacle)
            warnings.warn(f"fastopt is using its slower reference on {device}: {obstacle}.", stacklevel=2)
    if obstacle is None:
        return Choice(KERNELS, "TRITON_INTERPRET is 1" if simulated else f"Triton builds kernels for {device}")
    if backend == "triton":
        hint = " For CPU tensors, set TRITON_INTERPRET=1 before starting Python." if device.type == "cpu" else ""
        raise RuntimeError(f'backend="triton" cannot run: {obstacle}. Use backend="auto" or "reference".{hint}')
    return Choice(REFERENCE, obstacle)


def choose_by_rehearsal(backend: str, device: torch.device, launches: Callable[[], object]) -> Choice:
    """Where Triton promises nothing, build every kernel of a step before the first of them writes anything."""
    if device not in _failed_rehearsals:
        try:
            with module(KERNELS, "runtime").building_only():
                launches()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            _failed_rehearsals[device] = _cannot_build(error)
    return choose(backend, device)


@functools.cache
def _build_failure(device: torch.device) -> str | None:
    on_gpu = device.type == "cuda"
    if on_gpu and (found := cuda.capability(device)) < cuda.OLDEST_CAPABILITY:
        return f"its compute capability is {found}, and the kernels need {cuda.OLDEST_CAPABILITY}"
    try:
        runtime = module(KERNELS, "runtime")
        if on_gpu and runtime.INTERPRETED:
            return "TRITON_INTERPRET is set, and the interpreter cannot follow a GPU's addresses"
        runtime.probe(device)
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    except Exception as error:  # a missing compiler or driver surfaces as almost any type
        return _cannot_build(error)
    return None


def _cannot_build(error: Exception) -> str:
    return f"Triton cannot build a kernel ({type(error).__name__}: {error})"
