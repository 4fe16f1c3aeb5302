import pytest
import torch
from torch import nn

import fastopt
from tests.support import ALGORITHMS, DEVICE, INTERPRETED, assert_close, assert_same, each, parameters, train

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def constant_steps(params, lr, backend):
    """An optimizer that moves each weight by −lr times its gradient's sign."""
    return fastopt.AdamW(
        params, lr, betas=(0.0, 0.0), eps=1e-30, weight_decay=0, compensate="stochastic", backend=backend
    )


@HALVES
def test_updates_far_below_the_spacing_add_up_on_average(dtype, backend):
    size, steps = (
        (8192, 20) if backend == "triton" and INTERPRETED else (100_000, 1000 if dtype == torch.bfloat16 else 50)
    )
    param = nn.Parameter(torch.ones(size, dtype=dtype, device=DEVICE))
    optimizer, param.grad = constant_steps([param], 1e-4, backend), torch.ones_like(param)
    for _ in range(steps):
        optimizer.step()
    # Each step is a draw with the chance 1e-4 / spacing. Both bounds hold only if draws are independent.
    spacing = torch.finfo(dtype).eps / 2
    deviation, values = (steps * 1e-4 * (spacing - 1e-4)) ** 0.5, param.detach().double()
    assert abs(values.mean() - (1 - steps * 1e-4)) < 4 * deviation / size**0.5
    assert values.std().item() == pytest.approx(deviation, rel=0.05)
    assert "remainder" not in optimizer.state[param]


@HALVES
@pytest.mark.parametrize("start", [3.0, -3.0, 0.0], ids=["positive", "negative", "subnormal"])
def test_a_weight_becomes_one_of_its_two_neighbours(dtype, start, backend):
    info = torch.finfo(dtype)
    spacing = info.eps * (2 if start else info.tiny)
    params = [nn.Parameter(torch.full((4096,), start, dtype=dtype, device=DEVICE)) for _ in range(2)]
    for param in params:
        param.grad = torch.ones_like(param)
    constant_steps(params, 1.25 * spacing, backend).step()
    first, second = ((start - param.detach().double()) / spacing for param in params)
    assert first.unique().tolist() == [1, 2] and first.mean().item() == pytest.approx(1.25, abs=0.03)
    assert (first != second).double().mean().item() == pytest.approx(2 * 0.25 * 0.75, abs=0.03)


@HALVES
def test_what_needs_no_rounding_gets_none(dtype, backend):
    every = torch.arange(-32768, 32768, dtype=torch.int32).short().view(dtype).to(DEVICE)
    param = nn.Parameter(every.clone())
    param.grad = torch.zeros_like(param)
    constant_steps([param], 1e-3, backend).step()
    assert_same(param.detach(), every)


@each(ALGORITHMS)
def test_a_run_resumes_exactly_and_float32_weights_are_left_alone(cls, backend):
    runs = []
    for resumes in (False, True):
        params = [*parameters([(40,)], torch.bfloat16), *parameters([(5,)])]
        optimizer = cls(params, lr=0.01, compensate="stochastic", backend=backend)
        train(optimizer, params, 2)
        if resumes:
            saved, optimizer = optimizer.state_dict(), cls(params, compensate="stochastic", backend=backend)
            optimizer.load_state_dict(saved)
        runs.append(train(optimizer, params, 2, 2))
    assert_same(*runs)
    plain = [*parameters([(40,)], torch.bfloat16), *parameters([(5,)])]
    assert_close(params[1], train(cls(plain, lr=0.01), plain, 4)[1])
