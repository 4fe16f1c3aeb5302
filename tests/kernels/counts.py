"""Count what the streaming loops of one family cost: `python -m tests.kernels.counts 90 first-order`.

The others are 8-bit, average, second-order, and merges, which numbers of tasks may follow. It prints a line of JSON for
each loop. These are counts from the machine code, and not times.
"""

import itertools
import json
import sys

import fastopt
from bench import standin
from fastopt.first_order import registry
from tests.kernels import variants
from tests.simulators import sasscost

PER_TENSOR_KERNELS = ("_probe", "prepare_scalars", "_add_partials")
FORMATS = {variants.FLOAT: [("float32", True)], variants.BF16: [("float32", True), ("8bit", "stochastic")]}


def launches(family, task_counts):
    """Launch each variant in turn, and then yield what describes it."""
    first_order = [(cls,) for cls in registry.by_algorithm().values()]
    for dtype in (variants.FLOAT, variants.BF16):
        for tasks in task_counts if family == "merges" else [None]:
            if family == "merges":
                for algorithm in (fastopt.GradVac, fastopt.MetaBalance):  # UPGrad has GradVac's sweeps
                    variants.launch_merge(algorithm, dtype, tasks)
            elif family == "8-bit":
                for algorithm, compensate in itertools.product(first_order, (True, "stochastic")):
                    variants.launch_first_order(algorithm, dtype, dtype, compensate, "8bit")
            elif family == "average":
                for algorithm, (moments, compensate) in itertools.product(first_order, FORMATS[dtype]):
                    variants.launch_first_order(algorithm, dtype, dtype, compensate, moments, ema=True)
            elif family == "second-order":
                for algorithm in variants.SECOND_ORDER:
                    variants.launch_second_order(algorithm, dtype, dtype)
            else:
                for algorithm in first_order:
                    variants.launch_first_order(algorithm, dtype, dtype)
            yield {"itemsize": dtype.itemsize, "tasks": tasks}


def counts_of(loop):
    names = ("registers", "spilled", "read", "written", "rounds", "depth", "calls", "table_loads", "half_sectors")
    return {name: getattr(loop, name) for name in names} | {
        "barriers": loop.pipes.get("barrier", 0),
        "float64": loop.pipes.get("fp64", 0) + loop.pipes.get("f2f64", 0),
        "per_byte": round(loop.per_byte(), 3),
        "shortest_access": min(op.size for op in loop.body if op.size),
    }


def main(capability, family, task_counts):
    driver = standin.install(capability)
    for facts in launches(family, task_counts):
        for binary in driver.binaries:
            if binary.name not in PER_TENSOR_KERNELS and not binary.name.endswith("_weights"):
                (wide,), narrow = (sasscost.analyse(binary.cubin, narrow) for narrow in (False, True))
                misaligned = {"misaligned_rounds": max(loop.rounds for loop in narrow)}
                print(json.dumps({"kernel": binary.name} | facts | counts_of(wide) | misaligned))
        driver.binaries.clear()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], list(map(int, sys.argv[3:])) or range(2, 9))
