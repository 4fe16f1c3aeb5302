"""Making the optimizers available to timm's factory."""

import inspect

from fastopt.compat import timm
from fastopt.first_order import registry


def register_with_timm() -> None:
    """Let timm's `create_optimizer_v2` build `"fastadamw"`, `"fastlamb"`, `"fastradam"` and `"fastrangerlars"`.

    Example:
        >>> import torch, fastopt
        >>> model = torch.nn.Linear(8, 2)
        >>> from timm.optim import create_optimizer_v2
        >>> fastopt.register_with_timm()
        >>> type(create_optimizer_v2(model, "fastlamb", lr=1e-3)) is fastopt.Lamb
        True
    """
    for name, cls in registry.by_algorithm().items():
        takes = inspect.signature(cls).parameters
        # timm reads only what follows the last underscore, so "fast_lamb" would select its own.
        timm.register(f"fast{name}", cls, f"fastopt's fused {cls.__name__}", "eps" in takes, "betas" in takes)
