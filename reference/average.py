"""A running average of the weights (Polyak and Juditsky, 1992), which warms up as diffusers' `EMAModel` does.

https://doi.org/10.1137/0330046
"""

from typing import Any

import torch
from torch import Tensor

from fastopt.core.declarations import Scalar, Slot
from fastopt.core.formats import AVERAGE_UPDATES
from fastopt.reference.engine.scalars import assign_if, cond

AVERAGE = Slot("ema", kind="average", optional=True, stores="weight")
AVERAGE_STARTED = Slot("ema_started", (), torch.bool, optional=True, start_of=AVERAGE.key)
AVERAGE_SLOTS = (AVERAGE, AVERAGE_STARTED, AVERAGE_UPDATES)


def update_average(state: Any, weight: Tensor, updates: Scalar, decay: float, warms_up: bool) -> None:
    average = state.ema
    # d = min(decay, (1 + n) / (10 + n)) after n updates, so that the first weights are soon forgotten.
    warm = (1 + updates) / (10 + updates)
    d = cond(warms_up != 0, lambda: cond(warm < decay, lambda: warm, lambda: decay), lambda: decay)
    assign_if(~state.ema_started, average, lambda: weight)
    state.ema_started.fill_(True)
    state.ema_updates.add_(1)
    # ema ← d · ema + (1 − d) · θ. An infinite weight, such as a mask, stays its own average.
    torch.where(average == weight, weight, average.lerp(weight, 1 - d), out=average)
