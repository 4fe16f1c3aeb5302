"""The merger: a backward pass for each task, and then the two sweeps that turn their totals into `.grad`."""

from collections.abc import Mapping
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from fastopt.compat import autograd, grad_scaler, hooks
from fastopt.compat.dynamo import never_compiled
from fastopt.core import checks, gradients, sharding
from fastopt.core.batch import Batch
from fastopt.core.declarations import Group, Slot, working_dtype
from fastopt.core.formats import Formats
from fastopt.core.model import first_places
from fastopt.core.optimizer import Optimizer
from fastopt.core.state import Member, store
from fastopt.multi_task import averaging, lockstep, passes, sparse, sweeps
from fastopt.multi_task.declarations import Merge
from fastopt.multi_task.last_merge import LastMerge
from fastopt.multi_task.replicas import Replicas
from fastopt.multi_task.sweeps import Managed, MergeSweeps
from fastopt.multi_task.tasks import Losses, Tasks, listed_losses
from fastopt.multi_task.totals import Totals
from fastopt.multi_task.unmanaged import Unmanaged
from fastopt.multi_task.weighting import Weighting


class _GroupWithoutRate(dict):
    """Tells a learning-rate monitor 0. A real entry would reach checkpoints, and any optimizer given the same group."""

    def __missing__(self, key: str) -> float:
        if key != "lr":
            raise KeyError(key)
        return 0.0


class Merger(Optimizer):
    """An optimizer that moves no weights. It writes the `.grad` that its weighting makes of several losses.

    Args:
        cpu_offload: Whether to keep the tasks' gradients in host memory until they are merged.
        model: The module that holds all parameters that the losses reach, with its DDP or FSDP2 wrapper. Several ranks
            need it, unless `process_group` is `False`.

    Attributes:
        num_tasks: The number of tasks, once that is known.
        task_names: Their names, or `None`.
        last_merge: The `norms`, `cosines` and `weights` of the tasks' gradients in the last merge, or `None`.
    """

    _dtypes = checks.FLOATS_AND_COMPLEX
    _needs_the_model = True
    _allows_fewer_losses = False
    _awaits_names = False  # only a checkpoint has said how many tasks there are, so the first losses may name them

    def __init__(
        self,
        params: ParamsT,
        defaults: Group,
        weighting: Weighting,
        tasks: Tasks | None,
        owner: str = "",
        *,
        scaler: torch.amp.GradScaler | None = None,
        cpu_offload: bool = False,
        process_group: Any = None,
        **options: Any,
    ) -> None:
        """Without `tasks`, the first losses give them. Errors name the `owner`, if there is one."""
        weighting.check_settings()
        self.scaler, self.cpu_offload = scaler, checks.flag("cpu_offload", cpu_offload)
        self.last_merge: LastMerge | None = None
        self._weighting, self._tasks, self._owner = weighting, tasks, owner
        super().__init__(params, defaults, Formats(compensate=False), **options)
        self._totals, self._replicas, self._unmanaged = Totals(), Replicas(process_group, self._model), Unmanaged()
        self._model.listen_for_ddp()

    @property
    def num_tasks(self) -> int | None:
        """How many tasks there are, once that is known."""
        return None if self._tasks is None else self._tasks.number

    @property
    def task_names(self) -> tuple[str, ...] | None:
        """The tasks' names, if they have any."""
        return None if self._tasks is None else self._tasks.names

    @property
    def _name(self) -> str:
        return self._owner or super()._name

    def _config(self, group: Group) -> Any:
        return self._weighting.config(group)

    def _member(self, param: Tensor, group: Group) -> Member:
        return Member(param, group, self._slots_of_each())

    def _slots_of_each(self) -> tuple[Slot, ...]:
        return tuple(self._weighting.slots(self.num_tasks or 0))

    def _check_keys(self) -> None:
        if not self._owner:  # a wrapper has the keywords, and checks them itself
            super()._check_keys()

    def _has_flat_buffers(self) -> bool:
        """ZeRO-3 lists its buffers only during its own step, and leaves the groups empty for the backward passes."""
        return super()._has_flat_buffers() if self._params() else bool(self._roster)

    def _stateful_groups(self) -> list[Group]:
        return self.param_groups if self._tasks and self._slots_of_each() else []

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)  # which leaves a list, not a spent generator, in the caller's dict
        if "lr" not in param_group:
            self.param_groups[-1] = _GroupWithoutRate(self.param_groups[-1])

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear `.grad`, and any gradients of the tasks that have not been merged.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> optimizer = fastopt.MetaBalance(model.parameters())
            >>> losses = list(model(torch.randn(4, 8)).square().mean(0))
            >>> optimizer.backward(losses)
            >>> optimizer.zero_grad()
        """
        self._forget_totals()
        super().zero_grad(set_to_none)

    def _forget_totals(self) -> None:
        self._totals = Totals()

    def _refuse_interrupted_totals(self) -> None:
        if self._totals.is_interrupted:
            raise RuntimeError(
                f"An error interrupted {self._name} while it was adding gradients, so some of them would count twice. "
                "Call its zero_grad() and your optimizer's, and run this step's backward passes again."
            )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_totals": Totals()}  # pending ones go as `.grad` does

    # The backward passes

    @never_compiled
    def backward(self, losses: Losses, retain_graph: bool = False) -> None:
        """Run a backward pass for each task, and add its gradient to that task's own total.

        Call it in place of `loss.backward()`, and again to accumulate. A call that raises adds nothing.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> optimizer = fastopt.UPGrad(model.parameters(), num_tasks=["de", "fr"])
            >>> optimizer.backward({"de": model(torch.randn(4, 8)).square().mean()})
            >>> optimizer.backward({"fr": model(torch.randn(4, 8)).square().mean()})
        """
        self._refuse_interrupted_totals()
        with torch.enable_grad():
            listed = listed_losses(losses)
        tasks = self._tasks or Tasks.implied_by(losses, listed)
        if self._awaits_names and len(listed) == tasks.number:
            tasks = Tasks.implied_by(losses, listed)
        fewest = 0 if self._allows_fewer_losses else tasks.number
        if not isinstance(losses, Mapping) and not fewest <= len(listed) <= tasks.number:
            raise ValueError(
                f"{self._name} has {tasks.number} tasks, and was given {len(listed)} losses. Pass one for each task, "
                "with None where there is none."
            )
        given, managed = tasks.given(listed), self._params()
        self._refuse_capture(managed)
        roots = passes.roots_of(given)
        if given and not roots and not self._replicas.averages:  # a rank with no data must still join the merge
            raise RuntimeError("None of the losses requires a gradient. Compute them outside torch.no_grad().")
        for param in managed:
            checks.not_flattened(self._name, param)
        self._refuse_flat_buffers()
        graph, scale = autograd.survey(roots.values()), None
        passes.allow_one_replay_each(list(roots.values()), graph)
        if self._weighting.reduction == "mean":
            passes.check_heads_are_told_apart(list(roots.values()), graph)
        if self.scaler is not None and self.scaler.is_enabled():
            scale = grad_scaler.scale_for(self.scaler, [*map(given.__getitem__, roots), *managed, *given.values()])
        starts = {task: (root, passes.seed(given[task], scale)) for task, root in roots.items()}
        whole, present = self._replicas.need_whole_passes(managed, graph, self._notices), list(given)
        if self._replicas.sharded:
            starts, present = lockstep.in_step(self._replicas, tasks.number, starts, present)

        managed_ids, found = set(map(id, managed)), [dict[Tensor, Tensor]() for _ in range(tasks.number)]
        leaves = [*managed, *(param for param, _ in self._replicas.sharded)]
        if graph.custom:  # which may hide parameters, whose gradients the ranks must still average
            leaves += self._replicas.averaged(managed)
        with passes.Passes(leaves, graph, whole) as context:
            for task, (root, seed) in starts.items():
                grads = context.run(root, seed, keep=retain_graph or task != max(starts))
                found[task] = {
                    leaf: self._stored(leaf, grads.pop(leaf), id(leaf) in managed_ids) for leaf in list(grads)
                }
        self._add(found, managed_ids)
        self._tasks, self._totals.scale, self._totals.is_pending = tasks, scale, True
        self._awaits_names = False
        self._totals.given |= sum(1 << task for task in present)

    def _stored(self, leaf: Tensor, grad: Tensor, is_managed: bool) -> Tensor:
        if is_managed and not self._can_merge(leaf, grad):
            checks.steppable(self._name, leaf, self._dtypes)
            checks.gradient(self._name, leaf, grad, self._dtypes)
        if sharding.is_sharded_type(grad):
            grad = sharding.placed_like(grad, leaf)
            if self.cpu_offload and not sharding.local(grad).is_cpu:
                raise RuntimeError("cpu_offload does not move DTensor gradients. Use FSDP's CPUOffloadPolicy instead.")
        return grad.cpu() if self.cpu_offload and not grad.is_cpu else grad

    def _can_merge(self, leaf: Tensor, grad: Tensor) -> bool:
        return leaf.layout == torch.strided and grad.dtype in self._dtypes

    @torch.no_grad()
    def _add(self, found: list[dict[Tensor, Tensor]], managed: set[int]) -> None:
        """Any leaf that is no parameter, such as an input, has a gradient of this rank's own, and gets it at once."""
        others: dict[Tensor, Tensor] = {}
        for grads in found:
            for leaf in [leaf for leaf in grads if id(leaf) not in managed]:
                if isinstance(leaf, nn.Parameter) and self._can_merge(leaf, grads[leaf]):
                    continue
                if isinstance(leaf, nn.Parameter) and self._replicas.averages:
                    checks.steppable(self._name, leaf, self._dtypes)
                grad, earlier = grads.pop(leaf).to(leaf.device), others.get(leaf, leaf.grad)
                others[leaf] = grad.clone() if earlier is None else sparse.plus(earlier, grad)
        self._totals.add(found, managed)
        for leaf, grad in others.items():
            leaf.grad = grad
        hooks.run(others)

    # The merge

    @never_compiled
    def merge(self) -> None:
        """Merge the tasks' totals into one gradient, add that to `.grad`, and clear the totals.

        `step` does this if you have not. Call it yourself to clip the gradient, or to look at it.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> optimizer = fastopt.UPGrad(torch.optim.AdamW(model.parameters()), num_tasks=2)
            >>> losses = list(model(torch.randn(4, 8)).square().mean(0))
            >>> optimizer.backward(losses)
            >>> optimizer.merge()
            >>> norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            >>> optimizer.step()
        """
        self._refuse_interrupted_totals()
        totals, tasks = self._totals, self._tasks
        if not totals.is_pending or tasks is None:
            return
        managed, weighting = self._managed(), self._weighting
        self._refuse_capture(managed.params)
        weighting.check_settings()
        configs = list(map(self._config, self.param_groups)) if weighting.by_norms else []
        with torch.no_grad():
            self._gather(tasks, managed.params)
            absent, mean = ~totals.given & ((1 << tasks.number) - 1), weighting.reduction == "mean"
            groups = managed.merge_group_count + 1
            self.last_merge = None
            if totals.entries:
                self._write(
                    managed, Merge(tasks.number, groups, not weighting.by_norms, configs, mean, absent, totals.scale)
                )
            self._forget_totals()
            hooks.run(map(attrgetter("param"), totals.entries.values()))

    def _managed(self) -> Managed:
        params, groups = self._params_and_groups()
        if self._weighting.group_by == "param_group":
            return Managed(params, groups, groups, len(self.param_groups))
        if self._weighting.group_by == "tensor":
            return Managed(params, groups, list(range(len(params))), len(params))
        return Managed(params, groups, [0] * len(params), 1)

    def _gather(self, tasks: Tasks, managed: list[Tensor]) -> None:
        """Bring the totals back from host memory, and together from all ranks."""
        if self.cpu_offload:
            for entry in self._totals.entries.values():
                entry.grads = [None if grad is None else grad.to(entry.param.device) for grad in entry.grads]
        if self._replicas.averages:
            self._replicas.compare_tasks(tasks, managed)
            averaging.average(self._totals, tasks.number, managed, self._replicas)

    def _write(self, managed: Managed, merge: Merge) -> None:
        totals, weighting = self._totals, self._weighting
        dense, tables = totals.entries, self._touched_rows(managed)
        if tables:
            dense = {key: entry for key, entry in dense.items() if not entry.is_sparse}
        operands = sweeps.operands(dense, merge.tasks, managed, self._unmanaged)
        with self._planned(operands, merge.tasks, merge.group_count, merge.pairs) as plan:
            batches: list[Any] = [*plan.batches, *tables]
            plan.try_compiling(self.backend, lambda batch: sweeps.prepare(batch, merge))
            plan.try_kernels(self.backend, lambda batch: self._dry_run(batch, managed, merge))
            merge = merge._replace(merges=self._prepare_weighting(managed, batches[0].device))
            merge_sweeps = MergeSweeps(batches, merge, plan.sum_over_all)
            try:
                weights = merge_sweeps.weigh(weighting)
            finally:
                totals.is_interrupted = weighting.writes_statistics
            if weighting.is_foreign:
                weights = [self._replicas.from_first_rank(of_batch, managed.params) for of_batch in weights]
            totals.is_interrupted = True
            merge_sweeps.combine(weights)
        gradients.deliver(operands.params, operands.columns["earlier"], operands.columns["output"])
        for table in tables:
            table.param.grad = table.new_gradient()
        by_batch = [(batch.merge_groups, of_batch) for batch, of_batch in zip(batches, weights)]
        self.last_merge = LastMerge(
            merge, merge_sweeps.sums[0], by_batch, weighting.group_by != "model", _dtype(managed)
        )

    def _dry_run(self, batch: Batch, managed: Managed, merge: Merge) -> None:
        """Call every kernel, while they are only being built. The sums mean nothing then."""
        self._prepare_weighting(managed, batch.device)
        merge_sweeps, weighting = MergeSweeps([batch], merge, itemgetter(batch)), self._weighting
        merge_sweeps.combine([merge_sweeps.sums[0]] if weighting.is_foreign else merge_sweeps.weigh(weighting))

    def _prepare_weighting(self, managed: Managed, device: torch.device | None = None) -> Tensor | None:
        device = device or (managed.params[0].device if managed.params else torch.get_default_device())
        return self._weighting.follow(self.num_tasks or 0, managed.merge_group_count, device, _dtype(managed))

    def _touched_rows(self, managed: Managed) -> list[sparse.TouchedRows]:
        """The rows of the parameters whose totals are sparse, in an order that ranks and resumed runs share."""
        entries = list(filter(attrgetter("is_sparse"), self._totals.entries.values()))
        if not entries:
            return []
        self._prepare_to_write_state()
        places = first_places(managed.params)
        slots, tables = self._slots_of_each(), []
        for entry in sorted(entries, key=lambda entry: places.get(id(entry.param), len(managed.params))):
            state = self._keeper.conformed(entry.param, self.state.get(entry.param), slots, set())
            group, merge_group = 0, managed.merge_group_count
            if (place := places.get(id(entry.param))) is not None:
                group, merge_group = managed.groups[place], managed.merge_groups[place]
                store(self.state, {entry.param: state} if slots else {})
            tables.append(sparse.TouchedRows(entry.param, entry.grads, group, merge_group, state))
        return tables


def _dtype(managed: Managed) -> torch.dtype:
    """The dtype of statistics of the whole model."""
    return working_dtype(managed.params[0].dtype.to_real()) if managed.params else torch.float32
