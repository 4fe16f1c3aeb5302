"""LAMB, under the three signatures that it replaces."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastopt.core import checks, sharding, wrappers
from fastopt.core.plan import Plan
from fastopt.core.state import Slot
from fastopt.first_order.base import DIAGNOSTICS, MOMENTS, FirstOrderOptimizer, adam_settings
from fastopt.reference.lamb import Clipping, Settings

_MAX_NORM = checks.Range(math.ulp(0.0), math.inf, "> 0, or None for no clipping")


class _Lamb(FirstOrderOptimizer):
    _algorithm = "lamb"
    _counter = "step"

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
        compensate: bool,
        fused_amp: bool,
    ) -> None:
        if defaults["max_grad_norm"] is not None:
            _MAX_NORM.check("max_grad_norm", defaults["max_grad_norm"])
        super().__init__(params, defaults, backend, compensate, fused_amp)
        self.skip_nonfinite = skip_nonfinite
        self.grad_norm: Tensor | None = None
        group = wrappers.zero_group() if clip_group is None else clip_group
        self._clip_group = None if group is None else sharding.GroupHandle(group)
        self._warned_plain_adam = False

    def _settings(self, group: dict[str, Any]) -> Settings:
        # timm's keys are honoured under every signature, so that its checkpoints go on as they would have.
        lr, beta1, beta2, eps, decay = adam_settings(group)
        max_lr = 0.0
        if not group.get("decoupled_decay"):
            decays = (decay, 0.0, 0.0) if self.adam_w_mode else (0.0, decay, 0.0)
        else:
            decays = (0.0, 0.0, decay)
            if group.get("corrected_weight_decay"):
                max_lr = checks.POSITIVE.check("max_lr_snapshot", group.get("max_lr_snapshot"))
        return Settings(
            lr,
            beta1,
            beta2,
            eps,
            *decays,
            max_lr,
            bool(group["bias_correction"]),
            bool(group["grad_averaging"]),
            bool(group.get("caution")),
            bool(decay or self.use_nvlamb or group.get("always_adapt")),
            bool(group.get("trust_clip")),
        )

    def _slots(self, param: Tensor) -> Sequence[Slot]:
        return (*MOMENTS, *DIAGNOSTICS)

    def _arguments(self, plan: Plan, settings: list[Settings]) -> tuple[Clipping | None]:
        if not self._warned_plain_adam and not any(group.adapt for group in settings):
            self._warned_plain_adam = True
            option = "always_adapt" if "always_adapt" in self.defaults else "use_nvlamb"
            warnings.warn(
                f"No group of {self._name} takes a trust ratio, so it is plain Adam. Set a weight_decay "
                f"(with Hugging Face's Trainer, in TrainingArguments) or {option}=True.",
                stacklevel=2,
            )
        max_norm = self.defaults["max_grad_norm"]
        if max_norm is None and not self.skip_nonfinite:
            return (None,)
        if max_norm is not None:
            max_norm = _MAX_NORM.check("max_grad_norm", max_norm)
        first = plan.parts[0]
        dtype = torch.float64 if first.params and first.params[0].dtype == torch.float64 else torch.float32
        shown = self.grad_norm
        if shown is None or shown.device != first.batch.device or shown.dtype != dtype:
            with torch.inference_mode(False):
                shown = self.grad_norm = torch.zeros((), dtype=dtype, device=first.batch.device)
        return (Clipping(max_norm, self.skip_nonfinite, shown),)

    def _total(self, plan: Plan, values: dict[int, Tensor]) -> Tensor:
        total = plan.total(values)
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
        compensate: bool = True,
        fused_amp: bool = False,
    ) -> None:
        self.set_grad_none, self.use_nvlamb, self.adam_w_mode = set_grad_none, use_nvlamb, True
        defaults = _defaults(lr, bias_correction, betas, eps, weight_decay, grad_averaging, max_grad_norm)
        super().__init__(params, defaults, skip_nonfinite, clip_group, backend, compensate, fused_amp)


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
        compensate: bool = True,
        fused_amp: bool = False,
    ) -> None:
        if amsgrad:
            raise _AmsgradError("FusedLAMB does not support the AMSGrad variant; amsgrad must be False, not True.")
        self.set_grad_none, self.use_nvlamb, self.adam_w_mode = set_grad_none, use_nvlamb, adam_w_mode
        defaults = _defaults(lr, bias_correction, betas, eps, weight_decay, grad_averaging, max_grad_norm)
        super().__init__(params, defaults, skip_nonfinite, clip_group, backend, compensate, fused_amp)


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
        compensate: bool = True,
        fused_amp: bool = False,
    ) -> None:
        self.set_grad_none, self.use_nvlamb, self.adam_w_mode = True, False, True
        peak = float(checks.learning_rate(lr, wait=True)) if not getattr(lr, "is_meta", False) else 1.0
        if corrected_weight_decay:
            checks.POSITIVE.check("lr, the peak rate that corrected_weight_decay divides by,", peak, "learning rate")
        defaults = _defaults(lr, bias_correction, betas, eps, weight_decay, grad_averaging, max_grad_norm) | {
            "trust_clip": trust_clip,
            "always_adapt": always_adapt,
            "caution": caution,
            "decoupled_decay": decoupled_decay,
            "corrected_weight_decay": corrected_weight_decay,
            "max_lr_snapshot": peak,
            "foreach": foreach,
        }
        super().__init__(params, defaults, skip_nonfinite, clip_group, backend, compensate, fused_amp)


def _defaults(*values: Any) -> dict[str, Any]:
    names = ("lr", "bias_correction", "betas", "eps", "weight_decay", "grad_averaging", "max_grad_norm")
    return dict(zip(names, values, strict=True))
