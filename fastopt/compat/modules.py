"""Private parts of `torch.nn`'s modules."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn


class HiddenHook:
    """A forward hook that copies and pickles of its module leave out, as does TorchScript."""


def add_hidden_hook(module: nn.Module, hook: Any, **options: bool) -> Callable[[], None]:
    """Return a function that takes it away again, and that keeps no module alive.

    Handles refer to the very dict of hooks, so it gets the methods itself. Calling the module reads its `items()`.
    """
    handle, hooks = module.register_forward_hook(hook, **options), weakref.ref(module._forward_hooks)

    def others() -> list[tuple[int, Any]]:
        return [(key, each) for key, each in (hooks() or {}).items() if not isinstance(each, HiddenHook)]

    methods = {
        "__reduce_ex__": lambda protocol: (OrderedDict, (), None, None, iter(others())),
        "values": lambda: [each for _, each in others()],
    }
    vars(module._forward_hooks).update(methods)

    def remove() -> None:
        handle.remove()
        if (left := hooks()) is not None and len(left) == len(others()):
            for name in methods:
                vars(left).pop(name, None)

    return remove


class _HookedParameters(dict):
    def __reduce_ex__(self, protocol: Any) -> tuple:
        return dict, (dict(self),)  # a copy of the module has no hook


def show_hooks_to_the_compiler(module: nn.Module, cls: type) -> None:
    """Make compiled code notice that a forward hook of that class has been added or removed.

    `torch.compile` reuses code that it made for a module without hooks, and would skip ours. It does check the type of
    the dict of parameters.
    """
    is_hooked = any(isinstance(hook, cls) for _, hook in module._forward_hooks.items())
    if is_hooked != isinstance(module._parameters, _HookedParameters):
        module._parameters = (_HookedParameters if is_hooked else dict)(module._parameters)


def persistent_buffers(modules: Iterable[nn.Module]) -> list[tuple[nn.Module, str, Tensor]]:
    """The buffers that a checkpoint has, each with its module and name. The others are caches."""
    found = ((module, *each) for module in modules for each in module.named_buffers(recurse=False))
    return [(module, name, buffer) for module, name, buffer in found if name not in module._non_persistent_buffers_set]


def own_weight(module: nn.Module) -> nn.Parameter | None:
    """The module's weight, or None if that is pruned or parametrized. Reading `module.weight` may work it out again."""
    return module._parameters.get("weight")
