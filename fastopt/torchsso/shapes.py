"""The shapes of curvature: how each sums a batch's signals, and what its preconditioner inverts.

A new shape is one class, and one entry in `SHAPES`. `Roles` are a layer's trainable parameters, "weight" before "bias",
as views with the outputs on their first axis. D is one sample's gradient, λ is damping + l2_reg, and π is
√(mean diag A / mean diag G).
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.core.declarations import working_dtype
from fastopt.curvature.factorise import Damped
from fastopt.curvature.signals import Call, add_gram, mirror, spans

Roles = dict[str, Tensor]


class Running(NamedTuple):
    """The running curvature. It is replaced, never written, so that an update can still be dropped."""

    averages: list[Tensor]
    maxima: list[Tensor] | None
    started: Tensor  # whether a finite batch has entered; on the device, so that blending needs no wait
    l2_reg: float

    def damping(self, group: dict[str, Any]) -> float:
        return float(group["damping"]) + self.l2_reg


def _per_sample_gradients(roles: Roles, calls: Sequence[Call]) -> Iterator[list[Tensor]]:
    """D[n] for a few samples at a time, as [samples, elements] for each role. Calls are extra positions."""
    for span in spans(calls, sum(param.numel() for param in roles.values())):
        totals: dict[str, Tensor] = {}
        for call in calls:
            g = call.outputs(span)
            for role in roles:
                if role == "bias":
                    part = g.sum(1)
                else:
                    part = (g * call.inputs(span)).sum(1) if call.kind.elementwise else g.mT @ call.inputs(span)
                totals[role] = totals[role].add_(part) if role in totals else part
        yield [total.flatten(1) for total in totals.values()]


class Shape:
    """A batch's statistics start as `zeros`, get each backward pass through `add`, and end in `finish`."""

    keeps_maxima = False  # whether `use_max_ema` and `use_sqrt_ema` act on it
    needs_each_sample = True  # whether it matters which positions belong to one sample
    max_elements = math.inf  # of a layer's parameters together

    def sides(self, roles: Roles) -> list[int]:
        """The sides of the matrices that this shape must invert."""
        return []

    def zeros(self, roles: Roles) -> list[Tensor]:
        raise NotImplementedError

    def add(self, statistics: list[Tensor], roles: Roles, calls: Sequence[Call], first_pass: bool) -> None:
        raise NotImplementedError

    def finish(self, statistics: list[Tensor]) -> None:
        pass

    def factors(self, count: int, samples: Any, rows: Any) -> list[Any]:
        """What turns plain sums over a mean loss's rows into each of the `count` statistics."""
        return [samples] * count

    def problems(self, running: Running, group: dict[str, Any]) -> list[Damped]:
        """The matrices to invert, which the caller does for all layers together."""
        return []

    def inverse(self, running: Running, group: dict[str, Any], solutions: list[Tensor]) -> list[Tensor]:
        """What P is kept as, given the inverses of its `problems`."""
        return solutions

    def divisors(self, roles: Roles, inverse: list[Tensor]) -> Roles:
        """What the chain divides each role by. A shape that has none is applied by its `apply`."""
        return {}


class Diag(Shape):
    """C = mean of D ⊙ D, in each parameter's shape. The chain divides by it."""

    keeps_maxima = True

    def inverse(self, running: Running, group: dict[str, Any], solutions: list[Tensor]) -> list[Tensor]:
        """V + λ. Where that is zero there is no curvature to go by, and P is the identity."""
        values = running.maxima if group["use_max_ema"] and running.maxima else running.averages
        damped = [(v.sqrt() if group["use_sqrt_ema"] else v) + running.damping(group) for v in values]
        return [divisor.masked_fill_(divisor == 0, 1) for divisor in damped]

    def divisors(self, roles: Roles, inverse: list[Tensor]) -> Roles:
        return dict(zip(roles, inverse))

    def zeros(self, roles: Roles) -> list[Tensor]:
        return [torch.zeros_like(param, dtype=working_dtype(param.dtype)) for param in roles.values()]

    def add(self, statistics: list[Tensor], roles: Roles, calls: Sequence[Call], first_pass: bool) -> None:
        call = calls[0]
        if len(calls) == 1 and call.positions == 1 and not call.kind.elementwise:
            # D is an outer product, and so is its square.
            pieces = ((call.outputs(span)[:, 0].square(), call.inputs(span)[:, 0].square()) for span in spans(calls))
            squares = ([g.sum(0) if role == "bias" else g.T @ a for role in roles] for g, a in pieces)
        else:
            squares = ([d.square_().sum(0) for d in piece] for piece in _per_sample_gradients(roles, calls))
        for piece in squares:
            for statistic, square in zip(statistics, piece):
                statistic.add_(square.reshape(statistic.shape), alpha=1 / call.samples)


class MatrixShape(Shape):
    """A shape whose statistics are symmetric matrices, and whose P multiplies by their inverses."""

    def zeros(self, roles: Roles) -> list[Tensor]:
        first = next(iter(roles.values()))
        return [first.new_zeros(side, side, dtype=working_dtype(first.dtype)) for side in self.sides(roles)]

    def finish(self, statistics: list[Tensor]) -> None:
        for matrix in statistics:
            mirror(matrix)

    def matrix_size(self, inverses: Sequence[Tensor]) -> tuple[int, int]:
        """The rows and columns of the matrix that P acts on."""
        raise NotImplementedError

    def places(self, roles: Roles, matrix: Tensor) -> list[Tensor]:
        """Each role's view of that matrix."""
        raise NotImplementedError

    def apply(self, inverses: Sequence[Tensor], matrices: Tensor) -> Tensor:
        """P, for a stack of layers."""
        raise NotImplementedError


class Full(MatrixShape):
    """C = mean of vec(D) vec(D)ᵀ, and P(d) = (C + λI)⁻¹ vec(d)."""

    max_elements = 8192

    def sides(self, roles: Roles) -> list[int]:
        return [sum(param.numel() for param in roles.values())]

    def add(self, statistics: list[Tensor], roles: Roles, calls: Sequence[Call], first_pass: bool) -> None:
        for piece in _per_sample_gradients(roles, calls):
            add_gram(statistics[0], torch.cat(piece, 1), 1 / calls[0].samples)

    def problems(self, running: Running, group: dict[str, Any]) -> list[Damped]:
        return [Damped(average, average.new_full((), running.damping(group))) for average in running.averages]

    def matrix_size(self, inverses: Sequence[Tensor]) -> tuple[int, int]:
        return inverses[0].shape[-1], 1

    def places(self, roles: Roles, matrix: Tensor) -> list[Tensor]:
        pieces = matrix.view(-1).split([param.numel() for param in roles.values()])
        return [piece.view(param.shape) for piece, param in zip(pieces, roles.values())]

    def apply(self, inverses: Sequence[Tensor], matrices: Tensor) -> Tensor:
        return inverses[0].bmm(matrices)


class Kron(MatrixShape):
    """A = mean of Σ a aᵀ and G = mean of g gᵀ, and P(d) = (G + √λ/π I)⁻¹ [d_weight | d_bias] (A + √λ π I)⁻¹."""

    needs_each_sample = False

    def sides(self, roles: Roles) -> list[int]:
        outputs = len(next(iter(roles.values())))
        return [sum(param.numel() for param in roles.values()) // outputs, outputs]

    def add(self, statistics: list[Tensor], roles: Roles, calls: Sequence[Call], first_pass: bool) -> None:
        a_factor, g_factor = statistics
        samples, rows = calls[0].samples, sum(len(call.g) * call.positions for call in calls)
        for call in calls:
            for span in spans([call]):
                add_gram(g_factor, call.outputs(span).flatten(0, 1), 1 / max(rows, 1))
                if first_pass and "weight" in roles:
                    a = call.inputs(span).flatten(0, 1)
                    add_gram(a_factor, a, 1 / samples)
                    if "bias" in roles:
                        a_factor[:-1, -1].add_(a.sum(0), alpha=1 / samples)
        if first_pass and "bias" in roles:
            a_factor[-1, :-1] = a_factor[:-1, -1]
            a_factor[-1, -1].fill_(rows / samples)

    def factors(self, count: int, samples: Any, rows: Any) -> list[Any]:
        return [1 / samples, samples**2 / rows]

    def problems(self, running: Running, group: dict[str, Any]) -> list[Damped]:
        a_mean, g_mean = (factor.diagonal().mean() for factor in running.averages)
        pi = torch.where((a_mean > 0) & (g_mean > 0), a_mean.sqrt() / g_mean.sqrt(), 1)
        root = running.damping(group) ** 0.5
        return list(map(Damped, running.averages, (root * pi, root / pi)))

    def matrix_size(self, inverses: Sequence[Tensor]) -> tuple[int, int]:
        return inverses[1].shape[-1], inverses[0].shape[-1]

    def places(self, roles: Roles, matrix: Tensor) -> list[Tensor]:
        pieces = matrix.split([param.numel() // len(param) for param in roles.values()], dim=1)
        return [piece.view(param.shape) for piece, param in zip(pieces, roles.values())]

    def apply(self, inverses: Sequence[Tensor], matrices: Tensor) -> Tensor:
        return inverses[1].bmm(matrices).bmm(inverses[0].mT)  # it is symmetric, and faster to read so


SHAPES: dict[str, Shape] = {"Kron": Kron(), "Diag": Diag(), "": Full()}
