import importlib.util
import re

import pytest

from tests.docs.worked_example import FILE_BLOCK, passes_with_lion
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", FILE_BLOCK.sub("", page.read_text()), re.DOTALL))
]
GPU_EXAMPLES = [each for each in EXAMPLES if ".cuda()" in each.values[0]]  # test_graphs.py runs these


def run_example(code):
    for package in re.findall(r"^(?:from|import) (\w+)", code, re.MULTILINE):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}")
    exec(code, {})


@pytest.mark.parametrize("code", [each for each in EXAMPLES if each not in GPU_EXAMPLES])
def test_an_example_runs(code):
    run_example(code)


@pytest.mark.slow
def test_the_shared_tests_take_up_the_worked_example(tmp_path):
    assert passes_with_lion(tmp_path / "checkout", "tests/first_order", "-m", "not kernel") > 60


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text()
    for path, anchor in re.findall(
        r"\]\((?!https://)([^)#]*)#?([^)]*)\)", re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    for path in re.findall(r"`(\w+/[a-z_/]+\.py)`", text):
        assert (ROOT / path).exists() or (ROOT / "fastopt" / path).exists(), path
