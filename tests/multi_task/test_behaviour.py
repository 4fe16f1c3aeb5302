import copy
import math
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastopt
from tests.multi_task.support import KINDS, METHODS, TWO_KINDS, build, losses_for, merged, statistics_of
from tests.support import (
    DEVICE,
    assert_close,
    assert_same,
    clones,
    each,
    parameters,
    randn,
    scramble,
    takes,
    through_disk,
)


def vector(*values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


def task_gradients(params, tasks, step):
    return [
        [randn(*p.shape, seed=100 * step + 10 * task + index, dtype=p.dtype) for index, p in enumerate(params)]
        for task in range(tasks)
    ]


class TwoHeads(torch.nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.trunk = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4, bias=False)
        self.heads = torch.nn.ModuleList(torch.nn.Linear(4, 1, bias=False) for _ in range(2))
        self.reentrant = reentrant

    def forward(self, x):
        x = self.stem(x).tanh()
        x = self.trunk(x) if self.reentrant is None else checkpoint(self.trunk, x, use_reentrant=self.reentrant)
        return [(head(x).float() - target).square().mean() for head, target in zip(self.heads, (1, -2))]


def test_pcgrad_by_group_with_private_heads(backend):
    params = parameters([(2,), (1,), (1,)])
    method = build(fastopt.PCGrad, [{"params": [p]} for p in params], 2, group_by="param_group", backend=backend)
    grads = [[vector(1, 0), vector(2), None], [vector(-1, 1), None, vector(2)]]
    assert_close(merged(method, params, grads), [vector(0.5, 1.5), vector(2), vector(2)])
    assert not method.rho_T.any()


@each(METHODS)
def test_opposite_equal_and_zero_gradients_give_finite_results(cls, backend):
    params, g = parameters([(5,)]), randn(5)
    method = build(cls, params, 3, **{"beta": 0.9} if takes(cls, "beta") else {}, backend=backend)
    for factors in [(1, -1, 1), (1, -3, 0), (1, 1, 1), (1, 1, 1), (1, 1, 1), (1, -1, 1), (0, 0, 0)]:
        (grad,) = merged(method, params, [[factor * g] for factor in factors])
        assert grad.norm() < 100 * g.norm()
    assert not grad.any()
    assert all(values.isfinite().all() for values in statistics_of(method))


@each(METHODS[:-1])
@pytest.mark.parametrize("scale", [1e-6, 1e-25, 1e25])
def test_the_result_scales_with_the_gradients(cls, scale, backend):
    params = parameters([(7,)])
    grads = randn(3, 1, 7)
    (plain,), (scaled,) = (merged(build(cls, params, 3, backend=backend), params, s * grads) for s in (1, scale))
    assert_close(scaled / scale, plain)


def test_a_long_silent_task_does_not_overflow_the_ratio(backend):
    params = parameters([(1,)])
    balance = fastopt.MetaBalance(params, backend=backend)
    balance.state[params[0]]["norms"] = vector(1e3, 1e-44)
    assert merged(balance, params, [[vector(1e3)], [vector(0)]])[0].item() == 1e3
    assert merged(balance, params, [[vector(1e3)], [vector(1e-37)]])[0].item() == pytest.approx(8e3, rel=1e-5)


@each(METHODS)
def test_frozen_unused_empty_and_unmanaged_parameters(cls, backend):
    first, frozen, unused, empty, last, guest = parameters([(3,), (2,), (2,), (0,), (), (4,)])
    frozen.requires_grad_(False)
    data = randn(2).requires_grad_()
    reached = [first, empty, last, guest, data]
    grads = task_gradients(reached, 2, 0)
    result = merged(build(cls, [first, frozen, unused, empty, last], 2, backend=backend), reached, grads)
    twins = clones(reached[:3])
    assert_same(result[:3], merged(build(cls, twins, 2, backend=backend), twins, grads))
    assert_close(result[3:], [grads[0][index] + grads[1][index] for index in (3, 4)])
    assert frozen.grad is None and unused.grad is None


def test_adamw_does_not_decay_an_unused_parameter():
    used, unused = parameters()
    before = unused.detach().clone()
    vaccine = fastopt.GradVac(torch.optim.AdamW([used, unused], weight_decay=0.5), 2)
    vaccine.backward([used.sum(), used.square().sum()])
    vaccine.step()
    assert_same(unused.detach(), before)
    assert used.grad is None


@each(METHODS)
@pytest.mark.parametrize("layout", ["plain", "transposed", "shared"])
def test_an_earlier_grad_is_added_to_and_is_no_tasks(cls, layout, backend):
    params = parameters([(3, 3), (3, 3)])
    grads, earlier = task_gradients(params, 2, 0), randn(3, 3)
    expected = merged(build(cls, params, 2, backend=backend), params, grads)
    params[0].grad = earlier.T.contiguous().T if layout == "transposed" else earlier.clone()
    params[1].grad = held = params[0].grad if layout == "shared" else earlier.clone()
    method = build(cls, params, 2, backend=backend)
    method.backward(losses_for(params, grads))
    method.merge()
    method.merge()
    kept = cls is not fastopt.GradVacAMP
    assert_close([param.grad for param in params], [grad + kept * earlier for grad in expected])
    assert (params[1].grad is held) == (kept and layout != "shared")


@each(TWO_KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_calls_accumulate_in_float32(cls, dtype, backend):
    params = parameters([(9,), (2, 2)], dtype)
    singles = [torch.nn.Parameter(param.detach().float()) for param in params]
    first = task_gradients(params, 2, 0)
    small = [[grad * 2**-10 for grad in task] for task in task_gradients(params, 2, 1)]
    small[0][1] = None
    method, expected = build(cls, params, 2, backend=backend), build(cls, singles, 2, backend="reference")
    for grads in [first] + [small] * 40:
        method.backward(losses_for(params, grads))
        expected.backward(losses_for(singles, grads))
    method.merge()
    expected.merge()
    assert_close([param.grad for param in params], [single.grad.to(dtype) for single in singles])


@each(TWO_KINDS)
def test_dtypes_and_layouts_mix(cls, backend):
    params = parameters([(530,)], torch.bfloat16) + parameters([(2, 3, 2, 2)]) + parameters([(9,)], torch.float16)
    singles = [torch.nn.Parameter(param.detach().float().clone()) for param in params]
    params[1].data = params[1].data.contiguous(memory_format=torch.channels_last)
    grads = task_gradients(params, 3, 0)
    result = merged(build(cls, params, 3, backend=backend), params, grads)
    expected = merged(build(cls, singles, 3, backend="reference"), singles, grads)
    for grad, exact in zip(result, expected):
        if grad.dtype == torch.float32:
            assert_close([grad], [exact])
        else:  # summed in float32, so a value near a tie may round to either neighbour
            spacing = torch.finfo(grad.dtype)
            torch.testing.assert_close(grad, exact.to(grad.dtype), rtol=spacing.eps, atol=spacing.eps * spacing.tiny)
    assert result[1].stride() == params[1].stride()


@each(TWO_KINDS)
def test_autograds_tensors_are_neither_copied_nor_written(cls, backend):
    a, b = parameters([(4,), (4,)])
    seen = []
    a.register_hook(lambda grad: seen.append((grad, grad.clone())))
    method = build(cls, [a, b], 2, backend=backend)
    for call in range(2):
        method.backward([(a + b).sum(), ((a + b) * 2).sum()])  # one expanded tensor serves both
        if call == 0:
            assert (
                getattr(method, "_merger", method)._totals.entries[id(a)].grads[0].data_ptr() == seen[0][0].data_ptr()
            )
    method.merge()
    assert_same(a.grad, b.grad)
    assert all(torch.equal(grad, copied) for grad, copied in seen)


@pytest.mark.parametrize("stack", [list, torch.stack])
def test_mean_divides_only_where_every_task_reaches(stack, backend):
    params = parameters([(1,), (1,), (1,)])
    method = build(fastopt.PCGrad, params, 2, reduction="mean", backend=backend)
    method.backward(stack(losses_for(params, [[vector(1), vector(2), vector(4)], [vector(3), None, vector(0)]])))
    method.merge()
    assert [param.grad.item() for param in params] == [2, 2, 2]


@each(TWO_KINDS)
def test_the_graph_is_freed_unless_it_is_asked_for(cls):
    (param,) = parameters([(3,)])
    method, losses = build(cls, [param], 2), [param.exp().sum(), param.sin().sum()]
    method.backward(losses, retain_graph=True)
    if cls is fastopt.MetaBalance:
        method.balance_GradMagnitudes(losses)
    method.backward(losses)
    with pytest.raises(RuntimeError, match="second time"):
        losses[1].backward()


@each(METHODS)
@pytest.mark.parametrize("where", ["managed", "guest"])
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_gradient_that_is_not_finite_leaves_the_statistics(cls, where, bad, backend):
    params = parameters([(3,), (3,), (3,)])
    method = build(cls, params[:2], 2, backend=backend)
    merged(method, params, task_gradients(params, 2, 0))
    before, grads = statistics_of(method), task_gradients(params, 2, 1)
    grads[1][1 if where == "managed" else 2][0] = bad
    assert not any(grad.isfinite().any() for grad in merged(method, params, grads))
    assert_same(statistics_of(method), before)


@each(KINDS)
@pytest.mark.parametrize("unscale", ["not", "inner", "outer"])
def test_an_overflow_under_autocast_costs_one_step(cls, unscale, backend):
    runs = []
    for batches, scale in (([0, math.inf, 1, 2], 256.0), ([0, 1, 2], 32.0)):
        model, scaler = TwoHeads().to(DEVICE), torch.amp.GradScaler(DEVICE.type, init_scale=scale)
        method = build(cls, model.parameters(), 2, scaler=scaler, backend=backend)
        inner = getattr(method, "optimizer", None) or torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in batches:
            with torch.autocast(DEVICE.type, torch.bfloat16):
                losses = model(randn(6, 4, seed=batch) if batch != math.inf else randn(6, 4) * batch)
            method.backward(losses)
            method.merge()
            if unscale != "not":
                scaler.unscale_(method if unscale == "outer" and cls is not fastopt.MetaBalance else inner)
            if cls is fastopt.MetaBalance:
                scaler.step(inner)
                scaler.update()
                inner.zero_grad()
            else:
                method.step()
        assert scaler.get_scale() == (128 if len(batches) == 4 else 32)
        runs.append((list(model.parameters()), statistics_of(method)))
    assert_same(*runs)


@each(TWO_KINDS)
@pytest.mark.parametrize("variant", ["reentrant", "non-reentrant", "compiled"])
def test_checkpointed_and_compiled_models_give_the_same_gradients(cls, variant):
    runs = []
    for plain in (True, False):
        model = TwoHeads(None if plain or variant == "compiled" else variant == "reentrant").to(DEVICE)
        method = build(cls, [model.stem.weight, model.trunk.weight], 2)
        torch.compiler.reset()
        forward = torch.compile(model, backend="aot_eager") if variant == "compiled" and not plain else model
        with torch._functorch.config.patch(donated_buffer=False):
            method.backward(forward(randn(6, 4, seed=0)))
        method.merge()
        runs.append([param.grad for param in model.parameters()])
    assert_close(*runs)


def test_what_a_compiled_model_cannot_do_is_refused():
    torch.compiler.reset()
    model = TwoHeads().to(DEVICE)
    compiled = torch.compile(model, backend="aot_eager")
    with pytest.raises(RuntimeError, match="Compile the trunk and each head separately"):
        build(fastopt.GradVac, model.parameters(), 2, reduction="mean").backward(compiled(randn(6, 4)))
    sum(compiled(randn(6, 4))).backward()  # compiles the backward pass with donated buffers
    earlier = model.trunk.weight.grad
    with pytest.raises(RuntimeError, match="donated_buffer = False"):
        build(fastopt.GradVac, model.parameters(), 2).backward(compiled(randn(6, 4)))
    assert model.trunk.weight.grad is earlier


@each(METHODS)
@pytest.mark.parametrize("how", ["state_dict", "deepcopy", "pickle"])
def test_a_resumed_run_is_the_unbroken_run(cls, how, backend):
    def run(method, first):
        params = method.param_groups[0]["params"]
        for step in range(first, first + 2):
            method.backward(losses_for(params, task_gradients(params, 4, step)))
            method.step()
        return [params, [param.grad for param in params], statistics_of(method)]

    method = build(cls, parameters([(5,)]), 4, backend=backend, **({"seed": 3} if takes(cls, "seed") else {}))
    params = run(method, 0)[0]
    method.zero_grad()
    if how == "state_dict":
        resumed = build(cls, clones(params), None if cls is fastopt.MetaBalance else 4, backend=backend)
        saved = through_disk(method.state_dict())
        resumed.load_state_dict(saved)
        scramble(saved)
    else:
        resumed = copy.deepcopy(method) if how == "deepcopy" else pickle.loads(pickle.dumps(method))
    assert_same(run(resumed, 2), run(method, 2))


@each(METHODS)
def test_a_checkpoint_that_does_not_fit_changes_nothing(cls):
    params, others = parameters([(3,)]), parameters([(3,)])
    method, three_tasks, adam = build(cls, params, 2), build(cls, others, 3), torch.optim.AdamW(others)
    merged(method, params, task_gradients(params, 2, 0))
    merged(three_tasks, others, task_gradients(params, 3, 0))
    adam.step()
    before = copy.deepcopy(method.state_dict())
    for foreign in (adam, three_tasks)[: 2 if cls in METHODS[:4] else 1]:  # the others keep nothing for each task
        with pytest.raises(ValueError, match="cannot load this checkpoint"):
            method.load_state_dict(foreign.state_dict())
    assert_same(method.state_dict(), before)


@each(METHODS)
def test_bad_losses_are_refused_before_anything_changes(cls):
    (param,) = parameters([(3,)])
    method = build(cls, [param], 2)
    for losses in ([param.sum()] * 3, [param.sum(), param], [param.sum(), 1.0], param.sum(), param[None, :2]):
        with pytest.raises(ValueError, match="loss"):
            method.backward(losses)
    with pytest.raises(ValueError, match="not named"):
        method.backward({0: param.sum(), "de": param.sum()})
    method.merge()
    assert param.grad is None
    if cls is fastopt.GradVacAMP:
        assert merged(method, [param], [[vector(1, 2, 3)]])[0].tolist() == [1, 2, 3]
    else:
        with pytest.raises(ValueError, match="2 tasks"):
            method.backward([param.sum()])


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [(fastopt.MetaBalance, "relax_factor", 1.0), (fastopt.MetaBalance, "beta", math.nan), (fastopt.GradVac, "beta", 2),
     (fastopt.GradVac, "reduction", "max"), (fastopt.GradVac, "group_by", "layer"), (fastopt.GradVac, "seed", 0.5),
     (fastopt.GradVac, "target_update", "never"), (fastopt.GradVac, "num_tasks", 65),
     (fastopt.MetaBalance, "num_tasks", 0)],
)  # fmt: skip
def test_bad_settings_are_refused(cls, name, value):
    options = {name: value}
    with pytest.raises(ValueError, match=f"{name} must be"):
        build(cls, parameters(), options.pop("num_tasks", 2), **options)


@pytest.mark.parametrize("on_wrapper", [True, False])
def test_schedulers_closures_and_offloading(on_wrapper, backend):
    (param,) = parameters([(1,)])
    start = param.item()
    vaccine = fastopt.GradVac(torch.optim.SGD([param], lr=1.0), 2, cpu_offload=True, backend=backend)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(vaccine if on_wrapper else vaccine.optimizer, 0.5)
    vaccine.backward([100 * param.sum()] * 2)
    vaccine.zero_grad()
    for _ in range(2):
        assert vaccine.step(closure=lambda: vaccine.backward([param.sum(), 2 * param.sum()]) or "result") == "result"
        scheduler.step()
    assert param.item() == pytest.approx(start - 4.5)


@each(METHODS)
def test_the_reference_merges_on_the_meta_device(cls):
    params = [torch.nn.Parameter(torch.empty(size, device="meta")) for size in (3, 5)]
    method = build(cls, params, 3)
    method.backward([params[0].sum() + params[1].sum(), params[0].sum(), params[1].sum()])
    method.merge()
    assert all(tensor.is_meta for tensor in [params[0].grad, params[1].grad, *statistics_of(method)])


def test_optimizers_that_need_more_than_a_gradient_are_refused():
    model = torch.nn.Linear(2, 2)
    for inner in (torch.optim.LBFGS(model.parameters()), fastopt.SecondOrderOptimizer(model, "Cov", {}, {})):
        with pytest.raises(TypeError, match="first-order"):
            fastopt.GradVac(inner, 2)


@each([fastopt.MetaBalance, fastopt.GradVac])
def test_a_graph_that_saved_the_gradient_notices_a_merge_into_it(cls, backend):
    (param,), (factor,) = parameters([(4,)]), parameters([(4,)])
    method = build(cls, [param], 2, backend=backend)
    param.grad = earlier = randn(4)
    penalty = (factor * earlier).sum()
    method.backward(losses_for([param], [[randn(4)], [randn(4)]]))
    method.merge()
    assert param.grad is earlier
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        penalty.backward()


def test_a_weight_beyond_float32s_range_gives_a_finite_16_bit_sum(backend):
    """The helper's gradient is 1e50 times too small, and MetaBalance lifts it to half the main task's."""
    params = parameters([(4,)], torch.bfloat16)
    grads = [[torch.full_like(params[0], size)] for size in (2.0**83, 2.0**-83)]
    (grad,) = merged(fastopt.MetaBalance(params, relax_factor=0.5, backend=backend), params, grads)
    assert_same(grad, torch.full_like(grad, 1.5 * 2.0**83))
