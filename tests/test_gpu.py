"""What only a GPU can show."""

import pytest
import torch

import fastopt
from tests.multi_task.support import build, losses_for
from tests.support import ALGORITHMS, assert_close, assert_same, clones, each, needs_gpu, parameters, train

pytestmark = [needs_gpu, pytest.mark.kernel]
SHAPES = [(300, 70), (5,)]


@each(ALGORITHMS)
def test_auto_uses_the_kernels_on_the_gpu_and_the_reference_on_the_cpu(cls):
    mixed, expected = parameters(SHAPES), parameters(SHAPES)
    mixed[1].data = mixed[1].data.cpu()
    assert_close(
        [p.cuda() for p in train(cls(mixed), mixed, 6)], train(cls(expected, backend="reference"), expected, 6)
    )


@each(ALGORITHMS)
def test_a_step_runs_on_the_current_stream(cls):
    params, expected = parameters(SHAPES), parameters(SHAPES)
    optimizer, side = cls(params), torch.cuda.Stream()
    train(optimizer, params, 1)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)  # a step on any other stream would see the gradients too early
        for param in params:
            param.grad.neg_()
        optimizer.step()
    side.synchronize()
    plain = cls(expected)
    for param in train(plain, expected, 1):
        param.grad.neg_()
    plain.step()
    assert_same(params, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each(ALGORITHMS)
def test_parameters_on_a_device_that_is_not_current(cls):
    spread, expected = parameters(SHAPES), parameters(SHAPES)
    spread[0].data = spread[0].data.to("cuda:1")
    assert_close([param.to("cuda:0") for param in train(cls(spread), spread, 6)], train(cls(expected), expected, 6))


@pytest.mark.parametrize("cls", [*ALGORITHMS, fastopt.MetaBalance, fastopt.GradVac])
def test_neither_backend_waits_for_the_device(cls):
    for backend in ("triton", "reference"):
        params, scaler = parameters(SHAPES), torch.amp.GradScaler()
        if cls in ALGORITHMS:
            optimizer = cls(params, fused_amp=True, backend=backend)
        else:
            optimizer = build(cls, params, 2, backend=backend)
        for mode in ("default", "error"):
            optimizer.zero_grad()
            losses = losses_for(params, [params, params])
            torch.cuda.set_sync_debug_mode(mode)
            try:
                if cls in ALGORITHMS:
                    scaler.scale(losses[0]).backward()
                    scaler.step(optimizer)
                    scaler.update()
                else:
                    optimizer.backward(losses)
                    optimizer.merge()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert all(param.grad.isfinite().all() for param in params)


@each(ALGORITHMS)
def test_a_captured_step_replays_around_eager_steps_and_loads(cls):
    params = parameters(SHAPES)
    expected, rates = clones(params), [torch.tensor(0.1, device="cuda") for _ in range(2)]
    optimizer, plain = cls(params, lr=rates[0]), cls(expected, lr=rates[1])
    train(optimizer, params, 1)
    train(plain, expected, 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    for step in range(8):
        for rate in rates:
            rate.mul_(0.9)
        if step == 2:
            optimizer.load_state_dict(plain.state_dict())
        optimizer.step() if step == 4 else graph.replay()
        plain.step()
    assert_same([params, optimizer.state_dict()], [expected, plain.state_dict()])


def test_capturing_without_a_warm_up_is_refused():
    params = parameters(SHAPES)
    train(fastopt.Lamb(params), params, 1)
    cold = fastopt.Lamb(params)
    with pytest.raises(RuntimeError, match="before a CUDA graph captures"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        cold.step()


def test_offloaded_totals_give_the_same_bits():
    runs = []
    for offload in (False, True):
        params = parameters(SHAPES)
        method = build(fastopt.GradVac, params, 2, cpu_offload=offload)
        for _ in range(2):
            method.backward(losses_for(params, [params, [param.cos() for param in params]]))
        method.step()
        runs.append(params)
    assert_same(*runs)
