"""Results as pictures."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from bench.results import Measurement, Report, Role, by_setting, fastest

_STYLES: dict[str, dict[str, Any]] = {
    "fedserve": {"color": "#d1495b", "linewidth": 2.5, "marker": "o"},
    "variant": {"color": "#d1495b", "linestyle": "none", "marker": "v"},
    "floor": {"color": "black", "linestyle": ":", "marker": "_"},
    "peer": {"linewidth": 1, "marker": "."},
}
_PEER_COLOURS = ["#00798c", "#edae49", "#66a182", "#8d6a9f", "#2e4057", "#9a8c7a"]
_BAR_COLOURS = {"fedserve": "#d1495b", "variant": "#e8a4ad", "floor": "#555555", "peer": "#00798c"}
_COSTS: dict[str, Callable[[Measurement], float]] = {
    "wall time, ms a round": lambda each: 1e3 * each.median,
    "server CPU, ms a round": lambda each: 1e3 * each.cpu,
    "peak memory above idle, MB": lambda each: (each.extra_bytes or 0) / 1e6,
}
_ACROSS = 3


def plot_report(report: Report, path: Path) -> None:
    figure = {"rounds": _rounds, "scale": _growth, "rules": _rules}.get(report.suite, _calls)(
        report
    )
    figure.suptitle(f"{report.machine['processor']}, {report.machine['back end']}", fontsize=10)
    figure.savefig(path, dpi=110)


def _calls(report: Report) -> Figure:
    """For each case, every form's time at each n."""
    cases: dict[str, dict[str, list[Measurement]]] = {}
    for each in report.measurements:
        cases.setdefault(each.setting.case, {}).setdefault(each.form, []).append(each)
    across = 2 if len(cases) == 4 else min(len(cases), _ACROSS)
    down = -(-len(cases) // across)
    figure = Figure(figsize=(4.4 * across, 4.0 * down + 0.3), layout="constrained")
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
        axes.legend(fontsize=7, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.2))
    return figure


def _rules(report: Report) -> Figure:
    """At the smallest n, each rule beside its fastest peer; and each target against its bound."""
    groups = by_setting(report.measurements)
    n = min(setting.n for setting in groups)
    groups = {setting: group for setting, group in groups.items() if setting.n == n}
    height = 0.27 * max(len(groups), len(report.targets)) + 1.5
    figure = Figure(figsize=(14, height), layout="constrained")
    times, targets = figure.subplots(1, 2)
    roles: tuple[Role, ...] = ("fedserve", "peer")
    for shift, role, label in zip((-0.2, 0.2), roles, ("fedserve", "fastest peer"), strict=True):
        best = [fastest(group, role) for group in groups.values()]
        widths = [1e3 * each.median if each else np.nan for each in best]
        times.barh(np.arange(len(best)) + shift, widths, 0.4, color=_BAR_COLOURS[role], label=label)
    times.set_yticks(range(len(groups)), [setting.case for setting in groups])
    times.set(xscale="log", xlabel=f"milliseconds for {n} updates")
    times.legend(fontsize=8)
    margins = [
        each.value / each.bound if each.relation == "at least" else each.bound / each.value
        for each in report.targets
    ]
    colours = [_BAR_COLOURS["fedserve" if each.met else "floor"] for each in report.targets]
    drawn = targets.barh([each.name for each in report.targets], margins, color=colours)
    labels = [f"{each.value:.2f} ({each.relation} {each.bound:g})" for each in report.targets]
    targets.bar_label(drawn, labels, fontsize=7, padding=2)
    targets.axvline(1, color="black", linestyle=":", linewidth=1)
    targets.set(xlabel="speed ÷ the target's", visible=bool(report.targets))
    targets.margins(x=0.35)
    for axes in (times, targets):
        axes.tick_params(labelsize=8)
        axes.invert_yaxis()
    return figure


def _rounds(report: Report) -> Figure:
    """For each model size, a bar for every server; and where fedserve's time goes."""
    sizes = sorted({each.setting.d for each in report.measurements})
    figure = Figure(figsize=(14, 3.8 * len(sizes) + 0.3), layout="constrained")
    for d, row in zip(sizes, figure.subplots(len(sizes), 4, squeeze=False), strict=True):
        groups = by_setting([each for each in report.measurements if each.setting.d == d])
        bars = [each for group in groups.values() for each in group]
        names = [f"{each.setting.case}: {each.form}" for each in bars]
        for axes, (title, value) in zip(row, _COSTS.items(), strict=False):
            colours = [_BAR_COLOURS[each.role] for each in bars]
            drawn = axes.barh(names, list(map(value, bars)), color=colours)
            axes.bar_label(drawn, fmt="{:,.0f}", fontsize=8, padding=2)
            axes.set_xlabel(title)
            axes.tick_params(labelleft=axes is row[0], labelsize=8)
            axes.margins(x=0.17, y=0.02)
        row[0].set_title(f"{bars[0].setting.n} clients, {d:,} parameters", loc="left", fontsize=10)
        ours = [each for each in bars if each.role == "fedserve"]
        start = np.zeros(len(ours))
        for phase, colour in zip(ours[0].phases, _PEER_COLOURS, strict=False):
            widths = [1e3 * each.phases[phase] for each in ours]
            cases = [each.setting.case for each in ours]
            row[3].barh(cases, widths, 0.5, left=start, label=phase, color=colour)
            start += widths
        row[3].set_xlabel("fedserve's own phases, ms")
        row[3].tick_params(labelsize=8)
        row[3].legend(fontsize=7, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
        for axes in row:
            axes.invert_yaxis()
    return figure


def _growth(report: Report) -> Figure:
    """For each case, how many times each cost grows from its small size to its large one."""
    series: dict[str, list[Measurement]] = {}
    for group in by_setting([each for each in report.measurements if each.cpu_seconds]).values():
        series.setdefault(group[0].setting.case, []).append(group[-1])
    pairs = {case: (each[len(each) // 2 - 1], each[-1]) for case, each in series.items()}
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes, places = figure.add_subplot(), np.arange(len(pairs))
    for shift, (title, value) in enumerate(_COSTS.items(), start=-1):
        growth = [value(large) / max(value(small), 1e-9) for small, large in pairs.values()]
        label, colour = title.partition(",")[0], _PEER_COLOURS[shift + 1]
        drawn = axes.bar(places + 0.27 * shift, growth, 0.27, label=label, color=colour)
        axes.bar_label(drawn, fmt="{:.1f}", fontsize=8)
    axes.axhline(10, color="black", linestyle=":", linewidth=1, label="the work")
    axes.set_xticks(places, list(pairs))
    axes.set_ylabel("growth at ten times the size")
    axes.margins(y=0.2)
    axes.legend(fontsize=8, ncols=4, loc="upper center")
    return figure
