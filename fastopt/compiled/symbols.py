"""Tensors that have no values, and note what is done with them. They refuse whatever they do not know."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastopt.compiled import graph
from fastopt.compiled.graph import Level, Node, Unrecordable, node
from fastopt.core.formats import HALVES

OPERATIONS: dict[str, Callable[..., Any]] = {}  # by PyTorch's names. `operations.py` fills it in
INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
_DTYPES = (torch.bool, *INTEGERS, *HALVES, torch.float32, torch.float64)
_CONSTANTS = {bool: torch.bool, int: torch.int64, float: torch.float64}


@dataclass
class Recording:
    numbers: Sequence[float]  # the values by which branches on settings go
    branches: dict[Node, bool] = field(default_factory=dict)
    conditions: list[Node] = field(default_factory=list)  # of the sides of `cond` that are being recorded


RECORDING: ContextVar[Recording] = ContextVar("recording")


@dataclass
class Memory:
    """What a tensor and its views hold now."""

    contents: Node


class Either:
    """The memory of what `cond` returns, which is that of one side's tensor or the other's."""

    def __init__(self, condition: Node, first: "Symbol", second: "Symbol") -> None:
        self._condition, self._first, self._second = condition, first, second

    @property
    def contents(self) -> Node:
        return node("where", self._first.element_type, self._condition, self._first.node, self._second.node)

    @contents.setter
    def contents(self, new: Node) -> None:
        self._first.node = node("where", new.dtype, self._condition, new, self._first.node)
        self._second.node = node("where", new.dtype, self._condition, self._second.node, new)


class Symbol(Tensor):
    """Stands for a tensor with a value at each `level`, or for a Python number, such as a setting."""

    memory: Memory | Either
    element_type: torch.dtype
    level: Level
    is_number: bool

    @staticmethod
    def of(contents: Node, level: Level | None = None, is_number: bool = False) -> "Symbol":
        if contents.dtype not in _DTYPES:
            raise Unrecordable(f"they use {contents.dtype}")
        symbol = torch.empty((), device="meta").as_subclass(Symbol)
        symbol.memory, symbol.element_type = Memory(contents), contents.dtype
        symbol.level, symbol.is_number = contents.level if level is None else level, is_number
        return symbol

    @property
    def node(self) -> Node:
        return _same_bits(self.memory.contents, self.element_type)

    @node.setter
    def node(self, new: Node) -> None:
        self.memory.contents = _same_bits(new, self.memory.contents.dtype)

    def write(self, new: "Symbol") -> "Symbol":
        if self.is_number or new.level not in (Level.TENSOR, self.level):
            raise Unrecordable("they write many values into one")
        if not torch.can_cast(new.element_type, self.element_type):
            raise Unrecordable(f"they write {new.element_type} into {self.element_type}")
        contents = as_node(new, self.element_type)
        for condition in RECORDING.get().conditions:
            contents = node("where", contents.dtype, condition, contents, self.node)
        self.node = contents
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: tuple = (), options: Any = None) -> Any:
        name, options = function.__name__, dict(options or {})
        if name == "__get__":  # an attribute
            name = function.__self__.__name__
        if function is Tensor.where:  # whose arguments come in another order than the function's
            arguments = (*arguments[1::-1], *arguments[2:]) if len(arguments) > 1 else ()
        is_in_place = name.endswith("_") and not name.endswith("__")
        target = arguments[0] if is_in_place else options.pop("out", None)
        result = call(name[:-1] if is_in_place else name, *arguments, **options)
        return result if target is None else _checked(target).write(result)

    def tolist(self) -> Any:
        return call("item", self)

    def __bool__(self) -> bool:
        recording = RECORDING.get()
        return recording.branches.setdefault(self.node, bool(graph.evaluate(self.node, recording.numbers)))

    def __hash__(self) -> int:
        if self.is_number:
            raise Unrecordable("they look a number up in a dict or a set")
        return id(self)


def call(name: str, *arguments: Any, **options: Any) -> Any:
    if name in ("__float__", "__int__", "__index__"):
        raise Unrecordable("they need a Python number, as `math.sqrt(x)` does where `x ** 0.5` would not")
    if name not in OPERATIONS:
        raise Unrecordable(f"they use `{name}`, which is not among the element-wise operations that fastopt compiles")
    try:
        return OPERATIONS[name](*arguments, **options)
    except (TypeError, AttributeError) as error:
        raise Unrecordable(f"they use `{name}` in a form that fastopt does not compile ({error})") from error


def _define_operator(spelling: str, name: str) -> None:
    def in_place(own: Symbol, other: Any) -> Symbol:
        result = call(name, own, other)
        return result if own.is_number else own.write(result)

    setattr(Symbol, f"__{spelling}__", lambda own, other: call(name, own, other))
    setattr(Symbol, f"__r{spelling}__", lambda own, other: call(name, other, own))
    setattr(Symbol, f"__i{spelling}__", in_place)


_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "mod": "remainder", "pow": "pow"}
_ON_BITS = {"and": "and", "or": "or", "xor": "xor", "lshift": "left_shift", "rshift": "right_shift"}
for _spelling, _name in (_ARITHMETIC | {key: f"bitwise_{name}" for key, name in _ON_BITS.items()}).items():
    _define_operator(_spelling, _name)


def _checked(operand: Any) -> Any:
    if not isinstance(operand, Symbol) and type(operand) not in _CONSTANTS:
        raise Unrecordable(f"they use a {type(operand).__name__} that does not come from their arguments")
    return operand


def _same_bits(value: Node, dtype: torch.dtype) -> Node:
    return value if value.dtype == dtype else node("view", dtype, value)


def as_node(operand: Any, dtype: torch.dtype) -> Node:
    """The value of a symbol or a Python number, converted."""
    if isinstance(_checked(operand), Symbol):
        value = operand.node
    else:
        value = node("constant", _CONSTANTS[type(operand)], value=operand)
    if value.dtype == dtype:
        return value
    if (value.dtype in HALVES or dtype in HALVES) and torch.float32 not in (value.dtype, dtype):
        value = node("cast", torch.float32, value)
    return node("cast", dtype, value)


def result_of(contents: Node, *operands: Any) -> Symbol:
    """A new symbol with the shape to which the operands broadcast."""
    levels = {each.level for each in operands if isinstance(each, Symbol)} - {Level.TENSOR}
    if len(levels) > 1:
        raise Unrecordable("they mix blocks and elements")
    return Symbol.of(contents, max(levels, default=Level.TENSOR), are_numbers(*operands))


def are_numbers(*operands: Any) -> bool:
    return all(each.is_number for each in operands if isinstance(each, Symbol))


def common_dtype(*operands: Any) -> torch.dtype:
    """The dtype in which PyTorch would combine one or two operands. Among numbers, it is bool or else float64."""
    examples = list(map(_example, operands))
    if are_numbers(*operands):
        return torch.bool if all(type(each) is bool for each in examples) else torch.float64
    return torch.result_type(examples[0], examples[-1])


def _example(operand: Any) -> Any:
    if not isinstance(_checked(operand), Symbol):
        return operand
    if operand.is_number:
        return True if operand.element_type == torch.bool else 1.0
    return torch.empty(() if operand.level == Level.TENSOR else (1,), dtype=operand.element_type, device="meta")
