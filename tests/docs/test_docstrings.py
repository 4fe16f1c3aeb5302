import doctest
import inspect
import re

import pytest

import fastopt
from docs import make_api
from fastopt.core import docstrings
from tests.support import run_python

EXPORTED = {name: getattr(fastopt, name) for name in fastopt.__all__}
METHODS = {
    method.__qualname__: method
    for cls in filter(inspect.isclass, EXPORTED.values())
    for name, method in inspect.getmembers(cls, inspect.isroutine)
    if not name.startswith("_") and method.__module__.startswith("fastopt")
}
PUBLIC = EXPORTED | METHODS


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_explains_each_argument_and_its_example_runs(name):
    target, text = PUBLIC[name], inspect.cleandoc(PUBLIC[name].__doc__)
    explained = re.search(r"^Args:\n((?:    .*\n)*)", text, re.MULTILINE)
    arguments = [each for each in inspect.signature(target).parameters if each != "self"]
    assert re.findall(r"^    (\w+): \S", explained[1] if explained else "", re.MULTILINE) == arguments
    assert not inspect.isclass(target) or ("\nFormula:\n" in text and "\nPaper:\n" in text)
    papers = text.partition("\nPaper:\n")[2]
    assert papers.count("https://") == papers.count('"') // 2

    if "timm" in name:
        pytest.importorskip("timm")
    if name == "attach":
        pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    failed, tried = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, {}, name, None, 0))
    assert tried and not failed


def test_a_meaning_comes_from_the_class_then_its_base_and_then_the_shared_table():
    class Base:
        """Base.

        Args:
            a: The base's.
            b: The base's,
                on two lines.
        """

    @docstrings.documented
    class Derived(Base):
        """Derived.

        Args:
            a: Its own.
        """

        def __init__(self, lr, b, a): ...

    assert inspect.cleandoc(Derived.__doc__).splitlines() == [
        "Derived.",
        "",
        "Args:",
        "    lr: The learning rate, as a number or a tensor of one element.",
        "    b: The base's, on two lines.",
        "    a: Its own.",
    ]


def test_the_api_page_is_up_to_date():
    assert make_api.PAGE.read_text() == make_api.text(), "Run: python -m docs.make_api"


@pytest.mark.slow
def test_it_imports_without_docstrings():
    assert run_python("-OO", "-c", "import fastopt; print(fastopt.Lamb.__name__)").stdout == "Lamb\n"
