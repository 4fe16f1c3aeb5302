"""Taking settings as people pass them, and refusing bad ones and bad tensors with what is allowed."""

import math
import operator
import sys
from collections.abc import Collection, Mapping, Sequence, Set
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.compat import fsdp

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
FLOATS_AND_COMPLEX = (*FLOATS, torch.complex64, torch.complex128)
_AS_IN_TORCH_OPTIM = {  # programs and PyTorch's own tests match these words
    "lr": "learning rate",
    "eps": "epsilon value",
    "betas[0]": "beta parameter at index 0",
    "betas[1]": "beta parameter at index 1",
}


class Range(NamedTuple):
    """The floats from `low` to `high`, both included."""

    low: float
    high: float
    text: str

    def check(self, name: str, value: Any) -> float:
        """Return the value as a float."""
        number = value if type(value) is float else _as_float(name, value)
        if not self.low <= number <= self.high:
            raise invalid(name, value, self.text)
        return number


NON_NEGATIVE = Range(0.0, sys.float_info.max, "finite and >= 0")
POSITIVE = Range(math.ulp(0.0), sys.float_info.max, "finite and > 0")
FINITE = Range(-sys.float_info.max, sys.float_info.max, "finite")
FRACTION = Range(0.0, 1.0, "in [0, 1]")
DECAY = Range(0.0, math.nextafter(1.0, 0.0), "in [0, 1)")


def plain(value: Any) -> Any:
    """The value in types that `torch.load` takes with `weights_only`. Tensors and unknown objects stay."""
    if type(value) in (float, int, bool, str, bytes) or isinstance(value, Tensor):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # `str` would give an enum's name
    if isinstance(value, Real | Decimal):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, Set):
        return set(map(plain, value))
    if isinstance(value, Sequence):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return plain(tuple(value) if value.ndim else value.tolist())
    return value


def invalid(name: str, value: Any, allowed: str) -> ValueError:
    return ValueError(f"Invalid {_AS_IN_TORCH_OPTIM.get(name, f'{name} value')}: {value!r}; {name} must be {allowed}")


def _as_float(name: str, value: Any) -> float:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element, not of shape {tuple(value.shape)}")
        if not value.is_cpu:
            raise ValueError(f"{name} is a tensor on {value.device}, which each step would wait for. Pass a float.")
        value = (value[(0,) * value.dim()] if value.dim() else value).tolist()
    if isinstance(value, str | bytes):
        raise invalid(name, value, f"a number, not a {type(value).__name__}. In YAML, write 1e-3 as 1.0e-3")
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise invalid(name, value, f"a number, not a {type(value).__name__}") from None


def learning_rate(name: str, lr: Any, synchronise: bool = False, allowed: Range = NON_NEGATIVE) -> Tensor | float:
    """Check a learning rate, and leave a tensor as one.

    Off the CPU, its range is checked only if the caller may `synchronise`.
    """
    if not isinstance(lr, Tensor):
        return allowed.check(name, lr)
    if lr.is_cpu or lr.numel() != 1:
        allowed.check(name, lr)
    elif synchronise and not lr.is_meta:
        allowed.check(name, lr.cpu())
    return lr


def rate_of(group: Mapping[str, Any], synchronise: bool = False) -> Tensor | float:
    """The group's rate, checked.

    A schedule may end a little below zero: by rounding, or by as much as a step of its decay.
    """
    if type(lr := group["lr"]) is float and 0 <= lr < math.inf:
        return lr
    try:
        return learning_rate("lr", lr, synchronise)
    except ValueError:
        margin = float(group.get("max_lr") or group.get("initial_lr", 0) / 4) + 1e-12
        return learning_rate("lr", lr, synchronise, NON_NEGATIVE._replace(low=-margin))


def pair(name: str, value: Any) -> tuple[Any, Any]:
    if type(value) is not tuple and isinstance(value, str | Mapping | set):
        raise invalid(name, value, f"two numbers, not a {type(value).__name__}. In YAML, write [0.9, 0.999]")
    try:
        first, second = value
    except (TypeError, ValueError):
        raise invalid(name, value, "two numbers") from None
    return first, second


def triples(name: str, value: Any) -> tuple[tuple[float, ...], ...]:
    """Check a list of triples. Three numbers count as a list of one triple."""
    listed = plain(value.tolist() if isinstance(value, Tensor) and value.is_cpu else value)
    if isinstance(listed, list | tuple) and listed:
        rows = listed if all(isinstance(row, list | tuple) for row in listed) else [listed]
        if all(len(row) == 3 for row in rows):
            return tuple(tuple(FINITE.check(name, number) for number in row) for row in rows)
    raise invalid(name, value, "exactly 3 values, or a list with 3 for each step")


def integer(name: str, value: Any, low: int = 1, high: int | None = None) -> int:
    """Check an integer. A whole float counts, as a search over settings may give one."""
    if type(value) is int and low <= value <= (high or value):
        return value
    allowed = f"an integer >= {low}" if high is None else f"an integer from {low} to {high}"
    try:
        number = int(value) if isinstance(value, Real) and value % 1 == 0 else operator.index(value)  # type: ignore
    except TypeError:
        cause = "" if isinstance(value, Real) else f", not a {type(value).__name__}"
        raise invalid(name, value, allowed + cause) from None
    if isinstance(value, bool) or number < low or (high is not None and number > high):
        raise invalid(name, value, allowed)
    return number


def flag(name: str, value: Any) -> bool:
    """Check a switch. `bool` alone would take the text "False" as true."""
    if type(value) is bool:
        return value
    is_one_number = isinstance(value, Real) or math.prod(getattr(value, "shape", [0])) == 1
    if isinstance(value, str) or not (is_one_number or value is None):
        raise invalid(name, value, f"True or False, not a {type(value).__name__}")
    return bool(value)


def choice(name: str, value: Any, allowed: Collection[Any]) -> Any:
    if not isinstance(value, str | None) or value not in allowed:
        raise invalid(name, value, f"one of {', '.join(map(repr, allowed))}")
    return value


def mapping(name: str, value: Any) -> dict[Any, Any]:
    """Check a mapping. None counts as an empty one."""
    if not isinstance(value, Mapping | None):
        raise invalid(name, value, f"a dict, not a {type(value).__name__}")
    return plain(value) or {}


def model(owner: str, given: Any) -> None:
    if not isinstance(given, torch.nn.Module):
        raise TypeError(f"{owner} takes the model, an nn.Module, not a {type(given).__name__}.")


def describe(param: Tensor) -> str:
    return f"the {str(param.dtype).removeprefix('torch.')} parameter of shape {tuple(param.shape)}"


def steppable(owner: str, param: Tensor, dtypes: Collection[torch.dtype]) -> None:
    if param.dtype not in dtypes:
        names = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{owner} does not support the dtype of {describe(param)}. Use one of {names}.")
    if param.layout != torch.strided:
        raise RuntimeError(f"{owner} does not support sparse parameters. Use a dense one, from to_dense().")
    if param.is_neg() or param.is_conj():
        raise RuntimeError(f"Cannot write to {describe(param)}, a lazily negated or conjugated view. Use a clone().")
    if param.numel() and any(stride == 0 and size > 1 for stride, size in zip(param.stride(), param.shape)):
        raise RuntimeError(f"The elements of {describe(param)} share memory, as after expand(). Use a clone().")


def dense_gradient(owner: str, grad: Tensor) -> None:
    if grad.layout != torch.strided:
        raise RuntimeError(
            f"{owner} does not support sparse gradients. Use dense ones (sparse=False in an embedding), "
            "or give that parameter to torch.optim.SparseAdam."
        )


def gradient(owner: str, param: Tensor, grad: Tensor, dtypes: Collection[torch.dtype]) -> None:
    dense_gradient(owner, grad)
    if grad.dtype not in dtypes or grad.is_complex() != param.is_complex():
        raise TypeError(f"{owner} does not support a {grad.dtype} gradient for {describe(param)}. Use its dtype.")
    if grad.shape != param.shape or grad.device != param.device:
        raise RuntimeError(
            f"A gradient of shape {tuple(grad.shape)} on {grad.device} does not fit {describe(param)} on "
            f"{param.device}. After replacing .data, call zero_grad() and run backward again."
        )


def not_flattened(owner: str, param: Tensor) -> None:
    if fsdp.is_flattened(param):
        raise RuntimeError(
            f"{owner} needs whole tensors, but FullyShardedDataParallel (FSDP1) merges and cuts them into flat "
            "parameters. Use FSDP2: torch.distributed.fsdp.fully_shard."
        )
