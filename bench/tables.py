"""Results as tables for the terminal."""

import statistics
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from bench.results import Measurement, Report, Setting, by_setting, fastest, spread
from fedserve.errors import ConfigError


def _table(left: list[str], right: list[str]) -> Table:
    numbers = (Column(name, justify="right", no_wrap=True) for name in right)
    return Table(*left, *numbers, box=box.SIMPLE_HEAD, pad_edge=False)


def _milliseconds(seconds: Sequence[float], scaled: bool = False) -> str:
    return f"{'~' * scaled}{1e3 * statistics.median(seconds):,.2f}" if seconds else ""


def _spread(seconds: Sequence[float]) -> str:
    return f"{spread(seconds):.0%}" if len(seconds) > 1 else ""


def _megabytes(measurement: Measurement) -> str:
    return "" if measurement.extra_bytes is None else f"{measurement.extra_bytes / 1e6:,.0f}"


def _label(setting: Setting, report: Report) -> str:
    return f"{setting.case}, n = {setting.n:,}" + f", d = {setting.d:,}" * report.of_rounds


def _ratio(measurement: Measurement, base: Measurement | None) -> str:
    return f"{measurement.median / base.median:,.2f}" if base else ""


def _machine(report: Report) -> str:
    return "; ".join(f"{key}: {value}" for key, value in report.machine.items())


def _show_rounds(report: Report, console: Console) -> None:
    table = _table(["case", "form"], ["wall ms", "±", "server CPU ms", "±", "times", "peak MB"])
    timed = [each for each in report.measurements if each.phases]
    phases = _table(["case", "form"], [f"{phase} ms" for phase in timed[0].phases])
    for setting, group in by_setting(report.measurements).items():
        for each in group:
            names = _label(setting, report) if each is group[0] else "", each.form
            table.add_row(
                *names,
                *(_milliseconds(each.seconds), _spread(each.seconds)),
                *(_milliseconds(each.cpu_seconds), _spread(each.cpu_seconds)),
                str(len(each.seconds)),
                _megabytes(each),
                style="bold" if each.role == "fedserve" else None,
                end_section=each is group[-1],
            )
            if each.phases:
                phases.add_row(*names, *(_milliseconds([part]) for part in each.phases.values()))
    console.print(table, phases)
    console.print(f"{_machine(report)}\nPeak memory is the server's, above an idle one's.")


def _show_calls(report: Report, console: Console) -> None:
    table = _table(["case", "form"], ["ms", "±", "÷ floor", "÷ fedserve", "extra MB"])
    for setting, group in by_setting(report.measurements).items():
        ours, floor = fastest(group, "fedserve"), fastest(group, "floor")
        for each in group:
            table.add_row(
                _label(setting, report) if each is group[0] else "",
                each.form,
                _milliseconds(each.seconds, each.scaled),
                _spread(each.seconds),
                _ratio(each, floor),
                _ratio(each, ours),
                _megabytes(each),
                style="bold" if each is ours else None,
                end_section=each is group[-1],
            )
    console.print(table)
    sizes = sorted({each.setting.d for each in report.measurements})
    console.print(f"d = {', '.join(f'{d:,}' for d in sizes)}; {_machine(report)}")


def show_report(report: Report, console: Console) -> None:
    (_show_rounds if report.of_rounds else _show_calls)(report, console)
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


def _change(old: Sequence[float], new: Sequence[float]) -> list[str | Text]:
    change = statistics.median(new) / statistics.median(old) - 1
    noise = max(0.05, 2 * (spread(old) + spread(new)))
    clear = min(len(old), len(new)) > 1 and abs(change) > noise
    verdict = Text("slower", "red") if change > 0 else Text("faster", "green")
    return [_milliseconds(old), _milliseconds(new), f"{change:+.0%}", verdict if clear else ""]


def show_comparison(before: Report, after: Report, console: Console) -> None:
    earlier = {(each.setting, each.form): each for each in before.measurements}
    table = _table(["case", "form"], ["before, ms", "after, ms", "change", ""])
    for new in after.measurements:
        if old := earlier.get((new.setting, new.form)):
            label = Text(_label(new.setting, after))
            table.add_row(label, Text(new.form), *_change(old.seconds, new.seconds))
            if old.cpu_seconds and new.cpu_seconds:
                table.add_row("", "  server CPU", *_change(old.cpu_seconds, new.cpu_seconds))
    if not table.row_count:
        raise ConfigError("the two files share no case with the same sizes, threads and device")
    console.print(table)
    if before.machine != after.machine:
        console.print(f"Before: {_machine(before)}\nAfter: {_machine(after)}")
