"""AdamW on bfloat16 weights in each format, beside PyTorch's fused step and bitsandbytes' 8-bit one."""

import functools

import torch

import fastopt
from bench import models
from bench.contenders import (
    BFLOAT16_STEPS,
    KERNELS,
    REFERENCE,
    YARDSTICK,
    Contender,
    Workload,
    compiled_contenders,
    elements,
    new_parameters,
)
from bench.steppers import stepping


def bfloat16_steps(device: torch.device, name: str, shapes: models.Shapes) -> Workload:
    on_gpu, contenders = device.type == "cuda", []
    for algorithm, (options, traffic) in BFLOAT16_STEPS.items():
        build, moved = functools.partial(stepping, fastopt.AdamW, **options), traffic * elements(shapes)
        if on_gpu:
            contenders.append(Contender(algorithm, KERNELS, build(backend="triton"), bytes_moved=moved))
        contenders += compiled_contenders(algorithm, build(backend="compiled"), device, moved)
        contenders.append(Contender(algorithm, REFERENCE, build(backend="reference"), brief=True))
    contenders.append(Contender("AdamW", YARDSTICK, stepping("torch.optim.AdamW", fused=True)))
    contenders.append(Contender("AdamW, 8-bit", "bitsandbytes", stepping("bitsandbytes.optim.AdamW8bit"), turns=3))
    tensors = functools.partial(new_parameters, shapes, device, torch.bfloat16)
    return Workload(
        "bfloat16", f"{name}, bfloat16", tensors, contenders, passes=10, burst=10 if on_gpu else 1, counted=False
    )
