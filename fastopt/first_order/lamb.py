"""LAMB, under the three signatures that it replaces."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastopt.compat import callers, ddp
from fastopt.core import checks, sharding
from fastopt.core.batch import Batch
from fastopt.core.docstrings import documented
from fastopt.core.optimizer import Group
from fastopt.core.plan import Plan
from fastopt.core.stages import Clipping
from fastopt.first_order.base import FirstOrderOptimizer
from fastopt.reference.lamb import LAMB, Config

_MAX_NORM = checks.Range(math.ulp(0.0), math.inf, "> 0, or None for no clipping")


class _Lamb(FirstOrderOptimizer):
    """What the three signatures share.

    Formula:
        g ← g / max(1, G / max_grad_norm), where G is the norm of all gradients together
        u = m̂ / (√v̂ + ε) + λ · θ, with AdamW's moments
        θ ← θ − lr · r · u, where the trust ratio r is ‖θ‖ / ‖u‖, or 1 if either norm is zero

    Args:
        bias_correction: Whether to divide m by 1 − β₁ᵗ and v by 1 − β₂ᵗ.
        weight_decay: λ. A group in which it is zero has no trust ratio, unless you ask for one.
        grad_averaging: Whether m takes in (1 − β₁) · g, and not all of g.
        max_grad_norm: The norm to which all gradients together are clipped, or `None` for no clipping. The
            constructor's value holds for every group.
        set_grad_none: The default of `set_to_none` in `zero_grad`.
        use_nvlamb: Whether groups without weight decay get a trust ratio too.
        skip_nonfinite: Whether a step whose G is not finite changes nothing, not even a counter. It suits bfloat16
            runs, which have no scaler to do that.
        clip_group: The process group over which to add up G², if each rank's optimizer has only some of the tensors.

    Attributes:
        grad_norm: The last G, as a tensor on the parameters' device. It is `None` until G has been computed.

    Paper:
        You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 Minutes", 2020.
    """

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
        self.skip_nonfinite = checks.flag("skip_nonfinite", skip_nonfinite)
        checks.flag("set_grad_none", self.set_grad_none)
        self.grad_norm: Tensor | None = None
        group = callers.zero_group() if clip_group is None else clip_group
        self._clip_group = None if group is None else sharding.GroupHandle(group)
        self._warned_plain_adam = False

    def _group_keywords(self) -> frozenset[str]:
        return super()._group_keywords() - {"max_grad_norm"}

    def _value_of_keyword(self, name: str, default: Any) -> Any:
        return self.defaults[name] if name == "max_grad_norm" else super()._value_of_keyword(name, default)

    def _read_groups(self) -> list[Config]:
        return self._reader(self.param_groups, self._config, self.adam_w_mode, self.use_nvlamb)

    def _config(self, group: Group) -> Config:
        # timm's keys are honoured under every signature, so that its checkpoints go on as they would have.
        is_corrected = checks.flag("corrected_weight_decay", group.get("corrected_weight_decay"))
        is_corrected &= checks.flag("decoupled_decay", group.get("decoupled_decay"))
        own = {
            "adam_w_mode": self.adam_w_mode,
            "always_adapt": checks.flag("use_nvlamb", self.use_nvlamb) or group.get("always_adapt"),
            "max_lr_snapshot": group.get("max_lr_snapshot") if is_corrected else 1.0,
        }
        return super()._config(group | own)

    def _clipping(self, plan: Plan, configs: list[Config]) -> Clipping | None:
        self._warn_of_plain_adam(configs)
        max_norm = self.defaults["max_grad_norm"]
        if max_norm is None and not self.skip_nonfinite:
            return None
        if self.grad_norm is None and self._clip_group is not None and not self._is_a_partition:  # ZeRO can be joined
            self._notices.of_uneven_inputs(ddp.on_the_heap())
        first = plan.batches[0]
        dtype = torch.float64 if first.dtypes.get("weight") == torch.float64 else torch.float32
        if self.grad_norm is None or (self.grad_norm.device, self.grad_norm.dtype) != (first.device, dtype):
            with torch.inference_mode(False):
                self.grad_norm = torch.zeros((), dtype=dtype, device=first.device)
        max_norm = math.inf if max_norm is None else _MAX_NORM.check("max_grad_norm", max_norm)
        return Clipping(max_norm, checks.flag("skip_nonfinite", self.skip_nonfinite), self.grad_norm)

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
        """Clear the gradients.

        Args:
            set_to_none: Whether to drop each `.grad` instead of filling it with zeros. `None` goes by `set_grad_none`.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> optimizer = fastopt.Lamb(model.parameters())
            >>> model(torch.randn(4, 8)).square().mean().backward()
            >>> optimizer.zero_grad()
            >>> model.weight.grad is None
            True
        """
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)


@documented
class NvLamb(_Lamb):
    """LAMB, which scales each tensor's Adam step to that tensor's norm. It replaces NVIDIA's pure-PyTorch `NvLamb`.

    Example:
        >>> import torch, fastopt
        >>> model = torch.nn.Linear(8, 2)
        >>> optimizer = fastopt.NvLamb(model.parameters(), lr=1e-3)
        >>> model(torch.randn(4, 8)).square().mean().backward()
        >>> optimizer.step()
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


@documented
class FusedLAMB(_Lamb):
    """LAMB, which scales each tensor's Adam step to that tensor's norm. It replaces `apex.optimizers.FusedLAMB`.

    Args:
        amsgrad: Must be false, as in apex.
        adam_w_mode: Whether λ · θ is added to u. If false it is added to g, as an L2 penalty.

    Example:
        >>> import torch, fastopt
        >>> model = torch.nn.Linear(8, 2)
        >>> optimizer = fastopt.FusedLAMB(model.parameters(), lr=1e-3)
        >>> model(torch.randn(4, 8)).square().mean().backward()
        >>> optimizer.step()
    """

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
        if checks.flag("amsgrad", amsgrad):
            raise _AmsgradError("FusedLAMB does not support the AMSGrad variant; amsgrad must be False, not True.")
        self.set_grad_none, self.use_nvlamb, self.adam_w_mode = set_grad_none, use_nvlamb, adam_w_mode
        defaults = _defaults(lr, bias_correction, betas, eps, weight_decay, grad_averaging, max_grad_norm)
        super().__init__(params, defaults, skip_nonfinite, clip_group, backend, compensate, fused_amp, moments)


class _AmsgradError(ValueError, RuntimeError):
    """A bad hyperparameter is a ValueError here, and apex raises a RuntimeError for this one."""


@documented
class Lamb(_Lamb):
    """LAMB, which scales each tensor's Adam step to that tensor's norm. It replaces `timm.optim.Lamb`.

    Args:
        trust_clip: Whether the trust ratio is at most 1.
        always_adapt: Whether groups without weight decay get a trust ratio too.
        caution: Whether to drop the elements of Adam's direction whose sign differs from the gradient's, and scale up
            the rest (Liang et al., 2024).
        decoupled_decay: Whether to decay by θ ← (1 − lr · λ) · θ, and leave λ · θ out of u.
        corrected_weight_decay: Whether that decay is also multiplied by lr over the constructor's `lr`.

    Example:
        >>> import torch, fastopt
        >>> model = torch.nn.Linear(8, 2)
        >>> optimizer = fastopt.Lamb(model.parameters(), lr=1e-3)
        >>> model(torch.randn(4, 8)).square().mean().backward()
        >>> optimizer.step()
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
            raise checks.invalid("lr", lr, "> 0 with corrected_weight_decay, which divides by it")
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
