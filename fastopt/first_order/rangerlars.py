"""RangerLars."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastopt.first_order.base import FirstOrderOptimizer
from fastopt.reference.rangerlars import RANGERLARS


class RangerLars(FirstOrderOptimizer):
    """RAdam's direction u, scaled by a trust ratio, under Lookahead.

    θ ← θ − lr · min(‖θ‖/‖u‖, 10) · u, and on every `k`-th step φ ← φ + α(θ − φ), θ ← φ. The trust ratio
    cancels RAdam's warm-up until it reaches its cap, and a tensor that starts at zero grows slowly.
    docs/optimizers.md describes the last three keywords.
    """

    _algorithm = RANGERLARS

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

    def _upgraded(self, state: dict[str, Any]) -> dict[str, Any]:
        if state.get("slow_buffer") is None:
            return state | {"slow_started": False}
        return {"slow_started": True} | state
