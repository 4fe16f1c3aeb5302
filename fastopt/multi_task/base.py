"""`backward` and `merge`, which every multi-task method shares. A method adds only its weights."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastopt.compat import autograd, grad_scaler
from fastopt.compat.dynamo import never_compiled
from fastopt.core import backends, checks, gradients, sharding
from fastopt.core.batch import Batch, Operands
from fastopt.core.merge import Merge, task_columns
from fastopt.core.optimizer import Optimizer
from fastopt.multi_task import averaging, passes
from fastopt.multi_task.replicas import Replicas
from fastopt.multi_task.totals import Totals
from fastopt.multi_task.unmanaged import Unmanaged


class MultiTaskOptimizer(Optimizer):
    _allows_fewer_losses: ClassVar[bool] = False

    def _set_up_tasks(
        self, num_tasks: int | None, scaler: Any, process_group: Any, model: nn.Module | None, cpu_offload: bool = False
    ) -> None:
        tasks = None if num_tasks is None else checks.integer("num_tasks", num_tasks, high=passes.MAX_TASKS)
        self.scaler, self.cpu_offload = scaler, cpu_offload
        self._totals, self._replicas = Totals(tasks), Replicas(process_group, model)
        self._unmanaged = Unmanaged()

    def _vectors(self, groups: list[int]) -> tuple[list[int], int]:
        """The vector that each managed parameter is part of, and how many there are."""
        raise NotImplementedError

    def _describe(self, tasks: int, vectors: int) -> Merge:
        raise NotImplementedError

    def _for_batches(self, batches: list[Batch], merge: Merge) -> list[Merge]:
        """The merge as each batch sees it, with its tensors on that batch's device."""
        raise NotImplementedError

    def _weights(self, batches: list[Batch], merges: list[Merge], sums: list[Tensor]) -> list[Tensor]:
        """Update the running statistics, and return each batch's weights."""
        raise NotImplementedError

    @property
    def num_tasks(self) -> int | None:
        return self._totals.tasks

    @property
    def _averages_over_tasks(self) -> bool:
        return False

    @never_compiled
    def backward(self, losses: Sequence[Tensor] | Tensor, retain_graph: bool = False) -> None:
        """Add each task's gradient to that task's own total. A call that raises adds nothing."""
        with torch.enable_grad():
            each = passes.checked_losses(losses)
        tasks = self._totals.tasks or checks.integer("the number of losses", len(each), high=passes.MAX_TASKS)
        if len(each) > tasks or (len(each) < tasks and not self._allows_fewer_losses):
            raise ValueError(f"{self._name} has {tasks} tasks, and was given {len(each)} losses. Pass one per task.")
        roots = {task: root for task, root in enumerate(passes.roots_of(losses, each)) if root is not None}
        if not roots and not self._replicas.averages:  # a rank with no data must still join the merge
            raise RuntimeError("None of the losses requires a gradient. Compute them outside torch.no_grad().")
        if self._averages_over_tasks:
            passes.warn_of_a_hidden_stack(losses)
        managed = self._listing()[0]
        for param in managed:
            checks.not_flattened(self._name, param)
        scale = None
        if self.scaler is not None and self.scaler.is_enabled():
            scale = grad_scaler.scale_for(self.scaler, [*(each[task] for task in roots), *managed, *each])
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
        graph, replicas = autograd.survey(roots.values()), self._replicas
        if graph.compiled_outputs and self._averages_over_tasks:
            passes.check_heads_are_told_apart(list(roots.values()), graph)
        whole = replicas.need_whole_passes(managed, graph)
        strict = set(map(id, managed))
        found, last = {}, max(roots, default=0)
        with gradients.SetAside([*managed, *graph.leaves]) as aside, passes.following(graph, aside, replicas.averages):
            for task, root in roots.items():
                seed = torch.ones_like(losses[task])
                if scale is not None:
                    seed = seed * scale.to(seed.device)
                grads = passes.one_pass(root, seed, aside, whole, keep or task != last)
                for leaf, grad in grads.items():
                    if not self._can_merge(grad) and (id(leaf) in strict or replicas.averages):
                        checks.gradient(self._name, leaf, grad, self._dtypes)
                    if sharding.is_sharded_type(grad):
                        grads[leaf] = sharding.placed_like(grad, leaf)
                found[task] = {leaf: self._stored(grad) for leaf, grad in grads.items()}
        return found

    def _stored(self, grad: Tensor) -> Tensor:
        if self.cpu_offload and sharding.is_sharded_type(grad) and not sharding.local(grad).is_cpu:
            raise RuntimeError("cpu_offload does not move DTensor gradients. Use FSDP's CPUOffloadPolicy instead.")
        return grad.cpu() if self.cpu_offload and not grad.is_cpu else grad

    @never_compiled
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
            if self._replicas.averages:
                averaging.average(totals, managed, self._replicas)
            operands = self._operands(managed, groups, vectors, count)
            with self._planned(operands, merge.tasks, merge.vectors, merge.pairs) as plan:
                plan.try_kernels(self.backend, lambda batch: self._merge([batch], merge, lambda own: own[batch]))
                if plan.batches and totals.entries:
                    self._merge(plan.batches, merge, plan.sum_over_all)
            gradients.deliver(operands.params, operands.columns["earlier"], operands.columns["output"])
        totals.clear()

    def _operands(self, managed: list[Tensor], groups: list[int], vectors: list[int], count: int) -> Operands:
        """Parameters that are not managed come last, in a vector of their own."""
        remaining, names = dict(self._totals.entries), task_columns(self._totals.tasks or 0)
        entries = list(map(remaining.pop, map(id, managed), repeat(None)))
        unmanaged = self._unmanaged.listed_with([entry.param for entry in remaining.values()], managed)
        entries += map(remaining.get, map(id, unmanaged))
        unreached = [None] * len(names)
        columns = dict(zip(names, map(list, zip(*[unreached if entry is None else entry.grads for entry in entries]))))
        reached = [None if entry is None else entry.param for entry in entries]
        columns["earlier"] = [None if param is None else param.grad for param in reached]
        columns["output"] = gradients.outputs(reached, columns["earlier"])
        dtype_like = dict.fromkeys(names, "task0") | {"earlier": "output"}
        extra = len(unmanaged)
        return Operands(
            managed + unmanaged, groups + [0] * extra, columns, dtype_like, vectors + [count] * extra, extra
        )

    def _merge(self, batches: list[Batch], merge: Merge, add_up: Callable[[dict[Batch, Tensor]], Tensor]) -> None:
        merges = self._for_batches(batches, merge)
        own = {
            batch: backends.function(batch.backend, "statistics")(batch, each) for batch, each in zip(batches, merges)
        }
        total = add_up(own)
        sums = [total if total is each else total.to(each) for each in own.values()]
        for batch, *arguments in zip(batches, merges, sums, self._weights(batches, merges, sums)):
            backends.function(batch.backend, "combine")(batch, *arguments)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_totals": Totals(self._totals.tasks)}  # pending ones go as `.grad` does
