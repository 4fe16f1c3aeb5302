"""What is changed in a process, and when. Nothing is, until it imports torch."""

import importlib.util
import os
import sys

from . import imports, runtime

TRITON_MODES = ("run", "compile", "untouched")


def arrange() -> None:
    imports.after_import("torch", _after_torch)
    imports.after_import("ptxsim", _after_ptxsim)  # a hook of its own, since it may be ptxsim that imports torch


def _triton_mode() -> str:
    mode = os.environ.get("CUDASIM_TRITON", "run")
    if mode not in TRITON_MODES:
        raise ValueError(f"CUDASIM_TRITON is {mode!r}, and must be one of {TRITON_MODES}.")
    return mode if runtime.has_devices() else "untouched"


def _after_torch() -> None:
    if not runtime.has_devices():
        return
    import torch

    from . import aten

    aten.install()
    torch.backends.cudnn.enabled = False
    torch.cuda._sleep = lambda cycles: None  # a native kernel
    if _triton_mode() != "untouched" and "ptxsim" not in sys.modules and importlib.util.find_spec("numpy"):
        # The suite takes an imported ptxsim to mean that its kernels run on CPU tensors.
        imports.hide(importlib.import_module("ptxsim"))


def _after_ptxsim() -> None:
    if _triton_mode() != "untouched":
        from . import triton_kernels

        triton_kernels.install(execute=_triton_mode() == "run")
