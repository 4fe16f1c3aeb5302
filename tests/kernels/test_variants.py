import os
import re

import pytest

from tests.docs.worked_example import passes_with_lion
from tests.support import ROOT, run_python

pytest.importorskip("triton")
OLDEST_TRITON = os.environ.get("OLDEST_TRITON")  # a folder, into which `make simulate` installs it
# ptxsim builds for sm_80 too, and so shares most of those compilations. Other tests build for 89 and 90.
IN_EVERY_RUN = [(80, "pairs"), (100, "kernels"), (75, "kernels")]
THE_MATRIX = [(90, "all"), (100, "all"), *((capability, "pairs") for capability in (75, 89, 120))]


def samples(usual, exhaustive):
    cases = [*usual, *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in exhaustive)]
    return pytest.mark.parametrize(("capability", "sample"), cases)


@samples(IN_EVERY_RUN, THE_MATRIX)
def test_every_kernel_compiles_without_spilling(capability, sample):
    assert_has_every_kernel(run_python("-m", "tests.kernels.variants", capability, sample, timeout=3600).stdout)


@pytest.mark.skipif(not OLDEST_TRITON, reason="needs the folder that `make simulate` names in OLDEST_TRITON")
@samples([(90, "pairs")], [(75, "kernels"), (120, "kernels")])
def test_so_it_does_with_the_oldest_supported_triton(capability, sample):
    path = f"{OLDEST_TRITON}:{ROOT}"
    output = run_python("-m", "tests.kernels.variants", capability, sample, timeout=3600, PYTHONPATH=path).stdout
    oldest = re.search(r'"triton>=([\d.]+)', (ROOT / "pyproject.toml").read_text())[1]
    assert output.startswith(f"Triton {oldest}.")
    assert_has_every_kernel(output)


def assert_has_every_kernel(output):
    sources = "".join(path.read_text() for path in (ROOT / "kernels").glob("*.py"))
    kernels = re.findall(r"^@triton.jit.*?^def (\w+)", sources, re.MULTILINE | re.DOTALL)
    sweeps = re.findall(r"\bSweep\(\s*([a-z]\w+)", sources)
    assert sorted(re.findall(r"'(\w+)':", output)) == sorted({*kernels, *sweeps})


NOTHING_RECOMPILES = """
import torch
from bench import standin
from fastopt.first_order import registry
driver = standin.install(80)

def train(sizes, groups, lr, **options):
    params = [torch.nn.Parameter(torch.ones(size + 1)[size % 2 :, None]) for size in sizes]
    for cls in registry.by_algorithm().values():
        optimizer = cls([{"params": params[group::groups]} for group in range(groups)], lr=lr, backend="triton")
        for step in range(3):
            for group in optimizer.param_groups:
                group.update(options)
            for place, param in enumerate(params):
                param.grad = torch.ones_like(param) if place % 3 != step + 1 else None
            optimizer.step()

train([100], 1, 1e-3)
before = len(driver.binaries)
train([0, 15, 5000] * 16, 16, torch.tensor(1.0), k=1, maximize=True, betas=(0.0, 0.0), weight_decay=1)
train([15] * 17, 3, 0, decoupled_decay=True, decoupled_weight_decay=True, trust_clip=True, eps=1)
assert before and len(driver.binaries) == before
"""


def test_no_size_count_or_value_compiles_another_variant():
    run_python("-c", NOTHING_RECOMPILES)


def test_the_worked_examples_kernel_passes_the_shared_tests_as_compiled(tmp_path):
    arguments = ("-p", "ptxsim.plugin", "-m", "kernel and not exhaustive", "--ignore", "tests/stacks")
    assert passes_with_lion(tmp_path / "checkout", *arguments) > 60
