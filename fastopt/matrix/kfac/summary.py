"""The table that `KFAC.summary` returns."""

from collections.abc import Callable, Iterable, Mapping

from torch import Tensor

from fastopt.matrix import summary_table
from fastopt.matrix.kfac import factors
from fastopt.matrix.kfac.layers import Factor, Layer, Verdict
from fastopt.matrix.reading.routes import Route


def of_layers(
    verdicts: Iterable[Verdict],
    state_bytes: Mapping[Tensor, int],
    with_muon: Mapping[int, Route],
    why_waiting: Callable[[Layer], str],
    interim: str,
) -> str:
    """`state_bytes` has the optimizer's parameters, without their factors.

    `why_waiting` says why a layer has gone through an inversion without inverses, if it has, and `interim` names the
    step that it takes meanwhile.
    """
    lines, unlisted = [], {param: size for param, size in state_bytes.items() if param.requires_grad}
    for name, module, layer, reason in verdicts:
        params, method = list(module.parameters(recurse=False)), "AdamW"
        size = sum(unlisted.pop(param, 0) for param in params)
        if not any(param.requires_grad for param in module.parameters()):
            method, reason = "nothing", "frozen"
        elif layer is not None and not layer.weight.requires_grad:
            reason = "a frozen weight"
        elif layer is not None:
            size += factors.bytes_of(layer)
            method, reason = interim, why_waiting(layer)
            if not reason:
                method = "K-FAC"
                reason = f"factors of {_sizes(layer.inputs)} inputs and {_sizes(layer.outputs)} outputs"
        elif params and state_bytes.keys().isdisjoint(params):
            method, reason = "nothing", "not in the optimizer"
        elif matrices := [param for param in params if id(param) in with_muon and param.requires_grad]:
            route = with_muon[id(matrices[0])]
            method, reason = (
                "Muon",
                f"{reason}; {summary_table.matrices(matrices[0], route.matrices == 'batch', route.split)}",
            )
        lines.append(summary_table.Line(name, type(module).__name__, method, reason, size))
    if unlisted:
        lines.append(summary_table.Line("(others)", "", "AdamW", "outside the model", sum(unlisted.values())))
    return summary_table.formatted(lines, "K-FAC")


def _sizes(side: list[Factor]) -> str:
    return " + ".join(str(factor.size) for factor in side)
