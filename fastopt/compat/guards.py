"""Dynamo's check of tensors' types, dtypes, devices, sizes and strides, which runs in C++."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch._C._dynamo.guards import TensorGuards


def guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A function that says whether as many tensors are like these. It keeps none of them alive.

    It also says no for what does not matter to a step: a tensor listed twice, or autocast being switched on.
    """
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
