"""What `model=` tells an optimizer: its parameters' order, its wrappers, and the layers that a user names."""

import math
import re
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastopt.compat import ddp, fsdp, modules
from fastopt.core import sharding
from fastopt.core.declarations import Group


class Model:
    """The module that holds an optimizer's parameters, with its wrappers, or None if the user has not named it."""

    def __init__(self, module: nn.Module | None, is_needed: bool = False) -> None:
        """A copy has the module only if it `is_needed`, since not every module can be copied."""
        if not isinstance(module, nn.Module | None):
            raise TypeError(
                f"model= takes an nn.Module, not a {type(module).__name__}. Put several in an nn.ModuleList."
            )
        self.module, self._is_needed = module, is_needed
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._has_looked_inside = self._is_listening = False
        self._at_first = set(map(id, self.parameters()))

    def __reduce__(self) -> tuple:
        return Model, (self.module if self._is_needed else None, self._is_needed)

    def modules(self) -> list[nn.Module]:
        return [] if self.module is None else list(self.module.modules())

    def parameters(self) -> list[Tensor]:
        return [] if self.module is None else list(self.module.parameters())

    def agreed_order(self, params: Sequence[Tensor], groups: Iterable[Group]) -> list[int]:
        """The parameters' places, in an order that does not depend on how a rank has listed them.

        First come those of the model, then those of FSDP2's modules, then those that their groups name, and then the
        rest by their forms. Only among unnamed parameters of one form does the list's order count.
        """
        if sharding.world_size() == 1:
            return list(range(len(params)))
        in_a_module = first_places([*self.parameters(), *fsdp.all_parameters()])
        names = {id(p): name for group in groups for p, name in zip(group["params"], group.get("param_names", ()))}

        def key(place: int) -> tuple[float, str, str]:
            param = params[place]
            return in_a_module.get(id(param), math.inf), names.get(id(param), ""), _form(param)

        return sorted(range(len(params)), key=key)

    def fully_sharded(self, params: Iterable[Tensor]) -> list[Any]:
        """The model's FSDP2 modules, and any others that hold one of these parameters."""
        return list(dict.fromkeys([*filter(fsdp.is_fully_sharded, self.modules()), *fsdp.modules_holding(params)]))

    def listen_for_ddp(self) -> None:
        """A wrapper that was left out, or that a framework adds later, shows only while the model runs inside it."""
        module = self.module
        if self._is_listening or module is None or sharding.world_size() == 1:
            return
        self._is_listening = True
        if not isinstance(module, DistributedDataParallel | torch.jit.ScriptModule):
            weakref.finalize(self, modules.add_hidden_hook(module, _NotingDdp(self._wrappers)))

    def ddp_wrappers(self) -> Collection[DistributedDataParallel]:
        """The wrappers inside the model at the first call, and those that it has been heard to run in."""
        if not self._has_looked_inside:
            self._has_looked_inside = True
            self._wrappers.update(ddp.reducing_in_python(self.parameters()))
            for module in self.modules():
                self._wrappers.update([module] if isinstance(module, DistributedDataParallel) else ddp.composed(module))
        return self._wrappers

    def refuse_if_only_newer_ones_train(self, owner: str, params: Sequence[Tensor]) -> None:
        """`params` are the optimizer's. Older ones of the model may be another optimizer's, as in a GAN."""
        if self.module is None or any(param.grad is not None and param.requires_grad for param in params):
            return
        present = self.parameters()
        own, in_the_model = set(map(id, params)), set(map(id, present))
        newer = (param for param in present if id(param) not in self._at_first and id(param) not in own)
        can_train = any(param.requires_grad and id(param) in in_the_model for param in params)
        if not can_train and any(param.grad is not None for param in newer):
            raise RuntimeError(
                f"{owner} would train nothing: its own parameters are frozen or no longer in the model, and newer ones "
                "have the gradients. They were added or replaced after it was built, as by TRL's peft_config, "
                "fully_shard or to_empty. Build the optimizer after that, or give them to it with add_param_group."
            )


class _NotingDdp(modules.HiddenHook):
    def __init__(self, wrappers: weakref.WeakSet) -> None:
        self._wrappers = wrappers

    def __call__(self, *call: Any) -> None:
        if not torch.compiler.is_compiling() and (wrapper := ddp.running()) is not None:
            self._wrappers.add(wrapper)


def first_places(params: Iterable[Tensor]) -> dict[int, int]:
    """The place where each parameter is first listed, by its id."""
    places: dict[int, int] = {}
    for place, param in enumerate(params):
        places.setdefault(id(param), place)
    return places


def _form(param: Any) -> str:
    if nn.parameter.is_lazy(param):
        return ""
    return repr((tuple(param.shape), param.dtype, param.placements if sharding.is_sharded_type(param) else None))


def spellings(name: str) -> tuple[str, ...]:
    """A module's name, with and without what DDP, `torch.compile`, Fabric and checkpointing put into it."""
    plain = re.sub(r"\b(_orig_mod|_forward_module|_checkpoint_wrapped_module)\.", "", name)
    return (name, plain, re.sub(r"^(module\.)+", "", plain))


def tied_parameters(model: nn.Module) -> set[Tensor]:
    owners = Counter(param for module in model.modules() for param in module.parameters(recurse=False))
    return {param for param, count in owners.items() if count > 1}


def listed_layers(skip_layers: Any) -> list[str | type]:
    """`skip_layers` as a list. One name or class counts as a list of it, and None as an empty list."""
    if isinstance(skip_layers, str | type) or not isinstance(skip_layers, Iterable):
        return [] if skip_layers is None else [skip_layers]
    return list(skip_layers)


def named_modules_in(model: nn.Module, layers: Collection[str | type], argument: str = "skip_layers") -> set[nn.Module]:
    """The modules that the user has named in that argument, and those inside them."""
    named = list(model.named_modules(remove_duplicate=False))
    found: set[nn.Module] = set()
    for entry in listed_layers(layers):
        if isinstance(entry, type):
            matches = [module for _, module in named if issubclass(type(module), entry)]
        else:
            matches = [m for name, m in named if entry in (*spellings(name), type(m).__name__)]
            if not matches:
                raise ValueError(
                    f"Invalid {argument} entry: {entry!r}; it must be a class, or a name in model.named_modules()"
                )
        found.update(inner for module in matches for inner in module.modules())
    return found
