"""The host's calls for CUDA devices, streams and graphs, which CPU tensors cannot exercise."""

import weakref
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from fastopt.compat import graphs

OLDEST_CAPABILITY = (7, 5)  # a T4's
_OLDEST_THAT_TRITON_SUPPORTS = (8, 0)
_CAPTURES_PER_WARM_UP = 16
_NOTHING = nullcontext()

# A graph may be replayed at any later time, and nothing tells us when it is dropped.
_owned_by_graphs: list[object] = []
# The streams on which a step has run matrix products, each with the graph that has captured such a step there since.
_warm_streams: dict[torch.cuda.Stream, weakref.ref | None] = {}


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


def is_in_a_capture() -> bool:
    """Whether a CUDA graph is being captured on the current GPU, wherever the caller's own tensors are."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def check_stream_for_products(owner: str, device: torch.device) -> None:
    """Refuse a capture that would leave cuBLAS's workspace in a graph's memory, or share it with another graph.

    Each stream has one, which its first product allocates. PyTorch may free it with any graph of that stream.
    """
    stream = torch.cuda.current_stream(device)
    captured = _warm_streams.get(stream)
    earlier = captured and captured()
    if not is_capturing(device):
        if earlier is None:
            _warm_streams[stream] = None
        return
    graph = graphs.being_captured()
    if stream not in _warm_streams or (captured is not None and earlier is not graph):
        raise RuntimeError(
            f"A CUDA graph of {owner}'s step needs a stream of its own, on which an eager step has just run. Otherwise "
            "cuBLAS's workspace could be freed while the graph uses it. Make a new torch.cuda.Stream for each graph, "
            "take a step under torch.cuda.stream(stream), and capture with torch.cuda.graph(graph, stream=stream)."
        )
    _warm_streams[stream] = graph and weakref.ref(graph)


def upload(host: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting. PyTorch keeps the fresh pinned block until the copy has run."""
    if device.type == "cuda":
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device, copy=True)


class Uploader:
    """Copies the host's table to the device's at every step, in eager steps and in captured graphs alike.

    A graph copies from a pinned snapshot of its own at each replay, so all steps can share the device's table. That
    was allocated before any capture, and so keeps no graph's memory pool alive.
    """

    def __init__(self, host: Tensor, words: Tensor, workspace: list[Tensor]) -> None:
        """`workspace` has every device tensor that launches reach, and `words` among them."""
        self._host, self._words, self._workspace = host, words, workspace
        self._spares: list[Tensor] = []
        self._streams: set[torch.cuda.Stream] = set()

    def __call__(self) -> None:
        if not self._words.is_cuda:
            self._words.copy_(self._host)
        elif is_capturing(self._words.device):
            self._words.copy_(self._snapshot_for_a_graph(), non_blocking=True)
        else:
            self._prepare_for_graphs_and_streams()
            self._words.copy_(self._host.pin_memory(), non_blocking=True)

    def _prepare_for_graphs_and_streams(self) -> None:
        if not self._spares:
            # Pinned memory cannot be allocated during a capture.
            shape = (_CAPTURES_PER_WARM_UP, self._host.numel())
            with torch.inference_mode(False):  # a capture may run outside it
                self._spares = list(torch.empty(shape, dtype=self._host.dtype, device="cpu", pin_memory=True))
        stream = torch.cuda.current_stream(self._words.device)
        if stream not in self._streams:
            self._streams.add(stream)
            for tensor in self._workspace:
                tensor.record_stream(stream)

    def _snapshot_for_a_graph(self) -> Tensor:
        if not self._spares:
            raise RuntimeError("Take one more step() outside a CUDA graph before capturing another.")
        pinned = self._spares.pop().copy_(self._host)
        _owned_by_graphs.append((pinned, self._workspace))
        return pinned
