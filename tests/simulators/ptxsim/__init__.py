"""Run Triton kernels as compiled for an NVIDIA GPU, on CPU tensors. See README.md."""

import ctypes
import hashlib
import os
import re
import struct
import subprocess
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from .translate import Translator, Unsupported

__all__ = ["KernelFault", "Launch", "Unsupported", "install", "launches"]

HERE = Path(__file__).parent
CACHE = Path(tempfile.gettempdir()) / "ptxsim-cache"
PACKING = {"fp32": "f", "fp64": "d", "fp16": "e"}


class KernelFault(RuntimeError):
    """The launch would have crashed, or raced, on a GPU."""


@dataclass
class Launch:
    name: str
    programs: int
    bytes_read: int  # 32-byte sectors, each counted once per program
    bytes_written: int
    wide_share: float  # the share of the bytes that 16-byte accesses moved
    atomics: int
    registers: int
    spill_bytes: int
    variant: str  # differs for each compilation of the kernel


launches: list[Launch] = []
_storages: weakref.WeakValueDictionary = weakref.WeakValueDictionary()
_data_ptr = torch.Tensor.data_ptr
_execute = True


def _tracked_data_ptr(tensor: torch.Tensor) -> int:
    address = _data_ptr(tensor)
    if address:
        storage = tensor.untyped_storage()
        _storages[id(storage)] = storage
    return address


def _build(ptx: str) -> tuple[ctypes.CDLL, int]:
    translator = Translator(ptx)
    source = translator.source()
    digest = hashlib.sha256((source + (HERE / "runtime.h").read_text()).encode()).hexdigest()
    library = CACHE / f"{digest}.so"
    if not library.exists():
        CACHE.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        flags = "-Og -w -shared -fPIC -fwrapv -fno-strict-aliasing -frounding-math -ffp-contract=off"
        subprocess.run(
            ["gcc", *flags.split(), f"-I{HERE}", "-xc", "-", "-lm", "-o", partial], input=source.encode(), check=True
        )
        partial.replace(library)
    return ctypes.CDLL(str(library)), translator.parameter_count


def _pack(kind, value) -> list[int]:
    if isinstance(kind, tuple):
        return [word for pair in zip(kind, value) for word in _pack(*pair)]
    if kind == "constexpr":
        return []
    if kind.startswith("*"):
        return [value if isinstance(value, int) else 0 if value is None else value.data_ptr()]
    if kind in PACKING:
        number = {"f": np.float32, "d": np.float64, "e": np.float16}[PACKING[kind]](value)
        return [int.from_bytes(struct.pack(PACKING[kind], number), "little")]
    return [int(value) % 2**64]


class _Binary:
    """One compilation: its resources as ptxas assigned them, and its PTX as a host library."""

    def __init__(self, name: str, cubin: bytes) -> None:
        import triton

        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(cubin)
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        self.name = name
        self.registers, self.spill_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())


class _Launcher:
    def __init__(self, source, metadata) -> None:
        self.kinds = tuple(source.signature.values())
        self.metadata = metadata
        self.library = None

    def __call__(self, x, y, z, stream, binary, packed, described, enter, leave, *arguments) -> None:
        if not _execute or not x * y * z:
            return
        if y > 65535 or z > 65535:
            raise KernelFault(f"{binary.name}: grid {(x, y, z)} is over CUDA's limit")
        if self.library is None:
            from triton.runtime.cache import get_cache_manager

            ptx = get_cache_manager(self.metadata.hash).get_file(f"{binary.name[:150]}.ptx")
            self.library, self.parameter_count = _build(Path(ptx).read_text())
        words = _pack(self.kinds, arguments)
        words += [0] * (self.parameter_count - len(words))
        ranges = sorted((s.data_ptr(), s.data_ptr() + s.nbytes()) for s in list(_storages.values()) if s.nbytes())
        order = np.random.default_rng(len(launches)).permutation(x * y * z).astype(np.uint64)
        counts, error = np.zeros(5, np.uint64), ctypes.create_string_buffer(256)
        arrays = [np.array(words, np.uint64), np.array([x, y, z], np.uint32), order, np.array(ranges, np.uint64)]
        if self.library.launch(*(a.ctypes for a in arrays), len(ranges), counts.ctypes, error):
            raise KernelFault(f"{binary.name}: {error.value.decode()}")
        read, written, fresh, wide, atomics = map(int, counts)
        launches.append(
            Launch(
                binary.name,
                x * y * z,
                read,
                written,
                wide / max(fresh, 1),
                atomics,
                binary.registers,
                binary.spill_bytes,
                self.metadata.hash,
            )
        )


class _Driver:
    """The part of Triton's CUDA driver that a launch uses, describing an A100."""

    launcher_cls = _Launcher

    def __init__(self) -> None:
        from triton.backends.compiler import GPUTarget

        self.utils = self
        self.target = GPUTarget("cuda", 80, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device=None) -> int:
        return 0

    def get_device_properties(self, device) -> dict[str, int]:
        return {"max_shared_mem": 166912, "multiprocessor_count": 108, "max_num_regs": 65536, "warpSize": 32}

    def load_binary(self, name, cubin, shared, device):
        binary = _Binary(name, cubin)
        return binary, binary, binary.registers, binary.spill_bytes // 4, 1024

    def unload_module(self, module) -> None:
        pass


def install(execute: bool = True) -> None:
    """Route every Triton launch here. Call it before any kernel is defined.

    With `execute=False` a launch does nothing, which leaves the host's share of a step to time.
    """
    global _execute
    os.environ.pop("TRITON_INTERPRET", None)
    import triton

    if not isinstance(triton.language.sum, triton.runtime.JITFunction):
        raise RuntimeError("triton was imported in interpreter mode before ptxsim.install()")
    triton.knobs.propagate_env = False
    triton.knobs.runtime.interpret = False
    triton.runtime.driver.set_active(_Driver())
    os.environ["TRITON_INTERPRET"] = "1"  # what tells a package that kernels accept CPU tensors
    _execute = execute
    torch.Tensor.data_ptr = _tracked_data_ptr if execute else _data_ptr
