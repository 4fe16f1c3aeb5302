"""What an autograd graph holds that decides how it can be differentiated."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor


class Survey(NamedTuple):
    leaves: list[Tensor]
    reentrant: bool  # a node runs a backward pass of its own, which `autograd.grad` cannot see into
    compiled_outputs: set[tuple[Any, int]]  # the outputs of compiled regions that are used


def survey(roots: Iterable[tuple[Any, int]]) -> Survey:
    """Walk the graph behind some edges, each a node and the number of one of its outputs."""
    leaves, reentrant, compiled_outputs = [], False, set()
    seen, pending = set(), list(roots)
    while pending:
        node, output = pending.pop()
        if node is None:
            continue
        kind = type(node).__name__
        if kind == "CompiledFunctionBackward":
            compiled_outputs.add((node, output))
        if node not in seen:
            seen.add(node)
            if kind == "AccumulateGrad":
                leaves.append(node.variable)
            else:
                reentrant = reentrant or "Checkpoint" in kind
                pending += node.next_functions
    return Survey(leaves, reentrant, compiled_outputs)
