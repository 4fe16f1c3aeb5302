"""Small models, and the method written out literally in float64, with rows that autograd finds."""

import torch
from torch import nn
from torch.func import functional_call, jacrev

import fastopt
from tests.matrix.support import orthogonalised
from tests.support import DEVICE, randn

OPTIONS = {"lr": 0.05, "weight_decay": 0.1, "curvature_interval": 2, "inverse_interval": 3}


def mlp(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3, bias=False)).to(DEVICE, dtype)


def rows(step, shape=(12, 4)):
    return randn(*shape, seed=step)


def loss_of(model, x):
    return (model(x.to(next(model.parameters()).dtype)).float() - 1).square().mean()


def build(model, **options):
    return fastopt.KFAC(model, **OPTIONS | options)


def fit(optimizer, steps, backward=lambda model, step: loss_of(model, rows(step)).backward()):
    for step in steps:
        optimizer.zero_grad()
        backward(optimizer.model, step)
        optimizer.step()
    return [param.detach() for param in optimizer.model.parameters()]


def literal(layer, batches, loss_of_output, blocks=lambda size: [size], transposed=False, orthogonal=False):
    """The parameters of one layer after a step on each batch, with `OPTIONS` and the other defaults."""
    params = {name: param.detach().double() for name, param in layer.named_parameters()}
    moments = {name: [0, 0] for name in params}
    averages, inverses, momentum, channel = {}, None, 0, -1 if layer.weight.dim() == 2 else 1
    as_matrix = torch.t if transposed else lambda tensor: tensor.flatten(1)

    def outputs(own, x):
        return functional_call(layer, own, x.double())

    for t, x in enumerate(batches, 1):
        grads = torch.func.grad(lambda own, x=x: loss_of_output(outputs(own, x)))(params)
        if t % 2 == 1:
            g = torch.func.grad(loss_of_output)(outputs(params, x)).movedim(channel, -1).flatten(0, -2)
            # The derivative of one output channel by that channel's own weights is the row of inputs.
            a = jacrev(lambda own, x=x: outputs(own, x).select(channel, 0).flatten())(params)["weight"]
            a = torch.stack([as_matrix(each)[0] for each in a])[g.any(1)]
            for side, own in (("A", a), ("G", g)):
                new = own.T @ own / own.square().sum(0).mean()
                averages[side] = 0.7 * averages[side] + 0.3 * new if side in averages else new
        if t % 3 == 1:
            masks = {s: torch.block_diag(*(a.new_ones(n, n) for n in blocks(len(v)))) for s, v in averages.items()}
            inverses = {s: (v * masks[s] + 0.1 * torch.eye(len(v)).to(v)).inverse() for s, v in averages.items()}
        for name, grad in grads.items():
            m, v = moments[name] = 0.9 * moments[name][0] + 0.1 * grad, 0.95 * moments[name][1] + 0.05 * grad**2
            step = m / (1 - 0.9**t) / ((v / (1 - 0.95**t)).sqrt() + 1e-8)
            if name == "weight" and orthogonal:
                momentum = 0.95 * momentum + 0.05 * grad
                x = orthogonalised(inverses["G"] @ as_matrix(0.05 * grad + 0.95 * momentum) @ inverses["A"], eps=0)
                step = (x.T if transposed else x.view(m.shape)) * 0.2 / x.square().mean().sqrt()
            elif name == "weight":
                d = inverses["G"] @ as_matrix(m) @ inverses["A"]
                step = (d.T if transposed else d.view(m.shape)) * step.norm() / d.norm()
            params[name] = params[name] * (1 - 0.05 * 0.1) - 0.05 * step
    return list(params.values())
