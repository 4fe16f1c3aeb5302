"""What the engine gives any algorithm that works on whole matrices, shown on ones that fastopt does not have."""

import sys
from typing import Annotated, Literal, NamedTuple

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from fastopt.core import checks
from fastopt.core.declarations import STEP, Algorithm, Period, Rate, Slot, group_counter
from fastopt.first_order.base import FirstOrderOptimizer
from tests.support import assert_close, exact, give_gradients, parameters, train, use_small_pieces


class Config(NamedTuple):
    lr: Rate
    shift: Period
    axis: Literal["rows", "columns"]
    weights: Annotated[tuple, checks.triples]


def rolled(weight, grad, state, c):
    """Each row or column steps by another's gradient, so any piece, shard or wrong order shows."""
    state.total.add_(grad)
    weight.sub_(c.lr * state.step * c.weights[0][1] * state.total.roll(c.shift, int(c.axis == "columns")))


class Rolled(FirstOrderOptimizer):
    _algorithm = Algorithm("rolled", Config, (STEP, Slot("total", moment=1)), rolled)

    def __init__(self, params, axis="rows", backend="auto", **options):
        super().__init__(
            params, {"lr": 0.5, "shift": 2, "axis": axis, "weights": (0, 3, 0)}, backend=backend, **options
        )


def expected_after_two_steps(shape, axis):
    (param,) = params = parameters([shape])
    first, second = (give_gradients(params, step) or param.grad for step in range(2))
    return param.detach() - 1.5 * (first + 2 * (first + second)).roll(2, int(axis == "columns"))


def test_an_algorithm_gets_whole_matrices_unless_it_says_that_it_is_elementwise(monkeypatch):
    use_small_pieces(monkeypatch)
    optimizer = Rolled([{"params": (params := parameters([(64, 96)])), "moments": "8bit"}], backend="reference")
    train(optimizer, params, 2)
    assert "total_codes" in optimizer.state[params[0]]
    assert_close(exact(optimizer, params[0]), expected_after_two_steps((64, 96), "rows"), 0.08)


def check_shards(axis):
    mesh = init_device_mesh("cpu", (2, 2))
    for placements in [(Shard(0), Shard(1)), (Shard(1), Shard(0)), (Shard(0), Shard(0))]:
        (plain,) = parameters([(7, 5)])
        param = torch.nn.Parameter(distribute_tensor(plain.detach().clone(), mesh, placements))
        optimizer = Rolled([param], axis)
        for step in range(2):
            give_gradients([plain], step)
            param.grad = distribute_tensor(plain.grad, mesh, placements)
            optimizer.step()
        assert_close(param.detach().full_tensor(), expected_after_two_steps((7, 5), axis), 2e-6)


@pytest.mark.parametrize("axis", ["rows", "columns"])
def test_shards_are_put_together_in_their_order(axis, ranks):
    ranks(4, check_shards, axis)


def test_an_algorithm_without_a_kernel_rule_says_so_if_the_kernels_are_insisted_on():
    pytest.importorskip("triton")
    with pytest.raises(RuntimeError, match="'rolled' has no kernel rule"):
        train(Rolled(params := parameters([(4, 3)]), backend="triton"), params, 1)


@pytest.mark.kernel
def test_a_rule_may_have_several_scratch_columns_and_sums_after_the_hosts_work(monkeypatch):
    from tests.matrix import rolled_rule

    monkeypatch.setitem(sys.modules, "fastopt.kernels.rolled", rolled_rule)
    monkeypatch.setattr("fastopt.kernels.matrices.LARGEST_ROUND", 600)
    shapes = [(7, 5), (7, 5), (3, 9), (9, 11)]
    ours, expected = parameters(shapes), parameters(shapes)
    train(Rolled(ours, "columns", "triton"), ours, 2), train(Rolled(expected, "columns", "reference"), expected, 2)
    assert_close(ours, expected, 2e-6)


def test_a_group_counter_is_refused_where_no_launch_would_advance_it():
    with pytest.raises(TypeError, match="must count with STEP"):

        class Counting(FirstOrderOptimizer):
            _algorithm = Algorithm("counting", Config, (group_counter("step"),), rolled)
