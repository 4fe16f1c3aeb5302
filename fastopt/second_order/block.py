"""One parameter group's running curvature and preconditioner."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastopt.core.declarations import working_dtype
from fastopt.second_order.layers import Kind
from fastopt.second_order.shapes import Roles, Shape


class Running(NamedTuple):
    """The running curvature. It is replaced, never written, so that an update can still be dropped."""

    averages: list[Tensor]
    maxima: list[Tensor] | None
    started: Tensor  # whether a finite batch has entered; on the device, so that blending needs no wait
    l2_reg: float


@dataclass(eq=False)
class Block:
    name: str
    module: nn.Module | None
    names: list[str]  # of its parameters within the module
    kind: Kind | None = None  # None, as `shape` is, where P is the identity
    shape: Shape | None = None
    roles: Roles = field(default_factory=dict)
    running: Running | None = None
    inverse: list[Tensor] | None = None  # for Diag, the divisors

    @property
    def is_matrix(self) -> bool:
        return self.shape is not None and self.shape.is_matrix

    def follow(self, params: list[Tensor]) -> None:
        """Keep up with parameters that were frozen, thawed, swapped, moved or cast."""
        if self.shape is None:
            return
        roles = {name: param for name, param in zip(self.names, params) if param.requires_grad}
        if not roles:
            return
        if (size := sum(map(Tensor.numel, roles.values()))) > self.shape.max_elements:
            raise ValueError(
                f"The full curvature of layer {self.name!r} would span {size:,} parameters, and the limit is "
                f"{self.shape.max_elements:,}. Give {type(self.module).__name__!r} the shape 'Kron' or 'Diag' in "
                "curv_shapes."
            )
        if roles.keys() != self.roles.keys():
            self.running = self.inverse = None
        self.roles = roles
        first = next(iter(roles.values()))
        form = (first.device, working_dtype(first.dtype))
        if self.running and (self.running.averages[0].device, self.running.averages[0].dtype) != form:
            self.running, self.inverse = self.read(self.saved())

    def zeros(self) -> list[Tensor]:
        assert self.shape is not None
        return self.shape.zeros(self.roles)

    def blended(self, statistics: list[Tensor], group: dict[str, Any]) -> Running:
        """The running curvature after this batch, which does not enter if it is not finite."""
        beta, l2_reg = float(group["ema_decay"]), float(group["l2_reg"])
        old = self.running or Running(self.zeros(), None, statistics[0].new_zeros((), dtype=torch.bool), l2_reg)
        finite = torch.stack([statistic.sum() for statistic in statistics]).isfinite().all()
        weight = torch.where(old.started, beta, torch.ones_like(finite, dtype=statistics[0].dtype)) * finite
        averages = [average.lerp(new.nan_to_num(0, 0, 0), weight) for average, new in zip(old.averages, statistics)]
        maxima = old.maxima
        if group["use_max_ema"] and not self.is_matrix:
            maxima = list(map(torch.maximum, maxima or averages, averages))
        return Running(averages, maxima, old.started | finite, beta * l2_reg + (1 - beta) * old.l2_reg)

    def saved(self) -> dict[str, Any]:
        """All tensors, and all there from the start: `torch.distributed.checkpoint` fills in only those."""
        running = self.running or Running(self.zeros(), None, torch.tensor(False), 0.0)
        saved = {
            "has_average": torch.tensor(self.running is not None),
            "has_inverse": torch.tensor(self.inverse is not None),
            "roles": torch.tensor([name in self.roles for name in self.names]),
            "started": running.started,
            "l2_reg": torch.tensor(running.l2_reg, dtype=torch.float64),
            "average": by_index(running.averages),
            "inverse": by_index(self.inverse or self.zeros()),
        }
        return saved if self.is_matrix else saved | {"maximum": by_index(running.maxima or self.zeros())}

    def read(self, saved: dict[str, Any]) -> tuple[Running | None, list[Tensor] | None]:
        """Copies of what `saved` holds. Raises `ValueError` if that is of another shape."""
        averages, inverse = fitted(saved["average"], self.zeros()), fitted(saved["inverse"], self.zeros())
        if ("maximum" in saved) == self.is_matrix:
            raise ValueError("the curvature has another shape")
        maxima = fitted(saved["maximum"], self.zeros()) if "maximum" in saved else None
        started = saved["started"].to(averages[0].device, torch.bool, copy=True)
        running = Running(averages, maxima, started, float(saved["l2_reg"]))
        return running if saved["has_average"] else None, inverse if saved["has_inverse"] else None


def divisors(running: Running, group: dict[str, Any]) -> list[Tensor]:
    """Diag's V + λ. Where that is zero there is no curvature to go by, and P is the identity."""
    values = running.maxima if group["use_max_ema"] and running.maxima else running.averages
    damped = [(v.sqrt() if group["use_sqrt_ema"] else v) + (float(group["damping"]) + running.l2_reg) for v in values]
    return [divisor.masked_fill_(divisor == 0, 1) for divisor in damped]


def by_index(tensors: list[Tensor]) -> dict[str, Tensor]:
    return {str(index): tensor for index, tensor in enumerate(tensors)}


def fitted(saved: dict[str, Tensor], targets: list[Tensor]) -> list[Tensor]:
    """Fill `targets` from what `by_index` made."""
    shapes = {key: tuple(tensor.shape) for key, tensor in saved.items()}
    if shapes != {key: tuple(tensor.shape) for key, tensor in by_index(targets).items()}:
        raise ValueError(f"it has tensors of the shapes {list(shapes.values())}")
    return [target.copy_(saved[str(index)]) for index, target in enumerate(targets)]
