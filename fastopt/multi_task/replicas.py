"""What a distributed run means for the tasks' backward passes, and the set-ups that cannot be right."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastopt.compat import autograd, ddp, fsdp
from fastopt.core import places, sharding
from fastopt.core.notices import Notices
from fastopt.multi_task.search import Search
from fastopt.multi_task.tasks import Tasks


class Replicas(sharding.DataParallelGroup):
    """The ranks to average over, and the model that each of them has a copy of."""

    def __init__(self, process_group: Any = None, model: nn.Module | None = None) -> None:
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(
                f"model= takes an nn.Module, not a {type(model).__name__}. Put several in an nn.ModuleList."
            )
        self.model = model
        super().__init__(process_group)
        self._search = Search()
        self.sharded: list[tuple[Tensor, Tensor | None]] = []  # as `fsdp.parameters` lists them
        self._has_compared_tasks = False
        self._offered: list[Tensor] | None = None  # the model's parameters, as last compared with other ranks'
        self._agreed: list[Tensor] = []  # the same, if every rank offered such a list

    def __reduce__(self) -> tuple:
        kept = {"model": self.model, "_is_named": self._is_named, "_handle": self._handle}
        return Replicas, (), kept  # a copy searches, and agrees with other ranks, anew

    def need_whole_passes(self, managed: Sequence[Tensor], graph: autograd.Survey, notices: Notices) -> bool:
        """Whether `autograd.grad` would miss gradients here. Raises where a backward pass would be wrong too."""
        if not sharding.is_distributed():
            return bool(graph.checkpoints)
        roots = self._search.roots([*managed, *graph.leaves]) if self.model is None else [self.model]
        modules = _modules(roots)
        fully_sharded = list(filter(fsdp.is_fully_sharded, modules))
        if any(map(fsdp.defers_gradient_sync, fully_sharded)):
            raise RuntimeError(
                "With gradient synchronisation turned off, FSDP would add the tasks' gradients together. Leave "
                "set_requires_gradient_sync on; calling backward(losses) several times accumulates."
            )
        self.sharded = [pair for module in fully_sharded for pair in fsdp.parameters(module)]
        whole = bool(graph.checkpoints or fully_sharded) or any(map(sharding.is_sharded_type, managed))
        wrappers = _data_parallel(modules)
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
        listed = places.first_places(list(managed))
        return [listed[id(param)] for param in self._model_parameters(managed) if id(param) in listed]

    def from_first_rank(self, values: Tensor, params: Sequence[Tensor]) -> Tensor:
        groups = self.groups_of(params)
        return sharding.from_first_rank(values, params[0], groups) if groups else values

    def listed_alike(self, managed: Sequence[Tensor], anew: bool) -> list[Tensor]:
        """The managed parameters and, if every rank has the same model around them, its others."""
        if (anew or self._offered is None) and managed and not self.sharded:
            self._offered = self._model_parameters(managed)
            shapes = [tuple(param.shape) for param in self._offered]
            # They differ if, for one, a single rank keeps an averaged copy of the model.
            self._agreed = self._offered if sharding.is_same_everywhere(shapes, managed[0], [self.group]) else []
        return list(dict.fromkeys([*managed, *self._agreed]))

    def have_joined_the_model(self, params: Sequence[Tensor], managed: Sequence[Tensor]) -> bool:
        """Whether any of these has become part of it since the ranks compared their models, as a new head does."""
        if not params or self._offered is None or self.sharded:
            return False
        new = set(map(id, self._model_parameters(managed))).difference(map(id, self._offered))
        return not new.isdisjoint(map(id, params))

    def _model_parameters(self, managed: Sequence[Tensor]) -> list[Tensor]:
        """The model's parameters, in an order that every rank arrives at."""
        if self.model is not None:
            return _ready(self.model.parameters())
        listed, keyed = {id(param): place for place, param in enumerate(managed)}, []
        roots = self._search.found
        for root in _data_parallel(_modules(roots)) or roots:
            key = tuple((listed.get(id(param), -1), name) for name, param in root.named_parameters())
            if any(place >= 0 for place, _ in key):
                keyed.append((key, root))
        twins = Counter(key for key, _ in keyed)  # roots that nothing tells apart have no such order
        ordered = sorted((pair for pair in keyed if twins[pair[0]] == 1), key=lambda pair: pair[0])
        return _ready(dict.fromkeys(param for _, root in ordered for param in root.parameters()))


def _ready(params: Iterable[Tensor]) -> list[Tensor]:
    """The parameters that have a shape, which a lazy layer's do not until it is called."""
    return [param for param in params if not nn.parameter.is_lazy(param)]


def _modules(roots: Iterable[nn.Module]) -> list[nn.Module]:
    return [module for root in roots for module in root.modules()]


def _data_parallel(modules: Iterable[nn.Module]) -> list[DistributedDataParallel]:
    return [module for module in modules if isinstance(module, DistributedDataParallel)]
