"""Every CUDA-only call. It is the one part of the kernels' host code that needs a GPU to run."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

OLDEST_CAPABILITY = (7, 5)  # a T4's
_OLDEST_THAT_TRITON_SUPPORTS = (8, 0)
_CAPTURES_PER_WARM_UP = 16
_NOTHING = nullcontext()

# A graph may be replayed at any later time, and nothing tells us when it is dropped.
_owned_by_graphs: list[object] = []


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def is_unsupported_by_triton(device: torch.device) -> bool:
    return device.type == "cuda" and capability(device) < _OLDEST_THAT_TRITON_SUPPORTS


def is_current(device: torch.device) -> bool:
    return device.index is None or device.index == torch.cuda.current_device()


def made_current(device: torch.device) -> AbstractContextManager:
    """Triton launches on the current device and its current stream, wherever the tensors are."""
    return torch.cuda.device(device.index) if device.type == "cuda" else _NOTHING


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device.index):
        return torch.cuda.is_current_stream_capturing()


def upload(host: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting. PyTorch keeps the fresh pinned block until the copy has run."""
    if device.type == "cuda":
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device, copy=True)


class Uploader:
    """Uploads one table at every step, in eager steps and in captured graphs alike."""

    def __init__(self, device: torch.device, companions: list[Tensor]) -> None:
        """`companions` are device tensors that launches reach beside the uploaded table."""
        self.device, self.companions = device, companions
        self.spares: list[Tensor] = []
        self.streams: set[torch.cuda.Stream] = set()

    def __call__(self, host: Tensor) -> Tensor:
        if self.device.type != "cuda":
            return upload(host, self.device)
        if is_capturing(self.device):
            return self._capture(host)
        if not self.spares:
            # Pinned memory cannot be allocated during a capture.
            shape = (_CAPTURES_PER_WARM_UP, host.numel())
            with torch.inference_mode(False):  # a capture may run outside it
                self.spares = list(torch.empty(shape, dtype=host.dtype, device="cpu", pin_memory=True))
        stream = torch.cuda.current_stream(self.device)
        if stream not in self.streams:
            self.streams.add(stream)
            for tensor in self.companions:
                tensor.record_stream(stream)
        return upload(host, self.device)

    def _capture(self, host: Tensor) -> Tensor:
        if not self.spares:
            raise RuntimeError("Take one more step() outside a CUDA graph before capturing another.")
        pinned = self.spares.pop().copy_(host)
        table = pinned.to(self.device, non_blocking=True)
        _owned_by_graphs.append((pinned, table, self.companions))
        return table
