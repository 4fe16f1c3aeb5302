"""Running the reference's step for one tensor on symbols, which leaves the program of all such steps."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch

from fastopt.compiled.graph import Column, Level, Node, Program, Unrecordable, node
from fastopt.compiled.operations import all_elements
from fastopt.compiled.symbols import RECORDING, Recording, Symbol
from fastopt.core.batch import Batch
from fastopt.core.declarations import Algorithm
from fastopt.first_order.declarations import Averaging
from fastopt.reference.average import AVERAGE
from fastopt.reference.engine.norms import resume
from fastopt.reference.engine.update import TensorUpdate, WorkingTensors, working_gradient

# A group's first numbers. Those of its Config follow.
FACTS = GRAD_FACTOR, GROUP_COUNT, EMA_DECAY, EMA_WARMS_UP = range(4)


def columns_of(batch: Batch) -> dict[str, Column]:
    columns = {name: Column(batch.dtypes[name], Level.ELEMENT) for name in ("weight", "grad")}
    for slot in batch.slots:
        if slot.shape not in (None, ()):
            raise Unrecordable(f"their state {slot.key!r} has neither the weight's shape nor a single value")
        level = Level.TENSOR if slot.shape == () else Level.BLOCK if slot.kind == "scales" else Level.ELEMENT
        columns[slot.key] = Column(slot.dtype or torch.float32, level)
    return columns


def split(settings: tuple, numbers: list[float]) -> tuple:
    """Move the numbers of a Config to that list, and return its outline, which has only its flags and texts."""
    outline: list[Any] = []
    for value in settings:
        if type(value) in (float, int) or isinstance(value, torch.Tensor):
            numbers.append(float(value))
            outline.append(float)
        elif type(value) is tuple:
            outline.append(split(value, numbers))
        elif isinstance(value, bool | str | None):
            outline.append(value)
        else:
            raise Unrecordable(f"one of their settings is a {type(value).__name__}, which could change unnoticed")
    return tuple(outline)


def gradient_norm(batch: Batch) -> Program:
    def run(row: dict[str, Symbol]) -> list[tuple[Node, ...]]:
        return [(all_elements(working_gradient(row, _number("fact", GRAD_FACTOR))),)]

    return _record({name: Column(batch.dtypes[name], Level.ELEMENT) for name in ("weight", "grad")}, (), run)


def step(batch: Batch, algorithm: Algorithm, outline: tuple, numbers: Sequence[float]) -> Program:
    first, second = (_record(columns_of(batch), numbers, partial(_step, batch, algorithm, outline)) for _ in range(2))
    if first != second:
        raise Unrecordable("they do something else each time that they are called")
    return first


def _record(columns: dict[str, Column], numbers: Sequence[float], run: Callable[[dict], list]) -> Program:
    loads = [node("load", dtype, level=level, value=index) for index, (dtype, level) in enumerate(columns.values())]
    row, recording = dict(zip(columns, map(Symbol.of, loads))), Recording(numbers)
    token = RECORDING.set(recording)
    try:
        terms = run(row)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # if the fault is in the equations, the reference raises it again
        raise Unrecordable(f"recording them raised {type(error).__name__}: {error}") from error
    finally:
        RECORDING.reset(token)
    stores = [(load.value, symbol.node) for load, symbol in zip(loads, row.values()) if symbol.node is not load]
    return Program(tuple(columns.values()), tuple(terms), tuple(stores), tuple(recording.branches.items()))


def _step(batch: Batch, algorithm: Algorithm, outline: tuple, row: dict[str, Symbol]) -> list[tuple[Node, ...]]:
    """Take the step, and return the tensors whose norms it needed, for each time that it did."""
    config = algorithm.config(*_with_symbols(outline, count(len(FACTS))))
    factor, group_count, *averaging = (_number("fact", index) for index in FACTS)
    update = TensorUpdate(algorithm, batch, 0, row, config, None, factor, skip=False)
    update.group_count = group_count if algorithm.group_counter else None
    update.averaging = Averaging._make(averaging) if AVERAGE in batch.slots else None
    update.restart_seed()
    working, terms, sums = WorkingTensors(update, row), [], count()
    equations = algorithm.reference(working.weight, working.grad, working.state, config)
    tensors = resume(equations, None)
    while tensors:
        terms.append(tuple(all_elements(working.for_a_norm(tensor)) for tensor in tensors))
        tensors = resume(equations, [Symbol.of(node("sum", torch.float64, value=next(sums))) for _ in tensors])
    working.store()
    return terms


def _with_symbols(outline: tuple, indices: Iterator[int]) -> tuple:
    """The reverse of `split`."""

    def filled(value: Any) -> Any:
        if value is float:
            return _number("setting", next(indices))
        return _with_symbols(value, indices) if type(value) is tuple else value

    return tuple(map(filled, outline))


def _number(kind: str, index: int) -> Symbol:
    return Symbol.of(node(kind, torch.float64, value=index), is_number=True)
