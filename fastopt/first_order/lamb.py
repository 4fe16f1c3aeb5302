"""LAMB, under the three signatures that it replaces."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastopt.core import checks
from fastopt.core.checks import plain
from fastopt.core.declarations import Algorithm, Group
from fastopt.core.docstrings import documented
from fastopt.first_order.base import FirstOrderOptimizer
from fastopt.first_order.declarations import Part
from fastopt.reference.lamb import LAMB


class _Lamb(FirstOrderOptimizer):
    """What the three signatures share.

    Formula:
        g ← g / max(1, G / max_grad_norm), where G is the norm of all gradients together
        u = m̂ / (√v̂ + ε) + λ · θ, with AdamW's moments
        θ ← θ − lr · r · u, where the trust ratio r is ‖θ‖ / ‖u‖, or 1 if λ or either norm is zero

    Args:
        bias_correction: Whether to divide m by 1 − β₁ᵗ and v by 1 − β₂ᵗ.
        weight_decay: λ. A group in which it is zero has no trust ratio, unless you ask for one.
        grad_averaging: Whether m takes in (1 − β₁) · g, and not all of g.
        set_grad_none: The default of `set_to_none` in `zero_grad`.
        use_nvlamb: Whether groups without weight decay get a trust ratio too.

    Paper:
        You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 Minutes", 2020.
        https://arxiv.org/abs/1904.00962
    """

    _algorithm = LAMB

    def __init__(
        self, params: ParamsT, defaults: Group, set_grad_none: bool, use_nvlamb: bool, adam_w_mode: bool, **options: Any
    ) -> None:
        checks.flag("set_grad_none", set_grad_none)
        self.set_grad_none, self.use_nvlamb, self.adam_w_mode = set_grad_none, use_nvlamb, adam_w_mode
        super().__init__(params, defaults, max_grad_norm=defaults["max_grad_norm"], **options)

    @property
    def max_grad_norm(self) -> float | None:
        """The classes that LAMB replaces read it from `defaults`, and keep a copy in each group."""
        return self.defaults["max_grad_norm"]

    @max_grad_norm.setter
    def max_grad_norm(self, max_norm: float | None) -> None:
        copies = [group for group in self.param_groups if group.get("max_grad_norm") == self.max_grad_norm]
        for settings in (self.defaults, *copies):
            settings["max_grad_norm"] = plain(max_norm)

    def _parts(self) -> dict[str, Part]:
        parts = self._algorithms.parts(self.param_groups, self._config_for, self.adam_w_mode, self.use_nvlamb)
        configs = parts[LAMB.name].configs
        if not any(c.weight_decay or c.always_adapt for c in configs) and any(c.layer_adaptation for c in configs):
            option = "always_adapt" if "always_adapt" in self.defaults else "use_nvlamb"
            self._notices.say(
                f"No group of {self._name} takes a trust ratio, so it is plain Adam. Set a weight_decay "
                f"(with Hugging Face's Trainer, in TrainingArguments) or {option}=True."
            )
        return parts

    def _settings_for(self, algorithm: Algorithm, group: Group) -> Group:
        # timm's keys are honoured under every signature, so that its checkpoints go on as they would have.
        is_corrected = checks.flag("corrected_weight_decay", group.get("corrected_weight_decay"))
        is_corrected &= checks.flag("decoupled_decay", group.get("decoupled_decay"))
        derived = {
            "adam_w_mode": self.adam_w_mode,
            "always_adapt": checks.flag("use_nvlamb", self.use_nvlamb) or group.get("always_adapt"),
            "max_lr_snapshot": group.get("max_lr_snapshot") if is_corrected else 1.0,
        }
        return group | derived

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
        **options: Any,
    ) -> None:
        defaults = _defaults(lr, bias_correction, betas, eps, weight_decay, grad_averaging, max_grad_norm)
        super().__init__(params, defaults, set_grad_none, use_nvlamb, adam_w_mode=True, **options)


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
        **options: Any,
    ) -> None:
        if checks.flag("amsgrad", amsgrad):
            raise _AmsgradError("FusedLAMB does not support the AMSGrad variant; amsgrad must be False, not True.")
        defaults = _defaults(lr, bias_correction, betas, eps, weight_decay, grad_averaging, max_grad_norm)
        super().__init__(params, defaults, set_grad_none, use_nvlamb, adam_w_mode, **options)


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
        **options: Any,
    ) -> None:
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
        super().__init__(params, defaults, set_grad_none=True, use_nvlamb=False, adam_w_mode=True, **options)


def _defaults(*values: Any) -> dict[str, Any]:
    names = ("lr", "bias_correction", "betas", "eps", "weight_decay", "grad_averaging", "max_grad_norm")
    return dict(zip(names, values, strict=True))
