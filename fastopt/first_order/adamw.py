"""AdamW."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastopt.core import checkpoint, checks
from fastopt.core.optimizer import Group
from fastopt.first_order.base import FirstOrderOptimizer
from fastopt.reference.adamw import ADAMW


class AdamW(FirstOrderOptimizer):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019); replaces `torch.optim.AdamW`.

    It steps by θ ← (1 − lr · λ) θ − lr · m̂ / (√v̂ + ε). With `amsgrad`, the largest v so far stands in the root.
    `foreach`, `capturable` and `fused` change nothing. docs/optimizers.md describes the last four keywords.
    """

    _algorithm = ADAMW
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
        backend: str = "auto",
        compensate: bool | str = True,
        fused_amp: bool = False,
        moments: str = "float32",
    ) -> None:
        if len({isinstance(beta, Tensor) for beta in checks.pair("betas", betas)}) > 1:
            raise ValueError(f"Invalid betas value: {betas}; betas must be either both floats or both Tensors")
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
        super().__init__(params, defaults, backend, compensate, fused_amp, moments)

    def _read_group(self, group: Group, saved: Group, has_state: bool) -> Group:
        loaded = super()._read_group(group, saved, has_state)
        if group["decoupled_weight_decay"] and not loaded["decoupled_weight_decay"] and loaded["weight_decay"]:
            problem = "its weight decay is Adam's L2 penalty; to decouple it, set its decoupled_weight_decay to True"
            raise checkpoint.refuse(self._name, problem)
        return loaded | {"decoupled_weight_decay": group["decoupled_weight_decay"]}
