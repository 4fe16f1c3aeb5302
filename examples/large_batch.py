"""What LAMB is for: the final loss as the batch grows and the steps dwindle, beside AdamW's.

Both get the same epochs, schedule, decay and clipping, and the best of the same rates at each
batch size. Run: python -m examples.large_batch --plot large_batch.png
"""

import argparse
import itertools
import math
import statistics

import torch
from matplotlib.figure import Figure
from torch.nn import functional as F

import fastopt
from examples import digits

OPTIMIZERS = ("AdamW", "LAMB")
RATES = (0.008, 0.016, 0.032, 0.064, 0.128, 0.256)


def train(name, lr, batch, epochs, seed, training, held_out):
    model, steps = digits.convnet(seed), epochs * digits.TRAINING_IMAGES // batch
    cls, options = (fastopt.Lamb, {"max_grad_norm": None}) if name == "LAMB" else (torch.optim.AdamW, {})
    optimizer = cls(model.parameters(), lr=lr, weight_decay=0.01, **options)
    warm_up = max(1, steps // 5)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, (steps - step) / max(1, steps - warm_up))
    )
    for rows in itertools.islice(digits.batches(batch, seed), steps):
        optimizer.zero_grad()
        F.cross_entropy(model(training[0][rows]), training[1][rows]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return [F.cross_entropy(model(x), y).nan_to_num(math.inf).item() for x, y in (training, held_out)]


def plot(batches, losses, epochs, path):
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    for column, (axes, title) in enumerate(zip(figure.subplots(1, 2), ("training set", "held-out set"))):
        for name, rows in losses.items():
            axes.loglog(batches, [row[column] for row in rows], "o-", label=name)
        axes.set(title=title, xlabel="batch size", ylabel=f"loss after {epochs} epochs")
        axes.set_xticks(batches, map(str, batches))
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[40, 80, 160, 320, 640, 1280])
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", help="where to save the plot")
    arguments, data = parser.parse_args(), digits.load()
    losses = {name: [] for name in OPTIMIZERS}
    print(f"Median of {arguments.seeds} seeds\nbatch  optimizer  best lr  training loss  held-out loss")
    for batch, name in itertools.product(arguments.batches, OPTIMIZERS):
        medians = {}
        for lr in RATES:
            runs = [train(name, lr, batch, arguments.epochs, seed, *data) for seed in range(arguments.seeds)]
            medians[lr] = [statistics.median(column) for column in zip(*runs)]
        best = min(RATES, key=medians.get)
        losses[name].append(medians[best])
        print(f"{batch:<7}{name:11}{best:<9.3g}{medians[best][0]:<15.3g}{medians[best][1]:.3g}", flush=True)
    if arguments.plot:
        plot(arguments.batches, losses, arguments.epochs, arguments.plot)


if __name__ == "__main__":
    main()
