"""Operations on tensors, and on lists of them, that PyTorch has only under private names."""

from collections.abc import Callable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

is_zero_without_memory = Tensor._is_zerotensor  # as the gradient of sgn() is
version_of = attrgetter("_version")  # how often PyTorch's own operations have written it. Kernels do not count


def _for_each(name: str, operation: Callable[..., Tensor]) -> Callable[..., Any]:
    """PyTorch's operation on whole lists. It only saves launches, so a loop stands in if it has been renamed."""

    def loop(tensors: Sequence[Tensor], other: Any) -> list[Tensor]:
        return list(map(operation, tensors, other if isinstance(other, Sequence) else repeat(other)))

    return getattr(torch, f"_foreach_{name}", loop)


add_each, add_each_ = _for_each("add", Tensor.add), _for_each("add_", Tensor.add_)
divide_each, norm_of_each = _for_each("div", Tensor.div), _for_each("norm", torch.linalg.vector_norm)
_copy_each = _for_each("copy_", Tensor.copy_)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy with one call for each pair of dtypes. On CUDA, older releases give a whole list its first one's dtype."""
    alike: dict[tuple, list[tuple[Tensor, Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        alike.setdefault((target.dtype, source.dtype), []).append((target, source))
    for pairs in alike.values():
        _copy_each([target for target, _ in pairs], [source for _, source in pairs])


def map_tensors(function: Callable[[Tensor], Tensor], nested: Any) -> Any:
    return tree_map_only(Tensor, function, nested)


def tensors_in(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def is_held_elsewhere(tensor: Tensor) -> bool:
    """Whether another tensor has a plain tensor's memory too, or something other than PyTorch owns it."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided:
        return False
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2 or not storage.resizable()  # `storage` itself is one user
