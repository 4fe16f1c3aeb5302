"""What DistributedDataParallel shows of itself to the model inside it."""

import inspect
from collections.abc import Iterable

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def running() -> DistributedDataParallel | None:
    """The wrapper whose forward pass is under way."""
    return DistributedDataParallel._get_active_ddp_module()


def composed(module: nn.Module) -> list[DistributedDataParallel]:
    """The wrapper that `replicate` keeps for a module. In PyTorch 2.10 it is never `running`."""
    owners = (getattr(getattr(hook, "__self__", None), "_ddp", None) for hook in module._forward_pre_hooks.values())
    return [owner for owner in owners if isinstance(owner, DistributedDataParallel)]


def reducing_in_python(params: Iterable[Tensor]) -> list[DistributedDataParallel]:
    """The wrappers that use compiled autograd's "python_reducer". They are never `running`, and hook each parameter."""
    hooks = (hook for param in params for hook in (param._post_accumulate_grad_hooks or {}).values())
    functions = filter(inspect.isfunction, (getattr(hook, "func", None) for hook in hooks))
    owners = (inspect.getclosurevars(function).nonlocals.get("self") for function in functions)
    return [owner for owner in owners if isinstance(owner, DistributedDataParallel)]


def will_reduce_gradients(wrapper: DistributedDataParallel) -> bool:
    """Whether its last forward pass ran outside `no_sync()`."""
    return wrapper.require_forward_param_sync


def lets_ranks_leave_early(wrapper: DistributedDataParallel) -> bool:
    """Whether it is under a `Join` that goes on when some ranks have run out of inputs."""
    return wrapper._join_config.enable and not wrapper._join_config.throw_on_early_termination
