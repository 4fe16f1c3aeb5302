"""A checkpoint hides nothing, and a load leaves earlier ones alone."""

import copy

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.utils._pytree import tree_leaves, tree_map_only

import fastopt
from tests.every_class import CLASSES, build, fit, process_group_for, tiny_model
from tests.support import ALGORITHMS, assert_same, each

STOCHASTIC = {"compensate": "stochastic", "moments": "8bit"}


@each([*ALGORITHMS, fastopt.KFAC])
@pytest.mark.parametrize("options", [{}, STOCHASTIC], ids=["remainders", "stochastic"])
def test_counts_are_whole_and_nothing_depends_on_who_asks_or_needs_float64(cls, options):
    optimizer = build(cls, model := tiny_model(torch.bfloat16, inputs=1024), **options)
    assert not any(leaf.signbit().any() for leaf in tree_leaves(optimizer.state_dict()) if torch.is_tensor(leaf))
    fit(optimizer, model, range(3))
    saved = optimizer.state_dict()
    assert all(each.get("step", 3) == 3 for each in (*saved["state"].values(), *saved["param_groups"]))
    assert_same(list(get_optimizer_state_dict(model, optimizer)["state"].values()), list(saved["state"].values()))
    assert_same(tree_map_only(torch.Tensor, lambda t: t.float() if t.is_floating_point() else t, saved), saved)


@each(CLASSES)
def test_one_optimizer_can_take_turns_between_two_checkpoints(cls):
    """As for the clients of federated learning. Neither is copied."""
    results = []
    with process_group_for(cls):
        for keep in (copy.deepcopy, lambda saved: saved):
            optimizer = build(cls, model := tiny_model(torch.bfloat16))
            fit(optimizer, model, [9])
            saved = [copy.deepcopy(optimizer.state_dict()) for _ in range(2)]
            for turn in range(5):
                optimizer.load_state_dict(saved[turn % 2])
                fit(optimizer, model, [turn])
                saved[turn % 2] = keep(optimizer.state_dict())
            results.append(saved)
    assert_same(*results)
