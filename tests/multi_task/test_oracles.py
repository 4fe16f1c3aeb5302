import collections

import pytest
import torch

import fastopt
from fastopt.reference.engine.gradvac import visiting_order
from tests.multi_task.support import literal_gradvac, literal_metabalance, losses_for, merged
from tests.support import DEVICE, INTERPRETED, assert_close, clones, golden, parameters, randn


def assert_relatively_close(actual, expected, tolerance=1e-6):
    assert (actual.double() - expected).norm() <= tolerance * expected.norm()


def sgd(params):
    return torch.optim.SGD(params, lr=0.1)


@pytest.mark.parametrize("run", golden("multi_task")[:3], ids=lambda run: run["name"])
def test_metabalance_golden_runs(run, backend):
    params = parameters(run["shapes"])
    balance = fastopt.MetaBalance(params, **run["kwargs"], backend=backend)
    for grads, expected in zip(run["grads"], run["merged"]):
        balance.zero_grad()
        balance.step(losses_for(params, grads))
        assert_close([param.grad for param in params], expected, 1e-5)


@pytest.mark.parametrize("run", golden("multi_task")[3:], ids=lambda run: run["name"])
def test_gradvacamp_golden_runs(run, backend):
    params = clones(run["init"])
    vaccine = fastopt.GradVacAMP(2, sgd(params), DEVICE, **run["kwargs"], backend=backend)
    for calls in run["grads"]:
        for grads in calls:
            vaccine.backward(losses_for(params, grads))
        vaccine.step()
    assert_close([params, vaccine.rho_T], [run["final"], run["rho_T"]], 2e-6)


def test_the_original_gradvacamps_checkpoint_loads(backend):
    run = golden("checkpoints")[3]
    params = clones(run["init"])
    inner = torch.optim.SGD(params, lr=0.1, momentum=0.9)
    vaccine = fastopt.GradVacAMP(2, inner, DEVICE, **run["kwargs"], backend=backend)
    vaccine.load_state_dict(run["state_dict"])
    for grads in run["grads"]:
        vaccine.backward(losses_for(params, grads))
        vaccine.step()
    assert_close(params, run["final"], 2e-6)


def test_the_original_metabalances_checkpoint_starts_afresh():
    params = parameters([(3,)])
    balance = fastopt.MetaBalance(params)
    group = {"relax_factor": 0.5, "beta": 0.0, "params": [0]}
    balance.load_state_dict({"state": {0: {"sum_gradient": torch.ones(3)}}, "param_groups": [group]})
    (grad,) = merged(balance, params, [[torch.ones(3, device=DEVICE)], [4 * torch.ones(3, device=DEVICE)]])
    assert grad.tolist() == [3.5] * 3
    assert list(balance.state[params[0]]) == ["norms"]


@pytest.mark.parametrize("name", ["GradVac", "PCGrad"])
def test_two_tasks_match_torchjd(name, backend):
    aggregation = pytest.importorskip("torchjd.aggregation")
    oracle = aggregation.GradVac(beta=0.3, eps=0.0) if name == "GradVac" else aggregation.PCGrad()
    params = parameters([(6,)])
    method = getattr(fastopt, name)(sgd(params), 2, backend=backend, **{"beta": 0.3} if name == "GradVac" else {})
    for _ in range(10):
        jacobian = randn(2, 6) + 0.7 * randn(6)
        assert_relatively_close(merged(method, params, jacobian[:, None])[0], oracle(jacobian.double()))


@pytest.mark.parametrize(("tasks", "size"), [(1, 9), (3, 2100), (5, 700), (8, 530), (11, 40), (64, 20)])
@pytest.mark.parametrize("update", ["always", "on_correction"])
def test_gradvac_follows_the_three_steps(tasks, size, update, backend):
    if tasks > 11 and backend == "triton" and INTERPRETED:
        pytest.skip("too slow to interpret; `make simulate` runs it compiled")
    params = parameters([(size,)])
    method = fastopt.GradVac(sgd(params), tasks, beta=0.4, target_update=update, seed=7, backend=backend)
    targets = torch.zeros(tasks, tasks, dtype=torch.float64)
    for merges in range(3 if tasks < 64 else 1):
        grads = randn(tasks, size) + randn(tasks, 1) * randn(size)
        expected = literal_gradvac(grads.double(), targets, 0.4, 7, merges, update == "always")
        assert_relatively_close(merged(method, params, grads[:, None])[0], expected)
        assert_close(method.rho_T.double().cpu(), targets)


@pytest.mark.parametrize("sign", [1, -1], ids=["parallel", "opposite"])
@pytest.mark.parametrize("angle", [1e-2, 1e-4])
def test_nearly_parallel_gradients_keep_their_digits(sign, angle, backend):
    params = parameters([(600,)])
    method = fastopt.GradVac(sgd(params), 2, beta=0.5, backend=backend)
    targets = torch.zeros(2, 2, dtype=torch.float64)
    for merges in range(9):
        first = randn(600)
        grads = torch.stack([first, sign * (first + angle * randn(600))])
        expected = literal_gradvac(grads.double(), targets, 0.5, 0, merges)
        assert_relatively_close(merged(method, params, grads[:, None])[0], expected, 1e-5)


@pytest.mark.parametrize("group_by", ["model", "param_group", "tensor"])
def test_group_by_says_what_a_vector_is(group_by, backend):
    params = parameters([(4,), (2, 3), (5,)])
    members = {"model": [[0, 1, 2]], "param_group": [[0, 1], [2]], "tensor": [[0], [1], [2]]}[group_by]
    method = fastopt.GradVac(sgd(params[:2]), 3, beta=0.3, group_by=group_by, backend=backend)
    method.optimizer.add_param_group({"params": params[2:]})
    targets = torch.zeros(len(members), 3, 3, dtype=torch.float64)
    for merges in range(3):
        grads = [[randn(*param.shape) for param in params] for _ in range(3)]
        grads[1][0] = None
        result = merged(method, params, grads)
        grads[1][0] = torch.zeros_like(params[0])
        for indices, own in zip(members, targets):
            *vectors, actual = (torch.cat([task[i].flatten() for i in indices]).double() for task in [*grads, result])
            assert_relatively_close(actual, literal_gradvac(vectors, own, 0.3, 0, merges))
    assert_close(method.rho_T.double().cpu(), targets[0] if group_by == "model" else targets)


@pytest.mark.parametrize("tasks", [1, 3, 8, 9, 64])
def test_metabalance_follows_its_two_steps(tasks, backend):
    params = parameters([(1100,), (3,)])
    groups = [{"params": params[:1]}, {"params": params[1:], "relax_factor": 0.2, "beta": 0.5}]
    balance = fastopt.MetaBalance(groups, backend=backend)
    norms = torch.zeros(2, tasks, dtype=torch.float64)
    for _ in range(2):
        grads = [randn(tasks, 1100) * randn(tasks, 1), randn(tasks, 3)]
        result = merged(balance, params, list(zip(*grads)))
        for index, settings in enumerate([(0.7, 0.9), (0.2, 0.5)]):
            assert_relatively_close(result[index], literal_metabalance(grads[index].double(), norms[index], *settings))
            assert_close(balance.state[params[index]]["norms"].double().cpu(), norms[index])


def test_the_order_is_a_fair_shuffle_that_depends_on_the_seed():
    orders = [visiting_order(3, 0, torch.tensor(merges))[1].tolist() for merges in range(1200)]
    counts = collections.Counter(map(tuple, orders))
    assert len(counts) == 6 and all(150 < count < 250 for count in counts.values())
    assert orders[:20] != [visiting_order(3, 1, torch.tensor(merges))[1].tolist() for merges in range(20)]


@pytest.mark.parametrize("tasks", [2, 11])
@pytest.mark.parametrize(("size", "gain"), [(1.0, 1.0), (1e30, 1.0), (1e-20, 1.0), (1e-30, 1e50), (1e30, 1e-50)])
def test_terms_that_cancel_a_millionfold_keep_45_bits(tasks, size, gain, backend):
    """Plain float32 would be wrong by a tenth of it. A gain puts the weights beyond float32's range."""
    params, weights = parameters([(601,)]), gain * (1 + torch.rand(tasks, dtype=torch.float64, device=DEVICE))
    grads = size * randn(tasks, 601).double()
    grads[-1] = -(weights[:-1] @ grads[:-1].float().double()) / weights[-1] + 1e-6 * size * randn(601).sign()
    grads = grads.float()
    method = fastopt.GradientSurgery(params, tasks, lambda gram: weights, backend=backend)
    (found,), expected = merged(method, params, grads[:, None]), weights @ grads.double()
    assert ((found - expected).abs() <= 2**-24 * expected.abs() + 2**-45 * (weights @ grads.double().abs())).all()


def test_an_infinite_earlier_gradient_stays_infinite(backend):
    params = parameters([(2,)])
    params[0].grad = torch.tensor([torch.inf, 1.0], device=DEVICE)
    method = fastopt.PCGrad(params, 2, backend=backend)
    method.backward([params[0].sum()] * 2)
    method.merge()
    assert params[0].grad.tolist() == [torch.inf, 3]


@pytest.mark.kernel
@pytest.mark.parametrize("cls", [fastopt.MetaBalance, fastopt.GradVac])
def test_sums_that_are_added_in_two_stages_are_the_gradients_norms(cls, monkeypatch, launches):
    monkeypatch.setattr("fastopt.kernels.sums.TERMS_PER_PROGRAM", 32)
    params = parameters([(5,), (0,), (21_000,), (4097,)])
    method, grads = cls(params, num_tasks=3, backend="triton"), [[randn(*p.shape) for p in params] for _ in range(3)]
    merged(method, params, grads)
    norms = torch.stack([torch.stack([grad.double().norm() for grad in task]) for task in grads]).T
    assert_close(method.last_merge.norms.double(), norms if cls is fastopt.MetaBalance else norms.norm(dim=0), 1e-7)
    assert launches.count("_add_partials") == 2
    grads[1][2][-1] = torch.inf
    assert merged(method, params, grads)[0].isnan().all()
