"""With `orthogonalize`: which output layers take AdamW's step, and which other hidden matrices take Muon's."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastopt.compat.modules import own_weight
from fastopt.matrix.reading import outputs
from fastopt.matrix.reading.routes import Route, Rules

# Any other output layer, such as an autoencoder's, does better preconditioned.
_TAKE_ADAMW = (outputs.LISTED, outputs.NAMED, outputs.VOCABULARY)


class SavedRoutes(NamedTuple):
    """The steps that a loaded checkpoint's weights were taking, which format 3 chose by other rules."""

    with_adamw: frozenset[Tensor] = frozenset()
    preconditioned: frozenset[Tensor] = frozenset()

    @classmethod
    def of(cls, saved: Mapping[Tensor, Mapping[str, Any]]) -> "SavedRoutes":
        def having(prefix: str) -> frozenset[Tensor]:
            return frozenset(
                param for param, state in saved.items() if any(str(key).startswith(prefix) for key in state)
            )

        preconditioned = having("momentum_buffer") & having("input_factor")
        return cls(having("exp_avg_sq"), preconditioned) if preconditioned else cls()


def output_layers(model: nn.Module, rules: Rules, saved: SavedRoutes) -> dict[nn.Module, str]:
    found = rules.outputs(model).items()
    return {layer: why for layer, why in found if why in _TAKE_ADAMW and own_weight(layer) not in saved.preconditioned}


def with_muon(model: nn.Module, rules: Rules, saved: SavedRoutes, preconditioned: Collection[int]) -> dict[int, Route]:
    """The hidden matrices that K-FAC cannot precondition, by their ids."""
    others = ((param, route) for param, route in rules.routes(model).items() if id(param) not in preconditioned)
    return {id(param): route for param, route in others if route.matrices and param not in saved.with_adamw}
