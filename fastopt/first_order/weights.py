"""Other weights than the model's, such as their average: putting them into the model, and exporting them."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastopt.compat import fsdp
from fastopt.core import sharding
from fastopt.core.checkpoint import memory_of
from fastopt.core.declarations import Slot
from fastopt.core.formats import AVERAGE_UPDATES, REMAINDER
from fastopt.core.overwrites import Overwrites
from fastopt.core.state import States, conform, value_in
from fastopt.first_order import float32_weights
from fastopt.first_order.substitution import Substitution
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

    def exported(self, model: nn.Module, states: States, overwrites: Overwrites) -> dict[str, Any]:
        exact = float32_weights.exact_in(states, overwrites)

        def float32_weight(param: Tensor) -> Tensor:
            weight = exact(param)
            for others in self._substitutions:
                weight = others.of(param, states.get(param, {}), weight)
            return weight

        self._refuse_a_partition("float32_state_dict")
        exported = float32_weights.state_dict(model, float32_weight)
        return _apart_from(model, exported) if self._substitutions else exported

    @contextmanager
    def using(
        self, others: OtherWeights, states: States, substitution: Substitution, buffers: Mapping[Tensor, Tensor]
    ) -> Iterator[None]:
        """`states` has each of the optimizer's parameters, and `buffers` the other values of any that have them."""
        self._refuse_a_partition(others.method)
        if any(map(fsdp.is_flattened, states)):
            raise RuntimeError(
                f"FSDP1 may keep gathered weights that {others.method}() cannot reach, and would train on them. Use "
                f"FSDP2, or read {others.weights.key!r} from the optimizer's checkpoint."
            )

        def values() -> Iterator[tuple[Tensor, Tensor]]:
            """What training may change gets a copy, even if it has no other value."""
            for param, state in states.items():
                if (param.requires_grad or state) and not nn.parameter.is_lazy(param):
                    yield param, others.of(param, state, param.detach().clone())
            for buffer in dict.fromkeys(substitution.buffers):
                if not nn.parameter.is_lazy(buffer):
                    yield buffer, buffers.get(buffer, buffer).clone()

        outside = self._substitutions
        try:
            self._substitutions += (others,)
            substitution.begin(values())
            yield
        finally:
            try:
                self._substitutions = outside
                substitution.end()
            except BaseException:  # such as an interrupt, which must not leave the model half restored
                substitution.end()
                raise

    def refuse_inside_a_block(self, method: str, harm: str = "Leaving {block}() would undo {method}()") -> None:
        if self._substitutions:
            harm = harm.format(block=self._substitutions[-1].method, method=method)
            raise RuntimeError(f"{harm}. Call it outside that block.")

    def _refuse_a_partition(self, method: str) -> None:
        if self.is_a_partition:
            raise RuntimeError(
                f"Under ZeroRedundancyOptimizer each rank has the state of only some parameters, so {method}() would "
                "mix two kinds of weights. Load the consolidated state_dict() into a plain optimizer, and use that."
            )


def _apart_from(model: nn.Module, exported: dict[str, Any]) -> dict[str, Any]:
    """Put copies in place of the model's own tensors, such as its buffers, which training would go on changing."""
    model_memory = {memory_of(tensor) for tensor in (*model.parameters(), *model.buffers())} - {0}
    copy_of = functools.cache(lambda tensor: tensor.clone())  # tied weights stay tied
    exported.update({name: copy_of(entry) for name, entry in exported.items() if memory_of(entry) in model_memory})
    return exported


@torch.no_grad()
def leave_in_the_model(params: Sequence[Tensor], states: States, overwrites: Overwrites) -> None:
    """Give each parameter its average if it has one, and else its exact value. A further run starts from that alone."""
    exact = float32_weights.exact_in(states, overwrites)
    for module in fsdp.modules_holding(params):
        fsdp.drop_gathered_weights(module)
    for place, param in enumerate(params):
        if state := states.get(param):
            float32_weights.round_into(param, THE_AVERAGE.of(param, state, exact(param)), seed=place)
            for key in state.keys() & {REMAINDER.key, AVERAGE_STARTED.key, AVERAGE_UPDATES.key}:
                state[key] = torch.zeros_like(state[key])  # a checkpoint may share the old one
