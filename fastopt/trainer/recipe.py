"""Building an optimizer from a class, its keywords and a trainer's arguments."""

import inspect
from typing import Any

from torch import nn

from fastopt.core.declarations import Group
from fastopt.first_order import registry
from fastopt.first_order.base import FirstOrderOptimizer
from fastopt.matrix.kfac.optimizer import KFAC
from fastopt.matrix.muon.optimizer import Muon
from fastopt.reference.lamb import LAMB

_FROM_THE_TRAINER = ("params", "model")


class Recipe:
    def __init__(self, optimizer: str | type, keywords: dict[str, Any]) -> None:
        self._cls, self.keywords = _class_of(optimizer), keywords
        self._names = _keywords_of(self._cls)
        if unknown := sorted(keywords.keys() - self._names):
            raise TypeError(
                f"attach cannot pass {', '.join(unknown)} to {self._cls.__name__}. It takes the parameters and the "
                f"model from the trainer, and these keywords from you: {', '.join(sorted(self._names))}."
            )

    def build(self, model: nn.Module, decaying: set[str], arguments: Any, max_grad_norm: float | None) -> Any:
        """`decaying` names the parameters that the trainer would decay."""
        cls, eps = self._cls, "adam_eps" if issubclass(self._cls, Muon) else "eps"
        offered = {
            "lr": arguments.learning_rate,
            "betas": (arguments.adam_beta1, arguments.adam_beta2),
            eps: arguments.adam_epsilon,
            "weight_decay": arguments.weight_decay,
            "max_grad_norm": max_grad_norm,
        }
        settings = {name: value for name, value in offered.items() if name in self._names} | self.keywords
        trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
        groups: list[Group] = [
            {"params": [param for name, param in trained.items() if name in decaying]},
            {"params": [param for name, param in trained.items() if name not in decaying], "weight_decay": 0.0},
        ]
        if cls._algorithm == LAMB and not settings.keys() & {"always_adapt", "use_nvlamb"}:
            groups[0]["always_adapt"] = True  # or Trainer's default decay of 0 would leave plain Adam
        if issubclass(cls, Muon):
            return cls([group for group in groups if group["params"]], model=model, **settings)
        if issubclass(cls, KFAC):
            return cls(model, params=groups, **settings)
        return cls(groups, model=model, **settings)


def _class_of(optimizer: Any) -> Any:
    classes = [*registry.classes(), KFAC]
    if isinstance(optimizer, type) and issubclass(optimizer, FirstOrderOptimizer):
        return optimizer
    for cls in classes:
        if isinstance(optimizer, str) and optimizer.lower() == cls.__name__.lower():
            return cls
    names = ", ".join(repr(cls.__name__) for cls in classes)
    found = repr(optimizer) if isinstance(optimizer, str | type) else f"object of the type {type(optimizer).__name__}"
    raise ValueError(f"attach does not know the optimizer {found}. Pass one of {names}, or that class of fastopt.")


def _keywords_of(cls: type) -> set[str]:
    """Those of its constructor, and of each base's to which it passes the rest on."""
    names: set[str] = set()
    for base in cls.__mro__:
        parameters = inspect.signature(base).parameters.values()
        names |= {each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
        if all(each.kind != each.VAR_KEYWORD for each in parameters):
            break
    return names.difference(_FROM_THE_TRAINER)
