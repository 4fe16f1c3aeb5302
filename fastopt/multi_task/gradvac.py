"""Gradient Vaccine, PCGrad, and the class that replaces GradVacAMP."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastopt.compat import grad_scaler
from fastopt.compat.optimizer import save_with_hooks
from fastopt.core import backends, checkpoint, checks
from fastopt.core.batch import Batch
from fastopt.core.declarations import Slot
from fastopt.core.merge import Merge
from fastopt.core.optimizer import Group
from fastopt.multi_task.base import MultiTaskOptimizer
from fastopt.reference.gradvac import Vaccine

# In the first group, the one place that every checkpoint tool carries along whatever the parameters are.
_CHECKPOINT_KEY = "gradient_vaccine"


@dataclass
class _Running:
    targets: Tensor
    merges: Tensor
    seed: int

    @classmethod
    def blank(cls, shape: tuple[int, ...], seed: int) -> "_Running":
        with torch.inference_mode(False):
            return cls(torch.zeros(shape), torch.zeros((), dtype=torch.int64), seed)


def _inner(name: str) -> Any:
    return property(lambda self: getattr(self.optimizer, name), lambda self, new: setattr(self.optimizer, name, new))


class GradVac(MultiTaskOptimizer):
    """Gradient Vaccine (Wang et al., 2021) around any optimizer.

    Where the cosine of two tasks' gradients is below its running average `rho_T[i, j]`, enough of gⱼ is
    added to gᵢ to reach that average. Call `backward(losses)`, then `step()`; see docs/multi-task.md.
    """

    param_groups, state, defaults = _inner("param_groups"), _inner("state"), _inner("defaults")

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        num_tasks: int,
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
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"{self._name} wraps an optimizer, such as torch.optim.AdamW(params), not {optimizer!r}.")
        if isinstance(optimizer, torch.optim.LBFGS) or hasattr(optimizer, "curv_type"):
            raise TypeError(
                f"{type(optimizer).__name__} needs more of the loss than a merged .grad, so {self._name} cannot "
                "wrap it. Use a first-order optimizer."
            )
        self.optimizer = optimizer
        self.beta, self.reduction, self.group_by, self.target_update = (beta, reduction, group_by, target_update)
        self._set_up(backend, compensate=False)
        self._set_up_tasks(checks.integer("num_tasks", num_tasks), scaler, process_group, model, cpu_offload)
        self._describe(num_tasks, 0)
        self.__setstate__({})  # sets up the hooks; `Optimizer.__init__` would replace the groups
        self._running = _Running.blank(self._target_shape(self._vector_count()), checks.integer("seed", seed, 0))
        self._fit_running()

    @property
    def rho_T(self) -> Tensor:
        """The running target cosines: [T, T], after a leading axis unless `group_by="model"`."""
        return self._running.targets

    @rho_T.setter
    def rho_T(self, targets: Tensor) -> None:
        self._running.targets = targets

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Merge if that is still to do, step the optimizer and the scaler, and clear all gradients."""
        result = self._run_closure(closure)
        self.merge()
        if grad_scaler.is_in_use(self.scaler) and any(param.grad is not None for param in self._listing()[0]):
            grad_scaler.hand_over(self.scaler, self, self.optimizer)
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        self.zero_grad()
        return result

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the tasks' totals as well as `.grad`."""
        self._totals.clear()
        self.optimizer.zero_grad(set_to_none=set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        self._fit_running()

    # Merging

    @property
    def _averages_over_tasks(self) -> bool:
        return self.reduction == "mean"

    def _slots(self, group: Group) -> Sequence[Slot]:
        return ()

    def _follow_swapped_parameters(self) -> None:
        """The state is the inner optimizer's business."""

    def _vectors(self, groups: list[int]) -> tuple[list[int], int]:
        if self.group_by == "param_group":
            return groups, len(self.param_groups)
        return ([0] * len(groups), 1) if self.group_by == "model" else (list(range(len(groups))), len(groups))

    def _describe(self, tasks: int, vectors: int) -> Merge:
        checks.FRACTION.check("beta", self.beta)
        checks.choice("reduction", self.reduction, ("sum", "mean"))
        checks.choice("group_by", self.group_by, ("model", "param_group", "tensor"))
        checks.choice("target_update", self.target_update, ("always", "on_correction"))
        return Merge(tasks, vectors, pairs=True, mean=self._averages_over_tasks)

    def _vector_count(self) -> int:
        return self._vectors(self._listing()[1])[1]

    def _target_shape(self, vectors: int) -> tuple[int, ...]:
        tasks = self.num_tasks or 0
        return (tasks, tasks) if self.group_by == "model" else (vectors, tasks, tasks)

    def _fit_running(self, device: torch.device | None = None, vectors: int | None = None) -> None:
        """Follow the model to its device and dtype, and give new groups or tensors targets of zero."""
        shape = self._target_shape(self._vector_count() if vectors is None else vectors)
        first = next((group["params"][0] for group in self.param_groups if group["params"]), self.rho_T)
        device, dtype = device or first.device, torch.float64 if first.dtype == torch.float64 else torch.float32
        if self.rho_T.is_meta and device.type != "meta":
            self._running = _Running.blank(shape, self._running.seed)
        running, targets = self._running, self.rho_T
        found = (targets.shape, targets.dtype, targets.device, running.merges.device, targets.is_contiguous())
        if found == (shape, dtype, device, device, True):
            return
        with torch.inference_mode(False):  # later merges may run outside it
            if targets.dim() == 3 and targets.shape[1:] == shape[1:] and len(targets) < shape[0]:
                targets = torch.cat([targets, targets.new_zeros(shape[0] - len(targets), *shape[1:])])
            if targets.shape != shape:
                raise ValueError(f"rho_T has the shape {tuple(targets.shape)}, and must have {shape}.")
            running.targets, running.merges = targets.to(device, dtype).contiguous(), running.merges.to(device)

    def _for_batches(self, batches: list[Batch], merge: Merge) -> list[Merge]:
        self._fit_running(batches[0].device, merge.vectors - 1)
        return [merge._replace(merges=self._running.merges)] + [merge] * (len(batches) - 1)

    def _weights(self, batches: list[Batch], merges: list[Merge], sums: list[Tensor]) -> list[Tensor]:
        running, always, first = self._running, self.target_update == "always", batches[0]
        vaccine = Vaccine(running.targets, running.merges, running.seed % (2**32 - 5), float(self.beta), always)
        weights = backends.function(first.backend, "gradvac")(first, merges[0], vaccine, sums[0])
        return [weights, *map(weights.to, sums[1:])]

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with the targets, seed, count of merges and scaler in its first group."""
        return save_with_hooks(self, self._save)

    def _save(self) -> dict[str, Any]:
        self._fit_running()
        own = {"rho_T": self.rho_T, "merges": self._running.merges, "seed": self._running.seed}
        if self.scaler is not None:
            own["scaler"] = self.scaler.state_dict()
        state_dict = self.optimizer.state_dict()
        state_dict["param_groups"][0][_CHECKPOINT_KEY] = own
        return state_dict

    def _load(self, state_dict: dict[str, Any]) -> None:
        if {"optimizer", "rho_T"} <= state_dict.keys():  # as the original GradVacAMP saves it
            inner, own = state_dict["optimizer"], state_dict
        else:
            groups = [dict(group) for group in state_dict.get("param_groups", ())]
            if not groups or _CHECKPOINT_KEY not in groups[0]:
                raise checkpoint.refuse(self._name, "it has no rho_T; a bare optimizer's goes to .optimizer")
            inner, own = state_dict | {"param_groups": groups}, groups[0].pop(_CHECKPOINT_KEY)
        self._fit_running()
        targets, merges = own["rho_T"].clone(), int(own.get("merges", 0))
        self._check_targets(targets)
        checkpoint.check_groups(self._name, self.param_groups, inner)
        checkpoint.check_shapes(self._name, self.param_groups, inner)
        self.optimizer.load_state_dict(checkpoint.detached_copy(inner))  # torch.optim's would share memory
        if self.scaler is not None and own.get("scaler"):
            self.scaler.load_state_dict(own["scaler"])
        self.rho_T.copy_(targets)
        self._running.merges.fill_(merges)
        self._running.seed = int(own.get("seed", self._running.seed))

    def _check_targets(self, targets: Tensor) -> None:
        if targets.shape != self.rho_T.shape:
            shapes = f"{tuple(targets.shape)}, not {tuple(self.rho_T.shape)}"
            raise checkpoint.refuse(self._name, f"its rho_T has the shape {shapes}; match num_tasks and group_by")


class PCGrad(GradVac):
    """PCGrad (Yu et al., 2020): `GradVac` with every target fixed at zero, so `beta` has no effect."""

    @property
    def beta(self) -> float:
        return 0.0

    @beta.setter
    def beta(self, value: float) -> None:
        checks.FRACTION.check("beta", value)

    def _check_targets(self, targets: Tensor) -> None:
        super()._check_targets(targets)
        if not targets.is_meta and targets.any():
            raise checkpoint.refuse(self._name, "its targets are not zero, so it belongs to GradVac")


class GradVacAMP(GradVac):
    """`GradVac(target_update="on_correction")` under the original class's signature, and with its habits.

    Its `backward` discards an earlier `.grad` and counts missing trailing losses as zero. `DEVICE` is not
    needed, since state follows the parameters. Its targets can only fall, which makes it weaker than PCGrad.
    """

    _allows_fewer_losses = True

    def __init__(
        self,
        num_tasks: int,
        optimizer: torch.optim.Optimizer,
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

    def backward(self, losses: Sequence[Tensor] | Tensor, retain_graph: bool = False) -> None:
        super().backward(losses, retain_graph)
        self.optimizer.zero_grad(set_to_none=True)
