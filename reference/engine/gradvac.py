"""Runs Gradient Vaccine on a merge's sums."""

import torch
from torch import Tensor

from fastopt.core.batch import Batch
from fastopt.multi_task.declarations import MAX_TASKS, Merge, Vaccine
from fastopt.reference.engine.noise import mix
from fastopt.reference.gradvac import gradient_vaccine


def visiting_order(tasks: int, seed: int, merges: Tensor) -> Tensor:
    """Row i lists the tasks in the order in which task i meets them, itself among them."""
    task = torch.arange(tasks, device=merges.device)
    keys = mix(mix(mix(merges) ^ seed) + task[:, None] * MAX_TASKS + task) & 0xFFFFFFFF
    return (keys * MAX_TASKS + task).argsort(dim=1)


def gradvac(batch: Batch, merge: Merge, vaccine: Vaccine, sums: Tensor) -> Tensor:
    """Return the weights, and update the targets unless a gradient is not finite."""
    gram, order = merge.gram(sums), visiting_order(merge.tasks, vaccine.seed, vaccine.merges)
    targets = vaccine.targets.view(gram.shape)
    weights, new_targets = gradient_vaccine(gram, targets.to(gram.dtype), order, vaccine.beta, vaccine.always)
    targets.copy_(torch.where(merge.is_finite(sums), new_targets, targets))
    return merge.completed(weights, sums)
