"""Finding what wraps a model or an optimizer. DDP, FSDP, ZeRO and a scaler leave no mark on either."""

import gc
import inspect
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn


def calling_object(method: str, cls: type) -> Any:
    """The instance of `cls` whose `method` has led to this call, or None."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == method and isinstance(frame.f_locals.get("self"), cls):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def zero_group() -> Any:
    """The process group of a ZeroRedundancyOptimizer that is building an optimizer, if one is."""
    cls = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)
    return cls and getattr(calling_object("_init_local_optimizer", cls), "process_group", None)


def is_being_prepared() -> bool:
    cls = getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", None)
    return cls is not None and calling_object("__init__", cls) is not None


def live(cls: type) -> list[Any]:
    """Every instance of a class. It scans the heap, so keep the result."""
    gc.collect()  # what was dropped may linger in a cycle on some ranks only
    return [item for item in gc.get_objects() if issubclass(type(item), cls)]


def enclosing_modules(params: Sequence[Tensor]) -> list[nn.Module]:
    """The outermost modules that hold any of `params`."""
    modules = [module for module in live(nn.Module) if "_modules" in vars(module)]
    inner = {id(child) for module in modules for child in module.children()}
    wanted = set(map(id, params))
    return [m for m in modules if id(m) not in inner and not wanted.isdisjoint(map(id, m.parameters()))]


def data_parallel(roots: Sequence[nn.Module]) -> list[nn.parallel.DistributedDataParallel]:
    return [m for root in roots for m in root.modules() if isinstance(m, nn.parallel.DistributedDataParallel)]


def fully_sharded(roots: Sequence[nn.Module]) -> list[nn.Module]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [m for root in roots for m in root.modules() if fsdp is not None and isinstance(m, fsdp.FSDPModule)]


def defers_gradient_sync(module: nn.Module) -> bool:
    state = module._get_fsdp_state()  # type: ignore[operator]
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return any(group is not None and not (group.reduce_grads and group.all_reduce_grads) for group in groups)


def parameters_in_order(roots: Sequence[nn.Module], anchors: Sequence[Tensor]) -> list[Tensor]:
    """The parameters of the roots that hold any of `anchors`, in an order that every rank arrives at."""
    places = {id(param): place for place, param in enumerate(anchors)}
    keyed = []
    for root in roots:
        key = tuple((places.get(id(param), -1), name) for name, param in root.named_parameters())
        if any(place >= 0 for place, _ in key):
            keyed.append((key, root))
    twins = Counter(key for key, _ in keyed)  # roots that nothing tells apart have no such order
    ordered = sorted((pair for pair in keyed if twins[pair[0]] == 1), key=lambda pair: pair[0])
    return list(dict.fromkeys(param for _, root in ordered for param in root.parameters()))
