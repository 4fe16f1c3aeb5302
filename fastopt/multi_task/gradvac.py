"""Gradient Vaccine, PCGrad, and the class that replaces GradVacAMP."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fastopt.core import backends, checks
from fastopt.core.batch import Batch
from fastopt.core.forwarding import forwarded
from fastopt.core.merge import Merge
from fastopt.multi_task.tasks import Losses
from fastopt.multi_task.weighting import Weighting
from fastopt.multi_task.wrapper import Wrapped, Wrapper
from fastopt.reference.gradvac import Vaccine


class _Vaccination(Weighting):
    writes_statistics = True

    def __init__(self, beta: float, target_update: str, seed: int, reduction: str, group_by: str) -> None:
        super().__init__(reduction, group_by)
        self.beta, self.target_update, self.seed = beta, target_update, checks.integer("seed", seed, 0)
        self.targets = self.merges = torch.empty((), device="meta")  # until `follow` knows their shape and device

    def __call__(self, batch: Batch, merge: Merge, sums: Tensor) -> Tensor:
        always = self.target_update == "always"
        vaccine = Vaccine(self.targets, self.merges, self.seed % (2**32 - 5), self._beta(), always)
        return backends.function(batch.backend, "gradvac")(batch, merge, vaccine, sums)

    def _beta(self) -> float:
        return checks.FRACTION.check("beta", self.beta)

    def check_settings(self) -> None:
        super().check_settings()
        checks.FRACTION.check("beta", self.beta)
        checks.choice("target_update", self.target_update, ("always", "on_correction"))

    def follow(self, tasks: int, vectors: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        """New groups or tensors get targets of zero."""
        targets, shape = self.targets, (tasks, tasks) if self.group_by == "model" else (vectors, tasks, tasks)
        found = (targets.shape, targets.dtype, targets.device, self.merges.device, targets.is_contiguous())
        if found == (shape, dtype, device, device, True):
            return self.merges
        with torch.inference_mode(False):  # later merges may run outside it
            if targets.is_meta:
                targets, self.merges = torch.zeros(shape), torch.zeros((), dtype=torch.int64)
            if targets.dim() == 3 and targets.shape[1:] == shape[1:] and len(targets) < shape[0]:
                targets = torch.cat([targets, targets.new_zeros(shape[0] - len(targets), *shape[1:])])
            if targets.shape != shape:
                raise ValueError(f"rho_T has the shape {tuple(targets.shape)}, and must have {shape}.")
            self.targets, self.merges = targets.to(device, dtype).contiguous(), self.merges.to(device)
        return self.merges

    def state_dict(self) -> dict[str, Any]:
        return {"rho_T": self.targets, "merges": self.merges, "seed": self.seed}

    def misfit(self, saved: dict[str, Any]) -> str | None:
        if (shape := tuple(saved["rho_T"].shape)) != self.targets.shape:
            return f"its rho_T has the shape {shape}, not {tuple(self.targets.shape)}; match num_tasks and group_by"
        return None

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.targets.copy_(saved["rho_T"])
        self.merges.fill_(int(saved.get("merges", 0)))
        self.seed = int(saved.get("seed", self.seed))


class _Projection(_Vaccination):
    """Its targets stay zero."""

    def _beta(self) -> float:
        return 0.0

    def misfit(self, saved: dict[str, Any]) -> str | None:
        problem = super().misfit(saved)
        if problem is None and not saved["rho_T"].is_meta and saved["rho_T"].any():
            return "its targets are not zero, so it belongs to GradVac"
        return problem


class GradVac(Wrapper):
    """Gradient Vaccine (Wang et al., 2021) around any optimizer.

    Where the cosine of two tasks' gradients is below its running average `rho_T[i, j]`, enough of gⱼ is
    added to gᵢ to reach that average. Call `backward(losses)`, then `step()`; see docs/multi-task.md.
    """

    _checkpoint_key, _method = "gradient_vaccine", _Vaccination

    beta, target_update = forwarded("_weighting", "beta"), forwarded("_weighting", "target_update")
    rho_T = forwarded("_weighting", "targets")

    def __init__(
        self,
        optimizer: Wrapped,
        num_tasks: int | Iterable[str],
        *,
        beta: float = 1e-2,
        reduction: str = "sum",
        group_by: str = "model",
        target_update: str = "always",
        scaler: torch.amp.GradScaler | None = None,
        cpu_offload: bool = False,
        seed: int = 0,
        process_group: Any = None,
        model: nn.Module | None = None,
        backend: str = "auto",
    ) -> None:
        options = {"scaler": scaler, "cpu_offload": cpu_offload, "process_group": process_group, "model": model}
        weighting = self._method(beta, target_update, seed, reduction, group_by)
        super().__init__(optimizer, num_tasks, weighting, **options, backend=backend)

    def _parts(self, state_dict: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        if {"optimizer", "rho_T"} <= state_dict.keys():  # as the original GradVacAMP saves it
            return state_dict["optimizer"], state_dict
        return super()._parts(state_dict)


class PCGrad(GradVac):
    """PCGrad (Yu et al., 2020): `GradVac` with every target fixed at zero, so `beta` has no effect."""

    _method = _Projection

    beta = property(lambda self: 0.0, GradVac.beta.fset)


class GradVacAMP(GradVac):
    """`GradVac(target_update="on_correction")` under the original class's signature, and with its habits.

    Its `backward` discards an earlier `.grad` and counts missing trailing losses as zero. `DEVICE` is not
    needed, since state follows the parameters. Its targets can only fall, which makes it weaker than PCGrad.
    """

    def __init__(
        self,
        num_tasks: int | Iterable[str],
        optimizer: Wrapped,
        DEVICE: torch.device | str | None,
        scaler: torch.amp.GradScaler | None = None,
        beta: float = 1e-2,
        reduction: str = "sum",
        cpu_offload: bool = False,
        *,
        seed: int = 0,
        process_group: Any = None,
        model: nn.Module | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(
            optimizer,
            num_tasks,
            beta=beta,
            reduction=reduction,
            target_update="on_correction",
            scaler=scaler,
            cpu_offload=cpu_offload,
            seed=seed,
            process_group=process_group,
            model=model,
            backend=backend,
        )
        self._merger._allows_fewer_losses = True

    def backward(self, losses: Losses, retain_graph: bool = False) -> None:
        """As `GradVac`'s, except that it discards `.grad`, and that a sequence may end before the last task."""
        super().backward(losses, retain_graph)
        if self.optimizer is None:
            torch.optim.Optimizer.zero_grad(self)
        else:
            self.optimizer.zero_grad(set_to_none=True)
