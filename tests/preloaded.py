"""The server that forks the ranks imports this once, so that no rank has to import anything large."""

import contextlib
import gc
import importlib

MODULES = [
    "pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint.state_dict",
    "torch.distributed.optim", "torch.testing", "fastopt", "tests.ranks", "tests.interpreter",
    "fastopt.kernels.first_order", "triton.experimental.gluon", "triton.compiler.code_generator", "fsspec",
]  # fmt: skip

for name in MODULES:
    with contextlib.suppress(ImportError):  # Triton may be missing
        importlib.import_module(name)
gc.freeze()  # a rank's collections and searches for its model would otherwise copy every page of those
