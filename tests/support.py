"""Helpers that every part of the suite uses."""

import copy
import inspect
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fastopt.core import cuda
from fastopt.first_order import registry
from fastopt.reference.engine import pieces
from fastopt.reference.engine.precision import read_weight

ROOT = Path(__file__).parent.parent
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIMULATED = "ptxsim" in sys.modules
INTERPRETED = DEVICE.type == "cpu" and not SIMULATED
IS_ROCM = DEVICE.type == "cuda" and not cuda.is_nvidia(DEVICE)
IS_UNSUPPORTED_GPU = IS_ROCM or cuda.is_unsupported_by_triton(DEVICE)

# The shared tests take up whatever fastopt exports.
FIRST_ORDER = registry.classes()
ALGORITHMS = list(registry.by_algorithm().values())

needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a CUDA GPU")
on_a_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="the suite's tensors are on a GPU here")
KERNELS, COMPILED = pytest.param("triton", marks=pytest.mark.kernel), pytest.param("compiled", marks=on_a_cpu)
BACKENDS = ["reference", COMPILED, KERNELS]
TORCHSSO_BACKENDS = ["reference", KERNELS]  # those classes have no compiled form


def each(classes):
    return pytest.mark.parametrize("cls", classes, ids=lambda cls: cls.__name__)


def takes(cls, argument):
    return argument in inspect.signature(cls).parameters


def clips_by_default(cls):
    return takes(cls, "max_grad_norm") and inspect.signature(cls).parameters["max_grad_norm"].default is not None


WITH_8_BITS = [cls for cls in ALGORITHMS if any(slot.moment for slot in cls._algorithm.slots)]


def moments_for(cls, wanted):
    """An algorithm that declares no moments refuses 8 bits."""
    return wanted if cls in WITH_8_BITS else "float32"


ELEMENTWISE = [cls for cls in ALGORITHMS if cls._algorithm.elementwise]


def replaced_class(name):
    return getattr(pytest.importorskip("timm.optim") if name == "Lamb" else torch.optim, name)


def arrays_of(cls):
    """The keys of the state that has a parameter's shape, with the default settings."""
    return [slot.key for slot in cls._algorithm.slots if slot.shape is None and not slot.only_if]


def flattened(params, **settings):
    """One group, in which an algorithm that needs matrices takes each tensor as one."""
    return [{"params": params, "matrices": "flatten", **settings}]


def use_small_pieces(monkeypatch):
    """Make the reference cut a test's tensors as it would a large model's."""
    for name in ("_ON_A_CPU", "_ELSEWHERE"):
        monkeypatch.setattr(pieces, name, 1000)


def tolerance_for(cls, backend, usual=1e-6):
    """Muon's iteration magnifies rounding, and runs in float16 with the kernels. tests/matrix/ bounds its error."""
    if cls._algorithm.elementwise:
        return usual
    return max(usual, 1e-5 if backend != "triton" else 2e-3)


def exact(optimizer, param):
    """A weight with its remainder."""
    return read_weight({"weight": param.detach(), **optimizer.state[param]})


def golden(name, device=DEVICE):
    return torch.load(ROOT / "tests" / "golden" / f"{name}.pt", weights_only=True, map_location=device)


def randn(*shape, seed=None, dtype=torch.float32):
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(DEVICE, dtype)


def parameters(shapes=((4, 3), (5,)), dtype=torch.float32):
    return [torch.nn.Parameter(randn(*shape, seed=index, dtype=dtype)) for index, shape in enumerate(shapes)]


def clones(tensors):
    return [torch.nn.Parameter(tensor.detach().clone()) for tensor in tensors]


def give_gradients(params, step, scale=1.0):
    for index, param in enumerate(params):
        param.grad = (scale * randn(*param.shape, seed=1000 * step + index + 77)).to(param)


def train(optimizer, params, steps, first=0, scale=1.0):
    """Step on gradients that depend only on the step's number and each parameter's place and shape."""
    for step in range(first, first + steps):
        give_gradients(params, step, scale)
        optimizer.step()
    return params


def assert_close(actual, expected, tolerance=1e-6):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_stride=False)


def assert_same(actual, expected):
    """Bit for bit, through nested containers that may also hold strings."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        if not _are_equal_plain_tensors(actual, expected):  # which is far quicker
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    else:
        assert actual == expected or repr(actual) == repr(expected) == "nan"


def _are_equal_plain_tensors(*pair):
    forms = {(each.dtype, each.device, each.layout) if type(each) is torch.Tensor else None for each in pair}
    return forms == {(pair[1].dtype, torch.device("cpu"), torch.strided)} and torch.equal(*pair)


def snapshot(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [param.detach().clone() for param in params], copy.deepcopy(optimizer.state_dict())


def through_disk(value, map_location="cpu"):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True, map_location=map_location)


def scramble(state_dict):
    """Overwrite a checkpoint's tensors, which shows up any memory that an optimizer shares with it."""
    tree_map_only(torch.Tensor, lambda tensor: tensor.fill_(1), state_dict)


def copy_checkout(folder):
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, folder, symlinks=True, ignore=leftovers)


def run_python(*arguments, timeout=300, cwd=ROOT, check=True, **environment):
    """Run a fresh interpreter, as a user would: with no TRITON_INTERPRET unless it is asked for."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("TRITON_INTERPRET", "PYTEST_"))}
    env |= {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"} | environment
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


class OutOfMemoryAt(TorchDispatchMode):
    """The n-th operator that returns a new tensor runs out of memory."""

    def __init__(self, n):
        super().__init__()
        self.left = n

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function._schema.is_mutable and not function.is_view:
            self.left -= 1
            if self.left == 0:
                raise torch.OutOfMemoryError("injected")
        return function(*args, **(kwargs or {}))


def runs_out_of_memory(call, n):
    try:
        with OutOfMemoryAt(n):
            call()
    except torch.OutOfMemoryError:
        return True
    return False
