"""The docs' short tables, each of which answers one question from a run's results. The JSON has the rest."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from bench import models
from bench.contenders import (
    AVX2,
    BYTES_PER_ELEMENT,
    COMPILED,
    KERNELS,
    REFERENCE,
    REPLAYED,
    SEPARATE_CALLS,
    TORCH_MUON,
    WHOLE_STEPS,
    YARDSTICK,
    elements,
)
from bench.cpu_races import RACES
from bench.report import OURS, Results, figure, find, megabytes, on_gpu, share_of_bandwidth, table

Record = dict[str, Any]


def _unit(results: Results) -> str:
    return "ms" if on_gpu(results) else "CPU ms"


def _grouped(records: list[Record], *keys: str) -> dict[tuple, list[Record]]:
    groups: dict[tuple, list[Record]] = {}
    for record in records:
        groups.setdefault(tuple(map(record.get, keys)), []).append(record)
    return groups


def _races(results: Results, records: list[Record]) -> list[dict[str, str]]:
    """For each workload and algorithm, fastopt beside its fastest peer."""
    rows, unit = [], _unit(results)
    for (workload, algorithm), group in _grouped(records, "workload", "algorithm").items():
        named = {record["name"]: record for record in group}
        ours = next((named[name] for name in OURS if "ms" in named.get(name, {})), {})
        peers = [
            each for name, each in named.items() if "fastopt" not in name and REPLAYED not in name and "ms" in each
        ]
        peer = min(peers, key=lambda record: record["ms"], default={})
        if "ms" in ours:
            row = {"workload": workload, "optimizer": algorithm, f"fastopt, {unit}": figure(ours["ms"])}
            if ours["name"] != REFERENCE:
                row["reference, ms"] = figure(named.get(REFERENCE, {}).get("ms"))
            row |= {"fastest peer": peer.get("name", "none"), f"peer, {unit}": figure(peer.get("ms"))}
            row |= {"fastopt, extra MB": megabytes(ours), "peer, extra MB": megabytes(peer)}
            row["of copy bandwidth"] = share_of_bandwidth(results, named.get(KERNELS + REPLAYED, ours))
            rows.append(row | {"kernel launches (count)": str(named.get(KERNELS, {}).get("launches", ""))})
    return rows


def _table(rows: list[dict[str, str]], without: tuple[str, ...] = ()) -> str:
    header = list(dict.fromkeys(key for row in rows for key in row if key not in without))
    return table(header, [[row.get(key, "") for key in header] for row in rows])


def headline(results: Results) -> str:
    """A step's counts beside those of the peer with the fewest launches, and its time beside the fastest peer's."""
    records = [each for suite in ("whole", "step") for each in find(results, suite, workload="ResNet-50, float32")]
    ours = {name: sizes[0] for name, sizes in BYTES_PER_ELEMENT.items()}
    ours |= {name: moved for name, (_, moved) in WHOLE_STEPS.items()}
    rows, unit, size = [], _unit(results), elements(models.resnet50())
    for race in sorted(_races(results, records), key=itemgetter("optimizer")):
        step = race["optimizer"]
        peers = [each for each in records if each["algorithm"] == step and "fastopt" not in each["name"]]
        peer = min((each for each in peers if "operand_bytes" in each), key=itemgetter("launches"), default=None)
        if peer is not None and step in ours:
            times = f"{unit}, kernels" if on_gpu(results) else unit
            row = {"step": step, "peer": peer["name"]}
            row["bytes an element"] = f"{ours[step]} vs {peer['operand_bytes'] / size:.0f}"
            row["launches"] = f"{race['kernel launches (count)']} vs {peer['launches']}"
            row[f"{times} vs fastest peer"] = f"{race[f'fastopt, {unit}']} vs {race[f'peer, {unit}']}"
            rows.append(row)
    return _table(rows)


def overview(results: Results) -> str:
    records = [record for suite in ("step", "whole", "bfloat16", "merge") for record in find(results, suite)]
    return _table(_races(results, records), without=("fastopt, extra MB", "peer, extra MB"))


def _beyond_the_compiled_steps(results: Results, suite: str) -> str:
    """Without the rows that `compiled_steps` has, so that each figure stands once."""
    key = itemgetter("workload", "algorithm")
    shown = {key(ours) for race in RACES for ours, _ in race.records(results, COMPILED)}
    rows = _races(results, [record for record in find(results, suite) if key(record) not in shown])
    return _table(
        rows, without=tuple(name for name in (rows[0] if rows else ()) if not any(row.get(name) for row in rows))
    )


def steps(results: Results) -> str:
    return _beyond_the_compiled_steps(results, "step")


def whole_steps(results: Results) -> str:
    rows = [
        {"workload": record["workload"], "step": record["algorithm"], "how": record["name"]}
        | {_unit(results): figure(record.get("ms")), "launches (count)": str(record.get("launches", ""))}
        for record in find(results, "whole")
        if record["name"] in (KERNELS, SEPARATE_CALLS, KERNELS + REPLAYED, SEPARATE_CALLS + REPLAYED)
        and (on_gpu(results) or "one element" in record["workload"])
    ]
    return _table(rows)


def compiled_steps(results: Results) -> str:
    """Each cell has a figure for each of the race's workloads."""

    def each(pairs: list[tuple[Record, Record]], text: Callable[[Record, Record], str]) -> str:
        return " / ".join(text(*pair) for pair in pairs)

    def ratio(ours: Record, peer: Record) -> str:
        return f"{ours['ms'] / peer['ms']:.2f}"

    rows = []
    for race in RACES:
        compiled, avx2, uncompiled = (list(race.records(results, name)) for name in (COMPILED, AVX2, REFERENCE))
        if compiled:
            row = {"step": race.label, "peer": race.peer or "the fastest"}
            row |= {"CPU ms": each(compiled, lambda ours, _: figure(ours["ms"]))}
            row |= {"over the peer's": each(compiled, ratio), "with AVX2": each(avx2, ratio)}
            row |= {"uncompiled": each(uncompiled, lambda ours, peer: f"{ours['ms'] / peer['ms']:.1f}")}
            rows.append(row | {"of copy bandwidth": each(compiled, lambda ours, _: share_of_bandwidth(results, ours))})
    return _table(rows)


def muon_counts(results: Results) -> str:
    rows = []
    for model, costs in results.get("muon_counts", {}).items():
        ours, theirs = costs[KERNELS], costs[TORCH_MUON]
        row = {"matrices of": model, "launches": f"{ours['launches']:,}", "PyTorch's": f"{theirs['launches']:,}"}
        row["arithmetic, over PyTorch's"] = f"{ours['operations'] / theirs['operations']:.2f}"
        rows.append(
            row | {"extra MB": figure(ours["extra_bytes"] / 1e6), "PyTorch's MB": figure(theirs["extra_bytes"] / 1e6)}
        )
    return _table(rows)


def merges(results: Results) -> str:
    return _beyond_the_compiled_steps(results, "merge")


def state_sizes(results: Results) -> str:
    """Of AdamW and LAMB, which have peers."""
    rows = [
        {"optimizer": record["algorithm"], "implementation": record["name"]}
        | {"bytes a parameter": f"{record['kept_bytes'] / record['parameters']:.2f}"}
        | {_unit(results): figure(record["ms"])}
        for family in ("AdamW", "LAMB")
        for record in find(results, "8-bit")
        if record["algorithm"].startswith(family) and {"ms", "kept_bytes"} <= record.keys()
    ]
    return _table(rows)


def host_times(results: Results) -> str:
    """A column for each contender, and a table for the steps and one for the merges."""

    def label(record: Record) -> str:
        return record["algorithm"] if record["name"] == KERNELS else f"{record['algorithm']} of {record['name']}"

    rows = [
        {"ms on the host": workload} | {label(record): figure(record.get("ms")) for record in group}
        for (workload,), group in _grouped(find(results, "host"), "workload").items()
    ]
    kinds = [[row for row in rows if ("GradVac" in row) == is_merge] for is_merge in (False, True)]
    return "\n\n".join(map(_table, kinds))


def curvature_steps(results: Results) -> str:
    """With a first-order step in each row, to compare with."""
    baseline = next(iter(find(results, "curvature", name=YARDSTICK)), {})
    rows = [
        {_unit(results): kind}
        | {record["name"]: figure(record.get("ms")) for record in group}
        | {"fused AdamW": figure(baseline.get("ms"))}
        for (kind,), group in _grouped(find(results, "curvature"), "algorithm").items()
        if kind != "AdamW"
    ]
    return _table(rows)


def time_and_memory(results: Results, suite: str) -> str:
    rows = [
        {"workload": record["workload"], "method": record["algorithm"], "how": record["name"]}
        | {_unit(results): figure(record.get("ms")), "extra MB": megabytes(record)}
        for record in find(results, suite)
    ]
    return _table(rows)
