"""Muon's step against the iteration in float64, and the faults that other implementations have had."""

import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fastopt
from fastopt.core import matrices
from fastopt.kernels import newton_schulz
from tests.matrix.support import (
    LARGEST_ERROR,
    QUINTIC,
    SCALES,
    assert_near,
    error_of,
    first_step,
    orthogonalised,
    zeros,
)
from tests.support import (
    assert_close,
    assert_same,
    clones,
    exact,
    flattened,
    give_gradients,
    needs_gpu,
    parameters,
    randn,
    train,
    use_small_pieces,
)

SHAPES = [(16, 16), (12, 40), (40, 12), (12, 40), (18, 24), (1, 9), (9, 1)]
WITHOUT_A_MARGIN = [(8.2872, -23.5959, 17.3004), (4.1071, -2.9478, 0.5448), (3.9487, -2.9089, 0.5518)]
WITHOUT_A_MARGIN += [(3.3184, -2.4885, 0.5100), (2.3007, -1.6689, 0.4188)]
POLAR_EXPRESS = [(a / 1.01, b / 1.01**3, k / 1.01**5) for a, b, k in WITHOUT_A_MARGIN]


@pytest.mark.parametrize(("adjustment", "nesterov"), [*((each, True) for each in SCALES), (None, False)])
def test_steps_follow_the_three_equations(adjustment, nesterov, backend):
    params = parameters(SHAPES)
    options = {"momentum": 0.8, "nesterov": nesterov, "adjust_lr_fn": adjustment}
    optimizer = fastopt.Muon(params, lr=0.3, weight_decay=0.2, **options, backend=backend)
    momenta = [0.0] * len(params)
    for step in range(3):
        before = [param.detach().double() for param in params]
        train(optimizer, params, 1, step)
        for index, (param, old) in enumerate(zip(params, before)):
            momenta[index] = momentum = 0.8 * momenta[index] + 0.2 * param.grad.double()
            update = 0.2 * param.grad.double() + 0.8 * momentum if nesterov else momentum
            assert_near((param - (1 - 0.3 * 0.2) * old) / 0.3, first_step(update, adjustment), backend)
            assert optimizer.state[param].keys() == {"momentum_buffer"}
            assert_close(optimizer.state[param]["momentum_buffer"].double(), momentum)


def test_it_is_pytorchs_muon_to_within_that_ones_bfloat16():
    ours, theirs, start = (parameters([(24, 48), (48, 24)]) for _ in range(3))
    train(fastopt.Muon(ours, lr=0.1), ours, 5), train(torch.optim.Muon(theirs, lr=0.1), theirs, 5)
    assert all(error_of(a - first, (b - first).double()) < 0.03 for a, b, first in zip(ours, theirs, start))


@needs_gpu
@pytest.mark.kernel
def test_a_stack_with_long_sums_is_as_accurate_as_one_matrix():
    """cuBLAS is likeliest to cut a sum into parts for LoRA's shapes, and may add a stack's parts in float16."""
    params = zeros([(8, 4096)] * 16 + [(4096, 8)] * 16)
    for param in train(fastopt.Muon(params, lr=1, backend="triton"), params, 1):
        assert_near(param, first_step(param.grad), "triton")


def test_float64_stays_float64():
    params = zeros([(5, 9)], torch.float64)
    train(fastopt.Muon(params, lr=1, backend="reference"), params, 1)
    assert error_of(params[0], first_step(params[0].grad)) < 1e-13


def test_each_group_has_its_own_iteration_which_may_change(backend):
    iterations = [POLAR_EXPRESS, [], [QUINTIC], [(1.5, -0.5, 0.0)] * 2, [(1.5, -0.5, 0.0)] * 7]
    groups = [{"params": zeros([(12, 40), (16, 16)])} for _ in iterations]
    optimizer = fastopt.Muon(groups, lr=1, momentum=0, weight_decay=1, backend=backend)
    for step in range(2):
        for group, polynomials in zip(groups, iterations):
            group.update(ns_steps=len(polynomials), ns_coefficients=polynomials or QUINTIC)
            give_gradients(group["params"], step)
        optimizer.step()
        for group, polynomials in zip(groups, iterations):
            for param in group["params"]:
                # Polar Express is five times as steep, and magnifies rounding more.
                allowed = LARGEST_ERROR[backend] * (2 if polynomials is POLAR_EXPRESS else 1)
                assert error_of(param, first_step(param.grad, polynomials=polynomials)) < allowed
        iterations.reverse()


def test_the_other_tensors_take_exactly_adamws_step(backend):
    ours, theirs = (parameters([(7,), (), (6, 4), (6, 4)]) for _ in range(2))
    settings = {"lr": 0.1, "weight_decay": 0.3, "betas": (0.7, 0.8), "backend": backend}
    groups = [{"params": [*ours[:2], ours[3]]}, {"params": ours[2:3], "use_muon": False, "adam_eps": 0.5}]
    optimizer = fastopt.Muon(groups, adam_eps=0.01, eps=3.0, **settings)
    adamw = fastopt.AdamW([{"params": theirs[:2]}, {"params": theirs[2:3], "eps": 0.5}], eps=0.01, **settings)
    assert_same(train(optimizer, ours, 3)[:3], train(adamw, theirs, 3)[:3])
    assert_same([optimizer.state[param] for param in ours[:3]], [adamw.state[param] for param in theirs[:3]])


def test_a_zero_gradient_only_decays_and_one_of_rank_one_stays_so(backend):
    idle, single = params = parameters([(12, 40)] * 2)
    before, direction = clones(params), randn(12, 1) @ randn(1, 40)
    idle.grad, single.grad = torch.zeros_like(idle), direction
    fastopt.Muon(params, lr=0.5, weight_decay=0.5, backend=backend).step()
    assert_same(idle, 0.75 * before[0])
    # The iteration magnifies the rounding in the other directions 484-fold.
    assert error_of(single - 0.75 * before[1], 0.5 * first_step(direction)) < (1e-4 if backend != "triton" else 0.2)


@pytest.mark.kernel
@pytest.mark.parametrize("polynomials", [WITHOUT_A_MARGIN, POLAR_EXPRESS], ids=["in float32", "in float16"])
def test_steep_polynomials_do_not_diverge_on_gradients_of_rank_one(polynomials):
    params = zeros([(8, 128), (32, 32)] * 4)
    for param in params:
        param.grad = randn(len(param), 1) @ randn(1, param.shape[1])
    with Products() as products:
        fastopt.Muon(params, lr=1, ns_coefficients=polynomials, backend="triton").step()
    assert max(torch.linalg.matrix_norm(param, 2) for param in params) < 1.25
    assert {dtype for dtype, *_ in products.seen} == {torch.float16 if polynomials is POLAR_EXPRESS else torch.float32}


def test_gradients_of_any_size_give_the_same_step_for_a_model(backend):
    for scale in (1e-12, 1e12):
        model = nn.Sequential(nn.Linear(40, 12, bias=False), nn.Linear(12, 1)).to(randn(1).device)
        weight = nn.init.zeros_(model[0].weight)
        weight.grad = scale * randn(12, 40, seed=0)
        fastopt.Muon.for_model(model, lr=1, backend=backend).step()
        assert_near(weight, first_step(randn(12, 40, seed=0), "match_rms_adamw"), backend)


def test_a_gradient_below_eps_takes_a_shorter_step(backend):
    (param,) = zeros([(12, 40)])
    param.grad = randn(12, 40)
    fastopt.Muon([param], lr=1, momentum=0, eps=1e4, backend=backend).step()
    assert_near(param, first_step(param.grad, eps=1e4), backend)


def test_a_convolution_is_its_flattened_matrix_in_any_layout(backend):
    values = torch.zeros_like(randn(6, 4, 3, 2))
    layouts = [values.clone(), values.clone(memory_format=torch.channels_last), values.transpose(0, 2).clone()]
    layouts[2] = layouts[2].contiguous().transpose(0, 2)  # its first axis lies in the middle
    params = [nn.Parameter(each) for each in (*layouts, torch.zeros_like(randn(6, 4, 3, 4))[..., ::2])]
    for param in params:
        param.grad = randn(6, 4, 3, 2, seed=0)
    for param in params:
        fastopt.Muon(flattened([param]), lr=1, adjust_lr_fn="match_rms_adamw", backend=backend).step()
    assert_near(params[0].flatten(1), first_step(params[0].grad.flatten(1), "match_rms_adamw"), backend)
    assert_same([param.detach() for param in params[1:]], [params[0].detach()] * 3)


@pytest.mark.parametrize("share", [1 << 20, 700], ids=["in one stack", "over several rounds"])
@pytest.mark.parametrize("moments", ["float32", "8bit"])
@pytest.mark.filterwarnings("ignore:moments")
def test_stacked_experts_are_not_mixed(share, moments, backend, monkeypatch):
    """Their gradients differ by twelve orders of magnitude, and only the last tensor's rows suit 8 bits."""
    monkeypatch.setattr(matrices, "LARGEST_SHARE", share)
    if backend == "triton":
        monkeypatch.setattr("fastopt.kernels.matrices.LARGEST_ROUND", 2 * share)
    params = zeros([(5, 7, 15), (7, 15), (2, 2, 15, 7), (0, 7, 15), (4, 16, 64)])
    params[2].data = params[2].data.permute(3, 1, 2, 0).contiguous().permute(3, 1, 2, 0)
    optimizer = fastopt.Muon([{"params": params, "matrices": "batch"}], lr=1, eps=0, moments=moments, backend=backend)
    give_gradients(params, 0)
    params[0].grad *= 1e-3 ** torch.arange(5.0, device=params[0].device)[:, None, None]
    optimizer.step()
    for param in params:
        for matrix, grad in zip(*(each.reshape(-1, *param.shape[-2:]) for each in (param, param.grad))):
            assert_near(matrix, first_step(grad, eps=0), backend)


def test_no_block_of_8_bits_spans_two_experts():
    params = zeros([(32, 32, 3, 3), (32, 32, 4, 8)])
    train(optimizer := fastopt.Muon([{"params": params, "matrices": "batch"}], moments="8bit"), params, 1)
    assert ["momentum_buffer_codes" in optimizer.state[param] for param in params] == [False, True]


def test_tensors_that_come_and_go_leave_the_others_steps_right(backend):
    params = zeros([(12, 40)] * 3 + [(16, 16)])
    optimizer = fastopt.Muon(params, lr=1, momentum=0, weight_decay=1, backend=backend)
    for step, idle in enumerate([(), (1,), (0, 3), (0, 1, 2, 3), ()]):
        before = clones(params)
        give_gradients(params, step)
        for index in idle:
            params[index].grad = None
        optimizer.step()
        for param, old in zip(params, before):
            assert_same(param, old) if param.grad is None else assert_near(param, first_step(param.grad), backend)


@pytest.mark.parametrize(("dtype", "compensate"), [(torch.bfloat16, "stochastic"), (torch.float16, True)], ids=str)
def test_a_large_matrix_in_a_small_format_is_orthogonalised_whole(dtype, compensate, backend, monkeypatch):
    use_small_pieces(monkeypatch)
    (param,) = params = zeros([(64, 160)], dtype)
    train(optimizer := fastopt.Muon(params, lr=1, moments="8bit", compensate=compensate, backend=backend), params, 1)
    assert error_of(exact(optimizer, param), first_step(param.grad)) < 0.01
    assert optimizer.state[param]["momentum_buffer_codes"].dtype == torch.int8


def test_without_nesterov_a_bfloat16_weights_momentum_is_kept(backend):
    (param,) = params = parameters([(6, 9)], torch.bfloat16)
    train(optimizer := fastopt.Muon(params, momentum=0.5, nesterov=False, backend=backend), params, 1)
    assert_same(optimizer.state[param]["momentum_buffer"], 0.5 * param.grad.float())


def test_autocast_and_tf32_change_nothing(backend):
    ours, plain = parameters([(12, 40)]), parameters([(12, 40)])
    train(fastopt.Muon(plain, backend=backend), plain, 1)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(ours[0].device.type, torch.bfloat16):
            train(fastopt.Muon(ours, backend=backend), ours, 1)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_same(ours, plain)


class Products(TorchDispatchMode):
    """Works float16 products out as cuBLAS does, with sums in float32, and notes what it saw."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, cublas = dict(kwargs or {}), torch.backends.cuda.matmul
        if function.overloadpacket not in (torch.ops.aten.bmm, torch.ops.aten.baddbmm):
            return function(*args, **kwargs)
        self.seen.add((args[0].dtype, cublas.allow_fp16_accumulation, cublas.allow_fp16_reduced_precision_reduction))
        out = kwargs.pop("out", None)
        result = function.overloadpacket(*(each.float() for each in args), **kwargs).to(args[0].dtype)
        return result if out is None else out.copy_(result)


@pytest.mark.kernel
def test_the_products_are_float16_with_sums_in_float32_whatever_the_user_has_set(request):
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    with Products() as products:
        train(fastopt.Muon(params := parameters(SHAPES), backend="triton"), params, 1)
    assert products.seen == {(torch.float16, False, False)}
    assert torch.backends.cuda.matmul.allow_fp16_accumulation
    assert torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction


def realistic(*case):
    return pytest.param(*case, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("shape", "decay", "bound"),
    [((192, 768), 0, 0.004), ((192, 768), 1, 0.01), ((192, 192), 1, 0.01), ((192, 768), 2, 0.03),
     realistic((2048, 8192), 0, 0.002), realistic((2048, 8192), 1, 0.007), realistic((768, 3072), 2, 0.025)],
)  # fmt: skip
def test_the_float16_iteration_on_spectra_that_fall_as_a_power(shape, decay, bound):
    rotation = torch.linalg.qr(torch.randn(shape[0], shape[0])).Q
    matrix = rotation @ (torch.randn(shape) * torch.arange(1.0, shape[0] + 1)[:, None] ** -decay)
    stack = (matrix / math.sqrt(matrix.double().square().sum())).half()[None]
    with Products():
        newton_schulz.iterate(stack, [QUINTIC] * 5)
    assert error_of(stack[0], orthogonalised(matrix)) < bound
    assert torch.linalg.matrix_norm(stack[0].float(), 2) < 1.22
