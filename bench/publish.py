"""Writing a results file into the docs: the tables between `<!-- bench: NAME -->` marks, and the plots."""

import re
from pathlib import Path

from bench import report

ROOT = Path(__file__).parent.parent
PAGES = (ROOT / "README.md", ROOT / "docs" / "performance.md")
_BLOCK = re.compile(r"(<!-- bench: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_TABLES = {
    "machine": report.machine,
    "headline": report.headline,
    "targets": report.targets,
    "first step": report.first_steps,
}


def filled(page: str, results: report.Results) -> str:
    def block(match: re.Match) -> str:
        name = match[2]
        body = _TABLES[name](results) if name in _TABLES else report.costs(results, [name])
        return f"{match[1]}{body}\n{match[3]}"

    return _BLOCK.sub(block, page)


def _plot(records: list[dict], key: str, labels: tuple[str, str, str], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    colours = {"LAMB": "tab:blue", "RAdam": "tab:orange", "RangerLars": "tab:green", "AdamW": "tab:gray"}
    for algorithm, name in dict.fromkeys((r["algorithm"], r["name"]) for r in records if "ms" in r):
        points = [(r[key], r["ms"]) for r in records if (r["algorithm"], r["name"]) == (algorithm, name)]
        style = "o-" if "fastopt" in name else "s--"
        axes.loglog(*zip(*points), style, color=colours[algorithm], label=f"{algorithm}, {name}")
    axes.set(title=labels[0], xlabel=labels[1], ylabel=labels[2])
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def publish(results: report.Results) -> None:
    for page in PAGES:
        page.write_text(filled(page.read_text(), results))
    images, name = ROOT / "docs" / "images", results["machine"]["name"]
    images.mkdir(exist_ok=True)
    host = "Step on one-element tensors" if report.on_gpu(results) else "Host time, with launches doing nothing"
    labels = (f"{host}\n{name}", "tensors", "ms per step (measured)")
    _plot(report.find(results, "host", layerwise=False), "tensors", labels, images / "tensors.png")
    labels = (f"Step time on 161 tensors\n{name}", "elements", "ms per step (measured)")
    _plot(report.find(results, "size"), "elements", labels, images / "size.png")
