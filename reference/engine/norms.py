"""Norms and means over a whole tensor. The equations `yield from` these, since other ranks may hold shards of it."""

from collections.abc import Generator, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastopt.core.declarations import SHRINKING, Scalar, diagnostic, scalar_dtype, working_dtype
from fastopt.core.strides import memory_order
from fastopt.reference.engine.scalars import at_least, cond, number

Result = TypeVar("Result")
NeedsNorms = Generator[tuple[Tensor, ...], Iterable[Tensor], Result]  # yields tensors, is sent their squared norms

TRUST_DIAGNOSTICS = (diagnostic("weight_norm"), diagnostic("adam_norm"), diagnostic("trust_ratio", initial=1.0))
_ROW = 1024  # float32 adds this many squares with an error near 1e-7; 50 million are off by 4e-3


def squared_norm(tensor: Tensor) -> Tensor:
    """Σx² as a float64 scalar, accurate at any size, and finite if the elements are."""
    square = _sum_of_squares(tensor)
    if tensor.numel() <= 8 * _ROW or tensor.dtype in (torch.float16, torch.float64):
        return square
    return cond(square.isinf(), lambda: _sum_of_squares(tensor * SHRINKING) / SHRINKING**2, lambda: square)


def _sum_of_squares(tensor: Tensor) -> Tensor:
    values, wide = memory_order(tensor), scalar_dtype(tensor.device)
    if values.numel() <= 8 * _ROW:
        return values.to(wide).square().sum()  # `dot` would bring cuBLAS's workspace into a CUDA graph
    tail = values.numel() % _ROW
    norms = torch.linalg.vector_norm(values[tail:].view(-1, _ROW), dim=1, dtype=working_dtype(values.dtype))
    return _sum_of_squares(norms) + _sum_of_squares(values[:tail]) if tail else _sum_of_squares(norms)


def norms(*tensors: Tensor) -> NeedsNorms[list[Scalar]]:
    squares = yield tensors
    # A square that underflows in the working dtype counts as zero, as in the kernels and the originals.
    return [number(square.to(tensors[0].dtype)) ** 0.5 for square in squares]


def large_norms(*tensors: Tensor) -> NeedsNorms[list[Scalar]]:
    """`norms`, for tensors whose squared norms may overflow."""
    squares = yield tensors
    return [number(square.where(square.to(tensors[0].dtype) != 0, 0).sqrt()) for square in squares]


def resume(equations: NeedsNorms[None] | None, squares: Iterable[Tensor] | None) -> tuple[Tensor, ...]:
    """Run equations on, and return the tensors whose norms they need next. There are none once they have ended."""
    try:
        return equations.send(squares) if equations is not None else ()  # type: ignore[arg-type]
    except StopIteration:
        return ()


def mean(mask: Tensor) -> NeedsNorms[Scalar]:
    """The share of its elements that are true."""
    true, false = map(number, (yield mask.float(), (~mask).float()))
    return true / at_least(true + false, 1)


def norm_ratio(numerator: Scalar, denominator: Scalar) -> Scalar:
    """The ratio of two norms, or 1 unless both are positive."""
    return cond((numerator > 0) & (denominator > 0), lambda: numerator / denominator, lambda: 1.0)


def record_trust(state: Any, weight_norm: Scalar, update_norm: Scalar, ratio: Scalar) -> None:
    state.weight_norm.fill_(weight_norm)
    state.adam_norm.fill_(update_norm)
    state.trust_ratio.fill_(ratio)
