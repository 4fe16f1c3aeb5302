"""Reading a checkpoint as KFAC's: its own, or AdamW's, which it can go on from."""

import json
from collections.abc import Sequence
from typing import Any

from fastopt.core import checks
from fastopt.core.declarations import STEP, Group, Slot

_UPDATES = "updates"  # in a checkpoint's first group
_ONLY_ADAMWS = ("amsgrad", "maximize", "decoupled_weight_decay", "foreach", "capturable", "differentiable", "fused")


def put_updates(groups: list[Group], count: int, overdue: Sequence[int]) -> None:
    """Save the count, or JSON of it and the places of the overdue weights if there are any.

    `torch.distributed.checkpoint` would miss a new key in earlier releases' files, and takes tuples apart.
    """
    groups[0][_UPDATES] = json.dumps({"count": count, "overdue": list(overdue)}) if overdue else count


def take_updates(groups: list[Group]) -> tuple[int, Sequence[int]]:
    """Take what is not a setting of KFAC out of the groups, and return what `put_updates` was given."""
    if _UPDATES not in groups[0] and all("amsgrad" in group for group in groups):
        for group in groups:
            _take_adamws_settings(group)
        return 0, ()
    count, overdue = groups[0].pop(_UPDATES, None), []
    if isinstance(count, str) and count.startswith("{"):
        count, overdue = map(json.loads(count).get, ("count", "overdue"))
    if type(count) is not int or count < 0:
        raise ValueError(f"its first group has no count of {_UPDATES}, so it is neither KFAC's nor AdamW's")
    places = range(sum(len(group["params"]) for group in groups))
    if not isinstance(overdue, list) or not all(type(place) is int and place in places for place in overdue):
        raise ValueError(f"its {_UPDATES} name parameters that it does not have")
    return count, overdue


def _take_adamws_settings(group: Group) -> None:
    lacking = [key for key in ("amsgrad", "maximize") if checks.flag(key, group.get(key))]
    if group.get("weight_decay") and not group.get("decoupled_weight_decay", True):
        lacking.append("an L2 penalty")
    if lacking:
        raise ValueError(f"it is of an Adam with {' and '.join(lacking)}, which KFAC does not have")
    for key in _ONLY_ADAMWS:
        group.pop(key, None)


def match_moments(saved: dict[str, Any], slots: Sequence[Slot]) -> None:
    """An orthogonalised weight takes Adam's first moment as its momentum. The second cannot be made up."""
    wants_momentum = any(slot.key.startswith("momentum_buffer") for slot in slots)
    has_momentum = any(key.startswith("momentum_buffer") for key in map(str, saved))
    if has_momentum and not wants_momentum:
        raise ValueError("it has an orthogonalised weight that is not one here; match orthogonalize")
    if has_momentum or not wants_momentum:
        return
    for part in ("", "_codes", "_scales"):
        saved.pop(f"exp_avg_sq{part}", None)
        if f"exp_avg{part}" in saved:
            saved[f"momentum_buffer{part}"] = saved.pop(f"exp_avg{part}")
    if all(slot.key != STEP.key for slot in slots):
        saved.pop(STEP.key, None)
