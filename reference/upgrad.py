"""UPGrad's weights (Quinton and Rey, 2024), by Lawson and Hanson's active-set method. It waits for the device."""

import torch
from torch import Tensor

from fastopt.core.batch import Batch
from fastopt.core.merge import Merge

REGULARISATION = 1e-4
# A limit on the changes of the active set. It needs about one a task, but rounding could make ties go on for ever.
CHANGES_PER_TASK = 16


def upgrad(batch: Batch, merge: Merge, sums: Tensor) -> Tensor:
    """Each vector's weights: Σᵢ argmin vᵀKv subject to v ≥ eᵢ, where K = G / tr G + 1e-4 · I."""
    grams = merge.gram(sums)
    weights = torch.ones_like(grams[:, 0])
    identity = torch.eye(merge.tasks, dtype=sums.dtype, device=sums.device)
    for vector, gram in enumerate(grams) if not sums.is_meta and sums[-1] == 0 else ():
        if (trace := gram.trace()) > 0:
            weights[vector] = _minimisers(gram / trace + REGULARISATION * identity, identity).sum(0)
    return merge.completed(weights, sums)


def _minimisers(k: Tensor, bounds: Tensor) -> Tensor:
    """For each row of `bounds`, the v that minimises vᵀKv subject to v ≥ that row. Every v on the way is feasible."""
    v, free = bounds, torch.zeros_like(bounds, dtype=torch.bool)
    noise = 4 * torch.finfo(k.dtype).eps * k.abs()
    for _ in range(CHANGES_PER_TASK * len(k)):
        # The minimum on this face: (Kv)ⱼ = 0 where vⱼ is free, and the bound elsewhere.
        goal = torch.linalg.solve(torch.where(free[..., None], k, torch.diag_embed(~free)), bounds * ~free)
        goal = torch.where(free, goal, bounds)
        # Go there, or as far as the first bound in the way, which then holds.
        reach, blocker = torch.where(goal < bounds, (v - bounds) / (v - goal), 2).min(1, keepdim=True)
        blocked = reach <= 1
        v = torch.where(blocked, v.lerp(goal, reach).maximum(bounds), goal)
        # Once there, free the entry along which vᵀKv falls fastest.
        slope, steepest = (v @ k + v @ noise).masked_fill(free, 0).min(1, keepdim=True)
        changes = blocked | (slope < 0)
        if not changes.any():
            break
        free = free ^ torch.zeros_like(free).scatter(1, torch.where(blocked, blocker, steepest), changes)
    return v
