"""LAMB (You et al., 2020), with the options of NVIDIA's form and of timm's. The gradient arrives clipped.

https://arxiv.org/abs/1904.00962
"""

from typing import Any, NamedTuple

from torch import Tensor

from fastopt.core.declarations import Algorithm, Decay, NonNegative, Positive, Rate, group_counter
from fastopt.reference.adam import MOMENTS, adam_direction
from fastopt.reference.engine.norms import TRUST_DIAGNOSTICS, NeedsNorms, mean, norm_ratio, norms, record_trust
from fastopt.reference.engine.scalars import add_scaled, at_least, at_most


class Config(NamedTuple):
    lr: Rate
    beta1: Decay
    beta2: Decay
    eps: NonNegative
    weight_decay: NonNegative
    bias_correction: bool
    grad_averaging: bool
    adam_w_mode: bool = True
    always_adapt: bool = False
    trust_clip: bool = False
    caution: bool = False
    decoupled_decay: bool = False
    corrected_weight_decay: bool = False
    max_lr_snapshot: Positive = 1.0
    layer_adaptation: bool = True


def lamb(weight: Tensor, grad: Tensor, state: Any, c: Config) -> NeedsNorms[None]:
    decay = c.weight_decay
    if decay and not c.decoupled_decay and not c.adam_w_mode:
        grad = grad.add(weight, alpha=decay)

    # u = m̂ / (√v̂ + ε), after updating m and v
    update = adam_direction(grad, state, c, bias_correction=c.bias_correction, averaging=c.grad_averaging)

    if c.caution:  # Liang et al., 2024
        agrees = update * grad > 0
        kept_share = yield from mean(agrees)
        update.mul_(agrees).div_(at_least(kept_share, 1e-3))

    if decay and c.decoupled_decay:
        decay_rate = c.lr**2 / c.max_lr_snapshot if c.corrected_weight_decay else c.lr
        add_scaled(weight, weight, -decay * decay_rate)
    elif decay and c.adam_w_mode:
        update.add_(weight, alpha=decay)  # u ← u + λ · θ

    # θ ← θ − lr · r · u, with the trust ratio r = ‖θ‖ / ‖u‖
    weight_norm, update_norm = yield from norms(weight, update)
    ratio = norm_ratio(weight_norm, update_norm) if c.layer_adaptation and (decay or c.always_adapt) else 1.0
    if c.trust_clip:
        ratio = at_most(ratio, 1.0)
    add_scaled(weight, update, -c.lr * ratio)
    record_trust(state, weight_norm, update_norm, ratio)


LAMB = Algorithm("lamb", Config, (group_counter("step"), *MOMENTS, *TRUST_DIAGNOSTICS), lamb, elementwise=True)
