"""Results as tables for the terminal."""

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from bench.results import Measurement, Report, by_setting, fastest
from fedserve.errors import ConfigError


def _table(left: list[str], right: list[str]) -> Table:
    numbers = (Column(name, justify="right", no_wrap=True) for name in right)
    return Table(*left, *numbers, box=box.SIMPLE_HEAD, pad_edge=False)


def _milliseconds(measurement: Measurement) -> str:
    return f"{'~' * measurement.scaled}{1e3 * measurement.median:,.2f}"


def _spread(measurement: Measurement) -> str:
    return f"{measurement.spread:.0%}" if len(measurement.seconds) > 1 else ""


def _ratio(measurement: Measurement, base: Measurement | None) -> str:
    return f"{measurement.median / base.median:,.2f}" if base else ""


def _machine(report: Report) -> str:
    return "; ".join(f"{key}: {value}" for key, value in report.machine.items())


def show_report(report: Report, console: Console) -> None:
    table = _table(["case", "form"], ["ms", "±", "÷ floor", "÷ fedserve", "extra MB"])
    for setting, group in by_setting(report.measurements).items():
        ours, floor = fastest(group, "fedserve"), fastest(group, "floor")
        for each in group:
            table.add_row(
                f"{setting.case}, n = {setting.n:,}" if each is group[0] else "",
                each.form,
                _milliseconds(each),
                _spread(each),
                _ratio(each, floor),
                _ratio(each, ours),
                "" if each.extra_bytes is None else f"{each.extra_bytes / 1e6:,.0f}",
                style="bold" if each is ours else None,
                end_section=each is group[-1],
            )
    console.print(table)
    sizes = sorted({each.setting.d for each in report.measurements})
    console.print(f"d = {', '.join(f'{d:,}' for d in sizes)}; {_machine(report)}")
    console.print("Medians; ± is half the interquartile range.")
    if any(each.scaled for each in report.measurements):
        console.print("~ A slow peer, timed on fewer columns and scaled up.")
    for note in report.notes:
        console.print(note)

    if report.targets:
        targets = _table(["target"], ["measured", "bound", ""])
        for target in report.targets:
            targets.add_row(
                target.name,
                f"{target.value:,.2f}{target.unit}",
                f"{target.relation} {target.bound:g}{target.unit}",
                Text("met", "green") if target.met else Text("missed", "bold red"),
            )
        console.print(targets)


def show_comparison(before: Report, after: Report, console: Console) -> None:
    earlier = {(each.setting, each.form): each for each in before.measurements}
    table = _table(["case", "form"], ["before, ms", "after, ms", "change", ""])
    for new in after.measurements:
        if old := earlier.get((new.setting, new.form)):
            change = new.median / old.median - 1
            noise = max(0.05, 2 * (old.spread + new.spread))
            repeated = min(len(old.seconds), len(new.seconds)) > 1
            verdict = Text("slower", "red") if change > 0 else Text("faster", "green")
            table.add_row(
                Text(f"{new.setting.case}, n = {new.setting.n:,}"),
                Text(new.form),
                _milliseconds(old),
                _milliseconds(new),
                f"{change:+.0%}",
                verdict if repeated and abs(change) > noise else "",
            )
    if not table.row_count:
        raise ConfigError("the two files share no case with the same sizes, threads and device")
    console.print(table)
    if before.machine != after.machine:
        console.print(f"Before: {_machine(before)}\nAfter: {_machine(after)}")
