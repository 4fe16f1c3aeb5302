"""Each entry of each class's checkpoint is damaged in turn. It must load and work, or be refused and change nothing."""

import copy
import functools
import operator
import random

import pytest
import torch

import fastopt
from tests.every_class import CLASSES, build, fit, process_group_for, tiny_model
from tests.support import DEVICE, assert_same, each

DROP = object()
RETYPED = [None, "text", 0.5, 3, [], {}, [1.0, 2.0, 3.0], torch.ones(()), torch.ones(3, 2)]
SAMPLED = 3  # of those, for each entry; `make test-slow` tries them all


def entries(value, path=()):
    yield path, value
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    for key, item in items:
        yield from entries(item, (*path, key))


def damages(path, value, retyped):
    yield from (DROP, *retyped)
    if isinstance(value, torch.Tensor):
        yield from (value[None], torch.cat([value.flatten()] * 2), value.bool(), value.to(torch.complex64))
        yield from [value.to("meta")] * (path[0] == "state")
    if path[-1:] == ("step",):
        yield from (-1, torch.tensor(torch.nan))


def replaced(value, path, new):
    if not path:
        return new
    items = dict(value if isinstance(value, dict) else enumerate(value))
    items[path[0]] = replaced(items[path[0]], path[1:], new)
    items = {key: item for key, item in items.items() if item is not DROP}
    return items if isinstance(value, dict) else type(value)(items.values())


def check_each_entry(make, count=SAMPLED, dtype=torch.float32, **sizes):
    def run(steps):
        optimizer = make(model := tiny_model(dtype, **sizes))
        fit(optimizer, model, steps)
        return optimizer, model

    saved, draw, outcomes = copy.deepcopy(run(range(3))[0].state_dict()), random.Random(0), set()
    optimizer = None
    for path, value in entries(saved):
        for new in damages(path, value, draw.sample(RETYPED, count)):
            if optimizer is None:  # in use, and as often as not
                optimizer, model = run(range(5, 5 + draw.randrange(2)))
                before = copy.deepcopy(optimizer.state_dict())
            try:
                try:
                    optimizer.load_state_dict(
                        copy.deepcopy(replaced(saved, path, new)) if new is not DROP or path else {}
                    )
                except ValueError as error:
                    assert "Nothing has been changed" in str(error)
                    assert_same(optimizer.state_dict(), before)
                    outcomes.add("refused")
                    continue
                is_finite = all(tensor.isfinite().all() for tensor in fit(optimizer, model, range(3, 5)))
                assert is_finite or "ns_coefficients" in path  # any polynomial is allowed, and may diverge
                optimizer.load_state_dict(optimizer.state_dict())
            except Exception as error:
                raise AssertionError(f"with {'nothing' if new is DROP else repr(new)} at {path}") from error
            optimizer = None
            outcomes.add("loaded")
    assert outcomes == {"refused", "loaded"}


def scaler():
    return torch.amp.GradScaler(DEVICE.type, init_scale=4.0)


VARIANTS = {
    "amsgrad": lambda model: build(fastopt.AdamW, model, amsgrad=True),
    "an average": lambda model: build(fastopt.RAdam, model, max_grad_norm=1.0, ema_decay=0.5),
    "corrected decay": lambda model: build(fastopt.Lamb, model, decoupled_decay=True, corrected_weight_decay=True),
    "named tasks": lambda model: build(fastopt.MetaBalance, model, num_tasks=["a", "b"]),
    "a scaler": lambda model: build(fastopt.GradVac, model, num_tasks=["a", "b"], scaler=scaler()),
    "no optimizer": lambda model: build(fastopt.GradVac, model, list, group_by="tensor"),
    "fastopt inside": lambda model: build(fastopt.UPGrad, model, functools.partial(fastopt.Lamb, backend="reference")),
    "blocks": lambda model: build(fastopt.KFAC, model, max_factor_size=2),
    "mid-cycle": lambda model: build(fastopt.SecondOrderOptimizer, model, acc_steps=2, momentum=0.5),
    "full": lambda model: build(fastopt.SecondOrderOptimizer, model, curv_shapes={}),
}
INSIDE = {
    **{name: {} for name in ("Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")},
    "Adam": {"amsgrad": True},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "SGD": {"momentum": 0.5},
}
thoroughly = pytest.mark.parametrize("count", [SAMPLED, pytest.param(len(RETYPED), marks=pytest.mark.exhaustive)])
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # some damage leaves a valid checkpoint, with a warning


@thoroughly
@each(CLASSES)
def test_every_class(cls, count):
    with process_group_for(cls):
        check_each_entry(functools.partial(build, cls), count)


@thoroughly
@pytest.mark.parametrize("variant", VARIANTS)
def test_settings_that_add_entries(variant, count):
    check_each_entry(VARIANTS[variant], count)


@thoroughly
def test_the_smaller_formats(count):
    check_each_entry(lambda model: build(fastopt.Lamb, model, moments="8bit"), count, torch.bfloat16, inputs=1024)


@thoroughly
@pytest.mark.parametrize("name", INSIDE)
def test_each_of_torch_optims_classes_inside_a_wrapper(name, count):
    inner = functools.partial(getattr(torch.optim, name), **INSIDE[name])
    check_each_entry(lambda model: build(fastopt.PCGrad, model, inner), count)


@each(CLASSES)
def test_another_classs_checkpoint_loads_and_works_or_is_refused(cls):
    refused = 0
    for other in CLASSES:
        with process_group_for(cls if other is not fastopt.DistributedSecondOrderOptimizer else other):
            source, target = build(other, theirs := tiny_model()), build(cls, model := tiny_model())
            fit(source, theirs, range(2))
            before = copy.deepcopy(target.state_dict())
            try:
                target.load_state_dict(source.state_dict())
            except ValueError:
                assert_same(target.state_dict(), before)
                refused += 1
            assert all(tensor.isfinite().all() for tensor in fit(target, model, range(2)))
    # KFAC takes its own, AdamW's, and those of the five wrappers around AdamW.
    assert len(CLASSES) - 7 <= refused < len(CLASSES)


@pytest.mark.parametrize("path", [("state", 0, "exp_avg_sq"), ("state", 0, "step")])
@pytest.mark.parametrize("cls", [fastopt.AdamW, fastopt.KFAC, fastopt.GradVac])
def test_a_blank_entry_is_not_taken_for_zero(cls, path):
    optimizer = build(cls, model := tiny_model())
    fit(optimizer, model, range(1))
    assert functools.reduce(operator.getitem, path, optimizer.state_dict()).any()
    with pytest.raises(ValueError, match=path[-1]):
        optimizer.load_state_dict(replaced(optimizer.state_dict(), path, None))


def test_the_first_losses_name_tasks_whose_names_a_checkpoint_lacks():
    def balanced(balance, model):
        main, helper = model(torch.ones(3, device=DEVICE))
        balance.step({"main": main, "helper": 9 * helper})
        return [param.grad for param in model.parameters()]

    balanced(first := build(fastopt.MetaBalance, model := tiny_model()), model)
    second = build(fastopt.MetaBalance, other := tiny_model())
    second.load_state_dict(replaced(first.state_dict(), ("param_groups", 0, "task_names"), DROP))
    first.zero_grad()
    assert_same(balanced(second, other), balanced(first, model))
    assert second.task_names == ("main", "helper")


def test_a_checkpoint_from_a_cuda_graph_steps_on_a_cpu():
    method = fastopt.PCGrad(torch.optim.Adam([param := torch.nn.Parameter(torch.zeros(()))], lr=0.5), 1)
    method.load_state_dict(replaced(method.state_dict(), ("param_groups", 0, "capturable"), True))
    method.step(lambda: method.backward([param.sum()]))
    assert param.item() == pytest.approx(-0.5)


def test_adagrad_starts_afresh_where_a_checkpoint_has_no_state():
    param = torch.nn.Parameter(torch.zeros(()))
    method = fastopt.PCGrad(torch.optim.Adagrad([param], lr=1.0, initial_accumulator_value=9.0), 1)
    method.load_state_dict(method.state_dict() | {"state": {}})
    method.step(lambda: method.backward([4 * param]))
    assert param.item() == pytest.approx(-4 / 5)


def test_sgds_sparse_momentum_is_no_damage():
    table = torch.nn.Embedding(5, 2, sparse=True)
    method = fastopt.PCGrad(torch.optim.SGD(table.parameters(), momentum=0.5), 2)
    method.step(lambda: method.backward(list(table(torch.tensor([1])).sum(0))))
    method.load_state_dict(method.state_dict())
    assert method.state[table.weight]["momentum_buffer"].to_dense().sum(1).tolist() == [0, 2, 0, 0, 0]


def test_another_packages_optimizer_is_put_back_if_its_load_fails():
    class Own(torch.optim.AdamW):
        pass

    method = build(fastopt.GradVac, model := tiny_model(), Own)
    fit(method, model, range(1))
    before = copy.deepcopy(method.state_dict())
    with pytest.raises(ValueError, match="Own fails on it"):
        method.load_state_dict(replaced(replaced(before, ("state", 0, "step"), DROP), ("param_groups", 0, "lr"), 9.0))
    assert_same(method.state_dict(), before)
