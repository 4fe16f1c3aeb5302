"""Writing a results file into the docs: the tables between `<!-- bench: NAME -->` marks, and the plots."""

import re
import sys
from pathlib import Path

from bench import digests, report
from bench.contenders import ONE_GROUP

ROOT = Path(__file__).parent.parent
PAGES = (ROOT / "README.md", ROOT / "docs" / "performance.md")
_BLOCK = re.compile(r"(<!-- bench: ([\w -]+?) -->\n).*?(<!-- end -->)", re.DOTALL)
_TABLES = {
    "machine": report.machine,
    "headline": digests.headline,
    "steps": digests.steps,
    "whole steps": digests.whole_steps,
    "compiled steps": digests.compiled_steps,
    "muon counts": digests.muon_counts,
    "merges": digests.merges,
    "state sizes": digests.state_sizes,
    "host times": digests.host_times,
    "curvature steps": digests.curvature_steps,
    "checks": report.checks,
    "first step": report.first_steps,
}


def filled(page: str, results: report.Results) -> str:
    def block(match: re.Match) -> str:
        name = match[2]
        body = _TABLES[name](results) if name in _TABLES else digests.time_and_memory(results, name)
        return match[1] + (f"{body}\n" if body else "") + match[3]

    return _BLOCK.sub(block, page)


def _plot(records: list[dict], key: str, labels: tuple[str, str, str], path: Path) -> None:
    from matplotlib.figure import Figure

    if not any("ms" in record for record in records):
        return  # the last plot stays, and its title names its machine
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    colours = {"LAMB": "tab:blue", "RAdam": "tab:orange", "RangerLars": "tab:green", "AdamW": "tab:red"}
    for algorithm, name in dict.fromkeys((r["algorithm"], r["name"]) for r in records if "ms" in r):
        points = [(r[key], r["ms"]) for r in records if (r["algorithm"], r["name"]) == (algorithm, name) and "ms" in r]
        style = "o-" if "fastopt" in name else "s--"
        axes.loglog(*zip(*points), style, color=colours.get(algorithm), label=f"{algorithm}, {name}")
    axes.set(title=labels[0], xlabel=labels[1], ylabel=labels[2])
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def publish(results: report.Results) -> int:
    """Returns an exit status. What a run that was cut short lacks is shown as not measured."""
    if report.is_mock(results):
        print("These results are from a mock GPU, whose times mean nothing. Nothing was published.", file=sys.stderr)
        return 1
    report.save(results, ROOT / "docs" / "results.json")
    for page in PAGES:
        page.write_text(filled(page.read_text(), results))
    images, name = ROOT / "docs" / "images", results["machine"]["name"]
    images.mkdir(exist_ok=True)
    host = "Step on one-element tensors" if report.on_gpu(results) else "Host time, with launches doing nothing"
    labels = (f"{host}\n{name}", "tensors", "ms per step (measured)")
    _plot(report.find(results, "host", change=ONE_GROUP), "tensors", labels, images / "tensors.png")
    labels = (f"Step time on 161 tensors\n{name}", "elements", "ms per step (measured)")
    _plot(report.find(results, "size"), "elements", labels, images / "size.png")
    return 0
