"""The table that `KFAC.summary` returns."""

from collections.abc import Callable, Iterable

from torch import Tensor

from fastopt.kfac import factors
from fastopt.kfac.layers import Factor, Verdict


def table(
    verdicts: Iterable[Verdict],
    params: list[Tensor],
    bytes_of: Callable[[Tensor], int],
    waits: Callable[[Tensor], bool],
) -> str:
    """`bytes_of` a parameter's own state; `waits` says if a weight has gone without inverses through an inversion."""
    rows, remaining = [], {id(param): param for param in params if param.requires_grad}
    for name, module, layer, reason in verdicts:
        own = list(module.parameters(recurse=False))
        size = sum(bytes_of(param) for param in own if remaining.pop(id(param), None) is not None)
        method = "AdamW"
        if not any(param.requires_grad for param in module.parameters()):
            method, reason = "nothing", "frozen"
        elif layer is not None and not layer.weight.requires_grad:
            reason = "a frozen weight"
        elif layer is not None:
            size += factors.bytes_of(layer)
            if waits(layer.weight):
                reason = "not yet called on a step that captures"
            else:
                method = "K-FAC"
                reason = f"factors of {_sizes(layer.inputs)} inputs and {_sizes(layer.outputs)} outputs"
        elif own and set(params).isdisjoint(own):
            method, reason = "nothing", "not in the optimizer"
        rows.append((name, type(module).__name__, method, reason, size))
    if remaining:
        rows.append(("(others)", "", "AdamW", "outside the model", sum(map(bytes_of, remaining.values()))))
    count = sum(row[2] == "K-FAC" for row in rows)
    total = ("total", "", "", f"{count} {'layer gets' if count == 1 else 'layers get'} K-FAC", sum(r[4] for r in rows))
    lines = [("layer", "class", "gets", "why", "state bytes"), *((*row[:4], f"{row[4]:,}") for row in (*rows, total))]
    *widths, last = (max(map(len, column)) for column in zip(*lines))
    return "\n".join("  ".join([*map(str.ljust, line, widths), line[-1].rjust(last)]) for line in lines)


def _sizes(side: list[Factor]) -> str:
    return " + ".join(str(factor.size) for factor in side)
