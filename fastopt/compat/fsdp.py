"""The marks and flags of FSDP1 and FSDP2."""

import sys
from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import Tensor, nn


def is_flattened(param: Tensor) -> bool:
    """Whether FSDP1 has merged it with others, or cut it from such a flat parameter."""
    return getattr(param, "_is_flat_param", False) or getattr(param, "_fsdp_flattened", False)


def is_fully_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # slow to import, and absent from some builds
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def defers_gradient_sync(module: Any) -> bool:
    return any(not (group.reduce_grads and group.all_reduce_grads) for group in _groups(module))


def parameters(module: Any) -> list[tuple[Tensor, Tensor | None]]:
    """Each sharded parameter, which gets the gradient, with the gathered one that is the graph's leaf."""
    return [(each.sharded_param, getattr(each, "_unsharded_param", None)) for each in _records(module)]


def drop_gathered_weights(module: Any) -> None:
    """Have the next pass gather afresh. After an error in a forward pass, `reshard()` would keep the root's weights."""
    for group in _groups(module):
        group.wait_for_unshard()  # for any that were being prefetched
        group._to_sharded()


def modules_holding(params: Iterable[Tensor]) -> list[Any]:
    """The FSDP2 modules that hold any of these, sharded or gathered."""
    modules = _registered()
    wanted = set(map(id, params)) if modules else set()
    return [each for each in modules if not wanted.isdisjoint(map(id, chain(*parameters(each))))]


def all_parameters() -> list[Tensor]:
    """Every parameter that FSDP2 has sharded, in the order of their names. It names them in the first forward pass."""
    records = [each for module in _registered() for each in _records(module)]
    return [each.sharded_param for each in sorted(records, key=lambda each: each._param_fqn or "")]


def _registered() -> list[Any]:
    registry = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", ())
    return list(filter(is_fully_sharded, registry))


def _records(module: Any) -> list[Any]:
    return [each for group in _groups(module) for each in group.fsdp_params]


def _groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    return list(filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]))
