"""The layers of transformers that fastopt knows."""

import sys

from torch import Tensor, nn


def conv1d() -> type | None:
    """GPT-2's linear layer, whose weight is [inputs, outputs]. No model has one unless its module has been imported."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def are_stacked_experts(module: nn.Module, param: Tensor) -> bool:
    """Whether a module's parameter has a matrix for each expert. Each model has a class of its own for those."""
    classes = (cls for cls in type(module).__mro__ if cls.__module__.startswith("transformers"))
    return param.dim() == 3 and any("Experts" in cls.__name__ for cls in classes)


def axis_of_gate_and_up(experts: nn.Module) -> int | None:
    """The axis of each expert's `gate_up_proj` along which its two halves lie, or None if they alternate."""
    if type(experts).__name__ == "Llama4TextExperts":  # the others say so themselves
        return 1
    return int(getattr(experts, "is_transposed", False)) if getattr(experts, "is_concatenated", False) else None
