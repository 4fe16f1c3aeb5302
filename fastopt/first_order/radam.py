"""RAdam."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastopt.core import checks
from fastopt.core.docstrings import documented
from fastopt.first_order.base import FirstOrderOptimizer
from fastopt.reference.radam import RADAM


@documented
class RAdam(FirstOrderOptimizer):
    """Adam with a built-in warm-up, which holds back the adaptive step until v is reliable.

    It replaces `torch.optim.RAdam`, with the same results and checkpoints.

    Formula:
        g ← g + λ · θ
        ρ∞ = 2 / (1 − β₂) − 1, ρ = ρ∞ − 2t · β₂ᵗ / (1 − β₂ᵗ)
        r = √((ρ − 4)(ρ − 2) ρ∞ / ((ρ∞ − 4)(ρ∞ − 2) ρ))
        θ ← θ − lr · m̂ while ρ ≤ 5, with AdamW's moments
        θ ← θ − lr · r · m̂ · √(1 − β₂ᵗ) / (√v + ε) afterwards

    Args:
        decoupled_weight_decay: Whether to decay by θ ← (1 − lr · λ) · θ, as AdamW does, instead of adding λ · θ to g.

    Example:
        >>> import torch, fastopt
        >>> model = torch.nn.Linear(8, 2)
        >>> optimizer = fastopt.RAdam(model.parameters(), lr=1e-3)
        >>> model(torch.randn(4, 8)).square().mean().backward()
        >>> optimizer.step()

    Paper:
        Liu et al., "On the Variance of the Adaptive Learning Rate and Beyond", 2020.
        https://arxiv.org/abs/1908.03265
    """

    _algorithm = RADAM
    _dtypes = checks.FLOATS_AND_COMPLEX

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "decoupled_weight_decay": decoupled_weight_decay,
            "differentiable": differentiable,
        }
        super().__init__(params, defaults, **options)
