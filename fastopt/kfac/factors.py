"""The running averages Ā and Ḡ and their damped inverses, which lie in the state of each layer's weight.

An average that has not started is zero; any other has a diagonal whose mean is 1.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastopt.core import checkpoint
from fastopt.kfac.layers import Factor, Layer
from fastopt.kfac.ranks import Ranks
from fastopt.second_order import factorise
from fastopt.second_order.signals import mirror

READY = "has_inverses"
Entries = dict[str, Any]


def fitted(layer: Layer, state: Mapping[str, Any]) -> Entries:
    """The layer's entries of that state, on its weight's device. They start afresh if they are of other blocks."""
    has_all = all(getattr(state.get(key), "shape", None) == (f.size, f.size) for f, key in _keys(layer))
    if not has_all or (state[layer.inputs[0].average].is_meta and not layer.weight.is_meta):
        with torch.inference_mode(False):
            return {key: layer.zeros(factor) for factor, key in _keys(layer)} | {READY: False}
    moved = {key: state[key].to(layer.weight.device, layer.dtype) for _, key in _keys(layer)}
    return moved | {READY: bool(state.get(READY))}


def is_fitted(layer: Layer, state: Mapping[str, Any]) -> bool:
    """A check that is cheap enough for every step."""
    last, weight = state.get(layer.outputs[-1].inverse), layer.weight
    return isinstance(last, Tensor) and (last.device, last.dtype) == (weight.device, layer.dtype)


def are_in(layer: Layer, state: Mapping[str, Any]) -> bool:
    return READY in state or layer.inputs[0].average in state


def misfit(layer: Layer, state: Mapping[str, Any]) -> str | None:
    model = {key: torch.empty(f.size, f.size, dtype=layer.dtype, device="meta") for f, key in _keys(layer)}
    return checkpoint.difference(state, model | {READY: False}, "state")


def bytes_of(layer: Layer) -> int:
    return sum(factor.size**2 for factor, _ in _keys(layer)) * layer.dtype.itemsize


def _keys(layer: Layer) -> list[tuple[Factor, str]]:
    return [(factor, key) for factor in layer.factors for key in (factor.average, factor.inverse)]


def blend(layer: Layer, entries: Entries, sums: list[Tensor], decay: float) -> None:
    """Put new averages into `entries`. A side whose sum is zero or not finite keeps its own. Nothing waits."""
    by_factor = {factor.average: mirror(total) for factor, total in zip(layer.factors, sums)}
    for side in (layer.inputs, layer.outputs):
        # An entry that is not finite shows on the diagonal.
        mean = torch.cat([by_factor[factor.average].diagonal() for factor in side]).mean()
        share = torch.where(_has_started(side, entries), 1 - decay, torch.ones_like(mean))
        is_usable = (mean > 0) & (mean < torch.inf)
        for factor in side:
            old = entries[factor.average]
            entries[factor.average] = old.lerp(by_factor[factor.average] / mean, share).where(is_usable, old)


def _has_started(side: list[Factor], entries: Entries) -> Tensor:
    return torch.cat([entries[factor.average].diagonal() for factor in side]).any()


def invert(entries: Mapping[Layer, Entries], dampings: Mapping[Layer, float], ranks: Ranks) -> list[Layer]:
    """Put new inverses into the entries of each layer whose averages have started. Returns those for which it fails."""
    jobs = [(layer, factor) for layer in entries for factor in layer.factors]
    averages = [entries[layer][factor.average] for layer, factor in jobs]
    problems = [factorise.Damped(each, each.new_full((), dampings[layer])) for each, (layer, _) in zip(averages, jobs)]
    results = ranks.shared_out(problems, factorise.invert)
    flags = [_has_started(layer.inputs, own) & _has_started(layer.outputs, own) for layer, own in entries.items()]
    answers = factorise.read([*flags, *(succeeded for _, succeeded in results)])
    started = {layer for layer, answer in zip(entries, answers) if answer}
    inverses: list[Any] = [each if good else None for (each, _), good in zip(results, answers[len(flags) :])]

    if again := [job for job, (layer, _) in enumerate(jobs) if layer in started and inverses[job] is None]:
        for job, (inverse, good) in zip(again, ranks.shared_out([problems[job] for job in again], _retry)):
            inverses[job] = inverse if good else None
    failed = [layer for (layer, _), inverse in zip(jobs, inverses) if layer in started and inverse is None]
    for (layer, factor), inverse in zip(jobs, inverses):
        if layer in started and layer not in failed:
            entries[layer].update({factor.inverse: inverse, READY: True})
    return list(dict.fromkeys(failed))


def _retry(problems: list[factorise.Damped]) -> list[tuple[Tensor, Tensor]]:
    found = zip(problems, map(factorise.retry, problems))
    return [
        (torch.zeros_like(p.matrix) if each is None else each, p.matrix.new_tensor(each is not None))
        for p, each in found
    ]
