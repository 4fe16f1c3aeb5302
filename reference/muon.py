"""Muon (Jordan et al., 2024): a matrix steps along its momentum, with every singular value brought near 1.

https://kellerjordan.github.io/posts/muon/
"""

import functools
import math
from typing import Annotated, Any, Literal, NamedTuple

import torch
from torch import Tensor

from fastopt.core import checks
from fastopt.core.declarations import Algorithm, Fraction, NonNegative, Rate, Slot
from fastopt.reference.adamw import decay
from fastopt.reference.engine.norms import squared_norm
from fastopt.reference.engine.scalars import add_scaled
from fastopt.reference.kfac import hold_still

Polynomial = tuple[float, float, float]  # a, b and k of x ↦ a·x + b·x³ + k·x⁵, which acts on the singular values
QUINTIC = (3.4445, -4.7750, 2.0315)  # steep at zero, and content with any singular value from 0.7 to 1.2
MOMENTUM = Slot("momentum_buffer", moment=1)


class Config(NamedTuple):
    lr: Rate
    weight_decay: NonNegative
    momentum: Fraction
    nesterov: bool
    eps: NonNegative
    ns_steps: Annotated[int, functools.partial(checks.integer, low=0, high=99)]
    ns_coefficients: Annotated[tuple, checks.triples]  # one for all steps, or one for each
    adjust_lr_fn: Literal["original", "match_rms_adamw", "spectral_unclamped", None]
    cautious_wd: bool = False
    holds_still: bool = False  # as KFAC does, for an element whose gradient is masked

    @property
    def polynomials(self) -> tuple[Polynomial, ...]:
        return self.ns_coefficients * self.ns_steps if len(self.ns_coefficients) == 1 else self.ns_coefficients

    def scale(self, rows: int, columns: int) -> float:
        if self.adjust_lr_fn == "match_rms_adamw":  # Liu et al., 2025
            return 0.2 * math.sqrt(max(rows, columns))
        if self.adjust_lr_fn == "spectral_unclamped":
            return math.sqrt(rows / columns)
        return math.sqrt(max(1, rows / columns))


class Split(NamedTuple):
    """How a matrix is cut into several, as a fused projection is into Q, K and V."""

    axis: int  # 0 for its rows, and 1 for its columns
    sizes: tuple[int, ...]


def muon(weight: Tensor, grad: Tensor, state: Any, c: Config) -> None:
    _descend(weight, _update(grad, state, c), grad, state.momentum_buffer, c)


def split_muon(weight: Tensor, grad: Tensor, state: Any, c: Config) -> None:
    """Each part steps as a matrix of its own. The state has the fields of a `Split`."""
    wholes = weight, _update(grad, state, c), grad, state.momentum_buffer
    for part, update, own_grad, momentum in zip(*(whole.split(state.sizes, state.axis) for whole in wholes)):
        _descend(part, update, own_grad, momentum, c)


def _update(grad: Tensor, state: Any, c: Config) -> Tensor:
    # B ← μB + (1 − μ)g,  U = (1 − μ)g + μB
    momentum = state.momentum_buffer.lerp_(grad, 1 - c.momentum)
    update = grad.lerp(momentum, c.momentum) if c.nesterov else momentum
    if c.holds_still:
        state.round_moments()
    return update


def _descend(weight: Tensor, update: Tensor, grad: Tensor, momentum: Tensor, c: Config) -> None:
    x = orthogonalised(update, c.polynomials, c.eps)
    if c.holds_still:
        hold_still(x, grad, momentum)
    # θ ← (1 − lr · λ)θ − lr · s · X
    decay(weight, x, c)
    add_scaled(weight, x, -c.lr * c.scale(*weight.shape))


def orthogonalised(x: Tensor, polynomials: tuple[Polynomial, ...], eps: float) -> Tensor:
    """X = U / max(‖U‖, ε), and then the Newton–Schulz iteration. A tall matrix is transposed, so that A is small."""
    is_tall = x.shape[0] > x.shape[1]
    x = (x.T if is_tall else x) / squared_norm(x).sqrt().clamp(eps, torch.finfo(x.dtype).max).to(x.dtype)
    for a, b, k in polynomials:
        gram = x @ x.T
        # X ← aX + (bA + kA²)X, with A = XXᵀ
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=k), x, beta=a)
    return x.T if is_tall else x


MUON = Algorithm("muon", Config, (MOMENTUM,), muon)
SPLIT_MUON = Algorithm("split_muon", Config, (MOMENTUM,), split_muon)
