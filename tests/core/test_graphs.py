"""CUDA graphs: what replays, and what is refused. Without a GPU, `make simulate` runs it on a mock."""

import copy
import gc

import pytest
import torch
from torch import nn

import fastopt
from tests.docs.test_pages import GPU_EXAMPLES
from tests.multi_task.support import KINDS, build
from tests.released.test_manuals import GPU_EXAMPLES as RELEASED_EXAMPLES
from tests.support import (
    ALGORITHMS,
    assert_close,
    assert_same,
    clones,
    each,
    give_gradients,
    needs_gpu,
    parameters,
    randn,
    through_disk,
    train,
)
from tests.torchsso.support import build as build_second_order

pytestmark = needs_gpu
SHAPES = [(300, 70), (5,)]
WITH_HOOKS = pytest.mark.parametrize("make", [fastopt.KFAC, build_second_order], ids=["KFAC", "SecondOrderOptimizer"])


def captured(call, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        call()
    return graph


def warmed_up(call):
    """A new stream, on which the call has run."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    torch.cuda.current_stream().wait_stream(stream)
    return stream


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2)).cuda()


def losses_of(model, x):
    return list((model(x) - torch.arange(2.0, device="cuda")).square().mean(0))


@pytest.mark.kernel
@pytest.mark.parametrize("code", GPU_EXAMPLES + RELEASED_EXAMPLES)
def test_the_manuals_example_runs(code):
    exec(code, {})


@pytest.mark.kernel
@each(ALGORITHMS)
@pytest.mark.parametrize("first_mode", [torch.no_grad, torch.inference_mode], ids=["no_grad", "inference_mode"])
@pytest.mark.parametrize("moments", ["float32", "8bit"])
def test_a_captured_step_replays_around_eager_steps_and_loads(cls, first_mode, moments):
    params = parameters(SHAPES) if moments == "float32" else parameters([(70, 96), (5,)], torch.bfloat16)
    options = {} if moments == "float32" else {"compensate": "stochastic"}
    if first_mode is torch.no_grad:
        options |= {"max_grad_norm": 1.0, "skip_nonfinite": True, "ema_decay": 0.75}
    expected, rates = clones(params), [torch.tensor(0.1, device="cuda") for _ in range(2)]
    optimizer, plain = (
        cls([{"params": own, "moments": moments}], lr=rate, **options) for own, rate in zip((params, expected), rates)
    )
    give_gradients(params, 0)
    with first_mode():
        stream = warmed_up(optimizer.step)
    train(plain, expected, 1)
    graph = captured(optimizer.step, stream=stream)
    for step in range(8):
        for rate in rates:
            rate.mul_(0.9)
        if step == 2:
            optimizer.load_state_dict(plain.state_dict())
        optimizer.step() if step == 4 else graph.replay()
        plain.step()
    assert_same([params, optimizer.state_dict()], [expected, plain.state_dict()])


@pytest.mark.kernel
def test_replays_warm_the_average_up_with_batchnorms_statistics_and_a_graph_sees_it_in_the_block():
    model, x = network().append(nn.BatchNorm1d(2).cuda()), randn(8, 6)
    optimizer = fastopt.AdamW(model.parameters(), lr=0.1, ema_decay=0.9999, model=model)
    tensors = [*model.parameters(), model[3].running_mean]
    sum(losses_of(model, x)).backward()
    stream = warmed_up(optimizer.step)
    expected, graph = [tensor.detach().clone() for tensor in tensors], captured(optimizer.step, stream=stream)
    for updates in range(1, 4):
        model[3].running_mean.add_(1)
        if updates == 2:
            optimizer.load_state_dict(through_disk(optimizer.state_dict()))
        graph.replay()
        expected = [old.lerp(new.detach(), 9 / (10 + updates)) for old, new in zip(expected, tensors)]
    seen = torch.empty_like(model[0].weight)
    reading = captured(lambda: seen.copy_(model[0].weight.detach()))
    with optimizer.using_ema_weights():
        reading.replay()
        assert_close([*(tensor.detach() for tensor in tensors), seen], [*expected, expected[0]])


@pytest.mark.kernel
def test_stochastic_weights_that_only_replays_have_stepped_resume_exactly():
    """Loading a blank checkpoint undoes the warm-up."""
    optimizer = fastopt.AdamW(params := parameters(SHAPES, torch.bfloat16), compensate="stochastic")
    blank = optimizer.state_dict()
    train(optimizer, params, 1)
    optimizer.load_state_dict(blank)
    graph = captured(optimizer.step)
    graph.replay()
    resumed = fastopt.AdamW(twins := clones(params), compensate="stochastic")
    resumed.load_state_dict(optimizer.state_dict())
    graph.replay()
    assert_same(train(resumed, twins, 1), params)


@pytest.mark.kernel
@each(ALGORITHMS)
def test_a_load_may_undo_the_warm_up_and_after_a_capture_it_is_in_place(cls):
    params, expected = parameters(SHAPES), parameters(SHAPES)
    optimizer, plain = cls(params), cls(expected)
    blank = optimizer.state_dict()
    give_gradients(params, 0)
    stream = warmed_up(optimizer.step)
    optimizer.load_state_dict(blank)
    graph = captured(optimizer.step, stream=stream)
    for _ in range(2):
        torch._foreach_copy_([param.detach() for param in params], [param.detach() for param in expected])
        kept = copy.deepcopy(again := optimizer.state_dict())
        graph.replay()
        assert_same([params, again], [train(cls(expected), expected, 1), kept])
        optimizer.load_state_dict(again)

    train(plain, expected, 2), graph.replay()
    live = optimizer.state_dict()
    optimizer.load_state_dict(live)
    optimizer.load_state_dict(plain.state_dict())
    assert_same(live["state"], plain.state_dict()["state"])


@pytest.mark.kernel
def test_a_load_in_place_may_swap_live_states():
    optimizer = fastopt.AdamW(params := parameters([(5,)] * 2))
    train(optimizer, params, 1)
    captured(optimizer.step)
    expected, live = copy.deepcopy(optimizer.state_dict()), optimizer.state_dict()
    optimizer.load_state_dict(live | {"state": {0: live["state"][1], 1: live["state"][0]}})
    assert_same([optimizer.state[param] for param in params], [expected["state"][1], expected["state"][0]])


@pytest.mark.kernel
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capturing_without_a_warm_up_is_refused():
    params = parameters(SHAPES)
    train(fastopt.Lamb(params), params, 1)
    cold = fastopt.Lamb(params)
    with pytest.raises(RuntimeError, match="before a CUDA graph captures"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        cold.step()


@pytest.mark.kernel
def test_each_graph_keeps_the_gradients_and_settings_that_it_saw():
    params, expected = parameters(SHAPES), parameters(SHAPES)
    optimizer, plain, graphs = fastopt.AdamW(params), fastopt.AdamW(expected), []
    train(optimizer, params, 1), train(plain, expected, 1)
    for step in (1, 2):
        give_gradients(params, step)
        optimizer.param_groups[0]["lr"] = 0.1 * step
        graphs.append((captured(optimizer.step), [param.grad for param in params]))
    for step in (1, 2, 3, 1):
        plain.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"] = 0.1 * step
        train(optimizer, params, 1, step) if step == 3 else graphs[step - 1][0].replay()
        train(plain, expected, 1, step)
    assert_same(params, expected)


@each(ALGORITHMS)
def test_a_pool_serves_a_new_graph_after_the_old_one_is_dropped(cls, backend):
    params, expected, pool = parameters(SHAPES), parameters(SHAPES), torch.cuda.graph_pool_handle()
    optimizer, plain = cls(params, backend=backend), cls(expected, backend=backend)
    train(optimizer, params, 1), train(plain, expected, 1)
    for _ in range(2):
        captured(optimizer.step, pool=pool, stream=warmed_up(optimizer.step)).replay()
        gc.collect()
        plain.step(), plain.step()
    assert_same(params, expected)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_of_products_needs_a_warm_stream_of_its_own(backend):
    params, expected = parameters(SHAPES), parameters(SHAPES)
    optimizer, plain = fastopt.Muon(params, backend=backend), fastopt.Muon(expected, backend=backend)
    stream = warmed_up(lambda: train(optimizer, params, 1))

    def assert_refused(stream):
        with pytest.raises(RuntimeError, match="a stream of its own"):
            captured(optimizer.step, stream=stream)

    assert_refused(torch.cuda.Stream(priority=-1))  # from a pool that no test has stepped on
    two_steps = captured(lambda: (optimizer.step(), optimizer.step()), stream=stream)
    two_steps.replay()
    train(plain, expected, 1), plain.step(), plain.step()
    assert_same(params, expected)
    if hasattr(two_steps, "get_currently_capturing_graph"):  # the versions that free the workspace with a graph
        torch.cuda.synchronize()
        assert_refused(stream)
        del two_steps
        gc.collect()
        assert_refused(stream)
        assert_same(params, expected)


@pytest.mark.parametrize("elsewhere", ["cpu", "cuda:1"])
@pytest.mark.parametrize("moved", [1, 2], ids=["some", "all"])
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_that_would_leave_parameters_out_is_refused(elsewhere, moved):
    if elsewhere != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    params = parameters(SHAPES)
    for param in params[-moved:]:
        param.data = param.data.to(elsewhere)
    optimizer = fastopt.AdamW(params, backend="reference")
    before = clones(train(optimizer, params, 1))
    with pytest.raises(RuntimeError, match=f"parameters on {elsewhere}"):
        captured(optimizer.step)
    assert_same(params, before)


@WITH_HOOKS
@pytest.mark.parametrize("warm_up", [3, 5], ids=["between measurements", "at one"])
def test_passes_that_hooks_measure_are_not_captured_but_inference_is(make, warm_up):
    model, x = network(), randn(16, 6)
    optimizer = make(model, curvature_interval=5, backend="reference")
    for _ in range(warm_up):
        optimizer.step(lambda: sum(losses_of(model, x)).backward())
    with pytest.raises(RuntimeError, match="outside the CUDA graph"):
        captured(lambda: sum(losses_of(model, x)).backward())
    outputs = []
    with torch.no_grad():
        captured(lambda: outputs.append(model(x))).replay()
        assert_close(outputs[0], model(x))


@WITH_HOOKS
@pytest.mark.parametrize("part", [slice(None), slice(2, None)], ids=["the model", "its head"])
@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream", "ignore:Layer .* got a gradient without")
def test_a_model_that_was_graphed_before_its_hooks_came_is_warned_of(make, part):
    model, x = network(), randn(16, 6)
    rest, graphed = model[: part.start or 0], model[part]
    model = nn.Sequential(rest, torch.cuda.make_graphed_callables(graphed, (rest(x).detach().requires_grad_(),)))
    optimizer = make(model, curvature_interval=1, backend="reference")
    with pytest.warns(UserWarning, match=r"no curvature for the layers .*'1.2'|'1.2' got a gradient without"):
        for _ in range(3):
            optimizer.zero_grad()
            sum(losses_of(model, x)).backward()
            optimizer.step()


def test_a_curvature_that_would_replay_a_backward_pass_twice_is_refused():
    model, x = network(), randn(16, 6)
    model[2] = torch.cuda.make_graphed_callables(model[2], (randn(16, 8).requires_grad_(),))
    optimizer = build_second_order(model, "Fisher", skip_layers=["2"], backend="reference")
    labels = torch.zeros(16, dtype=torch.int64, device="cuda")
    with pytest.raises(RuntimeError, match="make_graphed_callables"):
        optimizer.step(fastopt.get_closure_for_fisher(optimizer, model, x, labels))


@each(KINDS)
def test_the_tasks_backward_passes_are_not_captured(cls):
    model, x = network(), randn(16, 6)
    method = build(cls, list(model.parameters()), 2, backend="reference")
    with pytest.raises(RuntimeError, match="outside the CUDA graph"):
        captured(lambda: method.backward(losses_of(model, x)))


@each([fastopt.PCGrad, fastopt.MetaBalance])
def test_a_graphed_model_takes_one_backward_pass_for_each_forward_pass(cls):
    plain, x, found = network(), randn(16, 6), []
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(plain), (x,))
    for model in (plain, graphed):
        method = build(cls, list(model.parameters()), 2, backend="reference")
        for task in (0, 1):
            method.backward({task: losses_of(model, x)[task]})
        method.merge()
        found.append([param.grad for param in model.parameters()])
    assert_close(*found)

    losses = losses_of(graphed, x)
    with pytest.raises(RuntimeError, match="make_graphed_callables"):
        method.backward(losses)
    method.backward({0: losses[0]}, retain_graph=True)
    with pytest.raises(RuntimeError, match="make_graphed_callables"):
        method.backward({1: losses[1]})


@pytest.mark.kernel
def test_muons_graphs_outlive_the_rounds_that_they_were_captured_with(monkeypatch):
    monkeypatch.setattr("fastopt.kernels.matrices.LARGEST_ROUND", 1000)
    params, expected = (parameters([(12, 40), (12, 40), (16, 16)]) for _ in range(2))
    optimizer, plain = fastopt.Muon(params), fastopt.Muon(expected)
    stream = warmed_up(lambda: train(optimizer, params, 1))
    train(plain, expected, 1)
    graph, grads = captured(optimizer.step, stream=stream), [params[0].grad, expected[0].grad]
    params[0].grad = expected[0].grad = None
    optimizer.step(), plain.step()
    gc.collect()
    params[0].grad, expected[0].grad = grads
    graph.replay(), plain.step()
    assert_same(params, expected)
