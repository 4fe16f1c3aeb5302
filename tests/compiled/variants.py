"""Compile the kernels that real steps launch, for one architecture: `python -m tests.compiled.variants 90 [--all]`."""

import itertools
import sys

import torch

import fastopt
from bench import standin
from fastopt.core import backends
from fastopt.first_order import registry

FLOAT, BF16, FP16 = DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def model_of(dtype, grad_dtype, transposed=False):
    model = torch.nn.Linear(64, 64, bias=False, dtype=dtype)
    if transposed:
        model.weight.data = model.weight.data.T
    model.weight.grad_dtype = grad_dtype
    return model


def take_a_step(optimizer, model):
    model.zero_grad()
    model(torch.ones(2, 64, dtype=model.weight.dtype)).mean().backward()
    optimizer.step()


def launch_first_order(dtype, grad_dtype, compensate=True, variants=True, moments="float32", transposed=False):
    for name, cls in registry.by_algorithm().items():
        settings = backends.module(backends.KERNELS, name).RULE.variants if variants else ()
        for options in ({}, *({setting: True} for setting in settings)):
            model = model_of(dtype, grad_dtype, transposed)
            groups = [{"params": model.parameters(), "moments": moments}]
            take_a_step(cls(groups, **options, backend="triton", compensate=compensate), model)


def launch_second_order(dtype, grad_dtype, compensate=True):
    model = model_of(dtype, grad_dtype)
    options = {"lars": True, "normalizing_weights": True, "kl_clip": 1.0, "backend": "triton", "compensate": compensate}
    take_a_step(fastopt.SecondOrderOptimizer(model, "Cov", {"Linear": "Diag"}, {}, **options), model)
    take_a_step(fastopt.KFAC(model, backend="triton", compensate=compensate), model)


def launch_merges(dtype, tasks, calls=1):
    weight = model_of(dtype, dtype).weight
    for cls in (fastopt.GradVac, fastopt.UPGrad, fastopt.MetaBalance):
        method = cls([weight], num_tasks=tasks, backend="triton")
        for _ in range(calls):
            method.backward([weight.sum() for _ in range(tasks)])
        method.merge()


def main(capability, everything):
    driver = standin.install(capability)
    steps = [(FLOAT, FLOAT, True), (BF16, BF16, True), (FP16, FLOAT, True)]
    merges = [(FLOAT, 2, 1), (BF16, 8, 1), (FLOAT, 64, 1)]
    small = [(BF16, "stochastic", "8bit", False)]
    if everything:
        small = [(FLOAT, True, "8bit", False), (BF16, True, "8bit", True), (FP16, "stochastic", "8bit", False)]
        small += [
            (BF16, True, "8bit", False),
            (BF16, "stochastic", "8bit", False),
            (BF16, "stochastic", "float32", True),
        ]
        steps = [each for each in itertools.product(DTYPES, DTYPES, (True, False)) if each[0] != FLOAT or each[2]]
        merges = itertools.product(DTYPES, (1, 2, 3, 4, 5, 6, 7, 8, 9, 17, 64), (1, 2))
    for dtype, grad_dtype, compensate in steps:
        launch_first_order(dtype, grad_dtype, compensate, variants=everything or dtype == BF16)
        if everything or dtype == BF16:
            launch_second_order(dtype, grad_dtype, compensate)
    for dtype, compensate, moments, transposed in small:
        launch_first_order(dtype, dtype, compensate, everything, moments, transposed)
    for arguments in merges:
        launch_merges(*arguments)

    most, spills = {}, []
    for binary in driver.binaries:
        registers, spilled = binary.resources()
        spills += [f"{binary.name} spills {spilled} bytes at {registers} registers"] * bool(spilled)
        most[binary.name] = max(registers, most.get(binary.name, 0))
    assert not spills, f"on sm_{capability}: {spills}"
    print(f"sm_{capability}: {len(driver.binaries)} variants, no spills, most registers {most}")


if __name__ == "__main__":
    main(int(sys.argv[1]), "--all" in sys.argv)
