"""MetaBalance."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from fastopt.compat import callers
from fastopt.core import backends, checkpoint, config
from fastopt.core.batch import Batch
from fastopt.core.declarations import Slot
from fastopt.core.merge import Merge
from fastopt.core.optimizer import Group
from fastopt.multi_task.base import MultiTaskOptimizer
from fastopt.reference.metabalance import Config


class MetaBalance(MultiTaskOptimizer):
    """Scales each auxiliary task's gradient toward the size of task 0's, tensor by tensor (He et al., 2022).

    With nₖ the running average of ‖gₖ‖ and r = `relax_factor`, `.grad` gets Σₖ (r · n₀/nₖ + 1 − r) · gₖ.
    It moves no weights: step an ordinary optimizer afterwards.
    """

    def __init__(
        self,
        params: ParamsT,
        relax_factor: float = 0.7,
        beta: float = 0.9,
        *,
        num_tasks: int | None = None,
        scaler: torch.amp.GradScaler | None = None,
        process_group: Any = None,
        model: nn.Module | None = None,
        backend: str = "auto",
    ) -> None:
        if callers.zero_group() is not None:
            raise RuntimeError("MetaBalance needs every gradient on each rank. Give ZeRO the optimizer after it.")
        self._set_up_tasks(num_tasks, scaler, process_group, model)
        super().__init__(params, {"relax_factor": relax_factor, "beta": beta}, backend, compensate=False)

    def step(self, loss_array: Any = None, *, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Run `closure`, then `backward` on `loss_array`, keeping the graph, and then `merge`."""
        if callable(loss_array):  # wrappers pass a closure by position
            loss_array, closure = None, loss_array
        result = self._run_closure(closure)
        if loss_array is not None:
            self.backward(loss_array, retain_graph=True)
        self.merge()
        return result

    def balance_GradMagnitudes(self, loss_array: Sequence[Tensor] | Tensor) -> None:
        """The original's name for `step(loss_array)`."""
        self.step(loss_array)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the tasks' totals as well as `.grad`."""
        self._totals.clear()
        super().zero_grad(set_to_none)

    def _config(self, group: Group) -> Config:
        return config.read(Config, group)

    def _slots(self, group: Group) -> Sequence[Slot]:
        return (Slot("norms", (self.num_tasks or 0,)),)

    def _stateful_groups(self) -> list[Group]:
        return self.param_groups if self.num_tasks else []

    def _vectors(self, groups: list[int]) -> tuple[list[int], int]:
        return list(range(len(groups))), len(groups)

    def _describe(self, tasks: int, vectors: int) -> Merge:
        return Merge(tasks, vectors, pairs=False, configs=list(map(self._config, self.param_groups)))

    def _for_batches(self, batches: list[Batch], merge: Merge) -> list[Merge]:
        scale = self._totals.scale
        return [merge if scale is None else merge._replace(scale=scale.to(batch.device)) for batch in batches]

    def _weights(self, batches: list[Batch], merges: list[Merge], sums: list[Tensor]) -> list[Tensor]:
        each = zip(batches, merges, sums)
        return [backends.function(batch.backend, "metabalance")(batch, *own) for batch, *own in each]

    def _own_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        state_dict["param_groups"][0]["num_tasks"] = self.num_tasks
        return state_dict

    def _load(self, state_dict: dict[str, Any]) -> None:
        checkpoint.check_groups(self._name, self.param_groups, state_dict)
        groups = [dict(group) for group in state_dict["param_groups"]]
        states = {  # the original saved only a scratch tensor
            key: {name: value for name, value in (state or {}).items() if name != "sum_gradient"}
            for key, state in state_dict["state"].items()
        }
        saved = next((len(state["norms"]) for state in states.values() if "norms" in state), None)
        if groups[0].pop("num_tasks", None) and saved is None:
            problem = "its norms are missing; torch.distributed.checkpoint loads them only if num_tasks is passed"
            raise checkpoint.refuse(self._name, problem)
        before = self._totals.tasks
        self._totals.tasks = before or saved
        try:
            super()._load({"state": states, "param_groups": groups})
        except ValueError:
            self._totals.tasks = before
            raise
