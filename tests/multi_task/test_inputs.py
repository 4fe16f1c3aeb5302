"""Names, absent tasks, sparse and complex gradients, merging without an optimizer, and what a merge shows."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fastopt
from bench.counts import count, peak_bytes
from tests.every_class import process_group_for
from tests.multi_task.forms import NAMES, Mixed, Run, a_batch_a_task, batch, one_call, present
from tests.multi_task.support import KINDS, METHODS, TWO_KINDS, WRAPPERS, build, losses_for, merged, statistics_of
from tests.support import DEVICE, assert_close, assert_same, clones, each, parameters, randn, through_disk

# Every form at once


@each(KINDS)
def test_sparse_tables_and_a_batch_a_task_equal_dense_ones_and_one_call(cls, backend):
    run, expected = Run(cls, Mixed(), backend=backend), Run(cls, Mixed(sparse=False), backend="reference")
    assert_close(run.fit(range(3)), expected.fit(range(3), one_call))
    assert_close(statistics_of(run.method), statistics_of(expected.method), 2e-6)
    assert_close(*([own.method.last_merge.norms, own.method.last_merge.weights] for own in (run, expected)), 2e-6)


@each(KINDS)
def test_they_accumulate(cls, backend):
    def in_halves(method, model, step):
        for half in range(2):
            for task in present(step):
                method.backward({task: model(batch(step, task).chunk(2)[half], task) / 2})

    assert_close(Run(cls, Mixed(), backend=backend).fit(range(2), in_halves), Run(cls, Mixed()).fit(range(2)))


@each(KINDS)
def test_an_overflow_costs_them_one_step(cls, backend):
    def backward(method, model, step):
        if step is None:
            method.backward({"de": model(batch(0, 0), 0), "fr": math.inf * model.left(batch(0, 0) % 20).sum()})
        else:
            a_batch_a_task(method, model, step)

    runs = []  # of a real model, since PyTorch's scaler takes no complex gradient
    for steps, scaler in (([0, None, 1], torch.amp.GradScaler(DEVICE.type, init_scale=256.0)), ([0, 1], None)):
        run = Run(cls, Mixed(dtype=torch.float32), scaler=scaler, backend=backend)
        runs.append([run.fit(steps, backward), statistics_of(run.method)])
    assert_close(*runs)


@each(KINDS)
def test_they_resume_exactly(cls, backend):
    run, resumed = (Run(cls, Mixed(), backend=backend) for _ in range(2))
    run.fit([0])
    resumed.model.load_state_dict(run.model.state_dict())
    resumed.method.load_state_dict(through_disk(run.method.state_dict()))
    assert_same(*([own.fit([1, 2]), statistics_of(own.method)] for own in (resumed, run)))


# Names and absent tasks


@each(METHODS)
def test_tasks_go_by_name_or_index(cls):
    params, grads = parameters([(4,)]), randn(3, 1, 4)
    (expected,) = merged(build(cls, params, 3), params, grads)
    params[0].grad, method = None, build(cls, params, list(NAMES))
    first, second, third = losses_for(params, grads)
    method.backward({"ja": third, 0: first, "fr": None})
    method.backward([None, second, None])
    method.backward({})
    for losses, message in (
        ({"es": first}, "'es'.*'de', 'fr', 'ja'"),
        ({3: first}, "0 to 2"),
        ({0: first, "de": first}, "two"),
    ):
        with pytest.raises(ValueError, match=message):
            method.backward(losses)
    method.merge()
    assert_same(params[0].grad, expected)
    assert (method.num_tasks, method.task_names) == (3, NAMES)
    method.backward([None] * 3)
    method.merge()
    assert method.last_merge is None


@pytest.mark.parametrize("names", [["a", "a"], [], {"a", "b"}, "ab", [0, 1], list(map(str, range(65)))])
def test_bad_names_are_refused(names):
    with pytest.raises(ValueError, match="num_tasks must be"):
        fastopt.UPGrad(parameters(), names)


def test_metabalance_takes_the_names_of_its_first_mapping_or_its_checkpoint():
    (param,) = parameters([(2,)])
    balance, resumed = fastopt.MetaBalance([param]), fastopt.MetaBalance([param])
    balance.step({"click": param.sum(), "buy": None})
    resumed.load_state_dict(through_disk(balance.state_dict()))
    assert resumed.task_names == balance.task_names == ("click", "buy")


@each(METHODS)
def test_statistics_of_tasks_in_another_order_are_refused(cls):
    params = parameters()
    with pytest.raises(ValueError, match="its tasks are"):
        build(cls, params, ["a", "b"]).load_state_dict(build(cls, params, ["b", "a"]).state_dict())


@pytest.mark.parametrize("absent", [0, 1, 63])
def test_an_absent_task_keeps_its_norm_and_a_constant_loss_does_not(absent, backend):
    (param,) = parameters([(1,)])
    balance, tasks = fastopt.MetaBalance([param], beta=0.5, backend=backend), 64 if absent == 63 else 3
    balance.step([4 * param.sum()] * tasks)
    losses = [torch.zeros(())] * 2 + [4 * param.sum()] + [4 * param.sum()] * (tasks - 3)
    losses[absent] = None
    balance.step(losses)
    expected = [1, 1] + [3] * (tasks - 2)
    expected[absent] = 2
    assert balance.state[param]["norms"].tolist() == expected


def test_an_absent_task_keeps_its_targets(backend):
    params = parameters([(5,)])
    vaccine = fastopt.GradVac(params, 3, beta=0.5, backend=backend)
    merged(vaccine, params, randn(3, 1, 5))
    before = vaccine.rho_T.clone()
    vaccine.backward([*losses_for(params, randn(2, 1, 5)), None])
    vaccine.merge()
    assert (vaccine.rho_T != before).tolist() == [[False, True, False], [True, False, False], [False] * 3]


@each(TWO_KINDS)
def test_a_batch_a_task_holds_one_tasks_activations(cls):
    model, x = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(20))).to(DEVICE), randn(4096, 8)
    method = build(cls, model.parameters(), 4)

    def step(calls):
        for tasks in calls:
            method.backward({task: model(x).mean() for task in tasks})
        method.merge()

    one = peak_bytes(lambda: model(x).mean().backward())
    assert peak_bytes(lambda: step([[0], [1], [2], [3]])) < 1.02 * one < peak_bytes(lambda: step([range(4)])) / 3


# Sparse gradients


def lookups(table, rows, factor=1.0):
    return factor * F.embedding(torch.tensor(rows, device=DEVICE, dtype=torch.int64), table, sparse=True).sum()


SPARSE_LOSSES = {
    "repeated rows": (True, lambda table: [lookups(table, [1, 1, 4]), lookups(table, [4, 2], -3.0)]),
    "no rows": (True, lambda table: [lookups(table, []), lookups(table, [])]),
    "one dense": (False, lambda table: [lookups(table, [1, 4]), -table.square().sum()]),
    "the other dense": (False, lambda table: [-table.square().sum(), lookups(table, [1, 4])]),
    "rows and elements": (
        True,
        lambda table: [
            lookups(table, [0, 3]),
            -table.gather(1, torch.ones(2, 1, dtype=torch.int64, device=DEVICE), sparse_grad=True).sum(),
        ],
    ),
}


@each(TWO_KINDS)
@pytest.mark.parametrize("case", SPARSE_LOSSES)
@pytest.mark.parametrize("managed", [True, False])
@pytest.mark.parametrize("earlier", [None, torch.Tensor.to_dense, torch.Tensor.to_sparse], ids=["", "dense", "sparse"])
def test_a_sparse_result_equals_the_dense_one(cls, case, managed, earlier):
    stays_sparse, losses_of = SPARSE_LOSSES[case]
    table, other = parameters([(5, 2), (1,)])
    dense = [torch.autograd.grad(loss, table)[0].to_dense() for loss in losses_of(table)]
    method, oracle = (build(cls, [table if managed else other], 2, steps=False) for _ in range(2))
    expected = merged(oracle, [table], [[2 * grad] for grad in dense])[0] + (earlier is not None)
    table.grad = earlier and earlier(torch.ones_like(table))
    for _ in range(2):
        method.backward(losses_of(table))
    method.merge()
    assert table.grad.is_sparse == (stays_sparse and earlier is not torch.Tensor.to_dense)
    assert_close(table.grad.to_dense(), expected)


def test_one_row_of_one_expanded_value_is_not_dropped():
    (table,) = parameters([(3, 1)])
    method = fastopt.PCGrad([table], 2)
    method.backward([table.sum(), lookups(table, [1])])
    method.merge()
    assert table.grad.flatten().tolist() == [1, 2, 1]


def test_a_16_bit_table_is_summed_in_float32_and_keeps_no_view_of_the_batch():
    table, ids = (
        nn.Embedding(4, 1, sparse=True, dtype=torch.bfloat16, device=DEVICE),
        torch.ones(1024, device=DEVICE).long(),
    )
    method = fastopt.PCGrad(torch.optim.SparseAdam(table.parameters()), 1)
    method.backward([table(ids).sum()])
    ids.zero_()
    method.merge()
    assert table.weight.grad.to_dense().flatten().tolist() == [0, 1024, 0, 0]
    assert table.weight.grad.dtype == torch.bfloat16


@each(TWO_KINDS)
def test_memory_follows_the_rows_that_were_touched(cls):
    def cost(rows):
        (table,) = parameters([(rows, 8)])
        method = build(cls, [table], 2)
        return peak_bytes(lambda: (method.backward([lookups(table, [1, 7]), lookups(table, [7, 9])]), method.merge()))

    assert cost(10) == cost(10_000)


# Complex parameters


@each(KINDS)
def test_a_complex_parameter_counts_as_its_real_view(cls, backend):
    (real,), grads = parameters([(5, 2)]), randn(3, 5, 2)
    param = nn.Parameter(torch.view_as_complex(real.detach().clone()))
    method, expected = build(cls, [param], 3, backend=backend), build(cls, [real], 3, backend="reference")
    method.backward([(param.conj() * torch.view_as_complex(grad)).real.sum() for grad in grads])
    method.merge()
    assert_close(torch.view_as_real(param.grad), merged(expected, [real], grads[:, None])[0])
    assert_close(statistics_of(method), statistics_of(expected))


# What a merge shows


@each(KINDS[1:])
@pytest.mark.parametrize("group_by", ["model", "tensor"])
def test_last_merge_has_the_unscaled_norms_cosines_and_weights(cls, group_by, backend):
    params, grads = parameters([(4,), (4,), (2,)]), randn(3, 2, 4)
    grads[2] = 0
    method = build(cls, params[:2], 3, scaler=torch.amp.GradScaler(DEVICE.type), group_by=group_by, backend=backend)
    assert method.last_merge is None
    result = torch.stack(merged(method, params, [[*task, randn(2)] for task in grads])[:2]) / 2**16
    shown = method.last_merge
    merged(method, params, randn(3, 2, 4))  # which must not change it
    vectors = grads.flatten(1) if group_by == "model" else grads.transpose(0, 1)
    assert count(lambda: (shown.norms, shown.cosines, shown.weights)).reads == 0
    assert_close(shown.norms, vectors.norm(dim=-1))
    assert_close(shown.cosines, F.cosine_similarity(vectors[..., None, :], vectors[..., None, :, :], dim=-1))
    assert_close((shown.weights[..., None] * vectors).sum(-2).view(2, 4), result)


def test_metabalances_last_merge_has_a_row_for_each_tensor(backend):
    params = parameters([(1,), (1,)]) + parameters([(1,)], torch.bfloat16)
    balance = fastopt.MetaBalance(params, relax_factor=0.5, scaler=torch.amp.GradScaler(DEVICE.type), backend=backend)
    balance.step([params[0].sum() + 4 * params[2].sum(), -4 * params[0].sum() + params[2].sum()])
    assert balance.last_merge.cosines is None
    assert balance.last_merge.norms.tolist() == [[1, 4], [0, 0], [4, 1]]
    assert balance.last_merge.weights.tolist() == [[1, 0.625], [1, 1], [1, 2.5]]


# Other tools


@each(WRAPPERS)
def test_given_parameters_a_wrapper_only_merges(cls):
    params, grads = parameters(), [[randn(4, 3), randn(5)] for _ in range(2)]
    twins, method = clones(params), build(cls, [{"params": [param]} for param in params], 2, steps=False)
    method.backward(losses_for(params, grads))
    copied = copy.deepcopy(method)
    method.step()
    assert_same([params, [param.grad for param in params]], [twins, merged(build(cls, twins, 2), twins, grads)])
    assert method.optimizer is None and copied.param_groups[0]["params"][0] is not params[0]
    method.zero_grad()
    assert params[0].grad is None


@pytest.mark.parametrize("given", [nn.Linear(1, 1), torch.optim.SGD, torch.ones(2), None])
def test_what_is_neither_an_optimizer_nor_parameters_is_refused(given):
    with pytest.raises(TypeError, match=r"model.parameters\(\)"):
        fastopt.UPGrad(given, 2)


@each(TWO_KINDS)
def test_a_monitor_reads_a_rate_that_reaches_no_checkpoint_or_other_optimizer(cls):
    groups = [{"params": iter(parameters())}]
    method = build(cls, groups, 2, steps=False)
    assert method.param_groups[0]["lr"] == 0 and "lr" not in method.state_dict()["param_groups"][0]
    (group,) = torch.optim.SGD(groups, lr=0.5).param_groups
    assert (group["lr"], len(group["params"])) == (0.5, 2)
    assert build(cls, [group], 2, steps=False).param_groups[0] is group


def test_a_checkpoint_without_an_optimizers_settings_keeps_the_receivers():
    params = parameters()
    method = build(fastopt.GradVac, params, 2)
    method.load_state_dict(fastopt.GradVac(params, 2).state_dict())
    assert method.param_groups[0]["momentum"] == 0.5


@each(TWO_KINDS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_post_accumulate_hook_runs_once_on_the_merged_gradient(cls, reentrant):
    (managed, guest, unreached), data, seen = parameters([(2,)] * 3), randn(2).requires_grad_(), []
    for leaf in (managed, guest, unreached, data):
        leaf.register_post_accumulate_grad_hook(lambda leaf: seen.append((id(leaf), leaf.grad.tolist())))
    method = build(cls, [managed, unreached], 2)
    total = checkpoint(lambda x: x + managed + guest, data, use_reentrant=reentrant)
    method.backward([total[0], total[1]])
    assert seen == [(id(data), [1, 1])]
    method.merge()
    assert sorted(seen) == sorted((id(leaf), [1, 1]) for leaf in (managed, guest, data))


@pytest.mark.parametrize("source", ["a function", "a function's alias", "a hook"])
@pytest.mark.parametrize("calls", [[(0, 1)], [(0,), (1,)]], ids=["one call", "a call each"])
def test_a_gradient_in_a_reused_buffer_counts_for_its_own_task(source, calls):
    """As a CUDA graph's do."""
    weight, buffer = nn.Parameter(torch.ones(2)), torch.zeros(2)

    class ThroughBuffer(torch.autograd.Function):
        forward = staticmethod(lambda ctx, tensor: tensor.clone())
        backward = staticmethod(lambda ctx, grad: buffer.copy_(grad)[:] if "alias" in source else buffer.copy_(grad))

    if source == "a hook":
        weight.register_hook(buffer.copy_)
    method = fastopt.PCGrad([weight], num_tasks=2)
    for tasks in calls:
        output = weight if source == "a hook" else ThroughBuffer.apply(weight)
        method.backward({task: (task + 1) * output[task] for task in tasks})
    method.merge()
    assert weight.grad.tolist() == [1, 2]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_custom_functions_new_gradients_are_not_copied(reentrant):
    layer = nn.Linear(3, 2)
    method = fastopt.PCGrad(layer.parameters(), num_tasks=2)
    x = torch.ones(4, 3, requires_grad=True)
    output = checkpoint(layer, x, use_reentrant=True) if reentrant else torch.compile(layer, backend="aot_eager")(x)
    with torch._functorch.config.patch(donated_buffer=False):
        operations = count(lambda: method.backward(list(output.square().sum(0)))).operations
    assert operations.count("clone") <= 1  # the input's gradient


@each(KINDS)
def test_a_sparse_table_is_merged_on_its_own_device_under_another_default(cls):
    table = nn.Embedding(5, 2, sparse=True, device=DEVICE)
    method = build(cls, list(table.parameters()), 2, steps=False)
    losses = list(table(torch.tensor([3], device=DEVICE))[0])
    with torch.device("meta"):
        method.backward(losses)
        method.merge()
    assert (table.weight.grad.to_dense() > 0).sum(1).tolist() == [0, 0, 0, 2, 0]


@pytest.mark.parametrize("is_distributed", [False, True], ids=["alone", "searching for its model"])
def test_the_parameters_that_a_merge_has_reached_can_have_their_tensors_swapped(is_distributed):
    """`Module.to` does that for DTensors, and it refuses a tensor that has a weak reference."""
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).to(DEVICE)
    with process_group_for(fastopt.DistributedSecondOrderOptimizer if is_distributed else None):
        balance = fastopt.MetaBalance(model[0].parameters())
        for _ in range(2):
            balance.step(list(model(randn(3, 4)).mean(0)))
            for param in model.parameters():
                torch.utils.swap_tensors(param, nn.Parameter(torch.ones_like(param)))
    assert all(param.eq(1).all() for param in model.parameters())
