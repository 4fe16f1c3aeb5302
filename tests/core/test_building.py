"""A kernel that does not build. The interpreter builds none, so this needs a GPU or one of the simulators."""

import contextlib
import copy

import pytest
import torch

import fastopt
from fastopt.core import backends
from tests.multi_task.support import build
from tests.support import ALGORITHMS, INTERPRETED, assert_close, assert_same, parameters, snapshot, train
from tests.torchsso.support import EVERYTHING, batch, mlp
from tests.torchsso.support import build as build_second_order

pytestmark = [pytest.mark.kernel, pytest.mark.skipif(INTERPRETED, reason="the interpreter builds nothing")]


@pytest.fixture
def failing(monkeypatch):
    """A context in which Triton refuses some kernels. "auto" takes the simulator's CPU tensors for a GPU's."""
    from triton.runtime import JITFunction

    monkeypatch.setattr("fastopt.core.cuda.is_nvidia", lambda device: True)
    monkeypatch.setattr(backends, "_warned", set())
    run = JITFunction.run

    @contextlib.contextmanager
    def context(name, applies=lambda constants: True):
        def refusing(kernel, *arguments, **constants):
            if kernel.__name__ == name and applies(constants):
                raise OSError("ptxas refuses")
            return run(kernel, *arguments, **constants)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(JITFunction, "run", refusing)
            yield

    return context


class Job:
    def __init__(self, cls, backend):
        self.model = mlp()
        self.params = list(self.model.parameters())
        if cls is fastopt.SecondOrderOptimizer:
            self.optimizer = build_second_order(self.model, **EVERYTHING, backend=backend)
        elif cls is fastopt.AdamW:  # a plain one would fall back to PyTorch's fused step
            self.optimizer = cls(self.params, ema_decay=0.5, backend=backend)
        elif cls in ALGORITHMS or cls is fastopt.KFAC:
            self.optimizer = cls(self.model if cls is fastopt.KFAC else self.params, backend=backend)
        else:
            self.optimizer = build(cls, self.params, 2, backend=backend)
        losses = list(self.model(batch(0)[0]).square().mean(0)[:2])
        self.optimizer.backward(losses) if hasattr(self.optimizer, "merge") else sum(losses).backward()

    def outcome(self):
        return copy.deepcopy([snapshot(self.optimizer), [param.grad for param in self.params]])

    def stepped(self):
        self.optimizer.step()
        return self.outcome()


@pytest.mark.parametrize(
    ("cls", "last_kernel"),
    [(fastopt.AdamW, "adamw_step"), (fastopt.Lamb, "lamb_step"), (fastopt.MetaBalance, "_combine"),
     (fastopt.GradVac, "_combine"), (fastopt.GradientSurgery, "_combine"), (fastopt.KFAC, "kfac_step"),
     (fastopt.SecondOrderOptimizer, "chain_rescale")],
)  # fmt: skip
def test_nothing_is_written_until_a_steps_last_kernel_is_built(cls, last_kernel, failing):
    job = Job(cls, "triton")
    before = job.outcome()
    with failing(last_kernel):
        with pytest.raises(RuntimeError, match="ptxas refuses"):
            job.optimizer.step()
        assert_same(job.outcome(), before)
        with pytest.warns(UserWarning, match=r"slower reference.*ptxas refuses") as caught:
            for _ in range(2):
                assert_same(Job(cls, "auto").stepped(), Job(cls, "reference").stepped())
    assert len(caught) == 1
    assert_same(job.stepped(), Job(cls, "triton").stepped())


def test_a_later_batch_that_fails_holds_back_the_earlier_ones_and_alone_falls_back(failing, launches):
    def mixed():
        return parameters([(5,)]) + parameters([(7,)], torch.bfloat16)

    params, expected = mixed(), mixed()
    optimizer = fastopt.AdamW(params, backend="triton")
    before = snapshot(optimizer)
    with failing("adamw_step", lambda constants: constants["LAYOUT"].itemsize("weight") == 2):
        with pytest.raises(RuntimeError, match="ptxas refuses"):
            train(optimizer, params, 1)
        assert_same(snapshot(optimizer), before)
        optimizer.backend = "auto"
        with pytest.warns(UserWarning, match="slower reference"):
            train(optimizer, params, 2)
    assert launches == ["prepare_scalars", "adamw_step"] * 2
    assert_close(params, train(fastopt.AdamW(expected, backend="reference"), expected, 2))


@pytest.mark.parametrize(
    ("cls", "setting", "kernel"),
    [
        (fastopt.Lamb, "caution", "cautious_lamb_step"),
        (fastopt.SecondOrderOptimizer, "normalizing_weights", "chain_rescale"),
    ],
)
def test_so_it_is_with_a_kernel_that_a_setting_calls_for_later(cls, setting, kernel, failing):
    job = Job(cls, "triton")
    for is_on in (False, True):
        for group in job.optimizer.param_groups:
            group[setting] = is_on
        before = job.outcome() if is_on else job.stepped()
    with failing(kernel), pytest.raises(RuntimeError, match="ptxas refuses"):
        job.optimizer.step()
    assert_same(job.outcome(), before)
