"""Whole steps: against the plain reference on random problems, and with any threads, in a fork and in little memory."""

import contextlib
import random
from typing import get_type_hints

import pytest
import torch

import fastopt
from bench.counts import peak_bytes
from tests.compiled.support import cpu_parameters, random_tensor
from tests.multi_task.support import build, losses_for
from tests.support import ELEMENTWISE, assert_close, assert_same, each, exact, run_python, snapshot, takes, train

pytestmark = pytest.mark.filterwarnings('ignore:moments="8bit" applies', "ignore:No group of")

# Around a tile, a chunk, and the sizes from which a tensor has 8-bit moments and a step has threads.
SHAPES = [(), (0,), (1,), (127,), (129,), (16385,), (3, 5, 2, 2), (129, 32), (48, 32, 3, 3), (1, 32, 1, 1031)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def misaligned(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


LAYOUTS = [
    lambda tensor: tensor,
    misaligned,
    lambda tensor: tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor,
    lambda tensor: tensor.transpose(0, -1).contiguous().transpose(0, -1),
    lambda tensor: tensor.new_zeros(*tensor.shape, 2)[..., 1].copy_(tensor),
]
GRADIENT_LAYOUTS = [*LAYOUTS, lambda x: torch._neg_view(-x), lambda x: x[:1].expand(x.shape) if x.dim() else x]


@each(ELEMENTWISE)
@pytest.mark.parametrize("seed", range(6))
def test_a_step_is_the_references_on_random_problems(cls, seed):
    """Both take each step from the same state, so that a value which rounds the other way stays one value."""
    choose = random.Random(f"{cls.__name__} {seed}").choice
    choices = {name: (True, False) for name, kind in get_type_hints(cls._algorithm.config).items() if kind is bool}
    choices |= {"k": (1, 2), "betas": ((0.9, 0.999), (0.5, 0.9)), "max_grad_norm": (None, 1.0)}
    choices |= {"ema_decay": (None, 0.75), "moments": ("float32", "8bit"), "compensate": (True, False, "stochastic")}
    options = {name: choose(values) for name, values in choices.items() if takes(cls, name)}
    dtype, drawn = choose(DTYPES), [(shape, choose(LAYOUTS)) for shape in SHAPES]
    grad_dtype, optimizers = choose([dtype, torch.float32]), {}
    for backend in ("compiled", "reference"):
        params = [torch.nn.Parameter(layout(random_tensor(shape, 0, dtype))) for shape, layout in drawn]
        groups = [{"params": params[::2], "weight_decay": 0.1}, {"params": params[1::2], "lr": 0.01, "weight_decay": 0}]
        optimizers[cls(groups, lr=0.05, **options, backend=backend)] = params
    (ours, params), (reference, twins) = optimizers.items()

    for step in range(7):
        for place, pair in enumerate(zip(params, twins)):
            grad = choose(GRADIENT_LAYOUTS)(random_tensor(pair[0].shape, 20 * step + place + 1, grad_dtype))
            is_missing = choose([True] + 5 * [False])
            for param in pair:
                param.grad_dtype, param.grad = grad_dtype, None if is_missing else grad
        for optimizer in optimizers:
            optimizer.step()
        for param, twin in zip(params, twins):
            assert_same_step(ours, param, reference, twin)
            twin.data.copy_(param)
            for key, value in ours.state[param].items():
                reference.state[twin][key].copy_(value)


def assert_same_step(ours, param, reference, twin):
    found, expected = ({"weight": exact(own, p), **own.state[p]} for own, p in ((ours, param), (reference, twin)))
    assert found.keys() == expected.keys()
    is_rounded = "exp_avg_codes" in found or (param.dtype != torch.float32 and "remainder" not in found)
    for key in found.keys() - {"remainder"}:
        one, other = found[key].double(), expected[key].double()
        strays = ~torch.isclose(one, other, rtol=2e-6, atol=2e-6)
        if is_rounded and one.dim():  # where the last bit decides, a code or a 16-bit weight goes the other way
            assert strays.sum() <= 1 + 1e-3 * strays.numel(), key
            assert_close(one, other, 1 if key.endswith("codes") else 0.02)
        else:
            assert_close(one, other, 1e-3 if is_rounded else 2e-6)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def test_any_number_of_threads_gives_the_same_bits():
    runs = []
    for count in (1, 2, 5):
        params = cpu_parameters([(700, 1024), (5,), (40_001,)], torch.bfloat16)
        optimizer = fastopt.Lamb(params, moments="8bit", ema_decay=0.5, backend="compiled")
        method = build(fastopt.UPGrad, tasks := cpu_parameters([(300, 1000), (3,)]), 2, backend="compiled")
        method.backward(losses_for(tasks, [tasks, [task.roll(1) - task for task in tasks]]))
        with threads(count):
            train(optimizer, params, 2), method.merge()
        runs.append([snapshot(optimizer), optimizer.grad_norm, method.last_merge.weights, tasks[0].grad])
    assert_same(runs[1:], runs[:1] * 2)


def test_every_thread_treats_subnormals_as_the_caller_does():
    param = torch.nn.Parameter(torch.zeros(2_000_000))
    param.grad, optimizer = torch.full_like(param, 1e-19), fastopt.RAdam([param], backend="compiled")
    with threads(2):
        param.detach().zero_()  # which starts the threads
        if not torch.set_flush_denormal(True):
            pytest.skip("this CPU cannot flush them")
        try:
            optimizer.step()
        finally:
            torch.set_flush_denormal(False)
    assert not optimizer.state[param]["exp_avg_sq"].any()


IN_A_FORK = """
import os, signal, torch, fastopt
torch.set_num_threads(2)
param = torch.nn.Parameter(torch.ones(1_000_000))
param.grad = torch.ones_like(param)
optimizer = fastopt.RAdam([param], lr=0.25, betas=(0.0, 0.999), backend="compiled")
optimizer.step()
if os.fork() == 0:
    signal.alarm(60)
    optimizer.step()
    optimizer.param_groups[0]["maximize"] = True  # which builds another loop
    optimizer.step(), optimizer.step()
    os._exit(int(set(param.tolist()) != {1.0}))
assert os.wait()[1] == 0
"""


def test_a_forked_process_steps_on_threads_too():
    run_python("-c", IN_A_FORK, OMP_NUM_THREADS="2")


@pytest.mark.parametrize("layout", LAYOUTS[2:], ids=["channels_last", "transposed", "with gaps"])
@pytest.mark.parametrize("options", [{}, {"moments": "8bit", "compensate": "stochastic"}], ids=["remainder", "small"])
def test_a_step_holds_no_temporary_of_a_tensors_size(layout, options):
    param = torch.nn.Parameter(layout(random_tensor((64, 64, 4, 4), 0, torch.bfloat16)))
    optimizer = fastopt.Lamb([param], ema_decay=0.5, **options)
    train(optimizer, [param], 1)
    param.grad = param.grad.contiguous()
    assert peak_bytes(optimizer.step) < 1000


def test_the_gradients_norm_neither_overflows_nor_drifts():
    param = torch.nn.Parameter(torch.zeros(4_000_000))
    param.grad, optimizer = torch.full_like(param, 3e30), fastopt.AdamW([param], max_grad_norm=1.0, backend="compiled")
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(6e33, rel=1e-7)
