"""What a recording leaves: a graph of operations on one element, and the sweeps that work it out."""

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import torch


class Unrecordable(BaseException):
    """The equations have done what a loop over the elements cannot. No `except Exception` of theirs hides it."""


class Level(IntEnum):
    """What there is one value for."""

    TENSOR = 0
    BLOCK = 1  # of 8-bit codes
    ELEMENT = 2


@dataclass(frozen=True, eq=False)
class Node:
    """One value. Those without inputs are these:

    "constant"  `value` itself
    "setting"   number `value` of the group's numbers, and one that the equations may branch on
    "fact"      the same, for one that changes at every step
    "load"      an entry of column `value`, as it was before the step
    "sum"       number `value` of the tensor's squared norms
    "index"     the element's index in the whole tensor
    """

    operation: str
    dtype: torch.dtype
    level: Level
    inputs: tuple["Node", ...]
    value: Any


def node(operation: str, dtype: torch.dtype, *inputs: Node, level: Level = Level.TENSOR, value: Any = None) -> Node:
    """The one node of that description, so that what is recorded twice is worked out once."""
    if operation == "where":  # a side that chooses by the same condition has only one answer here
        condition, *sides = inputs
        inputs = (condition, *(_given(condition, side, index) for index, side in enumerate(sides, 1)))
    if operation != "largest":
        level = max([level, *(each.level for each in inputs)])
    return _unique(operation, dtype, level, inputs, value, repr(value))


def _given(condition: Node, side: Node, index: int) -> Node:
    return side.inputs[index] if side.operation == "where" and side.inputs[0] is condition else side


@functools.cache
def _unique(operation: str, dtype: torch.dtype, level: Level, inputs: tuple, value: Any, spelling: str) -> Node:
    return Node(operation, dtype, level, inputs, value)  # only the spelling tells 0.0 from −0.0


def needed_for(results: Iterable[Node]) -> list[Node]:
    """The nodes that those depend on, each after its inputs."""
    found: dict[Node, None] = {}

    def visit(each: Node) -> None:
        if each not in found:
            for earlier in each.inputs:
                visit(earlier)
            found[each] = None

    for result in results:
        visit(result)
    return list(found)


def evaluate(each: Node, numbers: Sequence[float]) -> Any:
    """The value of a node that depends only on a group's settings."""
    if each.operation == "constant":
        return each.value
    if each.operation == "setting":
        return numbers[each.value]
    inputs = [evaluate(earlier, numbers) for earlier in each.inputs]
    if each.operation == "cast" and each.dtype in (torch.bool, torch.float64):
        return bool(*inputs) if each.dtype == torch.bool else float(*inputs)
    if not hasattr(operator, each.operation) or each.dtype not in (torch.bool, torch.float64):
        raise Unrecordable("they branch in Python on a tensor's value or the step's count, where `cond` would do")
    return getattr(operator, each.operation)(*inputs)


class Column(NamedTuple):
    dtype: torch.dtype
    level: Level


class Program(NamedTuple):
    """A sweep for each list of terms, which adds up their squares and writes nothing, and then one for the stores."""

    columns: tuple[Column, ...]
    terms: tuple[tuple[Node, ...], ...]
    stores: tuple[tuple[int, Node], ...]  # a column and its new value
    branches: tuple[tuple[Node, bool], ...] = ()  # what the equations asked of their settings, and the answers

    def holds_for(self, numbers: Sequence[float]) -> bool:
        """Whether the equations would take the same branches with those settings."""
        return all(bool(evaluate(question, numbers)) == answer for question, answer in self.branches)
