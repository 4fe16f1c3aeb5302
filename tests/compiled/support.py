"""Optimizers made of a test's own equations. All tensors here are on the CPU, even on a machine with a GPU."""

from typing import NamedTuple

import torch

from fastopt.core.declarations import STEP, Algorithm, NonNegative, Period, Rate, Slot
from fastopt.first_order.base import FirstOrderOptimizer


class Config(NamedTuple):
    lr: Rate
    share: NonNegative
    period: Period
    flag: bool


def optimizer_of(equations, params, backend, slots=(), **settings):
    class Custom(FirstOrderOptimizer):
        _algorithm = Algorithm("custom", Config, (STEP, Slot("moment"), *slots), equations, elementwise=True)

    return Custom(params, {"lr": 0.1, "share": 0.25, "period": 2, "flag": True} | settings, backend=backend)


def random_tensor(shape, seed, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def cpu_parameters(shapes=((7, 5), (300,)), dtype=torch.float32):
    return [torch.nn.Parameter(random_tensor(shape, seed, dtype)) for seed, shape in enumerate(shapes)]
