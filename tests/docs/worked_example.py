"""The worked example of docs/architecture.md, added to a copy of the checkout as a reader would add it."""

import re

from tests.support import ROOT, copy_checkout, run_python

FILE_BLOCK = re.compile(r"```python\n# (\S+\.py)\n(.*?)```", re.DOTALL)
EXPORT = 'from fastopt.first_order.lion import Lion\n\n__all__.append("Lion")\n'
BY_HAND = """
import torch, fastopt
from tests.support import DEVICE

def test_Lion_by_hand(backend):
    weight = torch.nn.Parameter(torch.full((3,), 8.0, device=DEVICE))
    optimizer = fastopt.Lion([weight], lr=0.5, betas=(0.5, 0.75), weight_decay=1.0, backend=backend)
    for grad in ([4.0, 4.0, 0.0], [-0.5, -2.0, 0.0]):
        weight.grad = torch.tensor(grad, device=DEVICE)
        optimizer.step()
    assert weight.tolist() == [1.25, 2.25, 2.0]
"""


def passes_with_lion(folder, *arguments):
    """How many of the tests that name Lion pass. Any failure raises."""
    copy_checkout(folder)
    for path, code in FILE_BLOCK.findall((ROOT / "docs" / "architecture.md").read_text()):
        assert not (folder / path).exists()
        (folder / path).write_text(code)
    with (folder / "fastopt" / "__init__.py").open("a") as file:
        file.write(EXPORT)
    (folder / "tests" / "first_order" / "test_by_hand.py").write_text(BY_HAND)
    path = f"{folder}:{folder / 'tests' / 'simulators'}"
    output = run_python("-m", "pytest", "-q", "-k", "Lion", *arguments, cwd=folder, timeout=900, PYTHONPATH=path).stdout
    return int(re.search(r"(\d+) passed", output)[1])
