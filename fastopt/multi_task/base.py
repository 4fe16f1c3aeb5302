"""`backward` and `merge`, which every multi-task method shares. A method adds only its weights."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastopt.core import checks, gradients, graph, sharding
from fastopt.core.optimizer import Optimizer
from fastopt.core.plan import Plan, Roster
from fastopt.multi_task import averaging, passes
from fastopt.multi_task.setting import Setting
from fastopt.multi_task.totals import Totals
from fastopt.reference.merging import Merge


class MultiTaskOptimizer(Optimizer):
    _allows_fewer_losses: ClassVar[bool] = False

    def _set_up_tasks(self, num_tasks: int | None, scaler: Any, process_group: Any, cpu_offload: bool = False) -> None:
        tasks = None if num_tasks is None else checks.integer("num_tasks", num_tasks, high=passes.MAX_TASKS)
        self.scaler, self.cpu_offload = scaler, cpu_offload
        self._totals, self._setting = Totals(tasks), Setting(process_group)

    def _vectors(self, groups: list[int]) -> tuple[list[int], int]:
        """The vector that each managed parameter is part of, and how many there are."""
        raise NotImplementedError

    def _describe(self, tasks: int, vectors: int) -> Merge:
        raise NotImplementedError

    def _for_parts(self, plan: Plan, merge: Merge) -> list[Merge]:
        """The merge as each part sees it, with its tensors on that part's device."""
        raise NotImplementedError

    def _weights(self, plan: Plan, merges: list[Merge], sums: list[Tensor]) -> list[Tensor]:
        """Update the running statistics, and return each part's weights."""
        raise NotImplementedError

    @property
    def num_tasks(self) -> int | None:
        return self._totals.tasks

    @property
    def _averages_over_tasks(self) -> bool:
        return False

    @torch._disable_dynamo
    def backward(self, losses: Sequence[Tensor] | Tensor, retain_graph: bool = False) -> None:
        """Add each task's gradient to that task's own total. A call that raises adds nothing."""
        with torch.enable_grad():
            each = passes.checked_losses(losses)
        tasks = self._totals.tasks or checks.integer("the number of losses", len(each), high=passes.MAX_TASKS)
        if len(each) > tasks or (len(each) < tasks and not self._allows_fewer_losses):
            raise ValueError(f"{self._name} has {tasks} tasks, and was given {len(each)} losses. Pass one per task.")
        roots = {task: root for task, root in enumerate(passes.roots_of(losses, each)) if root is not None}
        if not roots and not self._setting.averages:  # a rank with no data must still join the merge
            raise RuntimeError("None of the losses requires a gradient. Compute them outside torch.no_grad().")
        if self._averages_over_tasks:
            passes.warn_of_a_hidden_stack(losses)
        managed = self._listing()[0]
        for param in managed:
            checks.not_flattened(self._name, param)
        scale = None
        if self.scaler is not None and self.scaler.is_enabled():
            scale = self.scaler.scale(torch.ones((), dtype=torch.float32, device=each[0].device))
        found = self._differentiate(roots, each, managed, scale, retain_graph)

        own = set(map(id, managed))
        self._totals.tasks, self._totals.scale, self._totals.pending = tasks, scale, True
        with torch.no_grad():
            for task in list(found):
                for leaf, grad in found.pop(task).items():
                    if id(leaf) in own:
                        self._totals.add(task, leaf, grad)
                    elif isinstance(leaf, torch.nn.Parameter) and self._can_merge(grad):
                        self._totals.add(0, leaf, grad)
                        self._totals.entries[id(leaf)].reached_by |= 1 << task
                    else:  # such as an input, whose gradient is this rank's own
                        grad = grad.to(leaf.device)
                        leaf.grad = grad.clone() if leaf.grad is None else leaf.grad + grad

    def _can_merge(self, grad: Tensor) -> bool:
        return grad.layout == torch.strided and grad.dtype in self._dtypes

    def _differentiate(
        self, roots: dict[int, Any], losses: list[Tensor], managed: list[Tensor], scale: Tensor | None, keep: bool
    ) -> dict[int, dict[Tensor, Tensor]]:
        survey = graph.survey(map(passes.edge_of, roots.values()))
        if survey.compiled_outputs and self._averages_over_tasks:
            passes.check_heads_are_told_apart(list(roots.values()), survey)
        whole = self._setting.needs_whole_passes(managed, survey.leaves, survey.reentrant)
        candidates = dict.fromkeys([*managed, *survey.leaves, *self._setting.unseen(survey.reentrant)])
        leaves = [leaf for leaf in candidates if leaf.requires_grad]
        strict = set(map(id, managed))
        found, last = {}, max(roots, default=0)
        with gradients.set_aside(leaves):
            for task, root in roots.items():
                seed = torch.ones_like(losses[task])
                if scale is not None:
                    seed = seed * scale.to(seed.device)
                grads = passes.one_pass(root, seed, leaves, whole, keep or task != last)
                for leaf, grad in grads.items():
                    if not self._can_merge(grad) and (id(leaf) in strict or self._setting.averages):
                        checks.gradient(self._name, leaf, grad, self._dtypes)
                    if sharding.is_sharded_type(grad):
                        grads[leaf] = sharding.placed_like(grad, leaf)
                found[task] = {leaf: self._stored(grad) for leaf, grad in grads.items()}
        return found

    def _stored(self, grad: Tensor) -> Tensor:
        if self.cpu_offload and sharding.is_sharded_type(grad) and not sharding.local(grad).is_cpu:
            raise RuntimeError("cpu_offload does not move DTensor gradients. Use FSDP's CPUOffloadPolicy instead.")
        return grad.cpu() if self.cpu_offload and not grad.is_cpu else grad

    @torch._disable_dynamo
    def merge(self) -> None:
        """Add the tasks' merged gradient to `.grad`, and clear their totals. Without any, it does nothing."""
        totals = self._totals
        if not totals.pending:
            return
        assert totals.tasks is not None
        managed, groups = self._listing()
        self._refuse_capture(managed)
        vectors, count = self._vectors(groups)
        merge = self._describe(totals.tasks, count + 1)
        with torch.no_grad():
            if self.cpu_offload:
                for entry in totals.entries.values():
                    entry.grads = [None if grad is None else grad.to(entry.param.device) for grad in entry.grads]
            if self._setting.averages:
                averaging.average(totals, self._setting.listed_alike(managed), self._setting.group)
            roster = self._roster(managed, groups)
            self._roster_vectors = vectors + [count] * roster.guests
            with self._planned(roster, merge[:3], self._roster_vectors) as plan:
                if plan.parts:
                    self._merge(plan, merge)
            gradients.deliver(roster.params, roster.given["earlier"], roster.given["output"])
        totals.clear()

    def _roster(self, managed: list[Tensor], groups: list[int]) -> Roster:
        remaining = dict(self._totals.entries)
        entries = [*map(remaining.pop, map(id, managed), repeat(None)), *remaining.values()]
        params = managed + [entry.param for entry in remaining.values()]
        unreached = [None] * (self._totals.tasks or 0)
        columns = zip(*[unreached if entry is None else entry.grads for entry in entries])
        given = {str(task): list(column) for task, column in enumerate(columns)}
        reached = [None if entry is None else entry.param for entry in entries]
        given["earlier"] = [None if param is None else param.grad for param in reached]
        given["output"] = gradients.outputs(reached, given["earlier"])
        return Roster(params, groups + [0] * len(remaining), given, len(remaining))

    def _complete_plan(self, plan: Plan, roster: Roster) -> None:
        for part in plan.parts:
            part.batch.vectors = [self._roster_vectors[index] for index in part.indices]

    def _merge(self, plan: Plan, merge: Merge) -> None:
        merges = self._for_parts(plan, merge)
        own = [part.function("merging", "statistics")(part.batch, each) for part, each in zip(plan.parts, merges)]
        total = plan.total(dict(enumerate(own)))
        sums = [total.to(each) for each in own]
        for part, *arguments in zip(plan.parts, merges, sums, self._weights(plan, merges, sums)):
            part.function("merging", "combine")(part.batch, *arguments)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_totals": Totals(self._totals.tasks)}  # pending ones go as `.grad` does
