"""PyTorch's own fused step, for plain float32 AdamW on a device where the kernels cannot run."""

import torch
from torch import Tensor

from fastopt.compat import fused_adam
from fastopt.compat.tensors import add_each_
from fastopt.core.batch import Batch
from fastopt.core.stages import Shortcut, Stages, Step
from fastopt.reference.adamw import ADAMW, Config

_FLOAT32 = (("weight", torch.float32), ("grad", torch.float32))
_SLOTS = frozenset(ADAMW.slots)
_ARRAYS = ("weight", "grad", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def _can_take(batch: Batch, step: Step) -> bool:
    has_own_options = step.clipping is not None or step.grad_scale is not None or step.found_inf is not None
    is_plain = batch.signature.dtypes == _FLOAT32 and batch.signature.plain and _SLOTS.issuperset(batch.slots)
    return is_plain and not has_own_options and not batch.has_gaps and fused_adam.runs_on(batch.device)


def _take_step(batch: Batch, step: Step) -> Stages:
    columns = batch.columns | {"grad": _paired_by_address(batch)}
    by_config: dict[Config, list[int]] = {}
    for place in batch.having("grad", list(range(len(batch.params)))):
        by_config.setdefault(step.configs[batch.groups[place]], []).append(place)
    if by_config:
        add_each_(batch.having("grad", columns["step"]), 1)
    for config, places in by_config.items():
        own = {name: [column[place] for place in places] for name, column in columns.items()}
        fused_adam.step(*(own.get(name, []) for name in _ARRAYS), own["step"], **config._asdict())
    yield from ()  # it needs no sums


def _paired_by_address(batch: Batch) -> list[Tensor]:
    grads, weights = list(batch.columns["grad"]), batch.columns["weight"]
    for _, place in batch.misplaced:
        if grads[place] is not None:
            grads[place] = torch.empty_like(weights[place]).copy_(grads[place])
    return grads


FUSED_ADAMW = Shortcut(_can_take, _take_step)
