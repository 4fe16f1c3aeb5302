"""A release's checkpoints keep loading.

`runs.py` and `sharded_runs.py` recorded format 1 with commit 6c58379, format 2 with d549253 and format 3 with 6bfc4da.
Never record them again with later code.
"""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.released import runs, sharded_runs
from tests.support import DEVICE, INTERPRETED, assert_close, assert_same


def recorded(name):
    paths = {number: Path(__file__).with_name(name.format(number)) for number in (1, 2, 3)}
    return {number: torch.load(path, weights_only=True) for number, path in paths.items()}


def name_of(run):
    return "-".join([run["name"], run["dtype"], *run.get("options", ())])


def in_each_release(name, part, label=str):
    cases = [(number, each) for number, release in RELEASES.items() for each in release[part]]
    return pytest.mark.parametrize(("number", name), cases, ids=[f"{number}-{label(each)}" for number, each in cases])


RELEASES, SHARDED = recorded("format{}.pt"), recorded("format{}_sharded.pt")


def assert_holds(found, saved):
    """Everything that was saved is there, bit for bit. Later releases may add keys."""
    if isinstance(saved, dict):
        for key in saved:
            if key in ("remainder", "step", "weight_norm") and torch.is_tensor(saved[key]):  # whose dtypes have changed
                assert_same(found[key].float().cpu(), saved[key].float())
            else:
                assert_holds(found[key], saved[key])
    elif isinstance(saved, list | tuple):
        for pair in zip(found, saved, strict=True):
            assert_holds(*pair)
    else:
        assert_same(found.cpu() if torch.is_tensor(found) else found, saved)


def assert_same_weights(found, run, backend="reference"):
    # A 16-bit weight may round the other way. Its forward pass, where there is one, then differs as much.
    spacing = max(torch.finfo(runs.DTYPES[run["dtype"]]).eps, 2e-6)
    if backend == "triton" and (run["name"] == "Muon" or "orthogonalize" in run.get("options", ())):
        spacing = max(spacing, 1e-4)  # the kernels iterate in float16, and the run was recorded in float32
    found, expected = (
        torch.cat([each.cpu().flatten() for each in own.values()]) for own in (found, run["final_weights"])
    )
    if "moments" in run.get("options", ()):  # so may a moment's code, which moves its weight by a fraction of a step
        assert (~torch.isclose(found, expected, spacing, spacing)).float().mean() < 2e-3
    else:
        assert_close(found, expected, spacing)
    return spacing


def draw_the_released_bits(optimizer):
    """Those releases added each parameter's place to its seed. Where there is none, only place 0 has 8-bit moments."""
    for place, param in enumerate(param for group in optimizer.param_groups for param in group["params"]):
        if "seed" in (state := optimizer.state[param]):
            state["seed"] += place + 2**32  # which no hash sees, and which keeps a seed of 0 from being drawn anew


def resume(run, backend, key="state_dict"):
    options = run.get("options", {})
    model = runs.new_model(run["dtype"], options).to(DEVICE)
    model.load_state_dict(run["weights"])
    optimizer = runs.new_optimizer(run["name"], model, **options, backend=backend)
    optimizer.load_state_dict(copy.deepcopy(run[key]))
    if key == "state_dict":
        assert_holds(optimizer.state_dict(), run[key])
    draw_the_released_bits(optimizer)
    runs.take_steps(optimizer, model, run["noise"])

    spacing = assert_same_weights(model.state_dict(), run, backend)
    exact = run["name"] in (*runs.FIRST_ORDER, "MetaBalance") and options.get("compensate", True) is True
    found = optimizer.state_dict()["state"]
    for index, state in run["final_state"].items():
        for name in state.keys() - {"remainder", "curvature"}:
            pair = (torch.as_tensor(each[name]).cpu() for each in (found[index], state))
            pair = (each.float() if each.dtype == torch.float64 else each for each in pair)  # without any seed
            assert_close(*pair, 2e-6 if exact else 5 * spacing)


@in_each_release("run", "runs", name_of)
def test_a_released_checkpoint_opens_whole_and_leads_to_the_same_weights(number, run, backend):
    if INTERPRETED and backend == "triton" and run["dtype"] != "bfloat16":
        pytest.skip("slow in the interpreter; `make simulate` runs it")
    resume(run, "auto" if (run["name"], backend) == ("SecondOrderOptimizer", "compiled") else backend)


def resume_on_a_rank():
    for release in RELEASES.values():
        for run in release["runs_on_ranks"][dist.get_rank()]:
            for key in ("state_dict", "full_state_dict"):
                resume(run, "reference", key)


def test_so_does_one_of_the_distributed_class(ranks):
    ranks(runs.RANKS, resume_on_a_rank)


def resume_from_files(run, folder):
    model, optimizer = sharded_runs.build(run["name"], run["options"])
    state = dict(zip(sharded_runs.PARTS, get_state_dict(model, optimizer)))
    lacks_seeds = run["options"].get("compensate") == "stochastic"
    lacks_keys = lacks_seeds or "ema_decay" in run["options"]  # the average has a count now
    dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=lacks_keys))
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_holds(sharded_runs.whole_state(optimizer), run["state"])
    if lacks_seeds:  # which `dcp.load` rounds away. They are in the same state as one file
        optimizer.load_state_dict(run["state"])
    draw_the_released_bits(optimizer)
    sharded_runs.take_steps(optimizer, model, range(sharded_runs.SAVED_AT, sharded_runs.STEPS))
    assert_same_weights(sharded_runs.whole_weights(model), run)


def resume_each_from_files(number, folder):
    for run in SHARDED[number]:
        resume_from_files(run, folder / name_of(run))


@pytest.mark.parametrize("number", SHARDED)
@pytest.mark.parametrize("size", [1, 2, 3])
def test_so_do_the_files_of_a_sharded_bfloat16_model_on_any_number_of_ranks(number, size, ranks, tmp_path):
    for run in SHARDED[number]:
        (tmp_path / name_of(run)).mkdir()
        for name, contents in run["files"].items():
            (tmp_path / name_of(run) / name).write_bytes(contents)
    resume_each_from_files(number, tmp_path) if size == 1 else ranks(size, resume_each_from_files, number, tmp_path)
