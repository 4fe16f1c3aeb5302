"""A leaf's hooks, above all those that run when its `.grad` has been accumulated."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

from torch import Tensor

_hooks_of = attrgetter("_post_accumulate_grad_hooks")


def suspend(leaf: Tensor) -> Callable[[], None] | None:
    """Returns the function that brings them back, if there are any. Autograd holds this very dict."""
    hooks: dict[int, Any] | None = _hooks_of(leaf)
    if not hooks:
        return None
    suspended = dict(hooks)
    hooks.clear()
    return lambda: hooks.update(suspended)


def run(leaves: Iterable[Tensor]) -> None:
    for leaf in filter(_hooks_of, leaves):
        for hook in list(_hooks_of(leaf).values()):
            hook(leaf)


def may_replace_gradient(leaf: Tensor) -> bool:
    """Whether it has a hook from `register_hook`."""
    return bool(leaf._backward_hooks)
