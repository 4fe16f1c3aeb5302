"""The settings of the average of the weights, and the average of BatchNorm's statistics that goes with it."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn

from fastopt.core import checks, validation
from fastopt.core.checkpoint import StateDict
from fastopt.core.declarations import Group, working_dtype
from fastopt.core.model import Model
from fastopt.first_order.declarations import Averaging
from fastopt.reference.average import AVERAGE

# In the first group, which every checkpoint tool carries along.
BUFFER_KEYS = _VALUES, _UPDATES = "ema_buffers", "ema_buffer_updates"
_STATISTICS = ("running_mean", "running_var")


def of_group(group: Group) -> Averaging | None:
    if (decay := group.get("ema_decay")) is None:
        return None
    return Averaging(
        checks.FRACTION.check("ema_decay", decay), checks.flag("ema_warmup", group.get("ema_warmup", True))
    )


def of_groups(groups: list[Group]) -> list[Averaging | None]:
    """Each group's settings, or an empty list if no group keeps an average."""
    has_none = list(map(dict.get, groups, repeat("ema_decay"))).count(None) == len(groups)
    return [] if has_none else list(map(of_group, groups))


def check_checkpoint(state_dict: StateDict) -> None:
    averaged = (group for group in state_dict["param_groups"] if group.get("ema_decay") is not None)
    states = (state_dict["state"].get(key) for group in averaged for key in group["params"])
    if any(AVERAGE.key not in state for state in states if state):
        raise ValueError(
            "it has an ema_decay but no average. torch.distributed.checkpoint loads one only into a group that has "
            "an ema_decay already, so set that before get_state_dict"
        )


class BufferAverage:
    """Averages the model's running statistics as one flat tensor, which takes a few launches for them all."""

    def __init__(self, model: Model, layers: Sequence[nn.Module] = ()) -> None:
        self._model, self.layers = model, layers
        self._is_kept = bool(layers)

    def __reduce__(self) -> tuple:
        """A copy may have no model, and then goes on with copies of these layers."""
        return BufferAverage, (self._model, self.layers if self._is_kept else ())

    def provide(self, group: Group) -> None:
        """Find the statistics, and give the first group an average that fits them if it keeps one."""
        modules = self._model.modules() or self.layers
        self.layers = [each for each in modules if getattr(each, "track_running_stats", False)]
        self._is_kept = group.get("ema_decay") is not None or _VALUES in group
        if not self._is_kept or not (buffers := self._buffers()):
            return
        device, dtype, size = buffers[0].device, working_dtype(buffers[0].dtype), sum(map(Tensor.numel, buffers))
        with torch.inference_mode(False):
            if getattr(group.get(_VALUES), "shape", None) != (size,) or group[_VALUES].is_meta:
                group.update(_blank(size, device))
            group.update({_VALUES: group[_VALUES].to(device, dtype), _UPDATES: group[_UPDATES].to(device, torch.int64)})

    def _buffers(self) -> list[Tensor]:
        found = (getattr(layer, name, None) for layer in self.layers for name in _STATISTICS)
        return [buffer for buffer in found if isinstance(buffer, Tensor) and not nn.parameter.is_lazy(buffer)]

    def update(self, group: Group, averaging: Averaging, is_skipped: Tensor | None) -> None:
        if not (buffers := self._buffers()):
            return
        if getattr(group.get(_VALUES), "shape", None) != (sum(map(Tensor.numel, buffers)),):
            self.provide(group)  # a lazy layer has run since
        average, updates = group[_VALUES], group[_UPDATES]
        statistics = torch.cat([buffer.to(average.device).flatten() for buffer in buffers]).to(average.dtype)
        # 1 − d, as for a weight, in few launches and with no branch on the count.
        if averaging.warms_up:
            share = (9 / (updates + 10)).to(average.dtype).clamp(min=1 - averaging.decay)
        else:
            share = average.new_full((), 1 - averaging.decay)
        share.masked_fill_(updates == 0, 1.0)
        if is_skipped is None:
            average.lerp_(statistics, share)
            updates.add_(1)
        else:
            is_skipped = is_skipped.to(average.device)
            torch.where(is_skipped, average, average.lerp(statistics, share), out=average)
            updates.add_(~is_skipped)

    def averages(self, group: Group) -> dict[Tensor, Tensor]:
        """Each statistic's average, or a copy of it where that has not started."""
        self.provide(group)
        if not (buffers := self._buffers()) or _VALUES not in group:
            return {}
        has_started, pieces = group[_UPDATES] > 0, group[_VALUES].split(list(map(Tensor.numel, buffers)))
        return {
            buffer: piece.view(buffer.shape).to(buffer).where(has_started.to(buffer.device), buffer)
            for buffer, piece in zip(buffers, pieces)
        }

    def leave_in_the_model(self, group: Group) -> None:
        for buffer, average in self.averages(group).items():
            buffer.copy_(average)
        if _UPDATES in group:
            group[_UPDATES] = torch.zeros_like(group[_UPDATES])

    def read(self, group: Group, saved: Group) -> str | None:
        """Make a checkpoint's first group fit, and return a warning if its average cannot go on."""
        self.provide(group)
        own: dict[str, Any] = {key: group[key] for key in (_VALUES, _UPDATES) if key in group}
        if _VALUES not in saved:
            saved.update({key: torch.zeros_like(value) for key, value in own.items()})
            return None
        if not (buffers := self._buffers()):
            return (
                "This checkpoint has an average of BatchNorm's statistics, which goes on only if the optimizer has "
                "the model. Build it with model=."
            )
        model = own or _blank(sum(map(Tensor.numel, buffers)), buffers[0].device)
        if problem := validation.difference(saved, model, "first group"):
            raise ValueError(f"{problem}; give it the model that it was saved with")
        saved.update({key: saved[key].to(value) for key, value in own.items()})
        return None


def _blank(size: int, device: torch.device) -> dict[str, Tensor]:
    return {_VALUES: torch.zeros(size, device=device), _UPDATES: torch.zeros((), dtype=torch.int64, device=device)}
