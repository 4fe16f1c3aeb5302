"""Making the optimizers available to timm's factory."""

from fastopt.first_order.lamb import Lamb
from fastopt.first_order.radam import RAdam
from fastopt.first_order.rangerlars import RangerLars


def register_with_timm() -> None:
    """Add "fastlamb", "fastradam" and "fastrangerlars" to the names that `create_optimizer_v2` knows."""
    try:
        from timm.optim._optim_factory import OptimInfo, default_registry
    except ImportError as error:
        raise ImportError("register_with_timm needs a recent timm: pip install -U timm") from error
    for cls in (Lamb, RAdam, RangerLars):
        # timm reads only what follows the last underscore, so "fast_lamb" would select its own.
        name = f"fast{cls.__name__.lower()}"
        if name not in default_registry.list_optimizers():
            default_registry.register(OptimInfo(name, cls, f"fastopt's fused {cls.__name__}", has_betas=True))
