"""MetaBalance."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastopt.compat import callers
from fastopt.core import backends, config
from fastopt.core.batch import Batch
from fastopt.core.checkpoint import Reading, StateDict
from fastopt.core.declarations import Slot
from fastopt.core.docstrings import documented
from fastopt.core.optimizer import run_closure
from fastopt.core.state import Member
from fastopt.multi_task.declarations import Merge
from fastopt.multi_task.merger import Merger
from fastopt.multi_task.tasks import Losses, Tasks
from fastopt.multi_task.weighting import Weighting
from fastopt.reference.metabalance import Config


class _Balance(Weighting):
    by_norms = writes_statistics = True
    group_by = "tensor"

    def __call__(self, batch: Batch, merge: Merge, sums: Tensor) -> Tensor:
        return backends.function(batch.backend, "metabalance")(batch, merge, sums)

    def config(self, group: dict[str, Any]) -> Config:
        return config.read(Config, group)

    def slots(self, tasks: int) -> Sequence[Slot]:
        return (Slot("norms", (tasks,)),)


@documented
class MetaBalance(Merger):
    """Scales each auxiliary task's gradient toward the size of the main task's, tensor by tensor.

    Task 0 is the main task. The class only writes `.grad`, so step an ordinary optimizer afterwards. It replaces the
    original `MetaBalance`.

    Formula:
        mₖ ← β · mₖ + (1 − β) · ‖gₖ‖, for each task k that was given a loss
        .grad += Σₖ (r · m₀ / mₖ + 1 − r) · gₖ, or the plain sum where m₀ is zero

    Args:
        params: The parameters that the tasks share, or groups of them. Any other parameter gets the plain sum.
        relax_factor: r, in [0, 1). At 0 the gradients are simply added, and near 1 all get the main task's size.
        beta: β, the share of its old value that each running norm keeps at a merge.
        num_tasks: The number of tasks, from 1 to 64, or a list of their names. If it is left out, the first losses
            decide.

    Example:
        >>> import torch, fastopt
        >>> model = torch.nn.Linear(8, 2)
        >>> balance, optimizer = fastopt.MetaBalance(model.parameters()), fastopt.AdamW(model.parameters())
        >>> losses = list(model(torch.randn(4, 8)).square().mean(0))
        >>> balance.step(losses)
        >>> optimizer.step()

    Paper:
        He et al., "MetaBalance: Improving Multi-Task Recommendations via Adapting Gradient Magnitudes of Auxiliary
        Tasks", 2022. https://arxiv.org/abs/2203.06801
    """

    def __init__(
        self,
        params: ParamsT,
        relax_factor: float = 0.7,
        beta: float = 0.9,
        *,
        num_tasks: int | Iterable[str] | None = None,
        **options: Any,
    ) -> None:
        if callers.zero_group() is not None:
            raise RuntimeError("MetaBalance needs every gradient on each rank. Give ZeRO the optimizer after it.")
        defaults = {"relax_factor": relax_factor, "beta": beta}
        tasks = None if num_tasks is None else Tasks.read(num_tasks)
        super().__init__(params, defaults, _Balance(), tasks, **options)

    def step(self, loss_array: Any = None, *, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Run `backward` on the losses, keeping their graph, and then `merge`.

        Args:
            loss_array: The losses, as for `backward`. Leave them out if you have called `backward` yourself.

        Returns:
            What `closure` returned, or `None`.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> losses = list(model(torch.randn(4, 8)).square().mean(0))
            >>> fastopt.MetaBalance(model.parameters()).step(losses)
            >>> model.weight.grad.shape
            torch.Size([2, 8])
        """
        if callable(loss_array):  # wrappers pass a closure by position
            loss_array, closure = None, loss_array
        elif loss_array is None and not callable(closure):  # and Fabric's passes its one argument as the closure
            loss_array, closure = closure, None
        result = run_closure(closure)
        if loss_array is not None:
            self.backward(loss_array, retain_graph=True)
        self.merge()
        return result

    def balance_GradMagnitudes(self, loss_array: Losses) -> None:
        """Do as `step(loss_array)` does, under the original class's name for it.

        Args:
            loss_array: The losses, as for `backward`.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> losses = list(model(torch.randn(4, 8)).square().mean(0))
            >>> fastopt.MetaBalance(model.parameters()).balance_GradMagnitudes(losses)
        """
        self.step(loss_array)

    def _save_own(self, state_dict: StateDict) -> None:
        state_dict["param_groups"][0] |= {"num_tasks": self.num_tasks} | (self._tasks.saved() if self._tasks else {})

    def _read_own(self, state_dict: StateDict) -> Reading:
        groups = state_dict["param_groups"]
        states = list(filter(None, (state_dict["state"].get(key) for group in groups for key in group["params"])))
        for state in states:
            state.pop("sum_gradient", None)  # the original saved only this scratch tensor
        norms = next((state["norms"] for state in states if "norms" in state), None)
        names, number = groups[0].pop("task_names", None), groups[0].pop("num_tasks", None)
        if number is not None and norms is None:
            raise ValueError(
                "its norms are missing; torch.distributed.checkpoint loads them only if num_tasks is passed"
            )
        tasks = self._tasks or _saved_tasks(names, number, norms)
        if tasks and (mismatch := tasks.validation_error(names)):
            raise ValueError(mismatch)
        slots = tuple(self._weighting.slots(tasks.number if tasks else 0))

        def commit() -> None:
            self._awaits_names |= self._tasks is None and tasks is not None and tasks.names is None
            self._tasks = tasks

        return Reading(state_dict, commit, lambda param, group: Member(param, group, slots))


def _saved_tasks(names: Any, number: Any, norms: Any) -> Tasks | None:
    if norms is None:
        return None
    given = (names, number, norms.numel() if isinstance(norms, Tensor) else 1)
    try:
        return Tasks.read(next(each for each in given if each is not None))
    except ValueError as error:
        raise ValueError(f"its tasks cannot be read ({error})") from None
