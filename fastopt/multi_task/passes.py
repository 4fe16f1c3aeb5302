"""Getting each task's gradients out of autograd, whatever the model is wrapped in."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fastopt.compat import autograd
from fastopt.core.gradients import SetAside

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
    # Through a stack, each pass would send zeros into the other tasks' heads, as if it reached them.
    return autograd.stacked_edges(losses) or [loss if loss.requires_grad else None for loss in each]


def warn_of_a_hidden_stack(losses: Any) -> None:
    if autograd.stacked_edges(losses) is None and autograd.derives_from_a_stack(losses):
        warnings.warn(
            'Through this tensor of losses every task reaches every head, so reduction="mean" divides the '
            "heads' gradients too. Pass the losses as a list.",
            stacklevel=2,
        )


def check_heads_are_told_apart(roots: Sequence[Any], whole: autograd.Survey) -> None:
    """A compiled region gives zeros, not None, for the parameters behind an output that a task does not use."""
    for root in roots:
        used = autograd.survey([root]).compiled_outputs
        regions = {node for node, _ in used}
        if any(node in regions for node, _ in whole.compiled_outputs - used):
            raise RuntimeError(
                'reduction="mean" must know which tasks reach each parameter, which torch.compile hides when one '
                'region computes several heads. Compile the trunk and each head separately, or use reduction="sum".'
            )


@contextmanager
def following(graph: autograd.Survey, aside: SetAside, all_functions: bool) -> Iterator[None]:
    """Set aside, too, the leaves of backward passes that run inside the tasks' own, as a reentrant checkpoint's does.

    A parameter that is not managed only needs finding if ranks average it, so only then are `all_functions` watched.
    """
    with ExitStack() as stack:

        def follow(inner: autograd.Survey) -> None:
            aside.add(inner.leaves)
            if all_functions:
                stack.enter_context(autograd.before_inner_passes(inner.functions, follow_parameters))

        def follow_parameters(inner: autograd.Survey) -> None:
            stack.enter_context(autograd.surveying_recomputations(inner.checkpoints, follow))
            # Any other leaf may be an input that the function has detached, and whose gradient it will read.
            follow(inner._replace(leaves=[leaf for leaf in inner.leaves if isinstance(leaf, nn.Parameter)]))

        follow_parameters(graph)
        yield


def one_pass(root: Any, seed: Tensor, aside: SetAside, whole: bool, keep: bool) -> dict[Tensor, Tensor]:
    """One task's gradients. A `whole` backward pass also fires wrappers' hooks."""
    found: dict[Tensor, Tensor] = {}
    try:
        if whole:
            torch.autograd.backward([root], [seed], retain_graph=keep)
        else:
            leaves = aside.leaves
            grads = torch.autograd.grad([root], leaves, [seed], retain_graph=keep, allow_unused=True)
            found = {leaf: grad for leaf, grad in zip(leaves, grads) if grad is not None}
    except RuntimeError as error:
        if "donated" not in str(error):
            raise
        raise RuntimeError(
            "A compiled model that donates its buffers allows one backward pass, and each task needs its own. "
            "Set torch._functorch.config.donated_buffer = False before the model first runs."
        ) from error
    for leaf in aside.leaves:
        # Also after `autograd.grad`: a custom function may have run a backward pass of its own.
        if (grad := leaf.grad) is not None:
            found[leaf], leaf.grad = grad + found[leaf] if leaf in found else grad, None
    return found
