"""The project's targets, and whether a run meets them in every one of its rounds."""

from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

from bench.contenders import (
    ALGORITHMS,
    COMPILED,
    FUSED_FALLBACK,
    ITS_PYTHON,
    KERNELS,
    ONE_GROUP,
    REFERENCE,
    REPLAYED,
    SECOND_ORDER,
    SEPARATE_CALLS,
    STEP_KINDS,
    TORCH_MUON,
    WHOLE_STEPS,
    YARDSTICK,
)
from bench.cpu_races import RACES
from bench.report import Results, find, on_gpu, table
from bench.timing import ROUNDS


class Target(NamedTuple):
    name: str
    ratio: float | None  # None where the run lacks one of its sides
    bound: float
    is_upper: bool = True

    @property
    def is_met(self) -> bool:
        return self.ratio <= self.bound if self.is_upper else self.ratio >= self.bound


def _ms(results: Results, suite: str, workload: str, algorithm: str, *names: str) -> float | None:
    """The time of the fastest of those contenders."""
    records = find(results, suite, workload=workload, algorithm=algorithm)
    return min((record["ms"] for record in records if "ms" in record and record["name"] in names), default=None)


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def _on_the_host(results: Results) -> Iterator[Target]:
    for workload in (f"161 tensors, {ONE_GROUP}", f"1,610 tensors, {ONE_GROUP}"):
        times = [_ms(results, "host", workload, "AdamW", name) for name in (KERNELS, YARDSTICK + ITS_PYTHON)]
        yield Target(f"AdamW's host time over the Python of PyTorch's fused one; {workload}", _ratio(*times), 1)
    for workload in dict.fromkeys(record["workload"] for record in find(results, "host", name=YARDSTICK)):
        times = [_ms(results, "host", workload, name, KERNELS) for name in ALGORITHMS]
        ratio = _ratio(max(filter(None, times), default=None), _ms(results, "host", workload, "AdamW", YARDSTICK))
        yield Target(f"The slowest class's host time over that whole call; {workload}", ratio, 1)
    for step in WHOLE_STEPS:
        times = [_ms(results, "whole", "161 tensors of one element", step, name) for name in (KERNELS, SEPARATE_CALLS)]
        yield Target(f"Host time over {SEPARATE_CALLS}'; {step}", _ratio(*times), 0.5)
    merging = (_ms(results, "host", "161 tensors, 4 tasks", "GradVac", name) for name in (KERNELS, "TorchJD"))
    yield Target("Host time of `merge()` over TorchJD's; 161 tensors, 4 tasks", _ratio(*merging), 0.75)


def _on_a_cpu(results: Results) -> Iterator[Target]:
    for model, bound in (("ResNet-50", 1.15), ("GPT-2", 1.15), ("LoRA", 1.3)):
        times = [_ms(results, "step", f"{model}, float32", "AdamW", name) for name in (FUSED_FALLBACK, YARDSTICK)]
        yield Target(f"CPU step of AdamW over PyTorch's fused one; {model}", _ratio(*times), bound)
    for race in RACES:
        for ours, peer in race.records(results, COMPILED):
            name = f"{race.label}, over {race.peer or 'the fastest peer'}; {ours['workload']}"
            yield Target(name, ours["ms"] / peer["ms"], race.bound)
    times = [_ms(results, "step", "ResNet-50, float32", name, COMPILED) for name in ("RangerLars", "LAMB")]
    yield Target("CPU step of RangerLars over LAMB's; ResNet-50", _ratio(*times), 1.15)


def _growth(results: Results) -> Iterator[Target]:
    for suite, what, filters in (("host", "tensors", {"change": ONE_GROUP}), ("size", "elements", {})):
        series = [
            [r for r in find(results, suite, algorithm=a, **filters) if "fastopt" in r["name"]] for a in ALGORITHMS
        ]
        for key, cost in (("ms", "Time"), ("peak_bytes", "Extra memory")):
            growth = [_ratio(b.get(key), a.get(key)) for each in series for a, b in pairwise(each)]
            yield Target(f"{cost} at ten times the {what}, at worst", max(filter(None, growth), default=None), 12)


def _sparse_growth(results: Results) -> Iterator[Target]:
    for smaller, larger in pairwise(find(results, "sparse", name=REFERENCE)):
        for key, cost in (("ms", "Time"), ("peak_bytes", "Extra memory")):
            ratio = _ratio(larger.get(key), smaller.get(key))
            yield Target(f"{cost} of a sparse MetaBalance merge at ten times the rows", ratio, 1.5)


def _second_order(results: Results) -> Iterator[Target]:
    for kind in STEP_KINDS:
        own = {record["name"]: record.get("ms") for record in find(results, "curvature", algorithm=kind)}
        yield Target(f"SecondOrderOptimizer's {kind} over ASDL's", _ratio(own.get(SECOND_ORDER), own.get("ASDL")), 1.1)
    times = {record["name"].split()[0]: record.get("ms") for record in find(results, "training")}
    if len(times) == 4 and all(times.values()):
        mean = 0.9 * times["plain"] + 0.09 * times["capturing"] + 0.01 * times["inverting"]
        yield Target(
            "SecondOrderOptimizer's mean training step over SGD's; intervals 10 and 100",
            mean / times["torch.optim"],
            1.6,
        )


def _on_a_gpu(results: Results) -> Iterator[Target]:
    for workload in ("GPT-2, float32", "GPT-2, bfloat16"):
        for record in find(results, "step", workload=workload, name=KERNELS + REPLAYED):
            speed = _ratio(record.get("bytes_moved"), record.get("ms", 0) / 1e3)
            share = _ratio(speed, results["machine"]["copy_bandwidth"])
            yield Target(f"{record['algorithm']}'s share of copy bandwidth, replayed; {workload}", share, 0.9, False)

    def speed_up(algorithm: str, ours: str, *peers: str) -> float | None:
        return _ratio(*(_ms(results, "step", "GPT-2, float32", algorithm, *names) for names in (peers, [ours])))

    for suffix in ("", REPLAYED):
        ratio = speed_up("AdamW", KERNELS + suffix, YARDSTICK + suffix)
        yield Target(f"AdamW's speed over PyTorch's fused one{suffix}; GPT-2, float32", ratio, 1, False)
        for step, bound in zip(WHOLE_STEPS, (1.2, 1.25)):
            times = [_ms(results, "whole", "GPT-2, float32", step, name + suffix) for name in (SEPARATE_CALLS, KERNELS)]
            yield Target(f"Speed over {SEPARATE_CALLS}'{suffix}; {step}", _ratio(*times), bound, False)
    yield Target("LAMB's speed over apex's; GPT-2, float32", speed_up("LAMB", KERNELS, "apex"), 1.2, False)
    for model, suffix in product(("GPT-2", "Llama-3.2-1B"), ("", REPLAYED)):
        workload = f"{model}'s matrices, float32"
        times = [_ms(results, "muon", workload, "Muon", name + suffix) for name in (TORCH_MUON, KERNELS)]
        yield Target(f"Muon's speed over PyTorch's{suffix}; {workload}", _ratio(*times), 1.5, False)
    names = {record["name"] for record in find(results, "step")}
    peers = [name for name in names if "fastopt" not in name and REPLAYED not in name]
    for name in ALGORITHMS:
        yield Target(f"{name}'s speed over the fastest peer; GPT-2, float32", speed_up(name, KERNELS, *peers), 1, False)


def _targets(results: Results) -> list[Target]:
    kinds = (_on_the_host, _on_a_gpu if on_gpu(results) else _on_a_cpu, _growth, _sparse_growth, _second_order)
    return [target for kind in kinds for target in kind(results) if target.ratio is not None]


def _round(results: Results, index: int) -> Results:
    """The results as one round alone gave them. A contender with fewer rounds lends its last."""
    records = [
        record | {"ms": each[min(index, len(each) - 1)]} if (each := record.get("ms_by_round")) else record
        for record in results["records"]
    ]
    return results | {"records": records}


def verdicts(results: Results) -> str:
    rows = []
    for whole, *rounds in zip(_targets(results), *(_targets(_round(results, index)) for index in range(ROUNDS))):
        ratios = [each.ratio for each in rounds]
        verdict = (
            "missed" if not whole.is_met else "met" if all(each.is_met for each in rounds) else "not in every round"
        )
        bound = f"{'≤' if whole.is_upper else '≥'} {whole.bound}"
        rows.append([whole.name, f"{whole.ratio:.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}", bound, verdict])
    return table(["ratio of medians", "measured", "by round", "target", "verdict"], rows)
