"""Getting the float32 weights that 16-bit parameters stand for out of a model, and into one."""

import functools
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from fastopt.core import sharding
from fastopt.core.formats import HALVES, REMAINDER, has_a_stray_remainder
from fastopt.core.overwrites import Overwrites
from fastopt.core.state import States, conform
from fastopt.reference.engine import pieces
from fastopt.reference.engine.noise import Noise
from fastopt.reference.engine.precision import read_weight, round_stochastically, with_true_zeros, write_weight


def _check(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Pass the model, an nn.Module, not a {type(model).__name__}.")


def exact(param: Tensor, remainder: Tensor | None) -> Tensor:
    """A parameter's value in float32 or wider, placed as it is."""
    if param.dtype not in HALVES:
        return param.detach()
    value = param.detach().float()
    if remainder is not None:
        row = {
            "weight": sharding.local(param),
            "remainder": sharding.local(conform(param, remainder, REMAINDER, set())),
        }
        sharding.local(value).copy_(with_true_zeros(row, read_weight(row)))
    return value


def exact_in(states: States, overwrites: Overwrites) -> Callable[[Tensor], Tensor]:
    """`exact` for any parameter. One that has been overwritten since its remainder was left counts as it stands."""
    overwritten = set(overwrites.weights())
    return lambda param: exact(param, None if param in overwritten else states.get(param, {}).get(REMAINDER.key))


@torch.no_grad()
def round_into(param: Tensor, value: Tensor, seed: int) -> None:
    """Give a parameter that value, in 16 bits by the rounding that is right on average. Replicas draw alike."""
    weight, value = sharding.local(param), sharding.local(value)
    if param.dtype not in HALVES:
        weight.copy_(value)
        return
    for span in pieces.spans(weight, None):
        noise = Noise(0, seed, sharding.first_index(param) + span.first, like=weight[span.elements])
        round_stochastically(weight[span.elements], value[span.elements], noise.uniform("result"))


@torch.no_grad()
def add_stray_remainders(params: Iterable[Tensor], states: States, overwrites: Overwrites) -> None:
    """Put what a 16-bit run has learned into its remainders into the weights, now that those are wider.

    A weight that was cast still fits its old dtype exactly. One that fits neither was exported with its remainder.
    """
    strays = [param for param in params if has_a_stray_remainder(param, states.get(param) or {}) and not param.is_meta]
    overwritten = set(overwrites.weights() if strays else ())
    fitting = {param: [dtype for dtype in HALVES if _fits(sharding.local(param), dtype)] for param in strays}
    # Ones and zeros fit both, and then the other weights tell.
    usual = (
        torch.float16
        if [torch.float16] in fitting.values() and [torch.bfloat16] not in fitting.values()
        else torch.bfloat16
    )
    for param, dtypes in fitting.items():
        if dtypes and param not in overwritten and states[param][REMAINDER.key].shape == param.shape:
            rounded = param.detach().to(usual if usual in dtypes else dtypes[0])
            param.copy_(exact(rounded, states[param][REMAINDER.key]))
        del states[param][REMAINDER.key]


def _fits(weight: Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(weight.to(dtype).to(weight.dtype), weight)


@torch.no_grad()
def state_dict(model: nn.Module, value_of: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    _check(model)
    entries = model.state_dict(keep_vars=True)  # which shows the parameters under any name that a wrapper gives them
    named, value_of = dict(model.named_parameters(remove_duplicate=False)), functools.cache(value_of)  # tied ones too
    buffers = {key for name, buffer in model.named_buffers(remove_duplicate=False) for key in (name, id(buffer))}
    for name, entry in entries.items():
        if isinstance(entry, nn.Parameter):
            entries[name] = value_of(entry)
        elif isinstance(entry, Tensor) and entry.dtype in HALVES and buffers.isdisjoint((name, id(entry))):
            entries[name] = _behind_a_hook(name, entry, named.get(name), value_of)
        elif isinstance(entry, Tensor):
            entries[name] = entry.detach()
    return entries


def _behind_a_hook(name: str, entry: Tensor, param: Tensor | None, value_of: Callable[[Tensor], Tensor]) -> Tensor:
    """The float32 value of an entry that a `state_dict` hook has made by copying or moving a parameter."""
    if name.endswith("_extra_state"):
        return entry
    if param is not None and param.shape == entry.shape and sharding.is_placed_like(entry, param):
        original, copied = sharding.local(param.detach()), sharding.local(entry.detach())
        if original.to(copied).isclose(copied, rtol=0, atol=0, equal_nan=True).all():
            return value_of(param).to(entry.device)
    raise RuntimeError(
        f"A state_dict hook, or FSDP1, has made {name!r} out of the model's parameters, so its float32 value is not "
        "known. Export without that hook, or use FSDP2."
    )


@torch.no_grad()
def load(
    model: nn.Module,
    saved: Mapping[str, Any],
    strict: bool,
    remainder_of: Callable[[Tensor], Tensor | None],
    overwrites: Overwrites,
) -> Any:
    _check(model)
    values: dict[Tensor, Tensor] = {}

    def note(module: nn.Module, entries: dict[str, Any], prefix: str, *_: Any) -> None:
        """The last hook, which sees what any others have renamed or changed."""
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            if isinstance(value := entries.get(prefix + name), Tensor) and value.shape == param.shape:
                values[param] = entries[prefix + name] = sharding.placed_like(value, param)

    # `load_state_dict` raises only after it has copied what fits.
    tensors = [each for each in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(each)]
    before = [tensor.detach().to("cpu" if tensor.is_cuda else tensor.device, copy=True) for tensor in tensors]
    untouched = set(tensors).difference(overwrites.weights())
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_load_state_dict_pre_hook(note))
        try:
            result = model.load_state_dict(saved, strict=strict)
        except RuntimeError as error:
            for tensor, old in zip(tensors, before):
                sharding.local(tensor).copy_(sharding.local(old))
            overwrites.note_matching(untouched)
            advice = "Nothing has been changed. strict=False allows missing and extra names."
            raise ValueError(f"These weights do not fit the model. {advice}\n{error}") from None
    for param, value in values.items():
        if (remainder := remainder_of(param)) is not None:
            row = {"weight": sharding.local(param), "remainder": sharding.local(remainder)}
            write_weight(row, sharding.local(value).to(row["weight"].device, torch.float32))
    overwrites.note_matching(values)
    return result
