"""What a distributed run means for the tasks' backward passes, and the set-ups that cannot be right."""

import weakref
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastopt.compat import autograd, ddp, fsdp
from fastopt.core import sharding
from fastopt.multi_task.search import Search


class Replicas:
    """The ranks to average over, and the model that each of them has a copy of."""

    def __init__(self, process_group: Any = None, model: nn.Module | None = None) -> None:
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(
                f"model= takes an nn.Module, not a {type(model).__name__}. Put several in an nn.ModuleList."
            )
        self.model = model
        self._is_named = process_group is not None
        self._handle = None if process_group is False else sharding.GroupHandle(process_group)
        self._search = Search()
        self._roots: list[weakref.ref[nn.Module]] = []  # the user may drop a wrapper
        self._is_fully_sharded = False
        self._offered: list[Tensor] | None = None  # the model's parameters, as last compared with other ranks'
        self._agreed: list[Tensor] = []  # the same, if every rank offered such a list

    def __reduce__(self) -> tuple:
        kept = {"model": self.model, "_is_named": self._is_named, "_handle": self._handle}
        return Replicas, (), kept  # a copy searches, and agrees with other ranks, anew

    @property
    def group(self) -> Any:
        return self._handle and self._handle.group

    @property
    def averages(self) -> bool:
        return self._handle is not None and sharding.is_distributed() and dist.get_world_size(self.group) > 1

    def need_whole_passes(self, managed: Sequence[Tensor], graph: autograd.Survey) -> bool:
        """Whether `autograd.grad` would miss gradients here. Raises where a backward pass would be wrong too."""
        if not sharding.is_distributed():
            return bool(graph.checkpoints)
        roots = self._search.roots([*managed, *graph.leaves]) if self.model is None else [self.model]
        self._roots, modules = list(map(weakref.ref, roots)), _modules(roots)
        fully_sharded = list(filter(fsdp.is_fully_sharded, modules))
        if any(map(fsdp.defers_gradient_sync, fully_sharded)):
            raise RuntimeError(
                "With gradient synchronisation turned off, FSDP would add the tasks' gradients together. Leave "
                "set_requires_gradient_sync on; calling backward(losses) several times accumulates."
            )
        self._is_fully_sharded = bool(fully_sharded)
        whole = bool(graph.checkpoints or fully_sharded) or any(map(sharding.is_sharded_type, managed))
        for wrapper in _data_parallel(modules):
            self._check(wrapper, whole)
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
        if not self._is_named and wrapper.process_group.size() != dist.get_world_size():
            raise RuntimeError("DDP averages over only some of the ranks. Pass its group as process_group=.")

    def listed_alike(self, managed: Sequence[Tensor], anew: bool) -> list[Tensor]:
        """The managed parameters and, if every rank has the same model around them, its others."""
        if (anew or self._offered is None) and managed and not self._is_fully_sharded:
            self._offered = self._model_parameters(managed)
            own = zlib.crc32(repr([tuple(param.shape) for param in self._offered]).encode())
            highest = torch.tensor([own, -own], device=managed[0].device)
            dist.all_reduce(highest, dist.ReduceOp.MAX, group=self.group)
            # They differ if, for one, a single rank keeps an averaged copy of the model.
            self._agreed = self._offered if sum(highest.tolist()) == 0 else []
        return list(dict.fromkeys([*managed, *self._agreed]))

    def have_joined_the_model(self, params: Sequence[Tensor], managed: Sequence[Tensor]) -> bool:
        """Whether any of these has become part of it since the ranks compared their models, as a new head does."""
        if not params or self._offered is None or self._is_fully_sharded:
            return False
        new = set(map(id, self._model_parameters(managed))).difference(map(id, self._offered))
        return not new.isdisjoint(map(id, params))

    def _model_parameters(self, managed: Sequence[Tensor]) -> list[Tensor]:
        """In an order that every rank arrives at."""
        if self.model is not None:
            return _ready(self.model.parameters())
        places, keyed = {id(param): place for place, param in enumerate(managed)}, []
        roots = [root for each in self._roots if (root := each()) is not None]
        for root in _data_parallel(_modules(roots)) or roots:
            key = tuple((places.get(id(param), -1), name) for name, param in root.named_parameters())
            if any(place >= 0 for place, _ in key):
                keyed.append((key, root))
        twins = Counter(key for key, _ in keyed)  # roots that nothing tells apart have no such order
        ordered = sorted((pair for pair in keyed if twins[pair[0]] == 1), key=lambda pair: pair[0])
        return _ready(dict.fromkeys(param for _, root in ordered for param in root.parameters()))


def _ready(params: Iterable[Tensor]) -> list[Tensor]:
    """A lazy layer's have no shape until it is called."""
    return [param for param in params if not nn.parameter.is_lazy(param)]


def _modules(roots: Iterable[nn.Module]) -> list[nn.Module]:
    return [module for root in roots for module in root.modules()]


def _data_parallel(modules: Iterable[nn.Module]) -> list[DistributedDataParallel]:
    return [module for module in modules if isinstance(module, DistributedDataParallel)]
