"""Finding where losses, or what they are made of, were joined in one tensor. Nodes are known by their names."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

_JOINS = ("Stack", "Cat")
_PICKS = ("Select", "Unbind", "Slice", "Split", "SplitWithSizes", "Index")
_KEEP_THE_ORDER = ("View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze", "Alias", "Clone", "ToCopy")
_POINTWISE = (
    "Mul",
    "Div",
    "Add",
    "Sub",
    "Rsub",
    "Neg",
    "Pow",
    "Log",
    "Log1P",
    "Exp",
    "Sqrt",
    "Abs",
    "Clamp",
    "NanToNum",
)
_LAYERS = ("mm", "Mm", "mv", "Mv", "Dot", "Conv", "Norm", "Attention", "Rnn")


class Element(NamedTuple):
    """One of the scalars in a stack or a concatenation."""

    whole: GradientEdge
    place: int
    origin: GradientEdge | None  # None for a constant
    shape: tuple[int, ...]


def element_behind(loss: Tensor) -> Element | None:
    """The element of which the loss is a function, if it was picked from joined scalars and depends on nothing else."""
    node: Any = loss.grad_fn
    output = loss.output_nr
    place, size = 0, 1
    while node is not None and _size(node, output) == size:
        kind, inputs = _kind(node), _inputs(node)
        if kind in _JOINS and len(node.next_functions) == size > 1 and all(_size(*each) == 1 for each in inputs):
            origin, number = node.next_functions[place]
            if origin is None:
                return Element(GradientEdge(node, output), place, None, ())
            return Element(GradientEdge(node, output), place, GradientEdge(origin, number), _shape(origin, number))
        if len(inputs) != 1:
            return None
        if kind in ("Select", "Unbind") and size == 1:
            size = _size(*inputs[0])
            place = output if kind == "Unbind" else _signed(node._saved_index) % size
        elif kind not in _KEEP_THE_ORDER + _POINTWISE:
            return None
        node, output = inputs[0]
    return None


def joins_behind(root: Tensor | GradientEdge) -> Iterator[tuple[tuple[Any, int], Any]]:
    """The edge by which a loss takes part of a stack or a concatenation, and that node, if no layer lies between."""
    edge = get_gradient_edge(root) if isinstance(root, Tensor) else root
    pending: list[tuple[Any, int, Any]] = [(edge.node, edge.output_nr, None)]
    seen = set()
    while pending:
        node, output, pick = entry = pending.pop()
        if entry in seen or any(part in _kind(node) for part in _LAYERS):
            continue
        seen.add(entry)
        if pick is None:
            pick = (node, output) if _kind(node) in _PICKS else None
        elif _size(node, output) == 1:  # every part has all of it
            continue
        elif _is_taken_apart(node, output, pick[0]):
            yield pick, node
        pending += [(child, number, pick) for child, number in _inputs(node)]


def _is_taken_apart(node: Any, output: int, pick: Any) -> bool:
    """Whether the node joins several tensors, and the pick is likely to take one of those out again."""
    source = _inputs(pick)[0]
    if _kind(node) == "CopySlices":  # as in `losses[task] = loss`
        return _size(node, output) == _size(*source)
    if _kind(node) not in _JOINS:
        return False
    if _length(node, node, output) == _length(pick, *source):
        return True
    has_one_for_each = len(node.next_functions) in (_size(node, output), _length(pick, *source))
    return has_one_for_each and not all(_is_a_parameter(child) for child, _ in _inputs(node))


def _is_a_parameter(node: Any) -> bool:
    return _is_a_parameter(_inputs(node)[0][0]) if _kind(node) in _KEEP_THE_ORDER else not _inputs(node)


def inputs_of(node: Any) -> list[GradientEdge]:
    return [GradientEdge(*each) for each in _inputs(node)]


def _inputs(node: Any) -> list[tuple[Any, int]]:
    return [(child, output) for child, output in node.next_functions if child is not None]


def _kind(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def _shape(node: Any, output: int) -> tuple[int, ...]:
    return tuple(node._input_metadata[output].shape)


def _size(node: Any, output: int) -> int:
    return math.prod(_shape(node, output))


def _length(operation: Any, node: Any, output: int) -> int:
    """The length of that node's output along the axis on which the operation joins or picks."""
    return _shape(node, output)[_signed(getattr(operation, "_saved_dim", 0))]


def _signed(index: int) -> int:
    """PyTorch shows a negative index as an unsigned one."""
    return (index + 2**63) % 2**64 - 2**63
