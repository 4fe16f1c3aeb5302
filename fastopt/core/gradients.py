"""Writing `.grad`, for the classes that do."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor

from fastopt.core import sharding
from fastopt.reference.layout import lies_like


@contextmanager
def set_aside(leaves: Sequence[Tensor]) -> Iterator[None]:
    """Run backward passes that neither see nor change the gradients that are there."""
    earlier = [leaf.grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        yield
    finally:
        for leaf, grad in zip(leaves, earlier):
            leaf.grad = grad


def outputs(params: list[Any], earlier: list[Any]) -> list[Tensor | None]:
    """Where each new gradient goes: into the `.grad` that is there, if that can be written in place."""
    uses = Counter(sharding.local(grad).data_ptr() for grad in earlier if grad is not None)
    if not uses and all(map(is_not, params, repeat(None))):
        dtypes = list(map(attrgetter("dtype"), params))
        if dtypes == list(map(attrgetter("grad_dtype"), params)):
            return list(map(torch.empty_like, params))  # the usual case, without a Python call for each
    return [None if param is None else _output(param, grad, uses) for param, grad in zip(params, earlier)]


def _output(param: Tensor, grad: Tensor | None, uses: Counter[int]) -> Tensor:
    if grad is None:
        return torch.empty_like(param, dtype=param.grad_dtype)
    writable = (
        uses[sharding.local(grad).data_ptr()] == 1
        and not grad.requires_grad
        and sharding.is_placed_like(grad, param)
        and lies_like(sharding.local(grad), sharding.local(param))
    )
    return grad if writable else torch.empty_like(param, dtype=grad.dtype)


def deliver(params: Sequence[Tensor], earlier: Sequence[Any], targets: Sequence[Any]) -> None:
    """Make what kernels wrote into `outputs` the parameters' gradients."""
    in_place = []
    for param, grad, target in zip(params, earlier, targets):
        if target is not grad:
            param.grad = target
        elif target is not None:
            in_place.append(target)
    torch.autograd.graph.increment_version(in_place)
