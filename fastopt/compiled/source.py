"""Writing a program as C: a function for each sweep, which takes a tile at a time through a few short loops."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from fastopt.compiled.expressions import HELD, STORED, expression, store
from fastopt.compiled.graph import Column, Level, Node, Program, needed_for

_COUNTS = {Level.BLOCK: "TILE / BLOCK", Level.ELEMENT: "TILE"}
_BETWEEN_LEVELS = ("largest", "spread")  # each is a function of a whole tile, in `arithmetic.h`
# A core overlaps a loop's iterations only if they are short, so a longer chain of operations goes on in the next loop.
_LONGEST_CHAIN = 18
_LENGTHS = {"view": 0, "cast": 2, "truediv": 4, "sqrt": 4}  # any other operation counts 1


def source_of(program: Program) -> str:
    columns = program.columns
    scalars = {index: value for index, value in program.stores if columns[index].level == Level.TENSOR}
    arrays = {index: value for index, value in program.stores if index not in scalars}
    functions = [_Function(columns, terms, {}) for terms in program.terms]
    functions.append(_Function(columns, (), arrays))

    lines = ['#include "sweep.h"', '#include "arithmetic.h"', *_Function(columns, (), scalars).lines("finish")]
    sweeps, first_sums = [], accumulate(map(len, program.terms), initial=0)
    for number, (function, first_sum) in enumerate(zip(functions, first_sums)):
        lines += [*function.lines(f"run{number}"), f"static const Use uses{number}[] = {{{function.uses()}}};"]
        finish = "0" if function.terms else "finish"
        sweeps.append(f"{{run{number}, {finish}, uses{number}, {len(columns)}, {first_sum}, {len(function.terms)}}}")
    lines.append(f"const Program program = {{(const Sweep[]){{{', '.join(sweeps)}}}, {len(sweeps)}}};")
    return "\n".join(lines) + "\n"


class _Loop(NamedTuple):
    """Loops run in this order. Stage 0 has the tensor's scalars, and then blocks and elements take turns."""

    stage: int
    part: int = 0

    @property
    def level(self) -> Level:
        return Level.BLOCK if self.stage % 2 else Level.ELEMENT


_SCALARS = _Loop(0)


def _loops_of(nodes: Sequence[Node]) -> dict[Node, _Loop]:
    """Each node in the earliest loop that it can be in. So every load comes before any store to its column."""
    stages: dict[Node, int] = {}
    depths: dict[Node, int] = {}
    for each in nodes:
        earlier = max((stages[value] for value in each.inputs), default=0)
        stages[each] = stage = max(int(each.level), earlier + (each.operation in _BETWEEN_LEVELS))
        chains = (depths[value] + _LENGTHS.get(value.operation, 1) for value in each.inputs if stages[value] == stage)
        depths[each] = max(chains, default=0) if each.level == Level.ELEMENT else 0
    return {each: _Loop(stages[each], depths[each] // _LONGEST_CHAIN) for each in nodes}


class _Function:
    """Adds up the squares of some terms, or stores some columns. What a later loop needs is kept in an array."""

    def __init__(self, columns: Sequence[Column], terms: Sequence[Node], stores: dict[int, Node]) -> None:
        self._columns, self.terms, self._stores = columns, terms, stores
        nodes = needed_for([*terms, *stores.values()])
        self._numbers = {each: number for number, each in enumerate(nodes)}
        self._loops = loops = _loops_of(nodes)
        needed_later = {value for each in nodes for value in each.inputs if _SCALARS < loops[value] < loops[each]}
        kept = needed_later | {*terms} | {each for each in nodes if each.operation in _BETWEEN_LEVELS}
        self._arrays = {each: f"tile{number}" for number, each in enumerate(nodes) if each in kept}
        self._used = sorted({each.value for each in nodes if each.operation == "load"} | stores.keys())

    def uses(self) -> str:
        uses = ["{0}"] * len(self._columns)
        for index, (dtype, level) in self._arrays_in_memory():
            elements = "BLOCK" if level == Level.BLOCK else 1
            uses[index] = f"{{{dtype.itemsize}, {elements}, {int(index in self._stores)}}}"
        return ", ".join(uses)

    def lines(self, name: str) -> Iterator[str]:
        statements = self._statements()
        yield f"static void {name}(const Piece *piece) {{"
        yield "    const int32_t first = (int32_t)piece->first;"
        for index in self._used:
            yield f"    {STORED[self._columns[index].dtype]} *column{index} = piece->columns[{index}];"
        yield from _indented(statements.pop(_SCALARS, []))
        if statements:
            each_tile = "for (int64_t at = 0, count = piece->count; at < count; at += TILE)"
            yield from _indented(_block(each_tile, self._tile(statements)))
        yield "}"

    def _arrays_in_memory(self) -> list[tuple[int, Column]]:
        return [(index, self._columns[index]) for index in self._used if self._columns[index].level != Level.TENSOR]

    def _tile(self, statements: dict[_Loop, list[str]]) -> Iterator[str]:
        for each, array in self._arrays.items():
            yield f"_Alignas(64) {HELD[each.dtype]} {array}[{_COUNTS[each.level]}];"
        for index, (_, level) in self._arrays_in_memory():
            if level == Level.ELEMENT:
                yield f"PREFETCH(column{index} + at);"
        for loop in sorted({*statements, *self._loops.values()} - {_SCALARS}):
            for each, array in self._arrays.items():
                if each.operation in _BETWEEN_LEVELS and self._loops[each] == loop:
                    yield f"{each.operation}({array}, {self._arrays[each.inputs[0]]});"
            yield from _block(f"FOR_EACH(i, {_COUNTS[loop.level]})", statements[loop]) if loop in statements else ()
        for number, term in enumerate(self.terms):
            yield f"add_squares(piece->lanes + {number} * LANES, {self._arrays[term]}, count - at);"

    def _statements(self) -> dict[_Loop, list[str]]:
        statements = defaultdict(list)
        for each, loop in self._loops.items():
            if each.operation not in _BETWEEN_LEVELS:
                name, value = self._name(each, loop), expression(each, *(self._name(x, loop) for x in each.inputs))
                statements[loop].append(f"const {HELD[each.dtype]} {name} = {value};")
                if each in self._arrays:
                    statements[loop].append(f"{self._arrays[each]}[i] = {name};")
        for index, new in self._stores.items():
            dtype, level = self._columns[index]
            loop = max(_Loop(int(level)), self._loops[new])
            statements[loop].append(store(index, level, dtype, self._name(new, loop)))
        return statements

    def _name(self, each: Node, loop: _Loop) -> str:
        """What the node's value is called in that loop."""
        is_local = self._loops[each] in (_SCALARS, loop) and each.operation not in _BETWEEN_LEVELS
        return f"v{self._numbers[each]}" if is_local else f"{self._arrays[each]}[i]"


def _block(heading: str, lines: Iterable[str]) -> list[str]:
    return [f"{heading} {{", *_indented(lines), "}"]


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)
