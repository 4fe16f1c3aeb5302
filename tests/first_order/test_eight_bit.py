import math

import pytest
import torch
from torch import nn

import fastopt
from bench.counts import peak_bytes
from fastopt.reference.engine import scalars
from tests.support import (
    DEVICE,
    INTERPRETED,
    WITH_8_BITS,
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
    scramble,
    snapshot,
    through_disk,
    train,
    use_small_pieces,
)

BF16 = torch.bfloat16
MATRIX, KERNEL = (43, 96), (16, 32, 3, 3)
EIGHT = {"lr": 0.01, "weight_decay": 0.1, "moments": "8bit"}


def moments_of(state):
    """The first moment and any second one, read as the manual describes the format, in float64."""
    found = []
    for key in ("exp_avg", "momentum_buffer", "exp_avg_sq"):
        if key in state:
            found.append(state[key].double())
        elif f"{key}_codes" in state:
            code = state[f"{key}_codes"].double()
            scale = state[f"{key}_scales"].double().flatten().repeat_interleave(32).view(code.shape)
            found.append((code / 255 * scale) ** 2 if key == "exp_avg_sq" else code / (254 - code.abs()) * scale)
    return found


def is_coded(optimizer, param):
    return any(key.endswith("_codes") for key in optimizer.state[param])


def assert_nearly_all_close(actual, expected):
    """An element may be rounded the other way, where the arithmetic differs in its last bit."""
    for one, other in zip(actual, expected, strict=True):
        assert ((one.double() - other.double()).abs() > 2e-6).float().mean() < 2e-3


@pytest.mark.filterwarnings("ignore:moments=.* applies to only")
def test_which_tensors_get_8_bits():
    shapes = {(128, 32): True, (1, 4096): True, KERNEL: True, (64, 8, 4, 2): True}
    shapes |= {(127, 32): False, (128, 48): False, (8192,): False, (64, 16, 3, 3): False, (0, 64): False}
    params = parameters(shapes) + [parameters([MATRIX], dtype)[0] for dtype in (torch.float64, torch.complex64)]
    own, other = parameters([MATRIX] * 2)
    optimizer = fastopt.AdamW([{"params": params}, {"params": [own], "moments": "float32"}], moments="8bit")
    plain = fastopt.AdamW([{"params": [other], "moments": "8bit"}])
    train(optimizer, [*params, own], 1), train(plain, [other], 1)
    assert [is_coded(optimizer, param) for param in (*params, own)] == [*shapes.values(), False, False, False]
    assert is_coded(plain, other)


@each(WITH_8_BITS)
@pytest.mark.parametrize(("compensate", "expected"), [(True, 8.25), ("stochastic", 6.25)])
def test_bytes_a_parameter(cls, compensate, expected):
    (param,) = parameters([(256, 256)], BF16)
    optimizer = cls([param], moments="8bit", compensate=compensate)
    train(optimizer, [param], 1)
    expected -= 1.125 * ("exp_avg_sq" not in arrays_of(cls))
    tensors = [param, param.grad, *(value for key, value in optimizer.state[param].items() if key != "slow_buffer")]
    assert sum(tensor.nbytes for tensor in tensors) / param.numel() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("size", [1.0, 1e-7, 1e-18])
def test_codes_are_the_neighbours_of_the_formula_and_right_on_average(size, backend):
    (param,) = parameters([(256, 32)])
    optimizer = fastopt.AdamW([param], betas=(0.5, 0.75), moments="8bit", backend=backend)
    row = torch.tensor([-8, 0, 1e-3, *torch.linspace(-3, 7, 29)], device=DEVICE)
    param.grad = (size * row).repeat(256, 1)
    optimizer.step()
    state, x = optimizer.state[param], row / 8
    for key, ideal in {"exp_avg": 254 * x / (1 + x.abs()), "exp_avg_sq": (255 * x.abs()).clamp(min=x != 0)}.items():
        codes = state[f"{key}_codes"].float()
        assert (codes - ideal).abs().max() < 1 and (codes[:, 1] == 0).all()
        assert (codes.mean(0) - ideal).abs().max() < 4 * 0.5 / math.sqrt(256)
        assert_close(state[f"{key}_scales"] / size, torch.full((256, 1), 4.0, device=DEVICE))


def test_a_subnormal_first_moment_keeps_its_codes(backend):
    (param,) = parameters([(128, 32)])
    optimizer = fastopt.AdamW([param], betas=(0.0, 0.5), moments="8bit", backend=backend)
    train(optimizer, [param], 1)  # which leaves a second moment
    param.grad = torch.tensor([2.0**-135, -(2.0**-135)], device=DEVICE).repeat(128, 16)
    optimizer.step()
    assert_same(optimizer.state[param]["exp_avg_codes"], (127 * param.grad.sign()).to(torch.int8))


def test_the_step_is_that_of_the_moments_as_stored(backend):
    (param,) = parameters([MATRIX])
    optimizer = fastopt.Lamb([param], **EIGHT, backend=backend)
    before = train(optimizer, [param], 2)[0].detach().double()
    train(optimizer, [param], 1, 2)
    m, v = moments_of(optimizer.state[param])
    update = m / (1 - 0.9**3) / ((v / (1 - 0.999**3)).sqrt() + 1e-6) + 0.1 * before
    assert_close(param.detach().double(), before - 0.01 * before.norm() / update.norm() * update)


@each(WITH_8_BITS)
def test_a_run_stays_near_float32s_also_where_a_tensor_is_large_enough_for_pieces(cls, monkeypatch):
    use_small_pieces(monkeypatch)
    params, expected = parameters([MATRIX]), parameters([MATRIX])
    start = params[0].detach().clone()
    train(cls(params, **EIGHT), params, 40)
    train(cls(expected, **EIGHT | {"moments": "float32"}), expected, 40)
    assert 0 < (params[0] - expected[0]).norm() < 0.03 * (expected[0] - start).norm()


def test_the_step_follows_gradients_that_fall_tenfold_beside_a_steady_neighbour(backend):
    """Codes that were rounded to the nearest would leave √v ten times too large."""
    if backend == "triton" and INTERPRETED:
        pytest.skip("too slow to interpret; `make simulate` runs it compiled")
    sizes = 10.0 ** -torch.arange(8.0, device=DEVICE).view(8, 1, 1)
    steady, fallen = sizes.expand(8, 16, 32), sizes * torch.tensor([1.0] + [0.1] * 31, device=DEVICE).expand(16, 32)
    coded, plain = params = [nn.Parameter(torch.zeros_like(fallen)) for _ in range(2)]
    groups = [{"params": [coded], "moments": "8bit"}, {"params": [plain]}]
    optimizer = fastopt.AdamW(groups, lr=1.0, eps=1e-14, weight_decay=0, backend=backend)
    for param in params:
        optimizer.state[param] = {"step": 10_000, "exp_avg": steady.clone(), "exp_avg_sq": steady**2}
        param.grad = fallen.clone()
    for _ in range(4000):
        coded.data.zero_(), plain.data.zero_()
        optimizer.step()
    ratios = (coded / plain)[..., 1:].detach().flatten(1)
    assert is_coded(optimizer, coded) and (plain[..., 1:] < -0.5).all()
    assert ((ratios.median(1).values - 1).abs() < 0.05).all() and ((ratios - 1).abs() < 0.4).float().mean() > 0.9


def odd_tensors(dtype):
    """In order, channels last, with three axes out of order, with gaps, misaligned, and too small for 8 bits."""
    return [
        randn(*MATRIX, seed=0, dtype=dtype),
        randn(*KERNEL, seed=1, dtype=dtype).contiguous(memory_format=torch.channels_last),
        randn(4, 8, 8, 16, seed=2, dtype=dtype).permute(3, 0, 2, 1),
        randn(64, 130, seed=3, dtype=dtype)[:, :128:2],
        randn(4097, seed=4, dtype=dtype)[1:].view(64, 64),
        randn(7, seed=5, dtype=dtype),
    ]


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("cls", "options", "dtype"),
    [(fastopt.AdamW, {"amsgrad": True}, torch.float32), (fastopt.Lamb, {"caution": True}, BF16),
     (fastopt.RAdam, {"compensate": "stochastic"}, torch.float16), (fastopt.RangerLars, {"k": 2}, torch.float32),
     (fastopt.Lamb, {"compensate": "stochastic"}, BF16)],
)  # fmt: skip
def test_kernels_on_any_layout_agree_with_the_reference_on_contiguous_tensors(cls, options, dtype):
    runs = []
    for backend, lay_out in (("triton", torch.Tensor.detach), ("reference", torch.Tensor.contiguous)):
        params = [nn.Parameter(lay_out(tensor)) for tensor in odd_tensors(dtype)]
        optimizer = cls(params, **EIGHT, **options, backend=backend)
        train(optimizer, params, 2)
        runs.append(
            [each for param in params for each in (exact(optimizer, param), *moments_of(optimizer.state[param]))]
        )
    assert_nearly_all_close(*runs)


@pytest.mark.kernel
def test_64_bit_indices_for_huge_tensors_out_of_order_give_the_same(monkeypatch):
    from fastopt.kernels import table

    runs, rounding = [], table._indexing
    for _ in range(2):
        params = [nn.Parameter(odd_tensors(BF16)[1])]
        runs.append(train(fastopt.AdamW(params, **EIGHT, backend="triton"), params, 2))
        monkeypatch.setattr(table, "_indexing", lambda *arguments: rounding(*arguments)._replace(is_long=True))
    assert_same(*runs)


@each(WITH_8_BITS)
@pytest.mark.parametrize("on_host", [True, False])
def test_the_reference_gives_the_same_in_pieces(cls, on_host, monkeypatch):
    runs = []
    monkeypatch.setattr(scalars, "is_on_host", lambda tensor: on_host and tensor.is_cpu)
    for _ in range(2):
        params = parameters([MATRIX, (3000,), (), (2, 288, 3, 3)], BF16)
        options = {"caution": True} if cls is fastopt.Lamb else {}
        optimizer = cls(flattened(params, **EIGHT), **options, compensate="stochastic", backend="reference")
        for step in range(7):
            optimizer.found_inf = torch.tensor(float(step == 2))
            train(optimizer, params, 1, step)
        runs.append([*params, *(value for state in optimizer.state.values() for value in state.values())])
        use_small_pieces(monkeypatch)
    assert_nearly_all_close(*([each / each.float().abs().max().clamp(min=1) for each in run] for run in runs))


@pytest.mark.parametrize(
    ("cls", "shape"),
    [(fastopt.AdamW, (4096, 1024)), (fastopt.Lamb, (2, 1 << 21)), (fastopt.RangerLars, (1, 4096, 1024))],
)
def test_no_step_or_load_makes_a_float32_copy(cls, shape):
    params = parameters([shape], BF16)
    if params[0].is_cuda:
        pytest.skip("a GPU's pieces are larger than this tensor")
    give_gradients(params, 0)
    plain, optimizer = cls(params), cls(params, moments="8bit")
    plain.step()
    first, state = peak_bytes(optimizer.step), sum(value.nbytes for value in optimizer.state[params[0]].values())
    assert max(first - state, peak_bytes(optimizer.step)) < 3 * params[0].numel()
    assert peak_bytes(lambda: optimizer.load_state_dict(plain.state_dict())) - state < 3 * params[0].numel()


@each(WITH_8_BITS)
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@pytest.mark.filterwarnings("ignore:No group")
def test_a_gradient_that_is_not_finite_shows(cls, bad, backend):
    params = parameters([MATRIX], BF16)
    unclipped = {"max_grad_norm": None} if cls is fastopt.Lamb else {}
    optimizer = cls(params, weight_decay=0, **unclipped, moments="8bit", compensate="stochastic", backend=backend)
    give_gradients(params, 0)
    params[0].grad[3, 40] = bad
    optimizer.step()
    assert not params[0][3, 40].isfinite()
    assert params[0][4:].isfinite().all() or not cls._algorithm.elementwise


def test_a_square_that_overflows_spoils_no_weight(backend):
    (param,) = parameters([MATRIX])
    optimizer, before = fastopt.AdamW([param], moments="8bit", backend=backend), param.detach().clone()
    param.grad = torch.zeros_like(param)
    param.grad[0, 1:3] = torch.tensor([1e25, 1.0])
    optimizer.step(), optimizer.step()
    assert_close(param.detach(), before, 1e-4)


@each(WITH_8_BITS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_resumed_run_is_the_unbroken_run_in_any_memory_format(cls, layout, backend):
    params, options = parameters([KERNEL], BF16), EIGHT | {"compensate": "stochastic", "backend": backend}
    optimizer = cls(flattened(params), **options)
    twins = [nn.Parameter(train(optimizer, params, 2)[0].detach().clone(memory_format=layout))]
    saved, resumed, generator = (
        through_disk(optimizer.state_dict()),
        cls(flattened(twins), **options),
        torch.get_rng_state(),
    )
    resumed.load_state_dict(saved)
    scramble(saved)
    train(optimizer, params, 2, 2), train(resumed, twins, 2, 2)
    assert_same(torch.get_rng_state(), generator)
    if layout == torch.contiguous_format:
        assert_same(snapshot(resumed), snapshot(optimizer))
    assert_nearly_all_close(twins, params)  # the reference adds a norm's squares in the order of memory


@each(WITH_8_BITS)
@pytest.mark.parametrize("route", ["checkpoint", "group"])
@pytest.mark.parametrize(("old", "new"), [("float32", "8bit"), ("8bit", "float32")])
def test_moments_convert_to_the_runs_format(cls, old, new, route):
    params = parameters([KERNEL])
    source = cls(flattened(params, moments=old))
    train(source, params, 3)
    before = moments_of(source.state[params[0]])
    if route == "group":
        receiver, source.param_groups[0]["moments"] = source, new
    else:
        params = [nn.Parameter(params[0].detach().clone(memory_format=torch.channels_last))]
        receiver = cls(flattened(params), moments=new)
        receiver.load_state_dict(through_disk(source.state_dict()))
    state = receiver.state_dict()["state"][0]
    assert state.keys() == cls(flattened(clones(params)), moments=new).state_dict()["state"][0].keys()
    (m, *second), bounds = moments_of(state), (2**-22, 2**-22) if new == "float32" else (1 / 127, 0.5 / 255)
    assert (m - before[0]).abs().max() <= bounds[0] * before[0].abs().max()
    for v in second:
        assert (v.sqrt() - before[1].sqrt()).abs().max() <= bounds[1] * before[1].sqrt().max()
    assert train(receiver, params, 1)[0].isfinite().all() and is_coded(receiver, params[0]) == (new == "8bit")


def test_a_float32_moment_that_is_assigned_takes_the_place_of_its_codes(backend):
    params = parameters([MATRIX])
    optimizer = fastopt.AdamW(params, moments="8bit", backend=backend)
    train(optimizer, params, 1)
    optimizer.state[params[0]]["exp_avg"] = torch.full_like(params[0], 5.0)
    params[0].grad.zero_()
    optimizer.step()
    assert_close(moments_of(optimizer.state[params[0]])[0], torch.full_like(params[0], 4.5, dtype=torch.float64))
    assert "exp_avg" not in optimizer.state[params[0]]


@pytest.mark.parametrize("key", ["exp_avg_codes", "exp_avg_scales", "exp_avg_sq_scales"])
@pytest.mark.parametrize("damage", ["dropped", "cut", "emptied"])
def test_a_damaged_checkpoint_is_not_converted(key, damage):
    params = parameters([MATRIX])
    source, optimizer = fastopt.AdamW(params, moments="8bit"), fastopt.AdamW(params)
    train(source, params, 1), train(optimizer, params, 1)
    saved, before = through_disk(source.state_dict()), snapshot(optimizer)
    value = saved["state"][0].pop(key)
    saved["state"][0] |= {} if damage == "dropped" else {key: value[1:] if damage == "cut" else None}
    with pytest.raises(ValueError, match="cannot load this checkpoint"):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)


def test_an_unknown_format_is_refused_wherever_it_is_set():
    params = parameters()
    for options in ({"moments": "int8"}, {"moments": 8}, {"compensate": "random"}):
        with pytest.raises(ValueError, match=r"must be one of .*('8bit'|'stochastic')"):
            fastopt.Lamb(params, **options)
    with pytest.raises(ValueError, match="compensate must be one of True, False"):
        fastopt.SecondOrderOptimizer(nn.Linear(2, 2), "Cov", {}, {}, compensate="stochastic")
    optimizer = fastopt.Lamb(params)
    train(optimizer, params, 1)
    optimizer.param_groups[0]["moments"] = "4bit"
    with pytest.raises(ValueError, match="moments must be one of"):
        optimizer.step()


@each(WITH_8_BITS)
def test_the_reference_steps_on_the_meta_device(cls):
    params = [nn.Parameter(torch.empty(3000, 2048, dtype=BF16, device="meta"))]
    optimizer = cls(params, moments="8bit", compensate="stochastic")
    params[0].grad = torch.empty_like(params[0])
    optimizer.step()
    assert is_coded(optimizer, params[0]) and all(value.is_meta for value in optimizer.state[params[0]].values())


@each([cls for cls in WITH_8_BITS if "exp_avg_sq" in arrays_of(cls)])
def test_where_the_second_moment_is_stored_as_zero_so_is_the_first(cls, backend):
    """The square of 1e-25 underflows. A code of −1 for m, drawn once in 65,536 times, had only ε to divide it."""
    weight = nn.Parameter(torch.ones(32 if backend == "triton" and INTERPRETED else 1024, 256, device=DEVICE))
    weight.grad = torch.full_like(weight, -1e-25)
    weight.grad[:, ::32], weight.grad[0, ::32] = 1e-2, 1e-24  # in the first row, every square underflows
    optimizer = cls([weight], lr=1e-3, weight_decay=0.01 * (cls is fastopt.Lamb), moments="8bit", backend=backend)
    optimizer.step()
    first, second = (optimizer.state[weight][key] for key in ("exp_avg_codes", "exp_avg_sq_codes"))
    assert not first[second == 0].any() and second.count_nonzero() == (len(weight) - 1) * 8
    assert (weight - 1).abs().max() < 1.1e-2  # a trust ratio is at most 10


def test_an_assigned_moment_outlasts_a_switch_to_float32():
    (weight,) = params = parameters([(64, 64)])
    train(optimizer := fastopt.AdamW(params, moments="8bit"), params, 1)
    optimizer.state[weight]["exp_avg"], optimizer.moments = torch.zeros_like(weight), "float32"
    train(optimizer, params, 1, 1)
    assert_close(optimizer.state[weight]["exp_avg"], 0.1 * weight.grad)


@pytest.mark.parametrize(("ratio", "cosine"), [(1, 1.0), (100, 0.86), (1000, 0.37)])
def test_the_manuals_figures_for_a_column_of_outliers(ratio, cosine):
    """One column in each block, and the last of 200 steps on random gradients."""
    steps = []
    for moments in ("8bit", "float32"):
        weight = nn.Parameter(torch.zeros(64, 256, device=DEVICE))
        optimizer = fastopt.AdamW([weight], weight_decay=0, moments=moments, backend="reference")
        for step in range(200):
            weight.data.zero_()
            weight.grad = randn(64, 256, seed=step)
            weight.grad[:, ::32] *= ratio
            optimizer.step()
        steps.append(weight.detach().flatten())
    assert torch.cosine_similarity(*steps, dim=0).item() == pytest.approx(cosine, abs=0.03)
