"""Three losses of very different sizes on one trunk: the plain sum beside each multi-task method.

The main task names a digit from the top half of its image. The others draw its bottom half, in raw pixel
values, and tell whether it is even. Run: python -m examples.multi_task
"""

import argparse
import itertools

import torch
from torch import nn
from torch.nn import functional as F

import fastopt
from examples import digits

METHODS = ("sum", "MetaBalance", "PCGrad", "GradVac", "GradVacAMP")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Flatten(), nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU())
        self.heads = nn.ModuleList(nn.Linear(32, width) for width in (10, 32, 2))

    def forward(self, images, labels):
        features = self.trunk(images[:, :, :4])
        digit, bottom, parity = (head(features) for head in self.heads)
        drawing = F.mse_loss(bottom, 16 * images[:, :, 4:].flatten(1))
        losses = [F.cross_entropy(digit, labels), drawing, F.cross_entropy(parity, labels % 2)]
        return losses, (digit.argmax(1) == labels).float().mean()


def train(method, seed, steps, training, held_out):
    torch.manual_seed(seed)
    model = Network()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    balance = fastopt.MetaBalance(model.trunk.parameters())
    if method == "GradVacAMP":
        optimizer = fastopt.GradVacAMP(3, optimizer, "cpu")
    elif method in ("PCGrad", "GradVac"):
        optimizer = getattr(fastopt, method)(optimizer, 3)
    for rows in itertools.islice(digits.batches(64, seed), steps):
        losses, _ = model(*(tensor[rows] for tensor in training))
        optimizer.zero_grad()
        if method == "sum":
            sum(losses).backward()
        elif method == "MetaBalance":
            balance.step(losses)
        else:
            optimizer.backward(losses)
        optimizer.step()
    with torch.no_grad():
        losses, accuracy = model(*held_out)
    return torch.stack([100 * accuracy, losses[1], losses[2]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=600)
    arguments, data = parser.parse_args(), digits.load()
    print(f"Held-out results, as mean ± standard deviation over {arguments.seeds} seeds")
    print(f"{'method':14}{'digit accuracy, %':20}{'drawing error':20}parity loss")
    for method in METHODS:
        runs = torch.stack([train(method, seed, arguments.steps, *data) for seed in range(arguments.seeds)])
        print(f"{method:14}" + "".join(f"{f'{c.mean():.2f} ± {c.std():.2f}':20}" for c in runs.T), flush=True)


if __name__ == "__main__":
    main()
