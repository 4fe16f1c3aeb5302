"""What KFAC has from the first-order engine: clipping, skipping, the average, the formats, and AdamW's checkpoints."""

import copy
import math

import pytest
import torch
from torch import nn

import fastopt
from bench.counts import count
from tests.matrix.kfac.support import build, fit, loss_of, mlp, rows
from tests.matrix.support import assert_near, error_of, orthogonalised
from tests.support import DEVICE, assert_close, assert_same, exact, snapshot, through_disk
from tests.torchsso.support import build as build_second_order

both_steps = pytest.mark.parametrize("orthogonalize", [False, True], ids=["grafted", "orthogonal"])


@both_steps
def test_clipping_and_the_average_equal_separate_calls(orthogonalize, backend):
    optimizer = build(
        mlp(), orthogonalize=orthogonalize, max_grad_norm=0.1, ema_decay=0.75, ema_warmup=False, backend=backend
    )
    plain, averages = build(mlp(), orthogonalize=orthogonalize, backend=backend), None

    def clipped(model, step):
        loss_of(model, rows(step)).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1

    for step in range(4):
        weights = fit(plain, [step], clipped)
        averages = [old.lerp(new, 0.25) for old, new in zip(averages or weights, weights)]
    tolerance = 2e-4 if orthogonalize and backend == "triton" else 1e-6
    assert_close(fit(optimizer, range(4)), weights, tolerance)
    with optimizer.using_ema_weights():
        assert_close(fit(optimizer, []), averages, tolerance)


@both_steps
@pytest.mark.parametrize("how", ["skip_nonfinite", "fused_amp"])
def test_skipped_steps_change_nothing_and_only_those_that_refresh_wait(how, orthogonalize, backend):
    """Bad batches fall on updates that measure, that invert and that do neither, also several in a row."""
    options = {"orthogonalize": orthogonalize, "curvature_interval": 3, "inverse_interval": 4, "backend": backend}
    dtype = torch.float16 if how == "fused_amp" else torch.float32
    optimizer, expected = (build(mlp(dtype), **options, **{how: True}) for _ in range(2))
    scaler, waits = torch.amp.GradScaler(DEVICE.type, 1.0, backoff_factor=1 - 1e-9, enabled=how == "fused_amp"), []
    for step in [None, 0, None, 1, 2, None, None, 3, None, 4, 5, None, 6]:
        optimizer.model.zero_grad()
        scaler.scale(loss_of(optimizer.model, rows(step or 0)) * (math.inf if step is None else 1)).backward()
        waits.append(count(lambda: scaler.step(optimizer)).reads)
        scaler.update()
    fit(expected, range(7))
    assert_same(snapshot(optimizer), snapshot(expected))
    assert backend != "triton" or waits == [1, 1, 0, 0, 1, 1, 1, 1, 1, 1, 0, 1, 1]


def wide(dtype):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3)).to(DEVICE, dtype)


def on_many_rows(model, step):
    loss_of(model, rows(step, (256, 64))).backward()


@both_steps
@pytest.mark.parametrize("compensate", [True, "stochastic"])
def test_the_small_formats_stay_near_float32_and_resume_exactly(orthogonalize, compensate, backend):
    options = {"orthogonalize": orthogonalize, "moments": "8bit", "compensate": compensate, "backend": backend}
    optimizer, resumed = (build(wide(torch.bfloat16), **options) for _ in range(2))
    fit(optimizer, range(2), on_many_rows)
    resumed.model.load_state_dict(optimizer.model.state_dict())
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    assert_same(fit(resumed, range(2, 4), on_many_rows), fit(optimizer, range(2, 4), on_many_rows))

    weight, start = optimizer.model[0].weight, wide(torch.bfloat16).float()
    assert any(key.endswith("_codes") for key in optimizer.state[weight])
    first = start[0].weight.detach().clone()
    single = fit(build(start, orthogonalize=orthogonalize), range(4), on_many_rows)[0]
    assert error_of(exact(optimizer, weight) - first, (single - first).double()) < 0.2


@pytest.mark.kernel
def test_with_8_bits_both_backends_step_by_the_moments_as_stored():
    runs = [
        fit(build(wide(torch.float32), moments="8bit", backend=b), [0], on_many_rows) for b in ("triton", "reference")
    ]
    assert_close(*runs, 2e-5)


@pytest.mark.parametrize("make", [build, build_second_order], ids=["KFAC", "SecondOrderOptimizer"])
def test_float32_weights_go_in_and_out(make):
    optimizer, single = make(mlp(torch.bfloat16), lr=1e-5), mlp()
    optimizer.load_float32_state_dict(optimizer.model, single.state_dict())
    assert_same(optimizer.float32_state_dict(optimizer.model), single.state_dict())
    fit(optimizer, [0])
    exported = optimizer.float32_state_dict(optimizer.model)["0.weight"]
    assert 0 < (exported - single[0].weight).abs().max() < 1e-4
    assert_same(exported, exact(optimizer, optimizer.model[0].weight))


@both_steps
@pytest.mark.parametrize("source", [torch.optim.AdamW, fastopt.AdamW])
def test_it_goes_on_from_adamws_checkpoint(source, orthogonalize):
    model = mlp()
    adamw = source(model.parameters(), lr=0.02, betas=(0.8, 0.9))
    adamw.model = model
    fit(adamw, range(3))
    optimizer = build(copy.deepcopy(model), orthogonalize=orthogonalize)
    optimizer.load_state_dict(through_disk(adamw.state_dict()))
    state = optimizer.state[optimizer.model[0].weight]
    assert_same(state["momentum_buffer" if orthogonalize else "exp_avg"], adamw.state[model[0].weight]["exp_avg"])
    assert ("exp_avg_sq" in state) != orthogonalize and "amsgrad" not in optimizer.param_groups[0]
    assert_close(fit(optimizer, [3])[1], fit(adamw, [3])[1])  # the bias
    assert state["has_inverses"]


def test_when_it_orthogonalises_the_named_output_layer_takes_adamws_step():
    class Classifier(nn.Sequential):
        def get_classifier(self):
            return self[2]

    optimizer = build(Classifier(*mlp()), orthogonalize=True)
    fit(optimizer, [0])
    hidden, head = (optimizer.state[optimizer.model[index].weight] for index in (0, 2))
    assert head.keys() == {"step", "exp_avg", "exp_avg_sq"} and "the output layer" in optimizer.summary()
    assert {key for key in hidden if "put_" not in key} == {"momentum_buffer", "has_inverses"}


def test_without_inverses_it_orthogonalises_the_momentum_and_zero_moves_nothing(backend):
    model = nn.Linear(40, 12, bias=False, device=DEVICE)
    optimizer = build(model, lr=1, weight_decay=0, orthogonalize=True, backend=backend)
    for grad in (torch.zeros_like(model.weight), rows(0, (12, 40))):
        nn.init.zeros_(model.weight).grad = grad
        optimizer.step()
        assert model.weight.any() == grad.any()
    x = orthogonalised(grad)
    assert_near(model.weight, -0.2 * x / x.square().mean().sqrt(), backend)
