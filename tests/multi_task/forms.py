"""One model and one loop for every form of input, so that each form goes through the same cases."""

import torch
from torch import nn

from tests.multi_task.support import build
from tests.support import DEVICE

NAMES = ("de", "fr", "ja")
ROWS = 12


class Mixed(nn.Module):
    """Two tables, of which the second is left to another optimizer, and a complex weight."""

    def __init__(self, sparse=True, dtype=torch.complex64):
        super().__init__()
        torch.manual_seed(0)
        self.managed, self.trunk = nn.Embedding(30, 3, sparse=sparse), nn.Linear(3, 3, bias=False)
        self.phases = nn.ParameterList([torch.randn(3, dtype=dtype)])
        self.left = nn.Embedding(20, 3, sparse=sparse)
        self.to(DEVICE)

    def forward(self, ids, task):
        x = self.trunk(self.managed(ids) + self.left(ids % 20)).tanh()
        turned = x * self.phases[0] * (1 + 2j)
        return (turned.real - (-1) ** task * (1 + task)).square().mean()


def batch(step, task):
    return torch.randint(30, (ROWS,), generator=torch.Generator().manual_seed(10 * step + task)).to(DEVICE)


def present(step):
    """The last task is absent from every other step."""
    return range(3 - step % 2)


def a_batch_a_task(method, model, step, part=lambda rows: rows):
    for task in present(step):
        method.backward({NAMES[task]: model(part(batch(step, task)), task)})


def one_call(method, model, step):
    method.backward([model(batch(step, task), task) if task in present(step) else None for task in range(3)])


class Run:
    """The method is given parameters, and two optimizers follow it."""

    def __init__(self, cls, model, **options):
        self.model, params = model, list(model.parameters())
        self.method = build(cls, params[:-1], NAMES, steps=False, model=model, **options)
        self.optimizers = [torch.optim.SGD(own, lr=0.05) for own in (params[:1], params[1:])]

    def fit(self, steps, backward=a_batch_a_task):
        scaler = self.method.scaler or torch.amp.GradScaler(enabled=False)
        for step in steps:
            backward(self.method, self.model, step)
            self.method.step()
            for optimizer in self.optimizers:
                scaler.step(optimizer)
                optimizer.zero_grad()
            scaler.update()
        return [(p.full_tensor() if hasattr(p, "full_tensor") else p).detach() for p in self.model.parameters()]
