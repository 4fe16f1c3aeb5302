"""The two promises: a release's checkpoints keep loading, and programs written against it keep working.

format1.pt was recorded by `runs.py` with commit 6c58379. Never record it again with later code.
"""

import copy
import functools
import inspect
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fastopt
from tests.released import runs
from tests.support import DEVICE, INTERPRETED, assert_close, assert_same

RELEASE = torch.load(Path(__file__).with_name("format1.pt"), weights_only=True)


def assert_holds(found, saved):
    """Everything that was saved is there, bit for bit. Later releases may add keys."""
    if isinstance(saved, dict):
        for key in saved:
            assert_holds(found[key], saved[key])
    elif isinstance(saved, list | tuple):
        for pair in zip(found, saved, strict=True):
            assert_holds(*pair)
    else:
        assert_same(found.cpu() if torch.is_tensor(found) else found, saved)


def resume(run, backend, key="state_dict"):
    model = runs.new_model(run["dtype"]).to(DEVICE)
    model.load_state_dict(run["weights"])
    optimizer = runs.new_optimizer(run["name"], model, backend=backend)
    optimizer.load_state_dict(copy.deepcopy(run[key]))
    if key == "state_dict":
        assert_holds(optimizer.state_dict(), run[key])
    runs.take_steps(optimizer, model, run["noise"])

    # A 16-bit weight may round the other way. Its forward pass, where there is one, then differs as much.
    spacing = max(torch.finfo(runs.DTYPES[run["dtype"]]).eps, 2e-6)
    assert_close({name: weight.cpu() for name, weight in model.state_dict().items()}, run["final_weights"], spacing)
    exact = run["name"] in ("NvLamb", "FusedLAMB", "Lamb", "RAdam", "RangerLars", "MetaBalance")
    for index, state in optimizer.state_dict()["state"].items():
        for name in state.keys() - {"remainder", "curvature"}:
            assert_close(state[name].cpu(), run["final_state"][index][name], 2e-6 if exact else 5 * spacing)


@pytest.mark.parametrize("run", RELEASE["runs"], ids=lambda run: f"{run['name']}-{run['dtype']}")
def test_a_released_checkpoint_opens_whole_and_leads_to_the_same_weights(run, backend):
    if INTERPRETED and backend == "triton" and run["dtype"] != "bfloat16":
        pytest.skip("slow in the interpreter; `make simulate` runs it")
    resume(run, backend)


def resume_on_a_rank():
    for run in RELEASE["runs_on_ranks"][dist.get_rank()]:
        for key in ("state_dict", "full_state_dict"):
            resume(run, "reference", key)


def test_so_does_a_distributed_one(ranks):
    ranks(runs.RANKS, resume_on_a_rank)


@pytest.mark.parametrize("path", RELEASE["signatures"])
def test_a_public_signature_takes_what_it_took(path):
    released = RELEASE["signatures"][path]
    if path == "DistributedSecondOrderOptimizer":  # it passed `*args` and `**kwargs` on to its base
        released = RELEASE["signatures"]["SecondOrderOptimizer"] + [each for each in released if "VAR" not in each[1]]
    current = runs.signature_of(functools.reduce(getattr, path.split("."), fastopt))
    positional = [parameter for parameter in released if "POSITIONAL" in parameter[1]]
    assert current[: len(positional)] == positional
    assert set(released) <= set(current)
    assert all(default != repr(inspect.Parameter.empty) for *_, default in set(current) - set(released))


@pytest.mark.parametrize("name", RELEASE["attributes"])
def test_a_class_keeps_its_public_attributes(name):
    optimizer = runs.new_optimizer(name, runs.new_model("float32"))
    assert set(RELEASE["attributes"][name]) <= set(runs.attributes_of(optimizer))
