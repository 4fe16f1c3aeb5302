"""GradientSurgery, which takes its weights from the user's function of the Gram matrix."""

import copy
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from fastopt.core.batch import Batch
from fastopt.core.docstrings import documented
from fastopt.core.optimizer import forwarded
from fastopt.multi_task.declarations import Merge
from fastopt.multi_task.weighting import Weighting
from fastopt.multi_task.wrapper import Wrapped, Wrapper


class _Foreign(Weighting):
    is_foreign = True

    def __init__(self, function: Any) -> None:
        self.function = function

    def check_settings(self) -> None:
        super().check_settings()
        if isinstance(self.function, type) or not callable(self.function):
            raise TypeError(
                f"weighting must be callable on a Gram matrix, as MGDAWeighting() is, not {self.function!r}."
            )
        if any(cls.__name__ == "Aggregator" for cls in type(self.function).__mro__):
            raise TypeError(
                f"{type(self.function).__name__} is an aggregator, which takes the gradients. Pass a weighting, which "
                f"takes their Gram matrix, such as {type(self.function).__name__}Weighting()."
            )

    def follow(self, tasks: int, groups: int, device: torch.device, dtype: torch.dtype) -> None:
        self._tasks, self._device = tasks, device

    def __call__(self, batch: Batch, merge: Merge, sums: Tensor) -> Tensor:
        grams = merge.gram(sums)
        weights = torch.ones_like(grams[:, 0])
        # With zero gradients any weights will do, and many weightings would give NaN.
        usable = [] if sums.is_meta else (grams.flatten(1).any(1) & merge.is_finite(sums)).tolist()
        for merge_group in compress(range(len(usable)), usable):
            with torch.enable_grad():  # it may solve its problem by gradient descent
                answer = torch.as_tensor(
                    self.function(grams[merge_group].clone()), dtype=sums.dtype, device=sums.device
                )
            if answer.shape != (merge.tasks,):
                raise ValueError(
                    f"The weighting must give {merge.tasks} weights, and gave the shape {tuple(answer.shape)}."
                )
            weights[merge_group] = answer
        # A task without a gradient adds nothing, which zero times an infinite weight would not.
        weights.masked_fill_((grams.diagonal(dim1=1, dim2=2) == 0) & ~weights.float().isfinite(), 0)
        return merge.completed(weights, sums)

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
        # TorchJD's make their buffers at the first call, and drop them in `reset`.
        if function.state_dict().keys() - state.keys() and hasattr(function, "reset"):
            function.reset()
        if state.keys() - function.state_dict().keys():
            with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
                function(torch.eye(self._tasks, dtype=torch.float64, device=self._device))
        if state or function.state_dict():
            function.load_state_dict(state)


@documented
class GradientSurgery(Wrapper):
    """Merges the tasks' gradients with weights from any function of their dot products, such as TorchJD's weightings.

    Formula:
        w = weighting(G), for the Gram matrix Gᵢⱼ = ⟨gᵢ, gⱼ⟩
        .grad += Σᵢ wᵢ · gᵢ

    Args:
        weighting: A function from G, in float64 and free of the loss scale, to one weight for each task. If it has a
            `state_dict`, checkpoints hold that.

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
