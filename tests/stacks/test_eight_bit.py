"""8-bit moments, stochastic rounding and float32 weights, on several ranks."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import fastopt
from tests.stacks.support import assert_same_on_all_ranks, fit, joined, sharded, weights, zero_checkpoint
from tests.support import assert_close, assert_same, each, parameters, randn

OPTIONS = {"lr": 0.01, "weight_decay": 0.1, "moments": "8bit", "compensate": "stochastic"}


def network(dtype=torch.bfloat16):
    """Its 67 rows shard unevenly, and its last layer's one row leaves most ranks an empty shard."""
    torch.manual_seed(0)
    return nn.ModuleList([nn.Linear(64, 67), nn.Linear(4096, 1, bias=False)]).to(dtype)


def fsdp(dtype=torch.bfloat16):
    return sharded(nn.Sequential(*network(dtype)), [])


def step_on_given_gradients(model, optimizer, steps):
    """Gradients that are the same on any number of ranks, so that only the optimizer can differ."""
    for step in steps:
        for place, param in enumerate(model.parameters()):
            grad = randn(*param.shape, seed=10 * step + place, dtype=param.dtype)
            is_cut = isinstance(param, DTensor)
            param.grad = distribute_tensor(grad, param.device_mesh, param.placements) if is_cut else grad
        optimizer.step()
    optimizer.zero_grad()
    return weights(model)


def assert_nearly_all_equal(actual, expected):
    """A norm's last bit depends on the shards, and may round an element the other way."""
    assert all((one != other).float().mean() < 2e-3 for one, other in zip(actual, expected, strict=True))


def check_ddp(backend):
    model = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, 1)).bfloat16()
    model.register_forward_pre_hook(lambda _, rows: rows[0].bfloat16())
    model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    torch.manual_seed(dist.get_rank())
    optimizer = fastopt.Lamb(model.parameters(), **OPTIONS, backend=backend)
    before, after = model(joined(0)).detach(), fit(model, optimizer, range(3))
    assert_same_on_all_ranks([after, optimizer.state_dict()])
    assert "exp_avg_codes" in optimizer.state[model.module[1].weight] and not torch.equal(model(joined(0)), before)


def test_ddps_ranks_stay_identical(backend, ranks):
    ranks(2, check_ddp, backend)


def check_orders(stack):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3))).bfloat16()
    model = sharded(model, [], replicas=2) if stack == "hsdp" else model  # or gradients are averaged by hand
    results = []
    for grouped in (lambda params: params, lambda params: [{"params": [param]} for param in params]):
        params = list(model.parameters())
        optimizer = fastopt.AdamW(grouped(params[::-1] if dist.get_rank() else params), **OPTIONS)
        results.append(step_on_given_gradients(model, optimizer, range(2)))
    assert_same_on_all_ranks(results)


@pytest.mark.parametrize("stack", ["plain", "hsdp"])
def test_so_they_do_if_they_list_their_parameters_in_different_orders(stack, ranks):
    ranks(2, check_orders, stack)


def train_in_two_groups():
    model = network()
    groups = [{"params": [param for param in model.parameters() if param.dim() == dim]} for dim in (2, 1)]
    return step_on_given_gradients(model, fastopt.AdamW(groups, **OPTIONS), range(2))


def check_usual_groups(expected):
    assert_same(train_in_two_groups(), expected)


@pytest.mark.skipif(torch.cuda.is_available(), reason="these ranks are on the CPU")
def test_the_usual_groups_draw_the_bits_of_one_process(ranks):
    ranks(2, check_usual_groups, train_in_two_groups())


def check_zero_resume():
    def build():
        model = network()
        return model, ZeroRedundancyOptimizer(model.parameters(), functools.partial(fastopt.AdamW, **OPTIONS), lr=0.01)

    (model, optimizer), (twin, resumed) = build(), build()
    step_on_given_gradients(model, optimizer, range(2))
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(zero_checkpoint(optimizer))
    assert_same(step_on_given_gradients(twin, resumed, [2, 3]), step_on_given_gradients(model, optimizer, [2, 3]))


@pytest.mark.parametrize("size", [1, 2])
def test_zero_resumes_with_the_same_random_bits(size, ranks):
    ranks(size, check_zero_resume)


def save_and_go_on(cls, folder, backend):
    model, single = fsdp(), network()
    optimizer = cls(model.parameters(), **OPTIONS, backend=backend)
    step_on_given_gradients(model, optimizer, range(2))
    assert sum(isinstance(state.get("exp_avg_scales"), DTensor) for state in optimizer.state.values()) == 2
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))), checkpoint_id=folder / "saved")
    result = step_on_given_gradients(model, optimizer, range(2, 4))
    assert_nearly_all_equal(result, step_on_given_gradients(single, cls(single.parameters(), **OPTIONS), range(4)))
    torch.save(result, folder / f"expected{dist.get_rank()}.pt")


def load_and_go_on(cls, folder, backend, check):
    model = fsdp()
    optimizer = cls(model.parameters(), **OPTIONS, backend=backend)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    dcp.load(state, checkpoint_id=folder / "saved")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    check(step_on_given_gradients(model, optimizer, range(2, 4)), torch.load(folder / "expected0.pt"))

    plain = cls(model.parameters(), compensate="stochastic")
    with pytest.raises(dcp.CheckpointException, match="exp_avg"):  # rather than take codes for moments
        dcp.load({"optimizer": get_state_dict(model, plain)[1]}, checkpoint_id=folder / "saved")


@each([fastopt.AdamW, fastopt.Lamb])
def test_fsdp_equals_one_process_and_resumes_on_any_number_of_ranks(cls, backend, ranks, tmp_path):
    ranks(2, save_and_go_on, cls, tmp_path, backend)
    ranks(2, load_and_go_on, cls, tmp_path, backend, assert_same)
    ranks(3, load_and_go_on, cls, tmp_path, "reference", assert_nearly_all_equal)


def check_conversions():
    for old, new in (("float32", "8bit"), ("8bit", "float32")):
        runs = []
        for model, options in ((network(), None), (fsdp(), None), (fsdp(), StateDictOptions(full_state_dict=True))):
            source, receiver = (fastopt.RAdam(model.parameters(), **OPTIONS | {"moments": each}) for each in (old, new))
            step_on_given_gradients(model, source, range(2))
            saved = source.state_dict()
            for state in saved["state"].values() if options else ():
                state.update({key: value.full_tensor() for key, value in state.items() if isinstance(value, DTensor)})
            receiver.load_state_dict(saved)
            runs.append(step_on_given_gradients(model, receiver, range(2, 3)))
        assert_same(runs[1:], runs[:1] * 2)


def test_sharded_and_whole_checkpoints_convert(ranks):
    ranks(2, check_conversions)


def check_other_axes(backend):
    mesh = init_device_mesh("cpu", (2, 2))
    cases = {
        ((64, 128), (Shard(0), Shard(1))): True,
        ((64, 96), (Replicate(), Shard(1))): False,
        ((16, 9, 32), (Shard(1), Replicate())): True,
        ((16, 32, 9), (Shard(2), Shard(0))): False,
    }
    whole = nn.ParameterList(parameters([shape for shape, _ in cases]))
    cut = nn.ParameterList(distribute_tensor(p.detach().clone(), mesh, at) for p, (_, at) in zip(whole, cases))
    optimizer = fastopt.AdamW(cut, **OPTIONS, backend=backend)
    result = step_on_given_gradients(cut, optimizer, range(2))
    assert ["exp_avg_codes" in optimizer.state[param] for param in cut] == list(cases.values())
    assert_same_on_all_ranks(result)
    for ours, start, exact in zip(
        result,
        weights(whole),
        step_on_given_gradients(whole, fastopt.AdamW(whole, lr=0.01, weight_decay=0.1), range(2)),
    ):
        assert (ours - exact).norm() < 0.1 * (exact - start).norm()
    scales = optimizer.state[cut[0]]["exp_avg_sq_scales"].full_tensor()
    grads = [randn(64, 128, seed=seed) for seed in (0, 10)]
    assert_close(scales, (1e-3 * (grads[0] ** 2 + grads[1] ** 2)).sqrt().view(64, 4, 32).amax(2), 1e-3)


def test_a_shard_along_another_axis_keeps_float32_if_it_would_cut_a_block(backend, ranks):
    ranks(4, check_other_axes, backend)


def check_weights_in_and_out():
    model, single = fsdp(), network(torch.float32)
    optimizer = fastopt.RangerLars(model.parameters(), lr=0.01)
    optimizer.load_float32_state_dict(model, start := {k: v.clone() for k, v in single.state_dict().items()})
    exported = optimizer.float32_state_dict(model)
    assert all(isinstance(value, DTensor) for value in exported.values())
    assert_close({name: value.full_tensor() for name, value in exported.items()}, start, 2e-7)
    fast = step_on_given_gradients(model, optimizer, range(2))
    with optimizer.using_slow_weights():
        assert_same(weights(model), [value.bfloat16() for value in start.values()])
        assert_same(
            *([value.to_local() for value in each.values()] for each in (optimizer.float32_state_dict(model), exported))
        )
    assert_same(weights(model), fast)
    optimizer.load_float32_state_dict(model, exported)
    assert_close(
        {name: value.full_tensor() for name, value in optimizer.float32_state_dict(model).items()}, start, 2e-7
    )


def check_zero():
    model, plain_model = network(), network()
    zero = ZeroRedundancyOptimizer(model.parameters(), fastopt.RangerLars, lr=0.01)
    step_on_given_gradients(model, zero, range(2))
    for refused in (lambda: zero.optim.float32_state_dict(model), zero.optim.using_slow_weights().__enter__):
        with pytest.raises(RuntimeError, match="consolidated"):
            refused()
    zero.consolidate_state_dict()
    if dist.get_rank() == 0:
        receiver, plain = fastopt.RangerLars(model.parameters()), fastopt.RangerLars(plain_model.parameters(), lr=0.01)
        receiver.load_state_dict(zero.state_dict())
        step_on_given_gradients(plain_model, plain, range(2))
        assert_same(receiver.float32_state_dict(model), plain.float32_state_dict(plain_model))


def test_under_zero_an_export_is_refused_with_advice_that_works(ranks):
    ranks(2, check_zero)


def test_float32_and_slow_weights_stay_sharded(ranks):
    ranks(2, check_weights_in_and_out)
