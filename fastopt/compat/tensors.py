"""Operations on tensors, and on lists of them, that PyTorch has only under private names."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

is_zero_without_memory = Tensor._is_zerotensor  # as the gradient of sgn() is
add_each, add_each_, divide_each = torch._foreach_add, torch._foreach_add_, torch._foreach_div
norm_of_each = torch._foreach_norm


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """One call for each pair of dtypes: on CUDA, older releases take a whole list to have its first one's dtype."""
    alike: dict[tuple, list[tuple[Tensor, Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        alike.setdefault((target.dtype, source.dtype), []).append((target, source))
    for pairs in alike.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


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
