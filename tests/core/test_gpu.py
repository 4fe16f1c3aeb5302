"""What only `cuda` tensors can show. Without a GPU, `make simulate` runs it on a mock."""

import contextlib
from typing import get_type_hints

import pytest
import torch

import fastopt
from tests.multi_task.support import build, losses_for
from tests.support import (
    ALGORITHMS,
    FIRST_ORDER,
    WITH_8_BITS,
    assert_close,
    assert_same,
    clones,
    each,
    exact,
    needs_gpu,
    parameters,
    takes,
    through_disk,
    tolerance_for,
    train,
)
from tests.torchsso.support import batch, closure_for, mlp
from tests.torchsso.support import build as build_second_order

pytestmark = [needs_gpu, pytest.mark.kernel]
SHAPES = [(300, 70), (5,)]


@contextlib.contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@each(ALGORITHMS)
def test_auto_uses_the_kernels_on_the_gpu_and_the_reference_on_the_cpu(cls):
    mixed, expected = parameters(SHAPES), parameters(SHAPES)
    mixed[1].data = mixed[1].data.cpu()
    train(cls(mixed), mixed, 6), train(cls(expected, backend="reference"), expected, 6)
    assert_close([param.cuda() for param in mixed], expected, tolerance_for(cls, "triton"))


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
        for context in (contextlib.nullcontext, no_synchronisation):
            optimizer.zero_grad()
            losses = losses_for(params, [params, params])
            with context():
                if cls in ALGORITHMS:
                    scaler.scale(losses[0]).backward()
                    scaler.step(optimizer)
                    scaler.update()
                else:
                    optimizer.backward(losses)
                    optimizer.merge()
        assert all(param.grad.isfinite().all() for param in params)


@each(FIRST_ORDER)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_no_setting_makes_a_warm_step_synchronise(cls, dtype):
    """One group has no decay, and so no trust ratio. The others have each flag turned the other way."""
    flags = [name for name, kind in get_type_hints(cls._algorithm.config).items() if kind is bool and takes(cls, name)]
    for backend in ("triton", "reference"):
        params = parameters([(5, 2)] * (1 + len(flags)), dtype)
        optimizer = cls([{"params": [param]} for param in params], weight_decay=0.1, backend=backend)
        optimizer.param_groups[0]["weight_decay"] = 0.0
        for group, flag in zip(optimizer.param_groups[1:], flags):
            group[flag] = not group.get(flag)
        before = [exact(optimizer, param).clone() for param in train(optimizer, params, 1)]
        with no_synchronisation():
            for _ in range(6):
                optimizer.step()
        assert not any(torch.equal(exact(optimizer, param), old) for param, old in zip(params, before))


@each(WITH_8_BITS)
def test_8_bit_moments_load_from_the_cpu_and_neither_backend_waits_for_them(cls):
    runs, options = [], {"moments": "8bit", "compensate": "stochastic"}
    for backend in ("triton", "reference"):
        params = parameters([(70, 96)], torch.bfloat16)
        source, optimizer = cls(params, backend="reference"), cls(params, **options, backend=backend)
        train(source, params, 2)
        optimizer.load_state_dict(through_disk(source.state_dict()))
        optimizer.step()
        with no_synchronisation():
            optimizer.step()
        source.load_state_dict(through_disk(optimizer.state_dict()))
        runs.append(params[0])
    assert (runs[0] != runs[1]).float().mean() < 2e-3


@pytest.mark.parametrize("cls", [fastopt.MetaBalance, fastopt.GradVac])
@pytest.mark.parametrize("constants", [1, 2], ids=["the first", "all but the last"])
def test_a_constant_loss_on_the_cpu_does_not_put_the_scale_there(cls, constants):
    runs = []
    for device, backend in (("cuda", "triton"), ("cpu", "reference")):
        params = clones(param.to(device) for param in parameters(SHAPES))
        scaler = torch.amp.GradScaler(device, init_scale=256.0)
        method = build(cls, params, 3, scaler=scaler, backend=backend)
        losses = losses_for(params, [[param.detach().cos() * k for param in params] for k in (1, -2, 3)])
        method.backward([torch.zeros(())] * constants + losses[constants:])
        method.merge()
        scaler.step(torch.optim.SGD(params, lr=0.1))
        scaler.update()
        runs.append([param.cpu() for param in params])
    assert_close(*runs)


@pytest.mark.parametrize("cls", [fastopt.MetaBalance, fastopt.GradVac, fastopt.SecondOrderOptimizer])
def test_a_first_merge_or_update_in_inference_mode_spoils_no_later_one(cls):
    runs = []
    for first_mode in (torch.inference_mode, torch.no_grad):
        model = mlp().cpu()
        is_second_order, params = cls is fastopt.SecondOrderOptimizer, list(model.parameters())
        optimizer = build_second_order(model) if is_second_order else build(cls, params, 2)
        model.cuda()
        for step, mode in enumerate((first_mode, torch.no_grad, torch.no_grad)):
            if is_second_order:
                closure_for(optimizer, *batch(step))()
            else:
                optimizer.zero_grad()
                optimizer.backward(list(model(batch(step)[0]).square().mean(0)[:2]))
            with mode():
                optimizer.step() if is_second_order else optimizer.merge()
            optimizer.load_state_dict(optimizer.state_dict())
        runs.append([params, [param.grad for param in params]])
    assert_same(*runs)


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


def test_kfac_and_upgrad_wait_only_to_invert():
    optimizer, params = fastopt.KFAC(mlp(), curvature_interval=2, inverse_interval=4), parameters(SHAPES)
    method, x = fastopt.UPGrad(params, 2), batch(0)[0]
    for step in range(4):
        with no_synchronisation() if step else contextlib.nullcontext():
            optimizer.zero_grad()
            optimizer.model(x).square().mean().backward()
            optimizer.step()
            method.backward(losses_for(params, [params, [-param.cos() for param in params]]))
            method.merge()
            shown = [method.last_merge.norms, method.last_merge.cosines, method.last_merge.weights]
    assert all(each.is_cuda for each in shown) and optimizer.state[optimizer.model[0].weight]["has_inverses"]
