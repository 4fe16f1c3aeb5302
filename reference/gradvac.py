"""Gradient Vaccine's weights (Wang et al., 2021), worked out on the Gram matrix for all tasks at once."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastopt.core.batch import Batch
from fastopt.core.merge import Merge
from fastopt.reference.noise import mix

MAX_TARGET = 0.99
CANCELLED = 2.0**-48  # ‖h‖² below this share of ‖gᵢ‖² is the Gram matrix's rounding error: h is zero


class Vaccine(NamedTuple):
    targets: Tensor  # τ, as [vectors - 1, tasks, tasks] in memory
    merges: Tensor
    seed: int  # below 2³²
    beta: float
    always: bool  # update a target even where no correction was made


def visiting_order(tasks: int, seed: int, merges: Tensor) -> Tensor:
    """Row i lists the tasks in the order in which task i meets them, itself among them."""
    task = torch.arange(tasks, device=merges.device)
    keys = mix(mix(mix(merges) ^ seed) + task[:, None] * 64 + task)
    return (keys * 64 + task).argsort(dim=1)


def gradvac(batch: Batch, merge: Merge, vaccine: Vaccine, sums: Tensor) -> Tensor:
    """Update the targets, and return each vector's weights: the column sums of C, where hᵢ = Σₖ Cᵢₖ gₖ."""
    finite, i = sums[-1] == 0, torch.arange(merge.tasks, device=sums.device)
    gram = merge.gram(sums)
    squares = gram.diagonal(dim1=1, dim2=2)
    targets = vaccine.targets.view(gram.shape).to(gram.dtype, copy=True)
    shares = torch.diag_embed(torch.ones_like(squares))
    dots = gram.clone()  # ⟨hᵢ, gₖ⟩

    for j in visiting_order(merge.tasks, vaccine.seed, vaccine.merges).T:
        h_square = (shares * dots).sum(-1)
        meets = (j != i) & (h_square > CANCELLED * squares) & (squares[:, j] > 0)
        h_norm, g_norm = h_square.sqrt(), squares[:, j].sqrt()
        c = (dots[:, i, j] / h_norm / g_norm).clamp(-1, 1)
        target = targets[:, i, j]
        tau = target.clamp(-MAX_TARGET, MAX_TARGET)
        corrects = meets & (c < tau)
        step = h_norm / g_norm * (tau * (1 - c * c).sqrt() / (1 - tau * tau).sqrt() - c)
        step = torch.where(corrects, step, 0)
        shares[:, i, j] += step
        dots += step[..., None] * gram[:, j]
        updates = finite & (meets if vaccine.always else corrects)
        targets[:, i, j] = torch.where(updates, (1 - vaccine.beta) * target + vaccine.beta * c, target)

    vaccine.targets.view(gram.shape).copy_(targets)
    return merge.completed(shares.sum(1), sums)
