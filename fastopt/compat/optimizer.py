"""The checkpoint hooks of `torch.optim.Optimizer`, for classes that save and load in their own way."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

StateDict = dict[str, Any]


def save_with_hooks(optimizer: Optimizer, save: Callable[[], StateDict]) -> StateDict:
    for pre_hook in optimizer._optimizer_state_dict_pre_hooks.values():
        pre_hook(optimizer)
    state_dict = save()
    for post_hook in optimizer._optimizer_state_dict_post_hooks.values():
        state_dict = post_hook(optimizer, state_dict) or state_dict
    return state_dict


def load_with_hooks(optimizer: Optimizer, state_dict: StateDict, load: Callable[[StateDict], None]) -> None:
    state_dict = state_dict.copy()
    for pre_hook in optimizer._optimizer_load_state_dict_pre_hooks.values():
        if (changed := pre_hook(optimizer, state_dict)) is not None:
            state_dict = changed
    load(state_dict)
    for post_hook in optimizer._optimizer_load_state_dict_post_hooks.values():
        post_hook(optimizer)


def attributes_to_copy(optimizer: Optimizer) -> dict[str, Any]:
    """As in torch.optim, hooks and a scheduler's patch of `step` stay behind."""
    return {key: value for key, value in vars(optimizer).items() if not key.startswith("_optimizer_") and key != "step"}
