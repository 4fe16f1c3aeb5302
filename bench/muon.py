"""Muon beside PyTorch's: its time on GPT-2's matrices, and counts for models too large to run."""

import dataclasses
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fastopt
from bench import models
from bench.contenders import KERNELS, REPLAYED, TORCH_MUON, Contender, Workload, new_parameters, reference
from bench.counts import count, peak_bytes
from bench.steppers import replaying, stepping
from fastopt.core import backends


class Cost(NamedTuple):
    launches: int
    waits: int
    operations: int  # floating-point ones, in matrix products
    extra_bytes: int  # at the peak, beyond the state, with any scratch that is kept between steps


@contextmanager
def _kernels_that_do_nothing() -> Iterator[None]:
    from fastopt.kernels import runtime

    with (
        mock.patch.object(backends, "choose", lambda *_: backends.Choice(backends.KERNELS, "counting")),
        mock.patch.object(runtime.Launch, "__call__", lambda *_: None),
    ):
        yield


def counted_step(cls: Any, shapes: models.Shapes, **group: Any) -> Cost:
    """What a step on bfloat16 matrices issues and allocates, on the meta device, where nothing is computed."""
    params = [nn.Parameter(torch.empty(shape, dtype=torch.bfloat16, device="meta")) for shape in shapes]
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer = cls([{"params": params, **group}])
    with _kernels_that_do_nothing():
        first_bytes, counts = peak_bytes(optimizer.step), count(optimizer.step)
        with FlopCounterMode(display=False) as flops:
            optimizer.step()
    state_bytes = sum(value.nbytes for state in optimizer.state.values() for value in state.values())
    return Cost(counts.launches, counts.reads, flops.get_total_flops(), first_bytes - state_bytes)


def with_qkv_apart(groups: list[dict[str, Any]]) -> fastopt.Muon:
    """Muon with each matrix of 3 × 1 squares cut into those, as `for_model` cuts GPT-2's `c_attn`."""
    params = [param for group in groups for param in group["params"]]
    fused = {param: min(param.shape) for param in params if max(param.shape) == 3 * min(param.shape)}
    for param, width in fused.items():
        param.grad, param.data = None, param.data.view(3 * width, width)
        param.grad = torch.empty_like(param)
    apart = {"params": list(fused), "split_sizes": [min(fused.values())] * 3}
    return fastopt.Muon([apart, {"params": [param for param in params if param not in fused]}])


def muon_steps(device: torch.device, quick: bool) -> Iterator[Workload]:
    """PyTorch's is timed only on a GPU. Its bfloat16 products take a minute on a CPU without instructions for them."""

    def workload(name: str, shapes: models.Shapes, contenders: list[Contender], **turns: int) -> Workload:
        tensors = functools.partial(new_parameters, [(24, 48)] if quick else shapes, device)
        return Workload("muon", f"{name}, float32", tensors, contenders, **turns)

    uncompiled = [reference("Muon", stepping(fastopt.Muon, backend="reference"), device)]
    if device.type != "cuda":
        yield workload("The matrices of one block of GPT-2", models.gpt2_matrices()[:4], uncompiled, passes=3)
        return
    eager = [
        Contender("Muon", TORCH_MUON, stepping(torch.optim.Muon)),
        Contender("Muon", KERNELS, stepping(fastopt.Muon, backend="triton")),
    ]
    replayed = [  # in which PyTorch's many launches cost it nothing. It would read a tensor rate on the host
        Contender("Muon", TORCH_MUON + REPLAYED, replaying(torch.optim.Muon, lr=1e-3), visible=False),
        Contender("Muon", KERNELS + REPLAYED, replaying(fastopt.Muon, backend="triton"), visible=False),
    ]
    yield workload("GPT-2's matrices", models.MATRICES["GPT-2"], uncompiled + eager + replayed, burst=5)
    for pair in (eager, replayed):  # so that only two states are in memory together
        yield workload(
            "Llama-3.2-1B's matrices", models.MATRICES["Llama-3.2-1B"], list(map(dataclasses.replace, pair)), burst=2
        )


def counts() -> dict[str, dict[str, dict[str, int]]]:
    """For each model's matrices, and each of the two classes."""
    classes = {KERNELS: fastopt.Muon, TORCH_MUON: torch.optim.Muon}
    rows = {model: (classes, shapes) for model, shapes in models.MATRICES.items()}
    rows["GPT-2, with Q, K and V apart"] = (classes | {KERNELS: with_qkv_apart}, models.MATRICES["GPT-2"])
    return {
        model: {name: counted_step(cls, shapes)._asdict() for name, cls in own.items()}
        for model, (own, shapes) in rows.items()
    }
