"""Checkpoints from before the first step, and those that a lenient load makes out of them."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import fastopt
from bench.counts import peak_bytes
from tests.every_class import CLASSES, build, fit, process_group_for, tiny_model
from tests.multi_task.support import Evening
from tests.support import (
    ALGORITHMS,
    arrays_of,
    assert_same,
    clones,
    each,
    give_gradients,
    parameters,
    snapshot,
    through_disk,
    train,
)

LENIENT = dcp.DefaultLoadPlanner(allow_partial_load=True)
FORMATS = [{}, {"moments": "8bit"}, {"moments": "8bit", "compensate": "stochastic"}]


class Resettable(Evening):
    def reset(self):
        """As TorchJD's weightings drop the state that their first call made."""
        self.squares = None


def check_folds(model, optimizer):
    """Each fold takes its own checkpoint, so the second is taken after a load."""
    start, results = copy.deepcopy(model.state_dict()), []
    for _ in range(3):
        blank = optimizer.state_dict()
        expected = copy.deepcopy(blank)
        results.append(clones(fit(optimizer, model, range(4))))
        assert_same(blank, expected)
        model.load_state_dict(start)
        optimizer.load_state_dict(blank)
    assert_same(results[1:], results[:2])


@each(CLASSES)
@pytest.mark.parametrize("has_state", [False, True], ids=["new", "asked for its state"])
def test_one_from_before_training_stays_blank_and_starts_the_optimizer_again(cls, has_state):
    with process_group_for(cls):
        own = {"weighting": Resettable()} if cls is fastopt.GradientSurgery else {}
        optimizer = build(cls, model := tiny_model(), fastopt.Lamb, **own)
        assert not has_state or optimizer.state
        check_folds(model, optimizer)


@each(ALGORITHMS)
@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_so_it_does_in_every_format(cls, options):
    model = tiny_model(torch.bfloat16, inputs=1024)
    check_folds(model, build(cls, model, lr=torch.tensor(0.01), **options))


@pytest.mark.parametrize("steps", [0, 1])
def test_what_get_state_dict_returns_shares_the_moments(steps):
    optimizer = build(fastopt.AdamW, model := tiny_model(torch.bfloat16))
    fit(optimizer, model, range(steps))
    saved = get_optimizer_state_dict(model, optimizer)["state"]["0.weight"]
    assert all(saved[key] is optimizer.state[model[0].weight][key] for key in ("exp_avg", "exp_avg_sq"))


@each(ALGORITHMS)
def test_taking_one_makes_no_second_copy_and_nor_does_the_first_step_once_it_is_dropped(cls):
    params = parameters([(40, 25)] * 20)
    optimizer, state = cls(params), peak_bytes(cls(params).state_dict)
    give_gradients(params, 0)
    assert state < 1.1 * len(arrays_of(cls)) * sum(param.nbytes for param in params)
    assert peak_bytes(lambda: [len(optimizer.state_dict()), optimizer.step()]) < 1.5 * state


def test_it_stays_blank_if_it_is_loaded_at_once_or_float32_weights_are():
    optimizer = build(fastopt.AdamW, model := tiny_model(torch.bfloat16))
    expected = copy.deepcopy(blank := optimizer.state_dict())
    optimizer.load_state_dict(blank)
    optimizer.load_float32_state_dict(model, tiny_model().state_dict())
    fit(optimizer, model, range(2))
    assert_same(blank, expected)


@pytest.mark.parametrize("reset", ["cleared", "zeroed"])
def test_one_from_after_a_reset_stays_blank_too(reset):
    train(optimizer := fastopt.AdamW(params := parameters([(3,)] * 9)), params, 2)
    optimizer.state_dict()
    for state in optimizer.state.values():
        state.clear() if reset == "cleared" else torch._foreach_zero_(list(state.values()))
    blank = optimizer.state_dict()
    train(optimizer, params, 1)
    assert not any(value.any() for state in blank["state"].values() for value in state.values())


def test_a_distributed_load_does_not_fill_an_earlier_one(tmp_path):
    model, source = trained(fastopt.AdamW)
    blank = (optimizer := fastopt.AdamW(model.parameters())).state_dict()
    set_optimizer_state_dict(model, optimizer, loaded_leniently(tmp_path, (model, source), model, optimizer))
    assert blank["state"][0]["step"] == 0 and optimizer.state[model[0].weight]["step"] == 3


def test_writes_that_pytorch_does_not_count_and_an_edited_count_are_no_lenient_load():
    model, source = trained(fastopt.Lamb)
    saved, theirs = (optimizer := fastopt.Lamb(model.parameters())).state_dict(), source.state_dict()
    saved["param_groups"] = theirs["param_groups"]
    for index, state in saved["state"].items():
        for key, value in state.items():
            value.data.copy_(theirs["state"][index][key])  # as a broadcast does
    optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict(), theirs)

    edited = (optimizer := trained(fastopt.AdamW)[1]).state_dict()
    edited["state"][0]["step"].fill_(1)
    optimizer.load_state_dict(edited)


def test_loading_float32_weights_does_not_hide_a_lenient_load(tmp_path):
    source = trained(fastopt.AdamW)
    optimizer = fastopt.AdamW((model := copy.deepcopy(source[0]).bfloat16()).parameters(), moments="8bit")
    loaded = loaded_leniently(tmp_path, source, model, optimizer)
    optimizer.load_float32_state_dict(model, source[0].state_dict())
    with pytest.raises(ValueError, match="never filled in"):
        set_optimizer_state_dict(model, optimizer, loaded)


def test_it_stays_blank_under_sparse_gradients():
    balance = fastopt.MetaBalance((table := nn.Embedding(3, 2, sparse=True)).parameters(), num_tasks=2)
    blank = balance.state_dict()
    balance.step(list(table(torch.tensor(1))))
    assert balance.state[table.weight]["norms"].all() and not blank["state"][0]["norms"].any()


def test_the_tensors_that_a_distributed_load_has_filled_stay_the_optimizers_own(tmp_path):
    """Scripts keep what `get_state_dict` returned, so a copy would double the state for the whole run."""
    model, source = trained(fastopt.AdamW)
    loaded = loaded_leniently(tmp_path, (model, source), model, optimizer := fastopt.AdamW(model.parameters()))
    set_optimizer_state_dict(model, optimizer, loaded)
    train(optimizer, list(model.parameters()), 1)
    assert loaded["state"]["0.weight"]["exp_avg"] is optimizer.state[model[0].weight]["exp_avg"]


def trained(cls, layers=2, **options):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(layers)))
    optimizer = cls(model.parameters(), **options)
    train(optimizer, list(model.parameters()), 3)
    return model, optimizer


def loaded_leniently(folder, source, model, optimizer):
    dcp.save({"optimizer": get_optimizer_state_dict(*source)}, checkpoint_id=folder)
    loaded = {"optimizer": get_optimizer_state_dict(model, optimizer)}
    dcp.load(loaded, checkpoint_id=folder, planner=LENIENT)
    return loaded["optimizer"]


@pytest.mark.parametrize(
    ("old", "new", "options"),
    [(torch.optim.AdamW, fastopt.AdamW, {}), (torch.optim.RAdam, fastopt.RAdam, {}),
     *((cls, cls, {"moments": moments}) for cls in ALGORITHMS for moments in ("float32", "8bit"))],
)  # fmt: skip
def test_a_count_without_its_moments_is_refused_with_advice_that_works(old, new, options, tmp_path):
    source, was = trained(old, **options), options.get("moments", "float32")
    model, wanted = source[0], "8bit" if was == "float32" else "float32"
    optimizer = new(model.parameters(), moments=wanted)
    loaded = through_disk(loaded_leniently(tmp_path, source, model, optimizer))
    with pytest.raises(ValueError, match=r"never filled in.*set optimizer\.moments afterwards"):
        set_optimizer_state_dict(model, optimizer, loaded)

    optimizer, expected = new(model.parameters(), moments=was), new(model.parameters(), moments=wanted)
    set_optimizer_state_dict(model, optimizer, loaded_leniently(tmp_path, source, model, optimizer))
    optimizer.moments = wanted
    expected.load_state_dict(source[1].state_dict())
    assert_same(optimizer.state_dict()["state"], expected.state_dict()["state"])


@pytest.mark.parametrize(("was", "wanted"), [("8bit", "float32"), ("float32", "8bit")])
def test_so_is_a_momentum_that_has_no_count_beside_a_small_one_that_has_arrived(was, wanted, tmp_path):
    model = nn.Sequential(nn.Linear(8, 64, bias=False), nn.Linear(64, 64, bias=False))
    train(source := fastopt.Muon(model.parameters(), moments=was), list(model.parameters()), 2)
    optimizer = fastopt.Muon(model.parameters(), moments=wanted)
    with pytest.raises(ValueError, match="never filled in"):
        set_optimizer_state_dict(model, optimizer, loaded_leniently(tmp_path, (model, source), model, optimizer))


def test_so_is_a_groups_count_from_a_class_that_has_no_others():
    model, _ = trained(fastopt.Lamb)
    optimizer = fastopt.Lamb(model.parameters(), moments="8bit")
    saved = optimizer.state_dict()
    saved["param_groups"][0]["step"] = 3
    for bias in (1, 3):  # as from timm's
        saved["state"][bias] |= {"exp_avg": torch.ones(64), "exp_avg_sq": torch.ones(64)}
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="'exp_avg_sq_scales' was never filled in"):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)


@each(ALGORITHMS)
@pytest.mark.parametrize("moments", ["float32", "8bit"])
def test_a_layer_that_the_files_lack_starts_afresh(cls, moments, tmp_path):
    source = trained(cls, layers=1, moments=moments)
    model = nn.Sequential(source[0][0], nn.Linear(64, 64))
    optimizer = cls(model.parameters(), moments=moments)
    set_optimizer_state_dict(model, optimizer, loaded_leniently(tmp_path, source, model, optimizer))
    assert_same(optimizer.state[model[0].weight], source[1].state[model[0].weight])
    assert not optimizer.state[model[1].bias]["exp_avg"].any()


@each(ALGORITHMS)
@pytest.mark.parametrize("moments", ["float32", "8bit"])
@pytest.mark.parametrize("grad", ["zero", "missing"])
def test_moments_that_training_has_left_at_zero_load(cls, moments, grad):
    """As those of LoRA's first matrices are after one step."""
    idle, busy = parameters([(64, 64), (3,)])
    optimizer = cls([idle, busy], moments=moments)
    optimizer.state_dict()
    idle.grad, busy.grad = torch.zeros_like(idle) if grad == "zero" else None, torch.ones_like(busy)
    optimizer.step()
    receiver = cls([idle, busy], moments=moments)
    receiver.load_state_dict(saved := through_disk(optimizer.state_dict(), idle.device))
    assert_same(receiver.state_dict(), saved)


@each(ALGORITHMS)
@pytest.mark.parametrize("moments", ["float32", "8bit"])
@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_so_do_distributed_files_in_which_every_moment_is_zero(cls, moments, zero, tmp_path):
    model, source = trained(cls, moments=moments)
    for state in source.state.values():
        torch._foreach_mul_([value for value in state.values() if value.dim() and value.is_floating_point()], zero)
    optimizer = cls(model.parameters(), moments=moments)
    set_optimizer_state_dict(model, optimizer, loaded_leniently(tmp_path, (model, source), model, optimizer))
    assert_same(optimizer.state_dict()["state"], source.state_dict()["state"])


@each([fastopt.AdamW, fastopt.Lamb])
def test_going_back_leniently_to_files_of_the_other_format_is_refused(cls, tmp_path):
    source, (model, optimizer) = trained(cls), trained(cls, moments="8bit")
    with pytest.raises(ValueError, match="never filled in"):
        set_optimizer_state_dict(model, optimizer, loaded_leniently(tmp_path, source, model, optimizer))


@pytest.mark.parametrize(("old", "new"), [("float32", "8bit"), ("8bit", "float32")])
@pytest.mark.parametrize("steps", [0, 1])
def test_a_whole_checkpoint_of_the_other_format_converts_through_set_state_dict(old, new, steps):
    (model, source), whole = trained(fastopt.AdamW, moments=old), StateDictOptions(full_state_dict=True)
    optimizer, expected = (fastopt.AdamW(model.parameters(), moments=new) for _ in range(2))
    train(optimizer, list(model.parameters()), steps)
    set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, source, options=whole), options=whole)
    expected.load_state_dict(source.state_dict())
    assert_same(optimizer.state_dict()["state"], expected.state_dict()["state"])


@each(CLASSES)
@pytest.mark.parametrize("steps", [0, 2])
def test_one_that_is_taken_and_loaded_in_inference_mode_can_be_trained_on(cls, steps):
    with process_group_for(cls):
        optimizer = build(cls, model := tiny_model(torch.bfloat16))
        fit(optimizer, model, range(steps))
        resumed = build(cls, twin := tiny_model(torch.bfloat16))
        twin.load_state_dict(model.state_dict())
        with torch.inference_mode():
            resumed.load_state_dict(through_disk(optimizer.state_dict()))
        assert_same(fit(resumed, twin, range(2, 4)), fit(optimizer, model, range(2, 4)))
