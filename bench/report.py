"""Tables made from a run's results. They are Markdown, which suits both a terminal and the docs."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from bench.contenders import COMPILED, FUSED_FALLBACK, ITS_PYTHON, KERNELS, LEFT_OUT, REFERENCE, REPLAYED

Results = dict[str, Any]
OURS = (KERNELS, FUSED_FALLBACK, COMPILED, REFERENCE)  # `backend="auto"` takes the first of these that can run
NOT_MEASURED = "This run did not measure it."


def save(results: Results, path: Path) -> None:
    """Whole or not at all, with a line for each record."""
    parts = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in results.items() if key != "records"]
    records = ",\n".join(map(json.dumps, results["records"]))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text("{" + ",\n".join([*parts, f'"records": [\n{records}\n]']) + "}\n")
    partial.replace(path)


def table(header: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return NOT_MEASURED
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    lines = [[row[column] for column in used] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def megabytes(record: dict[str, Any]) -> str:
    return "" if record.get("peak_bytes") is None else f"{record['peak_bytes'] / 1e6:,.1f}"


def share_of_bandwidth(results: Results, record: dict[str, Any]) -> str:
    ms, moved = record.get("ms"), record.get("bytes_moved")
    return f"{moved / (ms / 1e3) / results['machine']['copy_bandwidth']:.0%}" if ms and moved else ""


def on_gpu(results: Results) -> bool:
    return results["machine"]["device"] == "cuda"


def is_mock(results: Results) -> bool:
    return "mock" in results["machine"]["name"].lower()


def machine(results: Results) -> str:
    facts = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    warning = " Tensors were tiny, so its times measure nothing." if facts.get("quick") else ""
    return f"{facts['name']}; {versions}. Copy bandwidth {facts['copy_bandwidth'] / 1e9:,.0f} GB/s, measured.{warning}"


def find(results: Results, suite: str, **wanted: Any) -> list[dict[str, Any]]:
    records = [record for record in results["records"] if record["suite"] == suite]
    return [record for record in records if all(record.get(key) == value for key, value in wanted.items())]


def costs(results: Results, suites: list[str]) -> str:
    """Every contender's cost, and its time over that of fastopt's fastest timed backend."""
    rows, previous = [], None
    for record in (record for suite in suites for record in find(results, suite)):
        same = find(results, record["suite"], workload=record["workload"], algorithm=record["algorithm"])
        ours = [each["ms"] for each in same if each["name"] in OURS and "ms" in each]
        ms = record.get("ms")
        rows.append(
            [
                record["workload"] if record["workload"] != previous else "",
                record["algorithm"],
                record["name"],
                figure(ms) or record.get("note", "needs a GPU"),
                figure(record.get("wall_ms")) if on_gpu(results) else "",
                f"{ms / min(ours):.2f}" if ms and ours else "",
                share_of_bandwidth(results, record),
                f"{record['launches']:,}" if "launches" in record else "",
                megabytes(record),
                f"{record['kept_bytes'] / record['parameters']:.2f}" if "kept_bytes" in record else "",
            ]
        )
        previous = record["workload"]
    time = "ms (CUDA events)" if on_gpu(results) else "ms (CPU)"
    header = ["workload", "algorithm", "implementation", time, "ms (wall)", "over fastopt", "of copy bandwidth"]
    return table([*header, "launches (count)", "peak extra MB", "bytes a parameter"], rows)


def losses(results: Results) -> str:
    """Every workload on which a peer is faster. A graph replay is compared only with another."""
    rows = []
    for suite in ("whole", "bfloat16", "muon", "step", "host", "8-bit", "size", "merge", "curvature"):
        races: dict[tuple, list[dict[str, Any]]] = {}
        for record in find(results, suite):
            if "ms" in record and not record["name"].endswith(ITS_PYTHON):  # which takes no step
                key = (record["workload"], record["algorithm"], record["name"].endswith(REPLAYED))
                races.setdefault(key, []).append(record)
        for (workload, algorithm, _), records in races.items():
            ours = [record["ms"] for record in records if record["name"].startswith("fastopt")]
            best = min(records, key=lambda record: record["ms"])
            if ours and best["ms"] < min(ours):
                rows.append([suite, workload, algorithm, best["name"], f"{min(ours) / best['ms']:.2f}"])
    return table(["suite", "workload", "algorithm", "faster peer", "fastopt's time over its"], rows) if rows else ""


def left_out(results: Results) -> str:
    """The contenders for which there was no time, by suite."""
    everyone = Counter(record["suite"] for record in results["records"])
    missing = Counter(record["suite"] for record in results["records"] if record.get("note") == LEFT_OUT)
    return ", ".join(f"{count} of {everyone[suite]} in {suite}" for suite, count in missing.items())


def checks(results: Results) -> str:
    rows = [[name, each["outcome"], f"{each['seconds']:.0f}"] for name, each in results.get("checks", {}).items()]
    return table(["check", "outcome", "seconds"], rows) if rows else ""


def first_steps(results: Results) -> str:
    if "first_step" not in results:
        return NOT_MEASURED
    cold, cached = results["first_step"]["cold"], results["first_step"]["cached"]
    rows = [[name, f"{cold[name]:.1f}", f"{cached[name]:.2f}"] for name in cold]
    return table(["first step, in this order", "seconds, cold", "seconds, cached"], rows)


def best_tunings(results: Results) -> str:
    timed = [record for record in find(results, "tune") if "ms" in record]
    workloads = dict.fromkeys(record["workload"] for record in timed)
    best = [min((r for r in timed if r["workload"] == name), key=lambda r: r["ms"]) for name in workloads]
    return table(["workload", "best", "ms"], [[r["workload"], r["name"], figure(r["ms"])] for r in best])
