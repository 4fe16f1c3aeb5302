"""Where the kernels cannot run, plain float32 AdamW takes PyTorch's fused step."""

import pytest
import torch
from torch import nn

import fastopt
from bench import models
from bench.counts import count
from fastopt.core import cuda
from tests.support import DEVICE, assert_close, assert_same, clones, give_gradients, needs_gpu, parameters, train

SHAPES = [(33, 7), (0,), (), (5,)]


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    monkeypatch.setattr(cuda, "is_nvidia", lambda device: False)


def takes_the_fused_step(optimizer):
    return "_foreach_add_" in count(optimizer.step).operations


@pytest.mark.parametrize("options", [{}, {"amsgrad": True}, {"maximize": True, "eps": 0.1}, {"lr": "tensor"}], ids=str)
def test_it_has_the_bits_of_pytorchs_fused_step(options):
    runs = []
    for cls, own in ((fastopt.AdamW, {}), (torch.optim.AdamW, {"fused": True})):
        params = parameters(SHAPES)
        groups = [{"params": params[:2]}, {"params": params[2:], "betas": (0.5, 0.6), "decoupled_weight_decay": False}]
        rate = {"lr": torch.tensor(0.05, device=DEVICE)} if "lr" in options else {}
        optimizer = cls(groups, **options | rate | own)
        for step in range(4):
            give_gradients(params, step)
            params[step].grad = None
            optimizer.step()
        runs.append([params, [optimizer.state[param] for param in params]])
    assert_same(*runs)


@pytest.mark.parametrize("layout", ["channels_last", "transposed gradient", "expanded gradient", "weight with gaps"])
def test_elements_pair_by_index_and_gradients_are_not_marked_as_written(layout):
    (weight,) = parameters([(4, 6, 3, 3)])
    if layout == "channels_last":
        weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    elif layout == "weight with gaps":
        weight.data = weight.data.repeat_interleave(2, 3)[..., ::2]
    twin = nn.Parameter(weight.detach().contiguous().clone())
    optimizer, reference = fastopt.AdamW([weight], lr=0.1), fastopt.AdamW([twin], lr=0.1, backend="reference")
    for step in range(3):
        give_gradients([twin], step)
        twin.grad = twin.grad[:1].expand_as(twin) if layout == "expanded gradient" else twin.grad
        weight.grad = twin.grad.mT.contiguous().mT if layout == "transposed gradient" else twin.grad.detach()
        version = weight.grad._version
        assert takes_the_fused_step(optimizer)
        assert weight.grad._version == version
        reference.step()
    assert_close(weight, twin)


@pytest.mark.parametrize("model", ["ResNet-50", "LoRA"])
def test_a_step_is_a_few_operations(model):
    params = [nn.Parameter(torch.empty(shape, device="meta")) for shape in models.MODELS[model]()]
    optimizer = fastopt.AdamW([{"params": [param], "weight_decay": 0.1 * (param.dim() > 1)} for param in params])
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer.step()
    cost = count(optimizer.step)
    assert cost.launches <= 3 and cost.reads == 0


def test_groups_that_share_a_tensor_rate_share_a_call():
    params = parameters([(3,)] * 8)
    train(optimizer := fastopt.AdamW([{"params": [p]} for p in params], torch.tensor(0.1, device=DEVICE)), params, 1)
    assert count(optimizer.step).operations.count("_fused_adamw_") == 1


@pytest.mark.filterwarnings("ignore:fastopt is using")
@pytest.mark.parametrize(
    "options", [{"backend": "reference"}, {"max_grad_norm": 0.1}, {"ema_decay": 0.5}, {"moments": "8bit"}, {}], ids=str
)
def test_anything_else_takes_the_reference_compiled_or_not(options):
    params = parameters([(64, 64)], torch.float32 if options else torch.bfloat16)
    twins, optimizer = clones(params), fastopt.AdamW(params, **options)
    give_gradients(params, 0)
    assert not takes_the_fused_step(optimizer)
    backend = options.get("backend", "compiled" if DEVICE.type == "cpu" else "reference")
    assert_same(params, train(fastopt.AdamW(twins, **options | {"backend": backend}), twins, 1))


@needs_gpu
@pytest.mark.parametrize(
    "build",
    [lambda params: fastopt.AdamW(params, max_grad_norm=1.0), fastopt.Lamb, fastopt.MetaBalance,
     lambda params: fastopt.AdamW([*params, *parameters(dtype=torch.float64)])],
    ids=["clipping", "Lamb", "MetaBalance", "float64"],
)  # fmt: skip
def test_on_a_gpu_that_warns_once_of_its_cost(build):
    optimizer = build(parameters())
    params = optimizer.param_groups[0]["params"]
    with pytest.warns(UserWarning, match="is not an NVIDIA GPU. That launches tens of operations") as caught:
        for step in range(3):
            optimizer.step([params[0].sum()]) if hasattr(optimizer, "merge") else train(optimizer, params, 1, step)
    assert len(caught) == 1
