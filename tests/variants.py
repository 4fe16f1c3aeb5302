"""Compile the kernels that real steps launch, for one architecture: `python -m tests.variants 90 [--all]`."""

import itertools
import sys

import torch

import fastopt
from bench import standin

FLOAT, BF16, FP16 = DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def model_of(dtype, grad_dtype):
    model = torch.nn.Linear(4, 4, bias=False, dtype=dtype)
    model.weight.grad_dtype = grad_dtype
    return model


def backward(model):
    model.zero_grad()
    model(torch.ones(2, 4, dtype=model.weight.dtype)).mean().backward()


def launch_steps(dtype, grad_dtype, compensate, second_order):
    model, options = model_of(dtype, grad_dtype), {"backend": "triton", "compensate": compensate}
    optimizers = [cls(model.parameters(), **options) for cls in (fastopt.Lamb, fastopt.RAdam, fastopt.RangerLars)]
    if second_order:
        options |= {"lars": True, "normalizing_weights": True, "kl_clip": 1.0}
        optimizers.append(fastopt.SecondOrderOptimizer(model, "Cov", {"Linear": "Diag"}, {}, **options))
    for optimizer in optimizers:
        backward(model)
        optimizer.step()


def launch_merges(dtype, tasks, calls):
    weight = model_of(dtype, dtype).weight
    vaccine = fastopt.GradVac(torch.optim.SGD([weight]), tasks, backend="triton")
    for method in (vaccine, fastopt.MetaBalance([weight], backend="triton")):
        for _ in range(calls):
            method.backward([weight.sum() for _ in range(tasks)])
        method.merge()


def main(capability, everything):
    driver = standin.install(capability)
    steps = [(FLOAT, FLOAT, True), (BF16, BF16, True), (FP16, FLOAT, True)]
    merges = [(FLOAT, 2, 1), (BF16, 8, 1), (FLOAT, 64, 1)]
    if everything:
        steps = itertools.product(DTYPES, DTYPES, (True, False))
        merges = itertools.product(DTYPES, (1, 2, 3, 4, 5, 6, 7, 8, 9, 17, 64), (1, 2))
    for dtype, grad_dtype, compensate in steps:
        launch_steps(dtype, grad_dtype, compensate, everything or dtype == BF16)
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
