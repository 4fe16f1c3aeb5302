"""cudasim's own checks: `run --gpus 2 PYTHON -m pytest selftest.py`."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor

import cudasim
import ptxsim

HERE = Path(__file__).parent
pytestmark = pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs --gpus 2")

WAITS: dict[str, Callable[[Tensor], object]] = {
    "item": lambda x: x[0].item(),
    "download": lambda x: x.cpu(),
    "upload": lambda x: x.copy_(torch.ones(4)),
    "copy of a number": lambda x: x.copy_(1.0),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
}
each_wait = pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)


@triton.jit
def double(pointer: tl.tensor) -> None:
    places = pointer + tl.arange(0, 4)
    tl.store(places, 2 * tl.load(places))


@triton.jit
def double_through(table: tl.tensor) -> None:
    places = tl.load(table).to(tl.pointer_type(tl.float32)) + tl.arange(0, 4)
    tl.store(places, 2 * tl.load(places))


def launch(kernel: triton.JITFunction, argument: Tensor) -> None:
    kernel[(1,)](argument, num_warps=1)  # more warps would share the four elements, and race


def ones(device: str = "cuda") -> Tensor:
    return torch.ones(4, device=device)


def table_of(tensor: Tensor) -> Tensor:
    return torch.tensor([tensor.data_ptr()], device="cuda")


@contextmanager
def waits_are_errors() -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def child(*command: object, **environment: str) -> subprocess.CompletedProcess[str]:
    env = os.environ | environment
    return subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True, timeout=300)


def test_a_model_has_the_gradients_that_it_has_on_the_cpu() -> None:
    gradients = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv1d(2, 3, 2), torch.nn.BatchNorm1d(3), torch.nn.Linear(4, 2)).to(device)
        model(torch.randn(6, 2, 5).to(device)).square().sum().backward()
        gradients.append([param.grad.cpu() for param in model.parameters()])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("other", ["cpu", pytest.param("cuda:1", marks=needs_two_gpus)])
def test_mixed_devices_are_refused(other: str) -> None:
    with pytest.raises(RuntimeError, match="same device"):
        ones() + ones(other)
    with pytest.raises(RuntimeError, match="same device"):
        torch._foreach_add_([ones()], [ones(other)])


def test_a_cpu_scalar_is_taken_only_where_cuda_takes_one() -> None:
    assert (ones() * torch.tensor(2.0)).tolist() == [2] * 4
    with pytest.raises(RuntimeError, match="same device"):
        torch.stack([ones().sum(), torch.tensor(2.0)])


@each_wait
def test_a_wait_is_counted(wait: Callable[[Tensor], object]) -> None:
    x, before = ones(), cudasim.waits()
    wait(x)
    assert cudasim.waits() == before + 1


@each_wait
def test_a_wait_raises_in_sync_debug_mode(wait: Callable[[Tensor], object]) -> None:
    with pytest.raises(RuntimeError, match="synchronizing CUDA operation"), waits_are_errors():
        wait(ones())


@each_wait
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_wait_raises_during_a_capture(wait: Callable[[Tensor], object]) -> None:
    x, graph = ones(), torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match=r"is capturing|during CUDA graph capture"), torch.cuda.graph(graph):
        wait(x)


def test_arithmetic_and_a_pinned_upload_do_not_wait() -> None:
    before = cudasim.waits()
    with waits_are_errors():
        ones("cpu").pin_memory().to("cuda", non_blocking=True).add_(ones()).norm()
    assert cudasim.waits() == before


def test_operations_are_counted_once_each() -> None:
    tensors = [ones() for _ in range(5)]
    before = cudasim.operations()
    tensors[0].view(2, 2).t(), torch.empty_like(tensors[0]), ones("cpu") + 1
    assert cudasim.operations() == before
    tensors[0].add_(1).sum(), tensors[0].copy_(tensors[1])
    assert cudasim.operations() == before + 3
    torch._foreach_norm(tensors), torch._foreach_copy_(tensors[:2], tensors[2:4])
    assert cudasim.operations() == before + 5


@pytest.mark.parametrize("lag", [False, True])
def test_a_lagging_download_lands_at_the_next_wait(lag: bool, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("CUDASIM_LAG", str(int(lag)))
    host = torch.zeros(4).pin_memory().copy_(ones(), non_blocking=True)
    assert host.isnan().all() if lag else host.tolist() == [1] * 4
    torch.cuda.synchronize()
    assert host.tolist() == [1] * 4


def test_a_lagging_download_comes_before_a_later_upload(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("CUDASIM_LAG", "1")
    assert (7 * ones()).to("cpu", non_blocking=True).to("cuda", non_blocking=True).tolist() == [7] * 4


def test_triton_kernels_run_in_ptxsim() -> None:
    x, before = ones(), len(ptxsim.launches)
    launch(double, x)
    launch(double_through, table_of(x))
    assert x.tolist() == [4] * 4
    assert [each.name for each in ptxsim.launches[before:]] == ["double", "double_through"]


@pytest.mark.parametrize("other", ["cpu", pytest.param("cuda:1", marks=needs_two_gpus)])
def test_a_kernel_cannot_reach_foreign_memory(other: str) -> None:
    foreign = ones(other)
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        launch(double, foreign)
    with pytest.raises(ptxsim.KernelFault, match="outside"):
        launch(double_through, table_of(foreign))


def test_a_graph_does_its_work_at_each_replay_and_not_before() -> None:
    x, pinned, scalar = ones(), ones("cpu").pin_memory(), torch.tensor(10.0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch(double, x)
        torch._foreach_add_([x], [pinned.to("cuda", non_blocking=True)])
        total = (x.clone() * scalar).sum()
    assert x.tolist() == [1] * 4
    graph.replay()
    assert (x.tolist(), total.item()) == ([3] * 4, 120)
    pinned.fill_(2), scalar.zero_()  # a graph reads pinned memory anew, and keeps a CPU scalar's old value
    graph.replay()
    assert (x.tolist(), total.item()) == ([8] * 4, 320)


def test_a_fault_in_a_replay_raises(capsys: pytest.CaptureFixture[str]) -> None:
    foreign, graph = ones("cpu"), torch.cuda.CUDAGraph()
    table = table_of(foreign)
    with torch.cuda.graph(graph):
        launch(double_through, table)
    with pytest.raises(RuntimeError, match="launch failure"):
        graph.replay()
    assert "outside" in capsys.readouterr().err


def test_a_child_with_its_own_python_path_has_the_mock_and_no_stray_imports() -> None:
    code = """import sys; assert "torch" not in sys.modules
import torch; assert not {"ptxsim", "triton"} & set(sys.modules) and not torch.cuda.is_initialized()
assert torch.ones(4, device="cuda").sum().item() == 4
from ptxsim import launches; from cudasim import triton_kernels; assert launches is triton_kernels.ptxsim.launches"""
    result = child(sys.executable, "-c", code, PYTHONPATH="elsewhere")
    assert result.returncode == 0, result.stderr


def test_a_cpu_build_of_torch_is_refused(tmp_path: Path) -> None:
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").touch()
    (tmp_path / "torch" / "version.py").write_text("__version__, cuda = '2.0.0+cpu', None")
    result = child(HERE / "run", sys.executable, "-c", "pass", PYTHONPATH=str(tmp_path))
    assert result.returncode and "is a CPU build" in result.stderr


@needs_two_gpus
def test_two_ranks_train_as_one_process_does(tmp_path: Path) -> None:
    result = child(sys.executable, HERE / "selftest_ranks.py", tmp_path / "store", GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stderr
