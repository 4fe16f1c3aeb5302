"""How a tensor's elements lie in memory."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fastopt.compat.tensors import is_zero_without_memory


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order of axes."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides of `torch.empty_like(tensor)`."""
    return (tensor if is_dense(tensor) else torch.empty_like(tensor, device="meta")).stride()


def dense_axes(tensor: Tensor) -> list[tuple[int, int]]:
    """The sizes and `dense_strides` from the last axis to the first, joined where they can be."""
    return joined_axes(zip(tensor.shape[::-1], dense_strides(tensor)[::-1])) if tensor.numel() > 1 else [(1, 1)]


def joined_axes(axes: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Sizes and strides, from the fastest axis on, with neighbours that lie as one axis joined."""
    joined: list[tuple[int, int]] = []
    for size, stride in axes:
        if joined and stride == joined[-1][0] * joined[-1][1]:
            joined[-1] = (size * joined[-1][0], joined[-1][1])
        elif size > 1:
            joined.append((size, stride))
    return joined


def bytes_spanned(tensor: Tensor) -> int:
    """The bytes from the start of a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return (sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())) + 1) * tensor.itemsize


def is_lazy_view(tensor: Tensor) -> bool:
    """Whether its memory does not hold its values. The gradient of sgn() is a zero with no memory at all."""
    return tensor.is_neg() or tensor.is_conj() or is_zero_without_memory(tensor)


def lies_like(tensor: Tensor, weight: Tensor) -> bool:
    """Whether `tensor` is laid out as `torch.empty_like(weight)` is, so that both pair by address."""
    if is_lazy_view(tensor):
        return False
    if tensor.is_contiguous() and weight.is_contiguous():
        return True
    return all(a == b or size == 1 for a, b, size in zip(tensor.stride(), dense_strides(weight), weight.shape))


def memory_order(tensor: Tensor) -> Tensor:
    """The elements as one vector in any order: a view, unless the tensor has gaps."""
    if tensor.dim() == 1:
        return tensor
    return tensor.as_strided((tensor.numel(),), (1,)) if is_dense(tensor) else tensor.reshape(-1)
