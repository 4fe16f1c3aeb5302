import json
import math
import shutil

import pytest
import torch

from bench import counts, digests, gpu_check, models, publish, report, targets, workloads
from bench.contenders import ITS_PYTHON, KERNELS, LEFT_OUT, YARDSTICK, new_parameters
from bench.whole_step import SeparateCalls
from tests.support import DEVICE, IS_UNSUPPORTED_GPU, ROOT, run_python


def test_the_models_have_the_published_sizes():
    sizes = [(len(shapes), sum(map(math.prod, shapes))) for shapes in (each() for each in models.MODELS.values())]
    assert sizes == [(161, 25_557_032), (148, 124_439_808), (448, 19_988_480)]
    assert sum(param.numel() for param in models.resnet18().parameters()) == 11_173_962


def quick_run(folder, *arguments, before="pass"):
    """Its output and its results. Modules in the folder hide the installed ones."""
    pytest.importorskip("pytest_benchmark")
    script = f"import runpy, sys; {before}; runpy.run_module('bench', run_name='__main__')"
    arguments = ("--quick", "--json", folder / "results.json", *arguments)
    output = run_python("-c", script, *arguments, PYTHONPATH=f"{ROOT}:{folder}", timeout=900).stdout
    return output, json.loads((folder / "results.json").read_text())


@pytest.mark.slow
def test_a_missing_or_failing_peer_is_a_line_in_the_report(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "optimi.py").write_text("def RAdam(*arguments, **options): raise OSError('broken')")
    for missing in ("timm", "bitsandbytes", "torchao"):
        (tmp_path / f"{missing}.py").write_text("import no_such_package")
    output, results = quick_run(tmp_path, "--all")
    assert "failed: OSError: broken" in output and "is not installed" in output
    (lamb,) = report.find(results, "step", workload="GPT-2, float32", algorithm="LAMB", name="fastopt kernels")
    if not IS_UNSUPPORTED_GPU:
        assert lamb["launches"] == 7 and ("ms" in lamb) == report.on_gpu(results)
    smallest = report.find(results, "8-bit", algorithm="AdamW, 8-bit, stochastic")[0]
    assert smallest["kept_bytes"] == 6.25 * 4096 + 4 + 8 or IS_UNSUPPORTED_GPU
    assert all(record["ms"] > 0 for record in report.find(results, "training"))


@pytest.mark.slow
def test_without_triton_the_overview_still_times_the_reference_and_the_peers(tmp_path):
    output, results = quick_run(tmp_path, before="sys.modules['triton'] = None")
    named = {record["name"]: record for record in report.find(results, "step", algorithm="AdamW")}
    assert named[YARDSTICK]["ms"] > 0 and named["fastopt reference"]["ms"] > 0 and "ms" not in named[KERNELS]
    assert all(name in output for name in ("LAMB", "RAdam", "RangerLars", "MetaBalance", "UPGrad", "fastopt.KFAC"))
    assert "triton is not installed" not in output
    assert DEVICE.type == "cuda" or ("AdamW, clipped and averaged" in output and "ResNet-50, bfloat16" in output)


@pytest.mark.slow
def test_what_there_was_no_time_for_is_reported_and_is_no_pass(tmp_path):
    output, results = quick_run(tmp_path, "--only", "merge", "size", "--seconds", "1e-9")
    assert {record["note"] for record in results["records"]} == {LEFT_OUT} and "Time ran out" in output
    outcome = gpu_check._outcome(0, tmp_path / "results.json")["outcome"]
    merges = len(report.find(results, "merge"))
    assert outcome == f"ran out of time: left out {merges} of {merges} in merge, 21 of 21 in size"


def test_on_a_gpu_the_reference_has_one_short_turn():
    selected = workloads.select(torch.device("cuda"), [workloads.OVERVIEW, *gpu_check.SUITES], quick=False)
    references = [each for workload in selected for each in workload.contenders if each.name == "fastopt reference"]
    assert references and all(each.brief for each in references)


@pytest.mark.kernel
def test_the_tuning_sweep_keeps_one_copy_of_the_state():
    workload = workloads.select(DEVICE, ["tune"], quick=True)[1]
    params, states = shared = workload.tensors()
    addresses = []
    for contender in workload.contenders[:2]:
        contender.build(shared).run()
        addresses.append([states[param]["exp_avg"].data_ptr() for param in params])
    assert addresses[0] == addresses[1] and states[params[0]]["step"] > 200


def test_the_lower_bound_of_the_host_yardstick_is_the_same_call_without_its_operations():
    workload = workloads.select(torch.device("cpu"), ["host"], quick=True)[0]
    for name, moves in ((YARDSTICK + ITS_PYTHON, False), (YARDSTICK, True)):
        (contender,) = [each for each in workload.contenders if each.name == name]
        runner = contender.build(params := workload.tensors())
        before = params[0].item()
        with runner.context():
            runner.run()
        assert (params[0].item() != before) == moves


def on_a_gpu(*records, name="A GPU"):
    shared = {"suite": "step", "workload": "GPT-2, float32", "algorithm": "LAMB"}
    machine = {"device": "cuda", "name": name, "versions": {}, "copy_bandwidth": 1e12}
    return {"machine": machine, "records": [shared | record for record in records]}


def cells(table, first=0):
    return [[cell.strip() for cell in line.split("|")[1 + first : -1]] for line in table.splitlines()[2:]]


def test_a_gpus_share_of_bandwidth_is_the_replays_and_a_target_is_met_only_in_every_round():
    results = on_a_gpu(
        {"name": "fastopt kernels", "ms": 2.5, "ms_by_round": [2.0, 2.5, 3.2]},
        {"name": "fastopt kernels, graph replay", "ms": 2.0, "ms_by_round": [2.0, 2.1], "bytes_moved": 1.9e9},
        {"name": "apex", "ms": 2.8, "ms_by_round": [2.8]},
    )
    assert cells(targets.verdicts(results), 1) == [
        ["0.95", "0.90 to 0.95", "≥ 0.9", "met"],
        ["1.12", "0.87 to 1.40", "≥ 1.2", "missed"],
        ["1.12", "0.87 to 1.40", "≥ 1", "not in every round"],
    ]
    assert "95%" in report.costs(results, ["step"])


def test_bytes_are_counted_as_each_operation_must_move_them():
    a, b = torch.ones(10), torch.ones(10)
    by_hand = {(lambda: a + b): 120, (lambda: a.mul_(b)): 120, (lambda: a * a): 80, (lambda: a.copy_(b)): 80}
    assert [counts.count(call).operand_bytes for call in by_hand] == list(by_hand.values())
    params = new_parameters([(100_000,)], torch.device("cpu"))
    optimizer = SeparateCalls(params, max_grad_norm=1.0, ema_decay=0.9)
    optimizer.whole_step()
    # The norm reads 4 bytes, clipping moves 8, AdamW 28 and the average 12.
    assert counts.count(optimizer.whole_step).operand_bytes // 100_000 == 52


def test_the_docs_compare_with_the_fastest_eager_peer():
    results = on_a_gpu(
        {"name": "fastopt kernels", "ms": 2.5, "launches": 7, "peak_bytes": 0},
        {"name": "fastopt kernels, graph replay", "ms": 2.0, "bytes_moved": 1.9e9},
        {"name": "torch.optim fused, graph replay", "ms": 1.0},
        {"name": "timm", "ms": 9.0},
        {"name": "apex", "ms": 2.8, "peak_bytes": 3e6},
        {"name": "DeepSpeed", "note": "is not installed"},
    )
    assert cells(digests.steps(results), 1) == [["LAMB", "2.5", "apex", "2.8", "0.0", "3.0", "95%", "7"]]


def test_a_race_on_a_cpu_takes_its_own_peer_or_else_the_fastest():
    shared = {"suite": "bfloat16", "workload": "LoRA, bfloat16", "algorithm": "AdamW, 8-bit"}
    results = on_a_gpu(
        *({"name": name, "ms": ms} for name, ms in {"fastopt compiled": 2, "timm loop": 8, "timm foreach": 4}.items()),
        shared | {"name": "fastopt compiled", "ms": 3, "bytes_moved": 1.5e9},
        shared | {"name": "bitsandbytes", "ms": 30},
        shared | {"name": YARDSTICK, "ms": 2, "algorithm": "AdamW"},
    )
    assert cells(digests.compiled_steps(results), 1) == [
        [YARDSTICK, "3", "1.50", "50%"],
        ["bitsandbytes", "3", "0.10", "50%"],
        ["the fastest", "2", "0.50", ""],
    ]


def test_a_faster_peer_is_shown():
    times = {"fastopt kernels": 3, "fastopt reference": 9, "fastopt kernels, graph replay": 1, "apex": 2, "timm": 4}
    results = on_a_gpu(*({"name": name, "ms": ms} for name, ms in times.items()))
    assert cells(report.losses(results)) == [["step", "GPT-2, float32", "LAMB", "apex", "1.50"]]


@pytest.fixture
def scratch_docs(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    monkeypatch.setattr(publish, "ROOT", tmp_path)
    shutil.copy(ROOT / "README.md", tmp_path)
    monkeypatch.setattr(publish, "PAGES", [tmp_path / page.relative_to(ROOT) for page in publish.PAGES])
    return tmp_path / "docs"


@pytest.mark.parametrize("kept", [0, 1, 40])
def test_a_run_that_was_cut_short_publishes(kept, scratch_docs):
    pytest.importorskip("matplotlib")
    whole = json.loads((ROOT / "docs" / "results.json").read_text())
    short = {"machine": whole["machine"], "records": whole["records"][:kept]}
    assert publish.publish(short) == 0
    assert report.NOT_MEASURED in (scratch_docs / "performance.md").read_text()
    assert json.loads((scratch_docs / "results.json").read_text()) == short


def test_a_mocks_results_are_not_published(scratch_docs):
    assert publish.publish(on_a_gpu({"name": "fastopt kernels", "ms": 1.0}, name="Mock GPU")) == 1
    for name in ("performance.md", "results.json"):
        assert (scratch_docs / name).read_text() == (ROOT / "docs" / name).read_text()


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_the_docs_tables_are_those_of_the_saved_results(page):
    results = json.loads((ROOT / "docs" / "results.json").read_text())
    assert page.read_text().count("<!-- bench:") == len(publish._BLOCK.findall(page.read_text())) > 0
    assert publish.filled(page.read_text(), results) == page.read_text()
