"""Runs Triton's launches in ptxsim, with a GPU's rules on whose memory a kernel may reach."""

import os
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

import ptxsim

from . import imports, runtime

LAUNCH_SETTINGS = 9  # the grid, the stream and so on, which come before a kernel's own arguments


class _ReachableStorages(weakref.WeakValueDictionary):
    """ptxsim faults outside these, which catches a host's or another device's address in a table of pointers."""

    def values(self) -> list[UntypedStorage]:
        owners = (torch.cuda.current_device(), runtime.PINNED)
        return [storage for storage in super().values() if runtime.owner(storage.data_ptr()) in owners]


class _Launcher(ptxsim._Launcher):
    def __call__(self, *arguments: Any) -> None:
        settings, own = arguments[:LAUNCH_SETTINGS], arguments[LAUNCH_SETTINGS:]
        addresses, simulate = _with_addresses(own), super().__call__
        runtime.launch(lambda: simulate(*settings, *addresses))


def _with_addresses(value: Any) -> Any:
    """Addresses in place of tensors, because a captured launch does not keep its tensors alive."""
    if isinstance(value, tuple):
        return tuple(map(_with_addresses, value))
    if not isinstance(value, Tensor):
        return value
    if value.device != torch.device("cuda", torch.cuda.current_device()):
        raise ValueError(f"Pointer argument cannot be accessed from Triton ({value.device})")
    return value.data_ptr()


def install(execute: bool) -> None:
    def replace_the_driver() -> None:
        if os.environ.get("TRITON_INTERPRET") != "1":  # or else the script has asked for Triton's interpreter
            ptxsim.install(execute)
            del os.environ["TRITON_INTERPRET"]  # ptxsim sets it to have CPU tensors accepted, which a GPU refuses

    ptxsim._storages = _ReachableStorages()
    ptxsim._Driver.launcher_cls = _Launcher
    ptxsim._Driver.get_current_device = lambda driver: torch.cuda.current_device()
    if execute:
        Tensor.data_ptr = ptxsim._tracked_data_ptr  # addresses may be taken before Triton is imported
    imports.after_import("triton", replace_the_driver)
