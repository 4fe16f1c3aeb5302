"""The shapes of curvature: how each sums a batch's signals, and what its preconditioner inverts.

A new shape is one class here. `Roles` are a layer's trainable parameters, "weight" before "bias".
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.core.declarations import working_dtype
from fastopt.second_order.layers import Kind

Roles = dict[str, Tensor]


def _piece_elements(device: torch.device) -> int:
    """The most patch or per-sample elements to form at once. A GPU needs longer products to be busy."""
    return 1 << 22 if device.type == "cpu" else 1 << 24


class Call(NamedTuple):
    """One call of a layer in one backward pass."""

    module: Any
    kind: Kind
    x: Tensor  # batched and prepared
    g: Tensor  # batched
    gain: Tensor  # per sample; g · gain is √w · N · ∂L/∂output

    def inputs(self, span: slice) -> Tensor:
        return self.kind.inputs(self.module, self.x[span].to(self.gain.dtype))

    def outputs(self, span: slice) -> Tensor:
        return self.kind.outputs(self.module, self.g[span]) * self.gain[span, None, None]

    @property
    def positions(self) -> int:
        return self.kind.outputs(self.module, self.g[:1]).shape[1]

    def fits_its_layer(self) -> bool:
        """False for a subclass that pads, permutes or reshapes around its base class."""
        weight = self.module.weight
        wanted = (weight.numel(),) * 2 if self.kind.elementwise else (weight[0].numel(), len(weight))
        try:
            a, g = self.inputs(slice(1)), self.outputs(slice(1))
        except RuntimeError:
            return False
        return len(self.x) == len(self.g) and a.shape[1] == g.shape[1] and (a.shape[2], g.shape[2]) == wanted

    def elements_per_sample(self) -> int:
        weight = self.module.weight
        patches = 0 if self.kind.elementwise else self.positions * weight[0].numel()
        return max(patches, self.g[0].numel())


def _spans(calls: Sequence[Call], elements: int = 1) -> Iterator[slice]:
    per_sample = max(elements, 1, *(call.elements_per_sample() for call in calls))
    samples = max(1, _piece_elements(calls[0].g.device) // per_sample)
    return (slice(start, start + samples) for start in range(0, len(calls[0].g), samples))


def _per_sample_gradients(roles: Roles, calls: Sequence[Call]) -> Iterator[list[Tensor]]:
    """D[n] for a few samples at a time, as [samples, elements] for each role. Calls are extra positions."""
    for span in _spans(calls, sum(param.numel() for param in roles.values())):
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


def _add_gram(total: Tensor, rows: Tensor, alpha: float) -> None:
    """total += alpha · rowsᵀ rows, on and above the diagonal's blocks, which saves up to 44% of the work."""
    size = rows.shape[1]
    block = max(256, -(-size // 8))
    for start in range(0, size, block):
        total[start : start + block, start:size].addmm_(rows[:, start : start + block].T, rows[:, start:], alpha=alpha)


def _square(like: Tensor, size: int) -> Tensor:
    return torch.zeros(size, size, dtype=working_dtype(like.dtype), device=like.device)


class Shape:
    """A batch's statistics start as `zeros`, get each backward pass through `add`, and end in `finish`."""

    is_matrix = False  # whether P multiplies by inverses, or else divides element by element
    max_elements = math.inf  # of a layer's parameters together

    def zeros(self, roles: Roles) -> list[Tensor]:
        raise NotImplementedError

    def add(self, statistics: list[Tensor], roles: Roles, calls: Sequence[Call], first_pass: bool) -> None:
        raise NotImplementedError

    def finish(self, statistics: list[Tensor]) -> None:
        pass

    def dampings(self, averages: list[Tensor], damping: float) -> list[Tensor]:
        """What to add to the diagonal of each statistic that must be inverted."""
        return []


class Diag(Shape):
    """C = mean of D ⊙ D, in each parameter's shape. The chain divides by it."""

    def zeros(self, roles: Roles) -> list[Tensor]:
        return [torch.zeros_like(param, dtype=working_dtype(param.dtype)) for param in roles.values()]

    def add(self, statistics: list[Tensor], roles: Roles, calls: Sequence[Call], first_pass: bool) -> None:
        call = calls[0]
        if len(calls) == 1 and call.positions == 1 and not call.kind.elementwise:
            # D is an outer product, and so is its square.
            pieces = ((call.outputs(span)[:, 0].square(), call.inputs(span)[:, 0].square()) for span in _spans(calls))
            squares = ([g.sum(0) if role == "bias" else g.T @ a for role in roles] for g, a in pieces)
        else:
            squares = ([d.square_().sum(0) for d in piece] for piece in _per_sample_gradients(roles, calls))
        for piece in squares:
            for statistic, square in zip(statistics, piece):
                statistic.add_(square.reshape(statistic.shape), alpha=1 / len(call.g))


class MatrixShape(Shape):
    """A shape whose statistics are symmetric matrices, and whose P multiplies by their inverses."""

    is_matrix = True

    def finish(self, statistics: list[Tensor]) -> None:
        for matrix in statistics:
            matrix.add_(matrix.triu_().triu(1).T)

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

    def zeros(self, roles: Roles) -> list[Tensor]:
        return [_square(next(iter(roles.values())), sum(param.numel() for param in roles.values()))]

    def add(self, statistics: list[Tensor], roles: Roles, calls: Sequence[Call], first_pass: bool) -> None:
        for piece in _per_sample_gradients(roles, calls):
            _add_gram(statistics[0], torch.cat(piece, 1), 1 / len(calls[0].g))

    def dampings(self, averages: list[Tensor], damping: float) -> list[Tensor]:
        return [averages[0].new_full((), damping)]

    def matrix_size(self, inverses: Sequence[Tensor]) -> tuple[int, int]:
        return inverses[0].shape[-1], 1

    def places(self, roles: Roles, matrix: Tensor) -> list[Tensor]:
        pieces = matrix.view(-1).split([param.numel() for param in roles.values()])
        return [piece.view(param.shape) for piece, param in zip(pieces, roles.values())]

    def apply(self, inverses: Sequence[Tensor], matrices: Tensor) -> Tensor:
        return inverses[0].bmm(matrices)


class Kron(MatrixShape):
    """A = mean of Σ a aᵀ and G = mean of g gᵀ, and P(d) = (G + √λ/π I)⁻¹ [d_weight | d_bias] (A + √λ π I)⁻¹."""

    def zeros(self, roles: Roles) -> list[Tensor]:
        first = next(iter(roles.values()))
        return [_square(first, sum(param[0].numel() for param in roles.values())), _square(first, len(first))]

    def add(self, statistics: list[Tensor], roles: Roles, calls: Sequence[Call], first_pass: bool) -> None:
        a_factor, g_factor = statistics
        samples, positions = len(calls[0].g), sum(call.positions for call in calls)
        for call in calls:
            for span in _spans([call]):
                _add_gram(g_factor, call.outputs(span).flatten(0, 1), 1 / (samples * max(positions, 1)))
                if first_pass and "weight" in roles:
                    a = call.inputs(span).flatten(0, 1)
                    _add_gram(a_factor[: a.shape[1]], a, 1 / samples)
                    if "bias" in roles:
                        a_factor[:-1, -1].add_(a.sum(0), alpha=1 / samples)
        if first_pass and "bias" in roles:
            a_factor[-1, -1].fill_(positions)

    def dampings(self, averages: list[Tensor], damping: float) -> list[Tensor]:
        a_mean, g_mean = (factor.diagonal().mean() for factor in averages)
        pi = torch.where((a_mean > 0) & (g_mean > 0), a_mean.sqrt() / g_mean.sqrt(), 1)
        return [damping**0.5 * pi, damping**0.5 / pi]

    def matrix_size(self, inverses: Sequence[Tensor]) -> tuple[int, int]:
        return inverses[1].shape[-1], inverses[0].shape[-1]

    def places(self, roles: Roles, matrix: Tensor) -> list[Tensor]:
        pieces = matrix.split([param.numel() // len(param) for param in roles.values()], dim=1)
        return [piece.view(param.shape) for piece, param in zip(pieces, roles.values())]

    def apply(self, inverses: Sequence[Tensor], matrices: Tensor) -> Tensor:
        return inverses[1].bmm(matrices).bmm(inverses[0])


SHAPES: dict[str, Shape] = {"Kron": Kron(), "Diag": Diag(), "": Full()}
