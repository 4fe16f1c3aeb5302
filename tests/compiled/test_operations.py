"""Each operation that can be recorded, against PyTorch's own, on every pair of some awkward values."""

import math

import pytest
import torch

from fastopt.compiled.symbols import OPERATIONS
from fastopt.core.declarations import Slot
from tests.compiled.support import optimizer_of

VALUES = [0.0, -0.0, 1.0, -1.0, 0.5, 1.5, 2.5, -2.5, 0.3, -77.7, 126.9, 1e-42, 3e38, math.inf, -math.inf, math.nan]


def small(x, dtype):
    """Integers, since what is out of range converts differently from one CPU to the next."""
    return x.nan_to_num(3.0).clamp(0 if dtype == torch.uint8 else -100, 127).to(dtype)


def bits(x):
    return x.nan_to_num(1.0).view(torch.int32)


EXACT = [
    *(lambda x, y, c, name=name: getattr(torch, name)(x, y) for name in (
        "add", "sub", "mul", "div", "maximum", "minimum", "max", "min", "eq", "ne", "lt", "le", "gt", "ge",
        "logical_and", "logical_or", "clamp_min", "clamp_max", "copysign",
    )),
    *(lambda x, y, c, name=name: getattr(x, name)() for name in (
        "neg", "abs", "sign", "sgn", "square", "reciprocal", "floor", "ceil", "trunc", "round", "relu", "isnan",
        "isinf", "isfinite", "logical_not", "nan_to_num", "bool", "half", "bfloat16", "float", "double", "clone",
        "detach",
    )),
    lambda x, y, c: torch.where(x > y, x, 2.0) + x.where(y > 0, y),
    lambda x, y, c: torch.where(x > 0, c.lr, 1.0) * (y < 0),
    lambda x, y, c: x.masked_fill(~(y > 0), c.share),
    lambda x, y, c: x.clamp(-1, c.share) + x.clip(max=y),
    lambda x, y, c: x.nan_to_num(1.0, 2.0, neginf=3.0),
    lambda x, y, c: torch.zeros_like(x) + torch.ones_like(x, dtype=torch.int8) + torch.full_like(x, c.lr),
    lambda x, y, c: torch.empty_like(x).zero_() + x.clone().fill_(2).copy_(y.data).type_as(x),
    lambda x, y, c: 1 - x**2 + x**3,
    lambda x, y, c: ((x > 0) & (y > 0)) | ((x < 0) ^ (y < 0)) * (x != 1),
    lambda x, y, c: (x > 0) < (y > 0),
    lambda x, y, c: (x > 0).view(torch.uint8) + 1,
    lambda x, y, c: small(x, torch.int8) * small(y, torch.int8) - 100,
    lambda x, y, c: -small(x, torch.uint8) + (small(y, torch.uint8) << 3),
    lambda x, y, c: small(x, torch.int8).view(torch.uint8) > 100,
    lambda x, y, c: (bits(x).short() * 301).abs().sign() + (bits(x).short() * 301 >> 3),
    lambda x, y, c: bits(x) * bits(y) + (~bits(x) >> 7) ^ torch.bitwise_not(bits(y) << 9),
    lambda x, y, c: (bits(x).long() * bits(y) >> 20).int(),
    lambda x, y, c: small(x, torch.int32) / 4 + small(y, torch.int64).floor(),
    lambda x, y, c: x.nan_to_num().double().view(torch.int64).view(torch.float64),
    lambda x, y, c: x.half() == y.bfloat16(),
    lambda x, y, c: x.to(torch.bfloat16).to(torch.float16, copy=True),
    lambda x, y, c: x * (c.period % 0.75) * (-c.period % 0.75) * c.lr**c.period,
]  # fmt: skip
WITHIN_ROUNDING = [
    *(lambda x, y, c, name=name: getattr(torch, name)(x) for name in (
        "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "log2", "tanh", "atan", "sigmoid",
    )),
    lambda x, y, c: x.clamp(-9, 9).sin() + 3 + y.clamp(-9, 9).cos(),
    lambda x, y, c: torch.atan2(x, y),
    lambda x, y, c: x.abs() ** y,
    lambda x, y, c: 2**x,
    lambda x, y, c: x.abs() ** 0.5 + x.abs() ** -0.5 + x.abs() ** -1,
    lambda x, y, c: x / c.lr,
    lambda x, y, c: x.clamp(-99, 99) % 0.75,
    lambda x, y, c: x.abs().add(y.abs(), alpha=c.lr).sub(1, alpha=-2),
    lambda x, y, c: x.abs().addcmul(y, y, value=c.share),
    lambda x, y, c: x.abs().addcdiv(x.abs(), y.abs(), value=c.share),
    lambda x, y, c: x.abs().clamp(max=99).lerp(y.abs().clamp(max=99), c.share),
    lambda x, y, c: x.abs().clamp(max=99).lerp(y.abs().clamp(max=99), 0.75),
]  # fmt: skip


def results_of(functions, x, y, backend):
    slots = [Slot(f"result{index}", dtype=torch.float64) for index in range(len(functions))]

    def equations(weight, grad, state, c):
        for slot, function in zip(slots, functions):
            getattr(state, slot.key).copy_(function(weight, grad, c))

    param = torch.nn.Parameter(x.clone())
    param.grad = y
    optimizer = optimizer_of(equations, [param], backend, slots)
    optimizer.step()
    return [optimizer.state[param][slot.key] for slot in slots]


def assert_agree(functions, x, y, tolerance):
    found, expected = (results_of(functions, x, y, backend) for backend in ("compiled", "reference"))
    for index, pair in enumerate(zip(found, expected)):
        are_close = torch.isclose(*pair, rtol=tolerance, atol=tolerance * 1e-35, equal_nan=True)
        assert are_close.all(), f"function {index}, at x = {x[~are_close][0]} and y = {y[~are_close][0]}"


@pytest.mark.parametrize(("functions", "tolerance"), [(EXACT, 0), (WITHIN_ROUNDING, 3e-7)], ids=["exact", "rounded"])
def test_each_operation_is_pytorchs(functions, tolerance):
    x, y = torch.cartesian_prod(*[torch.tensor(VALUES)] * 2).T.contiguous()
    assert_agree(functions, x, y, tolerance)


def test_those_cases_cover_every_operation(monkeypatch):
    used = set()
    for name, operation in list(OPERATIONS.items()):
        monkeypatch.setitem(
            OPERATIONS, name, lambda *a, name=name, operation=operation, **k: used.add(name) or operation(*a, **k)
        )
    results_of(EXACT + WITHIN_ROUNDING, torch.ones(1), torch.ones(1), "compiled")
    # The formats use the rest, and the operators have several spellings.
    of_formats = {"indices", "largest_of_each_block", "for_each_element", "cond", "item", "is_signed", "is_complex"}
    assert {name for name in OPERATIONS.keys() - used - of_formats if not name.startswith("__")} == set()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_number_and_every_tie_between_two_converts_as_in_pytorch(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(dtype).float()
    ties = ((every[:-1].double() + every[1:].double()) / 2).float()
    x = torch.cat([every, ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties), torch.tensor([65519.996, 65520])])
    assert_agree([lambda x, y, c: x.to(dtype), lambda x, y, c: x.nan_to_num().to(dtype).view(torch.int16)], x, x, 0)
