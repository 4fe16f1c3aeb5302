"""Losses with chosen gradients, and the methods written out literally over flattened vectors."""

import math

import torch
from torch.utils._pytree import tree_leaves

import fastopt
from fastopt.reference.engine.gradvac import visiting_order

METHODS = [
    fastopt.MetaBalance,
    fastopt.GradVac,
    fastopt.PCGrad,
    fastopt.GradVacAMP,
    fastopt.UPGrad,
    fastopt.GradientSurgery,
]
WRAPPERS = METHODS[1:]
KINDS = [fastopt.MetaBalance, fastopt.GradVac, fastopt.UPGrad, fastopt.GradientSurgery]  # one for each weighting
TWO_KINDS = KINDS[:2]  # for what the weighting has no part in


class Evening(torch.nn.Module):
    """A weighting with state, which it makes at its first call as TorchJD's do. It depends on the gradients' size."""

    def __init__(self):
        super().__init__()
        self.register_buffer("squares", None)

    def forward(self, gram):
        self.squares = gram.trace() + (0 if self.squares is None else self.squares / 2)
        return 0.5 + (1 + gram.diagonal() + self.squares).rsqrt()


def build(cls, params, tasks, lr=0.1, steps=True, **options):
    if cls is fastopt.MetaBalance:
        return cls(params, num_tasks=tasks, **options)
    inner = torch.optim.SGD(params, lr=lr, momentum=0.5) if steps else params
    if cls is fastopt.GradientSurgery:
        return cls(inner, tasks, Evening(), **options)
    return cls(tasks, inner, "cpu", **options) if cls is fastopt.GradVacAMP else cls(inner, tasks, **options)


def losses_for(params, grads):
    """A loss per task whose gradients are `grads[task][parameter]`; None leaves a parameter unreached."""
    return [sum((p * g).sum() for p, g in zip(params, task) if g is not None) for task in grads]


def merged(method, params, grads):
    for param in params:
        param.grad = None
    method.backward(losses_for(params, grads))
    method.merge()
    return [param.grad for param in params]


def statistics_of(method):
    if isinstance(method, fastopt.MetaBalance):
        return [state["norms"].clone() for state in method.state_dict()["state"].values()]
    own = method.state_dict()["param_groups"][0][method._checkpoint_key]
    return [value.clone() for value in tree_leaves(own) if torch.is_tensor(value)]


def literal_gradvac(vectors, targets, beta, seed, merges, always=True):
    order = visiting_order(len(vectors), seed, torch.tensor(merges)).tolist()
    result = 0
    for i, h in enumerate(vectors):
        for j in order[i]:
            g = vectors[j]
            if j == i or h.norm() == 0 or g.norm() == 0:
                continue
            c = min(1.0, max(-1.0, (h @ g / h.norm() / g.norm()).item()))
            tau = min(0.99, max(-0.99, targets[i, j].item()))
            if c < tau:
                sine = math.sqrt(1 - tau**2)
                h = h + g * h.norm() * (tau * math.sqrt(1 - c**2) - c * sine) / (g.norm() * sine)
            if always or c < tau:
                targets[i, j] = (1 - beta) * targets[i, j] + beta * c
        result = result + h
    return result


def literal_metabalance(vectors, norms, relax_factor, beta):
    result = 0
    for k, g in enumerate(vectors):
        norms[k] = beta * norms[k] + (1 - beta) * g.norm()
        result = result + g * (relax_factor * norms[0] / norms[k] + 1 - relax_factor if norms[0] and g.any() else 1)
    return result
