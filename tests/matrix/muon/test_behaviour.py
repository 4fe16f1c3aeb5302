"""Muon's settings, checkpoints and costs. tests/first_order/ has what it shares with the other classes."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

import fastopt
from bench import models, muon
from bench.counts import count, kept_bytes
from tests.matrix.support import QUINTIC, error_of
from tests.support import DEVICE, assert_close, assert_same, clones, parameters, snapshot, through_disk, train

MATRICES = [(12, 20), (20, 12)]


@pytest.mark.parametrize(
    ("name", "value"),
    [("momentum", -0.1), ("momentum", 1.5), ("nesterov", "no"), ("ns_steps", 100), ("ns_steps", 2.5), ("adam_eps", -1),
     ("ns_coefficients", (1.0, 2.0)), ("ns_coefficients", [QUINTIC] * 4), ("ns_coefficients", (1, 2, float("nan"))),
     ("ns_coefficients", "polar"), ("adjust_lr_fn", "rms"), ("matrices", "stack"), ("use_muon", "False")],
)  # fmt: skip
def test_a_bad_setting_is_refused_wherever_it_is_set(name, value):
    params = parameters(MATRICES)
    with pytest.raises(ValueError, match=f"{name}.* must be"):
        fastopt.Muon([{"params": params, name: value}])
    train(optimizer := fastopt.Muon(params), params, 1)
    before, optimizer.param_groups[0][name] = clones(params), value
    with pytest.raises(ValueError, match=f"{name}.* must be"):
        optimizer.step()
    assert_same(params, before)


def test_coefficients_may_be_lists_arrays_or_tensors():
    numpy, runs = pytest.importorskip("numpy"), []
    for given in (QUINTIC, [list(QUINTIC)] * 5, numpy.array([QUINTIC] * 5), torch.tensor(QUINTIC, dtype=torch.float64)):
        optimizer = fastopt.Muon(params := parameters(MATRICES), ns_coefficients=given, ns_steps=numpy.int64(5))
        runs.append(train(optimizer, params, 1))
        optimizer.load_state_dict(through_disk(optimizer.state_dict()))
    assert_same(runs[1:], runs[:1] * 3)


def test_a_tensor_with_more_axes_needs_its_group_to_say_how_to_read_it():
    matrix, kernel = parameters([(4, 3), (4, 3, 2)])
    optimizer = fastopt.Muon([matrix])
    with pytest.raises(ValueError, match=r'shape \(4, 3, 2\).*"flatten".*"batch"'):
        optimizer.add_param_group({"params": [kernel]})
    optimizer.add_param_group({"params": [kernel.requires_grad_(False)]})
    assert len(optimizer.param_groups) == 2
    before = clones([matrix, kernel.requires_grad_()])
    with pytest.raises(ValueError, match='"flatten"'):
        train(optimizer, [matrix, kernel], 1)
    assert_same([matrix, kernel], before)


def test_a_complex_matrix_is_refused_and_a_complex_vector_takes_adamws_step():
    matrix, vector = parameters([(4, 3), (3,)], torch.complex64)
    with pytest.raises(TypeError, match="real matrices"):
        train(fastopt.Muon([matrix]), [matrix], 1)
    twins = clones([vector])
    expected = train(torch.optim.AdamW(twins, betas=(0.9, 0.95), weight_decay=0.1), twins, 2)
    assert_close(train(fastopt.Muon([vector]), [vector], 2), expected)


@pytest.mark.parametrize("moments", ["float32", "8bit"])
def test_a_group_that_changes_algorithm_starts_afresh_and_still_saves(moments, backend):
    params = parameters([(64, 64)])
    optimizer = fastopt.Muon(params, moments=moments, backend=backend)
    train(optimizer, params, 2)
    for use_muon in (False, True):
        optimizer.param_groups[0]["use_muon"], twins = use_muon, clones(params)
        fresh = fastopt.Muon([{"params": twins, "use_muon": use_muon}], moments=moments, backend=backend)
        train(optimizer, params, 2), train(fresh, twins, 2)
        assert_same(snapshot(optimizer), snapshot(fresh))
        optimizer.load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("order", [(torch.optim.Muon, fastopt.Muon), (fastopt.Muon, torch.optim.Muon)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_checkpoints_of_matrices_load_in_both_directions(order, dtype):
    params = parameters(MATRICES, dtype)
    source = order[0](params, lr=0.5, momentum=0.8, ns_steps=4, adjust_lr_fn="match_rms_adamw")
    start, twins = clones(train(source, params, 3)), clones(params)
    (receiver := order[1](twins)).load_state_dict(through_disk(source.state_dict(), params[0].device))
    train(source, params, 1, 3), train(receiver, twins, 1, 3)
    assert all(error_of(a - first, (b - first).double()) < 0.06 for a, b, first in zip(twins, params, start))


@pytest.mark.parametrize("steps", [0, 2])
def test_sgds_checkpoint_and_muons_are_refused_by_each_other(steps):
    params = parameters(MATRICES)
    sgd, optimizer = torch.optim.SGD(params, lr=0.1, momentum=0.9, nesterov=True), fastopt.Muon(params)
    train(sgd, params, steps), train(optimizer, params, steps)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"dampening.*another algorithm's"):
        optimizer.load_state_dict(sgd.state_dict())
    assert_same(snapshot(optimizer), before)
    wrapped_muon, wrapped_sgd = (fastopt.PCGrad(each, 2) for each in (optimizer, sgd))
    with pytest.raises(ValueError, match="another algorithm's"):
        wrapped_sgd.load_state_dict(wrapped_muon.state_dict())


def test_a_checkpoint_of_matrices_alone_is_a_copy_only_while_it_is_blank():
    optimizer = fastopt.Muon(params := parameters(MATRICES))
    blank = optimizer.state_dict()
    train(optimizer, params, 1)
    assert not blank["state"][0]["momentum_buffer"].any()
    assert optimizer.state_dict()["state"][0]["momentum_buffer"] is optimizer.state[params[0]]["momentum_buffer"]


def scheduled(make_scheduler, optimizers, params, steps, first=0, schedulers=None):
    schedulers = schedulers or [make_scheduler(optimizer) for optimizer in optimizers]
    for step in range(first, first + steps):
        train(optimizers[0], params, 1, step)
        for each in (*optimizers[1:], *schedulers):
            each.step()
    return schedulers


@pytest.mark.parametrize(
    "make_scheduler", [lambda each: OneCycleLR(each, 0.1, total_steps=9), lambda each: CyclicLR(each, 0.01, 0.1, 2)]
)
def test_a_scheduler_cycles_both_momenta_as_it_would_in_two_optimizers(make_scheduler):
    ours, theirs = parameters([(12, 20), (5,)]), parameters([(12, 20), (5,)])
    optimizer, original = fastopt.Muon(ours), torch.optim.Muon(theirs[:1])
    scheduled(make_scheduler, [optimizer], ours, 4)
    adamw = torch.optim.AdamW(theirs[1:], betas=(0.9, 0.95), weight_decay=0.1)
    scheduler, _ = scheduled(make_scheduler, [original, adamw], theirs, 4)
    assert_close([optimizer.state[ours[0]], ours[1]], [original.state[theirs[0]], theirs[1]])

    resumed = fastopt.Muon(twins := clones(theirs[:1]))
    (resumed_scheduler := make_scheduler(resumed)).load_state_dict(copy.deepcopy(scheduler.state_dict()))
    resumed.load_state_dict(original.state_dict())
    scheduled(None, [resumed], twins, 3, 4, [resumed_scheduler]), scheduled(None, [original], theirs, 3, 4, [scheduler])
    assert_close(resumed.state[twins[0]], original.state[theirs[0]])


@pytest.mark.parametrize(("options", "expected"), [({}, 10), ({"moments": "8bit", "compensate": "stochastic"}, 5.125)])
def test_bytes_of_a_bfloat16_matrixs_element(options, expected):
    optimizer = fastopt.Muon(params := parameters([(128, 256)], torch.bfloat16), **options)
    train(optimizer, params, 1)
    assert kept_bytes(optimizer) / params[0].numel() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("model", ["GPT-2", "Llama-3.2-1B"])
def test_a_models_matrices_take_few_launches_no_wait_and_less_arithmetic(model):
    pytest.importorskip("triton")
    ours, theirs = (muon.counted_step(cls, models.MATRICES[model]) for cls in (fastopt.Muon, torch.optim.Muon))
    assert 0.7 * theirs.operations < ours.operations <= 0.8 * theirs.operations and ours.waits == 0
    assert ours.launches <= (120 if model == "GPT-2" else theirs.launches / 3)


@pytest.mark.parametrize("shapes", [models.MATRICES["Llama-3-8B"], [(128, 1536, 4096)] * 2], ids=["8B", "experts"])
def test_a_step_of_a_large_model_takes_under_half_a_gigabyte(shapes):
    pytest.importorskip("triton")
    assert 100e6 < muon.counted_step(fastopt.Muon, shapes, matrices="batch").extra_bytes < 500e6


@pytest.mark.kernel
def test_launches_do_not_grow_with_the_matrices_of_a_shape_and_clipping_adds_two_a_batch():
    costs = []
    for layers, options in ((1, {}), (3, {"ema_decay": 0.9}), (3, {"max_grad_norm": 1.0})):
        params = [nn.Parameter(param.detach()) for param in parameters([(8, 4, 2, 2), (8,)] * layers)]
        for param in params[::2]:
            param.data = param.data.contiguous(memory_format=torch.channels_last)
        optimizer = fastopt.Muon([{"params": params, "matrices": "flatten"}], **options, backend="triton")
        for param in train(optimizer, params, 1):
            param.grad = torch.ones_like(param)
        costs.append(count(optimizer.step))
    assert costs[0].launches == costs[1].launches == costs[2].launches - 5  # one more adds the two batches' sums
    assert not any(cost.reads for cost in costs)


def test_a_scheduler_adds_no_key_that_a_new_optimizer_would_lack():
    used, new = (fastopt.Muon(parameters(MATRICES)) for _ in range(2))
    scheduled(lambda each: OneCycleLR(each, 0.1, total_steps=9), [used], used.param_groups[0]["params"], 2)
    OneCycleLR(new, 0.1, total_steps=9)
    assert used.param_groups[0].keys() == new.param_groups[0].keys()


def test_an_eps_in_a_group_with_adamws_step_is_adamws():
    params = [nn.Parameter(torch.zeros(2, 2, device=DEVICE)) for _ in range(2)]
    for param in params:
        param.grad = torch.ones_like(param)
    groups = [{"params": params[:1], "eps": 1.0}, {"params": params[1:], "eps": 1.0, "adam_eps": 3.0}]
    fastopt.Muon([group | {"use_muon": False} for group in groups], lr=1.0).step()
    assert [param[0, 0].item() for param in params] == pytest.approx([-0.5, -0.25])
