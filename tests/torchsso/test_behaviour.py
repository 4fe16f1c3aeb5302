import copy
import gc
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastopt
from fastopt.curvature import factorise
from fastopt.reference.engine.precision import read_weight
from tests.support import DEVICE, assert_close, assert_same, randn, scramble, snapshot, through_disk
from tests.torchsso.support import EVERYTHING, batch, build, closure_for, curvatures, mlp, run

SHAPES = pytest.mark.parametrize("shape", ["Kron", "Diag", ""], ids=["Kron", "Diag", "full"])


def slopes(model, seed):
    data, target = batch(seed)
    return torch.autograd.grad(F.cross_entropy(model(data), target), list(model.parameters()))


@pytest.mark.kernel
@SHAPES
@pytest.mark.parametrize("stage", ["raw", "preconditioned"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_chains_kernels_agree_with_the_reference(shape, stage, dtype):
    runs = []
    for backend in ("reference", "triton"):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 2, 2), nn.Flatten(), nn.Linear(2, 2100 if shape == "Diag" else 9))
        model.to(DEVICE, dtype, memory_format=torch.channels_last)
        model[2].weight.data = torch.stack([model[2].weight.data] * 2, 2)[..., 0]
        stages = dict.fromkeys(["momentum_type", "grad_ema_type", "lars_type"], stage)
        lr = torch.tensor(0.1, device=DEVICE)
        optimizer = build(model, shape=shape, **EVERYTHING, **stages, lr=lr, backend=backend)
        for seed in range(2 if dtype == torch.float32 else 1):
            optimizer.step(closure_for(optimizer, *batch(seed, dtype, (3, 2, 2))))
        rows = [{"weight": param.detach(), **optimizer.state[param]} for param in model.parameters()]
        runs.append([[read_weight(row), row["momentum_buffer"], row["grad_ema"]] for row in rows])
    assert_close(*runs, 5e-6)


@SHAPES
def test_kl_clip_scales_every_layer_alike(shape, backend):
    model, clipped = mlp(), mlp()
    before = slopes(model, 0)
    free = [p.grad for p in run(build(model, shape=shape, skip_layers=["2"], backend=backend), [0])]
    total = sum(0.1**2 * (after * d).sum() for after, d in zip(free, before))
    optimizer = build(clipped, shape=shape, skip_layers=["2"], kl_clip=total.item() / 4, backend=backend)
    assert_close([p.grad for p in run(optimizer, [0])], [each / 2 for each in free])
    assert_close(free[2:], list(before[2:]))


@SHAPES
def test_intervals_keep_the_curvature_and_the_inverse_in_between(shape):
    optimizer = build(mlp(), shape=shape, curvature_interval=2, inverse_interval=3)
    changes, last = {"average": [], "inverse": []}, {}
    for update in range(1, 8):
        assert (type(optimizer.model(batch(0)[0]).grad_fn).__name__ == "_TapBackward") == (update % 2 == 1)
        run(optimizer, [update])
        for key, updates in changes.items():
            now = curvatures(optimizer, key)[0][0].clone()
            if key not in last or not torch.equal(now, last[key]):
                updates.append(update)
            last[key] = now
    assert changes == {"average": [1, 3, 5, 7], "inverse": [1, 4, 7]}


def test_the_groups_damping_and_l2_reg_are_read_at_each_update():
    model = mlp()
    optimizer = fastopt.SecondOrderOptimizer(model, "Cov", {"Linear": "Diag"}, None, l2_reg=5.0, update_inv=False)
    run(optimizer, [0])
    optimizer.update_inv = True
    optimizer.param_groups[0].update(damping=0.25, l2_reg=0.0)
    before = slopes(model, 1)
    assert_close(run(optimizer, [1])[0].grad, before[0] / (curvatures(optimizer)[0][0] + 0.25))


def test_a_zero_trace_below_a_zeroed_layer_is_no_fault(backend):
    model = mlp()
    nn.init.zeros_(model[2].weight)
    params = run(build(model, backend=backend), range(2))
    assert all(param.isfinite().all() and param.grad.any() for param in params)


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))
        self.grouped, self.norm = nn.Conv2d(4, 4, 1, groups=2), nn.LayerNorm(4)
        self.first, self.tied, self.uncalled = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.tied.weight = self.first.weight

    def forward(self, x):
        x = self.norm(self.grouped(x[..., None, None]).flatten(1))
        return self.gain * F.linear(self.tied(self.first(x)), self.uncalled.weight, self.uncalled.bias)


def test_layers_without_a_curvature_get_the_identity_and_one_warning(backend):
    model = Assorted().to(DEVICE)
    twin = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="Assorted .*grouped .*norm .*first .*tied ") as caught:
        optimizer = fastopt.SecondOrderOptimizer(model, "Cov", {"Linear": "Kron"}, {}, lr=0.1, backend=backend)
    with pytest.warns(UserWarning, match="'uncalled' got a gradient without being called") as later:
        run(optimizer, range(2))
    assert len(caught) == len(later) == 1
    sgd = torch.optim.SGD(twin.parameters(), lr=0.1)
    for seed in range(2):
        for param, slope in zip(twin.parameters(), slopes(twin, seed)):
            param.grad = slope
        sgd.step()
    assert_close(list(model.parameters()), list(twin.parameters()))


def test_skipped_frozen_and_added_parameters(backend):
    model, extra = nn.Sequential(mlp(), nn.PReLU()).to(DEVICE), nn.Parameter(randn(3))
    model[0][0].requires_grad_(False)
    before = model[0][0].weight.clone()
    optimizer = build(model, skip_layers=[nn.PReLU], backend=backend)
    optimizer.add_param_group({"params": [extra], "lr": 1.0})
    start = extra.detach().clone()
    optimizer.step(closure_for(optimizer, *batch(0), lambda y, t: F.cross_entropy(y, t) + extra.sum()))
    assert_close([model[0][0].weight, extra], [before, start - 1])
    model[0][0].requires_grad_(True)
    run(optimizer, [1])
    assert len(curvatures(optimizer)) == 2 and not torch.equal(model[0][0].weight, before)


@pytest.mark.parametrize("curv_type", ["Fisher", "Hessian"])
def test_before_a_training_batchnorm_the_exact_curvature_is_right_on_average(curv_type):
    """The oracle takes each sample's logits apart, so that BatchNorm cannot cancel what the samples share."""
    model, (data, target) = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).to(DEVICE), batch(0)
    hidden = model[0](data).detach()
    jacobian = torch.autograd.functional.jacobian(model[1], hidden)  # [sample, class, sample, unit]
    p = model[1](hidden).detach().softmax(1)
    hessians = torch.diag_embed(p) - p[:, :, None] * p[:, None]
    expected = torch.einsum("ncmi,ncd,ndmj->ij", jacobian, hessians, jacobian) / len(data)

    optimizer, total = (
        fastopt.SecondOrderOptimizer(
            model, curv_type, {"Linear": "Kron", "BatchNorm1d": "Diag"}, {"damping": 1.0}, lr=0.0
        ),
        0,
    )
    random_state = torch.get_rng_state()
    for _ in range(100):
        optimizer.step(closure_for(optimizer, data, target))
        total += curvatures(optimizer)[0][1] / 100
    assert (total - expected).norm() < 0.06 * expected.norm()
    assert torch.equal(torch.get_rng_state(), random_state)


@SHAPES
def test_a_statistic_that_is_not_finite_never_enters(shape):
    optimizer = build(mlp(), shape=shape, lr=0.0)
    huge = closure_for(optimizer, *batch(1), lambda y, t: 1e25 * F.cross_entropy(y, t))
    with pytest.warns(UserWarning, match="layer '[02]' could not be inverted"):
        optimizer.step(huge)
    run(optimizer, [0])
    before = copy.deepcopy(curvatures(optimizer))
    optimizer.step(huge)
    fresh = build(mlp(), shape=shape, lr=0.0)
    run(fresh, [0])
    assert_same([curvatures(optimizer), before], [curvatures(fresh)] * 2)


def test_a_failed_factorisation_is_retried_and_then_keeps_the_old_inverse(monkeypatch):
    optimizer = build(mlp(), shape="", damping=0.0, lr=0.0)  # 8 samples cannot fill a block of 25
    assert all(param.grad.isfinite().all() for param in run(optimizer, [0]))
    before = copy.deepcopy(curvatures(optimizer, "inverse"))
    assert before[0][0].any()
    monkeypatch.setattr(factorise, "_EXTRA_DAMPINGS", (0.0,))
    with pytest.warns(UserWarning, match="layer '[02]' could not be inverted"):
        run(optimizer, [1])
    assert_same(curvatures(optimizer, "inverse")[0], before[0])


@pytest.mark.parametrize("curv_type", ["Cov", "Fisher", "Hessian"])
@pytest.mark.parametrize("acc_steps", [1, 2])
def test_an_overflow_under_a_scaler_changes_nothing(curv_type, acc_steps, backend):
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=1024.0)
    options = {"momentum": 0.5, "acc_steps": acc_steps, "curvature_interval": 2, "backend": backend}
    optimizer, plain = build(mlp(), curv_type, scaler=scaler, **options), build(mlp(), curv_type, **options)
    for update in range(2):
        data, target = batch(0)
        optimizer.step(closure_for(optimizer, data * math.inf, target))
        run(optimizer, range(acc_steps - 1))
        assert_same(snapshot(optimizer)[0], snapshot(plain)[0])
        assert_close(*(run(each, [update] * acc_steps) for each in (optimizer, plain)), 0)
    assert_same(snapshot(optimizer), snapshot(plain))
    assert scaler.get_scale() == 256


def test_a_scaler_that_was_not_passed_in_is_refused():
    model, scaler = mlp(), torch.amp.GradScaler(DEVICE.type)
    optimizer = build(model)
    scaler.scale(model(batch(0)[0]).sum()).backward()
    with pytest.raises(RuntimeError, match="Pass scaler="):
        scaler.step(optimizer)


@pytest.mark.parametrize(("shape", "dtype"), [("Kron", torch.float32), ("Diag", torch.bfloat16), ("", torch.float32)])
@pytest.mark.parametrize("split", [0, 1, 3, 4])
def test_a_resumed_run_is_the_unbroken_run(shape, dtype, split, backend):
    def fresh(**options):
        optimizer = build(mlp(dtype), shape=shape, acc_steps=2, inverse_interval=2, kl_clip=1e-3, **options)
        optimizer.param_groups[0]["use_max_ema"] = True
        return optimizer

    optimizer, resumed = (
        fresh(momentum=0.5, l2_reg=0.1, bias_correction=True, backend=backend),
        fresh(backend=backend),
    )
    run(optimizer, range(split))
    saved = through_disk({"model": optimizer.model.state_dict(), "optimizer": optimizer.state_dict()})
    resumed.model.load_state_dict(saved["model"])
    resumed.load_state_dict(saved["optimizer"])
    scramble(saved)
    assert resumed.is_updated() == (split % 2 == 0)
    run(optimizer, range(split, 6))
    run(resumed, range(split, 6))
    assert_same(snapshot(resumed), snapshot(optimizer))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_goes_on_alone_and_a_copy_of_the_model_is_not_captured(duplicate):
    optimizer = build(mlp(), momentum=0.5, acc_steps=2)
    run(optimizer, range(3))
    twin, bystander = duplicate(optimizer), duplicate(optimizer.model)
    assert type(bystander(batch(0)[0]).grad_fn).__name__ != "_TapBackward"
    assert_same(run(twin, range(3, 6)), run(optimizer, range(3, 6)))


def test_the_model_may_be_cast_between_steps():
    optimizer = build(mlp())
    run(optimizer, [0])
    optimizer.model.double()
    assert_close([param.float() for param in run(optimizer, [1])], run(build(mlp()), [0, 1]))


def test_closing_or_dropping_the_optimizer_removes_its_hooks():
    model = mlp()
    optimizer = build(model)
    run(optimizer, [0])
    optimizer.close()
    assert not model[0]._forward_hooks
    with pytest.raises(RuntimeError, match="closed"):
        run(optimizer, [0])
    optimizer = build(model)
    run(optimizer, [0])
    del optimizer
    gc.collect()
    assert not model[0]._forward_hooks


def test_a_checkpoint_that_does_not_fit_changes_nothing():
    optimizer = build(mlp())
    run(optimizer, [0])
    before = snapshot(optimizer)
    part_way, groups = build(mlp(), acc_steps=2), [{"params": mlp()[index].parameters()} for index in (0, 2)]
    run(part_way, [0])
    for foreign in (build(mlp(), shape="Diag"), build(mlp(), shape=""), part_way, torch.optim.Adagrad(groups)):
        with pytest.raises(ValueError, match="cannot load this checkpoint"):
            optimizer.load_state_dict(foreign.state_dict())
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize(
    ("name", "value"),
    [("lr", -1.0), ("momentum", math.nan), ("momentum_type", "grad"), ("grad_ema_decay", 1.5), ("l2_reg", -1),
     ("weight_scale", 0), ("acc_steps", 0), ("lars_type", ""), ("damping", -1), ("curvature_interval", 1.5),
     ("inverse_interval", 0), ("kl_clip", 0.0), ("curv_type", "GN"), ("skip_layers", ["nowhere"])],
)  # fmt: skip
def test_bad_settings_are_refused(name, value):
    with pytest.raises(ValueError, match=f"Invalid .*{name}"):
        build(mlp(), **{name: value})


@pytest.mark.parametrize(
    ("model", "curv_shapes", "curv_kwargs", "error", "message"),
    [
        (nn.BatchNorm1d(3), {"BatchNorm1d": "Kron"}, {}, ValueError, "no Kronecker factors"),
        (nn.Sequential(nn.Linear(100, 100)), None, {}, ValueError, "layer '0'.*'Kron' or 'Diag'"),
        (nn.Linear(2, 2), {"Linear": "kron"}, {}, ValueError, "curv_shapes"),
        (nn.Linear(2, 2), {}, {"num_mc": 2}, TypeError, "get_closure_for_fisher"),
        (nn.Linear(2, 2), {}, {"pi_type": "none"}, ValueError, "pi_type"),
        (nn.Linear(2, 2), {}, {"ema_decay": 0}, ValueError, "with bias_correction"),
        (nn.Linear(2, 2), {}, {"use_max_ema": True}, UserWarning, "Diag only"),
    ],
)
def test_bad_curvatures_are_refused(model, curv_shapes, curv_kwargs, error, message):
    with pytest.raises(error, match=message):
        fastopt.SecondOrderOptimizer(model, "Cov", curv_shapes, curv_kwargs, bias_correction=True)
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize(("curv_type", "message"), [("Fisher", "get_closure_for_fisher"), ("Hessian", "create_graph")])
def test_the_wrong_closure_is_refused_before_the_first_write(curv_type, message):
    model = mlp()
    ordinary, optimizer = build(model), build(model, curv_type)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=message):
        optimizer.step(closure_for(ordinary, *batch(0)))
    assert_same(snapshot(optimizer), before)


def test_a_subclass_that_pads_by_itself_is_refused():
    class Padded(nn.Conv2d):
        def forward(self, x):
            return super().forward(F.pad(x, (1, 1, 1, 1))).flatten(1)

    optimizer = build(Padded(1, 2, 2).to(DEVICE))
    with pytest.raises(RuntimeError, match="skip_layers"):
        optimizer.step(closure_for(optimizer, *batch(0, shape=(1, 2, 2))))


def test_the_distributed_class_says_how_to_start_a_process_group():
    with pytest.raises(RuntimeError, match="torchrun"):
        build(mlp(), cls=fastopt.DistributedSecondOrderOptimizer)


@SHAPES
def test_the_reference_updates_on_the_meta_device(shape):
    model = mlp().to("meta")
    optimizer = build(model, shape=shape, **EVERYTHING)
    for _ in range(2):
        optimizer.step(lambda: model(torch.empty(8, 4, device="meta")).mean().backward())
    assert model[0].weight._version > 1 and curvatures(optimizer, "inverse")[0][0].is_meta


def test_a_compiled_model_gives_the_same_updates():
    torch.compiler.reset()
    compiled = torch.compile(mlp(), backend="aot_eager")
    assert_close(*(run(build(model, curvature_interval=2), range(4)) for model in (compiled, mlp())))


@pytest.mark.parametrize("acc_steps", [1, 2])
def test_the_closure_may_unscale_to_clip(acc_steps):
    runs = []
    for scaler in (torch.amp.GradScaler(DEVICE.type, init_scale=64.0), torch.amp.GradScaler(enabled=False)):
        optimizer = build(mlp(), scaler=scaler, acc_steps=acc_steps)
        for seed in range(4):

            def closure(optimizer=optimizer, seed=seed):
                closure_for(optimizer, *batch(seed))()
                optimizer.scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(optimizer.model.parameters(), 0.1)

            optimizer.step(closure)
        runs.append(list(optimizer.model.parameters()))
    assert_close(*runs)


@pytest.mark.parametrize("split", [2, 3])
def test_a_run_resumes_while_a_layer_is_frozen(split):
    models = [nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).to(DEVICE) for _ in range(2)]
    optimizer = build(models[0], acc_steps=2)
    run(optimizer, range(2))
    for model in models:
        model[0].requires_grad_(False)
    run(optimizer, range(2, split))
    resumed = build(models[1], acc_steps=2)
    models[1].load_state_dict(models[0].state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    for each in (optimizer, resumed):
        run(each, range(split, 4))
        each.model.requires_grad_(True)
    assert_same(run(resumed, range(2)), run(optimizer, range(2)))


def test_passes_that_cannot_be_joined_do_not_go_unnoticed():
    optimizer, data = build(mlp()), batch(0)[0].requires_grad_()
    loss = optimizer.model(data).mean()
    loss.backward(retain_graph=True)
    slope = data.grad
    with pytest.raises(RuntimeError, match="cannot be joined"):
        (loss + optimizer.model(data + slope).mean()).backward()


def test_torch_func_still_works_on_the_model():
    optimizer, row = build(mlp()), batch(0)[0][0]
    assert_close(torch.func.jacrev(optimizer.model)(row), torch.func.jacfwd(optimizer.model)(row))


def test_a_subclass_that_permutes_by_itself_warns():
    class ChannelNorm(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.mT).mT

    optimizer = build(nn.Sequential(ChannelNorm(3), nn.Flatten()).to(DEVICE))
    with pytest.warns(UserWarning, match="does not compute what its base class does"):
        optimizer.step(closure_for(optimizer, *batch(0, shape=(3, 3))))


def test_a_graph_that_saved_the_gradient_notices_the_update_written_into_it(backend):
    model = mlp()
    optimizer = build(model, backend=backend)
    closure_for(optimizer, *batch(0))()
    grad = model[0].bias.grad
    penalty = (randn(5).requires_grad_() * grad).sum()
    optimizer.step()
    assert model[0].bias.grad is grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        penalty.backward()
