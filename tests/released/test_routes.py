"""A released run goes on with the groups and routes that it was saved with."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from tests.released import model_runs
from tests.released.test_released import assert_holds
from tests.support import ROOT, assert_close, assert_same, snapshot, through_disk

RECORDED = torch.load(ROOT / "tests" / "released" / "format3_models.pt", weights_only=True)
each_run = pytest.mark.parametrize("run", model_runs.RUNS, ids=str)


def go_on(run, parts):
    weights, _, schedule = copy.deepcopy(RECORDED[run]["saved"])
    parts[0].load_state_dict(weights)
    parts[2].load_state_dict(schedule)
    model_runs.take_steps(*parts, range(2, 4))
    assert_close(parts[0].state_dict(), RECORDED[run]["final_weights"], 1e-12)


@pytest.mark.parametrize("run", model_runs.RUNS[1:], ids=str)
def test_it_resumes_with_its_scheduler_and_so_does_its_next_checkpoint(run):
    saved = RECORDED[run]["saved"][1]
    for _ in range(2):
        parts = model_runs.build(*run)
        parts[1].load_state_dict(saved)
        assert_holds(parts[1].state_dict(), saved)
        saved = through_disk(parts[1].state_dict())
        go_on(run, parts)


def test_where_there_are_more_groups_today_a_lambda_scheduler_is_built_after_the_load():
    model, optimizer, _ = model_runs.build(*(run := ("Muon", ("adapted",))))
    optimizer.load_state_dict(RECORDED[run]["saved"][1])
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)
    optimizer.load_state_dict(RECORDED[run]["saved"][1])
    go_on(run, (model, optimizer, scheduler))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@each_run
def test_its_distributed_files_load_as_they_are_or_after_conversion(run, tmp_path):
    pytest.importorskip("numpy")
    model, optimizer, _ = model_runs.build(*run)
    optimizer.load_state_dict(RECORDED[run]["saved"][1])
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path / "files", no_dist=True)

    model, optimizer, _ = model_runs.build(*run)
    if run == ("Muon", ("attention",)):  # whose routes differ only in the split
        dcp.load(state := get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path / "files", no_dist=True)
        set_optimizer_state_dict(model, optimizer, state)
    else:
        dcp_to_torch_save(tmp_path / "files", tmp_path / "whole.pt")
        optimizer.load_state_dict(torch.load(tmp_path / "whole.pt"))
    go_on(run, (model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step, last_epoch=1)))


@each_run
def test_a_refused_load_leaves_todays_routes(run):
    _, optimizer, _ = model_runs.build(*run)
    before, summary, saved = snapshot(optimizer), optimizer.summary(), copy.deepcopy(RECORDED[run]["saved"][1])
    saved["param_groups"][0]["lr"] = "fast"
    with pytest.raises(ValueError, match="cannot load"):
        optimizer.load_state_dict(saved)
    assert_same([snapshot(optimizer), optimizer.summary()], [before, summary])
