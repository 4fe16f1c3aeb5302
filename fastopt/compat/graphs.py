"""Which CUDA graph is being captured."""

from typing import Any

import torch


def being_captured() -> Any:
    """The graph, or None in the versions of PyTorch that cannot tell. Those never free cuBLAS's workspace either."""
    find = getattr(torch.cuda.CUDAGraph, "get_currently_capturing_graph", None)
    return find and find()
