"""RAdam."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastopt.core import checks
from fastopt.first_order.base import FirstOrderOptimizer
from fastopt.reference.radam import RADAM


class RAdam(FirstOrderOptimizer):
    """Adam whose adaptive rate is rectified for its variance (Liu et al., 2020); replaces `torch.optim.RAdam`.

    While ρ ≤ 5 it steps by θ ← θ − lr · m̂, and afterwards by θ ← θ − lr · r(ρ) · m̂ · √(1 − β₂ᵗ) / (√v + ε).
    `foreach` and `capturable` change nothing. docs/optimizers.md describes the last four keywords.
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
        backend: str = "auto",
        compensate: bool | str = True,
        fused_amp: bool = False,
        moments: str = "float32",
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
        super().__init__(params, defaults, backend, compensate, fused_amp, moments)
