"""The hooks of `torch.optim.Optimizer`, for classes that step, save and load in their own way."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch.autograd import profiler
from torch.optim import Optimizer

try:
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    _CAN_SEE_HOOKS = hasattr(profiler, "_is_profiler_enabled")
except ImportError:  # they only save time, and every step can go through PyTorch's wrapper
    _CAN_SEE_HOOKS = False

StateDict = dict[str, Any]
Method = TypeVar("Method")


def make_step_lean(cls: Any) -> None:
    """Have `step` go through PyTorch's wrapper only for a hook or a profiler, as its label takes long to set."""
    if _CAN_SEE_HOOKS and not getattr(cls.step, "hooked", False):
        cls.step = _hooked_when_needed(cls.step)


def _hooked_when_needed(step: Any) -> Any:
    with_hooks = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def whole(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        has_own_hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        has_global_hooks = _global_optimizer_pre_hooks or _global_optimizer_post_hooks
        if has_own_hooks or has_global_hooks or profiler._is_profiler_enabled:
            return with_hooks(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    whole.hooked = True  # type: ignore[attr-defined]
    return whole


def save_with_hooks(optimizer: Optimizer, save: Callable[[], StateDict]) -> StateDict:
    for pre_hook in optimizer._optimizer_state_dict_pre_hooks.values():
        pre_hook(optimizer)
    state_dict = save()
    for post_hook in optimizer._optimizer_state_dict_post_hooks.values():
        state_dict = post_hook(optimizer, state_dict) or state_dict
    return state_dict


def load_with_hooks(optimizer: Optimizer, state_dict: StateDict, load: Callable[[StateDict], None]) -> None:
    state_dict = dict(state_dict) if isinstance(state_dict, Mapping) else state_dict  # `load` refuses any other
    for pre_hook in optimizer._optimizer_load_state_dict_pre_hooks.values():
        if (changed := pre_hook(optimizer, state_dict)) is not None:
            state_dict = changed
    with torch.inference_mode(False), torch.no_grad():  # the state must outlive an inference-mode block
        load(state_dict)
    for post_hook in optimizer._optimizer_load_state_dict_post_hooks.values():
        post_hook(optimizer)


def attributes_to_copy(optimizer: Optimizer) -> dict[str, Any]:
    """The attributes that a copy gets. As in torch.optim, hooks and a scheduler's patch of `step` stay behind."""
    return {key: value for key, value in vars(optimizer).items() if not key.startswith("_optimizer_") and key != "step"}


def then(finish: Callable[[Any], None]) -> Callable[[Method], Method]:
    """Make `step` call `finish(optimizer)` after the step hooks too, and only if nothing has raised."""

    def decorate(step: Any) -> Any:
        with_hooks = Optimizer.profile_hook_step(step)

        @functools.wraps(step)
        def whole(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = with_hooks(self, *args, **kwargs)
            finish(self)
            return result

        whole.hooked = True  # type: ignore[attr-defined]
        return whole

    return decorate
