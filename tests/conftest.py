import gc
import importlib
import os
import shlex
import tempfile
from pathlib import Path

import pytest
import torch

from bench.counts import seeing_launches
from fastopt.core import backends, cuda
from tests import sampling
from tests.ranks import ranks  # noqa: F401
from tests.support import BACKENDS, DEVICE, INTERPRETED, IS_ROCM, ROOT

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.deterministic = True


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def trainer_on_one_gpu(monkeypatch):
    """With several GPUs in sight, Trainer would switch to DataParallel, and to a larger batch."""
    arguments = pytest.importorskip("transformers").TrainingArguments
    count = arguments.n_gpu.fget
    monkeypatch.setattr(arguments, "n_gpu", property(lambda self: min(1, count(self))))


def _obstacle_on_this_gpu():
    """On a GPU that Triton supports, kernels that do not build are a failure."""
    if IS_ROCM:
        return "the kernels need an NVIDIA GPU"
    return backends._build_failure(torch.device("cuda", 0)) if cuda.is_unsupported_by_triton(DEVICE) else None


@pytest.fixture(autouse=True)
def launches(request, monkeypatch):
    """The names of the kernels launched. A kernel test that launched none has run the reference, and fails."""
    names = []
    if not request.node.get_closest_marker("kernel"):
        yield names
        return
    runtime = pytest.importorskip("fastopt.kernels.runtime", reason="needs Triton")
    if runtime.INTERPRETED:
        pytest.importorskip("numpy", reason="Triton's interpreter needs NumPy")
        importlib.import_module("tests.interpreter")
    if "ranks" not in request.fixturenames and (obstacle := _obstacle_on_this_gpu()):
        pytest.skip(obstacle)
    with seeing_launches(names.append):
        yield names
        monkeypatch.undo()  # a test's own patch of a launch lies over ours
    # Tests on several ranks launch in other processes, and make this check there.
    if getattr(request.node, "passed", False) and "ranks" not in request.fixturenames:
        assert names, "this kernel test launched no kernel"


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" not in os.environ:  # whose workers and ranks inherit it
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["CC"] = str(_remembering_compiler(Path(folder.name)))


def _remembering_compiler(folder):
    script, command = folder / "cc", shlex.join(["sh", str(ROOT / "tests" / "cached_cc.sh"), str(folder)])
    script.write_text(f'#!/bin/sh\nexec {command} {os.environ.get("CC") or "cc"} "$@"\n')
    script.chmod(0o700)
    return script


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="interpret only a sample of each kernel test's cases")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--sample") and INTERPRETED:
        kept = sampling.of_kernel_cases(items)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = filter(kept.__contains__, items)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that the imports have made


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when == "call":
        item.passed = report.passed
    return report
