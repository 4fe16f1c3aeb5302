"""Making the optimizers available to timm's factory."""

import inspect

from fastopt.compat import timm
from fastopt.first_order import registry


def register_with_timm() -> None:
    """Add "fastlamb", "fastadamw", "fastradam" and "fastrangerlars" to the names that `create_optimizer_v2` knows."""
    for name, cls in registry.by_algorithm().items():
        takes = inspect.signature(cls).parameters
        # timm reads only what follows the last underscore, so "fast_lamb" would select its own.
        timm.register(f"fast{name}", cls, f"fastopt's fused {cls.__name__}", "eps" in takes, "betas" in takes)
