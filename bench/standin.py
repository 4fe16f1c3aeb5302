"""A stand-in for the CUDA driver: kernels compile as for a GPU, and launching one does nothing.

It leaves the host's share of a step to time, and the compiled code to inspect, on any machine.
"""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass


@dataclass
class Binary:
    name: str
    cubin: bytes

    def resources(self) -> tuple[int, int]:
        """Registers per thread, and bytes spilled."""
        import triton

        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
        return int(registers), int(spilled)


class _Launcher:
    def __init__(self, source, metadata) -> None:
        pass

    def __call__(self, *arguments) -> None:
        pass


class Driver:
    launcher_cls = _Launcher

    def __init__(self, capability: int) -> None:
        self.utils, self.capability, self.binaries = self, capability, []

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device=None) -> int:
        return 0

    def get_device_properties(self, device) -> dict[str, int]:
        return {"max_shared_mem": 48 * 1024}  # what every GPU has

    def load_binary(self, name, cubin, shared, device):
        self.binaries.append(Binary(name, cubin))
        return self.binaries[-1], self.binaries[-1], 0, 0, 1024

    def unload_module(self, module) -> None:
        pass


def install(capability: int = 90) -> Driver:
    """Call it before Triton is first imported. `backend="triton"` then takes CPU tensors."""
    os.environ.pop("TRITON_INTERPRET", None)
    import triton

    triton.knobs.propagate_env = False
    triton.knobs.runtime.interpret = False
    driver = Driver(capability)
    triton.runtime.driver.set_active(driver)
    os.environ["TRITON_INTERPRET"] = "1"
    return driver
