"""The one layer of transformers that fastopt knows."""

import sys


def conv1d() -> type | None:
    """GPT-2's linear layer, whose weight is [inputs, outputs]. No model has one unless its module has been imported."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
