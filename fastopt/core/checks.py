"""Refusals of bad hyperparameters and tensors. Each says what was wrong and what is allowed."""

import math
import operator
import sys
from collections.abc import Collection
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
            label = _AS_IN_TORCH_OPTIM.get(name, f"{name} value")
            raise ValueError(f"Invalid {label}: {value}; {name} must be {self.text}")
        return number


NON_NEGATIVE = Range(0.0, sys.float_info.max, "finite and >= 0")
POSITIVE = Range(math.ulp(0.0), sys.float_info.max, "finite and > 0")
FRACTION = Range(0.0, 1.0, "in [0, 1]")
DECAY = Range(0.0, math.nextafter(1.0, 0.0), "in [0, 1)")


def _as_float(name: str, value: Any) -> float:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element, not of shape {tuple(value.shape)}")
        if not value.is_cpu:
            raise ValueError(f"{name} is a tensor on {value.device}, which each step would wait for. Pass a float.")
        value = (value[(0,) * value.dim()] if value.dim() else value).tolist()
    try:
        return math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError):
        return math.nan


def learning_rate(name: str, lr: Any, synchronise: bool = False) -> Tensor | float:
    """A tensor stays one. Off the CPU, its range is checked only if the caller may `synchronise`."""
    if type(lr) is float and 0 <= lr < math.inf:
        return lr
    if not isinstance(lr, Tensor):
        return NON_NEGATIVE.check(name, lr)
    if lr.is_cpu or lr.numel() != 1:
        NON_NEGATIVE.check(name, lr)
    elif synchronise and not lr.is_meta:
        NON_NEGATIVE.check(name, lr.cpu())
    return lr


def pair(name: str, value: Any) -> tuple[Any, Any]:
    try:
        first, second = value
    except (TypeError, ValueError):
        raise ValueError(f"Invalid {name} value: {value}; {name} must be two numbers") from None
    return first, second


def integer(name: str, value: Any, low: int = 1, high: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = low - 1
    if isinstance(value, bool) or number < low or (high is not None and number > high):
        bounds = f">= {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"Invalid {name} value: {value!r}; {name} must be an integer {bounds}")
    return number


def choice(name: str, value: Any, allowed: Collection[Any]) -> Any:
    if value not in tuple(allowed):
        raise ValueError(f"Invalid {name} value: {value!r}; {name} must be one of {', '.join(map(repr, allowed))}")
    return value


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
