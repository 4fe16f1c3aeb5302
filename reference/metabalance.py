"""MetaBalance's weights (He et al., 2022)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastopt.core.batch import Batch
from fastopt.core.declarations import Decay
from fastopt.core.merge import Merge


class Config(NamedTuple):
    relax_factor: Decay
    beta: Decay


def metabalance(batch: Batch, merge: Merge, sums: Tensor) -> Tensor:
    """Update the batch's running norms n, and return wₖ = r · n₀/nₖ + 1 − r in its vectors' rows."""
    finite = sums[-1] == 0
    sizes = merge.unscaled(sums).sqrt()
    absent = [task for task in range(merge.tasks) if merge.absent >> task & 1]
    weights = torch.ones_like(sizes)
    for place, row in batch.rows(having="output"):
        norms, vector, c = row["norms"], batch.vectors[place], merge.configs[batch.groups[place]]
        size = sizes[vector]
        n = c.beta * norms.to(size.dtype) + (1 - c.beta) * size
        for task in absent:
            n[task] = norms[task]
        weights[vector] = torch.where((n[0] > 0) & (size > 0), c.relax_factor * n[0] / n + (1 - c.relax_factor), 1)
        norms.copy_(torch.where(finite, n, norms))
    return weights.masked_fill_(~finite, math.nan)
