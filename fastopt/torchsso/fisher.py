"""The closure that estimates a classifier's Fisher matrix."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastopt.core import checks
from fastopt.core.declarations import working_dtype
from fastopt.torchsso.optimizer import SecondOrderOptimizer


def get_closure_for_fisher(
    optimizer: SecondOrderOptimizer,
    model: nn.Module,
    data: Any,
    target: Tensor,
    approx_type: str | None = None,
    num_mc: int = 1,
) -> Callable[[], tuple[Tensor, Tensor]]:
    """Return a closure for `SecondOrderOptimizer.step` that trains a classifier and measures its Fisher matrix.

    The closure returns the mean cross-entropy and the logits. It replaces torchsso's function of this name.

    Formula:
        F = mean over samples of Σ p(c) · ∇log p(c) · ∇log p(c)ᵀ, where c runs over the classes

    Args:
        optimizer: A `SecondOrderOptimizer` with `curv_type="Fisher"`.
        model: The module, which must return logits of the shape [samples, classes].
        data: The model's input.
        target: Class indices of the shape [samples], or probabilities of the shape [samples, classes].
        approx_type: `None` for the exact sum, at one extra backward pass for each class, or `"mc"` to sample labels.
        num_mc: The number of sampled backward passes, with `"mc"`.

    Example:
        >>> import torch, fastopt
        >>> model = torch.nn.Linear(8, 2)
        >>> optimizer = fastopt.SecondOrderOptimizer(model, "Fisher", {"Linear": "Kron"}, {"damping": 0.1})
        >>> data, target = torch.randn(4, 8), torch.tensor([0, 1, 1, 0])
        >>> loss, logits = optimizer.step(fastopt.get_closure_for_fisher(optimizer, model, data, target))

    Paper:
        Martens and Grosse, "Optimizing Neural Networks with Kronecker-factored Approximate Curvature", 2015.
        https://arxiv.org/abs/1503.05671
    """
    checks.choice("approx_type", approx_type, (None, "mc"))
    num_mc = checks.integer("num_mc", num_mc)
    if getattr(optimizer, "curv_type", None) != "Fisher":
        raise ValueError("get_closure_for_fisher needs a SecondOrderOptimizer with curv_type='Fisher'.")
    _check_target(target)

    def closure() -> tuple[Tensor, Tensor]:
        optimizer.zero_grad()
        logits = model(data)
        if not isinstance(logits, Tensor) or logits.dim() != 2:
            raise ValueError("The Fisher closure needs a model that returns logits of the shape [samples, classes].")
        loss = F.cross_entropy(logits, target)
        scaled = loss if optimizer.scaler is None else optimizer.scaler.scale(loss)
        passes = _passes(logits.detach(), None if approx_type is None else num_mc)
        optimizer._add_curvature_passes(logits, passes, is_exact=approx_type is None)
        scaled.backward()
        return loss, logits

    return closure


def _check_target(target: Tensor) -> None:
    """The cross-entropy would take a regression's targets for probabilities, without a word."""
    if isinstance(target, Tensor) and target.is_floating_point():
        # Checking probabilities waits for the device. They may have been rounded to 16 bits.
        is_valid = target.dim() == 2 and (
            target.is_meta or ((target >= 0).all() & ((target.sum(1) - 1).abs() < 0.02).all())
        )
    else:
        is_valid = isinstance(target, Tensor) and target.dim() == 1 and target.dtype in (torch.int64, torch.uint8)
    if not is_valid:
        raise ValueError(
            "The Fisher closure is for classifiers: its target must be int64 class indices of the shape [samples], or "
            "probabilities of the shape [samples, classes]. For another loss, use curv_type='Hessian' or 'Cov'."
        )


def _passes(logits: Tensor, draws: int | None) -> Iterator[Tensor]:
    """The mean cross-entropy's gradient for each set of substitute labels, times the root of each sample's weight."""
    samples, classes = logits.shape
    p = logits.softmax(1, working_dtype(logits.dtype))
    columns = torch.arange(classes, device=p.device)
    if draws is None:
        labelled: Any = zip(columns, p.T)
    else:
        # An overflow must reach the statistics, which notice it, and not fail the draw.
        labels = torch.distributions.Categorical(p.nan_to_num(1.0), validate_args=False).sample((draws,))
        labelled = ((each[:, None], p.new_full((samples,), 1 / draws)) for each in labels)
    for label, weights in labelled:
        yield (p - (columns == label).to(p.dtype)) / samples * weights.sqrt()[:, None]
