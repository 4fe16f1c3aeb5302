"""Building C into a library, in a private temporary folder, and loading it. Only the process remembers the result."""

import ctypes
import functools
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

from fastopt.core.backends import CannotCompile
from fastopt.core.declarations import BLOCK

FOLDER = Path(__file__).parent
_ON_THIS_CPU = "-march=native -mprefer-vector-width=512" if platform.machine() == "x86_64" else "-mcpu=native"
# No product is fused with a sum, so every compiler and CPU gives the same bits. Integers wrap around, as PyTorch's do.
_ARITHMETIC = "-ffp-contract=off -fwrapv -fno-math-errno -fno-trapping-math"
FLAGS = f"-std=gnu11 -O2 -ftree-vectorize -fopenmp-simd {_ON_THIS_CPU} {_ARITHMETIC} -DBLOCK={BLOCK}".split()


def library_of(source: str) -> ctypes.CDLL:
    built = _built(os.environ.get("CC") or "cc", source)
    if isinstance(built, str):
        raise CannotCompile(f"{built}. Install gcc or clang, or name one in the variable CC")
    return built


@functools.cache
def _built(compiler: str, source: str) -> ctypes.CDLL | str:
    """The library, or why there is none."""
    try:
        with tempfile.TemporaryDirectory(prefix="fastopt-") as folder:
            path = os.path.join(folder, "sweeps.so")
            files = ["-I", str(FOLDER), "-fPIC", "-shared", "-x", "c", "-", "-o", path, "-lm"]
            command = [*shlex.split(compiler), *FLAGS, *files]
            result = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
            if result.returncode:
                return f"the C compiler {compiler!r} has failed ({_first_error(result.stderr, result.returncode)})"
            try:
                return ctypes.CDLL(path)
            except OSError as error:
                cause = str(error).replace(folder, tempfile.gettempdir())
                return f"what {compiler!r} has built does not load, as from a TMPDIR that is noexec ({cause})"
    except (OSError, ValueError) as error:
        return f"the C compiler {compiler!r} cannot be run ({error})"


def _first_error(output: str, status: int) -> str:
    lines = output.strip().splitlines() or [f"exit status {status}"]
    return next((line for line in lines if "error" in line), lines[0])
