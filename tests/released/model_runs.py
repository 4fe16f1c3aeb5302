"""Runs whose routes a release chose from the model. To record a release, run this file in a checkout of it."""

import copy
import sys

import torch
from torch import nn

import fastopt


class Network(nn.Module):
    """Today's rules read it otherwise than format 3's did, in the ways that `changes` names."""

    def __init__(self, *changes):
        super().__init__()
        torch.manual_seed(0)
        self.changes, self.tokens = changes, nn.Embedding(10, 6)
        self.tokens.requires_grad_("frozen" not in changes)
        if "head first" in changes:
            self.head = nn.Linear(6, 6)
        self.body = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
        self.lstm = nn.LSTM(6, 6) if "recurrent" in changes else None
        self.attention = nn.MultiheadAttention(6, 2) if "attention" in changes else None
        if "head first" not in changes:
            self.head = nn.Linear(6, 10)
        if "adapted" in changes:  # only hidden matrices train, as under LoRA
            self.requires_grad_(False).body[0].weight.requires_grad_(True)

    def forward(self, tokens):
        x = self.body(self.tokens(tokens))
        x = x if self.lstm is None else self.lstm(x)[0]
        return self.head(x if self.attention is None else x + self.attention(x, x, x)[0])


RUNS = [("Muon", (change,)) for change in ("adapted", "attention", "recurrent", "head first", "frozen")]
RUNS += [("KFAC", ("attention", "recurrent"))]


def build(name, changes):
    model = Network(*changes).double()
    if name == "KFAC":
        optimizer = fastopt.KFAC(model, lr=0.01, orthogonalize=True, curvature_interval=1, inverse_interval=3)
    else:
        optimizer = fastopt.Muon.for_model(model, lr=0.01)
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)


def take_steps(model, optimizer, scheduler, steps):
    for step in steps:
        optimizer.zero_grad()
        tokens = torch.randint(10, (5, 8), generator=torch.Generator().manual_seed(step))
        (model(tokens) - tokens[..., None] / 10).square().mean().backward()
        optimizer.step()
        scheduler.step()


def record(name, changes):
    parts = build(name, changes)
    take_steps(*parts, range(2))
    saved = copy.deepcopy([part.state_dict() for part in parts])
    take_steps(*parts, range(2, 4))
    return {"saved": saved, "final_weights": parts[0].state_dict()}


if __name__ == "__main__":
    torch.save({run: record(*run) for run in RUNS}, sys.argv[1])
    print(f"Recorded {fastopt.__file__}")
