"""The tasks of a merger: how many there are, what they are called, and which of them some losses are for."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

from torch import Tensor

from fastopt.core import checks
from fastopt.core.checks import plain
from fastopt.multi_task.declarations import MAX_TASKS

Losses = Iterable[Tensor | None] | Mapping[Any, Tensor | None] | Tensor


class Tasks(NamedTuple):
    number: int
    names: tuple[str, ...] | None = None

    @classmethod
    def read(cls, num_tasks: Any) -> "Tasks":
        """Read `num_tasks`, which is a number or a sequence of names."""
        if not isinstance(num_tasks, Iterable) or isinstance(num_tasks, str) or getattr(num_tasks, "ndim", 1) == 0:
            return cls(checks.integer("num_tasks", num_tasks, high=MAX_TASKS))
        names = list(num_tasks)
        are_names = all(isinstance(name, str) for name in names) and 0 < len(set(names)) == len(names) <= MAX_TASKS
        if not are_names or isinstance(num_tasks, set | frozenset):
            raise checks.invalid("num_tasks", num_tasks, f"a number, or a list of 1 to {MAX_TASKS} different strings")
        return cls(len(names), tuple(map(plain, names)))

    @classmethod
    def implied_by(cls, losses: Any, listed: dict[Any, Tensor | None]) -> "Tasks":
        if isinstance(losses, Mapping) and not all(isinstance(key, Integral) for key in listed):
            return cls.read(list(listed))
        return cls(checks.integer("the number of losses", max(listed, default=-1) + 1, high=MAX_TASKS))

    def index_of(self, key: Any) -> int:
        if self.names and key in self.names:
            return self.names.index(key)
        if isinstance(key, Integral) and not isinstance(key, bool) and 0 <= int(key) < self.number:
            return int(key)
        known = f"{', '.join(map(repr, self.names))}, with" if self.names else "not named, and have"
        raise ValueError(
            f"There is no task {key!r}. The tasks are {known} the indices 0 to {self.number - 1}. To have others, pass "
            "all their names as num_tasks."
        )

    def given(self, listed: dict[Any, Tensor | None]) -> dict[int, Tensor]:
        """The losses by their tasks' indices, in order, without those that are None."""
        indexed = {self.index_of(key): loss for key, loss in listed.items()}
        if len(indexed) < len(listed):
            raise ValueError(f"The keys {list(listed)} give one task two losses. Add those, or call backward twice.")
        return {task: loss for task in sorted(indexed) if (loss := indexed[task]) is not None}

    def saved(self) -> dict[str, Any]:
        """The tasks' entry in a checkpoint.

        Those without names have none, as `dcp.load` would miss it in older files.
        """
        return {"task_names": self.names} if self.names else {}

    def validation_error(self, names: Any) -> str | None:
        """Why statistics that were saved under these names, or None, do not serve. They go by the tasks' order."""
        if names is None:
            return None
        if isinstance(names, list | tuple):
            agrees = tuple(names) == self.names if self.names else len(names) == self.number
            if agrees:
                return None
        return f"its tasks are {names!r}, not {self.names or self.number}; match num_tasks"


def listed_losses(losses: Any) -> dict[Any, Tensor | None]:
    """Each loss under its key or its place."""
    forms = "Pass one loss per task, in a sequence, a mapping or a 1-D tensor"
    if isinstance(losses, Tensor) and losses.dim() != 1:
        raise ValueError(f"{forms}, not the shape {tuple(losses.shape)}.")
    if not isinstance(losses, Iterable):
        raise ValueError(f"{forms}, not a {type(losses).__name__}.")
    listed = dict(losses.items() if isinstance(losses, Mapping) else enumerate(losses))
    for key, loss in listed.items():
        if isinstance(loss, Tensor) and loss.numel() != 1:
            raise ValueError(
                f"Each loss must be a scalar, but loss {key!r} has the shape {tuple(loss.shape)}. Use mean()."
            )
        if not isinstance(loss, Tensor | None):
            raise ValueError(
                f"Loss {key!r} is a {type(loss).__name__}. Pass a tensor, or None for a task without a loss."
            )
    return listed
