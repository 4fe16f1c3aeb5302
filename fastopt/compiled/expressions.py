"""One node as an expression of C. Only numbers and this file's own words go into it, and no name that a user chose."""

import math

import torch

from fastopt.compiled.graph import Level, Node, Unrecordable
from fastopt.compiled.operations import FUNCTIONS
from fastopt.core.formats import HALVES

STORED = {
    torch.float32: "float", torch.float64: "double", torch.bfloat16: "int16_t", torch.float16: "int16_t",
    torch.bool: "uint8_t", torch.uint8: "uint8_t", torch.int8: "int8_t", torch.int16: "int16_t", torch.int32: "int32_t",
    torch.int64: "int64_t",
}  # fmt: skip
# Whatever is narrower is held in 32 bits, so that a loop's vectors all have as many elements. A truth is 0 or -1.
HELD = dict.fromkeys(STORED, "int32_t") | {torch.float32: "float", torch.float64: "double", torch.int64: "int64_t"}
_WRAPPED = {torch.int8: "({}) << 24 >> 24", torch.int16: "({}) << 16 >> 16", torch.uint8: "({}) & 255"}

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "lshift": "<<"}
_ON_BITS = {"and_": "&", "or_": "|", "xor": "^", "rshift": ">>"}  # whose results need no wrapping
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LIBM = {name: name for name in (*FUNCTIONS, "floor", "ceil", "trunc", "pow")} | {"abs": "fabs", "round": "rint"}
_PLACES = {Level.TENSOR: "0", Level.BLOCK: "at / BLOCK + i", Level.ELEMENT: "at + i"}


def expression(each: Node, *inputs: str) -> str:
    operation, dtype = each.operation, each.dtype
    if not inputs:
        return _without_inputs(each)
    if operation in ("cast", "view"):
        return (cast if operation == "cast" else _view)(each.inputs[0].dtype, dtype, *inputs)
    if operation == "where":
        return f"where_{HELD[dtype]}({', '.join(inputs)})"
    if operation in _COMPARISONS:
        left, right = (_as_stored(each.inputs[0].dtype, name) for name in inputs)
        return f"-({left} {_COMPARISONS[operation]} {right})"
    if operation in _ON_BITS:
        return f" {_ON_BITS[operation]} ".join(inputs)
    if operation in _LIBM:
        return f"{_LIBM[operation]}{'f' if dtype == torch.float32 else ''}({', '.join(inputs)})"
    if operation == "mod":
        return f"modulo({', '.join(inputs)})"
    return _wrapped(dtype, f"-{inputs[0]}" if operation == "neg" else f" {_OPERATORS[operation]} ".join(inputs))


def store(column: int, level: Level, dtype: torch.dtype, value: str) -> str:
    return f"column{column}[{_PLACES[level]}] = {_as_stored(dtype, value)};"


def cast(source: torch.dtype, target: torch.dtype, value: str) -> str:
    if source in HALVES or target in HALVES:  # the other is float32
        names = ("float" if dtype == torch.float32 else str(dtype).removeprefix("torch.") for dtype in (target, source))
        return f"{'_of_'.join(names)}({value})"
    if target == torch.bool:
        return f"-({value} != 0)"
    if source == torch.bool:
        return f"where_{HELD[target]}({value}, 1, 0)"
    return _wrapped(target, f"({HELD[target]}){value}")


def _view(source: torch.dtype, target: torch.dtype, value: str) -> str:
    if HELD[source] == HELD[target]:
        return _wrapped(target, _as_stored(source, value))
    return f"bits_of_{HELD[source]}({value})" if source.is_floating_point else f"{HELD[target]}_of_bits({value})"


def _without_inputs(each: Node) -> str:
    if each.operation == "constant":
        return _literal(each.value)
    if each.operation == "load":
        entry = f"column{each.value}[{_PLACES[each.level]}]"
        return cast(torch.uint8, torch.bool, entry) if each.dtype == torch.bool else entry
    if each.operation == "index":
        return "first + (int32_t)at + i"
    return f"piece->{'sums' if each.operation == 'sum' else 'numbers'}[{each.value}]"


def _literal(value: float) -> str:
    if isinstance(value, bool):
        return "-1" if value else "0"
    if isinstance(value, int) and abs(value) >= 2**63:
        raise Unrecordable("they use an integer of more than 64 bits")
    return repr(value) if math.isfinite(value) else repr(value).replace("inf", "INFINITY").replace("nan", "NAN")


def _as_stored(dtype: torch.dtype, value: str) -> str:
    return f"-{value}" if dtype == torch.bool else value


def _wrapped(dtype: torch.dtype, value: str) -> str:
    return _WRAPPED.get(dtype, "{}").format(value)
