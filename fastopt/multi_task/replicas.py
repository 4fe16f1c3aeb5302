"""What a distributed run means for the tasks' backward passes, and the set-ups that cannot be right."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastopt.compat import autograd, ddp, fsdp
from fastopt.core import sharding
from fastopt.core.model import Model, first_places
from fastopt.core.notices import Notices
from fastopt.multi_task.tasks import Tasks


class Replicas(sharding.DataParallelGroup):
    """The ranks to average over, and the parameters that they have been found to agree on."""

    def __init__(self, process_group: Any, model: Model) -> None:
        super().__init__(process_group)
        self._model = model
        self.sharded: list[tuple[Tensor, Tensor | None]] = []  # as `fsdp.parameters` lists them
        self._has_compared_tasks = False
        self._compared: list[Tensor] | None = None  # the whole parameters, as last compared with other ranks'

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"sharded": [], "_has_compared_tasks": False, "_compared": None}

    def need_whole_passes(self, managed: Sequence[Tensor], graph: autograd.Survey, notices: Notices) -> bool:
        """Whether `autograd.grad` would miss gradients here. Raises where a backward pass would be wrong too."""
        if not sharding.is_distributed():
            return bool(graph.checkpoints)
        if self.averages and self._model.module is None:
            raise RuntimeError(
                f"On several ranks, {notices.owner} needs model=, with its DDP or FSDP2 wrapper, to average the tasks' "
                "gradients. If the ranks train models of their own, pass process_group=False instead."
            )
        self._model.listen_for_ddp()
        fully_sharded = self._model.fully_sharded([*managed, *graph.leaves])
        if any(map(fsdp.defers_gradient_sync, fully_sharded)):
            raise RuntimeError(
                "With gradient synchronisation turned off, FSDP would add the tasks' gradients together. Leave "
                "set_requires_gradient_sync on; calling backward(losses) several times accumulates."
            )
        self.sharded = [pair for module in fully_sharded for pair in fsdp.parameters(module)]
        whole = bool(graph.checkpoints or fully_sharded) or any(map(sharding.is_sharded_type, managed))
        wrappers = self._model.ddp_wrappers()
        for wrapper in wrappers:
            self._check(wrapper, whole)
        if self.averages:
            notices.of_uneven_inputs(wrappers)
        return whole

    def _check(self, wrapper: DistributedDataParallel, whole: bool) -> None:
        if wrapper.static_graph:
            raise RuntimeError(
                "DDP's static_graph=True expects one backward pass a step, not one per task. Turn it off."
            )
        if whole and ddp.will_reduce_gradients(wrapper):
            raise RuntimeError(
                "Reentrant checkpointing needs a backward pass per task, whose gradients DDP would mix. Use "
                "use_reentrant=False, or run the forward pass under model.no_sync(); merge() does the averaging."
            )
        self.check_wrapper(wrapper)

    def groups_of(self, params: Sequence[Tensor]) -> list[Any]:
        """The process groups that together span all ranks which merge these parameters as one."""
        meshes = dict.fromkeys(map(sharding.mesh_of, params)) if sharding.is_distributed() else {}
        groups = [group for mesh in meshes if mesh is not None for group in mesh.get_all_groups()]
        return [*groups, self.group] if None in meshes and self.averages else groups

    def compare_tasks(self, tasks: Tasks, managed: Sequence[Tensor]) -> None:
        """Check once that the ranks agree on the tasks and the parameters, before any message goes by their order."""
        groups = [] if self._has_compared_tasks else self.groups_of(managed)
        if groups and not sharding.is_same_everywhere(tasks, managed[0], groups):
            raise RuntimeError(f"This rank has {tasks}, and another has others. Pass the same num_tasks on all ranks.")
        if groups and not sharding.is_same_everywhere(self._order_of(managed), managed[0], groups):
            raise RuntimeError(
                "The ranks list their parameters in different orders, so their gradients would be mixed up. Build the "
                "groups from model.named_parameters(), or from sorted names, and not from a set."
            )
        self._has_compared_tasks = True

    def _order_of(self, managed: Sequence[Tensor]) -> list[int]:
        """The managed parameters' places, in the order in which the model has them."""
        listed = first_places(managed)
        return [listed[id(param)] for param in self._model.parameters() if id(param) in listed]

    def from_first_rank(self, values: Tensor, params: Sequence[Tensor]) -> Tensor:
        groups = self.groups_of(params)
        return sharding.from_first_rank(values, params[0], groups) if groups else values

    def averaged(self, managed: Sequence[Tensor]) -> list[Tensor]:
        """The trainable parameters, of the optimizer or the model, whose gradients FSDP does not average itself."""
        gathered = {id(whole) for _, whole in self.sharded}
        every = dict.fromkeys([*self._model.parameters(), *managed]) if self.averages else {}
        return [param for param in every if _is_whole_and_trained(param) and id(param) not in gathered]

    def listed_alike(self, managed: Sequence[Tensor], anew: bool) -> list[Tensor]:
        """Those, as they were when the ranks were last found to hold the same."""
        if anew or self._compared is None:
            averaged = self.averaged(managed)
            self.check_same_weights(averaged)
            self._compared = averaged
        return self._compared


def _is_whole_and_trained(param: Tensor) -> bool:
    return param.requires_grad and not (nn.parameter.is_lazy(param) or sharding.is_sharded_type(param))
