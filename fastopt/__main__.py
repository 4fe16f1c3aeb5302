"""`python -m fastopt`: check an installation by training a small model on each backend."""

import importlib.metadata
import importlib.util
import os
import platform
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fastopt
from fastopt.core import backends
from fastopt.first_order import registry

STEPS = 7  # past RAdam's switch and Lookahead's first synchronisation
TOLERANCE = 1e-4  # of the distance that the weights travel
FLOAT16_TOLERANCE = 0.02  # Muon's kernels iterate in float16, and later gradients carry the difference on

CPU = torch.device("cpu")

StepOnLosses = Callable[[Callable[[], list[Tensor]]], object]


def _on_the_sum(optimizer: Any) -> StepOnLosses:
    return lambda losses: optimizer.step(lambda: torch.stack(losses()).sum().backward())


def _first_order(cls: type) -> Callable[[nn.Module, str], StepOnLosses]:
    def build(model: nn.Module, backend: str) -> StepOnLosses:
        return _on_the_sum(cls(model.parameters(), lr=0.02, backend=backend))

    return build


def _muon(model: nn.Module, backend: str) -> StepOnLosses:
    optimizer = fastopt.Muon([{"params": model.parameters(), "matrices": "flatten"}], lr=0.02, backend=backend)
    return _on_the_sum(optimizer)


def _metabalance(model: nn.Module, backend: str) -> StepOnLosses:
    balance = fastopt.MetaBalance(model.parameters(), backend=backend)
    sgd = torch.optim.SGD(model.parameters(), lr=0.1)
    return lambda losses: sgd.step(lambda: balance.step(losses()))


def _wrapped(wrap: Callable[..., Any]) -> Callable[[nn.Module, str], StepOnLosses]:
    def build(model: nn.Module, backend: str) -> StepOnLosses:
        method = wrap(optimizer=torch.optim.SGD(model.parameters(), lr=0.1), num_tasks=2, backend=backend)
        return lambda losses: method.step(lambda: method.backward(losses()))

    return build


def _second_order(model: nn.Module, backend: str) -> StepOnLosses:
    shapes = {"Conv2d": "Kron", "Linear": "Diag"}
    optimizer = fastopt.SecondOrderOptimizer(model, "Cov", shapes, {"damping": 1.0}, 0.1, 0.5, backend=backend)
    return _on_the_sum(optimizer)


def _kfac(model: nn.Module, backend: str) -> StepOnLosses:
    return _on_the_sum(fastopt.KFAC(model, lr=0.02, backend=backend))


OPTIMIZERS = {
    **{cls.__name__: _first_order(cls) for cls in registry.classes()},
    "Muon": _muon,
    "MetaBalance": _metabalance,
    **{cls.__name__: _wrapped(cls) for cls in (fastopt.GradVac, fastopt.PCGrad, fastopt.UPGrad)},
    "GradVacAMP": _wrapped(partial(fastopt.GradVacAMP, DEVICE=None)),
    "GradientSurgery": _wrapped(partial(fastopt.GradientSurgery, weighting=lambda gram: gram.diagonal().softmax(0))),
    "KFAC": _kfac,
    "SecondOrderOptimizer": _second_order,
}


def _train(name: str, backend: str, device: torch.device) -> tuple[Tensor, float, float]:
    """How far each weight moved, and the loss before and after."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 12, 3, bias=False), nn.Tanh(), nn.Flatten(), nn.Linear(432, 11)).to(device)
    images, labels = torch.randn(32, 1, 8, 8).to(device), torch.randint(10, (32,)).to(device)

    def losses() -> list[Tensor]:
        output = model(images)
        return [F.cross_entropy(output[:, :10], labels), 0.05 * F.mse_loss(output[:, 10], images[:, 0, 4, 4])]

    start, before = nn.utils.parameters_to_vector(model.parameters()), torch.stack(losses()).sum().item()
    step = OPTIMIZERS[name](model, backend)
    for _ in range(STEPS):
        model.zero_grad()
        step(losses)
    moved = nn.utils.parameters_to_vector(model.parameters()) - start
    return moved.detach(), before, torch.stack(losses()).sum().item()


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _kernel_obstacle(device: torch.device) -> str | None:
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        if importlib.util.find_spec("triton") and not importlib.util.find_spec("numpy"):
            return "Triton's interpreter needs NumPy (pip install numpy)"
    try:
        backends.on(device, "triton")
    except RuntimeError as error:
        return str(error)
    return None


def _compiler_obstacle() -> str | None:
    try:
        _train("RAdam", "compiled", CPU)
    except RuntimeError as error:
        return str(error)
    return None


def _compared(name: str, backend: str, device: torch.device) -> tuple[bool, str]:
    """Whether a backend moves the weights as the reference does, and the difference over the distance moved."""
    if backend == "compiled" and name == "SecondOrderOptimizer":
        return True, "has none"
    moved, expected = (_train(name, each, device)[0] for each in (backend, "reference"))
    error = ((moved - expected).norm() / expected.norm()).item()
    return error <= (FLOAT16_TOLERANCE if (name, backend) == ("Muon", "triton") else TOLERANCE), f"{error:.0e}"


def _describe(device: torch.device, obstacles: dict[str, str | None]) -> None:
    package, reason, _ = backends.on(device)
    chosen = {backends.KERNELS: "triton", backends.COMPILED: "compiled"}.get(package, "reference")
    if chosen == "compiled" and obstacles["compiled"]:
        chosen, reason = "reference", "nothing can be compiled"
    ways = {"triton": "compiled" if device.type == "cuda" else "interpreted on the CPU", "compiled": "for the CPU"}
    ways |= {backend: f"not checked: {obstacle}" for backend, obstacle in obstacles.items() if obstacle}
    print(f"fastopt {fastopt.__version__}, PyTorch {torch.__version__}, Triton {_version('triton')}, ", end="")
    print(f"Python {platform.python_version()}")
    print(f"device:   {torch.cuda.get_device_name(device) if device.type == 'cuda' else 'cpu'}")
    print(f"backend:  {chosen}, as {reason}\nkernels:  {ways['triton']}\ncompiled: {ways['compiled']}\n")


def main() -> int:
    device = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
    obstacles = {"triton": _kernel_obstacle(device), "compiled": _compiler_obstacle()}
    _describe(device, obstacles)
    print(f"{'':42}difference from the reference")
    print(f"{'optimizer':22}{f'loss over {STEPS} steps':20}{'kernels':15}compiled")
    failed = False
    for name in OPTIMIZERS:
        _, before, after = _train(name, "reference", device)
        good, line = after < before, f"{name:22}{f'{before:.3f} -> {after:.3f}':20}"
        for backend, where in (("triton", device), ("compiled", CPU)):
            agrees, verdict = (True, "not checked") if obstacles[backend] else _compared(name, backend, where)
            good, line = good and agrees, f"{line}{verdict:15}"
        print(line + ("ok" if good else "FAILED"), flush=True)
        failed |= not good
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
