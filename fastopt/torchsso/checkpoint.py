"""What a second-order checkpoint holds beyond the common form.

A layer's curvature is in the state of its first trainable parameter, under "curvature". The first group
has the run's progress, under "second_order".
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.core import validation
from fastopt.torchsso.cycle import CycleSums
from fastopt.torchsso.layer import ModelLayer

PROGRESS, CURVATURE = "second_order", "curvature"


@dataclass
class Progress:
    """Where a run is."""

    update_inv: bool
    precondition_grad: bool
    updates: int = 0
    sums: CycleSums = field(default_factory=CycleSums)


class RunState(NamedTuple):
    """What a checkpoint is made from, or is loaded into."""

    layers: list[ModelLayer]
    groups: list[dict[str, Any]]
    owned: Sequence[int]  # the layers of this process
    rank_and_size: tuple[int, int]
    acc_steps: int
    progress: Progress

    @property
    def summed(self) -> tuple[list[Tensor], list[ModelLayer]]:
        return [param for group in self.groups for param in group["params"]], self.layers


def extend(run: RunState, state_dict: dict[str, Any]) -> None:
    states, groups = state_dict["state"], state_dict["param_groups"]
    for layer, group in ((run.layers[index], groups[index]) for index in run.owned):
        if layer.roles:
            key = group["params"][layer.names.index(next(iter(layer.roles)))]
            if key in states:
                states[key][CURVATURE] = layer.saved()
    groups[0][PROGRESS] = _saved_progress(run)
    if run.acc_steps > 1 or run.progress.sums.calls:
        groups[0][PROGRESS]["sums"] = run.progress.sums.saved(*run.summed)


def _saved_progress(run: RunState) -> dict[str, Any]:
    return {
        "updates": run.progress.updates,
        "calls": run.progress.sums.calls,
        "place": run.rank_and_size,
        "update_inv": bool(run.progress.update_inv),
        "precondition_grad": bool(run.progress.precondition_grad),
    }


def _read(layer: ModelLayer, params: list[Tensor], saved: Any) -> tuple:
    """A layer that is frozen for now takes on the roles that its curvature was made for."""
    if problem := validation.difference(saved, {"roles": torch.zeros(len(params), dtype=torch.bool)}, CURVATURE):
        raise ValueError(problem)
    roles = layer.roles_of(params, saved["roles"].tolist())
    if not roles or (any(param.requires_grad for param in params) and roles.keys() != layer.roles.keys()):
        raise ValueError(f"its curvature is of {list(roles)}")
    blank = replace(layer, roles=roles, running=None, inverse=None)
    model = blank.saved()
    if problem := validation.difference(saved, model, CURVATURE):
        raise ValueError(problem)
    if saved.keys() != model.keys() or len(saved["average"]) != len(model["average"]):
        raise ValueError("its curvature has another shape")
    return roles, *blank.read(saved)


def parsed(run: RunState, state_dict: dict[str, Any]) -> tuple[dict[str, Any], Callable[[], None]]:
    """The common part, for the layers that this process owns, and a function that takes on the rest."""
    groups = state_dict["param_groups"]
    if PROGRESS not in groups[0]:
        raise ValueError("it is not one of fastopt's second-order optimizers'; torchsso's are not read")
    saved = groups[0].pop(PROGRESS)
    if problem := validation.difference(saved, _saved_progress(run), PROGRESS):
        raise ValueError(problem)
    if saved["calls"] and (tuple(saved["place"]) != run.rank_and_size or "sums" not in saved):
        raise ValueError("it was saved part-way through a cycle, by another rank or number of ranks")
    if saved["calls"] >= run.acc_steps:
        raise ValueError(f"it is {saved['calls']} calls into a cycle; match its acc_steps")

    states: dict[Any, dict[str, Any]] = {}
    curvatures = {}
    for layer, group, live in ((run.layers[index], groups[index], run.groups[index]) for index in run.owned):
        found = {key: state for key in group["params"] if (state := state_dict["state"].get(key))}
        if saved["place"][1] > 1 and not found and any(param.requires_grad for param in live["params"]):
            raise ValueError(f"it is one rank's share, without layer {layer.name!r}; use full_state_dict()")
        curvature = [state.pop(CURVATURE) for state in found.values() if CURVATURE in state]
        states |= found
        try:
            if curvature and layer.shape is None:
                raise ValueError("it has a curvature")
            curvatures[layer] = _read(layer, live["params"], curvature[0]) if curvature else (layer.roles, None, None)
        except ValueError as error:
            problem = f"for layer {layer.name!r}, {error}; match curv_shapes, skip_layers and what is frozen"
            raise ValueError(problem) from None
    if saved["calls"] and (problem := validation.difference(saved["sums"], CycleSums().saved(*run.summed), "sums")):
        raise ValueError(f"its partial sums are another model's: {problem}")
    sums = CycleSums.read(saved["calls"], saved["sums"], *run.summed) if saved["calls"] else CycleSums()

    def commit() -> None:
        for layer, loaded in curvatures.items():
            layer.restore(*loaded)
        run.progress.updates, run.progress.sums = int(saved["updates"]), sums
        run.progress.update_inv, run.progress.precondition_grad = saved["update_inv"], saved["precondition_grad"]

    return {"state": states, "param_groups": groups}, commit
