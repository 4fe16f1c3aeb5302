"""Check the backends against the reference, time each optimizer beside its peers on one model, and save the results."""

import argparse
import importlib.metadata
import importlib.util
import json
import math
import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import fastopt
from bench import digests, first_step, muon, publish, report, standin, targets, timing, workloads
from fastopt.core import backends

SUITES = [
    "whole",
    "bfloat16",
    "muon",
    "step",
    "host",
    "8-bit",
    "size",
    "merge",
    "sparse",
    "tasks",
    "curvature",
    "training",
    "memory",
]
GPU_SECONDS = 420
PACKAGES = (
    "torch",
    "triton",
    "timm",
    "torchjd",
    "torch-optimi",
    "apex",
    "deepspeed",
    "bitsandbytes",
    "torchao",
    "asdfghjkl",
)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--all", action="store_true", help="run every suite, and time the first steps' compilation")
    choice.add_argument("--only", nargs="+", choices=SUITES, help="run and replace only these suites' results")
    choice.add_argument("--tune", action="store_true", help="sweep chunk size and warps, and print the best")
    parser.add_argument("--quick", action="store_true", help="use tiny tensors, to exercise the benchmark itself")
    parser.add_argument("--seconds", type=float, help=f"start no contender after this (on a GPU: {GPU_SECONDS})")
    parser.add_argument("--json", type=Path, help="where to save the results (default: a file in results/)")
    parser.add_argument("--publish", type=Path, metavar="JSON", help="only write saved results into the docs")
    return parser.parse_args()


def _machine(device: torch.device, quick: bool) -> dict:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        name = f"{model[1] if model else platform.processor()} CPU, {torch.get_num_threads()} threads"
    installed = {each.name.lower().replace("_", "-"): each.version for each in importlib.metadata.distributions()}
    versions = {"Python": platform.python_version(), "fastopt": fastopt.__version__}
    versions |= {package: installed[package] for package in PACKAGES if package in installed}
    bandwidth = timing.copy_bandwidth(device, 2**20 if quick else 2**30)
    return {
        "device": device.type,
        "name": name,
        "versions": versions,
        "copy_bandwidth": round(bandwidth),
        "quick": quick,
    }


def _overview(results: report.Results) -> list[str]:
    tables = [digests.overview(results), digests.curvature_steps(results)]
    notes = (f"{each['algorithm']}, {each['name']}: {each['note']}" for each in results["records"] if "note" in each)
    return [report.machine(results), *tables, "\n".join(notes), "`python -m bench --all` runs every suite."]


def _details(results: report.Results, suites: list[str]) -> list[str]:
    sections = [report.first_steps(results)] if "first_step" in results else []
    sections += [digests.muon_counts(results)] if "muon_counts" in results else []
    sections += [] if report.on_gpu(results) else [digests.compiled_steps(results)]
    sections += [targets.verdicts(results), report.losses(results), report.machine(results)]
    sections.append(report.costs(results, [suite for suite in suites if suite != "size" or len(suites) == 1]))
    if suites == ["tune"]:
        sections.append(f"{report.best_tunings(results)}\n\nThe constants are in kernels/tuning.py.")
    return sections


def _summary(results: report.Results, suites: list[str]) -> str:
    sections = _overview(results) if suites == [workloads.OVERVIEW] else _details(results, suites)
    if left_out := report.left_out(results):
        sections.append(f"Time ran out, and these contenders were left out: {left_out}.")
    if not report.on_gpu(results):
        sections.append(
            "There is no GPU here. Times are the CPU's, and launches are counts. Where kernels have a time, their\n"
            "launches did nothing: it is the host's share, and says nothing of their speed or their tuning."
        )
    return "\n\n".join(filter(None, sections))


def main() -> int:
    arguments, start = _arguments(), time.monotonic()
    if arguments.publish:
        return publish.publish(json.loads(arguments.publish.read_text()))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    has_triton = importlib.util.find_spec("triton") is not None
    suites = ["tune"] if arguments.tune else SUITES if arguments.all else arguments.only or [workloads.OVERVIEW]
    checks_first = not (arguments.tune or arguments.only or arguments.quick)
    if checks_first and subprocess.run([sys.executable, "-m", "fastopt"]).returncode:
        print("The check of the backends failed, so nothing was timed.")
        return 1
    if device.type == "cpu" and has_triton:
        standin.install()
    timing.keep_freed_memory()
    results = {"machine": _machine(device, arguments.quick)}
    has_kernels = has_triton if device.type == "cpu" else backends.on(device).package == backends.KERNELS
    if checks_first and arguments.all and has_kernels:
        print("\nTiming the first steps' compilation", flush=True)
        results["first_step"] = first_step.measure()

    needs_counts = arguments.all or device.type == "cpu"  # which take no GPU, and so none of its time
    if "muon" in suites and needs_counts and has_triton and not arguments.quick:
        results["muon_counts"] = muon.counts()

    path = arguments.json or Path("results", f"{device.type if arguments.all or arguments.only else suites[0]}.json")
    earlier = json.loads(path.read_text()) if arguments.only and path.exists() else {}
    kept = []
    if all(earlier.get("machine", {}).get(key) == results["machine"][key] for key in ("name", "versions", "quick")):
        results, kept = earlier | results, [record for record in earlier["records"] if record["suite"] not in suites]

    def save(records: list[dict]) -> None:
        results["records"] = kept + records
        report.save(results, path)

    deadline = start + (arguments.seconds or (GPU_SECONDS if device.type == "cuda" else math.inf))
    session = timing.Session(workloads.select(device, suites, arguments.quick), device, deadline, save)
    options = "-qq -s --benchmark-quiet --disable-warnings -p no:cacheprovider -o addopts= -p pytest_benchmark.plugin"
    options += " -o filterwarnings="  # a peer's warning is no reason to leave it untimed
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    code = pytest.main([str(Path(__file__).with_name("turns.py")), *options.split()], plugins=[session])
    print(f"\nSaved {path} after {time.monotonic() - start:.0f} s.\n\n{_summary(results, suites)}")
    ours = [record for record in session.records if "fastopt" in record["name"] or record["name"].endswith("step")]
    return int(code or any(record.get("note", "").startswith("failed") for record in ours))


if __name__ == "__main__":
    sys.exit(main())
