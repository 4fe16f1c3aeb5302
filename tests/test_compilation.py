import importlib.util
import re

import pytest

from tests.support import ROOT, run_python

pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_every_kernel_compiles_without_spilling(capability):
    output = run_python("-m", "tests.variants", capability, timeout=900).stdout
    sources = "".join(path.read_text() for path in (ROOT / "kernels").glob("*.py"))
    defined = re.findall(r"^@triton.jit.*?^def (\w+)", sources, re.MULTILINE | re.DOTALL)
    assert sorted(re.findall(r"'(\w+)':", output)) == sorted(defined)


NOTHING_RECOMPILES = """
import torch, fastopt
from bench import standin
driver = standin.install(80)

def train(sizes, groups, lr, **options):
    params = [torch.nn.Parameter(torch.ones(size + 1)[size % 2 :]) for size in sizes]
    for cls in (fastopt.Lamb, fastopt.RAdam, fastopt.RangerLars):
        optimizer = cls([{"params": params[group::groups]} for group in range(groups)], lr=lr, backend="triton")
        for step in range(3):
            for group in optimizer.param_groups:
                group.update(options)
            for param in params[step:]:
                param.grad = torch.ones_like(param)
            optimizer.step()

train([100], 1, 1e-3)
before = len(driver.binaries)
train([0, 15, 5000] * 16, 16, torch.tensor(1.0), caution=True, k=1, maximize=True, betas=(0.0, 0.0), weight_decay=1)
train([15] * 17, 3, 0, decoupled_decay=True, decoupled_weight_decay=True, trust_clip=True, eps=1)
assert before and len(driver.binaries) == before
"""


def test_no_size_count_or_setting_compiles_another_variant():
    run_python("-c", NOTHING_RECOMPILES)
