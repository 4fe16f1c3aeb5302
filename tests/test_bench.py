import json
import math

import pytest

from bench import models, publish, report
from tests.support import ROOT, run_python


def test_the_models_have_the_published_sizes():
    sizes = [(len(shapes), sum(map(math.prod, shapes))) for shapes in (models.resnet50(), models.gpt2())]
    assert sizes == [(161, 25_557_032), (148, 124_439_808)]
    assert sum(param.numel() for param in models.resnet18().parameters()) == 11_173_962


def test_a_missing_or_failing_peer_is_a_line_in_the_report(tmp_path):
    pytest.importorskip("pytest_benchmark")
    pytest.importorskip("triton")
    (tmp_path / "optimi.py").write_text("def RAdam(*arguments, **options): raise OSError('broken')")
    (tmp_path / "timm.py").write_text("import no_such_package")
    path = tmp_path / "results.json"
    output = run_python("-m", "bench", "--quick", "--json", path, PYTHONPATH=f"{ROOT}:{tmp_path}", timeout=900).stdout
    assert "failed: OSError: broken" in output and "is not installed" in output
    results = json.loads(path.read_text())
    (lamb,) = report.find(results, "step", workload="GPT-2, float32", algorithm="LAMB", name="fastopt kernels")
    assert lamb["launches"] == 7 and ("ms" in lamb) == report.on_gpu(results)
    assert all(record["ms"] > 0 for record in report.find(results, "training"))


def test_a_gpus_results_get_their_own_targets():
    def record(name, ms, **more):
        return {"suite": "step", "workload": "GPT-2, float32", "algorithm": "LAMB", "name": name, "ms": ms, **more}

    records = [record("fastopt kernels", 2.0, bytes_moved=1.9e9, wall_ms=2.5), record("apex", 2.2)]
    results = {"machine": {"device": "cuda", "copy_bandwidth": 1e12}, "records": records}
    rows = [[cell.strip() for cell in line.split("|")[2:-1]] for line in report.targets(results).splitlines()[2:]]
    assert rows == [["0.95", "≥ 0.9", "met"], ["1.10", "≥ 1.2", "missed"]]
    assert "95%" in report.costs(results, ["step"])


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_the_docs_tables_are_those_of_the_saved_results(page):
    results = json.loads((ROOT / "docs" / "results.json").read_text())
    assert "<!-- bench:" in page.read_text()
    assert publish.filled(page.read_text(), results) == page.read_text()
