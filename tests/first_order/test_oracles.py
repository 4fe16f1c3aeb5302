"""Results against the implementations that are replaced."""

import inspect
import itertools

import pytest
import torch

import fastopt
from tests.support import (
    DEVICE,
    assert_close,
    assert_same,
    clones,
    give_gradients,
    golden,
    parameters,
    randn,
    replaced_class,
    snapshot,
    through_disk,
    train,
)

TIMM_FLAGS = ["trust_clip", "always_adapt", "caution", "decoupled_decay", "corrected_weight_decay"]
TIMM_CASES = [
    *({flag: True for flag, on in zip(TIMM_FLAGS, bits) if on} for bits in itertools.product([0, 1], repeat=5)),
    {"bias_correction": False},
    {"grad_averaging": False, "caution": True},
    {"max_grad_norm": None, "foreach": False},
    {"max_grad_norm": 100.0, "betas": (0.0, 0.5), "eps": 1e-2, "foreach": True},
]
FROM_PYTORCH = pytest.mark.parametrize("name", ["RAdam", "AdamW"])


def apply(optimizer, params, grads):
    for step in grads:
        for param, grad in zip(params, step):
            param.grad = grad
        optimizer.step()


@pytest.mark.parametrize("run", golden("first_order"), ids=lambda run: run["name"])
def test_golden_runs(run, backend):
    params = clones(run["init"])
    groups = [group | {"params": [params[index] for index in group["params"]]} for group in run["groups"]]
    optimizer = getattr(fastopt, run["optimizer"])(groups, **run["kwargs"], backend=backend)
    apply(optimizer, params, run["grads"])
    assert_close(params, run["final"])
    ratios = [optimizer.state[param]["trust_ratio"].item() for param in params]
    assert ratios == pytest.approx(run["trust_ratio"], rel=1e-5)


@pytest.mark.parametrize("run", golden("checkpoints")[:3], ids=lambda run: run["optimizer"])
def test_checkpoints_of_the_original_classes(run, backend):
    params = clones(run["init"])
    optimizer = getattr(fastopt, run["optimizer"])(params, **run["kwargs"], backend=backend)
    optimizer.load_state_dict(run["state_dict"])
    apply(optimizer, params, run["grads"])
    assert_close(params, run["final"])


@pytest.mark.parametrize("options", TIMM_CASES, ids=lambda options: "-".join(options) or "defaults")
def test_lamb_matches_timm(options, backend):
    timm = pytest.importorskip("timm.optim")
    runs = []
    for cls, extra in ((timm.Lamb, {}), (fastopt.Lamb, {"backend": backend})):
        params = parameters([(30, 7), (9,)])
        with torch.no_grad():
            params[0] *= 0.3  # one ratio below 1 and one above, for trust_clip
            params[1] *= 3
        groups = [{"params": params[:1]}, {"params": params[1:], "weight_decay": 0.0}]
        optimizer = cls(groups, lr=0.05, weight_decay=0.3, **options, **extra)
        for step in range(3):
            optimizer.param_groups[0]["lr"] = 0.05 / (step + 1)
            train(optimizer, params, 1, step)
        runs.append(params)
    assert_close(*runs)


def test_l2_mode_adds_the_decay_to_the_clipped_gradient(backend):
    (param,) = parameters([(6,)])
    weight, grad = param.detach().double(), randn(6).double() * 3
    param.grad = grad.float()
    optimizer = fastopt.FusedLAMB([param], lr=0.1, eps=0.5, weight_decay=0.2, adam_w_mode=False, backend=backend)
    optimizer.step()
    g = grad / grad.norm() + 0.2 * weight
    u = g / (g.abs() + 0.5)
    assert_close(param.double(), weight - 0.1 * weight.norm() / u.norm() * u)
    shown = [optimizer.grad_norm, *(optimizer.state[param][key] for key in ("weight_norm", "adam_norm"))]
    assert_close(torch.stack(shown).double(), torch.stack([grad.norm(), weight.norm(), u.norm()]))


def pytorchs_entry_for(name):
    pytest.importorskip("expecttest")
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_optimizers import optim_db
    return next(info for info in optim_db if info.optim_cls is replaced_class(name))


@FROM_PYTORCH
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_pytorchs_own_cases(name, dtype, backend):
    for case in pytorchs_entry_for(name).optim_inputs_func(device=DEVICE.type, dtype=dtype):
        runs = []
        plain = {"capturable": False, "foreach": False}
        for cls, extra in ((replaced_class(name), plain), (getattr(fastopt, name), {"backend": backend})):
            torch.manual_seed(0)
            param = torch.nn.Parameter(torch.randn(5, 3, dtype=dtype, device=DEVICE) / 100)
            optimizer = cls([param], **case.kwargs | extra)
            for _ in range(8):
                param.grad = torch.randn_like(param).conj()
                param.grad = param.grad if extra.get("backend") else param.grad.resolve_conj()
                optimizer.step()
            runs.append((100 * param, {key: value.cpu() for key, value in optimizer.state[param].items()}))
        assert_close(*runs)


@FROM_PYTORCH
def test_pytorchs_own_errors(name):
    for case in pytorchs_entry_for(name).optim_error_inputs_func(device="cpu", dtype=torch.float32):
        given = case.optimizer_error_input
        if given.kwargs.get("foreach"):  # a limit of that path in PyTorch, where here the keyword changes nothing
            continue
        with pytest.raises(case.error_type, match=case.error_regex):
            getattr(fastopt, name)(parameters() if given.params is None else given.params, **given.kwargs)


def signature_of(cls):
    return [(each.name, each.kind.name, repr(each.default)) for each in inspect.signature(cls).parameters.values()]


@FROM_PYTORCH
def test_the_signature_and_the_groups_are_pytorchs(name):
    ours, theirs = getattr(fastopt, name), replaced_class(name)
    assert signature_of(ours)[: len(signature_of(theirs))] == signature_of(theirs)
    assert ours(parameters()).state_dict()["param_groups"] == theirs(parameters()).state_dict()["param_groups"]


def test_adamw_groups_may_differ_in_amsgrad_and_in_the_kind_of_decay(backend):
    runs = []
    for cls, extra in ((torch.optim.AdamW, {}), (fastopt.AdamW, {"backend": backend})):
        params = parameters([(5,)] * 3)
        own = [{"amsgrad": True}, {}, {"decoupled_weight_decay": False}]
        groups = [{"params": [param]} | each for param, each in zip(params, own)]
        optimizer = cls(groups, lr=0.1, betas=(0.5, 0.5), weight_decay=0.2, **extra)
        for step in range(4):
            train(optimizer, params, 1, step, scale=0.3**step)
        runs.append((params, [{key: value.cpu() for key, value in optimizer.state[p].items()} for p in params]))
    assert_close(*runs)


def test_adamw_takes_adams_checkpoint_only_if_that_changes_no_decay():
    params = parameters()
    optimizer = fastopt.AdamW(params)
    with pytest.raises(ValueError, match="L2 penalty"):
        optimizer.load_state_dict(torch.optim.Adam(params, weight_decay=0.1).state_dict())
    optimizer.load_state_dict(torch.optim.Adam(params, lr=0.5).state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.5 and optimizer.param_groups[0]["decoupled_weight_decay"]


def test_cautions_mean_has_a_floor(backend):
    """Of 4,000 elements, one has a gradient with its momentum's sign. Its step grows 1,000 times, not 4,000."""
    param = torch.nn.Parameter(torch.ones(4000, device=DEVICE))
    with pytest.warns(UserWarning, match="plain Adam"):
        optimizer = fastopt.Lamb([param], lr=0, weight_decay=0, max_grad_norm=None, caution=True, backend=backend)
        apply(optimizer, [param], [[torch.ones_like(param)]])
    optimizer.param_groups[0]["lr"], param.grad = 1e-4, torch.full_like(param, -1e-3)
    param.grad[0] = 1
    optimizer.step()
    assert_close(param[:2].detach().cpu(), torch.tensor([1 - 1e-4 * 1000, 1]))


def test_radam_ignores_an_overflowed_second_moment_while_it_warms_up(backend):
    ours, theirs = parameters([(7,)]), parameters([(7,)])
    train(fastopt.RAdam(ours, lr=1e-25, backend=backend), ours, 2, scale=1e25)
    assert_close(ours, train(torch.optim.RAdam(theirs, lr=1e-25), theirs, 2, scale=1e25))


@pytest.mark.parametrize("betas", [(0.9, 0.9999), (0.0, 0.0), (0.5, 0.6)])
def test_radams_rectification_is_worked_out_in_float64(betas, backend):
    ours, theirs = parameters([(7,)]), parameters([(7,)])
    train(fastopt.RAdam(ours, lr=1.0, betas=betas, backend=backend), ours, 8)
    train(torch.optim.RAdam(theirs, lr=1.0, betas=betas), theirs, 8)
    assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["RAdam", "AdamW", "Lamb", "NvLamb"])
def test_a_run_moves_over_from_the_replaced_class(name, backend):
    theirs = parameters()
    if name == "RAdam":
        old = torch.optim.RAdam(theirs, lr=0.1, weight_decay=0.1, decoupled_weight_decay=True)
    elif name == "AdamW":
        old = torch.optim.AdamW(theirs, lr=0.1, betas=(0.5, 0.5), weight_decay=0.1, amsgrad=True)
    else:
        options = {"caution": True, "decoupled_decay": True, "corrected_weight_decay": True}
        old = pytest.importorskip("timm.optim").Lamb(theirs, lr=0.1, weight_decay=0.1, **options)
    train(old, theirs, 4)
    ours = clones(theirs)
    new = getattr(fastopt, name)(ours, backend=backend)
    new.load_state_dict(through_disk(old.state_dict()))
    assert_close(train(new, ours, 4, first=4), train(old, theirs, 4, first=4))


@FROM_PYTORCH
def test_a_run_can_move_back(name):
    ours = parameters()
    new = getattr(fastopt, name)(ours, lr=0.1)
    theirs = clones(train(new, ours, 4))
    old = replaced_class(name)(theirs)
    old.load_state_dict(through_disk(new.state_dict()))
    assert_close(train(new, ours, 4, first=4), train(old, theirs, 4, first=4))


def test_a_checkpoint_in_apexs_layout_loads(backend):
    run = golden("checkpoints")[1]
    (group,) = run["state_dict"]["param_groups"]
    keys = ("lr", "bias_correction", "betas", "eps", "weight_decay", "grad_averaging", "max_grad_norm", "step")
    moments = {i: {key: s[key] for key in ("exp_avg", "exp_avg_sq")} for i, s in run["state_dict"]["state"].items()}
    params = clones(run["init"])
    optimizer = fastopt.FusedLAMB(params, max_grad_norm=2.0, backend=backend)
    optimizer.load_state_dict({"state": moments, "param_groups": [{key: group[key] for key in (*keys, "params")}]})
    apply(optimizer, params, run["grads"])
    assert_close(params, run["final"])


def test_slow_weights_start_at_the_first_update(backend):
    params, late = parameters(), parameters()
    optimizer = fastopt.RangerLars(late, lr=0.1, k=2, backend=backend)
    optimizer.load_state_dict(optimizer.state_dict())
    with torch.no_grad():
        for param in params + late:
            param.add_(5)
    train(fastopt.RangerLars(params, lr=0.1, k=2, backend=backend), params, 2)
    assert_same(train(optimizer, late, 2), params)


@pytest.mark.parametrize("max_grad_norm", [1.0, None])
@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
def test_skip_nonfinite_changes_nothing(bad, max_grad_norm, backend):
    params = parameters([(5,)]) + parameters([(3,)], torch.bfloat16)
    optimizer = fastopt.NvLamb(params, max_grad_norm=max_grad_norm, skip_nonfinite=True, backend=backend)
    train(optimizer, params, 1)
    before = snapshot(optimizer)
    params[1].grad[0] = bad
    optimizer.step()
    assert_same(snapshot(optimizer), before)
    assert not optimizer.grad_norm.isfinite()
    train(optimizer, params, 1)
    assert optimizer.param_groups[0]["step"] == 2


@pytest.mark.filterwarnings("ignore:NvLamb ignores max_grad_norm=")
def test_only_the_constructors_max_grad_norm_counts():
    ours, plain = parameters(), parameters()
    train(fastopt.NvLamb([{"params": ours, "max_grad_norm": 1e-9}]), ours, 2)
    assert_same(ours, train(fastopt.NvLamb(plain), plain, 2))


def test_lamb_without_any_trust_ratio_warns_once():
    params = parameters()
    with pytest.warns(UserWarning, match="plain Adam") as caught:
        train(fastopt.NvLamb(params, weight_decay=0), params, 3)
    assert len(caught) == 1


def test_set_grad_none_is_zero_grads_default():
    params = parameters()
    optimizer = fastopt.FusedLAMB(params, set_grad_none=False)
    give_gradients(params, 0)
    optimizer.zero_grad()
    assert not params[0].grad.any()
    optimizer.zero_grad(set_to_none=True)
    assert params[0].grad is None
