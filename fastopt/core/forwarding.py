"""Public attributes that belong to a part of an object."""

from typing import Any


def forwarded(part: str, name: str) -> Any:
    return property(
        lambda self: getattr(getattr(self, part), name), lambda self, new: setattr(getattr(self, part), name, new)
    )
