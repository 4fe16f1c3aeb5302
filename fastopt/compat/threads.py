"""PyTorch's own threads, for C code. Any of ours would compete with those, which spin after their work."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

# `at::parallel_for`, in PyTorch's stable C interface. It is None where a library does not show its dependencies' names.
PARALLEL_FOR = getattr(ctypes.CDLL(torch._C.__file__), "torch_parallel_for", None)
_IMPORTED_BY = os.getpid()


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that uses `PARALLEL_FOR`.

    After a fork, GNU's OpenMP would wait for ever for the caller's old threads. A new thread gets new ones.
    """
    if os.getpid() == _IMPORTED_BY or torch.get_num_threads() == 1:
        return function(*arguments)
    with ThreadPoolExecutor(1) as new_thread:
        return new_thread.submit(function, *arguments).result()
