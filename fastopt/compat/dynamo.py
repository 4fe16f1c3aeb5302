"""Keeping a function out of `torch.compile`'s graphs."""

import torch

# `torch.compiler.disable` would import Dynamo, and with it Triton, as soon as fastopt is imported.
never_compiled = torch._disable_dynamo
