"""RangerLars."""

from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastopt.core.docstrings import documented
from fastopt.first_order.base import FirstOrderOptimizer
from fastopt.first_order.weights import OtherWeights
from fastopt.reference.rangerlars import LOOKAHEAD, RANGERLARS

_SLOW_WEIGHTS = OtherWeights("using_slow_weights", *LOOKAHEAD)


@documented
class RangerLars(FirstOrderOptimizer):
    """RAdam's step, scaled to each tensor's norm as in LARS, inside Lookahead. It replaces the original `RangerLars`.

    The trust ratio cancels RAdam's warm-up until it reaches its cap of 10, and a tensor that starts at zero grows
    slowly.

    Formula:
        u = RAdam's direction + λ · θ, which is rectified from ρ = 5 on
        θ ← θ − lr · r · u, where r is min(‖θ‖ / ‖u‖, 10), or 1 if either norm is zero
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
        https://arxiv.org/abs/1908.03265
        You et al., "Large Batch Training of Convolutional Networks", 2017. https://arxiv.org/abs/1708.03888
        Zhang et al., "Lookahead Optimizer: k Steps Forward, 1 Step Back", 2019.
        https://arxiv.org/abs/1907.08610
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
        **options: Any,
    ) -> None:
        defaults = {"lr": lr, "alpha": alpha, "k": k, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults, **options)

    def using_slow_weights(self) -> AbstractContextManager[None]:
        """Put Lookahead's slow weights into the model for the length of a `with` block, to validate or save them.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> optimizer = fastopt.RangerLars(model.parameters())
            >>> with optimizer.using_slow_weights():
            ...     output = model(torch.randn(4, 8))
        """
        return self._using(_SLOW_WEIGHTS)
