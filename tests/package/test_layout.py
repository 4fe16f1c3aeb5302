"""The directions of imports, as docs/architecture.md states them."""

import ast

import pytest

from tests.support import ROOT

DECLARATIONS = ("first_order.declarations", "multi_task.declarations", "torchsso.declarations")
BELOW_THE_BACKENDS = ("compat", "core", *DECLARATIONS)
BELOW_THE_FAMILIES = ("compat", "core", "reference")
MAY_IMPORT = {
    "fastopt/compat": (),
    "fastopt/core": ("compat",),
    "reference": BELOW_THE_BACKENDS,
    "kernels": BELOW_THE_BACKENDS,
    "fastopt/compiled": (*BELOW_THE_BACKENDS, "reference"),
    "fastopt/first_order": BELOW_THE_FAMILIES,
    "fastopt/multi_task": BELOW_THE_FAMILIES,
    "fastopt/curvature": BELOW_THE_FAMILIES,
    "fastopt/matrix": (*BELOW_THE_FAMILIES, "first_order", "curvature"),
    "fastopt/torchsso": (*BELOW_THE_FAMILIES, "first_order", "curvature"),
    "fastopt/trainer": (*BELOW_THE_FAMILIES, "first_order", "matrix"),
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


def imports_beyond(paths, allowed):
    prefixes = tuple(f"fastopt.{name}." for name in allowed)
    found = ((path.name, name) for path in paths for name in imports(path) if name.split(".")[0] in ("fastopt", ""))
    return [(file, name) for file, name in found if not f"{name}.".startswith(prefixes)]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths and not imports_beyond(paths, (folder.removeprefix("fastopt/"), *MAY_IMPORT[folder]))


def test_declarations_bring_in_nothing_of_their_families():
    assert not imports_beyond([ROOT / "fastopt" / f"{name.replace('.', '/')}.py" for name in DECLARATIONS], ["core"])


def test_nothing_searches_the_heap_or_patches_autograds_engine():
    paths = [path for folder in ("fastopt", "kernels", "reference") for path in (ROOT / folder).rglob("*.py")]
    assert not [path for path in paths if "gc" in imports(path) or "_engine_run_backward" in path.read_text()]


def test_the_tests_are_filed_in_folders():
    assert not list((ROOT / "tests").glob("test_*.py"))


def test_only_the_kernels_import_triton():
    paths = [path for folder in MAY_IMPORT.keys() - {"kernels"} for path in (ROOT / folder).rglob("*.py")]
    assert not [path for path in paths if any(name.split(".")[0] == "triton" for name in imports(path))]


def test_the_equations_know_nothing_of_batches():
    assert not [path for path in (ROOT / "reference").glob("*.py") if "fastopt.core.batch" in path.read_text()]
