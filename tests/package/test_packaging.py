import importlib.util
import shutil
import subprocess

import pytest

from tests.support import copy_checkout, run_python

USE = """
import importlib.util, sys, torch, fastopt
assert fastopt.__file__.startswith(sys.argv[1]), fastopt.__file__
if sys.argv[2] == "wheel" and importlib.util.find_spec("transformers"):
    from transformers import GPT2LMHeadModel
param = torch.nn.Parameter(torch.ones(3))
param.grad = torch.ones(3)
fastopt.RAdam([param], lr=0.25, backend="triton").step()
assert param.tolist() == [0.75] * 3
fastopt.RAdam([param], lr=0.25, backend="compiled").step()
assert param.tolist() == [0.5] * 3
assert sys.modules["fastopt.kernels.radam"].__file__.startswith(sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "sdist", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_it_installs_and_runs_outside_the_checkout(form, tmp_path):
    for package in ("build", "setuptools", "pip", "triton", "numpy"):
        spec = importlib.util.find_spec(package)
        if spec is None or spec.origin is None:  # `pip install .` leaves a folder named build, which has no origin
            pytest.skip(f"needs {package}")
    source, target = tmp_path / "source", tmp_path / "site"
    copy_checkout(source)
    if form == "git":
        for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m test"):
            subprocess.run(["git", *command.split()], cwd=source, check=True, capture_output=True)
        package = f"git+{source.as_uri()}"
    else:
        run_python("-m", "build", f"--{form}", "--no-isolation", "--skip-dependency-check", cwd=source, PYTHONPATH="")
        (package,) = (source / "dist").iterdir()
    options = ("--no-deps", "--no-build-isolation", "--no-index", "--target", target)
    run_python("-m", "pip", "install", *options, package, cwd=tmp_path, PYTHONPATH="")
    assert [path.name for path in target.iterdir() if path.suffix != ".dist-info"] == ["fastopt"]
    assert (target / "fastopt" / "py.typed").exists()
    shutil.rmtree(source)
    run_python("-c", USE, target, form, cwd=tmp_path, PYTHONPATH=str(target), TRITON_INTERPRET="1")
