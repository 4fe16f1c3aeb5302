"""Pairing the matrices of replicas that share them out, in whatever order each rank has listed them."""

from collections import Counter
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from fastopt.core import cuda, sharding

_WAITING = -1  # the mark of every matrix that has yet to be paired, and has no gradient


class Pairing:
    """Replicas have the same weights and gradients, so each can find its own matrices among the first rank's.

    That takes collectives and a wait, at the step in which a matrix has its first gradient. Two matrices that are
    still equal may stand for each other, and are paired again at the next step.
    """

    def __init__(self, replicas: sharding.GroupHandle) -> None:
        self._replicas = replicas
        self._paired: dict[Tensor, int] = {}  # each with a mark that no checksum has, and that all ranks give it
        self.places: dict[Tensor, int] = {}  # each matrix's place on the first rank

    def update(self, matrices: list[Tensor]) -> bool:
        """Pair any new matrices, and say whether that has changed the places."""
        is_new = [_has_values(matrix.grad) and matrix not in self._paired for matrix in matrices]
        if not any(is_new) or cuda.is_in_a_capture():
            return False
        new: list[Any] = list(compress(matrices, is_new))
        weights, grads = sharding.checksums(new), sharding.checksums([each.grad for each in new])
        checksums = {each: weight << 31 ^ grad for each, weight, grad in zip(new, weights, grads)}
        marks = [self._paired.get(each, checksums.get(each, _WAITING)) for each in matrices]
        groups = [self._replicas.group]
        if not sharding.is_same_everywhere(sorted(marks), matrices[0], groups):
            raise RuntimeError(
                "The ranks of Muon's process_group differ in their matrices or gradients, so they cannot share the "
                "work. Wrap the model in DDP, or pass process_group=False for ranks that train models of their own."
            )
        first_marks = sharding.from_first_rank(torch.tensor(marks, device="cpu"), matrices[0], groups).tolist()
        pairs = zip(_in_rising_order(marks), _in_rising_order(first_marks))
        earlier, self.places = self.places, {matrices[own]: first for own, first in pairs}
        uses = Counter(marks)
        known = (each for each, mark in zip(matrices, marks) if mark != _WAITING and uses[mark] == 1)
        self._paired = {each: _WAITING - 1 - self.places[each] for each in known}
        return self.places != earlier


def _has_values(grad: Tensor | None) -> bool:
    return grad is not None and grad.layout == torch.strided


def _in_rising_order(marks: list[int]) -> list[int]:
    return sorted(range(len(marks)), key=marks.__getitem__)
