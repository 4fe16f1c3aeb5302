"""The hooks of `torch.optim.Optimizer`, for classes that step, save and load in their own way."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

StateDict = dict[str, Any]
Step = TypeVar("Step")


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
    """As in torch.optim, hooks and a scheduler's patch of `step` stay behind."""
    return {key: value for key, value in vars(optimizer).items() if not key.startswith("_optimizer_") and key != "step"}


def then(finish: Callable[[Any], None]) -> Callable[[Step], Step]:
    """For `step`: call `finish(optimizer)` after the step hooks too, and only if nothing has raised."""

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
