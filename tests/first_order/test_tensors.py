import copy
import gc
import random
from typing import get_type_hints

import pytest
import torch

import fastopt
from tests.support import (
    ALGORITHMS,
    DEVICE,
    ELEMENTWISE,
    FIRST_ORDER,
    arrays_of,
    assert_close,
    assert_same,
    clones,
    each,
    exact,
    flattened,
    give_gradients,
    parameters,
    randn,
    replaced_class,
    takes,
    tolerance_for,
    train,
)

SHAPE = (4, 3, 1, 2)


def at_offset(values, offset):
    return values.new_zeros(values.numel() + offset)[offset:].view(values.shape).copy_(values)


LAYOUTS = {
    "contiguous": torch.Tensor.clone,
    "channels_last": lambda t: t.clone(memory_format=torch.channels_last),
    "transposed": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    "strided": lambda t: t.new_zeros(*t.shape, 2)[..., 0].copy_(t),
    "unit_axis": lambda t: t.contiguous().clone().as_strided(t.shape, (t[0].numel(), t.shape[3], 99, 1)),
    "misaligned": lambda t: at_offset(t, 1),
}


def plain_run(cls, params, steps, **options):
    twins = [torch.nn.Parameter(param.detach().clone(memory_format=torch.contiguous_format)) for param in params]
    return train(cls(flattened(twins), lr=0.1, backend="reference", **options), twins, steps)


@each(FIRST_ORDER)
def test_empty_tensors_scalars_and_empty_groups(cls, backend):
    params = parameters([(0,), (3,), (0, 2), (7,), ()])
    expected = plain_run(cls, params, 2)
    optimizer = cls([{"params": []}, {"params": params}], lr=0.1, backend=backend)
    assert_close(train(optimizer, params, 2), expected)
    assert not torch.equal(params[-1], parameters([()] * 5)[-1])
    optimizer.zero_grad()
    optimizer.step()
    assert_close(params, expected)
    if optimizer._counter:
        assert [group[optimizer._counter].item() for group in optimizer.param_groups] == [3, 3]


@each(ALGORITHMS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_elements_pair_by_index(cls, layout, backend):
    values = [param.detach() for param in parameters([SHAPE] * 3)]
    weight_layouts, grad_layouts = (layout, layout, "contiguous"), (layout, "contiguous", layout)
    params = [torch.nn.Parameter(LAYOUTS[name](value)) for name, value in zip(weight_layouts, values)]
    strides = [param.stride() for param in params]
    optimizer = cls(flattened(params), lr=0.1, backend=backend)
    for step in range(2):
        give_gradients(params, step)
        for param, name in zip(params, grad_layouts):
            param.grad = LAYOUTS[name](param.grad)
        optimizer.step()
    assert_close(params, plain_run(cls, values, 2), tolerance_for(cls, backend))
    assert [param.stride() for param in params] == strides


@each(FIRST_ORDER)
@pytest.mark.parametrize("view", [lambda t: t[0].expand(4, 3), torch._neg_view], ids=["expanded", "negated"])
def test_a_gradient_whose_values_are_not_in_its_memory(cls, view, backend):
    (param,), (twin,) = parameters([(4, 3)]), parameters([(4, 3)])
    param.grad = view(randn(4, 3))
    twin.grad = param.grad.contiguous().resolve_neg()
    cls([param], backend=backend).step()
    cls([twin], backend=backend).step()
    assert_same(param, twin)


@each(ALGORITHMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_view_at_any_offset_gives_the_same_bits_and_spares_its_neighbours(cls, dtype, backend):
    (expected,) = parameters([(9, 229)], dtype)
    values = expected.detach().clone()
    train(cls([expected], lr=0.1, backend=backend), [expected], 2)
    for offset in (1, 2, 8):
        buffer = torch.full((2100,), 7.0, dtype=dtype, device=DEVICE)
        param = torch.nn.Parameter(buffer[offset : offset + 2061].view(9, 229).copy_(values))
        train(cls([param], lr=0.1, backend=backend), [param], 2)
        assert_same(param, expected)
        assert (buffer[:offset] == 7).all() and (buffer[offset + 2061 :] == 7).all()


@each(FIRST_ORDER)
def test_a_parameter_listed_twice_is_updated_once(cls, backend):
    params = parameters()
    expected = plain_run(cls, params, 2)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = cls([*params, params[0]], lr=0.1, backend=backend)
    assert_close(train(optimizer, params, 2), expected, tolerance_for(cls, backend))


@pytest.mark.parametrize("name", ["RAdam", "AdamW", "Lamb"])
def test_parameters_that_share_memory_are_stepped_in_turn(name, backend):
    original = replaced_class(name)
    buffers = []
    for cls, extra in ((original, {"foreach": False}), (getattr(fastopt, name), {"backend": backend})):
        buffers.append(randn(20, seed=0))
        params = [torch.nn.Parameter(buffers[-1][part]) for part in (slice(5, 20), slice(0, 12), slice(0, 20, 2))]
        train(cls(params, lr=0.1, weight_decay=0.1, **extra), params, 2)
    assert_close(*buffers)


def replace_data(optimizer, param):
    param.data = param.data.t().contiguous().t()


def replace_state(optimizer, param):
    state, key = optimizer.state[param], arrays_of(type(optimizer))[0]
    state[key] = state[key].t().contiguous().t().double().cpu()


def move_data(optimizer, param):
    param.data = param.data.clone()


def move_state(optimizer, param):
    state = optimizer.state[param]
    state.update({key: state[key].clone() for key in arrays_of(type(optimizer))})


def replace_state_data(optimizer, param):
    for tensor in optimizer.state[param].values():
        tensor.data = tensor.data.clone()


def assign_counters_as_ints(optimizer, param):
    for holder in (optimizer.state[param], optimizer.param_groups[0]):
        holder.update({key: int(holder[key]) for key in ("step", "step_counter") if key in holder})


def share_a_counter(optimizer, param):
    counting = [state for state in optimizer.state.values() if "step" in state]
    for state in counting:
        state["step"] = counting[0]["step"]


def swap_the_parameter(optimizer, param):
    optimizer.param_groups[0]["params"] = clones(optimizer.param_groups[0]["params"])


@each(ALGORITHMS)
@pytest.mark.parametrize(
    "change",
    [replace_data, replace_state, move_data, move_state, replace_state_data, assign_counters_as_ints, share_a_counter,
     swap_the_parameter],
)  # fmt: skip
def test_tensors_may_be_replaced_between_steps(cls, change, backend):
    params = parameters()
    expected = plain_run(cls, params, 3)
    optimizer = cls(params, lr=0.1, backend=backend)
    train(optimizer, params, 1)
    change(optimizer, params[0])
    assert_close(
        train(optimizer, optimizer.param_groups[0]["params"], 2, first=1), expected, tolerance_for(cls, backend)
    )
    assert len(optimizer.state_dict()["state"]) == 2


@each(ALGORITHMS)
def test_a_change_of_layout_at_the_same_address_is_seen(cls, backend):
    runs = []
    for each_backend in ("reference", backend):
        params = parameters([(3, 3)])
        optimizer = cls(params, lr=0.1, backend=each_backend)
        train(optimizer, params, 1)
        params[0].data = params[0].data.t()
        runs.append(train(optimizer, params, 1, first=1))
    assert_close(*runs, tolerance_for(cls, backend))


@each(FIRST_ORDER)
def test_the_model_may_be_cast_after_the_optimizer_is_built(cls, backend):
    model = torch.nn.Linear(3, 2, bias=False)
    optimizer = cls(model.parameters(), lr=0.1, backend=backend)
    optimizer.state_dict()
    for step, dtype in enumerate([torch.bfloat16, torch.float32, torch.float16]):
        before = model.to(DEVICE, dtype).weight.detach().clone()
        train(optimizer, [model.weight], 1, step)
        assert ("remainder" in optimizer.state[model.weight]) == (dtype != torch.float32)
        assert 0 < (model.weight - before).abs().max() < 0.3


@each(FIRST_ORDER)
def test_gradients_are_not_written_and_a_parameter_without_one_is_left_alone(cls, backend):
    params = parameters([(5, 2), (5, 2)])
    optimizer = cls(params, weight_decay=0.1, backend=backend)
    train(optimizer, params, 1)
    params[0].grad, params[1].grad, version = None, 100 * randn(5, 2), params[0]._version
    before = [params[0].detach().clone(), params[1].grad.clone(), copy.deepcopy(optimizer.state[params[0]])]
    optimizer.step()
    assert_same([params[0], params[1].grad, optimizer.state[params[0]]], before)
    assert params[0]._version == version


@each(FIRST_ORDER)
def test_backward_through_an_older_graph_raises(cls, backend):
    params = parameters()
    loss = params[0].square().sum()
    train(cls(params, backend=backend), params, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each(ALGORITHMS)
def test_a_step_keeps_no_gradient_alive(cls, backend):
    params = parameters()
    optimizer = cls(params, backend=backend)
    train(optimizer, params, 2)
    grad = torch.utils.weak.TensorWeakRef(params[0].grad)
    optimizer.zero_grad()
    assert grad() is None


@pytest.mark.kernel
@each(ALGORITHMS)
@pytest.mark.parametrize("seed", range(6))
def test_kernels_agree_with_the_plain_reference_on_random_problems(cls, seed):
    choose = random.Random(f"{cls.__name__} {seed}").choice
    flags = [name for name, kind in get_type_hints(cls._algorithm.config).items() if kind is bool]
    choices = dict.fromkeys(flags, (True, False)) | {"weight_decay": (0.01, 0.2), "k": (1, 2)}
    choices["betas"] = ((0.9, 0.999), (0.5, 0.9))
    if not cls._algorithm.elementwise:  # float16 may flip an update near 0, and its decay with it
        choices["cautious_wd"] = (False,)
    options = {"lr": 0.05} | {name: choose(values) for name, values in choices.items() if takes(cls, name)}
    sizes = [1, 7, 8, 9, 511, 512, 513, 2047, 2048, 2049, 4100]
    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    drawn = [(choose(sizes), choose(dtypes), choose(list(LAYOUTS)), choose(list(LAYOUTS))) for _ in range(3)]
    runs = []
    for backend in ("reference", "triton"):
        params = [
            torch.nn.Parameter(LAYOUTS[layout](randn(size, 2, 1, 1, seed=size, dtype=dtype)))
            for size, dtype, layout, _ in drawn
        ]
        optimizer = cls([*flattened(params[:1], lr=0.01), *flattened(params[1:])], **options, backend=backend)
        for param in params:
            optimizer.state[param]["step"] = 4  # across RAdam's switch
        for step in range(3):
            give_gradients(params, step)
            for param, (*_, layout) in zip(params, drawn):
                param.grad = LAYOUTS[layout](param.grad)
            if step == 1:
                params[seed % len(params)].grad = None
            optimizer.step()
        states = [optimizer.state[param] for param in params]
        weights = [exact(optimizer, param) for param in params]
        runs.append((weights, [{key: state[key] for key in state.keys() - {"remainder"}} for state in states]))
    assert_close(*runs, tolerance_for(cls, "triton", 2e-6))


@pytest.fixture
def empty_cache():
    """Memory that PyTorch's allocator keeps counts as taken, for the next test and for other processes."""

    def empty():
        gc.collect()
        torch.cuda.empty_cache()

    empty()
    yield
    empty()


@pytest.mark.kernel
@pytest.mark.usefixtures("empty_cache")
@each(ELEMENTWISE)
def test_a_tensor_of_over_two_billion_elements_is_updated_to_its_end(cls, monkeypatch):
    size = 2**31 + 4099
    if DEVICE.type == "cuda" and torch.cuda.mem_get_info()[0] < 24 * size:
        pytest.skip("needs 48 GB of GPU memory")
    if DEVICE.type == "cpu":
        run_only_the_last_chunk(monkeypatch)
    # On a CPU, memory that is never touched costs nothing.
    blank = torch.zeros if DEVICE.type == "cuda" else lambda n, **_: torch.from_numpy(numpy_zeros(n))
    param = torch.nn.Parameter(blank(size, device=DEVICE))
    param.grad = blank(size, device=DEVICE)
    optimizer = cls([param], lr=0.1, backend="triton")
    optimizer.state[param].update({key: blank(size, device=DEVICE) for key in arrays_of(cls)})
    (twin,) = parameters([(9,)])
    param.data[-9:] = twin.data
    param.grad[-9:] = twin.grad = randn(9)
    optimizer.step()
    cls([twin], lr=0.1, backend="reference").step()
    assert_close(param[-9:], twin)


def numpy_zeros(size):
    return pytest.importorskip("numpy").zeros(size, dtype="float32")


def run_only_the_last_chunk(monkeypatch):
    """Make a one-tensor table's only program the one that owns its last chunk."""
    from fastopt.kernels.layout import Chunk
    from fastopt.kernels.workspace import Chunks

    build = Chunks.__init__

    def shortened(chunks, *arguments):
        build(chunks, *arguments)
        chunks.records = chunks.records[-len(Chunk._fields) :].clone()
        chunks.count = chunks._firsts[1] = 1

    monkeypatch.setattr(Chunks, "__init__", shortened)


@each(ALGORITHMS)
def test_a_zero_gradient_that_has_no_memory(cls, backend):
    runs = []
    for lazy in (True, False):
        params = parameters([(9,)])
        optimizer = cls(params, backend=backend)
        train(optimizer, params, 1)
        params[0].grad = torch._efficientzerotensor(9, device=DEVICE) if lazy else torch.zeros(9, device=DEVICE)
        optimizer.step()
        runs.append(params)
    assert_same(*runs)


@each(ALGORITHMS)
@pytest.mark.filterwarnings("ignore:No group")
def test_an_infinite_weight_without_decay_stays_as_it_is(cls, backend):
    (param,) = parameters([(2,)])
    param.data[1] = -torch.inf
    train(cls([param], weight_decay=0, backend=backend), [param], 2)
    assert param[0].isfinite() and param[1] == -torch.inf


@each(ALGORITHMS)
def test_a_different_parameter_in_the_same_place_starts_afresh(cls):
    old, new = parameters([(3, 1), (3, 1)])
    optimizer = cls([old], lr=0.1)
    train(optimizer, [old], 4)
    optimizer.param_groups[0]["params"][0] = new
    assert not optimizer.state_dict()["state"][0][arrays_of(cls)[0]].any()
    before = new.detach().clone()
    train(optimizer, [new], 1)
    assert (new - before).norm() < 0.2 * max(1, before.norm()) + 0.1 * new.grad.norm()
    assert optimizer.state[old][arrays_of(cls)[0]].any()
