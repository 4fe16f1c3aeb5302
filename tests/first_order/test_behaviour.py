import copy
import math
import pickle

import pytest
import torch

import fastopt
from bench.counts import peak_bytes
from fastopt.reference.engine import scalars
from tests.support import (
    ALGORITHMS,
    DEVICE,
    FIRST_ORDER,
    WITH_8_BITS,
    arrays_of,
    assert_close,
    assert_same,
    clones,
    each,
    give_gradients,
    parameters,
    randn,
    replaced_class,
    scramble,
    snapshot,
    takes,
    through_disk,
    tolerance_for,
    train,
)


@each(FIRST_ORDER)
def test_closures_hooks_and_names(cls, backend):
    (param,), events = parameters([(3,)]), []
    optimizer = cls([("weight", param)], backend=backend)
    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    optimizer.register_step_post_hook(lambda *_: events.append("after"))

    def closure():
        events.append("closure")
        param.sum().backward()
        return "result"

    before = param.detach().clone()
    with torch.no_grad():
        assert optimizer.step(closure) == "result"
    assert events == ["before", "closure", "after"]
    assert (param < before).all()
    assert optimizer.state_dict()["param_groups"][0]["param_names"] == ["weight"]


@each(FIRST_ORDER)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_goes_on_alone(cls, duplicate, backend):
    params = parameters([(5, 2)])
    optimizer = cls(params, lr=0.1, backend=backend)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    train(optimizer, params, 1)
    twin = duplicate(optimizer)
    assert twin.backend == backend
    assert_same(train(twin, twin.param_groups[0]["params"], 2, 1), train(optimizer, params, 2, 1))


@each(ALGORITHMS)
def test_groups_equal_separate_optimizers(cls, backend):
    unclipped = {"max_grad_norm": None} if takes(cls, "max_grad_norm") else {}
    settings = [{"lr": 0.1, "weight_decay": 0.2}, {"lr": 0.03, "betas": (0.5, 0.7), "eps": 0.1, "weight_decay": 0.01}]
    settings = [{name: value for name, value in own.items() if takes(cls, name)} for own in settings]
    together, apart = parameters(), parameters()
    joint = cls([{"params": together[:1], **settings[0]}], **unclipped, backend=backend)
    singles = [cls([param], **own, **unclipped, backend=backend) for param, own in zip(apart, settings)]
    for step in range(6):
        give_gradients(together, step)
        give_gradients(apart, step)
        if step == 1:
            template = {key: value for key, value in joint.param_groups[0].items() if key != joint._counter}
            joint.add_param_group(template | {"params": together[1:], **settings[1]})
        for optimizer in (joint, *singles[: 1 + (step >= 1)]):
            optimizer.step()
    assert_same(together, apart)


@pytest.mark.parametrize("name", ["RAdam", "AdamW", "Lamb"])
@pytest.mark.parametrize("rate", [float, torch.tensor, lambda lr: torch.tensor([lr], dtype=torch.float64)])
def test_one_cycle_changes_the_rate_and_beta1(name, rate, backend):
    original = replaced_class(name)
    runs = []
    for cls, options in ((original, {}), (getattr(fastopt, name), {"lr": rate(1.0), "backend": backend})):
        params = parameters([(5,)])
        optimizer = cls(params, **options)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=8)
        for step in range(7):
            train(optimizer, params, 1, step)
            scheduler.step()
        runs.append(params)
    assert_close(*runs)


@each(FIRST_ORDER)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_gradient_that_is_not_finite_shows(cls, dtype, bad, backend):
    params = parameters([(9, 1)], dtype)
    optimizer = cls(params, backend=backend, **({"caution": True} if cls is fastopt.Lamb else {}))
    give_gradients(params, 0)
    params[0].grad[4] = bad
    optimizer.step()
    assert not params[0][4].isfinite()


@each(FIRST_ORDER)
@pytest.mark.parametrize(("dtype", "split"), [(torch.float32, 0), (torch.float32, 3), (torch.bfloat16, 5)], ids=str)
def test_a_resumed_run_is_the_unbroken_run(cls, dtype, split, backend):
    params = parameters([(4, 3)], dtype)
    optimizer = cls(params, lr=0.1, weight_decay=0.1, backend=backend)
    resumed_params = clones(train(optimizer, params, split))
    saved = through_disk(optimizer.state_dict())
    resumed = cls(resumed_params, backend=backend)
    resumed.load_state_dict(state_dict=saved)
    scramble(saved)
    train(optimizer, params, 7 - split, split)
    train(resumed, resumed_params, 7 - split, split)
    assert_same(snapshot(resumed), snapshot(optimizer))


@pytest.mark.kernel
@each(ALGORITHMS)
@pytest.mark.parametrize("order", [("triton", "reference"), ("reference", "triton")])
@pytest.mark.filterwarnings("ignore:.* ignores backend=")
def test_either_backend_loads_the_others_checkpoint(cls, order):
    params, expected = parameters(), parameters()
    first = cls([{"params": params, "backend": "not read"}], lr=0.1, backend=order[0])
    train(first, params, 3)
    assert "backend" not in first.state_dict()["param_groups"][0]
    second = cls(params, backend=order[1])
    second.load_state_dict(first.state_dict())
    assert_close(train(second, params, 3, 3), train(cls(expected, lr=0.1), expected, 6), tolerance_for(cls, "triton"))


@each(ALGORITHMS)
def test_a_load_leaves_earlier_checkpoints_alone_and_writes_a_tensor_rate_in_place(cls, backend):
    params, lr = parameters(), torch.tensor(0.1, device=DEVICE)
    optimizer = cls(params, lr=lr, backend=backend)
    fresh = snapshot(optimizer)[1]
    train(optimizer, params, 2)
    lr.fill_(0.5)
    expected = copy.deepcopy(earlier := optimizer.state_dict())
    optimizer.load_state_dict(fresh | {"state": {}})
    assert optimizer.param_groups[0]["lr"] is lr
    assert_same(optimizer.state_dict(), fresh)
    train(optimizer, params, 1)
    assert_same(earlier, expected)


@each(FIRST_ORDER)
def test_missing_settings_stay_and_unknown_keys_are_kept(cls):
    params = parameters()
    optimizer = cls(params)
    train(optimizer, params, 1)
    saved = through_disk(optimizer.state_dict())
    del saved["param_groups"][0]["weight_decay"]
    saved["param_groups"][0]["note"] = saved["state"][0]["note"] = "mine"
    receiver = cls(params, weight_decay=0.25)
    receiver.load_state_dict(saved)
    train(receiver, params, 1)
    assert receiver.param_groups[0]["weight_decay"] == 0.25
    assert receiver.param_groups[0]["note"] == receiver.state[params[0]]["note"] == "mine"


@each(ALGORITHMS)
@pytest.mark.parametrize(
    "source",
    [torch.optim.AdamW, torch.optim.RAdam, torch.optim.SGD, torch.optim.Adamax, *ALGORITHMS],
    ids=lambda cls: f"{cls.__module__.split('.')[0]}.{cls.__name__}",
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(cls, source):
    """It is of another algorithm, or else of other shapes."""
    params, others = parameters(), parameters([(4, 3), (6,) if source.__name__ == cls.__name__ else (5,)])
    optimizer, foreign = cls(params), source(others, lr=0.5)
    train(optimizer, params, 1)
    train(foreign, others, 2)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="cannot load this checkpoint"):
        optimizer.load_state_dict(foreign.state_dict())
    assert_same(snapshot(optimizer), before)


@each(FIRST_ORDER)
@pytest.mark.parametrize(
    ("name", "value"),
    [("lr", -1.0), ("lr", math.nan), ("lr", torch.tensor(-1.0)), ("eps", -1e-8), ("eps", "0"),
     ("weight_decay", math.inf), ("betas", (0.9, 1.0)), ("betas", (math.nan, 0.9)), ("betas", 0.9)],
)  # fmt: skip
def test_a_bad_hyperparameter_is_refused_wherever_it_is_set(cls, name, value):
    if not takes(cls, name):
        pytest.skip(f"it has no {name}")
    params = parameters()
    with pytest.raises(ValueError, match=f"{name}.* must be"):
        cls(params, **{name: value})
    optimizer = cls(params[:1])
    with pytest.raises(ValueError, match=f"{name}.* must be"):
        optimizer.add_param_group({"params": params[1:], name: value})
    optimizer.add_param_group({"params": params[1:]})
    train(optimizer, params, 1)
    optimizer.param_groups[1][name] = value
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=f"{name}.* must be"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [(fastopt.NvLamb, "max_grad_norm", 0.0), (fastopt.Lamb, "max_grad_norm", math.nan),
     (fastopt.FusedLAMB, "amsgrad", True), (fastopt.RAdam, "differentiable", True), (fastopt.RAdam, "backend", "cuda"),
     (fastopt.RangerLars, "alpha", 1.5), (fastopt.RangerLars, "k", 0), (fastopt.RangerLars, "k", 2.5)],
)  # fmt: skip
def test_each_class_refuses_its_own_bad_settings(cls, name, value):
    with pytest.raises(ValueError, match=name):
        cls(parameters(), **{name: value})


def sparse(param):
    param.grad = param.grad.to_sparse()
    return "sparse gradients.*SparseAdam"


def float8(param):
    param.data = param.data.to(torch.float8_e4m3fn)
    return "does not support the dtype"


def resized(param):
    param.data = param.data[:2]
    return "does not fit"


def expanded(param):
    param.data = param.data[:1].expand(5)
    return "share memory"


@each(FIRST_ORDER)
@pytest.mark.parametrize("spoil", [sparse, float8, resized, expanded])
def test_a_bad_tensor_is_refused_before_the_first_write(cls, spoil, backend):
    params = parameters()
    optimizer = cls(params, backend=backend)
    train(optimizer, params, 1)
    before = snapshot(optimizer)
    with pytest.raises((RuntimeError, TypeError), match=spoil(params[1])):
        optimizer.step()
    assert_same([params[0], optimizer.state_dict()], [before[0][0], before[1]])


@each(ALGORITHMS)
@pytest.mark.parametrize("route", ["ordinary", "unscaled", "fused", "fused_unscaled", "fused_fp16", "fused_8bit"])
def test_an_overflow_under_a_scaler_changes_nothing(cls, route, backend):
    dtype, shape = torch.float16 if route in ("fused_fp16", "fused_8bit") else torch.float32, (3, 2)
    options = {"lr": 0.1, "backend": backend} | ({"k": 2} if takes(cls, "k") else {})
    if route == "fused_8bit" and cls in WITH_8_BITS:
        shape, options = (43, 96), options | {"moments": "8bit", "compensate": "stochastic"}
    params, expected = parameters([shape], dtype), parameters([shape], dtype)
    optimizer, plain = cls(params, fused_amp=route.startswith("fused"), **options), cls(expected, **options)
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=64.0)
    for step, overflows in enumerate([True, False, True, False]):
        give_gradients(expected, step)
        optimizer.zero_grad()
        scaler.scale((params[0] * expected[0].grad * (math.inf if overflows else 1)).sum()).backward()
        if route.endswith("unscaled"):
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if not overflows:
            plain.step()
        assert_same(snapshot(optimizer), snapshot(plain))
    assert scaler.get_scale() == 16


@each(ALGORITHMS)
def test_the_references_form_for_a_gpu_agrees_with_its_shortcuts_for_a_cpu(cls, monkeypatch):
    runs = []
    for _ in range(2):
        params = parameters()
        optimizer = cls(params, lr=0.1, weight_decay=0.1, backend="reference")
        for step in range(9):
            optimizer.found_inf = torch.tensor(float(step in (0, 5)))
            train(optimizer, params, 1, step)
        runs.append([params, optimizer.state_dict()["state"]])
        monkeypatch.setattr(scalars, "is_on_host", lambda tensor: False)
    assert_close(*runs)
    assert params[0].grad._version == 0


@each(FIRST_ORDER)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_reference_steps_on_the_meta_device(cls, dtype):
    """Any wait for the device, or tensor left on the CPU, raises there."""
    params = [torch.nn.Parameter(torch.empty(size, dtype=dtype, device="meta")) for size in (3, (200, 100))]
    options = {"caution": True, "skip_nonfinite": True, "decoupled_decay": True} if cls is fastopt.Lamb else {}
    optimizer = cls(params, lr=torch.empty((), device="meta"), **options)
    optimizer.grad_scale = optimizer.found_inf = torch.empty((), device="meta")
    train(optimizer, params, 2)
    assert all(tensor.is_meta for param in params for tensor in optimizer.state[param].values())
    assert params[0]._version > 0


@each(ALGORITHMS)
def test_a_compiled_training_step_does_not_recompile_as_the_rate_changes(cls, backend):
    graphs, runs = [], []

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for wrap in (lambda function: function, torch.compile(backend=record)):
        params = parameters([(5,)])
        optimizer = cls(params, backend=backend)

        @wrap
        def training_step(optimizer, param):
            optimizer.zero_grad()
            param.sin().sum().backward()
            optimizer.step()

        for step in range(4):
            optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
            with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
                training_step(optimizer, params[0])
        runs.append(params)
    assert graphs
    assert_same(*runs)


@each(ALGORITHMS)
def test_a_checkpoint_follows_a_cast_or_a_resize_before_the_first_step(cls):
    (param,) = parameters([(3, 2)], torch.bfloat16)
    optimizer = cls([param])
    assert "remainder" in optimizer.state_dict()["state"][0]
    param.data = torch.ones(5, 2, dtype=torch.float64, device=DEVICE)
    state = optimizer.state_dict()["state"][0]
    assert "remainder" not in state
    assert {(state[key].dtype, len(state[key])) for key in arrays_of(cls)} == {(torch.float64, 5)}


@each(ALGORITHMS)
def test_loading_makes_no_second_copy_and_may_swap_live_states(cls):
    params = parameters([(1000,)] * 20)
    optimizer = cls(params)
    train(optimizer, params, 1)
    expected = copy.deepcopy(optimizer.state_dict())
    one_copy = peak_bytes(lambda: optimizer.load_state_dict(expected))
    assert peak_bytes(lambda: [optimizer.load_state_dict(expected) for _ in range(2)]) < 1.1 * one_copy
    live = optimizer.state_dict()
    optimizer.load_state_dict(live | {"state": live["state"] | {0: live["state"][1], 1: live["state"][0]}})
    assert_same(optimizer.state[params[1]], expected["state"][0])


@each(ALGORITHMS)
def test_a_first_step_in_inference_mode_spoils_no_later_one(cls, backend):
    params, expected = ([torch.nn.Parameter(randn(4, 6, seed=0)[:, ::2])] for _ in range(2))  # with gaps
    give_gradients(params, 0)
    with torch.inference_mode():
        optimizer = cls(params, backend=backend)
        optimizer.step()
    assert_same(train(optimizer, params, 1, 1), train(cls(expected, backend=backend), expected, 2))


@each(ALGORITHMS)
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("swapped_first", [False, True])
def test_a_copy_hands_state_to_a_swapped_parameter(cls, duplicate, swapped_first):
    params, expected = parameters(), parameters()
    optimizer = cls(params, lr=0.1)
    train(optimizer, params, 3)
    optimizer = optimizer if swapped_first else duplicate(optimizer)
    optimizer.param_groups[0]["params"] = clones(params)
    optimizer = duplicate(optimizer) if swapped_first else optimizer
    swapped = train(optimizer, optimizer.param_groups[0]["params"], 3, 3)
    assert_same(swapped, train(cls(expected, lr=0.1), expected, 6))


@each([fastopt.AdamW, fastopt.RAdam])
def test_a_schedulers_keys_do_not_make_a_checkpoint_foreign_and_a_relatives_do(cls):
    optimizer = cls(parameters())
    saved = optimizer.state_dict() | {"param_groups": [{"params": [0, 1], "lr": 0.5, "initial_lr": 1.0}]}
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] == 0.5
    with pytest.raises(ValueError, match="another algorithm"):
        optimizer.load_state_dict(pytest.importorskip("timm.optim").AdamP(parameters()).state_dict())
