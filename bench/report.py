"""Tables made from a run's results. They are Markdown, so that the terminal and the docs show the same."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from bench.workloads import KERNELS, REFERENCE, YARDSTICK

Results = dict[str, Any]


def table(header: list[str], rows: list[list[str]]) -> str:
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    lines = [[row[column] for column in used] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def on_gpu(results: Results) -> bool:
    return results["machine"]["device"] == "cuda"


def machine(results: Results) -> str:
    facts = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    return f"{facts['name']}; {versions}. Copy bandwidth {facts['copy_bandwidth'] / 1e9:,.0f} GB/s, measured."


def find(results: Results, suite: str, **wanted: Any) -> list[dict[str, Any]]:
    records = [record for record in results["records"] if record["suite"] == suite]
    return [record for record in records if all(record.get(key) == value for key, value in wanted.items())]


def costs(results: Results, suites: list[str]) -> str:
    """Every contender's cost, and its time over that of fastopt's fastest timed backend."""
    rows, previous = [], None
    for record in (record for suite in suites for record in find(results, suite)):
        same = find(results, record["suite"], workload=record["workload"], algorithm=record["algorithm"])
        ours = [each["ms"] for each in same if each["name"] in (KERNELS, REFERENCE) and "ms" in each]
        ms, moved, peak = record.get("ms"), record.get("bytes_moved"), record.get("peak_bytes")
        rows.append(
            [
                record["workload"] if record["workload"] != previous else "",
                record["algorithm"],
                record["name"],
                _figure(ms) or record.get("note", "needs a GPU"),
                _figure(record.get("wall_ms")) if on_gpu(results) else "",
                f"{ms / min(ours):.2f}" if ms and ours else "",
                f"{moved / (ms / 1e3) / results['machine']['copy_bandwidth']:.0%}" if ms and moved else "",
                f"{record['launches']:,}" if "launches" in record else "",
                "" if peak is None else f"{peak / 1e6:,.1f}",
            ]
        )
        previous = record["workload"]
    time = "ms (CUDA events)" if on_gpu(results) else "ms (CPU)"
    header = ["workload", "algorithm", "implementation", time, "ms (wall)", "over fastopt", "of copy bandwidth"]
    return table([*header, "launches (count)", "peak extra MB"], rows)


def _best(results: Results, suite: str, workload: str, algorithm: str, *prefixes: str) -> float | None:
    records = find(results, suite, workload=workload, algorithm=algorithm)
    return min((r["ms"] for r in records if "ms" in r and r["name"].startswith(prefixes)), default=None)


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def _ratios(results: Results) -> Iterator[tuple[str, float | None, float, bool]]:
    """Each target's name, measured ratio and bound, and whether that is an upper bound."""
    algorithms, resnet, gpt2 = ("LAMB", "RAdam", "RangerLars"), "ResNet-50, float32", "GPT-2, float32"
    for groups, bound in (("one group", 0.75), ("a group each", 0.5)):
        for workload in (f"161 tensors, {groups}", f"1,610 tensors, {groups}"):
            slowest = max(_best(results, "host", workload, name, KERNELS) or 0 for name in algorithms)
            ratio = _ratio(slowest, _best(results, "host", workload, "AdamW", YARDSTICK))
            yield (f"Host time of the slowest first-order step over fused AdamW's; {workload}", ratio, bound, True)
    merging = (_best(results, "host", "161 tensors, 4 tasks", "GradVac", name) for name in (KERNELS, "TorchJD"))
    yield "Host time of `merge()` over TorchJD's; 161 tensors, 4 tasks", _ratio(*merging), 0.5, True

    if not on_gpu(results):
        lamb, radam, ranger = (_best(results, "step", resnet, name, REFERENCE) for name in algorithms)
        timm, torch = (_best(results, "step", resnet, "LAMB", "timm"), _best(results, "step", resnet, "RAdam", "torch"))
        yield "CPU step of LAMB over timm's faster path; ResNet-50", _ratio(lamb, timm), 0.85, True
        yield "CPU step of RAdam over `torch.optim`'s faster path; ResNet-50", _ratio(radam, torch), 0.7, True
        yield "CPU step of RangerLars over LAMB's; ResNet-50", _ratio(ranger, lamb), 1.15, True

    for suite, what, filters in (("host", "tensors", {"layerwise": False}), ("size", "elements", {})):
        series = [
            [r for r in find(results, suite, algorithm=a, **filters) if "fastopt" in r["name"]] for a in algorithms
        ]
        for key, cost in (("ms", "Time"), ("peak_bytes", "Extra memory")):
            growth = [_ratio(b.get(key), a.get(key)) or 0 for each in series for a, b in pairwise(each)]
            yield f"{cost} at ten times the {what}, at worst", max(growth, default=0) or None, 12, True

    times = {record["name"].split()[0]: record.get("ms") for record in find(results, "training")}
    if times and all(times.values()):
        mean = 0.9 * times["plain"] + 0.09 * times["capturing"] + 0.01 * times["inverting"]
        yield ("K-FAC's mean training step over SGD's; intervals 10 and 100", mean / times["torch.optim"], 1.6, True)

    if on_gpu(results):
        for record in find(results, "step", workload=gpt2, name=KERNELS):
            name, ms = record["algorithm"], record.get("ms")
            share = ms and record["bytes_moved"] / (ms / 1e3) / results["machine"]["copy_bandwidth"]
            yield f"{name}'s share of copy bandwidth; GPT-2", share, 0.9, False
            peer = _best(results, "step", gpt2, name, "timm", "torch", "optimi", "DeepSpeed")
            yield f"{name}'s speed over the fastest peer but apex; GPT-2", _ratio(peer, ms), 1, False
        apex = (_best(results, "step", gpt2, "LAMB", name) for name in ("apex", KERNELS))
        yield "LAMB's speed over apex's; GPT-2", _ratio(*apex), 1.2, False


def targets(results: Results) -> str:
    rows = [
        [name, f"{ratio:.2f}", f"{'≤' if upper else '≥'} {bound}", "met" if (ratio <= bound) == upper else "missed"]
        for name, ratio, bound, upper in _ratios(results)
        if ratio is not None
    ]
    return table(["ratio of medians", "measured", "target", "verdict"], rows) if rows else ""


def first_steps(results: Results) -> str:
    cold, cached = results["first_step"]["cold"], results["first_step"]["cached"]
    rows = [[name, f"{cold[name]:.1f}", f"{cached[name]:.2f}"] for name in cold]
    return table(["first step, in this order", "seconds, cold", "seconds, cached"], rows)


def best_tunings(results: Results) -> str:
    timed = [record for record in find(results, "tune") if "ms" in record]
    workloads = dict.fromkeys(record["workload"] for record in timed)
    best = [min((r for r in timed if r["workload"] == name), key=lambda r: r["ms"]) for name in workloads]
    return table(["workload", "best", "ms"], [[r["workload"], r["name"], _figure(r["ms"])] for r in best])


def headline(results: Results) -> str:
    """For the README: fastopt beside its fastest peer, on ResNet-50."""
    rows, ours = [], KERNELS if on_gpu(results) else REFERENCE
    cases = [("step", "ResNet-50, float32", name) for name in ("LAMB", "RAdam", "RangerLars")]
    for suite, workload, algorithm in [*cases, ("merge", "ResNet-50, 4 tasks", "GradVac")]:
        records = {r["name"]: r for r in find(results, suite, workload=workload, algorithm=algorithm)}
        peers = [r for name, r in records.items() if "fastopt" not in name and "ms" in r]
        peer = min(peers, key=lambda record: record["ms"], default={})
        label = f"{algorithm}, 4 tasks" if suite == "merge" else algorithm
        own = [str(records[KERNELS]["launches"]), _figure(records[ours]["ms"])]
        rows.append([label, *own, peer.get("name", "none"), _figure(peer.get("ms"))])
    unit = "ms" if on_gpu(results) else "CPU ms"
    return table(["on ResNet-50", "kernel launches (count)", f"fastopt, {unit}", "fastest peer", f"peer, {unit}"], rows)
