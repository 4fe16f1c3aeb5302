import warnings

import pytest
import torch

import fastopt
from fastopt.reference.engine.norms import squared_norm
from fastopt.reference.engine.precision import read_weight, write_weight
from tests.support import (
    ALGORITHMS,
    DEVICE,
    FIRST_ORDER,
    INTERPRETED,
    arrays_of,
    assert_close,
    assert_same,
    clones,
    each,
    exact,
    parameters,
    randn,
    replaced_class,
    takes,
    tolerance_for,
    train,
)

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def constant_gradient(optimizer, param, steps, value=1.0):
    param.grad = torch.full_like(param, value)
    for _ in range(steps):
        optimizer.step()


def ones(dtype):
    return torch.nn.Parameter(torch.ones(8, 1, dtype=dtype, device=DEVICE))


@each(FIRST_ORDER)
@HALVES
@pytest.mark.parametrize("lr", [1e-3, 1e-6])
def test_small_updates_add_up(cls, dtype, lr, backend):
    steps = 10 if INTERPRETED and backend == "triton" else 200
    half, single = ones(dtype), ones(torch.float32)
    optimizer = cls([half], lr=lr, weight_decay=0.1, backend=backend)
    constant_gradient(optimizer, half, steps)
    constant_gradient(cls([single], lr=lr, weight_decay=0.1, backend=backend), single, steps)
    assert (single < 1 - steps * lr / 10).all()
    assert_close(exact(optimizer, half), single.detach(), 1e-7)
    assert_same(half.detach(), single.detach().to(dtype))


@each(ALGORITHMS)
def test_without_compensation_small_updates_are_lost(cls, backend):
    param = ones(torch.bfloat16)
    optimizer = cls([param], lr=1e-4, compensate=False, backend=backend)
    constant_gradient(optimizer, param, 3)
    assert (param == 1).all()
    assert "remainder" not in optimizer.state[param]


@each([cls for cls in ALGORITHMS if "exp_avg_sq" in arrays_of(cls)])
def test_the_second_moment_of_a_bf16_weight_does_not_stall(cls, backend):
    param = torch.nn.Parameter(torch.ones((), dtype=torch.bfloat16, device=DEVICE))
    optimizer = cls([param], backend=backend)
    skipped = 0 if backend != "triton" or DEVICE.type == "cuda" else 1990 if INTERPRETED else 1700
    optimizer.state[param]["exp_avg_sq"] = torch.tensor(1 - 0.999**skipped)
    constant_gradient(optimizer, param, 2000 - skipped)
    assert optimizer.state[param]["exp_avg_sq"].item() == pytest.approx(0.8648, abs=5e-5)


@each(FIRST_ORDER)
@pytest.mark.parametrize("value", [300.0, 1e-4])
def test_fp16_gradients_neither_overflow_nor_underflow(cls, value, backend):
    half, single = ones(torch.float16), ones(torch.float32)
    optimizer, expected = cls([half], backend=backend), cls([single], backend="reference")
    constant_gradient(optimizer, half, 2, value)
    constant_gradient(expected, single, 2, half.grad[0].item())
    for key in arrays_of(cls):
        torch.testing.assert_close(optimizer.state[half][key], expected.state[single][key], rtol=1e-6, atol=0)
    assert_close(exact(optimizer, half), single.detach(), tolerance_for(cls, backend))


@each(ALGORITHMS)
@HALVES
@pytest.mark.parametrize("value", [0.0, -0.0, 3.0])
def test_an_overwritten_weight_is_taken_as_it_stands(cls, dtype, value, backend):
    (param,) = parameters([(8, 8)], dtype)
    optimizer = cls([param], lr=0.1, backend=backend)
    train(optimizer, [param], 1)
    assert optimizer.state[param]["remainder"].min() < 0
    (twin,) = clones([param.detach().fill_(value)])
    without = cls([twin], backend=backend)
    without.load_state_dict(optimizer.state_dict())
    without.state[twin]["remainder"].zero_()
    train(optimizer, [param], 1, first=1)
    train(without, [twin], 1, first=1)
    spacing = torch.finfo(dtype).eps * 2 if value else 1e-7
    torch.testing.assert_close(exact(optimizer, param), exact(without, twin), rtol=0, atol=spacing)


@each(FIRST_ORDER)
def test_dtypes_mix_in_one_optimizer(cls, backend):
    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    mixed = [torch.nn.Parameter(randn(3, 3).bfloat16().to(dtype)) for dtype in dtypes]
    single = [torch.nn.Parameter(param.detach().float().clone()) for param in mixed]
    optimizer, expected = cls(mixed, lr=0.1, backend=backend), cls(single, lr=0.1, backend="reference")
    for _ in range(2):
        for param, twin, grad_dtype in zip(mixed, single, dtypes[1:] + dtypes[:1]):
            param.grad_dtype = grad_dtype
            param.grad = randn(3, 3, dtype=grad_dtype)
            twin.grad = param.grad.float()
        optimizer.step()
        expected.step()
    assert_close([exact(optimizer, param) for param in mixed], single, tolerance_for(cls, backend))
    assert {optimizer.state[param][key].dtype for param in mixed for key in arrays_of(cls)} == {torch.float32}


@pytest.mark.parametrize("name", ["RAdam", "AdamW", "Lamb"])
def test_float64_stays_float64(name):
    original = replaced_class(name)
    ours, theirs = parameters(dtype=torch.float64), parameters(dtype=torch.float64)
    train(getattr(fastopt, name)(ours, lr=0.1, weight_decay=0.1), ours, 8)
    assert_close(ours, train(original(theirs, lr=0.1, weight_decay=0.1), theirs, 8), 1e-13)


@HALVES
def test_a_weight_and_its_remainder_hold_a_float32(dtype):
    value = randn(100_000) * 10 ** torch.empty(100_000, device=DEVICE).uniform_(-7, 3)
    row = {"weight": torch.empty_like(value, dtype=dtype), "remainder": torch.empty_like(value, dtype=torch.int16)}
    write_weight(row, value)
    assert_same(row["weight"], value.to(dtype))
    torch.testing.assert_close(read_weight(row), value, rtol=2**-23, atol=2**-40)


def test_the_references_norm_is_accurate_at_fifty_million_elements():
    values = torch.full((50_000_001,), 0.1)
    assert squared_norm(values).item() == pytest.approx(values.numel() * values[0].item() ** 2, rel=1e-6)


def test_an_update_whose_norm_underflows_takes_no_trust_ratio(backend):
    param = ones(torch.float32)
    optimizer = fastopt.Lamb([param], weight_decay=0, always_adapt=True, backend=backend)
    constant_gradient(optimizer, param, 1, 1e-33)
    assert optimizer.state[param]["trust_ratio"] == 1 and (param == 1).all()


@each(ALGORITHMS)
@HALVES
def test_a_stale_remainder_moves_no_weight(cls, dtype, backend):
    """Masks are written as infinities or as the largest numbers, into weights that already have remainders."""
    info, remainders = torch.finfo(dtype), [-32768, -32767, -20000, -1, 1, 32767]
    sizes = torch.tensor([torch.inf, info.max, 1024, 1 + info.eps, info.tiny, info.tiny * info.eps, 0], dtype=dtype)
    masks = torch.cat([sizes, -sizes]).to(DEVICE).repeat_interleave(len(remainders))
    param = torch.nn.Parameter(masks.clone())
    optimizer = cls([param], weight_decay=0, backend=backend)
    optimizer.state_dict()
    optimizer.state[param]["remainder"].copy_(torch.tensor(remainders).repeat(2 * len(sizes)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # LAMB without decay is plain Adam
        constant_gradient(optimizer, param, 2, 0.0)
    assert_same(param.detach(), masks)


@each(ALGORITHMS)
@pytest.mark.filterwarnings("ignore:No group")
@pytest.mark.parametrize("size", [0.0, 1e-20, 3e-22], ids=["zero", "subnormal", "smallest"])
def test_zero_and_subnormal_moments_give_the_float64_result(cls, size, backend):
    """With ε far below the root, a second moment that was flushed to zero would make the step huge."""
    runs = []
    for dtype, each_backend in ((torch.float64, "reference"), (torch.float32, backend)):
        param = torch.nn.Parameter(torch.ones(40, dtype=dtype, device=DEVICE))
        options = {"eps": 1e-28} if takes(cls, "eps") else {}
        optimizer = cls([param], lr=0.1, betas=(0.5, 0.5), weight_decay=0, **options, backend=each_backend)
        constant_gradient(optimizer, param, 1, size)
        runs.append(param.detach().double())
    # The smallest square has 5 bits.
    assert_close(*runs, 0.1 * 2**-5 if size == 3e-22 else 2e-6)
