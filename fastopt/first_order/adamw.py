"""AdamW."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastopt.core import checks
from fastopt.core.checkpoint import Reading, StateDict
from fastopt.core.declarations import Algorithm, Group
from fastopt.core.docstrings import documented
from fastopt.first_order.base import FirstOrderOptimizer
from fastopt.first_order.fused_adamw import FUSED_ADAMW
from fastopt.reference.adamw import ADAMW


@documented
class AdamW(FirstOrderOptimizer):
    """Adam with decoupled weight decay. It replaces `torch.optim.AdamW`, with the same results and checkpoints.

    Formula:
        m ← β₁ · m + (1 − β₁) · g,  m̂ = m / (1 − β₁ᵗ)
        v ← β₂ · v + (1 − β₂) · g², v̂ = v / (1 − β₂ᵗ)
        θ ← (1 − lr · λ) · θ − lr · m̂ / (√v̂ + ε)

    Args:
        amsgrad: Whether to divide by the root of the largest v so far (Reddi et al., 2018).
        fused: Has no effect. To have the step handle loss scaling, pass `fused_amp`.

    Example:
        >>> import torch, fastopt
        >>> model = torch.nn.Linear(8, 2)
        >>> optimizer = fastopt.AdamW(model.parameters(), lr=1e-3)
        >>> model(torch.randn(4, 8)).square().mean().backward()
        >>> optimizer.step()

    Paper:
        Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019.
        https://arxiv.org/abs/1711.05101
    """

    _algorithm = ADAMW
    _shortcut = FUSED_ADAMW
    _dtypes = checks.FLOATS_AND_COMPLEX

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        cautious_wd: bool = False,
        **options: Any,
    ) -> None:
        if len({isinstance(beta, Tensor) for beta in checks.pair("betas", betas)}) > 1:
            raise checks.invalid("betas", betas, "either both floats or both Tensors")
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": True,
        }
        defaults |= {"cautious_wd": True} if checks.flag("cautious_wd", cautious_wd) else {}
        super().__init__(params, defaults, **options)

    def _config_for(self, algorithm: Algorithm, group: Group) -> Any:
        c = super()._config_for(algorithm, group)
        if c.cautious_wd and not c.decoupled_weight_decay:
            raise ValueError("cautious_wd is a kind of decoupled decay. Leave decoupled_weight_decay on.")
        return c

    def _read_own(self, state_dict: StateDict) -> Reading:
        for group, saved in zip(self.param_groups, state_dict["param_groups"]):
            theirs = self._config_for(ADAMW, group | saved)
            if group["decoupled_weight_decay"] and not theirs.decoupled_weight_decay and theirs.weight_decay:
                raise ValueError(
                    "its weight decay is Adam's L2 penalty; to decouple it, set its decoupled_weight_decay to True"
                )
            if "decoupled_weight_decay" in saved:
                saved["decoupled_weight_decay"] = group["decoupled_weight_decay"]
        return super()._read_own(state_dict)
