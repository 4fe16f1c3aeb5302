"""Launches, waits and memory on any machine; and bytes, where a simulator of the compiled code counts them."""

import copy

import pytest
import torch
from torch import nn

import fastopt
from bench import models
from bench.counts import count, peak_bytes
from bench.merges import GivenGradients
from tests.multi_task.support import build as build_method
from tests.multi_task.support import losses_for
from tests.support import (
    DEVICE,
    ELEMENTWISE,
    SIMULATED,
    assert_same,
    clips_by_default,
    each,
    give_gradients,
    moments_for,
    parameters,
    train,
)
from tests.torchsso.support import EVERYTHING, batch, build, closure_for

pytestmark = pytest.mark.kernel
needs_simulator = pytest.mark.skipif(not SIMULATED, reason="needs the ptxsim plugin, which counts bytes")


def launches_of(cls, max_grad_norm=None, **_):
    """The upload, the scalars and one sweep; and a further sweep with its sum for each kind of norm."""
    return 3 + 2 * cls._algorithm.needs_norms + 2 * (clips_by_default(cls) or max_grad_norm is not None)


def test_the_launch_counts_are_the_published_ones(launches):
    published = {fastopt.AdamW: 3, fastopt.RAdam: 3, fastopt.RangerLars: 5, fastopt.Lamb: 7}
    for cls, expected in published.items():
        launches.clear()
        train(cls(params := parameters(), backend="triton"), params, 1)
        assert launches_of(cls) == 1 + len(launches) == expected


@each(ELEMENTWISE)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("moments", ["float32", "8bit"])
def test_a_step_is_a_few_launches_and_no_wait_or_copy(cls, layout, moments):
    params = [nn.Parameter(p.detach().contiguous(memory_format=layout)) for p in parameters([(32, 32, 2, 2)] * 3)]
    optimizer = cls(
        [{"params": [p]} for p in params], moments=moments_for(cls, moments), fused_amp=True, backend="triton"
    )
    optimizer.grad_scale, optimizer.found_inf = torch.tensor([2.0, 0.0], device=DEVICE)
    for lr in (0.1, 0.2):
        for param, group in zip(params, optimizer.param_groups):
            param.grad, group["lr"] = torch.ones_like(param), lr
        cost = count(optimizer.step)
    assert (cost.launches, cost.reads) == (launches_of(cls), 0)
    assert peak_bytes(optimizer.step) < params[0].nbytes


@each(ELEMENTWISE)
def test_clipping_adds_two_launches_and_the_average_none(cls):
    options = {"max_grad_norm": 1.0, "skip_nonfinite": True, "ema_decay": 0.9}
    train(optimizer := cls(params := parameters(), **options, backend="triton"), params, 1)
    cost = count(optimizer.step)
    assert (cost.launches, cost.reads) == (7 if cls._algorithm.needs_norms else 5, 0)


@each(ELEMENTWISE)
def test_a_warmed_up_step_with_a_tensor_rate_can_be_replayed(cls, monkeypatch):
    """What a CUDA graph does: issue the same launches with the same arguments, and nothing else."""
    from fastopt.kernels import runtime

    runs = []
    for replays in (True, False):
        params, lr = parameters(), torch.tensor(0.1, device=DEVICE)
        optimizer = cls(params, lr=lr, backend="triton")
        train(optimizer, params, 1)
        captured, launch = [], runtime.Launch.__call__
        with monkeypatch.context() as patch:
            if replays:
                patch.setattr(runtime.Launch, "__call__", lambda *call, captured=captured: captured.append(call))
                optimizer.step()
                optimizer._planner.is_captured = True
        saved = copy.deepcopy(optimizer.state_dict())
        for step in range(7):
            lr.mul_(0.9)
            for param in params:
                param.grad.mul_(-0.8).add_(0.1)
            if step == 2:
                optimizer.load_state_dict(saved)
            if step == 4 or not replays:
                optimizer.step()
            else:
                for call in captured:
                    launch(*call)
        runs.append([params, optimizer.state_dict()])
    assert_same(*runs)


@pytest.mark.parametrize("cls", [fastopt.MetaBalance, fastopt.GradVac, fastopt.UPGrad])
def test_a_small_merge_is_five_launches_and_no_wait_or_copy(cls):
    params = parameters([(2000,)] * 4)
    method = build_method(cls, [{"params": [param]} for param in params[:3]], 3, backend="triton")
    costs = []
    for measure in (count, count, peak_bytes):
        for param in params:
            param.grad = None
        method.backward(losses_for(params, [params, [params[0], None, None, params[3]], params]))
        costs.append(measure(method.merge))
    assert (costs[1].launches, costs[1].reads) == (5, 0)
    assert costs[2] < 1.1 * sum(param.nbytes for param in params)


@pytest.mark.parametrize(("shape", "per_layer"), [("Diag", 0), ("Kron", 6)])
def test_a_second_order_update_is_few_launches_and_waits_only_to_invert(shape, per_layer):
    widths = [4, 5, 6, 7, 8, 3]
    model = nn.Sequential(*map(nn.Linear, widths, widths[1:])).to(DEVICE)
    optimizer = build(model, shape=shape, curvature_interval=2, inverse_interval=4, **EVERYTHING, backend="triton")
    costs = []
    for seed in range(5):
        closure_for(optimizer, *batch(seed))()
        costs.append(count(optimizer.step))
    assert [cost.reads for cost in costs] == [1, 0, 0, 0, int(shape == "Kron")]
    assert costs[3].launches <= 12 + per_layer * len(model)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_kfac_update_is_nine_launches_and_two_a_layer_and_waits_only_to_invert(layout):
    model = nn.Sequential(*(nn.Conv2d(2, 2, 2) for _ in range(3))).to(DEVICE, memory_format=layout)
    optimizer, costs = fastopt.KFAC(model, curvature_interval=2, inverse_interval=4, backend="triton"), []
    for seed in range(5):
        optimizer.zero_grad()
        model(batch(seed, shape=(2, 4, 4))[0]).mean().backward()
        costs.append(count(optimizer.step))
    assert [cost.reads for cost in costs] == [1, 0, 0, 0, 1]
    assert costs[3].launches == 9 + 2 * len(model)


@needs_simulator
@pytest.mark.parametrize(
    ("cls", "options", "dtype", "expected"),
    [
        (fastopt.RAdam, {}, torch.float32, [28, 28]),
        (fastopt.AdamW, {}, torch.float32, [28, 28]),
        (fastopt.AdamW, {"amsgrad": True}, torch.float32, [36, 36]),
        (fastopt.AdamW, {}, torch.bfloat16, [26, 26]),
        (fastopt.AdamW, {"max_grad_norm": 1.0}, torch.float32, [32, 32]),
        (fastopt.AdamW, {"max_grad_norm": 1.0, "ema_decay": 0.9}, torch.float32, [40, 40]),
        (fastopt.Lamb, {"ema_decay": 0.9}, torch.bfloat16, [48, 48]),
        (fastopt.Lamb, {}, torch.float32, [44, 44]),
        (fastopt.Lamb, {"max_grad_norm": None}, torch.float32, [40, 40]),
        (fastopt.Lamb, {"caution": True}, torch.float32, [48, 48]),
        (fastopt.RangerLars, {"k": 3}, torch.float32, [40, 48]),
        (fastopt.RAdam, {}, torch.bfloat16, [26, 26]),
        (fastopt.Lamb, {}, torch.bfloat16, [40, 40]),
        (fastopt.RangerLars, {"k": 3}, torch.float16, [38, 46]),
    ],
)
def test_bytes_per_element_of_a_step(cls, options, dtype, expected):
    from ptxsim.meter import measure

    params = parameters(models.resnet50()[:45], dtype)
    optimizer = cls(params, **options, backend="triton")
    train(optimizer, params, 1)
    for step, target in enumerate(expected):
        give_gradients(params, step)
        cost = measure(optimizer.step)
        assert target <= cost.bytes / sum(map(torch.numel, params)) <= 1.01 * target
        assert cost.launches <= launches_of(cls, **options) and not cost.scalar_reads
        # Beside float32 state, 16-bit tensors move in 8-byte accesses, which test_machine_code.py holds them to.
        assert cost.wide_share > (0.99 if dtype == torch.float32 else 0.6)


@needs_simulator
@pytest.mark.parametrize(
    ("cls", "compensate", "dtype", "expected"),
    [
        (fastopt.AdamW, True, torch.float32, 16.5),
        (fastopt.Lamb, True, torch.float32, 26.75),
        (fastopt.RangerLars, True, torch.float32, 22.75),
        (fastopt.AdamW, True, torch.bfloat16, 14.5),
        (fastopt.RAdam, True, torch.bfloat16, 14.5),
        (fastopt.Lamb, True, torch.bfloat16, 22.75),
        (fastopt.RangerLars, True, torch.bfloat16, 20.75),
        (fastopt.AdamW, "stochastic", torch.bfloat16, 10.5),
        (fastopt.Lamb, "stochastic", torch.bfloat16, 16.75),
    ],
)
def test_bytes_per_element_with_8_bit_moments(cls, compensate, dtype, expected):
    from ptxsim.meter import measure

    params = parameters([(512, 512), (64, 64, 3, 3)], dtype)
    optimizer = cls(params, moments="8bit", compensate=compensate, backend="triton")
    train(optimizer, params, 1)
    cost = measure(optimizer.step)
    assert expected <= cost.bytes / sum(map(torch.numel, params)) <= 1.01 * expected
    assert cost.launches <= launches_of(cls) and not cost.scalar_reads


@needs_simulator
@pytest.mark.parametrize("cls", [fastopt.MetaBalance, fastopt.GradVac, fastopt.UPGrad])
@pytest.mark.parametrize(("tasks", "reaching"), [(2, 2), (4, 4), (8, 8), (8, 3)])
def test_bytes_per_element_of_a_merge(cls, tasks, reaching):
    from ptxsim.meter import measure

    params = parameters(models.resnet50()[:45])
    method = build_method(cls, params, tasks, backend="triton")
    for _ in range(2):
        method.zero_grad()
        method.backward(losses_for(params, [params] * reaching) + [torch.zeros(())] * (tasks - reaching))
        cost = measure(method.merge)
    assert 8 * reaching + 4 <= cost.bytes / sum(map(torch.numel, params)) <= 1.03 * (8 * reaching + 4)
    assert cost.wide_share > 0.98 and cost.launches <= 6


@pytest.mark.parametrize("itemsize", [4, 2])
@pytest.mark.parametrize("cls", [fastopt.Lamb, fastopt.MetaBalance, fastopt.GradVac])
def test_a_program_that_only_reads_reads_64_kb_of_a_large_model(cls, itemsize, monkeypatch, launches):
    from fastopt.kernels import runtime

    dtype, tasks = torch.float32 if itemsize == 4 else torch.bfloat16, 1 if cls is fastopt.Lamb else 2
    (param,), programs = [nn.Parameter(torch.zeros(25_000_000, dtype=dtype, device=DEVICE))], []
    optimizer = cls([param], backend="triton") if tasks == 1 else build_method(cls, [param], 2, backend="triton")
    param.grad = param.detach()
    if tasks > 1:
        optimizer.backward([param.sum(), param.sum()])
    monkeypatch.setattr(
        runtime.Launch, "__call__", lambda own, *_: programs.append((own.kernel.__name__, own._grid[0]))
    )
    optimizer.step()
    launches += [name for name, _ in programs]
    (readers,) = {each for name, each in programs if name in ("gradient_norm", "_statistics")}
    assert 512 <= readers <= 1 + tasks * param.nbytes / 65536


@pytest.mark.parametrize("model", ["ResNet-50", "GPT-2"])
@pytest.mark.parametrize(("cls", "tasks"), [(fastopt.MetaBalance, 4), (fastopt.GradVac, 2), (fastopt.UPGrad, 8)])
def test_no_program_adds_more_than_4096_of_a_merges_partial_sums(cls, tasks, model, monkeypatch, launches):
    from fastopt.kernels import runtime

    def most_terms(own, *_):
        launches.append(own.kernel.__name__)
        if own.kernel.__name__ == "_add_partials":
            _, bounds, _, entries, *_ = own._arguments
            terms.append(int(bounds.diff().max()) * own._constants["PARTS"] * -(-entries // own._grid[1]))

    # No kernel runs, nothing is copied, and memory that is never touched costs nothing.
    monkeypatch.setattr("fastopt.compat.tensors.is_held_elsewhere", lambda tensor: False)
    params, terms = [nn.Parameter(torch.empty(shape, device=DEVICE)) for shape in models.MODELS[model]()], []
    method = build_method(cls, params, tasks, backend="triton")
    method.backward([GivenGradients.apply([param.detach() for param in params], *params) for _ in range(tasks)])
    monkeypatch.setattr(runtime.Launch, "__call__", most_terms)
    method.merge()
    assert 0 < max(terms) <= 4096


@needs_simulator
@pytest.mark.parametrize(("dtype", "expected"), [(torch.float32, 32), (torch.bfloat16, 28)], ids=str)
def test_bytes_per_element_of_muons_sweeps(dtype, expected):
    from ptxsim.meter import measure

    train(optimizer := fastopt.Muon(params := parameters([(8, 16384)] * 2, dtype), backend="triton"), params, 1)
    moved = sum(launch.bytes_read + launch.bytes_written for launch in measure(optimizer.step).kernels)
    assert expected <= moved / sum(map(torch.numel, params)) <= 1.01 * expected
