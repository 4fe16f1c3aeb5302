"""Noticing, cheaply, that a tensor is no longer what a plan was made for."""

from torch import Tensor

from fastopt.reference.layout import is_lazy_view

try:
    # Checks type, dtype, device, sizes and strides in C++, six times faster than Python can read them.
    from torch._C._dynamo.guards import TensorGuards
except ImportError:
    TensorGuards = None  # type: ignore[assignment,misc]


def _forms(tensors: list[Tensor]) -> list[tuple]:
    return [(type(t), t.dtype, t.device, t.shape, t.stride(), is_lazy_view(t)) for t in tensors]


def _distinct(tensors: list[Tensor]) -> list[Tensor]:
    return list(dict(zip(map(id, tensors), tensors)).values())


def _places(tensors: list[Tensor]) -> list[int]:
    """Where each tensor is listed last."""
    ids = list(map(id, tensors))
    return list(map(dict(zip(ids, range(len(ids)))).__getitem__, ids))


class Watch:
    """Remembers everything about some tensors but their values and addresses, and keeps none alive."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._forms = _forms(tensors)
        self._guard(tensors)

    def _guard(self, tensors: list[Tensor]) -> None:
        distinct = _distinct(tensors)
        self._repeats = _places(tensors) if len(distinct) < len(tensors) else None  # the guards refuse those
        self._guards = None
        if TensorGuards is not None:
            self._guards = TensorGuards(*distinct, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def _passes_guards(self, tensors: list[Tensor]) -> bool:
        if self._guards is None:
            return False
        if self._repeats is None:
            return self._guards.check(*tensors)
        return _places(tensors) == self._repeats and self._guards.check(*_distinct(tensors))

    def matches(self, tensors: list[Tensor]) -> bool:
        if self._passes_guards(tensors):
            return True
        # The guards also fail for what does not matter here, such as autocast being switched on.
        if _forms(tensors) != self._forms:
            return False
        self._guard(tensors)
        return True
