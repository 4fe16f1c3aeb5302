"""PyTorch's element-wise operations on symbols, each in terms of the few that `expressions.py` can write."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fastopt.compiled.graph import Level, Node, Unrecordable, node
from fastopt.compiled.symbols import (
    INTEGERS,
    OPERATIONS,
    RECORDING,
    Either,
    Symbol,
    are_numbers,
    as_node,
    common_dtype,
    result_of,
)
from fastopt.core.formats import HALVES

FUNCTIONS = ("sqrt", "exp", "expm1", "log", "log1p", "log2", "sin", "cos", "tanh", "atan", "atan2", "copysign")


def _operation(*names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        OPERATIONS.update(dict.fromkeys(names or [function.__name__.lstrip("_")], function))
        return function

    return register


def _apply(operation: str, dtype: torch.dtype, *operands: Any, gives: torch.dtype | None = None) -> Symbol:
    return result_of(node(operation, gives or dtype, *(as_node(each, dtype) for each in operands)), *operands)


# The primitives


def _arithmetic(operation: str, *operands: Any, dtypes: tuple = INTEGERS) -> Symbol:
    """An operation on float32, float64 and those other `dtypes`."""
    dtype = torch.float64 if are_numbers(*operands) else common_dtype(*operands)
    if dtype not in (torch.float32, torch.float64, *dtypes):
        raise Unrecordable(f"they use `{operation}` on {dtype}")
    return _apply(operation, dtype, *operands)


def _function(operation: str, *operands: Any) -> Symbol:
    """An operation whose result is a float, even for integers."""
    if not common_dtype(*operands).is_floating_point:
        operands = tuple(each * 1.0 for each in operands)
    return _arithmetic(operation, *operands)


def _on_bits(operation: str, first: Any, second: Any) -> Symbol:
    if (dtype := common_dtype(first, second)).is_floating_point:
        raise Unrecordable(f"they use `{operation}` on {dtype}")
    return _apply(operation, dtype, first, second)


def _shift(operation: str, x: Symbol, places: Any) -> Symbol:
    if type(places) is not int or x.element_type not in INTEGERS or not 0 <= places < 8 * x.element_type.itemsize:
        raise Unrecordable("they shift by something other than a constant within the width")
    return _on_bits(operation, x, places)


def _compare(operation: str, first: Any, second: Any) -> Symbol:
    dtype = common_dtype(first, second)
    inputs = [as_node(each, dtype) for each in (first, second)]
    if dtype in HALVES:
        inputs = [node("cast", torch.float32, each) for each in inputs]
    return result_of(node(operation, torch.bool, *inputs), first, second)


def _round(operation: str, x: Symbol) -> Symbol:
    return _clone(x) if x.element_type in INTEGERS else _arithmetic(operation, x)


@_operation()
def where(condition: Any, input: Any, other: Any) -> Symbol:
    if are_numbers(input, other) and not are_numbers(condition):  # the result is a tensor, of the default dtype
        dtype = torch.result_type(*(1.0 if isinstance(each, Symbol) else each for each in (input, other)))
    else:
        dtype = common_dtype(input, other)
    chosen = node("where", dtype, as_node(condition, torch.bool), as_node(input, dtype), as_node(other, dtype))
    return result_of(chosen, condition, input, other)


OPERATIONS |= {name: partial(_function, name) for name in FUNCTIONS}
OPERATIONS |= {name: partial(_round, name) for name in ("floor", "ceil", "trunc", "round")}
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    OPERATIONS[_name] = OPERATIONS[f"__{_name}__"] = partial(_compare, _name)
OPERATIONS |= {
    "neg": partial(_arithmetic, "neg"),
    "remainder": partial(_arithmetic, "mod", dtypes=()),
    "bitwise_and": partial(_on_bits, "and_"),
    "bitwise_or": partial(_on_bits, "or_"),
    "bitwise_xor": partial(_on_bits, "xor"),
    "bitwise_left_shift": partial(_shift, "lshift"),
    "bitwise_right_shift": partial(_shift, "rshift"),
}


# Arithmetic


@_operation()
def _add(input: Any, other: Any, *, alpha: Any = 1) -> Symbol:
    return _arithmetic("add", input, _scaled(other, alpha))


@_operation()
def _sub(input: Any, other: Any, *, alpha: Any = 1) -> Symbol:
    return _arithmetic("sub", input, _scaled(other, alpha))


@_operation()
def _mul(input: Any, other: Any) -> Symbol:
    are_truths = common_dtype(input, other) == torch.bool and not are_numbers(input, other)
    return _on_bits("and_", input, other) if are_truths else _arithmetic("mul", input, other)


@_operation()
def _div(input: Any, other: Any) -> Symbol:
    """A float32 tensor is multiplied by a number's reciprocal, as in PyTorch on a GPU. A division takes far longer."""
    if isinstance(other, Symbol) and other.is_number and not are_numbers(input) and input.element_type == torch.float32:
        return input * (1 / other)
    return _function("truediv", input, other)


def _scaled(x: Any, factor: Any) -> Any:
    return x if type(factor) is int and factor == 1 else factor * x


@_operation()
def _addcmul(input: Any, tensor1: Symbol, tensor2: Symbol, *, value: Any = 1) -> Symbol:
    return input + _scaled(tensor1, value) * tensor2


@_operation()
def _addcdiv(input: Any, tensor1: Symbol, tensor2: Symbol, *, value: Any = 1) -> Symbol:
    return input + _scaled(tensor1, value) / tensor2


@_operation()
def _lerp(input: Any, end: Any, weight: Any) -> Any:
    """It starts from the nearer end, as PyTorch does, and so is exact at both."""
    is_near_start = abs(weight) < 0.5
    return where(is_near_start, input, end) + where(is_near_start, weight, weight - 1) * (end - input)


_POWERS: dict[float, Callable[[Any], Any]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.sqrt(),
    -0.5: lambda x: 1 / x.sqrt(),
    -1: lambda x: 1 / x,
}


@_operation()
def _pow(input: Any, exponent: Any) -> Symbol:
    if type(exponent) in (int, float) and exponent in _POWERS and not input.is_number and input.is_floating_point():
        return _POWERS[exponent](input)
    return _arithmetic("pow", input, exponent, dtypes=())


@_operation()
def _abs(input: Symbol) -> Symbol:
    return where(input < 0, -input, input) if input.element_type in INTEGERS else _arithmetic("abs", input)


@_operation("sign", "sgn")
def _sign(input: Any) -> Symbol:
    return (input > 0).to(input.element_type) - (input < 0).to(input.element_type)


OPERATIONS |= {
    "square": lambda input: input * input,
    "rsqrt": lambda input: 1 / input.sqrt(),
    "reciprocal": lambda input: 1 / input,
    "sigmoid": lambda input: 1 / (1 + (-input).exp()),
}


# Choices


@_operation()
def _maximum(input: Any, other: Any) -> Symbol:
    return where((input < other) | (other != other), other, input)  # NaN wins


@_operation()
def _minimum(input: Any, other: Any) -> Symbol:
    return where((input > other) | (other != other), other, input)


@_operation("clamp", "clip")
def _clamp(input: Symbol, min: Any = None, max: Any = None) -> Symbol:
    raised = input if min is None else _maximum(input, min)
    return raised if max is None else _minimum(raised, max)


@_operation()
def _masked_fill(input: Symbol, mask: Symbol, value: Any) -> Symbol:
    return where(mask, _full_like(input, value), input)


@_operation()
def _nan_to_num(input: Symbol, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Symbol:
    largest = torch.finfo(input.element_type).max
    result = where(input == math.inf, largest if posinf is None else posinf, input)
    result = where(input == -math.inf, -largest if neginf is None else neginf, result)
    return where(input != input, 0.0 if nan is None else nan, result)


def _of_two_tensors(function: Callable[..., Symbol], input: Symbol, other: Any) -> Symbol:
    if are_numbers(other):
        raise Unrecordable("they take an extreme along an axis")
    return function(input, other)


OPERATIONS |= {
    "max": partial(_of_two_tensors, _maximum),
    "min": partial(_of_two_tensors, _minimum),
    "clamp_min": lambda input, min: _maximum(input, min),
    "clamp_max": lambda input, max: _minimum(input, max),
    "relu": lambda input: _maximum(input, 0),
    "isnan": lambda input: input != input,
    "isinf": lambda input: input.abs() == math.inf,
    "isfinite": lambda input: input.abs() < math.inf,
    "logical_not": lambda input: input == 0,
    "logical_and": lambda input, other: (input != 0) & (other != 0),
    "logical_or": lambda input, other: (input != 0) | (other != 0),
}


@_operation("bitwise_not", "__invert__")
def _bitwise_not(input: Any) -> Symbol:
    return input ^ (True if input.element_type == torch.bool else -1)


# Copies, conversions and views


@_operation("full_like", "fill")
def _full_like(input: Symbol, fill_value: Any, *, dtype: Any = None, memory_format: Any = None) -> Symbol:
    contents = as_node(fill_value, dtype or input.element_type)
    return Symbol.of(contents, result_of(contents, input, fill_value).level)


@_operation()
def _clone(input: Symbol, *, memory_format: Any = None) -> Symbol:
    return _full_like(input, input)


@_operation("to", "type_as")
def _to(input: Symbol, dtype: Any, *, copy: bool = False) -> Symbol:
    dtype = dtype.element_type if isinstance(dtype, Symbol) else dtype
    if not isinstance(dtype, torch.dtype):
        raise Unrecordable("they move a tensor to a device")
    return input if dtype == input.element_type and not copy else _full_like(input, input, dtype=dtype)


@_operation()
def _view(input: Symbol, dtype: Any) -> Symbol:
    if not isinstance(dtype, torch.dtype) or dtype.itemsize != input.element_type.itemsize or dtype == torch.bool:
        raise Unrecordable("they change a tensor's shape")
    view = Symbol.of(node("view", dtype, input.node), input.level)
    view.memory = input.memory
    return view


@_operation()
def _item(input: Symbol) -> Symbol:
    if input.level != Level.TENSOR:
        raise Unrecordable("they read a tensor's values in Python")
    dtype = torch.bool if input.element_type == torch.bool else torch.float64
    return Symbol.of(as_node(input, dtype), Level.TENSOR, is_number=True)


_CONVERSIONS = ("bool", "short", "int", "long", "half", "bfloat16", "float", "double")
OPERATIONS |= {name: partial(_to, dtype=getattr(torch, name)) for name in _CONVERSIONS}
OPERATIONS |= dict.fromkeys(("zeros_like", "empty_like", "zero"), partial(_full_like, fill_value=0))
OPERATIONS |= dict.fromkeys(("detach", "data"), lambda input: input)
OPERATIONS |= {
    "ones_like": partial(_full_like, fill_value=1),
    "copy": lambda input, src: _full_like(input, src),
    "dtype": lambda input: input.element_type,
    "is_signed": lambda input: input.element_type.is_signed,
    "is_floating_point": lambda input: input.element_type.is_floating_point,
    "is_complex": lambda input: False,
    "is_cpu": lambda input: True,
}


# What the reference's engine marks as `recorded_whole`


@_operation()
def _cond(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Symbol:
    """Both sides are recorded, and what one writes takes effect only where it is the one taken."""
    if condition.level != Level.TENSOR:
        raise Unrecordable("they give `cond` a condition for each element, where `torch.where` would do")
    conditions, is_true, sides = RECORDING.get().conditions, condition.item() != 0, []
    for is_taken, side in ((is_true, if_true), (~is_true, if_false)):
        conditions.append(is_taken.node)
        sides.append(side())
        conditions.pop()
    result = where(is_true, *sides)
    if not any(map(are_numbers, sides)):
        if any((side.element_type, side.level) != (result.element_type, result.level) for side in sides):
            raise Unrecordable("the sides of a `cond` differ in dtype or shape")
        result.memory = Either(is_true.node, *sides)
    return result


@_operation()
def _indices(like: Symbol) -> Symbol:
    return Symbol.of(node("index", torch.int32, level=Level.ELEMENT))


@_operation()
def _largest_of_each_block(values: Symbol, like: Symbol) -> Symbol:
    return Symbol.of(node("largest", torch.float32, all_elements(values), level=Level.BLOCK))


@_operation()
def _for_each_element(scales: Symbol, like: Symbol) -> Symbol:
    return Symbol.of(node("spread", torch.float32, scales.node, level=Level.ELEMENT))


def all_elements(values: Any) -> Node:
    """The node of a float32 tensor, with a value for each element even if they are all the same."""
    if not isinstance(values, Symbol) or (values.level, values.element_type) != (Level.ELEMENT, torch.float32):
        raise Unrecordable("they take the norm of something other than a float32 tensor of the weight's shape")
    if values.node.level == Level.ELEMENT:
        return values.node
    return node("cast", torch.float32, values.node, level=Level.ELEMENT)
