"""The workloads of the second-order classes, which are whole training steps."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import fastopt
from bench import models
from bench.contenders import SECOND_ORDER, STEP_KINDS, YARDSTICK, Contender, Runner, Workload, image_batch, load


def _training(optimizer: torch.optim.Optimizer, model: nn.Module, shared: dict[str, Any]) -> Callable[[], object]:
    def closure() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(shared["images"]), shared["labels"]).backward()

    return lambda: optimizer.step(closure)


def _sgd(shared: dict[str, Any]) -> Runner:
    model = models.resnet18(shared["width"]).to(shared["images"].device)
    return Runner(_training(torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9), model, shared))


def _second_order(shape: str, captures: bool, inverts: bool, shared: dict[str, Any]) -> Runner:
    """A shape's contenders share one optimizer, and tell it which kind of step to take."""
    warm = shape in shared
    if not warm:
        shapes = {"Conv2d": shape, "Linear": shape, "BatchNorm2d": "Diag"}
        curvature = {"damping": 0.03, "ema_decay": 0.1}
        model = models.resnet18(shared["width"]).to(shared["images"].device)
        shared[shape] = fastopt.SecondOrderOptimizer(model, "Cov", shapes, curvature, lr=1e-4, momentum=0.9)
    optimizer = shared[shape]

    def prepare() -> None:
        optimizer.curvature_interval = 1 if captures else 10**9
        optimizer.inverse_interval = 1 if inverts else 10**9

    return Runner(_training(optimizer, optimizer.model, shared), prepare, warm)


def training_steps(device: torch.device, width: int, batch: int) -> Iterator[Workload]:
    """Whole steps, forward and backward included."""
    few = None if device.type == "cuda" else 1  # an inversion takes a CPU half a minute, and weighs 1%
    contenders = [
        Contender("K-FAC", "inverting step", functools.partial(_second_order, "Kron", True, True), turns=few),
        Contender("K-FAC", "capturing step", functools.partial(_second_order, "Kron", True, False), turns=few),
        Contender("K-FAC", "plain step", functools.partial(_second_order, "Kron", False, False)),
        Contender("SGD", "torch.optim with momentum", _sgd),
    ]
    tensors = functools.partial(image_batch, batch, width, device)
    yield Workload("training", f"ResNet-18, batch {batch}", tensors, contenders, passes=3, counted=False)


def _kfac(captures: bool, inverts: bool, shared: dict[str, Any]) -> Runner:
    optimizer = fastopt.KFAC(shared["model"](), lr=1e-4)
    run = _training(optimizer, optimizer.model, shared)
    run()  # which makes the inverses
    optimizer.curvature_interval, optimizer.inverse_interval = (1 if flag else 10**9 for flag in (captures, inverts))
    return Runner(run)


def _adamw(shared: dict[str, Any]) -> Runner:
    model = shared["model"]()
    return Runner(_training(torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), model, shared))


def _as_asdl_does(captures: bool, inverts: bool, shared: dict[str, Any]) -> Runner:
    settings = {"damping": 0.03, "ema_decay": 0.1}
    intervals = {"curvature_interval": 1 if captures else 10**9, "inverse_interval": 1 if inverts else 10**9}
    shapes = {"Conv2d": "Kron", "Linear": "Kron"}
    optimizer = fastopt.SecondOrderOptimizer(shared["model"](), "Cov", shapes, settings, 1e-4, 0.9, **intervals)
    return Runner(_training(optimizer, optimizer.model, shared))


def _asdl(captures: bool, inverts: bool, shared: dict[str, Any]) -> Runner:
    model, images = shared["model"](), shared["images"]
    intervals = {
        "curvature_upd_interval": 1 if captures else 10**9,
        "preconditioner_upd_interval": 1 if inverts else 10**9,
    }
    config = load("asdl.PreconditioningConfig")(data_size=len(images), damping=0.03, ema_decay=0.1, **intervals)
    maker = load("asdl.KfacGradientMaker")(model, config, "fisher_emp")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def run() -> None:
        optimizer.zero_grad()
        maker.setup_loss_call(nn.functional.cross_entropy, maker.setup_model_call(model, images), shared["labels"])
        maker.forward_and_backward()
        optimizer.step()

    return Runner(run)


def small_network_steps(device: torch.device, width: int, batch: int) -> Iterator[Workload]:
    """Whole steps of each kind: SecondOrderOptimizer beside ASDL, and KFAC beside AdamW."""

    def tensors() -> dict[str, Any]:
        return image_batch(batch, width, device) | {"model": lambda: models.small_convnet(width).to(device)}

    contenders = []
    for kind, flags in STEP_KINDS.items():
        for name, build in ((SECOND_ORDER, _as_asdl_does), ("ASDL", _asdl), ("fastopt.KFAC", _kfac)):
            contenders.append(Contender(kind, name, functools.partial(build, *flags)))
    contenders.append(Contender("AdamW", YARDSTICK, _adamw))
    yield Workload("curvature", f"A small network, batch {batch}", tensors, contenders, passes=15, counted=False)


def training_memory(device: torch.device, width: int, batch: int) -> Iterator[Workload]:
    for size in (batch, 10 * batch):
        contenders = [
            Contender(name, "capturing step", functools.partial(_second_order, shape, True, False))
            for name, shape in (("K-FAC", "Kron"), ("Diag", "Diag"))
        ]
        contenders.append(Contender("SGD", "torch.optim with momentum", _sgd))
        tensors = functools.partial(image_batch, size, width, device)
        yield Workload("memory", f"ResNet-18 of width {width}, batch {size}", tensors, contenders, passes=1)
