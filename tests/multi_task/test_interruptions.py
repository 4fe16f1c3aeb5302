"""Running out of memory at each allocation in turn."""

import itertools

import torch
from torch.nn import functional as F

from tests.multi_task.support import KINDS, build, statistics_of
from tests.support import DEVICE, assert_same, each, parameters, randn, runs_out_of_memory


class Job:
    """A managed vector and table, a parameter that is not managed, and an input. All have an earlier `.grad`."""

    def __init__(self, cls):
        self.leaves = [*parameters([(2,), (3, 2), (2,)]), randn(2, seed=0).requires_grad_()]
        self.method = build(cls, self.leaves[:2], 2, steps=False, backend="reference")
        for leaf in self.leaves:
            leaf.grad = torch.ones_like(leaf)
        self.method.backward(self.losses())

    def losses(self):
        vector, table, guest, data = self.leaves
        total = vector + F.embedding(torch.tensor(1, device=DEVICE), table, sparse=True) + guest + data
        return [total.sum(), -2 * total[0]]

    def outcome(self):
        self.method.merge()
        return [leaf.grad for leaf in self.leaves], statistics_of(self.method)


def test_a_backward_that_raises_adds_nothing():
    expected = Job(KINDS[0]).outcome()
    for n in itertools.count(1):
        job = Job(KINDS[0])
        losses = job.losses()
        if not runs_out_of_memory(lambda: job.method.backward(losses), n):  # noqa: B023
            break
        assert_same(job.outcome(), expected)
    assert n > 20


@each(KINDS[:3])
def test_a_merge_that_is_tried_again_adds_once_or_is_refused(cls):
    expected, repeated = Job(cls).outcome(), 0
    for n in itertools.count(1, 3):
        job = Job(cls)
        if not runs_out_of_memory(job.method.merge, n):
            break
        try:
            outcome = job.outcome()
        except RuntimeError as error:
            assert "zero_grad" in str(error)
            job.method.zero_grad()
            job.method.merge()
        else:
            assert_same(outcome, expected)
            repeated += 1
    assert repeated > 5
