"""Which step each of a model's weights takes, kept up to date as the model changes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fastopt.compat.modules import own_weight
from fastopt.core import checks
from fastopt.core.declarations import Algorithm
from fastopt.matrix.kfac import orthogonal
from fastopt.matrix.kfac.layers import Layer, Verdict, survey
from fastopt.matrix.reading.routes import Route, Rules
from fastopt.reference.adamw import ADAMW
from fastopt.reference.kfac import KFAC
from fastopt.reference.muon import MUON, SPLIT_MUON
from fastopt.reference.orthogonal_kfac import ORTHOGONAL_KFAC


class Routing:
    """A copy has the settings and the `saved` routes, and finds the rest again."""

    def __init__(self, model: nn.Module, rules: Rules, max_factor_size: int, orthogonalize: bool) -> None:
        self._model, self._rules = model, rules
        self._max_factor_size = checks.integer("max_factor_size", max_factor_size)
        self.orthogonalize = checks.flag("orthogonalize", orthogonalize)
        if rules.output_layers and not self.orthogonalize:
            raise ValueError("output_layers counts only with orthogonalize=True. Name those layers in skip_layers.")
        self.saved = orthogonal.SavedRoutes()
        self.layers: list[Layer] = []
        self.preconditioned: frozenset[int] = frozenset()  # the ids of the weights that take K-FAC's step
        self.with_muon: dict[int, Route] = {}
        self._modules: list[nn.Module] = []
        self._outline: list[Any] | None = None

    def __reduce__(self) -> tuple:
        return Routing, (self._model, self._rules, self._max_factor_size, self.orthogonalize), {"saved": self.saved}

    def algorithm_of(self, param: Tensor) -> Algorithm:
        if (route := self.with_muon.get(id(param))) is not None:
            return MUON if route.split is None else SPLIT_MUON
        if id(param) not in self.preconditioned:
            return ADAMW
        return ORTHOGONAL_KFAC if self.orthogonalize else KFAC

    def has_many_matrices(self, param: Tensor) -> bool:
        return id(param) in self.with_muon and self.with_muon[id(param)].matrices == "batch"

    def verdicts(self, params: list[Tensor]) -> list[Verdict]:
        with_adamw = orthogonal.output_layers(self._model, self._rules, self.saved) if self.orthogonalize else {}
        return list(survey(self._model, params, self._rules.skip_layers, self._max_factor_size, with_adamw))

    def is_outdated(self, params: Sequence[Tensor], walks_the_modules: bool) -> bool:
        """Whether parameters or modules have been added, replaced, pruned or given a shape."""
        if walks_the_modules:
            self._modules = list(self._model.modules())
        is_reshaped = any(layer.weight.shape != layer.shape for layer in self.layers)
        return is_reshaped or self._outline_of(params) != self._outline

    def adopt(self, found: list[Layer], params: Sequence[Tensor]) -> None:
        # A layer that is the same stays the same object, since its sums may be under way.
        known = {(layer.module, id(layer.weight), layer.shape): layer for layer in self.layers}
        self.layers = [known.get((layer.module, id(layer.weight), layer.shape), layer) for layer in found]
        self._outline = self._outline_of(params)
        if self.orthogonalize:
            self.preconditioned = frozenset(id(layer.weight) for layer in self.layers)
            self.with_muon = orthogonal.with_muon(self._model, self._rules, self.saved, self.preconditioned)

    def _outline_of(self, params: Sequence[Tensor]) -> list[Any]:
        weights = map(own_weight, self._modules)
        return [*map(id, params), *map(type, params), *map(id, self._modules), *map(id, weights), self.saved]
