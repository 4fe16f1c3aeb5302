"""timm's registry of optimizers."""


def register(name: str, cls: type, description: str, has_eps: bool, has_betas: bool) -> None:
    try:
        from timm.optim._optim_factory import OptimInfo, default_registry
    except ImportError as error:
        raise ImportError("register_with_timm needs a recent timm: pip install -U timm") from error
    if name not in default_registry.list_optimizers():
        default_registry.register(OptimInfo(name, cls, description, has_eps=has_eps, has_betas=has_betas))
