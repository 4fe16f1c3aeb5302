import importlib
import os

import pytest
import torch

from tests.ranks import ranks  # noqa: F401

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.deterministic = True


@pytest.fixture(params=["reference", pytest.param("triton", marks=pytest.mark.kernel)])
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


def _obstacle_on_an_old_gpu():
    """On a GPU that Triton supports, kernels that do not build are a failure."""
    from fastopt.core import backends
    from fastopt.kernels import cuda

    if torch.cuda.is_available() and cuda.is_unsupported_by_triton(device := torch.device("cuda", 0)):
        return backends._build_failure(device)
    return None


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
    if "ranks" not in request.fixturenames and (obstacle := _obstacle_on_an_old_gpu()):
        pytest.skip(obstacle)
    launch = runtime.Launch.__call__

    def recorded(own, *arguments):
        if own.kernel.__name__ != "_probe":
            names.append(own.kernel.__name__)
        launch(own, *arguments)

    monkeypatch.setattr(runtime.Launch, "__call__", recorded)
    yield names
    # Tests on several ranks launch in other processes, and make this check there.
    if getattr(request.node, "passed", False) and "ranks" not in request.fixturenames:
        assert names, "this kernel test launched no kernel"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when == "call":
        item.passed = report.passed
    return report
