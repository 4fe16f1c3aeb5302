"""Everything that a first run on a GPU should answer, in under ten minutes and with no network.

It runs the tests of Muon's and KFAC's values, which depend on cuBLAS and so no mock can check. Then come the GPU tests,
a short benchmark, the tuning sweep, and as many kernel tests as time allows. A stage that fails or runs out of time is
recorded, and the next one starts. `python -m bench --publish` takes the file that it leaves.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import torch

from bench import report, targets

ROOT = Path(__file__).parent.parent
TOTAL_SECONDS = 560
SUITES = ["whole", "muon", "step", "host", "merge", "8-bit", "size"]  # those of the kernels, the most telling first
GRACE_SECONDS = 10  # between interrupting a stage, which lets it write its results, and killing it


def _stages(folder: Path, quick: bool) -> dict[str, tuple[list, Path, float]]:
    """Each one's arguments to Python, the file that it writes, and the most seconds that it may take."""

    def tests(name: str, seconds: float, *selection: str) -> tuple[list, Path, float]:
        workers = str(len(os.sched_getaffinity(0)))
        arguments = [
            *f"-m pytest -q -n {workers} -p no:benchmark --dist worksteal --tb=short --junitxml".split(),
            folder / name,
        ]
        return [*arguments, *selection], folder / name, seconds

    def bench(name: str, seconds: float, *selection: str) -> tuple[list, Path, float]:
        arguments = ["-m", "bench", "--json", folder / name, "--seconds", str(seconds - 20), *["--quick"] * quick]
        return [*arguments, *selection], folder / name, seconds

    # The tensor of two billion elements needs most of a GPU's memory, which the workers share.
    values = ["tests/matrix/muon/test_values.py", "tests/matrix/kfac/test_values.py"]
    others = [f"tests/{name}" for name in ("first_order", "matrix", "multi_task", "torchsso", "released")]
    others += (f"--ignore={path}" for path in values)
    on_cuda = [f"tests/core/test_{name}.py" for name in ("gpu", "graphs", "building")]
    on_cuda.append("tests/first_order/test_fused_fallback.py")
    return {
        "Muon's and KFAC's values": tests("values.xml", 90, *values, "-m", "kernel"),
        "GPU tests": tests("gpu.xml", 120, *on_cuda, "tests/stacks/test_gpus.py"),
        "benchmark": bench("bench.json", 180, "--only", *SUITES),
        "tuning sweep": bench("tune.json", 70, "--tune"),
        "kernel tests": tests("kernels.xml", TOTAL_SECONDS, *others, "-m", "kernel", "-k", "not two_billion"),
    }


def _outcome(status: int, path: Path) -> dict:
    verdict = {0: "passed", 124: "ran out of time", 137: "ran out of time", -9: "ran out of time"}.get(status, "failed")
    if not path.exists():
        return {"outcome": f"{verdict}, with no results"}
    if path.suffix == ".json":
        left_out = report.left_out(json.loads(path.read_text()))
        verdict = "ran out of time" if left_out and verdict == "passed" else verdict
        return {"outcome": f"{verdict}: left out {left_out}" if left_out else verdict}
    cases = [case for case in ElementTree.parse(path).iter("testcase") if case.get("name")]
    failures = {
        f"{case.get('classname')}::{case.get('name')}": fault.get("message")
        for case in cases
        for fault in (*case.iter("failure"), *case.iter("error"))
    }
    skipped = sum(case.find("skipped") is not None for case in cases)
    counts = f"{len(cases) - skipped - len(failures)} passed, {len(failures)} failed, {skipped} skipped"
    return {"outcome": f"{verdict}: {counts}", "failures": failures}


def main() -> int:
    end = time.monotonic() + TOTAL_SECONDS
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("results", "gpu-check.json"), help="the file to leave")
    path = parser.parse_args().json
    if not torch.cuda.is_available():
        sys.exit("There is no GPU here. `make simulate` checks what can be checked without one.")
    name = torch.cuda.get_device_name()
    results = {
        "machine": {"device": "cuda", "name": name, "versions": {}, "copy_bandwidth": 0},
        "checks": {},
        "records": [],
    }

    with tempfile.TemporaryDirectory() as folder:
        for stage, (arguments, output, seconds) in _stages(Path(folder), quick=report.is_mock(results)).items():
            print(f"\n== {stage}", flush=True)
            start = time.monotonic()
            limit = ["timeout", "-s", "INT", "-k", str(GRACE_SECONDS), f"{max(1, min(seconds, end - start)):.0f}"]
            run = subprocess.run(
                [*limit, sys.executable, *arguments], cwd=ROOT, env=os.environ | {"HF_HUB_OFFLINE": "1"}
            )
            results["checks"][stage] = _outcome(run.returncode, output) | {"seconds": round(time.monotonic() - start)}
            if output.suffix == ".json" and output.exists():
                measured = json.loads(output.read_text())
                results["machine"] = results["machine"] if results["records"] else measured["machine"]
                results["records"] += measured["records"]
            report.save(results, path)
    others = f"The benchmark here covers only the suites {', '.join(SUITES)}. `python -m bench --all` has the rest."
    sections = [targets.verdicts(results), report.best_tunings(results), report.checks(results), others]
    print("", *sections, f"Saved {path}", sep="\n\n")
    return int(
        any(check["outcome"].startswith("failed") or check.get("failures") for check in results["checks"].values())
    )


if __name__ == "__main__":
    sys.exit(main())
