"""A running average of the weights (Polyak and Juditsky, 1992), as `torch.optim.swa_utils` keeps one.

https://doi.org/10.1137/0330046
"""

import torch
from torch import Tensor

from fastopt.core.declarations import Slot
from fastopt.reference.engine.scalars import assign_if

AVERAGE = Slot("ema", kind="average", optional=True, stores="weight")
AVERAGE_STARTED = Slot("ema_started", (), torch.bool, optional=True, start_of=AVERAGE.key)


def update_average(average: Tensor, started: Tensor, weight: Tensor, decay: float) -> None:
    assign_if(~started, average, lambda: weight)
    started.fill_(True)
    # ema ← decay · ema + (1 − decay) · θ. An infinite weight, such as a mask, stays its own average.
    torch.where(average == weight, weight, average.lerp(weight, 1 - decay), out=average)
