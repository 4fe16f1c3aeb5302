"""Whether the compiled loops can keep a GPU's memory busy. docs/kernels.md explains each count."""

import json

import pytest

from tests.support import ALGORITHMS, run_python

pytest.importorskip("triton")

# Beside float32 columns, 16-bit values move in 8-byte accesses.
WITH_FLOAT16_SCRATCH = dict.fromkeys(("muon_momentum", "muon_step", "held_step", "normalise_direction"), 8)


def on_both(first, second):
    """An H100 and a consumer card. Each run of the checks reads a family's code for the first."""
    return pytest.mark.parametrize("capability", [first, pytest.param(second, marks=pytest.mark.exhaustive)])


def loops_of(capability, *family):
    output = run_python("-m", "tests.kernels.counts", capability, *family, timeout=900).stdout
    return list(map(json.loads, output.splitlines()))


def assert_streams(loop, registers, shortest=None):
    assert loop["rounds"] == 1 and loop["registers"] <= registers, loop
    assert not any(loop[key] for key in ("spilled", "calls", "barriers", "half_sectors", "table_loads")), loop
    assert loop["shortest_access"] >= (shortest or (16 if loop["itemsize"] == 4 else 8)), loop


@on_both(90, 89)
def test_the_first_order_sweeps(capability):
    loops = loops_of(capability, "first-order")
    assert len(loops) >= 2 * len(ALGORITHMS)
    for loop in loops:
        assert_streams(loop, registers=128, shortest=WITH_FLOAT16_SCRATCH.get(loop["kernel"]))
        assert loop["depth"] <= 3 and loop["per_byte"] <= (1.6 if loop["itemsize"] == 4 else 2.6), loop
        assert loop["misaligned_rounds"] == 1, loop


@on_both(90, 89)
@pytest.mark.parametrize("family", ["8-bit", "average"])
def test_the_sweeps_with_8_bit_moments_or_an_average(capability, family):
    loops = loops_of(capability, family)
    assert len(loops) >= 3 * len(ALGORITHMS)
    for loop in loops:
        assert_streams(loop, registers=128, shortest=4)  # a scale's
        assert loop["depth"] <= 3 and loop["misaligned_rounds"] == 1 and loop["float64"] == 0, loop


@on_both(89, 90)
def test_the_second_order_sweeps(capability):
    loops = loops_of(capability, "second-order")
    assert len(loops) == 2 * (5 + 3 + 5)  # the chain's, and those of KFAC's two steps
    for loop in loops:
        assert_streams(loop, registers=168, shortest=WITH_FLOAT16_SCRATCH.get(loop["kernel"]))


@pytest.mark.parametrize(
    ("capability", "task_counts"),
    [(89, (3, 8)), *(pytest.param(each, range(2, 9), marks=pytest.mark.exhaustive) for each in (89, 90))],
)
def test_the_merges_of_two_to_eight_tasks(capability, task_counts):
    loops = loops_of(capability, "merges", *task_counts)
    assert len(loops) == 2 * len(task_counts) * 4
    for loop in loops:
        assert_streams(loop, registers=168)
        assert loop["depth"] <= 3, loop
        tasks = loop["tasks"]
        if loop["kernel"] == "_statistics":
            elements = loop["read"] / loop["itemsize"] / tasks
            assert loop["float64"] / elements <= tasks * (tasks + 1) // 2 + tasks, loop
        else:
            assert loop["float64"] == 0, loop
