"""Settings as they come from YAML, Hydra and NumPy work as clean ones do, and reach a checkpoint as plain values."""

import inspect
from collections import UserDict
from fractions import Fraction

import pytest
import torch

import fastopt
from tests.every_class import CLASSES, build, fit, process_group_for, tiny_model
from tests.support import FIRST_ORDER, assert_same, each, takes, through_disk

numpy = pytest.importorskip("numpy")
yaml = pytest.importorskip("yaml")
OmegaConf = pytest.importorskip("omegaconf").OmegaConf

pytestmark = pytest.mark.filterwarnings("ignore:No group")

# Each float is exact in float32, and none is a default.
SETTINGS = """
lr: 0.125
betas: [0.75, 0.875]
beta: 0.5
weight_decay: 0.25
max_grad_norm: 2
k: 2
seed: 3
maximize: true
trust_clip: true
use_nvlamb: true
num_tasks: [de, fr]
reduction: mean
damping: 0.25
inverse_interval: 2
kl_clip: 0.5
lars: true
lars_type: raw
skip_layers: ["2"]
curv_shapes: {Linear: Kron}
curv_kwargs: {damping: 0.25, ema_decay: 0.5, use_max_ema: false}
"""


def settings_for(cls):
    settings = {key: value for key, value in yaml.safe_load(SETTINGS).items() if takes(cls, key)}
    if cls is fastopt.Muon:  # which is built here without a model, and so has no layers to skip
        del settings["skip_layers"]
    return settings


def from_numpy(value, number=numpy.float32):
    if isinstance(value, dict):
        return UserDict({key: from_numpy(item, number) for key, item in value.items()})
    return number(value) if type(value) in (int, float) else numpy.array(value)[()]


SOURCES = {
    "OmegaConf": OmegaConf.create,
    "float32": from_numpy,
    "float64": lambda settings: from_numpy(settings, numpy.float64),
    "fractions": lambda settings: from_numpy(settings, Fraction),
}


def types_of(value):
    if isinstance(value, dict | list | tuple):
        return {type(value)}.union(*map(types_of, value.values() if isinstance(value, dict) else value))
    return {type(value)}


def assert_plain(state_dict):
    assert types_of(state_dict) <= {dict, list, tuple, str, float, int, bool, type(None), torch.Tensor}


@pytest.mark.parametrize("source", SOURCES)
@each(CLASSES)
def test_a_run_from_a_config_resumes_and_equals_a_clean_one(cls, source):
    settings = settings_for(cls)
    with process_group_for(cls):
        expected = fit(build(cls, model := tiny_model(), **settings), model, range(4))
        first = build(cls, model := tiny_model(), **SOURCES[source](settings))
        fit(first, model, range(2))
        assert_plain(first.state_dict())
        second = build(cls, model, **SOURCES[source](settings))
        second.load_state_dict(through_disk(first.state_dict()))
        assert_same(fit(second, model, range(2, 4)), expected)


@each([cls for cls in CLASSES if cls is not fastopt.MetaBalance])
def test_what_a_scheduler_or_the_user_writes_is_saved_plain(cls):
    with process_group_for(cls):
        optimizer = build(cls, model := tiny_model())
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: numpy.cos(0.0))
        optimizer.param_groups[0] |= {"scale": numpy.float32(0.5), "tags": OmegaConf.create({"a": [1]})}
        fit(optimizer, model, range(1))
        assert_plain(saved := optimizer.state_dict())
    assert (saved["param_groups"][0]["scale"], saved["param_groups"][0]["tags"]) == (0.5, {"a": (1,)})


def test_the_optimizer_and_the_scaler_in_a_wrapper_are_saved_plain():
    inner = torch.optim.SGD(tiny_model().parameters(), lr=numpy.float64(0.5))
    scaler = torch.amp.GradScaler("cpu", init_scale=numpy.float64(4), growth_interval=numpy.int64(7))
    method = fastopt.GradVac(inner, 2, scaler=scaler)
    assert_plain(method.state_dict())
    method.load_state_dict(through_disk(method.state_dict()))


@each(FIRST_ORDER)
def test_a_group_may_be_any_mapping_and_a_schedulers_checkpoint_is_plain_too(cls):
    first, *others = tiny_model().parameters()
    optimizer = cls([UserDict(params=[first], lr=numpy.float32(0.5))], lr=numpy.float64(0.25))
    optimizer.add_param_group(UserDict(params=others, **OmegaConf.create({"betas": [0.5, 0.5]})))
    assert through_disk(torch.optim.lr_scheduler.StepLR(optimizer, 1).state_dict())["base_lrs"] == [0.5, 0.25]
    assert optimizer.param_groups[1]["betas"] == (0.5, 0.5)


def defaults_of_type(cls, kinds):
    ignored = ("foreach", "fused", "capturable")  # they change nothing
    arguments = inspect.signature(cls).parameters.values()
    return [each.name for each in arguments if type(each.default) in kinds and each.name not in ignored]


@each(CLASSES)
def test_text_for_a_number_or_a_flag_is_refused_as_text(cls):
    cases = [(name, yaml.safe_load("1e-3")) for name in defaults_of_type(cls, (int, float))]
    cases += [(name, "False") for name in defaults_of_type(cls, (bool,)) if name != "compensate"]
    assert cases
    with process_group_for(cls):
        for name, text in cases:
            with pytest.raises(ValueError, match=f"{text!r}; {name} must be .*not a str"):
                build(cls, tiny_model(), **{name: text})


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [
        (fastopt.Lamb, "betas", yaml.safe_load("(0.9, 0.999)")),
        (fastopt.Lamb, "betas", {0.9: 1, 0.99: 2}),
        (fastopt.Lamb, "eps", None),
        (fastopt.Lamb, "compensate", "False"),
        (fastopt.RangerLars, "k", numpy.float64(2.5)),
        (fastopt.RangerLars, "k", float("inf")),
        (fastopt.SecondOrderOptimizer, "curv_kwargs", [0.1]),
        (fastopt.SecondOrderOptimizer, "curv_shapes", "Kron"),
        (fastopt.KFAC, "skip_layers", 7),
    ],
)
def test_a_refusal_shows_the_value(cls, name, value):
    with pytest.raises(ValueError, match=name) as raised:
        build(cls, tiny_model(), **{name: value})
    assert repr(value) in str(raised.value)


def test_yamls_null_is_no_layers():
    assert "2 layers get K-FAC" in build(fastopt.KFAC, tiny_model(), skip_layers=None).summary()


@pytest.mark.parametrize("text", ["True", "", "1"])
def test_no_text_is_a_flag(text):
    with pytest.raises(ValueError, match="True or False, not a str"):
        build(fastopt.AdamW, tiny_model(), maximize=text)


SCHEDULES = {
    "one cycle": lambda own: torch.optim.lr_scheduler.OneCycleLR(
        own, 0.01, 6, anneal_strategy="linear", cycle_momentum=False
    ),
    "past its end": lambda own: torch.optim.lr_scheduler.LambdaLR(own, lambda step: 1 - step / 5),
}


@each([cls for cls in CLASSES if cls is not fastopt.MetaBalance])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_rate_that_a_schedule_has_left_below_zero_loads_and_steps(cls, schedule):
    with process_group_for(cls):
        optimizer, later = build(cls, model := tiny_model(), fastopt.AdamW), build(cls, tiny_model(), fastopt.AdamW)
        scheduler = SCHEDULES[schedule](optimizer)
        for step in range(6):
            fit(optimizer, model, [step])
            scheduler.step()
        later.load_state_dict(through_disk(optimizer.state_dict()))
        assert later.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"] < 0
        fit(optimizer, model, [6])
        optimizer.param_groups[0]["lr"] = -0.5
        with pytest.raises(ValueError, match="Invalid learning rate"):
            fit(optimizer, model, [7])


def test_a_setting_that_is_written_in_place_or_removed_is_read_again():
    """Groups share their checks with the last step's."""
    weight = torch.nn.Parameter(torch.full((1,), 4.0))
    optimizer, weight.grad = fastopt.Lamb([{"params": [weight], "layer_adaptation": None}], lr=0.5), torch.ones(1)
    ratios = []
    for _ in range(2):
        optimizer.step()
        ratios.append(optimizer.state[weight]["trust_ratio"].item())
        optimizer.param_groups[0].pop("layer_adaptation", None)
    assert ratios[0] == 1 and ratios[1] > 3
    for betas, holder in ((listed := [0.5, 0.5], listed), ((tensor := torch.tensor([0.5]), 0.5), tensor)):
        optimizer.param_groups[0]["betas"] = betas
        optimizer.step()
        holder[0] = 2.0
        with pytest.raises(ValueError, match="index 0"):
            optimizer.step()
