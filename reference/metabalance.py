"""MetaBalance's weights (He et al., 2022)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastopt.reference.batch import Batch
from fastopt.reference.merging import Merge


class Settings(NamedTuple):
    relax_factor: float
    beta: float


def metabalance(batch: Batch, merge: Merge, sums: Tensor) -> Tensor:
    """Update the batch's running norms n, and return wₖ = r · n₀/nₖ + 1 − r in its vectors' rows."""
    finite = sums[-1] == 0
    sizes = sums[:-1].view(merge.vectors, merge.tasks).sqrt()
    if merge.scale is not None:
        sizes = sizes / merge.scale
    weights = torch.ones_like(sizes)
    for norms, vector, group in zip(batch.held["norms"], batch.vectors, batch.groups):
        relax_factor, beta = merge.settings[group]
        size = sizes[vector]
        n = beta * norms.to(size.dtype) + (1 - beta) * size
        weights[vector] = torch.where((n[0] > 0) & (size > 0), relax_factor * n[0] / n + (1 - relax_factor), 1)
        norms.copy_(torch.where(finite, n, norms))
    return weights.masked_fill_(~finite, math.nan)
