"""Writing `.grad`, for the classes that do."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
    targets: list[Tensor | None] = []
    for param, grad in zip(params, earlier):
        if param is None:
            targets.append(None)
        elif grad is None:
            targets.append(torch.empty_like(param, dtype=param.grad_dtype))
        elif _is_writable(grad, param) and uses[sharding.local(grad).data_ptr()] == 1:
            targets.append(grad)
        else:
            targets.append(torch.empty_like(param, dtype=grad.dtype))
    return targets


def _is_writable(grad: Tensor, param: Tensor) -> bool:
    return (
        not grad.requires_grad
        and sharding.is_placed_like(grad, param)
        and lies_like(sharding.local(grad), sharding.local(param))
    )


def deliver(params: Sequence[Tensor], targets: Sequence[Tensor | None]) -> None:
    """Make what kernels wrote into `outputs` the parameters' gradients."""
    in_place = []
    for param, target in zip(params, targets):
        if target is None:
            continue
        if target is param.grad:
            in_place.append(target)
        else:
            param.grad = target
    torch.autograd.graph.increment_version(in_place)
