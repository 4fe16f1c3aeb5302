"""`python -m fastopt`: check an installation by training a small model on both backends."""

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
        backends.choose("triton", device)
    except RuntimeError as error:
        return str(error)
    return None


def main() -> int:
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
    choice, obstacle = backends.choose("auto", device), _kernel_obstacle(device)
    print(f"fastopt {fastopt.__version__}, PyTorch {torch.__version__}, Triton {_version('triton')}, ", end="")
    print(f"Python {platform.python_version()}")
    print(f"device:  {torch.cuda.get_device_name(device) if device.type == 'cuda' else 'cpu'}")
    print(f"backend: {'triton' if choice.package == backends.KERNELS else 'reference'}, as {choice.reason}")
    how = "compiled" if device.type == "cuda" else "interpreted on the CPU"
    print(f"kernels: {how if obstacle is None else f'not checked: {obstacle}'}\n")
    print(f"{'optimizer':22}{f'loss over {STEPS} steps':20}kernels against reference")
    failed = False
    for name in OPTIMIZERS:
        moved, before, after = _train(name, "reference", device)
        good, verdict = after < before, "not checked"
        if obstacle is None:
            error = ((_train(name, "triton", device)[0] - moved).norm() / moved.norm()).item()
            allowed = FLOAT16_TOLERANCE if name == "Muon" else TOLERANCE
            good, verdict = good and error <= allowed, f"relative difference {error:.0e}"
        print(f"{name:22}{f'{before:.3f} -> {after:.3f}':20}{verdict:28}{'ok' if good else 'FAILED'}", flush=True)
        failed |= not good
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
