"""What all classes have in common."""

import copy
import inspect
import pickle

import pytest

import fastopt
from tests.every_class import CLASSES, build, fit, process_group_for, tiny_model
from tests.support import assert_same, each

WITH_PARAMETERS = [cls for cls in CLASSES if next(iter(inspect.signature(cls).parameters)) != "model"]


@each(CLASSES)
def test_a_class_is_one_short_line_of_descent(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("fastopt")]
    assert len(own) <= 4 and all(len(base.__bases__) == 1 for base in own)


@each(CLASSES)
def test_a_signature_spells_out_every_keyword_and_each_default_can_be_passed(cls):
    parameters = inspect.signature(cls).parameters
    assert {"model", "backend"} <= parameters.keys()
    assert not any(each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in parameters.values())
    defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
    defaults.pop("model", None)
    with process_group_for(cls):
        runs = [fit(build(cls, model := tiny_model(), **given), model, range(2)) for given in ({}, defaults)]
        with pytest.raises(TypeError, match="unexpected keyword argument 'colour'"):
            build(cls, tiny_model(), colour=1)
    assert_same(*runs)


@each(WITH_PARAMETERS)
def test_in_one_process_the_model_changes_nothing_and_must_be_a_module(cls):
    model, plain = tiny_model(), tiny_model()
    as_without = {"output_layers": (), "eps": 1e-7, "adjust_lr_fn": "original"} if cls is fastopt.Muon else {}
    optimizer = build(cls, model, model=model, **as_without)
    assert_same(fit(optimizer, model, range(2)), fit(build(cls, plain), plain, range(2)))
    assert_same(pickle.loads(pickle.dumps(optimizer)).state_dict(), copy.deepcopy(optimizer).state_dict())
    with pytest.raises(TypeError, match=r"takes an nn\.Module"):
        build(cls, model, model=[model])


@each([fastopt.KFAC, fastopt.SecondOrderOptimizer])
def test_closing_leaves_nothing_on_the_model(cls):
    build(cls, model := tiny_model()).close()
    assert not any(module._forward_hooks or vars(module._forward_hooks) for module in model.modules())
