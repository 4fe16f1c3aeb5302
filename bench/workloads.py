"""The workloads of the first-order classes, and the choice of suites."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import fastopt
from bench import models
from bench.bfloat16 import bfloat16_steps
from bench.contenders import (
    A_GROUP_EACH,
    ALGORITHMS,
    BACKENDS,
    BYTES_PER_ELEMENT,
    COMPILED,
    FUSED_FALLBACK,
    ITS_PYTHON,
    KERNELS,
    ONE_GROUP,
    ONE_REPLACED,
    REFERENCE,
    REPLAYED,
    SMALLER,
    SOME_MISSING,
    YARDSTICK,
    Contender,
    Runner,
    Workload,
    compiled_contenders,
    elements,
    new_parameters,
    reference,
)
from bench.merges import merges, merging, sparse_merges, task_gradients, task_memory, torchjd
from bench.muon import muon_steps
from bench.steppers import changing, compiled, python_of_fused_adamw, replaying, stepping
from bench.training import small_network_steps, training_memory, training_steps
from bench.whole_step import whole_steps, whole_steps_on_the_host

OVERVIEW = "overview"  # a workload or a few from each of five suites


def _ours(algorithm: str, name: str) -> Callable[[Any], Runner]:
    return stepping(ALGORITHMS[algorithm], backend=BACKENDS[name])


def _peers(algorithm: str, on_gpu: bool) -> Iterator[Contender]:
    if algorithm == "LAMB":
        yield Contender(algorithm, "timm foreach", stepping("timm.optim.Lamb", foreach=True))
        yield Contender(algorithm, "timm loop", stepping("timm.optim.Lamb", foreach=False))
        if on_gpu:
            yield Contender(algorithm, "apex", stepping("apex.optimizers.FusedLAMB"), visible=False)
    elif algorithm in ("RAdam", "AdamW"):
        path = f"torch.optim.{algorithm}"
        if algorithm == "AdamW":
            yield Contender(algorithm, YARDSTICK, stepping(path, fused=True))
            if on_gpu:
                yield Contender(
                    algorithm, YARDSTICK + REPLAYED, replaying(path, fused=True, capturable=True), visible=False
                )
        yield Contender(algorithm, "torch.optim foreach", stepping(path, foreach=True))
        yield Contender(algorithm, "torch.optim loop", stepping(path, foreach=False))
        # Left to choose, optimi takes its loop for `nn.Parameter`s.
        yield Contender(algorithm, "optimi", stepping(f"optimi.{algorithm}", triton=on_gpu), visible=not on_gpu)


def steps(device: torch.device, sizes: dict[str, models.Shapes], dtypes: list[torch.dtype]) -> Iterator[Workload]:
    on_gpu = device.type == "cuda"
    # A family at a time, so that few optimizers' states are in memory together.
    with_norms = [name for name, cls in ALGORITHMS.items() if cls._algorithm.needs_norms]
    families = [with_norms, *([name] for name in ALGORITHMS if name not in with_norms)]
    for (model, shapes), dtype, family in itertools.product(sizes.items(), dtypes, families):
        contenders = []
        for algorithm in family:
            contenders.append(Contender(algorithm, KERNELS, _ours(algorithm, KERNELS), timed=on_gpu))
            known = BYTES_PER_ELEMENT.get(algorithm)
            moved = known and elements(shapes) * known[dtype != torch.float32]
            if on_gpu:
                build = replaying(ALGORITHMS[algorithm], backend="triton")
                contenders.append(Contender(algorithm, KERNELS + REPLAYED, build, bytes_moved=moved, visible=False))
            contenders += compiled_contenders(algorithm, _ours(algorithm, COMPILED), device, moved)
            contenders.append(reference(algorithm, _ours(algorithm, REFERENCE), device))
            if algorithm == "AdamW" and not on_gpu:
                contenders.append(Contender(algorithm, FUSED_FALLBACK, stepping(fastopt.AdamW), bytes_moved=moved))
            contenders += _peers(algorithm, on_gpu)
        name, slow = f"{model}, {str(dtype).removeprefix('torch.')}", model == "GPT-2" and not on_gpu
        burst = 10 if on_gpu else 1 if slow else 5  # five steps hold one of Lookahead's
        tensors = functools.partial(new_parameters, shapes, device, dtype)
        yield Workload("step", name, tensors, contenders, burst=burst)


def steps_that_build_slowly(device: torch.device, shapes: models.Shapes) -> Iterator[Workload]:
    contenders = [
        Contender("AdamW", "torch.optim compiled", compiled("torch.optim.AdamW"), visible=False),
        Contender("RAdam", "torch.optim compiled", compiled("torch.optim.RAdam"), visible=False),
        Contender("LAMB", "DeepSpeed", stepping("deepspeed.ops.lamb.FusedLamb", weight_decay=0.01), visible=False),
    ]
    for contender in contenders if device.type == "cuda" else ():
        tensors = functools.partial(new_parameters, shapes, device)
        yield Workload("step", "GPT-2, float32", tensors, [contender], burst=10, late=True)


def small_states(device: torch.device, name: str, shapes: models.Shapes) -> Iterator[Workload]:
    """Steps of bf16 weights with 8-bit moments, and the memory that each optimizer keeps."""
    on_gpu, tensors = device.type == "cuda", functools.partial(new_parameters, shapes, device, torch.bfloat16)
    facts = {"parameters": elements(shapes)}
    peers = {
        "AdamW": [("AdamW", YARDSTICK, stepping("torch.optim.AdamW", fused=True))],
        "LAMB": [("LAMB", "timm foreach", stepping("timm.optim.Lamb", foreach=True))],
    }
    peers["AdamW"].append(("AdamW, 8-bit", "bitsandbytes", stepping("bitsandbytes.optim.AdamW8bit")))
    peers["LAMB"].append(("LAMB, 8-bit", "bitsandbytes", stepping("bitsandbytes.optim.LAMB8bit")))
    for algorithm, cls in ALGORITHMS.items():
        name_of_ours = KERNELS if on_gpu else COMPILED
        contenders = [Contender(algorithm, name_of_ours, _ours(algorithm, name_of_ours))]
        for suffix, (options, traffic) in SMALLER.items():
            if algorithm in traffic:
                label, moved = f"{algorithm}, {suffix}", traffic[algorithm] * facts["parameters"]
                contenders.append(Contender(label, KERNELS, stepping(cls, **options, backend="triton"), timed=on_gpu))
                if on_gpu:
                    build = replaying(cls, **options, backend="triton")
                    contenders.append(Contender(label, KERNELS + REPLAYED, build, bytes_moved=moved, visible=False))
                else:
                    contenders.append(Contender(label, COMPILED, stepping(cls, **options, backend="compiled")))
        contenders += [Contender(*peer, visible=peer[1] != "bitsandbytes") for peer in peers.get(algorithm, ())]
        yield Workload("8-bit", name, tensors, contenders, passes=3, burst=10 if on_gpu else 1, facts=facts)
    torchao = [
        Contender(label, "torchao, compiled", stepping("torchao.optim.AdamW8bit", **options), visible=False)
        for label, options in (("AdamW, 8-bit", {}), ("AdamW, 8-bit, stochastic", {"bf16_stochastic_round": True}))
    ]
    yield Workload("8-bit", name, tensors, torchao, passes=3, burst=10 if on_gpu else 1, late=True, facts=facts)


def model_sizes(device: torch.device, shapes: models.Shapes) -> Iterator[Workload]:
    name = KERNELS if device.type == "cuda" else COMPILED
    for divisor in (100, 10, 1):
        scaled = [(max(1, math.prod(shape) // divisor),) for shape in shapes]
        contenders = [Contender(algorithm, name, _ours(algorithm, name)) for algorithm in ALGORITHMS]
        contenders += [next(_peers(algorithm, False)) for algorithm in ("AdamW", "LAMB", "RAdam")]
        tensors, facts = functools.partial(new_parameters, scaled, device), {"elements": elements(scaled)}
        yield Workload("size", f"{facts['elements']:,} elements", tensors, contenders, facts=facts)


def host_times(device: torch.device, counts: tuple[int, ...]) -> Iterator[Workload]:
    """On one-element tensors, where nothing but the host's work is left."""
    cases = [*itertools.product(counts, (ONE_GROUP, A_GROUP_EACH)), (400, SOME_MISSING), (400, ONE_REPLACED)]
    for count, change in cases:
        contenders = [
            Contender(name, KERNELS, changing(cls, change, backend="triton")) for name, cls in ALGORITHMS.items()
        ]
        contenders.append(Contender("AdamW", YARDSTICK, changing("torch.optim.AdamW", change, fused=True)))
        if device.type == "cpu":
            contenders.append(Contender("AdamW", YARDSTICK + ITS_PYTHON, python_of_fused_adamw(change)))
        tensors, facts = functools.partial(new_parameters, [(1,)] * count, device), {"tensors": count, "change": change}
        rounds = max(5, 3000 // count)
        yield Workload(
            "host", f"{count:,} tensors, {change}", tensors, contenders, passes=15, rounds=rounds, facts=facts
        )
    for suffix, unreached in (("", 0.0), (", each missing a random tenth", 0.1)):
        contenders = [
            Contender(name, KERNELS, merging(name, KERNELS, unreached)) for name in ("GradVac", "MetaBalance")
        ]
        contenders.append(Contender("GradVac", "TorchJD", functools.partial(torchjd, "GradVac")))
        tensors = functools.partial(task_gradients, [(1,)] * 161, 4, device)
        yield Workload("host", f"161 tensors, 4 tasks{suffix}", tensors, contenders, passes=15, rounds=20)


def tunings(device: torch.device, sizes: dict[str, models.Shapes]) -> Iterator[Workload]:
    from fastopt.kernels.tuning import TUNING

    def tensors_and_state(shapes: models.Shapes) -> tuple[list[nn.Parameter], dict]:
        return new_parameters(shapes, device), {}

    def tuned(algorithm: str, warps: int, chunk: int, shared: tuple[list[nn.Parameter], dict]) -> Runner:
        (params, states), before = shared, vars(TUNING).copy()

        def with_shared_state(*arguments: Any, **options: Any) -> torch.optim.Optimizer:
            """A dozen copies of GPT-2's would not fit a small GPU."""
            optimizer = ALGORITHMS[algorithm](*arguments, **options)
            optimizer.state.update({param: states.setdefault(param, {}) for param in params})
            return optimizer

        vars(TUNING).update(warps=warps, min_chunk=chunk, max_programs=2**30)
        try:
            # Its tables keep the constants that they were made with.
            return (replaying if device.type == "cuda" else stepping)(with_shared_state, backend="triton")(params)
        finally:
            vars(TUNING).update(before)

    for (model, shapes), algorithm in itertools.product(sizes.items(), ("LAMB", "AdamW")):
        contenders = [
            Contender(algorithm, f"warps={warps}, chunk={chunk}", functools.partial(tuned, algorithm, warps, chunk))
            for warps, chunk in itertools.product((2, 4, 8), (2048, 4096, 8192, 32768))
        ]
        tensors = functools.partial(tensors_and_state, shapes)
        yield Workload("tune", f"{model}, {algorithm}", tensors, contenders, burst=10, counted=False)


def _model_for_8_bits(device: torch.device, quick: bool) -> tuple[str, models.Shapes]:
    if quick or device.type == "cuda":
        return "GPT-2, bfloat16", [(64, 64)] if quick else models.gpt2()
    return "One block of GPT-2, bfloat16", models.gpt2()[2:14]


def select(device: torch.device, suites: list[str], quick: bool) -> list[Workload]:
    """With `quick`, everything is tiny: that exercises the code and measures nothing."""
    sizes = {name: [(40, 30), (7,)] if quick else shapes() for name, shapes in models.MODELS.items()}
    resnet, small_network = sizes["ResNet-50"], (2, 4) if quick else (16, 32)
    dtypes = [torch.float32, torch.bfloat16] if device.type == "cuda" else [torch.float32]
    chosen = {"GPT-2": sizes["GPT-2"]} if device.type == "cuda" else sizes
    available = {
        OVERVIEW: itertools.chain(
            steps(device, {"ResNet-50": resnet}, [torch.float32]),
            whole_steps(device, "ResNet-50", resnet),
            [bfloat16_steps(device, "ResNet-50", resnet)],
            merges(device, resnet, (4,)),
            small_network_steps(device, *small_network),
        ),
        "step": itertools.chain(steps(device, sizes, dtypes), steps_that_build_slowly(device, sizes["GPT-2"])),
        "whole": itertools.chain(
            *(whole_steps(device, *model) for model in chosen.items()), [whole_steps_on_the_host(device)]
        ),
        "bfloat16": (bfloat16_steps(device, *model) for model in chosen.items()),
        "muon": muon_steps(device, quick),
        "host": host_times(device, (161,) if quick else (16, 161, 1610)),
        "8-bit": small_states(device, *_model_for_8_bits(device, quick)),
        "size": model_sizes(device, resnet),
        "merge": merges(device, resnet, (4,) if quick else (2, 4, 8)),
        "sparse": sparse_merges(device, 100 if quick else 300_000),
        "tasks": task_memory(device, *((2, 2) if quick else (16, 64))),
        "curvature": small_network_steps(device, *small_network),
        "training": training_steps(device, *((2, 4) if quick else (64, 128))),
        "memory": training_memory(device, *((2, 2) if quick else (16, 16))),
        "tune": tunings(device, sizes),
    }
    workloads = sorted((each for suite in suites for each in available[suite]), key=lambda workload: workload.late)
    for workload in workloads if quick else ():
        workload.passes, workload.rounds, workload.burst = 2, 1, min(workload.burst, 2)
    return workloads
