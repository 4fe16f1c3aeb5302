"""Keeping a function out of `torch.compile`'s graphs, and telling compilation from export."""

import torch

# `torch.compiler.disable` would import Dynamo, and with it Triton, as soon as fastopt is imported.
never_compiled = torch._disable_dynamo


def is_exporting() -> bool:
    """In PyTorch 2.10, `torch.compiler.is_exporting()` is true under any `torch.compile`."""
    return torch.compiler._is_exporting_flag
