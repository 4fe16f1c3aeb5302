"""PyTorch's own fused step, for plain float32 AdamW on a device where the kernels cannot run."""

import torch

from fastopt.compat import fused_adam
from fastopt.compat.tensors import add_each_
from fastopt.core.batch import Batch
from fastopt.first_order.declarations import Shortcut, Stages, Step
from fastopt.reference.adamw import Config

_FLOAT32 = (("weight", torch.float32), ("grad", torch.float32))
_ARRAYS = ("weight", "grad", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_STATE = {"step", *_ARRAYS}
_SETTINGS = ("lr", "beta1", "beta2", "eps", "weight_decay", "amsgrad", "maximize", "decoupled_weight_decay")


def _can_take(batch: Batch, step: Step) -> bool:
    has_own_options = step.clipping is not None or step.grad_scale is not None or step.found_inf is not None
    has_own_options = has_own_options or any(c.cautious_wd for c in step.configs)
    has_other_state = any(slot.key not in _STATE for slot in batch.slots)
    is_plain = batch.signature.dtypes == _FLOAT32 and batch.signature.plain and not has_other_state
    return is_plain and not has_own_options and fused_adam.runs_on(batch.device, (c.lr for c in step.configs))


def _take_step(batch: Batch, step: Step) -> Stages:
    # The fused step pairs elements by address, so any that would not pair go through dense copies.
    if batch.misplaced:
        batch.copy_misplaced_operands()
    weights, grads = batch.columns["weight"], batch.columns["grad"]
    with_gaps = [place for place in batch.with_gaps if grads[place] is not None]
    columns = batch.columns | {"weight": list(weights)}
    for place in with_gaps:
        columns["weight"][place] = torch.empty_like(weights[place]).copy_(weights[place])

    by_config: dict[Config, list[int]] = {}
    for place in batch.having("grad", list(range(len(batch.params)))):
        by_config.setdefault(step.configs[batch.groups[place]], []).append(place)
    if by_config:
        add_each_(batch.having("grad", columns["step"]), 1)
    for config, places in by_config.items():
        chosen = {name: [column[place] for place in places] for name, column in columns.items()}
        settings = {name: getattr(config, name) for name in _SETTINGS}
        fused_adam.step(*(chosen.get(name, []) for name in _ARRAYS), chosen["step"], **settings)
    for place in with_gaps:
        weights[place].copy_(columns["weight"][place])
    yield from ()  # it needs no sums


FUSED_ADAMW = Shortcut(_can_take, _take_step)
