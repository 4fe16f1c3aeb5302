"""The steps and the time that K-FAC, SGD and Adam need to reach a training loss, each at its best rate.

One process:    python -m examples.kfac
Several ranks:  torchrun --standalone --nproc-per-node 2 -m examples.kfac
"""

import argparse
import itertools
import math
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch.nn import functional as F

import fastopt
from examples import digits

RATES = {"SGD": (0.05, 0.1, 0.2, 0.4), "Adam": (0.01, 0.02, 0.04, 0.08), "K-FAC": (0.015, 0.03, 0.06, 0.12)}
BATCH = 128  # over all ranks


def build(name, model, lr):
    """The model to call, and its optimizer."""
    if name == "K-FAC":
        cls = fastopt.DistributedSecondOrderOptimizer if dist.is_initialized() else fastopt.SecondOrderOptimizer
        shapes, curvature = {"Conv2d": "Kron", "Linear": "Kron"}, {"damping": 0.003, "ema_decay": 0.3}
        options = {"momentum": 0.7, "kl_clip": 0.01, "curvature_interval": 2, "inverse_interval": 4}
        return model, cls(model, "Fisher", shapes, curvature, lr=lr, **options)
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    params = model.parameters()
    return model, torch.optim.SGD(params, lr, momentum=0.9) if name == "SGD" else torch.optim.Adam(params, lr)


def run(name, lr, seed, images, labels, target, limit):
    """The steps and the seconds until the whole training set's loss is below the target. Checks are not timed."""
    network = digits.convnet(seed)
    model, optimizer = build(name, network, lr)
    seconds = 0.0
    for step, rows in enumerate(itertools.islice(digits.batches(BATCH, seed), limit), 1):
        if dist.is_initialized():
            rows = rows.chunk(dist.get_world_size())[dist.get_rank()]
        start = time.perf_counter()
        if name == "K-FAC":
            optimizer.step(fastopt.get_closure_for_fisher(optimizer, model, images[rows], labels[rows], "mc"))
        else:
            optimizer.zero_grad()
            F.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
        seconds += time.perf_counter() - start
        with torch.no_grad():
            if F.cross_entropy(network(images), labels) < target:
                return step, seconds
    return math.inf, math.inf


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loss", type=float, default=0.02)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--limit", type=int, default=400, help="steps after which a run is given up")
    arguments, (training, _) = parser.parse_args(), digits.load()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    lines = [f"To a loss of {arguments.loss}, median of {arguments.seeds} seeds", "optimizer  best lr  steps  seconds"]
    for name, rates in RATES.items():
        medians = {}
        for lr in rates:
            runs = [run(name, lr, seed, *training, arguments.loss, arguments.limit) for seed in range(arguments.seeds)]
            medians[lr] = [statistics.median(column) for column in zip(*runs)]
        best = min(rates, key=lambda lr: medians[lr][0])
        lines.append(f"{name:11}{best:<9}{medians[best][0]:<7}{medians[best][1]:.2f}")
    if not dist.is_initialized() or dist.get_rank() == 0:
        print("\n".join(lines))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
