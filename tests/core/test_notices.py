"""If what the user asked for is not happening, they are told once, or refused."""

import inspect
import warnings

import pytest
import torch
from torch.nn.utils import parameters_to_vector

import fastopt
from tests.every_class import CLASSES, build, fit, process_group_for, tiny_model
from tests.support import ALGORITHMS, assert_same, clones, each, parameters, train

NEED_WHOLE_TENSORS = [cls for cls in CLASSES if cls not in (fastopt.AdamW, fastopt.RAdam)]
OTHER_VALUES = {
    "backend": "triton", "compensate": False, "fused_amp": True, "skip_nonfinite": True, "max_grad_norm": 5.0,
    "use_nvlamb": True, "adam_w_mode": False, "curvature_interval": 7, "max_factor_size": 2, "kl_clip": 0.1,
    "reduction": "mean", "seed": 3, "num_tasks": 9, "process_group": False,
}  # fmt: skip


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(each.message) for each in caught]


@each(ALGORITHMS)
@pytest.mark.parametrize(
    ("shapes", "dtype", "words"),
    [([(8192,), (3,)], torch.float32, "0% of the elements, and the rest save no memory. These are all vectors"),
     ([(64, 64), (100, 50)], torch.bfloat16, "45% of the elements"), ([(64, 64)], torch.float64, "at most 32 bits")],
)  # fmt: skip
def test_8_bit_moments_that_most_elements_do_not_get(cls, shapes, dtype, words):
    params = parameters(shapes, dtype)
    optimizer = cls(params, moments="8bit")
    (message,) = warnings_of(lambda: [train(optimizer, params[:count], 1) for count in (1, 2)])
    assert words in message


def test_frozen_tensors_and_those_that_ask_for_float32_do_not_count():
    coded, frozen, exempt = parameters([(64, 64), (100, 50), (100, 50)])
    groups = [{"params": [coded, frozen.requires_grad_(False)]}, {"params": [exempt], "moments": "float32"}]
    optimizer = fastopt.AdamW(groups, moments="8bit")
    assert not warnings_of(lambda: train(optimizer, [coded, exempt], 1))


def flatten(optimizer):
    for group in optimizer.param_groups:
        flat = parameters_to_vector(group["params"]).detach()
        group["params"] = [flat[: len(flat) // 2].requires_grad_()]
        group["params"][0].grad = torch.ones_like(group["params"][0])
    return [group["params"][0] for group in optimizer.param_groups]


@each(NEED_WHOLE_TENSORS)
@pytest.mark.parametrize("steps", [0, 1])
def test_flat_buffers_are_refused_where_tensors_matter(cls, steps):
    with process_group_for(cls):
        optimizer = build(cls, model := tiny_model())
        fit(optimizer, model, range(steps))
        flat = flatten(optimizer)
        before = clones([*flat, *model.parameters()])
        for _ in range(2):
            with pytest.raises(RuntimeError, match="replaced by flat buffers"):
                optimizer.backward([flat[0].sum()] * 2) if hasattr(optimizer, "merge") else optimizer.step()
        assert_same(clones([*flat, *model.parameters()]), before)


def test_adamw_steps_flat_buffers():
    optimizer = fastopt.AdamW(parameters(), compensate="stochastic")
    twins = clones(flat := flatten(optimizer))
    assert_same(train(optimizer, flat, 2), train(fastopt.AdamW(twins), twins, 2))


@pytest.mark.parametrize(
    "shapes",
    [[(8, 4), (8,)], [(6, 4), (6,), (7,)], [(6,), (5,)], [(24,), (6,)], [(6, 4)], [(100,)], [(30,)]],
    ids=["resized", "added", "one leaves as one comes", "reshaped", "dropped", "another model", "fused"],
)
def test_other_changes_of_the_parameters_are_not_taken_for_that(shapes):
    params = parameters([(6, 4), (6,)])
    train(optimizer := fastopt.Lamb(params), params, 1)
    optimizer.param_groups[0]["params"] = params = parameters(shapes)
    assert not torch.equal(clones(params)[0], train(optimizer, params, 1)[0])


def test_nor_are_float32_copies_of_each_parameter():
    optimizer, expected = fastopt.Lamb(parameters(dtype=torch.bfloat16)), parameters()
    optimizer.param_groups[0]["params"] = copies = [param.detach().requires_grad_() for param in parameters()]
    assert_same(train(optimizer, copies, 2), train(fastopt.Lamb(expected), expected, 2))


@each(CLASSES)
def test_a_keyword_that_a_group_cannot_set_warns_once_if_it_differs(cls):
    keys = OTHER_VALUES.keys() & inspect.signature(cls).parameters.keys()
    with process_group_for(cls):
        optimizer = build(cls, model := tiny_model())
        optimizer.param_groups[0] |= {"backend": "reference", "name": "trunk"}
        assert not warnings_of(lambda: fit(optimizer, model, range(2)))
        for key in keys:
            optimizer.param_groups[-1][key] = OTHER_VALUES[key]
            (message,) = warnings_of(lambda: fit(optimizer, model, range(2)))
            assert f"{cls.__name__} ignores {key}={OTHER_VALUES[key]!r} in a parameter group" in message


def test_that_warning_comes_before_any_write():
    before = clones(params := parameters(dtype=torch.bfloat16))
    optimizer = fastopt.AdamW([{"params": params, "compensate": "stochastic"}], lr=1.0)
    with pytest.raises(UserWarning, match="give that group its own optimizer"):
        train(optimizer, params, 1)
    assert_same(clones(params), before)
