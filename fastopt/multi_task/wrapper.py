"""The wrapper: it merges, then steps the optimizer in it and the scaler, and saves all three as one checkpoint."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastopt.compat import grad_scaler, lightning
from fastopt.compat.dynamo import never_compiled
from fastopt.compat.optimizer import attributes_to_copy, load_with_hooks, save_with_hooks
from fastopt.compat.tensors import map_tensors
from fastopt.core import checks, validation
from fastopt.core.checkpoint import StateDict, detached_copy
from fastopt.core.docstrings import documented_like
from fastopt.core.optimizer import Optimizer, forwarded, run_closure, with_dicts_for_groups
from fastopt.core.writing import Writing
from fastopt.multi_task import foreign_checkpoint
from fastopt.multi_task.merger import Merger
from fastopt.multi_task.tasks import Losses, Tasks
from fastopt.multi_task.weighting import Weighting

Wrapped = torch.optim.Optimizer | ParamsT


@documented_like(Merger)
class Wrapper(torch.optim.Optimizer):
    """A wrapper's groups and state are those of `optimizer`. Given parameters instead, it moves no weights.

    Args:
        optimizer: The optimizer to step after each merge. Given parameters or groups instead, the class only merges.
        reduction: `"sum"`, or `"mean"` to divide by the number of tasks on the tensors that all of them reach.
        group_by: What counts as one gradient vector: the whole `"model"`, each `"param_group"` or each `"tensor"`.

    Attributes:
        optimizer: The optimizer inside, or `None`.
    """

    # In the first group, the one place that every checkpoint tool carries along whatever the parameters are.
    _checkpoint_key: ClassVar[str]

    param_groups, state, defaults = (forwarded("_inner", name) for name in ("param_groups", "state", "defaults"))
    backend = forwarded("_merger", "backend")
    scaler, cpu_offload = forwarded("_merger", "scaler"), forwarded("_merger", "cpu_offload")
    num_tasks, task_names = forwarded("_merger", "num_tasks"), forwarded("_merger", "task_names")
    last_merge = forwarded("_merger", "last_merge")
    reduction, group_by = forwarded("_weighting", "reduction"), forwarded("_weighting", "group_by")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        lightning.complete_if_a_proxy(cls, Wrapper)

    def __init__(
        self,
        optimizer: Wrapped,
        num_tasks: int | Iterable[str],
        method: Weighting,
        *,
        reduction: str = "sum",
        group_by: str = "model",
        **options: Any,
    ) -> None:
        """`options` are passed on to the merger."""
        name, wraps = type(self).__name__, isinstance(optimizer, torch.optim.Optimizer)
        if isinstance(optimizer, torch.optim.LBFGS) or hasattr(optimizer, "curv_type"):
            raise TypeError(
                f"{type(optimizer).__name__} needs more of the loss than a merged .grad, so {name} cannot wrap it. "
                "Use a first-order optimizer, or fastopt.KFAC."
            )
        if not wraps and (isinstance(optimizer, Tensor | torch.nn.Module | str) or not isinstance(optimizer, Iterable)):
            raise TypeError(
                f"{name} takes an optimizer, such as torch.optim.AdamW(params), or parameters such as "
                f"model.parameters(), not a {type(optimizer).__name__}."
            )
        self.optimizer: Any = None
        self._writing = Writing()
        self._weighting, self._tasks = method, Tasks.read(num_tasks)
        self.reduction, self.group_by = reduction, group_by
        self._merger = Merger([{"params": []}], {}, method, self._tasks, name, **options)
        params: Any = [{"params": []}] if wraps else with_dicts_for_groups(optimizer)
        super().__init__(params, {})  # which gives the groups to the merger, there being no optimizer yet
        self.optimizer = optimizer if wraps else None
        if wraps:
            self._merger._roster.add(self._current_merger()._params())
        self._prepare_weighting()

    @property
    def _inner(self) -> torch.optim.Optimizer:
        return self._merger if self.optimizer is None else self.optimizer

    def _current_merger(self) -> Merger:
        self._merger.param_groups = self.param_groups  # loading a checkpoint replaces an optimizer's list
        return self._merger

    def _prepare_weighting(self) -> None:
        merger = self._current_merger()
        merger._prepare_weighting(merger._managed())

    def _value_of_keyword(self, name: str, default: Any) -> Any:
        return getattr(self, name, getattr(self._weighting, name, default))

    def backward(self, losses: Losses, retain_graph: bool = False) -> None:
        self._current_merger().backward(losses, retain_graph)

    def merge(self) -> None:
        self._merger._notices.of_ignored_keys(self, self._value_of_keyword)
        self._current_merger().merge()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Merge the tasks' gradients if you have not, step the optimizer and the scaler, and clear all gradients.

        Without an optimizer it stops after the merge, and leaves `.grad` and the scaler to you.

        Returns:
            What `closure` returned, or `None`.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> optimizer = fastopt.UPGrad(torch.optim.AdamW(model.parameters()), num_tasks=2)
            >>> losses = list(model(torch.randn(4, 8)).square().mean(0))
            >>> optimizer.backward(losses)
            >>> optimizer.step()
        """
        self._writing.refuse_if_interrupted(type(self).__name__)
        if isinstance(self.optimizer, Optimizer):
            self.optimizer._writing.refuse_if_interrupted(type(self).__name__)
        result = run_closure(closure)
        self.merge()
        if self.optimizer is None:
            return result
        params = self._current_merger()._params()
        self._merger._model.refuse_if_only_newer_ones_train(type(self).__name__, params)
        if not isinstance(self.optimizer, Optimizer):  # which knows for itself when it begins to write
            self._writing.begin()
        if grad_scaler.is_in_use(self.scaler) and any(param.grad is not None for param in params):
            grad_scaler.hand_over(self.scaler, self, self.optimizer)
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        self._writing.begin()
        self.zero_grad()
        return result

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._merger._forget_totals()
        self._inner.zero_grad(set_to_none=set_to_none)
        self._writing.end()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(param_group)
        self._prepare_weighting()

    # Checkpoints

    @never_compiled
    def state_dict(self) -> dict[str, Any]:
        """Return the inner optimizer's checkpoint, with the method's and the scaler's state in its first group.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> optimizer = fastopt.UPGrad(torch.optim.AdamW(model.parameters()), num_tasks=2)
            >>> sorted(optimizer.state_dict())
            ['param_groups', 'state']
        """
        return save_with_hooks(self, self._save)

    def _save(self) -> dict[str, Any]:
        self._prepare_weighting()
        # Copies, which are small, so that a checkpoint from before the first step stays blank.
        with torch.inference_mode(False):
            entries = map_tensors(lambda tensor: tensor.detach().clone(), self._weighting.state_dict())
        entries |= self._tasks.saved()
        if self.scaler is not None:
            entries["scaler"] = self.scaler.state_dict()
        state_dict = self._inner.state_dict()
        state_dict["param_groups"][0][self._checkpoint_key] = entries
        return state_dict | {"param_groups": checks.plain(state_dict["param_groups"])}

    @never_compiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        load_with_hooks(self, state_dict, self._load)

    def _parts(self, state_dict: StateDict) -> tuple[StateDict, dict[str, Any]]:
        """The inner optimizer's checkpoint, and the wrapper's own entries."""
        validation.check_outline(state_dict)
        groups = [dict(group) for group in state_dict["param_groups"]]
        entries = groups[0].pop(self._checkpoint_key, None)
        if not isinstance(entries, dict):
            raise ValueError(f"its first group has no {self._checkpoint_key!r}; a bare optimizer's goes to .optimizer")
        return state_dict | {"param_groups": groups}, entries

    def _load(self, state_dict: StateDict) -> None:
        """The inner optimizer's load comes between this one's checks and its writes, since it may refuse too."""
        self._prepare_weighting()
        with validation.refusing(type(self).__name__):
            inner, entries = self._parts(state_dict)
            scaler = entries.get("scaler")
            if self.scaler is None or scaler == {}:  # a scaler that was off saves an empty dict
                scaler = None
            problem = self._tasks.validation_error(entries.get("task_names"))
            problem = problem or self._weighting.validation_error(entries)
            if not problem and scaler is not None:
                problem = validation.difference(scaler, grad_scaler.STATE, "scaler")
            if problem:
                raise ValueError(problem)
            validation.check_outline(inner)
            validation.check_groups(self.param_groups, inner)
            entries = detached_copy(entries)
            if not isinstance(self._inner, Optimizer):
                foreign_checkpoint.load(self._inner, inner)
        if isinstance(self._inner, Optimizer):
            self._inner.load_state_dict(inner)
        if scaler is not None:
            self.scaler.load_state_dict(scaler)
        self._weighting.load_state_dict(entries)
        self._writing.end()

    def __getstate__(self) -> dict[str, Any]:
        return attributes_to_copy(self)
