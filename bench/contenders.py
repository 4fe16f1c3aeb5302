"""What a workload is: contenders that take turns on the same tensors."""

import importlib
import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

import fastopt
from bench import models
from fastopt.first_order import registry

KERNELS, REFERENCE, YARDSTICK = "fastopt kernels", "fastopt reference", "torch.optim fused"
COMPILED, AVX2 = "fastopt compiled", "fastopt compiled for AVX2"
FUSED_FALLBACK, SEPARATE_CALLS = "fastopt, through PyTorch's fused step", "PyTorch's separate calls"
BACKENDS = {KERNELS: "triton", COMPILED: "compiled", REFERENCE: "reference"}
REPLAYED = ", graph replay"
ITS_PYTHON = ", Python only"
LEFT_OUT = "left out, as the run's time was up"
TORCH_MUON = "torch.optim.Muon"
ALGORITHMS = {  # Muon, whose time is that of its products, has a suite of its own
    "LAMB" if cls is fastopt.Lamb else cls.__name__: cls
    for cls in registry.by_algorithm().values()
    if cls._algorithm.elementwise
}
BYTES_PER_ELEMENT = {  # at float32 and at bf16 with its remainder; RangerLars's is the mean of five steps
    "AdamW": (28, 26),
    "LAMB": (44, 40),
    "RAdam": (28, 26),
    "RangerLars": (41.6, 39.6),
}
SMALLER = {  # each format's options, and its bytes moved for a bf16 element
    "8-bit": ({"moments": "8bit"}, {"AdamW": 14.5, "LAMB": 22.75, "RAdam": 14.5, "RangerLars": 22.35}),
    "8-bit, stochastic": ({"moments": "8bit", "compensate": "stochastic"}, {"AdamW": 10.5, "LAMB": 16.75}),
}
WHOLE_STEPS = {  # the options of each, and its bytes moved for a float32 element
    "AdamW, clipped": ({"max_grad_norm": 1.0}, 32),
    "AdamW, clipped and averaged": ({"max_grad_norm": 1.0, "ema_decay": 0.999}, 40),
}
BFLOAT16_STEPS = {  # the same for a bfloat16 element
    "AdamW": ({}, 26),
    "AdamW, stochastic": ({"compensate": "stochastic"}, 22),
    "AdamW, 8-bit": ({"moments": "8bit"}, 14.5),
}
SECOND_ORDER = "fastopt.SecondOrderOptimizer"
STEP_KINDS = {"plain step": (False, False), "capturing step": (True, False), "inverting step": (True, True)}
ONE_GROUP, A_GROUP_EACH = "one group", "a group each"
SOME_MISSING, ONE_REPLACED = "a random tenth without a gradient", "one `.data` replaced"


class Runner(NamedTuple):
    run: Callable[[], object]
    prepare: Callable[[], object] | None = None  # before each run, and not timed
    warm: bool = False  # whether another contender's warm-up has served it too
    optimizer: Any = None  # whose memory is to be measured
    context: Callable[[], AbstractContextManager] = nullcontext  # around each turn, and not timed


@dataclass
class Contender:
    algorithm: str
    name: str
    build: Callable[[Any], Runner]  # given the workload's tensors
    timed: bool = True  # False where only its launches can be counted
    bytes_moved: float | None = None
    turns: int | None = None  # fewer than its workload's, where one takes long
    visible: bool = True  # False where it launches kernels that cannot be counted from Python
    brief: bool = False  # one timed call, and no counts


@dataclass
class Workload:
    suite: str
    name: str
    tensors: Callable[[], Any]
    contenders: list[Contender]
    passes: int = 5  # each contender's turns
    rounds: int = 1  # in a turn
    burst: int = 1  # calls in a round
    counted: bool = True
    late: bool = False  # slow to compile, and so run after all others
    facts: dict[str, Any] = field(default_factory=dict)


def reference(algorithm: str, build: Callable[[Any], Runner], device: torch.device) -> Contender:
    """On a GPU it is thousands of launches a step, and only there to show what the kernels save."""
    return Contender(algorithm, REFERENCE, build, brief=device.type == "cuda")


def compiled_contenders(
    algorithm: str, build: Callable[[Any], Runner], device: torch.device, moved: float | None
) -> list[Contender]:
    """On a CPU, the compiled reference. If that CPU has AVX-512, also as it is compiled for one that does not."""

    def without_avx512(tensors: Any) -> Runner:
        with mock.patch.dict(os.environ, CC=f"{os.environ.get('CC') or 'cc'} -mno-avx512f"):
            runner = build(tensors)
            if runner.prepare:
                runner.prepare()
            runner.run()
        return runner

    builds = {COMPILED: build} | ({AVX2: without_avx512} if torch.backends.cpu.get_cpu_capability() == "AVX512" else {})
    contenders = [Contender(algorithm, *each, bytes_moved=moved, visible=False) for each in builds.items()]
    return contenders if device.type == "cpu" else []


def new_parameters(shapes: models.Shapes, device: torch.device, dtype=torch.float32) -> list[nn.Parameter]:
    params = [nn.Parameter(0.1 * torch.randn(shape, device=device, dtype=dtype)) for shape in shapes]
    for param in params:
        param.grad = 0.01 * torch.randn_like(param)
    return params


def load(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def elements(shapes: models.Shapes) -> int:
    return sum(map(math.prod, shapes))


def image_batch(batch: int, width: int, device: torch.device) -> dict[str, Any]:
    images, labels = torch.randn(batch, 3, 32, 32, device=device), torch.randint(10, (batch,), device=device)
    return {"images": images, "labels": labels, "width": width}
