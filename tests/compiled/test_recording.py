"""Equations are recorded rightly, or not at all."""

import itertools
import math
import random

import pytest
import torch

from fastopt.core import backends
from fastopt.core.declarations import Slot
from fastopt.reference.engine.norms import norms
from fastopt.reference.engine.scalars import cond
from tests.compiled.support import cpu_parameters, optimizer_of
from tests.support import assert_close, assert_same, snapshot, train

OUTSIDE, CALLS = torch.tensor(2.0), itertools.count()


def run(equations, backend, slots=()):
    params = cpu_parameters()
    optimizer = optimizer_of(equations, params, backend, slots)
    for step, share in enumerate([0.25, 0.0, 0.75, 0.05, 0.25]):
        optimizer.param_groups[0].update(share=share, flag=step != 3)
        train(optimizer, params, 1, step)
    return snapshot(optimizer)


def swallows_errors(weight, grad, state, c):
    try:
        size = grad.abs().max()
    except Exception:
        size = 1.0
    weight.sub_(grad / size)


def takes_a_norm_of_a_scalar(weight, grad, state, c):
    (size,) = yield from norms(state.total.add_(1))
    weight.sub_(grad / size)


UNRECORDABLE = {
    "a branch on a value": lambda w, g, s, c: w.sub_(g) if (g > 0).all() else w.add_(g),
    "a branch on a scalar": lambda w, g, s, c: w.sub_(g) if s.total.add_(1) > 2 else w.add_(g),
    "a branch on the count": lambda w, g, s, c: w.sub_(g) if s.step > 2 else w.add_(g),
    "the larger of a count and a number": lambda w, g, s, c: w.sub_(g / max(s.step, 2)),
    "a branch on the axes": lambda w, g, s, c: w.sub_(g) if w.dim() > 1 else w.add_(g),
    "a size": lambda w, g, s, c: w.sub_(g / w.shape[0]),
    "a length": lambda w, g, s, c: w.sub_(g / len(w)),
    "a mean": lambda w, g, s, c: w.sub_(g - g.mean()),
    "an extreme along an axis": lambda w, g, s, c: w.sub_(g.max(0).values),
    "an index": lambda w, g, s, c: w[0].sub_(g[0]),
    "a mask as an index": lambda w, g, s, c: w.__setitem__(g > 0, 0),
    "another shape": lambda w, g, s, c: w.view(-1).sub_(g.view(-1)),
    "a tensor from outside": lambda w, g, s, c: w.sub_(g * OUTSIDE),
    "a new tensor": lambda w, g, s, c: w.sub_(g * torch.tensor(c.share)),
    "math on a setting": lambda w, g, s, c: w.sub_(g * math.sqrt(c.share)),
    "a loop over a setting": lambda w, g, s, c: [w.sub_(g) for _ in range(c.period)],
    "a setting as a key": lambda w, g, s, c: w.sub_(g * {2: 3.0}.get(c.period, 1.0)),
    "an option": lambda w, g, s, c: w.sub_(g.div(0.3, rounding_mode="floor")),
    "arithmetic in 16 bits": lambda w, g, s, c: w.sub_(g.bfloat16() * 3.3),
    "an error that is swallowed": swallows_errors,
    "the norm of a scalar": takes_a_norm_of_a_scalar,
}
TOTAL = [Slot("total", ())]


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    monkeypatch.setattr(backends, "_warned", set())


@pytest.mark.filterwarnings("ignore:To copy construct from a tensor")
@pytest.mark.parametrize("case", UNRECORDABLE)
def test_what_cannot_be_recorded_runs_uncompiled_with_one_warning(case):
    def equations(*arguments):
        result = UNRECORDABLE[case](*arguments)
        yield from result if case == "the norm of a scalar" else ()

    with pytest.warns(UserWarning, match="uncompiled.*'custom' cannot be recorded, since") as caught:
        found = run(equations, "auto", TOTAL)
    assert len([each for each in caught if "uncompiled" in str(each.message)]) == 1
    assert_same(found, run(equations, "reference", TOTAL))


def draws(weight, grad, state, c):
    weight.sub_(grad * random.random())


def counts_its_calls(weight, grad, state, c):
    weight.sub_(grad * next(CALLS))


def adds_noise(weight, grad, state, c):
    weight.sub_(torch.randn_like(grad))


def writes_floats_into_integers(weight, grad, state, c):
    weight.int().add_(grad)


@pytest.mark.parametrize("equations", [draws, counts_its_calls, adds_noise, writes_floats_into_integers])
def test_the_compiled_backend_refuses_it_before_any_write(equations):
    optimizer = optimizer_of(equations, params := cpu_parameters(), "compiled")
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r'backend="compiled" cannot run.*cannot be recorded'):
        train(optimizer, params, 1)
    assert_same(snapshot(optimizer), before)


def test_so_it_does_state_of_another_shape():
    with pytest.raises(RuntimeError, match="'pair' has neither"):
        run(lambda *_: None, "compiled", [Slot("pair", (2,))])


def branches_on_settings(weight, grad, state, c):
    if c.share and c.flag:
        weight.mul_(1 - c.share)
    elif not c.share > 0.01:
        weight.neg_()
    weight.sub_(grad, alpha=max(c.lr, c.share / 2))


def changes_a_number_in_place(weight, grad, state, c):
    rate = c.lr
    rate *= 2
    weight -= rate * grad + c.lr


def writes_through_views(weight, grad, state, c):
    alias, same = weight.view(torch.int32), weight.detach().float()
    before = weight.clone()
    alias &= -256
    same.add_(grad)
    torch.sub(weight, before, out=state.moment)


def writes_in_one_side_of_a_cond(weight, grad, state, c):
    cond(state.step % 2 == 0, lambda: weight.mul_(2), lambda: state.moment.add_(grad))


def keeps_what_a_cond_gives(weight, grad, state, c):
    either = cond(state.step > 2, lambda: weight, lambda: state.moment)
    either.add_(grad)
    weight.mul_(0.5)
    state.moment.sub_(either, alpha=0.25)


def keeps_a_scalar(weight, grad, state, c):
    state.total.mul_(0.5).add_(c.share)
    weight.sub_(grad * state.total.item())


def takes_norms_of_norms(weight, grad, state, c):
    (size,) = yield from norms(grad)
    state.moment.add_(grad / size)
    length, root_of_count = yield from norms(state.moment, torch.ones_like(grad))
    weight.sub_(state.moment * (root_of_count / length))


@pytest.mark.parametrize(
    "equations",
    [branches_on_settings, changes_a_number_in_place, writes_through_views, writes_in_one_side_of_a_cond,
     keeps_what_a_cond_gives, keeps_a_scalar, takes_norms_of_norms],
)  # fmt: skip
def test_these_are_recorded_as_they_run(equations):
    (weights, saved), (expected, expected_saved) = (run(equations, each, TOTAL) for each in ("compiled", "reference"))
    assert_close([weights, saved["state"]], [expected, expected_saved["state"]])
