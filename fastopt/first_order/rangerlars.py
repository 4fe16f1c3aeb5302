"""RangerLars."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from fastopt.core import sharding
from fastopt.core.docstrings import documented
from fastopt.core.loading import memory_of
from fastopt.core.state import fit
from fastopt.first_order.base import FirstOrderOptimizer
from fastopt.reference.rangerlars import LOOKAHEAD, RANGERLARS


@documented
class RangerLars(FirstOrderOptimizer):
    """RAdam's step, scaled to each tensor's norm as in LARS, inside Lookahead. It replaces the original `RangerLars`.

    The trust ratio cancels RAdam's warm-up until it reaches its cap of 10, and a tensor that starts at zero grows
    slowly.

    Formula:
        u = RAdam's direction + λ · θ
        θ ← θ − lr · min(‖θ‖ / ‖u‖, 10) · u
        φ ← φ + α · (θ − φ) and then θ ← φ, on every k-th step

    Args:
        alpha: α, the share of the way that the slow weights φ move toward the model's.
        k: The number of steps between two such moves.

    Example:
        >>> import torch, fastopt
        >>> model = torch.nn.Linear(8, 2)
        >>> optimizer = fastopt.RangerLars(model.parameters(), lr=1e-3)
        >>> model(torch.randn(4, 8)).square().mean().backward()
        >>> optimizer.step()

    Paper:
        Liu et al., "On the Variance of the Adaptive Learning Rate and Beyond", 2020.
        You et al., "Large Batch Training of Convolutional Networks", 2017.
        Zhang et al., "Lookahead Optimizer: k Steps Forward, 1 Step Back", 2019.
    """

    _algorithm = RANGERLARS

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        alpha: float = 0.5,
        k: int = 5,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        foreach: bool | None = None,
        backend: str = "auto",
        compensate: bool | str = True,
        fused_amp: bool = False,
        moments: str = "float32",
    ) -> None:
        defaults = {"lr": lr, "alpha": alpha, "k": k, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults, backend, compensate, fused_amp, moments)
        self._fast_weights: list[dict[Tensor, Tensor]] = []  # for each `using_slow_weights` that has been entered

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._refuse_with_slow_weights("step")
        return super().step(closure)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._refuse_with_slow_weights("load_state_dict")
        super().load_state_dict(state_dict)

    def float32_state_dict(self, model: nn.Module) -> dict[str, Any]:
        exported = super().float32_state_dict(model)
        return _apart_from(model, exported) if self._fast_weights else exported

    def load_float32_state_dict(self, model: nn.Module, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        self._refuse_with_slow_weights("load_float32_state_dict")
        return super().load_float32_state_dict(model, state_dict, strict)

    @contextmanager
    def using_slow_weights(self) -> Iterator[None]:
        """Put Lookahead's slow weights into the model for the length of a `with` block, to validate or save them.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> optimizer = fastopt.RangerLars(model.parameters())
            >>> with optimizer.using_slow_weights():
            ...     output = model(torch.randn(4, 8))
        """
        self._refuse_a_partition("using_slow_weights")
        self._follow_swapped_parameters()
        params = [param for param in self._listing()[0] if self.state.get(param, {}).get("slow_buffer") is not None]
        fast = {param: param.detach().clone() for param in params}
        self._fast_weights.append(fast)
        try:
            _assign((param, self._slow_weight(param, weight)) for param, weight in fast.items())
            yield
        finally:
            _assign(self._fast_weights.pop().items())

    def _slow_weight(self, param: Tensor, otherwise: Tensor) -> Tensor:
        """In the dtype of `otherwise`, which stands where Lookahead has not started."""
        state, weight = self._upgraded(self.state[param]), torch.empty_like(otherwise)
        slow, started = (sharding.local(fit(param, state[slot.key], slot, set())) for slot in LOOKAHEAD)
        sharding.local(weight).copy_(torch.where(started, slow, sharding.local(otherwise)))
        return weight

    def _float32_weight(self, param: Tensor) -> Tensor:
        weight = super()._float32_weight(param)
        return self._slow_weight(param, weight) if any(param in fast for fast in self._fast_weights) else weight

    def _refuse_with_slow_weights(self, method: str) -> None:
        if self._fast_weights:
            raise RuntimeError(f"Leaving using_slow_weights() would undo {method}(). Call it outside that block.")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_fast_weights": []}

    def _upgraded(self, state: dict[str, Any]) -> dict[str, Any]:
        if state.get("slow_buffer") is None:
            return state | {"slow_started": False}
        return {"slow_started": True} | state


def _apart_from(model: nn.Module, exported: dict[str, Any]) -> dict[str, Any]:
    """With copies of the model's own tensors, such as its buffers, which would go on with the fast weights."""
    own = {memory_of(tensor) for tensor in (*model.parameters(), *model.buffers())} - {0}
    copy_of = functools.cache(Tensor.clone)  # tied weights stay tied
    exported.update({name: copy_of(entry) for name, entry in exported.items() if memory_of(entry) in own})
    return exported


def _assign(weights: Iterable[tuple[Tensor, Tensor]]) -> None:
    with torch.no_grad():
        for param, weight in weights:
            param.copy_(weight)
    torch.clear_autocast_cache()  # which may hold casts of the other weights
