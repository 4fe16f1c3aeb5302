"""The one place where a backend is chosen. A backend is a package with a module for each kind of work."""

import functools
import importlib.util
import os
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch

from fastopt.core import cuda
from fastopt.core.batch import Signature

NAMES = ("auto", "triton", "compiled", "reference")
KERNELS, COMPILED, REFERENCE = "fastopt.kernels", "fastopt.compiled", "fastopt.reference.engine"
# The compiled reference's module for each kind of work that it does. It leaves the rest to the plain one.
_COMPILED_MODULES = {"first_order": "first_order", "statistics": "merge", "combine": "merge"}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.complex64)
_warned: set[str] = set()


class CannotCompile(Exception):
    """Says why the compiled reference cannot serve a batch."""


class Choice(NamedTuple):
    package: str
    reason: str
    needs_a_warning: bool = False  # a GPU gets the reference, and nothing has said so yet


@functools.cache
def module(package: str, name: str) -> ModuleType:
    if package == COMPILED:
        package, name = (package, _COMPILED_MODULES[name]) if name in _COMPILED_MODULES else (REFERENCE, name)
    return importlib.import_module(f"{package}.{name}")


def function(package: str, name: str) -> Any:
    """The function that has the name of its kind of work."""
    return getattr(module(package, name), name)


def on(device: torch.device, backend: str = "auto") -> Choice:
    """The choice for float32 tensors on that device."""
    return choose(backend, Signature(device, (("weight", torch.float32),), ()))


def choose(backend: str, signature: Signature) -> Choice:
    device = signature.device
    if backend == "reference":
        return Choice(REFERENCE, 'backend="reference" was asked for')
    if backend == "compiled" or (backend == "auto" and not cuda.is_nvidia(device)):
        return _without_an_nvidia_gpu(backend, signature)
    simulated = backend == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if not (simulated or cuda.is_nvidia(device)):
        obstacle = f"{device} is not an NVIDIA GPU"
    elif unsupported := _unsupported(signature):
        obstacle = f"the kernels {unsupported}"
    elif signature.algorithm and importlib.util.find_spec(f"{KERNELS}.{signature.algorithm}") is None:
        obstacle = f"the algorithm {signature.algorithm!r} has no kernel rule"
    elif failure := _build_failure(device):
        return _after_failure(backend, device, failure)
    else:
        return Choice(KERNELS, "TRITON_INTERPRET is 1" if simulated else f"Triton builds kernels for {device}")
    return _without_kernels(backend, device, obstacle)._replace(needs_a_warning=device.type != "cpu")


def _without_an_nvidia_gpu(backend: str, signature: Signature) -> Choice:
    if (device := signature.device).type != "cpu":
        obstacle = f"{device} is not {'a CPU' if backend == 'compiled' else 'an NVIDIA GPU'}"
        return _uncompiled(backend, obstacle)._replace(needs_a_warning=device.type != "meta")
    if unsupported := _unsupported(signature):
        return _uncompiled(backend, f"its loops {unsupported}")
    if signature.matrix_form is not None:
        return Choice(REFERENCE, "matrix products are PyTorch's")
    return Choice(COMPILED, "the tensors are on a CPU")


def _unsupported(signature: Signature) -> str | None:
    if others := [dtype for _, dtype in signature.dtypes if dtype not in _DTYPES]:
        return f"take float32, bfloat16 and float16, not {others[0]}"
    return None if signature.plain else "do not take tensor subclasses other than DTensor"


def choose_by_building(backend: str, build: Callable[[], object]) -> str:
    """The package for a batch on a CPU, once every loop of its step has been built, and before any of them has run."""
    try:
        build()
    except CannotCompile as error:
        if backend == "auto":
            _warn_once(
                f"fastopt is running uncompiled on the CPU: {error}. A step then takes 2 to 40 times as long, and "
                'holds temporaries the size of its largest tensor. Pass backend="reference" to accept the cost.'
            )
        return _uncompiled(backend, str(error)).package
    return COMPILED


def _uncompiled(backend: str, obstacle: str) -> Choice:
    if backend == "compiled":
        raise RuntimeError(f'backend="compiled" cannot run: {obstacle}. Use backend="auto" or "reference".')
    return Choice(REFERENCE, obstacle)


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=3)


def choose_by_dry_run(backend: str, device: torch.device, launches: Callable[[], object]) -> str:
    """The package for a batch, once every kernel of its step has been built, and before any of them has run."""
    runtime = module(KERNELS, "runtime")
    if runtime.INTERPRETED:  # which builds nothing
        return KERNELS
    try:
        with runtime.building_only():
            launches()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return _after_failure(backend, device, _cannot_build(device, error)).package
    return KERNELS


def slow_step_warning(device: torch.device, cause: str) -> str:
    return (
        f"fastopt is using its slower reference on {device}: {cause}. That launches tens of operations for each "
        "tensor at every step. Only AdamW on float32 weights, with none of fastopt's own keywords, takes PyTorch's "
        'fused step instead. Keep the optimizer that you had, or pass backend="reference" to accept the cost.'
    )


def _after_failure(backend: str, device: torch.device, failure: str) -> Choice:
    if backend == "auto":
        _warn_once(slow_step_warning(device, failure))
    return _without_kernels(backend, device, failure)


def _without_kernels(backend: str, device: torch.device, obstacle: str) -> Choice:
    if backend == "triton":
        needs_hint = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1"
        hint = " For CPU tensors, set TRITON_INTERPRET=1 before starting Python." if needs_hint else ""
        raise RuntimeError(f'backend="triton" cannot run: {obstacle}. Use backend="auto" or "reference".{hint}')
    return Choice(REFERENCE, obstacle)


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
        return _cannot_build(device, error)
    return None


def _cannot_build(device: torch.device, error: Exception) -> str:
    where = " for this GPU, which it does not officially support" if cuda.is_unsupported_by_triton(device) else ""
    return f"Triton cannot build a kernel{where} ({type(error).__name__}: {error})"
