"""Reading autograd's graph and state. Its nodes are known only by the names of their classes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils._pytree import tree_leaves


class Survey(NamedTuple):
    leaves: list[Tensor]
    checkpoints: list[
        Any
    ]  # reentrant ones: each runs a backward pass of its own, which `autograd.grad` cannot see into
    compiled_outputs: set[tuple[Any, int]]  # the outputs of compiled regions that are used


def survey(roots: Iterable[Tensor | GradientEdge]) -> Survey:
    """Walk the graph behind some tensors or edges."""
    edges = (get_gradient_edge(root) if isinstance(root, Tensor) else root for root in roots)
    found, seen, pending = Survey([], [], set()), set(), [(edge.node, edge.output_nr) for edge in edges]
    while pending:
        node: Any
        node, output = pending.pop()
        if node is None:
            continue
        kind = type(node).__name__
        if kind == "CompiledFunctionBackward":
            found.compiled_outputs.add((node, output))
        if node not in seen:
            seen.add(node)
            if kind == "AccumulateGrad":
                found.leaves.append(node.variable)
            elif "Checkpoint" in kind:
                found.checkpoints.append(node)
            pending += node.next_functions
    return found


def can_see_into(checkpoint: Any) -> bool:
    """PyTorch's checkpoint keeps its function under this name, and so do those that were modelled on it."""
    return callable(getattr(checkpoint, "run_function", None))


@contextmanager
def surveying_recomputations(checkpoints: Iterable[Any], report: Callable[[Survey], None]) -> Iterator[None]:
    """Report the graph that each checkpoint rebuilds, just before it runs its own backward pass through it."""
    originals = []

    def watch(node: Any) -> None:
        function = node.run_function

        def recompute(*args: Any, **kwargs: Any) -> Any:
            outputs = function(*args, **kwargs)
            inner = survey(each for each in tree_leaves(outputs) if isinstance(each, Tensor) and each.requires_grad)
            inputs = set(map(id, tree_leaves((args, kwargs))))  # leaves that the checkpoint has made for itself
            report(inner._replace(leaves=[leaf for leaf in inner.leaves if id(leaf) not in inputs]))
            for nested in filter(can_see_into, inner.checkpoints):
                watch(nested)
            return outputs

        originals.append((node, function))
        node.run_function = recompute

    try:
        for node in filter(can_see_into, checkpoints):
            watch(node)
        yield
    finally:
        for node, function in reversed(originals):
            node.run_function = function


def stacked_edges(tensor: Any) -> list[GradientEdge | None] | None:
    """If `torch.stack` made this tensor, where each of its inputs' gradients goes."""
    stack: Any = getattr(tensor, "grad_fn", None)
    if type(stack).__name__ != "StackBackward0":
        return None
    return [None if node is None else GradientEdge(node, output) for node, output in stack.next_functions]


def derives_from_a_stack(tensor: Any) -> bool:
    """Whether it is a stack or a concatenation, perhaps scaled, cast or reshaped since."""
    node: Any = getattr(tensor, "grad_fn", None)
    while type(node).__name__.startswith(("Mul", "Div", "Add", "ToCopy", "View")):
        node = next((child for child, _ in node.next_functions if child is not None), None)
    return type(node).__name__.startswith(("Stack", "Cat"))


def is_product_with(tensor: Tensor, factor: Tensor) -> bool:
    other = getattr(tensor.grad_fn, "_saved_other", None)
    return isinstance(other, Tensor) and other.data_ptr() == factor.data_ptr()


def current_backward_pass() -> int | None:
    """Autograd's number for the pass that is under way."""
    number = torch._C._current_graph_task_id()
    return None if number == -1 else number


def is_transforming() -> bool:
    """Whether this runs under `torch.func` or in forward mode."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
