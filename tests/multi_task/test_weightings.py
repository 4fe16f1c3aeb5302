"""UPGrad, and weightings of the user's own."""

import copy
import math

import pytest
import torch

import fastopt
from tests.multi_task.support import Evening, build, losses_for, merged
from tests.support import DEVICE, INTERPRETED, assert_close, assert_same, parameters, randn, through_disk

JACOBIANS = {
    "random": lambda tasks: randn(tasks, 40),
    "two dimensions": lambda tasks: randn(tasks, 2),
    "one line": lambda tasks: randn(tasks, 1) * randn(9),
    "opposite and equal": lambda tasks: (-1) ** torch.arange(tasks, device=DEVICE)[:, None] * randn(9),
    "some zero": lambda tasks: randn(tasks, 3) * (randn(tasks, 1) > 0),
    "far apart in size": lambda tasks: randn(tasks, 5) * 10 ** (2 * randn(tasks, 1)),
    "ties": lambda tasks: randn(tasks, 3).round(),
}


def upgrad_of(jacobian, backend, **options):
    params = parameters([jacobian.shape[1:]])
    method = fastopt.UPGrad(params, len(jacobian), **options, backend=backend)
    return merged(method, params, jacobian[:, None])[0], method.last_merge.weights


@pytest.mark.parametrize("tasks", [1, 2, 5, 9, 17, 64])
@pytest.mark.parametrize("kind", JACOBIANS)
def test_upgrad_is_torchjds_times_the_number_of_tasks(kind, tasks, backend):
    pytest.importorskip("quadprog")
    if tasks > 5 and backend == "triton" and INTERPRETED:
        pytest.skip("too slow to interpret; `make simulate` runs it compiled")
    jacobian = JACOBIANS[kind](tasks)
    exact = jacobian.double().cpu()
    weighting = pytest.importorskip("torchjd.aggregation").UPGradWeighting()
    expected = tasks * weighting(exact @ exact.T / exact.square().sum().clamp(min=1e-300)) if exact.any() else 1
    grad, weights = upgrad_of(jacobian, backend)
    assert_close(weights.double().cpu(), expected * torch.ones(tasks).double(), 1e-7)
    assert (grad.cpu() - weights.double().cpu() @ exact).norm() <= 2e-7 * weights.cpu().double() @ exact.norm(dim=1)


@pytest.mark.parametrize("scale", [1.0, 1e-6, 1e-30])
def test_upgrad_by_hand_at_any_size(scale, backend):
    """G = [[1, −1], [−1, 2]] and tr G = 3, so each problem frees the other weight, at −K₀₁ / Kⱼⱼ."""
    grad, weights = upgrad_of(scale * torch.tensor([[1.0, 0.0], [-1.0, 1.0]], device=DEVICE), backend)
    first, second = 1 + 1 / (1 + 3e-4), 1 + 1 / (2 + 3e-4)
    assert weights.tolist() == pytest.approx([first, second], rel=1e-7)
    assert (grad / scale).tolist() == pytest.approx([first - second, second], rel=1e-6)


def test_upgrad_of_zero_gradients_is_their_sum(backend):
    assert upgrad_of(torch.zeros(3, 4, device=DEVICE), backend)[1].tolist() == [1, 1, 1]


def test_upgrad_solves_for_each_vector(backend):
    params, grads = parameters([(3,), (2,)]), [randn(4, 3), randn(4, 2)]
    method = fastopt.UPGrad(params, 4, group_by="tensor", backend=backend)
    assert_close(merged(method, params, list(zip(*grads))), [upgrad_of(own, "reference")[0] for own in grads])


@pytest.mark.parametrize("name", ["MGDA", "IMTLG", "AlignedMTL", "GradVac"])
def test_a_torchjd_weighting_gives_its_aggregators_result_and_resumes(name, backend):
    aggregation = pytest.importorskip("torchjd.aggregation")
    params, oracle = parameters([(6,)]), getattr(aggregation, name)()
    scaler, saved = torch.amp.GradScaler(DEVICE.type, init_scale=1024.0), None
    for _ in range(3):
        weighting = getattr(aggregation, f"{name}Weighting")()
        method = fastopt.GradientSurgery(params, 2, weighting, scaler=scaler, backend=backend)
        blank = method.state_dict()
        if saved:
            method.load_state_dict(saved)
        jacobian = randn(2, 6)
        assert_close(merged(method, params, jacobian[:, None])[0] / 1024, oracle(jacobian.double()).float())
        saved = through_disk(method.state_dict())
    method.load_state_dict(blank)
    assert not weighting.state_dict()


def test_a_weighting_sees_each_unscaled_matrix_that_is_finite_and_not_zero(backend):
    params, seen = parameters([(2,), (2,), (2,)]), []
    options = {"group_by": "tensor", "scaler": torch.amp.GradScaler(DEVICE.type), "backend": backend}
    method = fastopt.GradientSurgery(params, 2, lambda gram: seen.append(gram) or [2, -1], **options)
    first, second = randn(2, 2), randn(2, 2)
    result = merged(method, params, list(zip(first, 0 * first, second)))
    assert_close(seen, [own.double() @ own.double().T for own in (first, second)], 1e-14)
    assert_close([grad / 2**16 for grad in result], [2 * own[0] - own[1] for own in (first, 0 * first, second)])
    assert all(grad.isnan().all() for grad in merged(method, params, list(zip(first, math.inf * first, second))))
    assert len(seen) == 2


def test_a_weighting_that_fails_loses_nothing():
    params = parameters([(2,)])
    method = fastopt.GradientSurgery(params, 2, lambda gram: gram)
    method.backward(losses_for(params, torch.eye(2, device=DEVICE)[:, None]))
    with pytest.raises(ValueError, match=r"must give 2 weights.*\(2, 2\)"):
        method.merge()
    method.weighting = lambda gram: torch.tensor([3, 4])
    method.merge()
    assert params[0].grad.tolist() == [3, 4]


def test_what_is_no_weighting_is_refused():
    aggregation = pytest.importorskip("torchjd.aggregation")
    for weighting, advice in ((aggregation.MGDA(), "MGDAWeighting"), (Evening, "callable"), ("mgda", "callable")):
        with pytest.raises(TypeError, match=advice):
            fastopt.GradientSurgery(parameters(), 2, weighting)


def test_another_weightings_state_is_refused():
    params = parameters([(2,)])
    source = build(fastopt.GradientSurgery, params, 2)
    merged(source, params, randn(2, 1, 2))
    for weighting in (torch.nn.Linear(2, 2), torch.diagonal):
        method = fastopt.GradientSurgery(torch.optim.SGD(params), 2, weighting)
        before = copy.deepcopy(method.state_dict())
        with pytest.raises(ValueError, match="match the weighting"):
            method.load_state_dict(source.state_dict())
        assert_same(method.state_dict(), before)


@pytest.mark.parametrize("loss", [None, 0.0], ids=["absent", "flat"])
@pytest.mark.parametrize("name", ["MGDA", "IMTLG", "AlignedMTL", "Mean"])
def test_a_weighting_sees_only_the_tasks_that_have_a_gradient(name, loss, backend):
    aggregation, params, jacobian = pytest.importorskip("torchjd.aggregation"), parameters([(6,)]), randn(2, 6)
    method = fastopt.GradientSurgery(params, 3, getattr(aggregation, f"{name}Weighting")(), backend=backend)
    first, last = losses_for(params, jacobian[:, None])
    method.backward([first, None if loss is None else loss * params[0].sum(), last])
    method.merge()
    assert_close(params[0].grad, getattr(aggregation, name)()(jacobian.double()).float())


def test_a_lone_task_has_the_weight_one(backend):
    shared, head = params = parameters([(2,), (2,)])
    method = fastopt.GradientSurgery(params, 2, lambda gram: [3, 5], group_by="tensor", backend=backend)
    method.backward([shared[0], shared[1] + 2 * head.sum()])
    method.merge()
    assert (shared.grad.tolist(), head.grad.tolist()) == ([3, 5], [2, 2])


@pytest.mark.parametrize(
    "make",
    [
        lambda aggregation: aggregation.GradVacWeighting(),
        lambda aggregation: aggregation.PCDWeighting(),
        lambda aggregation: aggregation.CRMOGMWeighting(aggregation.MGDAWeighting()),
        lambda aggregation: aggregation.ConstantWeighting(torch.ones(3, dtype=torch.float64)),
        lambda aggregation: lambda gram: [1, 2, 3],
    ],
    ids=["GradVac", "PCD", "CRMOGM", "Constant", "a list"],
)
def test_one_that_cannot_take_fewer_tasks_is_refused_and_nothing_is_lost(make):
    params, jacobian = parameters([(6,)]), randn(3, 6)
    method, expected = (
        fastopt.GradientSurgery(params, 3, make(pytest.importorskip("torchjd.aggregation"))) for _ in range(2)
    )
    *present, absent = losses_for(params, jacobian[:, None])
    method.backward([*present, None])
    with pytest.raises(ValueError, match="must take the others alone"):
        method.merge()
    method.backward({2: absent})
    torch.manual_seed(0)
    method.merge()
    result = params[0].grad
    torch.manual_seed(0)
    assert_same(result, merged(expected, params, jacobian[:, None])[0])


@pytest.mark.parametrize("name", ["ExcessMTL", "MoDo", "SDMGrad"])
def test_one_that_needs_the_gradients_is_refused(name):
    aggregation = pytest.importorskip("torchjd.aggregation")
    weighting = getattr(aggregation, f"{name}Weighting")()
    for each in (weighting, aggregation.CRMOGMWeighting(weighting)):
        with pytest.raises(TypeError, match=f"{name}Weighting takes the tasks' gradients themselves"):
            fastopt.GradientSurgery(parameters(), 2, each)
