"""Getting each task's gradients out of autograd, whatever the model is wrapped in."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from fastopt.compat import autograd, hooks, joins, tensors
from fastopt.core.gradients import SetAside
from fastopt.multi_task import sparse

_REPLAYED = "fastopt.replayed"  # in a node's metadata


def roots_of(given: dict[int, Tensor]) -> dict[int, Any]:
    """Where each task's pass starts. A loss that is a constant has none."""
    roots: dict[int, Any] = {}
    for task, loss in given.items():
        # Through a stack, each pass would send zeros into the other tasks' heads, as if it reached them.
        element = joins.element_behind(loss)
        roots[task] = element.origin if element else loss if loss.requires_grad else None
    return {task: root for task, root in roots.items() if root is not None}


def seed(loss: Tensor, scale: Tensor | None) -> Tensor:
    """The scaled loss's gradient at its root."""
    grad = torch.ones_like(loss) if scale is None else torch.ones_like(loss) * scale.to(loss.device)
    if (element := joins.element_behind(loss)) is None:
        return grad
    (of_whole,) = torch.autograd.grad([loss], [element.whole], [grad], retain_graph=True)
    return of_whole.flatten()[element.place].reshape(element.shape)


def check_heads_are_told_apart(roots: Sequence[Any], whole: autograd.Survey) -> None:
    """A mean divides where every task reaches, and so must not be given zeros in place of None."""
    found = [set(joins.joins_behind(root)) for root in roots]
    by_all = set.intersection(*found) if found else set()
    for join in {join for of_task in found for _, join in of_task - by_all}:
        if len({frozenset(map(id, autograd.survey([edge]).leaves)) for edge in joins.inputs_of(join)}) > 1:
            raise RuntimeError(
                'reduction="mean" must know which tasks reach each parameter, which torch.stack or torch.cat hides '
                "when it joins several heads' results, as does assigning them to one tensor. Compute each loss from "
                'its own head and pass them in a list, or use reduction="sum".'
            )
    if not whole.compiled_outputs:
        return
    for root in roots:
        used = autograd.survey([root]).compiled_outputs
        regions = {node for node, _ in used}
        if any(node in regions for node, _ in whole.compiled_outputs - used):
            raise RuntimeError(
                'reduction="mean" must know which tasks reach each parameter, which torch.compile hides when one '
                'region computes several heads. Compile the trunk and each head separately, or use reduction="sum".'
            )


def allow_one_replay_each(roots: Sequence[Any], whole: autograd.Survey) -> None:
    """A captured backward pass reuses its activations' memory, so a second replay would read what the first wrote."""
    reached = [node for root in roots for node in autograd.survey([root]).graphed] if whole.graphed else []
    if len(set(reached)) < len(reached) or any(_REPLAYED in node.metadata for node in reached):
        raise RuntimeError(
            "A module from torch.cuda.make_graphed_callables allows one backward pass for each forward pass, and "
            "several tasks reach it. Leave the modules that tasks share out of the CUDA graph, or give each task a "
            "forward pass and a call of backward() of its own."
        )
    for node in reached:
        node.metadata[_REPLAYED] = True


class Passes(ExitStack):
    """A context for the tasks' passes, in which every leaf that they reach is set aside.

    Some leaves show only when a backward pass runs inside a task's own. Those of a reentrant checkpoint are found as it
    recomputes. Those of any other function must be among the `leaves`.
    """

    def __init__(self, leaves: list[Tensor], graph: autograd.Survey, whole: bool) -> None:
        """A `whole` backward pass also fires wrappers' hooks."""
        super().__init__()
        self._aside, self._graph, self._whole = SetAside([*leaves, *graph.leaves]), graph, whole

    def __enter__(self) -> "Passes":
        self.enter_context(self._aside)
        recomputing = autograd.surveying_recomputations(
            self._graph.checkpoints, lambda inner: self._aside.add(inner.leaves)
        )
        self.enter_context(recomputing)
        self.enter_context(hooks.copying_replacements(self._aside.leaves))
        return self

    def run(self, root: Any, seed: Tensor, keep: bool) -> dict[Tensor, Tensor]:
        """One task's gradients, in memory that no later pass writes."""
        found = self._gradients(root, seed, keep)
        # PyTorch's own nodes return new memory. A custom one may return a buffer that it keeps, as a CUDA graph does.
        if not self._graph.custom:
            return found
        for leaf in found:
            found[leaf] = found[leaf].data  # which lets go of the tensor that autograd returned, and of its base
            if tensors.is_held_elsewhere(found[leaf]):
                found[leaf] = found[leaf].clone()
        return found

    def _gradients(self, root: Any, seed: Tensor, keep: bool) -> dict[Tensor, Tensor]:
        found: dict[Tensor, Tensor] = {}
        try:
            if self._whole:
                torch.autograd.backward([root], [seed], retain_graph=keep)
            else:
                leaves = self._aside.leaves
                grads = torch.autograd.grad([root], leaves, [seed], retain_graph=keep, allow_unused=True)
                found = {leaf: grad for leaf, grad in zip(leaves, grads) if grad is not None}
        except RuntimeError as error:
            if "donated" not in str(error):
                raise
            raise RuntimeError(
                "A compiled model that donates its buffers allows one backward pass, and each task needs its own. "
                "Set torch._functorch.config.donated_buffer = False before the model first runs."
            ) from error
        for leaf in self._aside.leaves:
            # Also after `autograd.grad`: a custom function may have run a backward pass of its own.
            if (grad := leaf.grad) is not None:
                found[leaf] = sparse.plus(grad, found[leaf]) if leaf in found else grad
                leaf.grad = None
        return found
