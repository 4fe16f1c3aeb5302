"""Other weights than the model's, such as their average: putting them into the model, and exporting them."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastopt.compat import fsdp
from fastopt.core import checks, sharding
from fastopt.core.checkpoint import StateDict, memory_of
from fastopt.core.declarations import Group, Slot
from fastopt.core.formats import REMAINDER
from fastopt.core.state import States, conform, value_in
from fastopt.first_order import float32_weights
from fastopt.reference.average import AVERAGE, AVERAGE_STARTED


class OtherWeights(NamedTuple):
    """A second set of weights in the state, which starts at each tensor's first update."""

    method: str  # the one that puts them into the model
    weights: Slot
    started: Slot

    def of(self, param: Tensor, state: dict[str, Any], otherwise: Tensor) -> Tensor:
        """The parameter's other weights, in the dtype of `otherwise`, which stands where they have not started."""
        if state.get(self.weights.key) is None:
            return otherwise
        weight, slots = torch.empty_like(otherwise), (self.weights, self.started)
        others, started = (sharding.local(conform(param, value_in(state, slot), slot, set())) for slot in slots)
        sharding.local(weight).copy_(torch.where(started, others, sharding.local(otherwise)))
        return weight


THE_AVERAGE = OtherWeights("using_ema_weights", AVERAGE, AVERAGE_STARTED)


class Weights:
    """Knows which weights the model has at present."""

    def __init__(self, is_a_partition: bool) -> None:
        """The optimizer `is_a_partition` if it is one of several that ZeroRedundancyOptimizer has built."""
        self.is_a_partition = is_a_partition
        self._substitutions: tuple[OtherWeights, ...] = ()  # for each `with` block that has been entered

    def __reduce__(self) -> tuple:
        return Weights, (self.is_a_partition,)

    def exported(self, model: nn.Module, states: States) -> dict[str, Any]:
        def float32_weight(param: Tensor) -> Tensor:
            state = states.get(param, {})
            weight = float32_weights.exact(param, state.get(REMAINDER.key))
            for others in self._substitutions:
                weight = others.of(param, state, weight)
            return weight

        self._refuse_a_partition("float32_state_dict")
        exported = float32_weights.state_dict(model, float32_weight)
        return _apart_from(model, exported) if self._substitutions else exported

    @contextmanager
    def using(self, others: OtherWeights, params: Sequence[Tensor], all_states: States) -> Iterator[None]:
        self._refuse_a_partition(others.method)
        states = {param: all_states.get(param, {}) for param in params}
        if any(map(fsdp.is_flattened, states)):
            raise RuntimeError(
                f"FSDP1 may keep gathered weights that {others.method}() cannot reach, and would train on them. Use "
                f"FSDP2, or read {others.weights.key!r} from the optimizer's checkpoint."
            )
        kept = {p: p.detach().clone() for p, state in states.items() if state.get(others.weights.key) is not None}
        sharded = fsdp.modules_holding(kept) if any(map(sharding.is_sharded_type, kept)) else []
        self._substitutions += (others,)
        try:
            _assign(((param, others.of(param, states[param], weight)) for param, weight in kept.items()), sharded)
            yield
        finally:
            self._substitutions = self._substitutions[:-1]
            _assign(kept.items(), sharded)

    def refuse_inside_a_block(self, method: str) -> None:
        if self._substitutions:
            block = self._substitutions[-1].method
            raise RuntimeError(f"Leaving {block}() would undo {method}(). Call it outside that block.")

    def _refuse_a_partition(self, method: str) -> None:
        if self.is_a_partition:
            raise RuntimeError(
                f"Under ZeroRedundancyOptimizer each rank has the state of only some parameters, so {method}() would "
                "mix two kinds of weights. Load the consolidated state_dict() into a plain optimizer, and use that."
            )


def ema_decay_of(group: Group) -> float | None:
    return None if (decay := group.get("ema_decay")) is None else checks.FRACTION.check("ema_decay", decay)


def ema_decays(groups: list[Group]) -> list[float | None]:
    """Each group's `ema_decay`, or an empty list if no group has one."""
    has_none = list(map(dict.get, groups, repeat("ema_decay"))).count(None) == len(groups)
    return [] if has_none else list(map(ema_decay_of, groups))


def lacks_its_average(state_dict: StateDict) -> bool:
    averaged = (group for group in state_dict["param_groups"] if group.get("ema_decay") is not None)
    states = (state_dict["state"].get(key) for group in averaged for key in group["params"])
    return any(AVERAGE.key not in state for state in states if state)


def _apart_from(model: nn.Module, exported: dict[str, Any]) -> dict[str, Any]:
    """Put copies in place of the model's own tensors, such as its buffers, which training would go on changing."""
    model_memory = {memory_of(tensor) for tensor in (*model.parameters(), *model.buffers())} - {0}
    copy_of = functools.cache(lambda tensor: tensor.clone())  # tied weights stay tied
    exported.update({name: copy_of(entry) for name, entry in exported.items() if memory_of(entry) in model_memory})
    return exported


def _assign(weights: Iterable[tuple[Tensor, Tensor]], sharded_modules: list[Any]) -> None:
    for module in sharded_modules:
        module.reshard()  # or it would go on with the weights that its last forward pass gathered
    with torch.no_grad():
        for param, weight in weights:
            param.copy_(weight)
    torch.clear_autocast_cache()  # which may hold casts of the other weights
