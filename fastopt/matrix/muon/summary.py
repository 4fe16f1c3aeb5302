"""The lines of Muon's summary."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fastopt.core.state import Member
from fastopt.matrix import summary_table
from fastopt.matrix.reading.routes import Route
from fastopt.matrix.summary_table import Line
from fastopt.reference.adamw import ADAMW
from fastopt.reference.muon import Split

Splits = Mapping[Tensor, Split | None]


def of_layers(
    members: Mapping[Tensor, Member], splits: Splits, model: nn.Module, routes: Mapping[Tensor, Route]
) -> str:
    lines, listed = [], set[Tensor]()
    for name, module in model.named_modules():
        if not (params := list(module.parameters(recurse=False))):
            continue
        trained = [param for param in params if param in members and param.requires_grad]
        if not trained:
            is_frozen = not any(param.requires_grad for param in params)
            method, reason = "nothing", "frozen" if is_frozen else "not in the optimizer"
        else:
            main = max(trained, key=lambda param: (members[param].algorithm != ADAMW.name, param.dim()))
            method, reason = _verdict(main, members[main], routes[main], splits[main])
            reason = "a tied weight" if main in listed else reason
        size = _bytes_of((param for param in trained if param not in listed), members)
        listed.update(params)
        lines.append(Line(name or type(module).__name__, type(module).__name__, method, reason, size))
    outside = [param for param in members if param not in listed]
    return summary_table.formatted(
        [*lines, *_lines_of(members, splits, (("(outside the model)", param) for param in outside))], "Muon"
    )


def of_parameters(members: Mapping[Tensor, Member], splits: Splits, groups: Sequence[Mapping[str, Any]]) -> str:
    named: list[tuple[str, Tensor]] = []
    for number, group in enumerate(groups):
        names = group.get("param_names") or [f"group {number}, {index}" for index in range(len(group["params"]))]
        named += zip(names, group["params"])
    return summary_table.formatted(list(_lines_of(members, splits, named)), "Muon")


def _lines_of(members: Mapping[Tensor, Member], splits: Splits, named: Iterable[tuple[str, Tensor]]) -> Iterator[Line]:
    for name, param in named:
        if param.requires_grad:
            yield Line(
                name, "", *_verdict(param, members[param], Route(None), splits[param]), _bytes_of([param], members)
            )
        else:
            yield Line(name, "", "nothing", "frozen", 0)


def _verdict(param: Tensor, member: Member, route: Route, split: Split | None) -> tuple[str, str]:
    """The method and the reason."""
    if nn.parameter.is_lazy(param):
        return "nothing", "lazy, and not yet called"
    if member.algorithm == ADAMW.name:
        return "AdamW", route.reason or ("fewer than two axes" if param.dim() < 2 else '"use_muon" is false')
    return "Muon", summary_table.matrices(param, bool(member.has_many_matrices), split)


def _bytes_of(params: Iterable[Tensor], members: Mapping[Tensor, Member]) -> int:
    return sum(summary_table.state_bytes(param, members[param].slots) for param in params)
