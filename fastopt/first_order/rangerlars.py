"""RangerLars."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastopt.core import checks
from fastopt.core.state import Slot
from fastopt.first_order.base import DIAGNOSTICS, MOMENTS, STEP, FirstOrderOptimizer, adam_settings
from fastopt.reference.rangerlars import Settings

_LOOKAHEAD = (Slot("slow_buffer"), Slot("slow_started", (), torch.bool))


class RangerLars(FirstOrderOptimizer):
    """RAdam's direction u, scaled by a trust ratio, under Lookahead.

    θ ← θ − lr · min(‖θ‖/‖u‖, 10) · u, and on every `k`-th step φ ← φ + α(θ − φ), θ ← φ. The trust ratio
    cancels RAdam's warm-up until it reaches its cap, and a tensor that starts at zero grows slowly.
    docs/optimizers.md describes the last three keywords.
    """

    _algorithm = "rangerlars"
    _counter = "step_counter"
    _required_state = ("step", "exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        alpha: float = 0.5,
        k: int = 5,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        foreach: bool | None = None,
        backend: str = "auto",
        compensate: bool = True,
        fused_amp: bool = False,
    ) -> None:
        defaults = {"lr": lr, "alpha": alpha, "k": k, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults, backend, compensate, fused_amp)

    def _settings(self, group: dict[str, Any]) -> Settings:
        alpha, k = checks.FRACTION.check("alpha", group["alpha"]), checks.integer("k", group["k"], high=2**62)
        return Settings(*adam_settings(group), alpha, k)

    def _slots(self, param: Tensor) -> Sequence[Slot]:
        return (STEP, *MOMENTS, *DIAGNOSTICS, *_LOOKAHEAD)

    def _upgraded(self, state: dict[str, Any]) -> dict[str, Any]:
        if state.get("slow_buffer") is None:
            return state | {"slow_started": False}
        return {"slow_started": True} | state
