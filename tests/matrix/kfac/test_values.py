"""KFAC's steps against the method written out, and against AdamW."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fastopt
from tests.matrix.kfac.support import OPTIONS, build, fit, literal, loss_of, mlp, rows
from tests.support import DEVICE, assert_close, assert_same, exact, randn
from tests.torchsso.support import build as build_second_order


def conv1d_of_transformers():
    return pytest.importorskip("transformers.pytorch_utils").Conv1D(5, 7)


LAYERS = {
    "linear": (lambda: nn.Linear(7, 5), (6, 3, 7)),
    "Conv1D": (conv1d_of_transformers, (6, 3, 7)),
    "conv1d": (lambda: nn.Conv1d(2, 5, 3, stride=2, padding=1, padding_mode="reflect"), (6, 2, 6)),
    "conv2d": (lambda: nn.Conv2d(2, 5, (2, 2), dilation=(1, 2)), (6, 2, 3, 4)),
    "channels_last": (lambda: nn.Conv2d(2, 5, 2).to(memory_format=torch.channels_last), (6, 2, 3, 3)),
    "conv3d": (lambda: nn.Conv3d(2, 5, (1, 2, 2), bias=False), (6, 2, 2, 3, 2)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("max_size", [4096, 3], ids=["whole", "in blocks"])
@pytest.mark.parametrize("orthogonal", [False, True], ids=["grafted", "orthogonal"])
def test_a_layer_follows_the_method(name, max_size, orthogonal, backend):
    make, shape = LAYERS[name]
    layer, batches = make().to(DEVICE), [rows(step, shape) for step in range(4)]
    targets = randn(*layer(batches[0]).shape)

    def loss_of_output(output):
        return (output - targets)[2:].square().mean()  # two samples are padding

    def blocks(size):
        return list(map(len, torch.arange(size).tensor_split(math.ceil(size / max_size))))

    expected = literal(copy.deepcopy(layer).double(), batches, loss_of_output, blocks, name == "Conv1D", orthogonal)
    optimizer = build(layer, max_factor_size=max_size, orthogonalize=orthogonal, backend=backend)
    result = fit(optimizer, range(4), lambda model, step: loss_of_output(model(batches[step])).backward())
    # Four steps of 0.01 an element, each within 1% in float16.
    assert_close([param.double() for param in result], expected, 4e-4 if orthogonal and backend == "triton" else 1e-6)


class Others(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.tied, self.norm = nn.Embedding(4, 4), nn.Linear(4, 4, bias=False), nn.LayerNorm(4)
        self.tied.weight, self.grouped = self.embedding.weight, nn.Conv1d(4, 4, 1, groups=2, bias=False)
        self.parametrized = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4, bias=False))
        self.uncalled, self.skipped, self.wide = (nn.Linear(4, width, bias=False) for width in (4, 4, 17))

    def forward(self, x):
        x = self.grouped(self.norm(self.tied(x))[..., None])[..., 0]
        return self.wide(self.skipped(self.parametrized(x) @ self.uncalled.weight))


def test_all_else_takes_adamws_step_and_the_summary_says_why(backend):
    model, twin = Others().to(DEVICE), Others().to(DEVICE)
    optimizer = build(model, skip_layers=["skipped"], max_factor_size=4, backend=backend)
    adamw = torch.optim.AdamW(twin.parameters(), OPTIONS["lr"], (0.9, 0.95), weight_decay=0.1)
    adamw.model = twin
    assert_close(fit(optimizer, range(3)), fit(adamw, range(3)))
    lines = {line.split()[0]: line for line in optimizer.summary().splitlines()}
    reasons = {"tied": "tied", "grouped": "grouped", "uncalled": "not yet called", "skipped": "skip_layers"}
    for name, reason in (reasons | {"wide": "max_factor_size", "parametrized": "a parametrized weight"}).items():
        assert "AdamW" in lines[name] and reason in lines[name]
    state = [value for own in optimizer.state.values() for value in own.values() if torch.is_tensor(value)]
    assert lines["total"].split()[-1] == f"{sum(value.nbytes for value in state):,}"


def in_halves(model, step):
    for half in rows(step).chunk(2):
        (loss_of(model, half) / 2).backward()


def after_a_derivative(model, step):
    x = rows(99).requires_grad_()
    torch.autograd.grad(model(x).sum(), x)
    torch.autograd.grad(model(x).sum(), list(model.parameters()))
    with torch.no_grad():
        model(x)
    loss_of(model, rows(step)).backward()


def after_a_discarded_batch(model, step, set_to_none=True):
    loss_of(model, rows(99)).backward()
    model.zero_grad(set_to_none)
    loss_of(model, rows(step)).backward()


def after_a_failed_pass(model, step):
    x = rows(99).requires_grad_()
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss_of(model, x).backward()
    model.zero_grad()
    loss_of(model, rows(step)).backward()


def one_call_checkpointed(model, step):
    first, second, third = rows(step).requires_grad_().chunk(3)
    output = torch.cat([model(first), checkpoint(model, second, use_reentrant=True), model(third)])
    (output - 1).square().mean().backward()


def checkpointed(reentrant):
    def backward(model, step):
        output = checkpoint(model, rows(step).requires_grad_(), use_reentrant=reentrant)
        (output - 1).square().mean().backward()

    return backward


def through_pcgrad(model, step):
    method = fastopt.PCGrad(model.parameters(), 1)
    method.backward([loss_of(model, rows(step))])
    method.merge()


SAME_ROWS = {
    "accumulated": in_halves,
    "time first": lambda model, step: loss_of(model, rows(step).view(3, 4, 4).transpose(0, 1)).backward(),
    "routed in two calls": lambda model, s: (
        (torch.cat(list(map(model, rows(s).split([9, 3])))) - 1).square().mean().backward()
    ),
    "after other passes": after_a_derivative,
    "after a discarded batch": after_a_discarded_batch,
    "after a zeroed batch": lambda model, step: after_a_discarded_batch(model, step, set_to_none=False),
    "after a failed pass": after_a_failed_pass,
    "one call checkpointed": one_call_checkpointed,
    "reentrant checkpoint": checkpointed(True),
    "checkpoint": checkpointed(False),
    "multi-task": through_pcgrad,
}


@pytest.mark.parametrize("way", SAME_ROWS)
def test_the_same_rows_give_the_same_steps_however_they_arrive(way):
    assert_close(fit(build(mlp()), range(5), SAME_ROWS[way]), fit(build(mlp()), range(5)))


def test_a_multi_task_class_can_wrap_it():
    method = fastopt.UPGrad(optimizer := build(mlp()), 1)
    for step in range(5):
        method.backward([loss_of(optimizer.model, rows(step))])
        method.step()
    assert_close(fit(optimizer, []), fit(build(mlp()), range(5)))


def test_a_scaler_changes_nothing_and_an_overflow_costs_one_step(backend):
    optimizer, scaler = build(mlp(), backend=backend), torch.amp.GradScaler(DEVICE.type, init_scale=1024.0)
    for x in (math.inf * rows(0), rows(0), rows(1)):
        optimizer.model.zero_grad()
        scaler.scale(loss_of(optimizer.model, x)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same(fit(optimizer, []), fit(build(mlp(), backend=backend), range(2)))


def test_a_compiled_model_gives_the_same_steps():
    torch.compiler.reset()
    assert_close(*(fit(build(model), range(4)) for model in (torch.compile(mlp(), backend="aot_eager"), mlp())))


def test_a_zero_sum_is_dropped_and_the_layer_takes_adamws_step_until_the_next_inversion(backend):
    model = mlp()
    nn.init.zeros_(model[2].weight)
    optimizer, ready = build(model, backend=backend), []
    for step in range(4):
        assert all(param.isfinite().all() for param in fit(optimizer, [step]))
        ready.append([optimizer.state[model[index].weight]["has_inverses"] for index in (0, 2)])
    assert ready == [[False, True]] * 3 + [[True, True]]


def test_a_zero_direction_gives_adamws_and_a_nan_shows(backend):
    model = nn.Linear(2, 2, bias=False, device=DEVICE)
    optimizer = build(model, betas=(0.0, 0.5), weight_decay=0.0, backend=backend)
    fit(optimizer, [0], lambda model, step: loss_of(model, rows(0, (3, 2))).backward())
    before = model.weight.detach().clone()
    model.weight.grad.zero_()
    optimizer.step()
    assert_same(model.weight.detach(), before)
    model.weight.grad[0, 0] = math.nan
    optimizer.step()
    assert model.weight.isnan().all() and model.weight.grad.isnan().sum() == 1


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights_keep_float32_factors_and_a_remainder(dtype):
    runs = []
    for backend in ("reference", "triton"):
        optimizer = build(mlp(dtype), lr=1e-4, backend=backend)
        fit(optimizer, [0])
        runs.append([exact(optimizer, param) for param in optimizer.model.parameters()])
        assert optimizer.state[optimizer.model[0].weight]["input_inverse0"].dtype == torch.float32
    assert_close(*runs, 1e-7)
    assert (runs[0][0] - mlp(dtype)[0].weight).norm().item() == pytest.approx(1e-4 * 20**0.5, rel=0.1)


class Products(TorchDispatchMode):
    """Notes the dtype and the setting of each matrix product in which a square matrix takes part."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if "mm" in function.__name__ and any(each.shape[-2:-1] == each.shape[-1:] for each in (*args[:2], result)):
            self.seen.add(
                (result.dtype, torch.backends.cuda.matmul.fp32_precision, torch.get_float32_matmul_precision())
            )
        return result


@pytest.mark.parametrize("make", [build, build_second_order])
def test_products_are_in_full_float32_under_tf32_and_autocast(make):
    optimizer = make(mlp())
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast(DEVICE.type, torch.bfloat16), Products() as products:
            fit(optimizer, [0])
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
    assert products.seen == {(torch.float32, "ieee", "highest")}
