"""Which weights have been loaded or overwritten since the step that left their remainders."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from fastopt.compat.tensors import version_of


class Overwrites:
    """PyTorch counts each tensor's writes, except those through `.data`."""

    def __init__(self, weights: Sequence[Tensor] = (), overwritten: Iterable[Tensor] = ()) -> None:
        self._weights = weights
        self._versions = {id(weight): version_of(weight) for weight in weights} | dict.fromkeys(
            map(id, overwritten), -1
        )

    def __reduce__(self) -> tuple:
        return Overwrites, (self._weights, self.weights())

    def note_step(self, weights: Sequence[Tensor]) -> None:
        """These are all the weights that have remainders. Those without a gradient have not been stepped."""
        idle = {id(each): self._versions.get(id(each), version_of(each)) for each in weights if each.grad is None}
        self._weights, self._versions = weights, dict(zip(map(id, weights), map(version_of, weights))) | idle

    def note_matching(self, weights: Iterable[Tensor]) -> None:
        """These weights match their remainders as they are now."""
        weights = list(weights)
        self._weights = list(dict.fromkeys([*self._weights, *weights]))
        self._versions |= {id(weight): version_of(weight) for weight in weights}

    def weights(self) -> list[Tensor]:
        return [weight for weight in self._weights if version_of(weight) != self._versions[id(weight)]]
