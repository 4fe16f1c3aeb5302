"""Checkpoints, changing models and refusals, and what both second-order classes promise about their hooks."""

import contextlib
import copy
import io
import itertools
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import fastopt
from fastopt.curvature import factorise
from tests.matrix.kfac.support import build, fit, loss_of, mlp, rows
from tests.support import DEVICE, assert_close, assert_same, runs_out_of_memory, scramble, snapshot, through_disk
from tests.torchsso.support import build as build_second_order

BOTH = pytest.mark.parametrize("make", [build, build_second_order], ids=["KFAC", "SecondOrderOptimizer"])


@pytest.mark.parametrize(("split", "dtype"), [(0, torch.float32), (1, torch.bfloat16), (2, torch.float32)])
@pytest.mark.parametrize("orthogonalize", [False, True])
def test_a_resumed_run_is_the_unbroken_run(split, dtype, orthogonalize, backend):
    options = {"orthogonalize": orthogonalize, "backend": backend}
    optimizer, resumed = build(mlp(dtype), damping=0.3, **options), build(mlp(dtype), **options)
    fit(optimizer, range(split))
    saved = through_disk([optimizer.model.state_dict(), optimizer.state_dict()])
    resumed.model.load_state_dict(saved[0])
    resumed.load_state_dict(saved[1])
    scramble(saved)
    for each in (optimizer, resumed):
        fit(each, range(split, 4))
    assert_same(snapshot(resumed), snapshot(optimizer))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_goes_on_alone(duplicate):
    optimizer = build(mlp())
    fit(optimizer, range(2))
    assert_same(fit(duplicate(optimizer), range(2, 5)), fit(optimizer, range(2, 5)))


def test_a_checkpoint_that_does_not_fit_changes_nothing():
    optimizer, adamw = build(mlp()), fastopt.AdamW(mlp().parameters())
    fit(optimizer, [0])
    before = snapshot(optimizer)
    others = [fastopt.RAdam(mlp().parameters()), torch.optim.AdamW(mlp().parameters(), amsgrad=True)]
    for foreign in (*others, build(mlp(), max_factor_size=3), build(mlp(), orthogonalize=True)):
        with pytest.raises(ValueError, match="cannot load this checkpoint"):
            optimizer.load_state_dict(foreign.state_dict())
    assert_same(snapshot(optimizer), before)
    with pytest.raises(ValueError, match=r"factor_decay.*another algorithm"):
        adamw.load_state_dict(optimizer.state_dict())


def test_groups_have_their_own_settings_and_may_be_added():
    model = mlp()
    optimizer = build(model, params=[{"params": model[0].parameters(), "damping": 1.0, "lr": 0.01}])
    optimizer.add_param_group({"params": model[2].parameters()})
    expected = fit(build(mlp(), damping=1.0, lr=0.01), [0])[:2] + fit(build(mlp()), [0])[2:]
    assert_same(fit(optimizer, [0]), expected)


def test_the_model_may_be_cast_frozen_or_lazy():
    optimizer = build(mlp())
    fit(optimizer, [0])
    optimizer.model.double()
    assert_close([param.float() for param in fit(optimizer, [1, 2])], fit(build(mlp()), range(3)))
    optimizer.model[0].requires_grad_(False)
    before = optimizer.model[0].weight.clone()
    assert_same(fit(optimizer, [3, 4])[0], before)
    lazy = build(nn.LazyLinear(3, device=DEVICE))
    fit(lazy, range(4))
    assert lazy.state[lazy.model.weight]["has_inverses"]


@BOTH
@pytest.mark.parametrize("then_save", [False, True])
def test_cleared_state_starts_afresh(make, then_save):
    optimizer = make(mlp(), curvature_interval=1, inverse_interval=1)
    fit(optimizer, range(2))
    optimizer.state.clear()
    if then_save:
        optimizer.state_dict()
    fresh = make(copy.deepcopy(optimizer.model), curvature_interval=1, inverse_interval=1)
    assert_same(fit(optimizer, [2]), fit(fresh, [2]))


@BOTH
def test_a_layer_that_is_pruned_to_a_new_shape_starts_afresh(make):
    model = nn.Linear(4, 5, bias=False, device=DEVICE)
    optimizer = make(model, curvature_interval=1, inverse_interval=1)
    fit(optimizer, [0])
    model.weight = optimizer.param_groups[0]["params"][0] = nn.Parameter(model.weight.detach()[:3].clone())
    fresh = make(copy.deepcopy(model), curvature_interval=1, inverse_interval=1)
    assert_same(fit(optimizer, [1]), fit(fresh, [1]))


@BOTH
def test_outside_training_the_model_is_as_if_it_had_no_hooks(make):
    optimizer, x, file = make(mlp()), rows(0), io.BytesIO()
    model = optimizer.model
    torch.save(model, file)
    assert b"fastopt" not in file.getvalue() and not copy.deepcopy(model)[0]._forward_hooks
    for exported in (torch.jit.script(model), torch.jit.trace(model, x), torch.export.export(model, (x,)).module()):
        assert_close(exported(x), mlp()(x))
    assert_same(fit(optimizer, [0]), fit(make(mlp()), [0]))


@BOTH
@pytest.mark.parametrize("earlier", ["another model", "this model", "a closed optimizer"])
def test_code_that_was_compiled_without_hooks_is_not_reused(make, earlier):
    torch.compiler.reset()
    model, other = (torch.compile(mlp(), backend="aot_eager") for _ in range(2))
    if earlier == "a closed optimizer":
        make(model).close()
    (other if earlier == "another model" else model)(rows(0))
    assert_close(fit(make(model), range(2)), fit(make(mlp()), range(2)))


@BOTH
def test_batched_backward_passes_work_and_are_not_captured(make):
    def backward(model, step):
        expected = torch.func.jacrev(model)(x := rows(99, (4,)))
        assert_close(torch.autograd.functional.jacobian(model, x, create_graph=make is build, vectorize=True), expected)
        output, seeds = model(x), torch.eye(3, device=DEVICE)
        grads = torch.autograd.grad(output, model[0].weight, seeds, retain_graph=True, is_grads_batched=True)
        assert_close(torch.vmap(lambda seed: torch.autograd.grad(output, model[0].weight, seed))(seeds), grads)
        loss_of(model, rows(step)).backward()

    assert_same(fit(make(mlp()), range(2), backward), fit(make(mlp()), range(2)))


def test_a_layer_takes_adamws_step_while_it_is_pruned_and_resumes():
    optimizer, resumed = build(mlp()), mlp()
    fit(optimizer, [0])
    for model in (optimizer.model, resumed):
        prune.identity(model[2], "weight")
    resumed.load_state_dict(optimizer.model.state_dict())
    (resumed := build(resumed)).load_state_dict(optimizer.state_dict())
    assert_same(fit(optimizer, range(1, 4)), fit(resumed, range(1, 4)))

    prune.remove(resumed.model[2], "weight")
    before = resumed.state[resumed.model[2].weight]["input_factor0"]
    fit(resumed, range(4, 7))
    assert not torch.equal(resumed.state[resumed.model[2].weight]["input_factor0"], before)


def test_a_layer_that_was_frozen_before_its_first_gradient_is_saved_whole():
    optimizer, resumed = build(mlp()), build(mlp())
    fit(optimizer, [0], lambda model, step: model[0](rows(step)).mean().backward())
    optimizer.model[2].requires_grad_(False)
    resumed.load_state_dict(optimizer.state_dict())
    assert_same(resumed.state_dict(), optimizer.state_dict())


def test_a_new_curvature_interval_holds_at_once():
    optimizer = build(mlp())
    fit(optimizer, [0])
    optimizer.curvature_interval = 1
    assert_same(fit(optimizer, range(1, 4)), fit(build(mlp(), curvature_interval=1), range(4)))


@BOTH
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:These layers get no curvature")
def test_a_padded_transformer_can_be_validated(make):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).to(DEVICE).eval()
    x, padding = rows(0, (3, 5, 8)), (torch.arange(5) >= torch.tensor([[5], [3], [2]])).to(DEVICE)
    with torch.no_grad():
        expected, optimizer = model(x, src_key_padding_mask=padding), make(model)
        assert_close(optimizer.model(x, src_key_padding_mask=padding), expected, 1e-5)


@BOTH
def test_a_step_that_is_tried_again_is_the_unbroken_one_or_is_refused(make):
    expected, outcomes = fit(make(mlp()), [0]), set()
    for n in itertools.count(1, 2):
        optimizer = make(mlp())
        loss_of(optimizer.model, rows(0)).backward()
        if not runs_out_of_memory(optimizer.step, n):
            break
        try:
            optimizer.step()
        except RuntimeError as error:
            outcomes.add("zero_grad" in str(error))
        else:
            assert_same(fit(optimizer, []), expected)
            outcomes.add("repeated")
    assert outcomes == {True, "repeated"}


@BOTH
def test_a_step_whose_hook_failed_is_not_taken_twice(make):
    optimizer = make(mlp())
    with optimizer.register_step_post_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        fit(optimizer, [0])
    with pytest.raises(RuntimeError, match="interrupted"):
        optimizer.step()
    assert_same(fit(optimizer, [1]), fit(make(mlp()), [0, 1]))


def test_a_singular_factor_is_retried_and_then_warned_of(monkeypatch):
    def one_row(model, step):
        loss_of(model, rows(step, (1, 4))).backward()

    optimizer = build(mlp(), damping=0.0)
    assert all(param.isfinite().all() for param in fit(optimizer, [0], one_row))
    assert optimizer.state[optimizer.model[0].weight]["has_inverses"]
    monkeypatch.setattr(factorise, "_EXTRA_DAMPINGS", ())
    with pytest.warns(UserWarning, match="layer '[02]' could not be inverted"):
        fit(build(mlp(), damping=0.0), [0], one_row)


@pytest.mark.parametrize(
    ("name", "value"),
    [("lr", -1.0), ("damping", math.nan), ("factor_decay", 2), ("curvature_interval", 0), ("inverse_interval", 1.5),
     ("max_factor_size", 0), ("skip_layers", ["nowhere"]), ("orthogonalize", "no")],
)  # fmt: skip
def test_bad_settings_are_refused(name, value):
    model = mlp()
    with pytest.raises(ValueError, match=f"Invalid .*{name}"):
        build(model, **{name: value})
    assert not model[0]._forward_hooks


def test_it_takes_the_model_and_lets_go_of_it():
    with pytest.raises(TypeError, match="takes the model"):
        fastopt.KFAC(mlp().parameters())
    optimizer = build(mlp())
    optimizer.step()
    optimizer.close()
    assert not optimizer.model[0]._forward_hooks
    with pytest.raises(RuntimeError, match="closed"):
        optimizer.step()


def test_a_layer_with_gradients_and_no_curvature_is_named_once_and_an_idle_one_never():
    experts = nn.ModuleDict({name: nn.Linear(4, 3) for name in ("called", "bypassed", "idle")}).to(DEVICE)
    optimizer = fastopt.KFAC(experts, curvature_interval=2)
    experts["idle"].weight.grad = torch.zeros_like(experts["idle"].weight)
    for step in range(14):
        optimizer.zero_grad(set_to_none=False)
        (experts["called"](rows(step)) + experts["bypassed"].forward(rows(step))).square().mean().backward()
        with pytest.warns(UserWarning, match=r"layers \['bypassed'\]") if step == 4 else contextlib.nullcontext():
            optimizer.step()
