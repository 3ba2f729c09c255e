"""Results as a picture: for each case, every form's time at each n."""

from pathlib import Path

from matplotlib.figure import Figure

from bench.results import Measurement, Report

_STYLES = {
    "fedserve": {"color": "#d1495b", "linewidth": 2.5, "marker": "o"},
    "variant": {"color": "#d1495b", "linestyle": "none", "marker": "v"},
    "floor": {"color": "black", "linestyle": ":", "marker": "_"},
    "peer": {"linewidth": 1, "marker": "."},
}
_PEER_COLOURS = ["#00798c", "#edae49", "#66a182", "#8d6a9f", "#2e4057", "#9a8c7a"]
_ACROSS = 3


def plot_report(report: Report, path: Path) -> None:
    cases: dict[str, dict[str, list[Measurement]]] = {}
    for each in report.measurements:
        cases.setdefault(each.setting.case, {}).setdefault(each.form, []).append(each)
    across = 2 if len(cases) == 4 else min(len(cases), _ACROSS)
    down = -(-len(cases) // across)
    figure = Figure(figsize=(4.4 * across, 3.6 * down + 0.3), layout="constrained")
    figure.suptitle(f"{report.machine['processor']}, {report.machine['back end']}", fontsize=10)
    for position, (case, forms) in enumerate(cases.items(), start=1):
        axes = figure.add_subplot(down, across, position, xscale="log", yscale="log")
        axes.set_prop_cycle(color=_PEER_COLOURS)
        for form, points in forms.items():
            label = form + " (scaled up)" * any(each.scaled for each in points)
            times = [1e3 * each.median for each in points]
            axes.plot([p.setting.n for p in points], times, label=label, **_STYLES[points[0].role])
        sizes = sorted({each.setting.n for points in forms.values() for each in points})
        axes.set_xticks(sizes, [f"{n:,}" for n in sizes])
        axes.set_xticks([], minor=True)
        axes.set(title=case, xlabel="updates", ylabel="milliseconds")
        axes.grid(alpha=0.2)
        axes.legend(fontsize=7, framealpha=0.6)
    figure.savefig(path, dpi=110)
