"""Loops in which KFAC could become AdamW, or worse, without saying so."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import fastopt
from tests.matrix.kfac.support import build, fit, loss_of, mlp, rows
from tests.support import DEVICE, assert_close, assert_same, randn


def input_factor_of(*batches):
    x = torch.cat(batches).detach()
    return x.T @ x / x.square().sum(0).mean()


@pytest.mark.parametrize("trainable", [False, True], ids=["a teacher", "fast weights"])
def test_passes_through_functional_call_leave_the_measurements_alone(trainable):
    def backward(model, step):
        lent = {name: param.detach().clone().requires_grad_(trainable) for name, param in model.named_parameters()}
        functional_call(model, lent, rows(99))
        loss = loss_of(model, rows(step))
        functional_call(model, lent, rows(99))
        loss.backward()

    assert_same(fit(build(mlp()), range(4), backward), fit(build(mlp()), range(4)))


@pytest.mark.parametrize("change", ["replaced", "appended"])
def test_a_module_that_changes_while_the_groups_do_not_is_followed(change):
    optimizer, layer = build(mlp(), factor_decay=0.0, lr=0.0), nn.Linear(5 if change == "replaced" else 3, 3).to(DEVICE)
    fit(optimizer, [0])
    if change == "replaced":
        layer.weight, layer.bias, optimizer.model[2] = optimizer.model[2].weight, None, layer
    else:
        optimizer.add_param_group({"params": layer.parameters()})
        optimizer.model.append(layer)
    fit(optimizer, [1, 2])
    assert_close(optimizer.state[layer.weight]["input_factor0"], input_factor_of(optimizer.model[:-1](rows(2))))


def test_every_task_is_summed_under_reentrant_checkpointing():
    method, batches = fastopt.UPGrad(optimizer := build(mlp()), 2), [rows(k).requires_grad_() for k in (0, 1)]
    method.backward([checkpoint(optimizer.model, x, use_reentrant=True).square().mean() for x in batches])
    method.step()
    assert_close(optimizer.state[optimizer.model[0].weight]["input_factor0"], input_factor_of(*batches))


def test_a_dropped_batch_of_nans_from_autograd_grad_spoils_nothing():
    def backward(model, step):
        for x in (rows(step) * torch.nan, rows(step)):
            for param, grad in zip(params := list(model.parameters()), torch.autograd.grad(loss_of(model, x), params)):
                param.grad = grad

    assert_same(fit(build(mlp()), range(3), backward), fit(build(mlp()), range(3)))


def test_state_that_is_moved_away_between_steps_is_freed(backend):
    optimizer = build(mlp(), backend=backend)
    fit(optimizer, [0])
    state = optimizer.state[optimizer.model[0].weight]
    originals = [weakref.ref(value) for value in state.values() if torch.is_tensor(value) and value.dim()]
    state.update({key: value.clone() for key, value in state.items() if torch.is_tensor(value)})
    gc.collect()
    assert not any(original() is not None for original in originals)
    assert_same(fit(optimizer, [1]), fit(build(mlp(), backend=backend), range(2)))


def test_sums_that_are_never_usable_are_warned_of():
    """The layer's output does not matter to the loss, and its gradient comes from a penalty."""

    def backward(model, step):
        (0 * loss_of(model, rows(step)) + model[0].weight.square().sum()).backward()

    with pytest.warns(UserWarning, match=r"no curvature for the layers \['0'\]"):
        fit(build(mlp()), range(7), backward)


def test_preconditioning_nothing_is_warned_of():
    with pytest.warns(UserWarning, match="preconditions none"):
        fit(build(mlp(), skip_layers=[nn.Linear]), [0])


def test_skipped_steps_at_the_start_do_not_use_up_the_warning():
    model = mlp()
    optimizer = build(model, curvature_interval=1, skip_nonfinite=True)
    fit(optimizer, range(4), lambda model, step: (loss_of(model, rows(step)) * torch.inf).backward())
    fit(optimizer, range(2))
    with pytest.warns(UserWarning, match="no curvature"):
        fit(optimizer, range(3), lambda model, step: sum(p.square().sum() for p in model.parameters()).backward())


def lora(width):
    model = nn.Sequential(nn.Linear(width, 2, bias=False), nn.Linear(2, width, bias=False))
    nn.init.zeros_(model[1].weight)
    return model


def test_loras_first_layer_is_known_to_have_been_called_and_its_large_factors_are_warned_of():
    fit(optimizer := build(lora(4).to(DEVICE)), [0])
    assert "called, but no inverses yet" in optimizer.summary() and "not yet called" not in optimizer.summary()
    with torch.device("meta"), pytest.warns(UserWarning, match="268 MB, which is 2,048 times AdamW's"):
        build(lora(4096))


def first_step(model, x, target, dtype=None, **options):
    model = copy.deepcopy(model)
    optimizer, start = fastopt.KFAC(model, weight_decay=0, **options), model.weight.detach().clone()
    with torch.autocast(DEVICE.type, dtype, enabled=dtype is not None):
        output = model(x)
    (output.float() - target).square().mean().backward()
    optimizer.step()
    return (model.weight.detach() - start).flatten(), optimizer.state[model.weight]


@pytest.mark.parametrize(
    ("dtype", "inputs", "outputs", "count"),
    [(torch.bfloat16, 192, 192, 4), (torch.bfloat16, 256, 128, 32), (torch.bfloat16, 512, 8, 4),
     (torch.bfloat16, 128, 128, 1), (torch.float16, 256, 256, 4)],
)  # fmt: skip
def test_a_16_bit_gradients_rounding_does_not_take_over_with_few_rows(dtype, inputs, outputs, count):
    problem = nn.Linear(inputs, outputs, bias=False).to(DEVICE), randn(count, inputs).relu(), randn(count, outputs)
    model, x, target = problem
    exact, _ = first_step(copy.deepcopy(model).double(), x.double(), target.double())
    assert torch.cosine_similarity(first_step(*problem, dtype)[0], exact.float(), 0) > 0.93


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(None, {"moments": "8bit"}), (torch.bfloat16, {"orthogonalize": True})],
    ids=["8 bits", "Muon"],
)
def test_nor_does_a_moments_rounding_or_what_muons_iteration_makes_of_it(dtype, options):
    problem = nn.Linear(256, 256, bias=False).to(DEVICE), randn(32, 256), randn(32, 256, seed=1)
    model, x, target = problem
    exactly = options | {"moments": "float32", "backend": "reference"}
    exact, _ = first_step(copy.deepcopy(model).double(), x.double(), target.double(), **exactly)
    assert torch.cosine_similarity(first_step(*problem, dtype, **options)[0], exact.float(), 0) > 0.9


def test_the_users_damping_returns_once_the_moment_has_directions_that_the_factors_lack():
    model = nn.Linear(256, 256, bias=False).to(DEVICE)
    optimizer, has_its_damping = fastopt.KFAC(model, moments="8bit"), []
    for step in range(11):
        optimizer.zero_grad()
        (model(randn(8, 256, seed=step)) - randn(8, 256, seed=20 + step)).square().mean().backward()
        optimizer.step()
        largest = torch.linalg.eigvalsh(optimizer.state[model.weight]["input_inverse0"])[-1]
        has_its_damping.append(bool(largest > 9.9))  # 1 / δ, for a direction that the factor has not seen
    assert has_its_damping == [False] * 10 + [True]


@pytest.mark.parametrize(("dtype", "count"), [(None, 4), (torch.bfloat16, 512)], ids=["float32", "many rows"])
def test_otherwise_the_damping_is_the_users(dtype, count):
    x = randn(count, 96) * torch.logspace(-2, 1, 96, device=DEVICE)
    _, state = first_step(nn.Linear(96, 96, bias=False).to(DEVICE), x, randn(count, 96), dtype)
    identity = torch.eye(96, device=DEVICE)
    assert_close(state["input_inverse0"] @ (state["input_factor0"] + 0.1 * identity), identity, 1e-3)
