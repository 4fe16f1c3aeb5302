import re

import pytest

from tests.support import ROOT, run_python
from tests.worked_example import passes_with_lion

pytest.importorskip("triton")


@pytest.mark.parametrize("capability", [75, 80, 89, 90, 100, 120])
def test_every_kernel_compiles_without_spilling(capability):
    output = run_python("-m", "tests.compiled.variants", capability, timeout=900).stdout
    sources = "".join(path.read_text() for path in (ROOT / "kernels").glob("*.py"))
    kernels = re.findall(r"^@triton.jit.*?^def (\w+)", sources, re.MULTILINE | re.DOTALL)
    sweeps = re.findall(r"\bSweep\(\s*([a-z]\w+)", sources)
    assert sorted(re.findall(r"'(\w+)':", output)) == sorted(kernels + sweeps)


NOTHING_RECOMPILES = """
import torch
from bench import standin
from fastopt.first_order import registry
driver = standin.install(80)

def train(sizes, groups, lr, **options):
    params = [torch.nn.Parameter(torch.ones(size + 1)[size % 2 :]) for size in sizes]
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
    arguments = ("-p", "ptxsim.plugin", "-m", "kernel", "--ignore", "tests/stacks")
    assert passes_with_lion(tmp_path / "checkout", *arguments) > 60
