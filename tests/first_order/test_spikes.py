"""Finite gradients whose squared norm float32 cannot hold."""

import math

import pytest
import torch
from torch import nn

import fastopt
from tests.multi_task.support import merged
from tests.support import ALGORITHMS, DEVICE, assert_close, assert_same, each, parameters, randn, snapshot, train

SHAPE = (96, 96)  # too large for the reference to add up in float64


def moved_by_a_spike(build, scale, dtype=torch.float32):
    """How a layer's first step moves it, if its gradient is that many times the loss's."""
    torch.manual_seed(0)
    layer = nn.Linear(*SHAPE, bias=False).to(DEVICE, dtype)
    optimizer, start = build(layer), layer.weight.detach().clone()
    layer(randn(256, SHAPE[1], seed=1).to(dtype)).mul(randn(256, SHAPE[0], seed=2).to(dtype)).mean(0).sum().backward()
    layer.weight.grad *= scale / layer.weight.grad.std()
    optimizer.step()
    return layer.weight.detach() - start


@pytest.mark.parametrize(
    ("build", "scale"),
    [
        (lambda layer, **options: fastopt.Muon(layer.parameters(), **options), 1e20),
        (lambda layer, **options: fastopt.Muon(layer.parameters(), **options), 1e36),
        (lambda layer, **options: fastopt.KFAC(layer, orthogonalize=True, **options), 1e20),
        (fastopt.KFAC, 3e18),  # beyond that v overflows, as in AdamW
    ],
    ids=["Muon", "Muon at 1e36", "orthogonal KFAC", "KFAC"],
)
def test_a_matrix_takes_the_step_that_it_would_at_any_scale(build, scale, backend):
    usual, spike = (moved_by_a_spike(lambda layer: build(layer, backend=backend), each) for each in (1.0, scale))
    assert (spike - usual).norm() < (0.02 if backend == "triton" else 1e-3) * usual.norm()


@each(ALGORITHMS)
def test_a_spike_is_clipped_as_any_gradient_is(cls, backend):
    runs = []
    for scale in (1.0, 2.0**70):
        params = parameters([SHAPE])
        train(optimizer := cls(params, lr=0.1, max_grad_norm=1.0, backend=backend), params, 1, scale=scale)
        assert optimizer.grad_norm.item() == pytest.approx(params[0].grad.double().norm().item(), rel=1e-6)
        runs.append(params)
    assert_close(*runs, 2e-4)


@pytest.mark.parametrize("earlier_steps", [0, 1, 2, 3], ids=["inverts", "plain", "measures", "only inverts"])
@pytest.mark.parametrize("orthogonalize", [False, True])
def test_a_step_that_is_skipped_for_a_spike_changes_no_state(earlier_steps, orthogonalize, backend):
    layer = nn.Linear(8, 8).to(DEVICE)
    intervals = {"curvature_interval": 2, "inverse_interval": 3}
    optimizer = fastopt.KFAC(layer, **intervals, skip_nonfinite=True, orthogonalize=orthogonalize, backend=backend)
    for step in range(earlier_steps + 1):
        before = snapshot(optimizer)
        optimizer.zero_grad()
        layer(randn(16, 8)).square().mean().backward()
        if step == earlier_steps:
            layer.bias.grad.fill_(1e20)
        optimizer.step()
    assert optimizer.grad_norm.item() == math.inf
    assert_same(snapshot(optimizer), before)


def test_float64_has_room_for_it():
    params = parameters([(4,)], torch.float64)
    start = params[0].detach().clone()
    train(fastopt.AdamW(params, lr=0.5, weight_decay=0, skip_nonfinite=True), params, 1, scale=1e30)
    assert_close(params[0].detach(), start - 0.5 * params[0].grad.sign())


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=pytest.mark.kernel)])
def test_lars_gives_a_spike_the_weights_norm(backend):
    def build(layer):
        return fastopt.SecondOrderOptimizer(
            layer, "Cov", {"Linear": "Diag"}, {"damping": 1.0}, lars=True, backend=backend
        )

    assert_close(moved_by_a_spike(build, 1e20), moved_by_a_spike(build, 1.0))


@pytest.mark.parametrize("cls", [fastopt.PCGrad, fastopt.UPGrad, fastopt.MetaBalance])
def test_a_merge_grows_with_its_gradients(cls, backend):
    merges = []
    for scale in (1.0, 2.0**70):
        params = parameters([SHAPE])
        grads = [[scale * randn(*SHAPE, seed=seed)] for seed in (1, 2)]
        merges.append(merged(cls(params, num_tasks=2, backend=backend), params, grads)[0] / scale)
    assert_close(*merges)
