"""Keeping the inverses from amplifying the rounding of a gradient, or of an 8-bit moment.

With fewer rows than a layer is wide, the exact gradient lies in a few directions, whose eigenvalues λ are large.
Rounding spreads over all directions. The inverses scale it by 1/δ on each side and the gradient by 1/λ, so that the
step can become almost pure noise. A layer in which that happens gets more damping until its next inversion.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fastopt.core.formats import HALVES
from fastopt.reference.engine import eight_bit
from fastopt.reference.kfac import Inverses, preconditioned

# One rounding to 16 bits. A float32 gradient has that of its sums too, and its inverses their own.
_ERRORS = {dtype: 0.21 * torch.finfo(dtype).eps for dtype in HALVES} | {torch.float32: 3e-7}
_EIGHT_BIT_ERROR = 0.01  # about that of one rounding to codes
_GRADIENTS_SHARE = 0.4  # of the moment's norm, for independent gradients and a β₁ of 0.9
_MOST_NOISE = 0.35  # of the direction's norm. Its cosine with the exact one is then 0.94
_MOST_NOISE_BEFORE_ITERATING = 0.002
_HARMLESS_GAIN = 100  # Muon's iteration amplifies a 16-bit gradient's rounding with any damping, so more does not pay
_NOISE_AFTERWARDS = 0.1
_NOISE_BEFORE_ITERATING = 0.0005  # Muon's iteration multiplies small singular values by up to 484


def relative_error(dtypes: Iterable[torch.dtype], has_8_bit_moment: bool) -> float:
    """The root mean square error of a moment whose gradients have passed through those dtypes, or 0 if it is exact."""
    if has_8_bit_moment:
        return _EIGHT_BIT_ERROR
    return max(_ERRORS.get(dtype, 0.0) for dtype in dtypes)


def next_moment(grad: Tensor, state: Mapping[str, Any]) -> Tensor:
    """About the direction of what this step preconditions. It goes by norms, as `grad` may not be unscaled yet."""
    estimate = _GRADIENTS_SHARE * _normalised(grad)
    for key in ("exp_avg", "momentum_buffer"):
        moment = state.get(key)
        if moment is None and f"{key}_codes" in state:
            moment = eight_bit.decode(state[f"{key}_codes"], state[f"{key}_scales"])
        if isinstance(moment, Tensor) and moment.shape == grad.shape and not moment.is_meta:
            estimate += _normalised(moment.to(grad))
    return estimate


def _normalised(tensor: Tensor) -> Tensor:
    return tensor / torch.linalg.vector_norm(tensor).clamp(min=torch.finfo(tensor.dtype).tiny)


def is_too_noisy(moment: Tensor, inverses: Inverses, error: Tensor, orthogonalize: bool) -> Tensor:
    """Whether independent errors in a moment of [outputs, inputs] make up too much of its direction."""
    left, right = (torch.cat([block.square().sum(1) for block in side]) for side in (inverses.outputs, inverses.inputs))
    noise = error * (left @ moment.square() @ right).sqrt()
    direction = preconditioned(moment, inverses._replace(is_transposed=False))
    most = (_HARMLESS_GAIN * error).clamp(_MOST_NOISE_BEFORE_ITERATING, _MOST_NOISE) if orthogonalize else _MOST_NOISE
    return noise > most * torch.linalg.vector_norm(direction)


def enough_damping(factor: Tensor, inverse: Tensor, error: Tensor, orthogonalize: bool) -> Tensor:
    """A δ for which error · (λ/δ)² is small, where λ is the mean of the eigenvalues that stand out from the damping."""
    rank = (factor * inverse).sum().clamp(min=1)  # Σ λ / (λ + δ)
    noise = _NOISE_BEFORE_ITERATING if orthogonalize else _NOISE_AFTERWARDS
    return factor.trace() / rank * error.sqrt() / math.sqrt(noise)
