"""GradientSurgery, which takes its weights from the user's function of the Gram matrix."""

import copy
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from fastopt.compat.tensors import tensors_in
from fastopt.core.batch import Batch
from fastopt.core.docstrings import documented
from fastopt.core.optimizer import forwarded
from fastopt.multi_task.declarations import Merge
from fastopt.multi_task.weighting import Weighting
from fastopt.multi_task.wrapper import Wrapped, Wrapper

_CANNOT_TAKE_FEWER = (
    "Some tasks have no gradient here, so the weighting must take the others alone, and it {}. Give every task a loss "
    "that reaches each of these vectors, or use a weighting for any number of tasks, such as MGDAWeighting()."
)


def _ancestry(function: Any) -> set[str]:
    """The names of its classes, since fastopt does not import TorchJD."""
    return {cls.__name__ for cls in type(function).__mro__}


class _Foreign(Weighting):
    is_foreign = True

    def __init__(self, function: Any) -> None:
        self.function = function
        self._takes_fewer: Any = None  # the function that was last found to have no state for each task

    def check_settings(self) -> None:
        super().check_settings()
        if isinstance(self.function, type) or not callable(self.function):
            raise TypeError(
                f"weighting must be callable on a Gram matrix, as MGDAWeighting() is, not {self.function!r}."
            )
        for part in self.function.modules() if isinstance(self.function, nn.Module) else ():
            # Its other weightings of a matrix, such as the mean, read only the number of rows.
            if {"_MatrixWeighting", "Stateful"} <= _ancestry(part):
                raise TypeError(
                    f"{type(part).__name__} takes the tasks' gradients themselves, and GradientSurgery has only their "
                    "Gram matrix. Use it with TorchJD's own backward pass, or choose one such as MGDAWeighting()."
                )
        if "Aggregator" in _ancestry(self.function):
            raise TypeError(
                f"{type(self.function).__name__} is an aggregator, which takes the gradients. Pass a weighting, which "
                f"takes their Gram matrix, such as {type(self.function).__name__}Weighting()."
            )

    def follow(self, tasks: int, groups: int, device: torch.device, dtype: torch.dtype) -> None:
        self._tasks, self._device = tasks, device

    def __call__(self, batch: Batch, merge: Merge, sums: Tensor) -> Tensor:
        self.writes_statistics, grams = False, merge.gram(sums)
        weights = torch.ones_like(grams[:, 0])
        # Many weightings would give all the weight to a gradient of zero, or NaN. A lone task keeps its weight of 1.
        nonzero = [] if sums.is_meta else ((grams.diagonal(dim1=1, dim2=2) != 0) & merge.is_finite(sums)).tolist()
        tasks_of_groups = [list(compress(range(merge.tasks), flags)) for flags in nonzero]
        if any(1 < len(tasks) < merge.tasks for tasks in tasks_of_groups) and self._keeps_values_for_tasks():
            raise ValueError(_CANNOT_TAKE_FEWER.format("keeps a value for each task"))
        for merge_group, tasks in enumerate(tasks_of_groups):
            if len(tasks) == merge.tasks > 1:
                weights[merge_group] = self._weights(grams[merge_group].clone())
            elif len(tasks) > 1:
                try:
                    weights[merge_group, tasks] = self._weights(grams[merge_group][tasks][:, tasks])
                except (ValueError, IndexError) as error:
                    raise ValueError(_CANNOT_TAKE_FEWER.format(f"fails on {len(tasks)} tasks ({error})")) from error
        return merge.completed(weights, sums)

    def _weights(self, gram: Tensor) -> Tensor:
        try:
            with torch.enable_grad():  # it may solve its problem by gradient descent
                weights = torch.as_tensor(self.function(gram), dtype=gram.dtype, device=gram.device)
        finally:
            self.writes_statistics = bool(self.state_dict().get("weighting"))
        if weights.shape != (len(gram),):
            raise ValueError(f"The weighting must give {len(gram)} weights, and gave the shape {tuple(weights.shape)}.")
        return weights

    def _keeps_values_for_tasks(self) -> bool:
        """Those of TorchJD would start afresh, without a word, whenever the number of tasks changed."""
        if not hasattr(self.function, "state_dict") or self.function is self._takes_fewer:
            return False
        self._call_once(trial := copy.deepcopy(self.function))
        if any(self._tasks in tensor.shape for tensor in tensors_in(trial.state_dict())):
            return True
        self._takes_fewer = self.function
        return False

    def _call_once(self, function: Any) -> None:
        """TorchJD's weightings make their buffers at the first call."""
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []), torch.enable_grad():
            function(torch.eye(self._tasks, dtype=torch.float64, device=self._device))

    def state_dict(self) -> dict[str, Any]:
        # torch.distributed.checkpoint loads a tuple whole. Of a dict, it would load only the keys that a new one has.
        return {"weighting": tuple(self.function.state_dict().items())} if hasattr(self.function, "state_dict") else {}

    def validation_error(self, saved: dict[str, Any]) -> str | None:
        if hasattr(self.function, "state_dict") != ("weighting" in saved):
            return "only one of its weighting and this one has a state_dict; match the weighting"
        try:
            if saved.get("weighting") or self.state_dict().get("weighting"):
                self._load_into(copy.deepcopy(self.function), saved)
        except Exception as error:  # the user's code may raise anything
            return f"the weighting refuses its state ({error}); match the weighting and num_tasks"
        return None

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if "weighting" in saved:
            self._load_into(self.function, saved)

    def _load_into(self, function: Any, saved: dict[str, Any]) -> None:
        state = dict(saved["weighting"])
        if function.state_dict().keys() - state.keys() and hasattr(function, "reset"):
            function.reset()  # which drops its buffers
        if state.keys() - function.state_dict().keys():
            self._call_once(function)
        if state or function.state_dict():
            function.load_state_dict(state)


@documented
class GradientSurgery(Wrapper):
    """Merges the tasks' gradients with weights from any function of their dot products, such as TorchJD's weightings.

    Formula:
        w = weighting(G), for the Gram matrix Gᵢⱼ = ⟨gᵢ, gⱼ⟩
        .grad += Σᵢ wᵢ · gᵢ

    Args:
        weighting: A function from G, in float64 and free of the loss scale, to one weight for each task. G has only
            the tasks whose gradient is not zero, and a lone one has the weight 1. Checkpoints hold any `state_dict`.

    Example:
        >>> import torch, fastopt
        >>> model = torch.nn.Linear(8, 2)
        >>> to_unit_norms = lambda gram: gram.diagonal().rsqrt()
        >>> optimizer = fastopt.GradientSurgery(torch.optim.AdamW(model.parameters()), 2, to_unit_norms)
        >>> losses = list(model(torch.randn(4, 8)).square().mean(0))
        >>> optimizer.backward(losses)
        >>> optimizer.step()

    Paper:
        Quinton and Rey, "Jacobian Descent for Multi-Objective Optimization", 2024, compares many weightings.
        https://arxiv.org/abs/2406.16232
    """

    _checkpoint_key = "gradient_surgery"

    weighting = forwarded("_weighting", "function")

    def __init__(
        self, optimizer: Wrapped, num_tasks: int | Iterable[str], weighting: Callable[[Tensor], Any], **options: Any
    ) -> None:
        super().__init__(optimizer, num_tasks, _Foreign(weighting), **options)
