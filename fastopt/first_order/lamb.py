"""LAMB, under the three signatures that it replaces."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastopt.compat import callers
from fastopt.core import checks, sharding
from fastopt.core.batch import Batch
from fastopt.core.optimizer import Group
from fastopt.core.plan import Plan
from fastopt.core.stages import Clipping
from fastopt.first_order.base import FirstOrderOptimizer
from fastopt.reference.lamb import LAMB, Config

_MAX_NORM = checks.Range(math.ulp(0.0), math.inf, "> 0, or None for no clipping")


class _Lamb(FirstOrderOptimizer):
    _algorithm = LAMB

    # Each signature sets these on the instance, where Lightning's proxy looks for them.
    use_nvlamb: bool
    adam_w_mode: bool
    set_grad_none: bool

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        skip_nonfinite: bool,
        clip_group: Any,
        backend: str,
        compensate: bool | str,
        fused_amp: bool,
        moments: str,
    ) -> None:
        if defaults["max_grad_norm"] is not None:
            _MAX_NORM.check("max_grad_norm", defaults["max_grad_norm"])
        super().__init__(params, defaults, backend, compensate, fused_amp, moments)
        self.skip_nonfinite = skip_nonfinite
        self.grad_norm: Tensor | None = None
        group = callers.zero_group() if clip_group is None else clip_group
        self._clip_group = None if group is None else sharding.GroupHandle(group)
        self._warned_plain_adam = False

    def _config(self, group: Group) -> Config:
        # timm's keys are honoured under every signature, so that its checkpoints go on as they would have.
        is_corrected = group.get("decoupled_decay") and group.get("corrected_weight_decay")
        own = {
            "adam_w_mode": self.adam_w_mode,
            "always_adapt": self.use_nvlamb or group.get("always_adapt"),
            "max_lr_snapshot": group.get("max_lr_snapshot") if is_corrected else 1.0,
        }
        return super()._config(group | own)

    def _clipping(self, plan: Plan, configs: list[Config]) -> Clipping | None:
        self._warn_of_plain_adam(configs)
        max_norm = self.defaults["max_grad_norm"]
        if max_norm is None and not self.skip_nonfinite:
            return None
        first = plan.batches[0]
        dtype = torch.float64 if first.dtypes.get("weight") == torch.float64 else torch.float32
        if self.grad_norm is None or (self.grad_norm.device, self.grad_norm.dtype) != (first.device, dtype):
            with torch.inference_mode(False):
                self.grad_norm = torch.zeros((), dtype=dtype, device=first.device)
        max_norm = math.inf if max_norm is None else _MAX_NORM.check("max_grad_norm", max_norm)
        return Clipping(max_norm, bool(self.skip_nonfinite), self.grad_norm)

    def _warn_of_plain_adam(self, configs: list[Config]) -> None:
        if self._warned_plain_adam or any(c.weight_decay or c.always_adapt for c in configs):
            return
        if any(c.layer_adaptation for c in configs):  # otherwise it was asked for
            self._warned_plain_adam = True
            option = "always_adapt" if "always_adapt" in self.defaults else "use_nvlamb"
            warnings.warn(
                f"No group of {self._name} takes a trust ratio, so it is plain Adam. Set a weight_decay "
                f"(with Hugging Face's Trainer, in TrainingArguments) or {option}=True.",
                stacklevel=2,
            )

    def _sum_over_all(self, plan: Plan, values: dict[Batch, Tensor]) -> Tensor:
        total = plan.sum_over_all(values)
        return total if self._clip_group is None else sharding.sum_over(self._clip_group.group, total)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)


class NvLamb(_Lamb):
    """LAMB (You et al., 2020) with NVIDIA's global clipping; replaces the pure-PyTorch `NvLamb`.

    With u = m̂ / (√v̂ + ε) + λθ, it steps by θ ← θ − lr · ‖θ‖/‖u‖ · u. The ratio is 1 in a group without
    weight decay, unless `use_nvlamb`. docs/optimizers.md describes the keyword-only arguments.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        *,
        skip_nonfinite: bool = False,
        clip_group: Any = None,
        backend: str = "auto",
        compensate: bool | str = True,
        fused_amp: bool = False,
        moments: str = "float32",
    ) -> None:
        self.set_grad_none, self.use_nvlamb, self.adam_w_mode = set_grad_none, use_nvlamb, True
        defaults = _defaults(lr, bias_correction, betas, eps, weight_decay, grad_averaging, max_grad_norm)
        super().__init__(params, defaults, skip_nonfinite, clip_group, backend, compensate, fused_amp, moments)


class FusedLAMB(_Lamb):
    """`NvLamb` under the signature of apex's `FusedLAMB`. `adam_w_mode=False` adds λθ to g instead of u."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        *,
        skip_nonfinite: bool = False,
        clip_group: Any = None,
        backend: str = "auto",
        compensate: bool | str = True,
        fused_amp: bool = False,
        moments: str = "float32",
    ) -> None:
        if amsgrad:
            raise _AmsgradError("FusedLAMB does not support the AMSGrad variant; amsgrad must be False, not True.")
        self.set_grad_none, self.use_nvlamb, self.adam_w_mode = set_grad_none, use_nvlamb, adam_w_mode
        defaults = _defaults(lr, bias_correction, betas, eps, weight_decay, grad_averaging, max_grad_norm)
        super().__init__(params, defaults, skip_nonfinite, clip_group, backend, compensate, fused_amp, moments)


class _AmsgradError(ValueError, RuntimeError):
    """A bad hyperparameter is a ValueError here, and apex raises a RuntimeError for this one."""


class Lamb(_Lamb):
    """`NvLamb` under the signature of `timm.optim.Lamb`, with all of its options. `foreach` changes nothing."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        trust_clip: bool = False,
        always_adapt: bool = False,
        caution: bool = False,
        decoupled_decay: bool = False,
        corrected_weight_decay: bool = False,
        foreach: bool | None = None,
        *,
        skip_nonfinite: bool = False,
        clip_group: Any = None,
        backend: str = "auto",
        compensate: bool | str = True,
        fused_amp: bool = False,
        moments: str = "float32",
    ) -> None:
        self.set_grad_none, self.use_nvlamb, self.adam_w_mode = True, False, True
        peak = float(checks.learning_rate("lr", lr, synchronise=True)) if not getattr(lr, "is_meta", False) else 1.0
        if corrected_weight_decay and not peak:
            raise ValueError(f"Invalid learning rate: {lr}; corrected_weight_decay divides by lr, so it must be > 0")
        defaults = _defaults(lr, bias_correction, betas, eps, weight_decay, grad_averaging, max_grad_norm) | {
            "trust_clip": trust_clip,
            "always_adapt": always_adapt,
            "caution": caution,
            "decoupled_decay": decoupled_decay,
            "corrected_weight_decay": corrected_weight_decay,
            "max_lr_snapshot": peak,
            "foreach": foreach,
        }
        super().__init__(params, defaults, skip_nonfinite, clip_group, backend, compensate, fused_amp, moments)


def _defaults(*values: Any) -> dict[str, Any]:
    names = ("lr", "bias_correction", "betas", "eps", "weight_decay", "grad_averaging", "max_grad_norm")
    return dict(zip(names, values, strict=True))
