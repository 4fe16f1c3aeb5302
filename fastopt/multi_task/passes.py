"""Getting each task's gradients out of autograd, whatever the model is wrapped in."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fastopt.core import graph

MAX_TASKS = 64


def checked_losses(losses: Any) -> list[Tensor]:
    if isinstance(losses, Tensor):
        if losses.dim() != 1:
            raise ValueError(
                f"Pass one loss per task, in a sequence or a 1-D tensor, not the shape {tuple(losses.shape)}."
            )
    elif isinstance(losses, dict) or not hasattr(losses, "__iter__"):
        raise ValueError(f"Pass one loss per task, in a sequence or a 1-D tensor, not a {type(losses).__name__}.")
    each = list(losses)
    for task, loss in enumerate(each):
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"has the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"is a {type(loss).__name__}"
            raise ValueError(f"Each loss must be a scalar tensor, but loss {task} {found}. Reduce it, as with mean().")
    return each


def roots_of(losses: Any, each: list[Tensor]) -> list[Any]:
    """Where each task's pass starts, or None for a loss that is a constant."""
    stack: Any = getattr(losses, "grad_fn", None)
    if type(stack).__name__ == "StackBackward0":
        # Through the stack, each pass would send zeros into the other tasks' heads, as if it reached them.
        return [None if node is None else GradientEdge(node, output) for node, output in stack.next_functions]
    return [loss if loss.requires_grad else None for loss in each]


def warn_of_a_hidden_stack(losses: Any) -> None:
    node = getattr(losses, "grad_fn", None)
    if type(node).__name__ == "StackBackward0":
        return
    while type(node).__name__.startswith(("Mul", "Div", "Add", "ToCopy", "View")):
        node = next((child for child, _ in node.next_functions if child is not None), None)  # type: ignore[union-attr]
    if type(node).__name__.startswith(("Stack", "Cat")):
        warnings.warn(
            'Through this tensor of losses every task reaches every head, so reduction="mean" divides the '
            "heads' gradients too. Pass the losses as a list.",
            stacklevel=2,
        )


def edge_of(root: Any) -> tuple[Any, int]:
    edge = get_gradient_edge(root) if isinstance(root, Tensor) else root
    return edge.node, edge.output_nr


def check_heads_are_told_apart(roots: Sequence[Any], whole: graph.Survey) -> None:
    """A compiled region gives zeros, not None, for the parameters behind an output that a task does not use."""
    for root in roots:
        used = graph.survey([edge_of(root)]).compiled_outputs
        regions = {node for node, _ in used}
        if any(node in regions for node, _ in whole.compiled_outputs - used):
            raise RuntimeError(
                'reduction="mean" must know which tasks reach each parameter, which torch.compile hides when one '
                'region computes several heads. Compile the trunk and each head separately, or use reduction="sum".'
            )


def one_pass(root: Any, seed: Tensor, leaves: Sequence[Tensor], whole: bool, keep: bool) -> dict[Tensor, Tensor]:
    """One task's gradients, inside `gradients.set_aside`. A `whole` backward pass also fires wrappers' hooks."""
    found: dict[Tensor, Tensor] = {}
    try:
        if whole:
            torch.autograd.backward([root], [seed], retain_graph=keep)
        else:
            grads = torch.autograd.grad([root], leaves, [seed], retain_graph=keep, allow_unused=True)
            found = {leaf: grad for leaf, grad in zip(leaves, grads) if grad is not None}
    except RuntimeError as error:
        if "donated" not in str(error):
            raise
        raise RuntimeError(
            "A compiled model that donates its buffers allows one backward pass, and each task needs its own. "
            "Set torch._functorch.config.donated_buffer = False before the model first runs."
        ) from error
    for leaf in leaves:
        # Also after `autograd.grad`: a custom function may have run a backward pass of its own.
        if (grad := leaf.grad) is not None:
            found[leaf], leaf.grad = grad + found[leaf] if leaf in found else grad, None
    return found
