"""A program that follows a released manual keeps working. The pages beside this file have each release's examples."""

import doctest
import re
from pathlib import Path

import pytest

from tests.docs.test_pages import run_example

# What the changelog tells a user to change.
UPGRADES = {"2.25 * 128 * 64 + 4": "2.25 * 128 * 64 + 4 + 8"}  # the state has a seed


def examples(language):
    for page in sorted(Path(__file__).parent.glob("manual*.md")):
        for index, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)):
            for old, new in UPGRADES.items():
                code = code.replace(old, new)
            yield pytest.param(code, id=f"{page.stem}-{index}")


GPU_EXAMPLES = [each for each in examples("python") if ".cuda()" in each.values[0]]  # test_graphs.py runs these


@pytest.mark.parametrize("code", [each for each in examples("python") if each not in GPU_EXAMPLES])
def test_an_example_runs(code):
    run_example(code)


@pytest.mark.parametrize("session", list(examples("pycon")))
def test_an_example_of_the_api_page_gives_what_it_showed(session):
    if "timm" in session:
        pytest.importorskip("timm")
    failed, tried = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(session, {}, "api", None, 0))
    assert tried and not failed
