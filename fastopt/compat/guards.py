"""Dynamo's check of tensors' types, dtypes, devices, sizes and strides, which runs in C++."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

# passes(guard, *tensors) also says no for what does not matter to a step: a tensor listed twice, or autocast being on.
passes: Any = TensorGuards.check


def guard(tensors: Sequence[Tensor]) -> Any:
    """What `passes` compares as many tensors with. It keeps none of these alive."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
