"""Gradient Vaccine, PCGrad, and the class that replaces GradVacAMP."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fastopt.core import backends, checks, validation
from fastopt.core.batch import Batch
from fastopt.core.docstrings import documented
from fastopt.core.optimizer import forwarded
from fastopt.multi_task.declarations import Merge, Vaccine
from fastopt.multi_task.tasks import Losses
from fastopt.multi_task.weighting import Weighting
from fastopt.multi_task.wrapper import Wrapped, Wrapper


class _Vaccination(Weighting):
    writes_statistics = True

    def __init__(self, beta: float, target_update: str, seed: int) -> None:
        self.beta, self.target_update, self.seed = beta, target_update, checks.integer("seed", seed, 0)
        self.targets = self.merges = torch.empty((), device="meta")  # until `follow` knows their shape and device

    def __call__(self, batch: Batch, merge: Merge, sums: Tensor) -> Tensor:
        always = self.target_update == "always"
        vaccine = Vaccine(self.targets, self.merges, self.seed % (2**32 - 5), float(self.beta), always)
        return backends.function(batch.backend, "gradvac")(batch, merge, vaccine, sums)

    def check_settings(self) -> None:
        super().check_settings()
        checks.FRACTION.check("beta", self.beta)
        checks.choice("target_update", self.target_update, ("always", "on_correction"))

    def follow(self, tasks: int, groups: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        """New groups or tensors get targets of zero."""
        targets, shape = self.targets, (tasks, tasks) if self.group_by == "model" else (groups, tasks, tasks)
        found = (targets.shape, targets.dtype, targets.device, self.merges.device, targets.is_contiguous())
        if found == (shape, dtype, device, device, True):
            return self.merges
        with torch.inference_mode(False):  # later merges may run outside it
            if targets.is_meta:
                targets, self.merges = torch.zeros(shape), torch.zeros((), dtype=torch.int64)
            if targets.dim() == 3 and targets.shape[1:] == shape[1:] and len(targets) < shape[0]:
                targets = torch.cat([targets, targets.new_zeros(shape[0] - len(targets), *shape[1:])])
            if targets.shape != shape:
                raise ValueError(
                    f"rho_T has the shape {tuple(targets.shape)}, and must have {shape}. Assign one of that shape."
                )
            self.targets, self.merges = targets.to(device, dtype).contiguous(), self.merges.to(device)
        return self.merges

    def state_dict(self) -> dict[str, Any]:
        return {"rho_T": self.targets, "merges": self.merges, "seed": self.seed}

    def validation_error(self, saved: dict[str, Any]) -> str | None:
        if problem := validation.difference(saved.get("rho_T"), self.targets, "rho_T"):
            return f"{problem}; match num_tasks and group_by"
        counts = {"merges": self.merges, "seed": self.seed}  # which the original's checkpoints lack
        return validation.difference(counts | saved, counts, _Vaccine._checkpoint_key)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.targets.copy_(saved["rho_T"])
        self.merges.fill_(int(saved.get("merges", 0)))
        self.seed = int(saved.get("seed", self.seed))


class _Projection(_Vaccination):
    """PCGrad, which is Gradient Vaccine with targets that stay zero."""

    def __init__(self, seed: int) -> None:
        super().__init__(0.0, "always", seed)

    def validation_error(self, saved: dict[str, Any]) -> str | None:
        problem = super().validation_error(saved)
        if problem is None and not saved["rho_T"].is_meta and saved["rho_T"].any():
            return "its targets are not zero, so it belongs to GradVac"
        return problem


class _Vaccine(Wrapper):
    """What the three signatures share.

    Formula:
        hᵢ starts as gᵢ, and meets each other task j in a random order. With φ the cosine of hᵢ and gⱼ:
        hᵢ ← hᵢ + ‖hᵢ‖ / ‖gⱼ‖ · (φ̂ᵢⱼ · √(1 − φ²) / √(1 − φ̂ᵢⱼ²) − φ) · gⱼ, if φ < φ̂ᵢⱼ
        φ̂ᵢⱼ ← (1 − β) · φ̂ᵢⱼ + β · φ
        .grad += Σᵢ hᵢ

    Args:
        beta: β, the weight of a new cosine in its target φ̂ᵢⱼ.
        seed: With the number of finite merges so far, it fixes the order in which tasks meet, on every rank.

    Attributes:
        rho_T: The targets φ̂, under the original's name. They count as at most ±0.99, beyond which corrections blow up.

    Paper:
        Wang et al., "Gradient Vaccine: Investigating and Improving Multi-task Optimization in Massively Multilingual
        Models", 2021. https://arxiv.org/abs/2010.05874
    """

    _checkpoint_key = "gradient_vaccine"

    rho_T = forwarded("_weighting", "targets")

    def _parts(self, state_dict: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        if isinstance(state_dict, dict) and {"optimizer", "rho_T"} <= state_dict.keys():
            return state_dict["optimizer"], state_dict  # as the original GradVacAMP saves it
        return super()._parts(state_dict)


@documented
class GradVac(_Vaccine):
    """Gradient Vaccine, which turns each pair of the tasks' gradients toward the agreement that the pair usually has.

    Call `backward(losses)` in place of `loss.backward()`, and then `step()`.

    Args:
        target_update: When a target moves: `"always"`, as in the paper, or only `"on_correction"`.

    Example:
        >>> import torch, fastopt
        >>> model = torch.nn.Linear(8, 2)
        >>> optimizer = fastopt.GradVac(torch.optim.AdamW(model.parameters()), num_tasks=2)
        >>> losses = list(model(torch.randn(4, 8)).square().mean(0))
        >>> optimizer.backward(losses)
        >>> optimizer.step()
    """

    beta, target_update = forwarded("_weighting", "beta"), forwarded("_weighting", "target_update")

    def __init__(
        self,
        optimizer: Wrapped,
        num_tasks: int | Iterable[str],
        *,
        beta: float = 1e-2,
        target_update: str = "always",
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(optimizer, num_tasks, _Vaccination(beta, target_update, seed), **options)


@documented
class PCGrad(_Vaccine):
    """Removes from each task's gradient the part that opposes another's. It is `GradVac` with targets of zero.

    Formula:
        hᵢ starts as gᵢ, and meets each other task j in a random order:
        hᵢ ← hᵢ − ⟨hᵢ, gⱼ⟩ / ‖gⱼ‖² · gⱼ, if ⟨hᵢ, gⱼ⟩ < 0
        .grad += Σᵢ hᵢ

    Example:
        >>> import torch, fastopt
        >>> model = torch.nn.Linear(8, 2)
        >>> optimizer = fastopt.PCGrad(torch.optim.AdamW(model.parameters()), num_tasks=2)
        >>> losses = list(model(torch.randn(4, 8)).square().mean(0))
        >>> optimizer.backward(losses)
        >>> optimizer.step()

    Paper:
        Yu et al., "Gradient Surgery for Multi-Task Learning", 2020. https://arxiv.org/abs/2001.06782
    """

    def __init__(self, optimizer: Wrapped, num_tasks: int | Iterable[str], *, seed: int = 0, **options: Any) -> None:
        super().__init__(optimizer, num_tasks, _Projection(seed), **options)


@documented
class GradVacAMP(_Vaccine):
    """`GradVac(target_update="on_correction")` with the signature of the original `GradVacAMP`, which it replaces.

    Its targets move only at a correction, so they can only fall, and it is weaker than PCGrad. Use `GradVac` for new
    work.

    Args:
        DEVICE: Has no effect, since state follows the parameters.

    Example:
        >>> import torch, fastopt
        >>> model = torch.nn.Linear(8, 2)
        >>> optimizer = fastopt.GradVacAMP(2, torch.optim.AdamW(model.parameters()), "cpu")
        >>> losses = list(model(torch.randn(4, 8)).square().mean(0))
        >>> optimizer.backward(losses)
        >>> optimizer.step()
    """

    beta, target_update = GradVac.beta, GradVac.target_update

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
        **options: Any,
    ) -> None:
        method = _Vaccination(beta, "on_correction", seed)
        super().__init__(
            optimizer, num_tasks, method, scaler=scaler, reduction=reduction, cpu_offload=cpu_offload, **options
        )
        self._merger._allows_fewer_losses = True

    def backward(self, losses: Losses, retain_graph: bool = False) -> None:
        """Do as `GradVac.backward` does, but discard `.grad`, and count losses missing from a sequence's end as zero.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> optimizer = fastopt.GradVacAMP(3, torch.optim.AdamW(model.parameters()), "cpu")
            >>> losses = list(model(torch.randn(4, 8)).square().mean(0))
            >>> optimizer.backward(losses)
        """
        super().backward(losses, retain_graph)
        if self.optimizer is None:
            torch.optim.Optimizer.zero_grad(self)
        else:
            self.optimizer.zero_grad(set_to_none=True)
