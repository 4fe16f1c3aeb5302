"""When the compiler is called, what it is given and leaves behind, and what happens without one."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

import fastopt
from fastopt.compiled import build
from fastopt.core import backends
from fastopt.core.declarations import Slot
from tests.compiled.support import cpu_parameters, optimizer_of
from tests.multi_task.support import build as build_method
from tests.multi_task.support import losses_for
from tests.support import ELEMENTWISE, assert_same, each, snapshot, train


@pytest.fixture
def sources(monkeypatch):
    """Each source that a step asks to have built, whether or not the process has built it before."""
    asked, built = [], build._built
    monkeypatch.setattr(build, "_built", lambda compiler, source: asked.append(source) or built(compiler, source))
    return asked


@pytest.fixture(params=["missing", "failing", "silent", "unloadable"])
def cause(request, monkeypatch, tmp_path):
    scripts = {
        "failing": ("echo 'x.c:1: error: no headers' >&2; exit 1", "no headers"),
        "silent": ("exit 3", "exit status 3"),
        "unloadable": ("exit 0", "does not load"),
    }
    script, words = scripts.get(request.param, ("", "cannot be run"))
    (tmp_path / "compiler").write_text(script)
    monkeypatch.setenv("CC", f"sh {tmp_path / 'compiler'}" if script else str(tmp_path / "nothing"))
    monkeypatch.setattr(backends, "_warned", set())
    return words


def merged(backend):
    params = cpu_parameters()
    method = build_method(fastopt.UPGrad, params, 2, backend=backend)
    method.backward(losses_for(params, [params, [param.cos() for param in params]]))
    method.merge()
    return [param.grad for param in params]


def test_without_a_working_compiler_auto_warns_once_and_runs_the_reference(cause):
    def runs(backend):
        params = cpu_parameters(dtype=torch.bfloat16)
        for cls in (fastopt.Lamb, fastopt.AdamW):
            train(cls(params, backend=backend), params, 2)
        return params, merged(backend)

    with pytest.warns(UserWarning, match=f"uncompiled.*{cause}.*times as long") as caught:
        found = runs("auto")
    assert len(caught) == 1
    assert_same(found, runs("reference"))


def test_and_compiled_raises_before_any_write(cause):
    optimizer = fastopt.Lamb(params := cpu_parameters(), backend="compiled")
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=cause):
        train(optimizer, params, 1)
    assert_same(snapshot(optimizer), before)


def test_plain_float32_adamw_needs_no_compiler(sources):
    train(fastopt.AdamW(params := cpu_parameters()), params, 2)
    assert not sources
    train(fastopt.AdamW(params, max_grad_norm=1.0), params, 1)
    assert sources


def test_compiled_is_that_or_an_error():
    for params, message in ((cpu_parameters(dtype=torch.float64), "float64"), ([torch.ones(2, device="meta")], "CPU")):
        with pytest.raises(RuntimeError, match=message):
            train(fastopt.RAdam(params, backend="compiled"), params, 1)
    with pytest.raises(ValueError, match="backend must be one of 'auto', 'triton', 'reference'"):
        fastopt.SecondOrderOptimizer(torch.nn.Linear(2, 2), "Cov", {}, {}, backend="compiled")


@each(ELEMENTWISE)
def test_no_schedule_builds_anything(cls, sources):
    params = cpu_parameters([(64, 64)], torch.bfloat16)
    optimizer = cls(params, weight_decay=0.1, max_grad_norm=1.0, ema_decay=0.9, backend="compiled")
    train(optimizer, params, 1)
    sources.clear()
    for step in range(1, 12):
        share = step / 12
        settings = {"betas": (share, 1 - share), "eps": share, "weight_decay": share, "ema_decay": step % 3 / 2}
        optimizer.param_groups[0].update(settings, k=step, lr=torch.tensor(share) if step % 2 else 0.0)
        optimizer.max_grad_norm = share
        train(optimizer, params, 1, step)
    assert not sources


def test_no_name_of_the_users_reaches_the_compiler_and_no_file_is_left(sources, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    modes, load = [], ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda path: modes.append(Path(path).parent.stat().st_mode) or load(path))

    def equations(weight, grad, state, c):
        getattr(state, "odd*/name").add_(grad, alpha=c.share * 1.2345)

    train(optimizer_of(equations, params := cpu_parameters(), "compiled", [Slot("odd*/name")], share=0.777), params, 1)
    assert "1.2345" in sources[-1] and not re.search(r"odd|share|custom|0\.777", sources[-1])
    assert modes and all(mode & 0o077 == 0 for mode in modes) and not list(tmp_path.iterdir())


FORMATS = [
    (fastopt.AdamW, torch.bfloat16, {"moments": "8bit", "ema_decay": 0.9, "amsgrad": True}),
    (fastopt.Lamb, torch.float16, {"moments": "8bit", "compensate": "stochastic", "caution": True}),
    (fastopt.RAdam, torch.bfloat16, {"compensate": "stochastic"}),
    (fastopt.RangerLars, torch.float16, {}),
]


@pytest.mark.skipif(not shutil.which("gcc"), reason="reads gcc's report")
@pytest.mark.parametrize(("cls", "dtype", "options"), FORMATS)
def test_gcc_vectorises_every_loop_over_the_elements(cls, dtype, options, sources):
    train(cls(params := cpu_parameters([(64, 64)], dtype), **options, backend="compiled"), params, 1)
    loops = 0
    for source in sources:
        command = ["gcc", *build.FLAGS, "-I", build.FOLDER, "-fopt-info-vec-optimized", "-S", "-xc", "-", "-o", "-"]
        report = subprocess.run(command, input=source, capture_output=True, text=True, check=True).stderr
        vectorised = set(map(int, re.findall(r"<stdin>:(\d+):\d+: optimized: loop vectorized", report)))
        for loop in re.finditer(r"FOR_EACH\(i, TILE\) \{.*?\}", source, re.DOTALL):
            first, last = (source.count("\n", 0, end) + 1 for end in loop.span())
            assert vectorised & set(range(first, last + 1)), loop[0]
            loops += 1
    assert loops
