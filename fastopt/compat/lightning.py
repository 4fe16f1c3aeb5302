"""Working through Lightning's and Fabric's wrappers.

Each is an instance of a new subclass of the optimizer's class, and passes only reads of attributes on to the optimizer.
A method that ran on such a proxy would leave whatever it assigns there, where `step` never sees it.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer


def complete_if_a_proxy(cls: Any, base: type) -> None:
    """Make a proxy's methods call the original's, and pass assignments of public attributes on.

    `cls` is any new subclass of `base`.
    """
    wrapper = cls.__bases__[0]
    if issubclass(wrapper, base) or not hasattr(wrapper, "__getattr__"):
        return
    for name in set(dir(cls)).difference(vars(cls), dir(wrapper)):
        if not name.startswith("_") and inspect.isfunction(inspect.getattr_static(cls, name)):
            setattr(cls, name, _calling_the_original(cls, name))
    cls.__setattr__ = _assign


def _original_of(proxy: object) -> Any:
    held = (each for each in vars(proxy).values() if isinstance(each, Optimizer))
    return next((each for each in held if isinstance(proxy, type(each))), None)


def _calling_the_original(cls: Any, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(cls, name))
    def method(proxy: Any, *arguments: Any, **options: Any) -> Any:
        return getattr(_original_of(proxy) or super(cls, proxy), name)(*arguments, **options)

    return method


def _assign(proxy: object, name: str, value: Any) -> None:
    original = _original_of(proxy)
    # A scheduler replaces the proxy's `step`, which calls the original's.
    is_own = name.startswith("_") or not hasattr(original, name) or callable(getattr(type(proxy), name, None))
    if is_own:
        object.__setattr__(proxy, name, value)
    else:
        setattr(original, name, value)
