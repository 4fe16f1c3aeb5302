"""Finding a wrapper on the call stack, where it leaves no mark on the optimizer. Never do this at every step."""

import inspect
import sys
import traceback
from types import FrameType
from typing import Any


def calling_object(method: str, cls: type) -> Any:
    """The instance of `cls` whose `method` has led to this call, or None."""
    for frame in _frames():
        if frame.f_code.co_name == method and isinstance(frame.f_locals.get("self"), cls):
            return frame.f_locals["self"]
    return None


def argument_of(function: str, name: str) -> Any:
    """The value of that argument in a function that has led to this call, or None."""
    for frame in _frames():
        if frame.f_code.co_name == function and name in frame.f_locals:
            return frame.f_locals[name]
    return None


def zero_group() -> Any:
    """The process group of a ZeroRedundancyOptimizer that is building an optimizer, if one is."""
    cls = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)
    return cls and getattr(calling_object("_init_local_optimizer", cls), "process_group", None)


def is_being_prepared() -> bool:
    """Whether accelerate is wrapping an optimizer, which it does by passing its state through a checkpoint."""
    cls = getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", None)
    return cls is not None and calling_object("__init__", cls) is not None


def is_deepspeed() -> bool:
    return any(frame.f_globals.get("__name__", "").startswith("deepspeed.") for frame in _frames())


def _frames() -> list[FrameType]:
    """The call stack, from the innermost call outward."""
    return [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
