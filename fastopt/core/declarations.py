"""What an algorithm is declared with: the types of its settings, and the slots of its state."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import torch
from torch import Tensor

from fastopt.core import checks

Group = dict[str, Any]  # a parameter group
Scalar = Tensor | float  # a 0-dim tensor where reading the number would be a host synchronisation

# A Config is a NamedTuple whose fields have these types, bool, a `Literal` of texts, or `Annotated[type, its check]`.
# Each is checked at every step. A kernel sees a `Literal` as a flag for each text, and sees no other text or tuple.
Rate = Annotated[Scalar, lambda name, rate: rate]  # `checks.rate_of` needs the whole group
Decay = Annotated[float, checks.DECAY.check]
Fraction = Annotated[float, checks.FRACTION.check]
NonNegative = Annotated[float, checks.NON_NEGATIVE.check]
Positive = Annotated[float, checks.POSITIVE.check]
Period = Annotated[int, functools.partial(checks.integer, high=2**62)]


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """What arithmetic on a tensor runs in."""
    return torch.float32 if dtype.itemsize < 4 else dtype


@functools.cache
def scalar_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64  # Apple's GPUs have no float64


# The elements that share a scale in 8 bits. They follow the logical order, so as to be the same in any memory format.
SHRINKING = 2.0**-80  # float32 can add up the squares of any finite numbers times this
FADING_NORM = 0.5  # Muon's X has a norm of about 0.7 or more, until its U is below ε and the step is to fade
BLOCK = 32


def blocked_axis(shape: Sequence[int]) -> int:
    """The last axis from which on the elements make whole blocks, or 0 if a row does not."""
    return next((axis for axis in range(len(shape) - 1, 0, -1) if math.prod(shape[axis:]) % BLOCK == 0), 0)


def scales_shape(shape: Sequence[int], axis: int | None = None) -> tuple[int, ...]:
    """The shape of a tensor's scales.

    It keeps the axes before the blocked one, so that scales shard as their tensor does.
    """
    axis = blocked_axis(shape) if axis is None else axis
    return (*shape[:axis], math.prod(shape[axis:]) // BLOCK)


SlotKind = Literal["value", "counter", "group counter", "diagnostic", "average", "remainder", "seed", "codes", "scales"]


class Slot(NamedTuple):
    """One entry of a parameter's state. It is a column of the table, and a key of a checkpoint.

    A "counter" is advanced for the algorithm, which sees the count of the step that it is taking. So is a
    "group counter", which is kept in the parameter's group. A "diagnostic" is written for the user, and never read.
    The other kinds belong to the average of the weights and to `formats.py`, and no algorithm declares them.
    """

    key: str
    shape: tuple[int, ...] | None = None  # None: the parameter's shape, layout and sharding
    dtype: torch.dtype | None = None  # None: the parameter's working dtype
    initial: float = 0.0
    kind: SlotKind = "value"
    optional: bool = False  # a checkpoint may lack it
    only_if: str | None = None  # the setting that a group must have turned on
    moment: int = 0  # 1 for an average of gradients, and 2 for one of their squares, which 8 bits can store
    stores: str = ""  # the column that it helps to store
    start_of: str = ""  # the slot that holds nothing until this flag is set

    @property
    def lies_like_its_weight(self) -> bool:
        """Whether the slot's tensor has its weight's memory format. Any other is contiguous."""
        return self.shape is None and self.kind not in ("codes", "scales")

    def shape_for(self, param: Tensor) -> tuple[int, ...]:
        if self.kind == "scales":
            return scales_shape(param.shape)
        return param.shape if self.shape is None else self.shape

    def dtype_for(self, param: Tensor) -> torch.dtype:
        return self.dtype or working_dtype(param.dtype if self.shape is None else param.dtype.to_real())


STEP = Slot("step", (), torch.float32, kind="counter")  # float32, as in torch.optim


def group_counter(key: str) -> Slot:
    return Slot(key, (), torch.int64, kind="group counter")


def diagnostic(key: str, initial: float = 0.0) -> Slot:
    return Slot(key, (), initial=initial, kind="diagnostic", optional=True)


class Algorithm(NamedTuple):
    """A first-order algorithm. Its kernel rule, if it has one, is `RULE` in the module of this name in `kernels`.

    An `elementwise` one may be handed any piece or shard of a tensor, and yields for its norms. Any other is handed
    whole matrices, one at a time.
    """

    name: str
    config: type
    slots: tuple[Slot, ...]
    reference: Callable[[Tensor, Tensor, Any, Any], Any]  # (weight, grad, state, config), which works in place
    elementwise: bool = False

    @property
    def needs_norms(self) -> bool:
        """Equations that take a norm over a whole tensor yield there."""
        return inspect.isgeneratorfunction(self.reference)

    @property
    def group_counter(self) -> str | None:
        return next((slot.key for slot in self.slots if slot.kind == "group counter"), None)
