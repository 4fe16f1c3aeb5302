"""AdamW, Muon, KFAC and KFAC with `orthogonalize=True`, each with its defaults, on seven tiny models.

All get the same steps, schedule, clipping and seeds, no weight decay, and the best of the same rates. They take turns
on one thread, so that a busy machine slows all alike. Run: python -m examples.kfac --plot kfac.png
"""

import argparse
import itertools
import math
import time

import torch
from matplotlib.figure import Figure

import fastopt
from examples.kfac_tasks import TASKS

OPTIMIZERS = {
    "AdamW": lambda model, lr: torch.optim.AdamW(model.parameters(), lr, (0.9, 0.95), weight_decay=0, fused=True),
    "Muon": lambda model, lr: fastopt.Muon.for_model(model, lr, weight_decay=0),
    "KFAC": lambda model, lr: fastopt.KFAC(model, lr, weight_decay=0),
    "orthogonal KFAC": lambda model, lr: fastopt.KFAC(model, lr, weight_decay=0, orthogonalize=True),
}
CHECKS, HELD_OUT, WARM_UP = 10, 256, 20


def train(task, name, lr, steps, seed):
    """The step, the seconds and the held-out loss at each check. Checks are not timed."""
    torch.manual_seed(seed)
    model, data, loss_of = task.build()
    data = data[torch.randperm(len(data), generator=torch.Generator().manual_seed(0))]
    held_out, data, draw = data[:HELD_OUT], data[HELD_OUT:], torch.Generator().manual_seed(seed)
    start, seconds, curve = time.process_time(), 0.0, []
    optimizer = OPTIMIZERS[name](model, lr)
    for step in range(1, steps + 1):
        for group in optimizer.param_groups:
            group["lr"] = lr * min(step / WARM_UP, 1) * min(1, 2 * (steps - step + 1) / steps)
        optimizer.zero_grad()
        loss_of(data[torch.randint(len(data), (task.batch,), generator=draw)]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step * CHECKS % steps < CHECKS:
            seconds += time.process_time() - start
            with torch.no_grad():
                curve.append([step, seconds, loss_of(held_out).nan_to_num(math.inf).item()])
            start = time.process_time()
    return torch.tensor(curve)


def compare(task, seeds, share):
    """Each optimizer's best rate, and its median curve there. Time does not depend on the rate, so all runs count."""
    runs = {name: {lr: [] for lr in task.rates} for name in OPTIMIZERS}
    for lr, seed, name in itertools.product(task.rates, range(seeds), OPTIMIZERS):
        runs[name][lr].append(train(task, name, lr, math.ceil(share * task.steps), seed))
    best = {}
    for name, by_rate in runs.items():
        curves = torch.stack([torch.stack(each) for each in by_rate.values()])  # [rate, seed, check, column]
        medians = curves.median(1).values
        choice = medians[:, -1, 2].argmin()
        medians[choice, :, 1] = curves[..., 1].flatten(0, 1).median(0).values
        best[name] = task.rates[choice], medians[choice]
    return best


def plot(results, path):
    figure = Figure(figsize=(3.2 * len(results), 5), layout="constrained")
    for column, (title, best) in zip(figure.subplots(2, len(results), squeeze=False).T, results.items()):
        for index, (axes, unit) in enumerate(zip(column, ("steps", "seconds on one CPU thread"))):
            for name, (_, curve) in best.items():
                axes.plot(curve[:, index], curve[:, 2], ".-", label=name)
            axes.set(xlabel=unit, ylabel="held-out loss", xlim=(0, None), yscale="log")
            axes.grid(alpha=0.3)
        column[0].set_title(title)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(OPTIMIZERS), frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--share", type=float, default=1.0, help="take only this share of the steps")
    parser.add_argument("--plot", help="where to save the plot")
    arguments, results = parser.parse_args(), {}
    torch.set_num_threads(1)
    print(f"Median of {arguments.seeds} seeds\ntask         optimizer        best lr  steps  held-out loss  seconds")
    for title in arguments.tasks:
        results[title] = compare(TASKS[title], arguments.seeds, arguments.share)
        for name, (lr, curve) in results[title].items():
            steps, seconds, loss = curve[-1].tolist()
            edge = "  (the rate is at the edge)" * (lr not in TASKS[title].rates[1:-1])
            print(f"{title:13}{name:17}{lr:<9}{steps:<7.0f}{loss:<15.4g}{seconds:.2f}{edge}", flush=True)
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
