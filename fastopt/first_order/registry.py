"""fastopt's first-order classes that take parameters, for whatever must know them all."""

import inspect
from collections.abc import Iterator
from typing import Any

from fastopt.first_order.base import FirstOrderOptimizer


def classes() -> list[type[FirstOrderOptimizer]]:
    own = (cls for cls in _descendants(FirstOrderOptimizer) if cls.__module__.startswith("fastopt."))
    public = (cls for cls in own if not cls.__name__.startswith("_") and "params" in _positional(cls))
    return sorted(public, key=lambda cls: cls.__name__)


def by_algorithm() -> dict[str, type[FirstOrderOptimizer]]:
    """For each algorithm, the class that has its name; any other is a further signature for it."""
    return {cls._algorithm.name: cls for cls in classes() if cls.__name__.lower() == cls._algorithm.name}


def _descendants(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _descendants(subclass)


def _positional(cls: type) -> list[str]:
    return [name for name, each in inspect.signature(cls).parameters.items() if each.kind != each.KEYWORD_ONLY]
