"""Making the optimizers available to timm's factory."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from fastopt.compat import timm
from fastopt.first_order import registry
from fastopt.matrix.muon.optimizer import Muon


def register_with_timm() -> None:
    """Let timm's `create_optimizer_v2` build fastopt's classes.

    Their names are `"fastadamw"`, `"fastlamb"`, `"fastradam"`, `"fastrangerlars"` and `"fastmuon"`. Given a model,
    `"fastmuon"` sorts its layers as `Muon.for_model` does, within timm's groups.

    Example:
        >>> import torch, fastopt
        >>> model = torch.nn.Linear(8, 2)
        >>> from timm.optim import create_optimizer_v2
        >>> fastopt.register_with_timm()
        >>> type(create_optimizer_v2(model, "fastlamb", lr=1e-3)) is fastopt.Lamb
        True
    """
    for name, cls in registry.by_algorithm().items():
        arguments = inspect.signature(cls).parameters
        flags = {f"has_{key}": key in arguments for key in ("eps", "betas", "momentum")}
        build = cls if "foreach" in arguments else functools.partial(_without_foreach, _muon if cls is Muon else cls)
        # timm reads only what follows the last underscore, so "fast_lamb" would select its own.
        timm.register(f"fast{name}", build, f"fastopt's fused {cls.__name__}", **flags)


def _without_foreach(build: Callable[..., Any], params: Any, foreach: bool | None = None, **keywords: Any) -> Any:
    """timm passes it to any class, if the user has given it."""
    return build(params, **keywords)


def _muon(params: Any, **keywords: Any) -> Muon:
    if "eps" in keywords:  # timm has one for both steps
        keywords.setdefault("adam_eps", keywords["eps"])
    if isinstance(model := timm.model_being_optimized(), nn.Module):
        groups = list(params)
        return Muon([each for each in groups if not isinstance(each, dict) or each["params"]], model=model, **keywords)
    return Muon(params, **keywords)
