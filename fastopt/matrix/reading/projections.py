"""The layers that hold several matrices in one tensor, where the layout is certain. Any other stays whole."""

from typing import Any

from torch import nn

from fastopt.compat import transformers
from fastopt.reference.muon import Split


def split_of(parent: Any, name: str, module: Any, param_name: str) -> Split | None:
    """How to cut a parameter of `module`, which is the child of that name in `parent`."""
    shape = module.get_parameter(param_name).shape
    if isinstance(module, nn.MultiheadAttention):
        return _equal(shape[0], 3) if param_name == "in_proj_weight" else None
    if param_name == "gate_up_proj" and len(shape) == 3:
        axis = transformers.axis_of_gate_and_up(module)
        return None if axis is None else _equal(shape[1 + axis], 2, axis)
    if param_name != "weight":
        return None
    if name == "c_attn" and isinstance(module, transformers.conv1d() or ()):  # cross-attention's has only K and V
        return _equal(shape[1], shape[1] // shape[0], axis=1)
    if not isinstance(module, nn.Linear):
        return None
    if name == "qkv" and _is_from("timm", parent):
        is_head_by_head = hasattr(parent, "key_dim") or getattr(parent, "head_first", False)
        return None if is_head_by_head else _equal(shape[0], 2 if shape[0] == 2 * shape[1] else 3)
    if name == "gate_up_proj" and _is_from("transformers", parent):
        return _equal(shape[0], 2)
    if name == "qkv_proj" and _is_from("transformers", parent) and hasattr(parent, "num_key_value_groups"):
        keys, rest = divmod(shape[0], parent.num_key_value_groups + 2)
        return None if rest else Split(0, (shape[0] - 2 * keys, keys, keys))
    return None


def _equal(size: int, parts: int, axis: int = 0) -> Split | None:
    return Split(axis, (size // parts,) * parts) if parts > 1 and size % parts == 0 else None


def _is_from(package: str, module: Any) -> bool:
    return any(cls.__module__.startswith(f"{package}.") for cls in type(module).__mro__)
