"""A tiny run of any exported class, for the promises that all of them make."""

import contextlib
import inspect

import torch
import torch.distributed as dist
from torch import nn

import fastopt
from tests.multi_task.support import Evening
from tests.support import DEVICE, FIRST_ORDER, randn

CLASSES = [cls for cls in map(vars(fastopt).get, fastopt.__all__) if isinstance(cls, type)]


def tiny_model(dtype=torch.float32, inputs=3, width=4):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, 2, bias=False)).to(DEVICE, dtype)


def build(cls, model, /, inner=torch.optim.AdamW, **settings):
    """On the reference, since settings and checkpoints are handled before a backend is chosen."""
    settings |= {"backend": "reference"}
    if dist.is_initialized() and next(iter(inspect.signature(cls).parameters)) != "model":
        settings = {"model": model} | settings
    if cls in FIRST_ORDER or cls is fastopt.MetaBalance:
        return cls(model.parameters(), **settings)
    if cls is fastopt.KFAC:
        return cls(model, **settings)
    if issubclass(cls, fastopt.SecondOrderOptimizer):
        required = {"curv_type": "Cov", "curv_shapes": {"0": "Kron", "2": "Diag"}, "curv_kwargs": {"damping": 0.5}}
        return cls(model, **required | settings)
    own = {fastopt.GradVacAMP: {"DEVICE": None}, fastopt.GradientSurgery: {"weighting": Evening()}}.get(cls, {})
    return cls(optimizer=inner(model.parameters()), **{"num_tasks": 2} | own | settings)


def fit(optimizer, model, steps):
    def closure():
        optimizer.zero_grad()
        first = model[0].weight
        losses = (model(randn(6, first.shape[1], seed=step).to(first)).float() - 1).square().mean(0)
        optimizer.backward(list(losses)) if hasattr(optimizer, "merge") else losses.sum().backward()

    for step in steps:  # noqa: B007
        optimizer.step(closure)
    return [tensor for param in model.parameters() for tensor in (param.detach(), param.grad) if tensor is not None]


@contextlib.contextmanager
def process_group_for(cls):
    with contextlib.ExitStack() as stack:
        if cls is fastopt.DistributedSecondOrderOptimizer:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        yield
