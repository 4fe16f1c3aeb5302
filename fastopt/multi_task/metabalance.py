"""MetaBalance."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from fastopt.compat import callers
from fastopt.core import backends, checkpoint, config
from fastopt.core.batch import Batch
from fastopt.core.declarations import Slot
from fastopt.core.merge import Merge
from fastopt.multi_task.merger import Merger
from fastopt.multi_task.tasks import Losses, Tasks
from fastopt.multi_task.weighting import Weighting
from fastopt.reference.metabalance import Config


class _Balance(Weighting):
    by_norms = writes_statistics = True

    def __call__(self, batch: Batch, merge: Merge, sums: Tensor) -> Tensor:
        return backends.function(batch.backend, "metabalance")(batch, merge, sums)

    def config(self, group: dict[str, Any]) -> Config:
        return config.read(Config, group)

    def slots(self, tasks: int) -> Sequence[Slot]:
        return (Slot("norms", (tasks,)),)


class MetaBalance(Merger):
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
        num_tasks: int | Iterable[str] | None = None,
        scaler: torch.amp.GradScaler | None = None,
        process_group: Any = None,
        model: nn.Module | None = None,
        backend: str = "auto",
    ) -> None:
        if callers.zero_group() is not None:
            raise RuntimeError("MetaBalance needs every gradient on each rank. Give ZeRO the optimizer after it.")
        defaults, tasks = (
            {"relax_factor": relax_factor, "beta": beta},
            None if num_tasks is None else Tasks.read(num_tasks),
        )
        options: dict[str, Any] = {"scaler": scaler, "process_group": process_group, "model": model, "backend": backend}
        super().__init__(params, defaults, _Balance(group_by="tensor"), tasks, **options)

    def step(self, loss_array: Any = None, *, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Run `closure`, then `backward` on `loss_array`, keeping the graph, and then `merge`."""
        if callable(loss_array):  # wrappers pass a closure by position
            loss_array, closure = None, loss_array
        result = self._run_closure(closure)
        if loss_array is not None:
            self.backward(loss_array, retain_graph=True)
        self.merge()
        return result

    def balance_GradMagnitudes(self, loss_array: Losses) -> None:
        """The original's name for `step(loss_array)`."""
        self.step(loss_array)

    def _own_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        state_dict["param_groups"][0] |= {"num_tasks": self.num_tasks} | (self._tasks.saved() if self._tasks else {})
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
        before, names = self._tasks, groups[0].pop("task_names", None)
        tasks = before or (Tasks.read(names or saved) if saved else None)
        if tasks and (misfit := tasks.misfit(names)):
            raise checkpoint.refuse(self._name, misfit)
        self._tasks = tasks  # the slots go by them
        try:
            super()._load({"state": states, "param_groups": groups})
        except ValueError:
            self._tasks = before
            raise
