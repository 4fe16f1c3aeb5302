"""Compile the kernels that real steps launch, for one architecture: `python -m tests.kernels.variants 90 pairs`.

`kernels` compiles each kernel once, `pairs` lets every two options meet in every way, and `all` is the whole matrix.
"""

import functools
import itertools
import sys

import torch

import fastopt
from bench import standin
from fastopt.core import backends
from fastopt.first_order import registry
from tests.sampling import covering

FLOAT, BF16, FP16 = DTYPES = (torch.float32, torch.bfloat16, torch.float16)
WEIGHTS = [
    {"dtype": dtype, "grad_dtype": grad_dtype, "compensate": compensate}
    for dtype, grad_dtype, compensate in itertools.product(DTYPES, DTYPES, (True, False))
    if compensate or dtype != FLOAT
]
WITH_NOISE = [  # only these formats have other kernels for a transposed weight
    dict(zip(("dtype", "grad_dtype", "compensate", "moments", "transposed"), values))
    for values in [
        (BF16, BF16, "stochastic", "8bit", False),
        (BF16, BF16, "stochastic", "float32", True),
        (BF16, BF16, True, "8bit", False),
        (BF16, BF16, True, "8bit", True),
        (FP16, FP16, "stochastic", "8bit", False),
        (FP16, FLOAT, "stochastic", "8bit", True),
        (FLOAT, FLOAT, True, "8bit", False),
    ]
]
KFACS = [fastopt.KFAC, functools.partial(fastopt.KFAC, orthogonalize=True)]
SECOND_ORDER = [fastopt.SecondOrderOptimizer, *KFACS]
MERGES = [fastopt.GradVac, fastopt.UPGrad, fastopt.MetaBalance]
TASKS = (8, 64, 1, 2, 3, 4, 5, 6, 7, 9, 17)


def model_of(dtype, grad_dtype, transposed=False):
    model = torch.nn.Linear(64, 64, bias=False, dtype=dtype)
    if transposed:
        model.weight.data = model.weight.data.T
    model.weight.grad_dtype = grad_dtype
    return model


def take_a_step(optimizer, model):
    model(torch.ones(2, 64, dtype=model.weight.dtype)).mean().backward()
    optimizer.step()


def launch_first_order(algorithm, dtype, grad_dtype, compensate=True, moments="float32", transposed=False, ema=False):
    (cls, *settings), model = algorithm, model_of(dtype, grad_dtype, transposed)
    groups = [{"params": model.parameters(), "moments": moments, "ema_decay": 0.9 if ema else None}]
    groups[0] |= {setting: (48, 16) if setting == "split_sizes" else True for setting in settings}
    take_a_step(cls(groups, backend="triton", compensate=compensate), model)


def launch_kfac(algorithm, dtype, grad_dtype, transposed, ema, **formats):
    model = model_of(dtype, grad_dtype, transposed)
    take_a_step(algorithm(model, **formats, ema_decay=0.9 if ema else None, backend="triton"), model)


def launch_second_order(algorithm, dtype, grad_dtype, compensate=True):
    model, options = model_of(dtype, grad_dtype), {"backend": "triton", "compensate": compensate}
    if algorithm is fastopt.SecondOrderOptimizer:
        options |= {"curv_type": "Cov", "curv_shapes": {"Linear": "Diag"}, "curv_kwargs": {}}
        options |= {"lars": True, "normalizing_weights": True, "kl_clip": 1.0}
    take_a_step(algorithm(model, **options), model)


def launch_merge(algorithm, dtype, tasks, calls=1):
    weight = torch.nn.Parameter(torch.ones(64, dtype=dtype))
    method = algorithm([weight], num_tasks=tasks, backend="triton")
    for _ in range(calls):  # a second one makes the totals float32
        method.backward([weight.sum() for _ in range(tasks)])
    method.merge()


def launch_a_large_merge():
    """Its partial sums are added in two stages."""
    weight = torch.nn.Parameter(torch.empty(1 << 23))
    for cls in (fastopt.GradVac, fastopt.MetaBalance):
        method = cls([weight], num_tasks=8, backend="triton")
        method.backward({0: weight.sum()})
        method.merge()


def first_order_algorithms():
    """Each class, alone and with each setting that selects other sweeps."""
    for name, cls in registry.by_algorithm().items():
        yield (cls,)
        yield from ((cls, setting) for setting in backends.module(backends.KERNELS, name).RULE.variants)
    yield fastopt.Muon, "split_sizes"
    yield fastopt.Muon, "split_sizes", "holds_still"


def matrix():
    """For each way of launching, the options of every case. The first ones need the most registers."""

    def crossed(algorithms, others):
        return [{"algorithm": algorithm} | other for other in others for algorithm in algorithms]

    plain = [each | {"moments": "float32", "transposed": False} for each in WEIGHTS]
    formats = [each | {"ema": ema} for each in WITH_NOISE + plain for ema in (True, False)]
    merges = itertools.product(TASKS, DTYPES, (1, 2))
    return {
        launch_first_order: crossed(list(first_order_algorithms()), formats),
        launch_kfac: crossed(KFACS, formats),
        launch_second_order: crossed([fastopt.SecondOrderOptimizer], WEIGHTS[::-1]),
        launch_merge: crossed(MERGES, [dict(zip(("tasks", "dtype", "calls"), each)) for each in merges]),
    }


SAMPLES = {
    "kernels": lambda cases: covering(cases, 1, lambda case: {"algorithm": case["algorithm"]}),
    "pairs": lambda cases: covering(cases, 2),
    "all": list,
}


def main(capability, sample):
    driver = standin.install(capability)
    for launch, cases in matrix().items():
        # KFAC's sweeps are made of the other classes' parts, so each value of each option is enough beside their pairs.
        for case in covering(cases, 1) if (launch, sample) == (launch_kfac, "pairs") else SAMPLES[sample](cases):
            launch(**case)
    launch_a_large_merge()

    most, spills, version = {}, [], sys.modules["triton"].__version__
    for binary in driver.binaries:
        registers, spilled = binary.resources()
        most[binary.name] = max(registers, most.get(binary.name, 0))
        # docs/kernels.md names this one, which is the solver for more than 32 tasks.
        is_known = version.startswith("3.6.") and (binary.name, registers) == ("_upgrad_weights", 255)
        if spilled and not is_known:
            spills.append(f"{binary.name} spills {spilled} bytes at {registers} registers")
    assert not spills, f"on sm_{capability}: {spills}"
    print(f"Triton {version}, sm_{capability}: {len(driver.binaries)} variants, most registers {most}")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
