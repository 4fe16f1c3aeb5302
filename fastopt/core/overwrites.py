"""Which weights have been loaded or overwritten since the step that left their remainders."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from fastopt.compat.tensors import version_of


class Overwrites:
    """PyTorch counts each tensor's writes, except those through `.data`."""

    def __init__(self, overwritten: Sequence[Tensor] = ()) -> None:
        self._weights, self._versions = overwritten, [-1] * len(overwritten)

    def __reduce__(self) -> tuple:
        return Overwrites, (self.weights(),)

    def note_step(self, weights: Sequence[Tensor]) -> None:
        """These are all the weights that have remainders."""
        self._weights, self._versions = weights, list(map(version_of, weights))

    def note_matching(self, weights: Iterable[Tensor]) -> None:
        """These weights match their remainders as they are now."""
        versions = dict(zip(self._weights, self._versions)) | {weight: version_of(weight) for weight in weights}
        self._weights, self._versions = list(versions), list(versions.values())

    def weights(self) -> list[Tensor]:
        return [weight for weight, version in zip(self._weights, self._versions) if version_of(weight) != version]
