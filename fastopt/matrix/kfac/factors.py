"""The running averages Ā and Ḡ and their damped inverses, which lie in the state of each layer's weight.

An average that has not started is zero; any other has a diagonal whose mean is 1.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastopt.core import validation
from fastopt.curvature.signals import mirror
from fastopt.matrix.kfac.layers import Factor, Layer
from fastopt.reference.kfac import Inverses

READY = "has_inverses"
Entries = dict[str, Any]


def conformed(layer: Layer, state: Mapping[str, Any]) -> Entries:
    """The layer's entries of that state, on its weight's device. They start afresh if they are of other blocks."""
    has_all = all(getattr(state.get(key), "shape", None) == (f.size, f.size) for f, key in _keys(layer))
    if not has_all or (state[layer.inputs[0].average].is_meta and not layer.weight.is_meta):
        with torch.inference_mode(False):
            return {key: layer.zeros(factor) for factor, key in _keys(layer)} | {READY: False}
    moved = {key: state[key].to(layer.weight.device, layer.dtype) for _, key in _keys(layer)}
    return moved | {READY: bool(state.get(READY))}


def is_conformed(layer: Layer, state: Mapping[str, Any]) -> bool:
    """Whether the state has the layer's factors on its device. It is cheap enough for every step."""
    last, weight = state.get(layer.outputs[-1].inverse), layer.weight
    return isinstance(last, Tensor) and (last.device, last.dtype) == (weight.device, layer.dtype)


def inverses_in(layer: Layer, entries: Mapping[str, Any]) -> Inverses | None:
    return layer.inverses([entries[factor.inverse] for factor in layer.factors]) if entries[READY] else None


def are_in(layer: Layer, state: Mapping[str, Any]) -> bool:
    return READY in state or layer.inputs[0].average in state


def validation_error(layer: Layer, state: Mapping[str, Any]) -> str | None:
    model = {key: torch.empty(f.size, f.size, dtype=layer.dtype, device="meta") for f, key in _keys(layer)}
    return validation.difference(state, model | {READY: False}, "state")


def bytes_of(layer: Layer) -> int:
    return sum(factor.size**2 for factor, _ in _keys(layer)) * layer.dtype.itemsize


def _keys(layer: Layer) -> list[tuple[Factor, str]]:
    return [(factor, key) for factor in layer.factors for key in (factor.average, factor.inverse)]


def blend(layer: Layer, entries: Entries, sums: list[Tensor], decay: float, only_if: Tensor | None = None) -> Tensor:
    """Put new averages into `entries`. A side whose sum is zero or not finite keeps its own.

    It returns whether both sides' sums were used, and does not wait.
    """
    by_factor, were_usable = {factor.average: mirror(total) for factor, total in zip(layer.factors, sums)}, []
    for side in (layer.inputs, layer.outputs):
        mean = diagonal(side, by_factor).mean()  # an entry that is not finite shows on the diagonal
        share = torch.where(has_started(side, entries), 1 - decay, torch.ones_like(mean))
        is_usable = (mean > 0) & (mean < torch.inf)
        is_usable = is_usable if only_if is None else is_usable & only_if
        for factor in side:
            # Ā ← decay · Ā + (1 − decay) · A / mean(diag A)
            old = entries[factor.average]
            entries[factor.average] = old.lerp(by_factor[factor.average] / mean, share).where(is_usable, old)
        were_usable.append(is_usable)
    return were_usable[0] & were_usable[1]


def diagonal(side: list[Factor], entries: Mapping[str, Any]) -> Tensor:
    return torch.cat([entries[factor.average].diagonal() for factor in side])


def has_started(side: list[Factor], entries: Mapping[str, Any]) -> Tensor:
    return diagonal(side, entries).any()
