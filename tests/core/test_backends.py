import importlib.util

import pytest
import torch

import fastopt
from fastopt.core import backends, cuda
from tests.support import IS_UNSUPPORTED_GPU, assert_same, parameters, run_python, snapshot, train

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
not_on_an_unsupported_gpu = pytest.mark.skipif(IS_UNSUPPORTED_GPU, reason="the GPU is old, or not NVIDIA's")


def test_importing_has_no_side_effects():
    script = """
import sys, torch
before = torch.get_rng_state()
import fastopt
assert "triton" not in sys.modules and not torch.cuda.is_initialized()
assert torch.equal(before, torch.get_rng_state())
"""
    run_python("-c", script)


def test_triton_on_the_cpu_is_an_error_unless_it_is_interpreted(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    param = torch.nn.Parameter(torch.ones(3))
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        train(fastopt.RAdam([param], backend="triton"), [param], 1)
    assert (param == 1).all()


@needs_triton
@not_on_an_unsupported_gpu
def test_triton_never_falls_back_for_float64():
    pytest.importorskip("numpy")
    params = parameters() + parameters(dtype=torch.float64)
    optimizer = fastopt.Lamb(params, backend="triton")
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"not torch\.float64"):
        train(optimizer, params, 1)
    assert_same(snapshot(optimizer), before)


@pytest.fixture
def pretend_nvidia(monkeypatch):
    """Have "auto" treat any device as a GPU that it has not met."""
    monkeypatch.setattr(cuda, "is_nvidia", lambda device: True)
    monkeypatch.setattr(backends, "_warned", set())
    monkeypatch.setattr(backends, "_build_failure", backends._build_failure.__wrapped__)


@needs_triton
@not_on_an_unsupported_gpu
def test_auto_warns_once_and_falls_back_where_triton_cannot_build(pretend_nvidia, monkeypatch):
    def probe(device):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("fastopt.kernels.runtime.probe", probe)
    params, expected = parameters(), parameters()
    with pytest.warns(UserWarning, match="reference.*C compiler") as caught:
        for _ in range(2):
            train(fastopt.RAdam(params), params, 1)
            train(fastopt.RAdam(expected, backend="reference"), expected, 1)
    assert len(caught) == 1
    assert_same(params, expected)


def test_auto_names_an_old_gpu(pretend_nvidia, monkeypatch):
    monkeypatch.setattr(cuda, "capability", lambda device: (6, 1))
    with pytest.warns(UserWarning, match=r"compute capability is \(6, 1\)"):
        assert backends.on(torch.device("cuda", 0)).package == backends.REFERENCE


@pytest.mark.kernel
@pytest.mark.parametrize("cls", [fastopt.Lamb, fastopt.RangerLars])
def test_one_optimizer_mixes_the_backends(cls, pretend_nvidia):
    runs = []
    for backend in ("auto", "reference"):
        params = parameters([(5,)], torch.float64) + parameters([(7,)]) + parameters([(3,)], torch.float64)
        runs.append(train(cls(params, lr=0.1, backend=backend), params, 6))
    torch.testing.assert_close(*runs, rtol=1e-6, atol=1e-6)


@pytest.mark.slow
def test_without_triton_everything_runs():
    script = "import runpy, sys; sys.modules['triton'] = None; runpy.run_module('fastopt', run_name='__main__')"
    output = run_python("-c", script).stdout
    assert f"backend:  {'reference' if torch.cuda.is_available() else 'compiled'}" in output
    classes = [name for name in fastopt.__all__ if isinstance(getattr(fastopt, name), type)]
    assert output.count("ok\n") == len(classes) - 1  # all but the distributed one


@needs_triton
@not_on_an_unsupported_gpu
@pytest.mark.slow
def test_the_installation_check_fails_on_a_wrong_kernel():
    pytest.importorskip("numpy")
    script = """
import sys, fastopt.__main__ as check, fastopt.reference.rangerlars as reference
check.OPTIMIZERS = {name: check.OPTIMIZERS[name] for name in ("RAdam", "RangerLars")}
check._kernel_obstacle(check.torch.device("cuda" if check.torch.cuda.is_available() else "cpu"))
import fastopt.kernels.rangerlars
reference.MAX_TRUST_RATIO = 0.5
sys.exit(check.main())
"""
    result = run_python("-c", script, check=False)
    assert result.returncode == 1
    assert [line.split()[-1] for line in result.stdout.splitlines()[-2:]] == ["ok", "FAILED"]


def test_what_a_cuda_graph_would_get_wrong_is_refused(monkeypatch):
    model = torch.nn.Linear(2, 2)
    model(torch.ones(3, 2)).mean().backward()
    balance = fastopt.MetaBalance(model.parameters())
    balance.backward([model.weight.sum()])
    cold, second_order = fastopt.Lamb(model.parameters()), fastopt.SecondOrderOptimizer(model, "Cov", {}, {})
    monkeypatch.setattr(cuda, "is_capturing", lambda device: True)
    for optimizer in (cold, balance, second_order):
        with pytest.raises(RuntimeError, match="CUDA graph"):
            optimizer.step()
