"""Shows a simulation's progress and outcome."""

import json
import logging
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fedserve_lab.result import RESULT_FILE, RoundResult, SimulationResult
from fedserve_lab.settings import Settings
from fedserve_lab.simulation import simulate

CONTROL_FOLDER = "control"


def simulate_with_progress(
    settings: Settings, out: Path, workers: int | None, log_every: int | None = None
) -> SimulationResult:
    """Draws a bar on a terminal. Elsewhere it is quiet, or prints every `log_every`th round."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description:<9}", markup=False),
        BarColumn(20),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[news]}", markup=False),
    )
    bar = Progress(*columns, console=console, refresh_per_second=4, disable=not console.is_terminal)
    row = bar.add_task(settings.rule, total=settings.rounds, news="starting the clients")

    def show(result: RoundResult, total: int) -> None:
        news = _news(result)
        bar.update(row, completed=result.record.number, total=total, news=news)
        if bar.disable and log_every and result.record.number % log_every == 0:
            print(f"{settings.rule} {result.record.number}/{total}: {news}", file=sys.stderr)

    with _as_command(), nullcontext() if bar.disable else bar:
        return simulate(settings, out, workers, show)


@contextmanager
def _as_command() -> Iterator[None]:
    """Cleans up after SIGTERM as after Ctrl-C, and leaves refusals to result.json."""
    log = logging.getLogger("fedserve")
    level, handler = log.level, signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        log.setLevel(level)
        signal.signal(signal.SIGTERM, handler)


def _news(result: RoundResult) -> str:
    record = result.record
    parts = [] if result.accuracy is None else [f"accuracy {result.accuracy:.1%}"]
    if result.attackers:
        parts.append(f"{len(result.attackers)} attacking")
    if record.status != "committed":
        parts.append(record.status)
    elif record.chosen != record.rule:
        parts.append(f"chose {record.chosen}")
    return ", ".join(parts)


def choices(result: SimulationResult) -> str:
    """How often each rule's update was applied, and how often none."""
    counts = Counter(
        row.record.chosen if row.record.status == "committed" else row.record.status
        for row in result.rounds
    )
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


def figures(result: SimulationResult, out: Path) -> dict[str, Any]:
    return {
        **result.model_dump(
            mode="json", include={"final_accuracy", "backdoor_accuracy", "seconds"}
        ),
        **result.model_dump(include={"epsilon", "noise"}, exclude_none=True),
        "result": str(out / RESULT_FILE),
    }


def print_summary(
    result: SimulationResult, out: Path, as_json: bool, control: SimulationResult | None
) -> None:
    records = [row.record for row in result.rounds]
    if troubled := [record for record in records if record.alert or record.status != "committed"]:
        last = troubled[-1]
        print(
            f"{len(troubled)} of {len(records)} rounds were abandoned or raised an alert; "
            f"round {last.number}: {last.alert or last.reason}",
            file=sys.stderr,
        )
    if as_json:
        beside = {"control": figures(control, out / CONTROL_FOLDER)} if control else {}
        print(json.dumps(figures(result, out) | beside))
        return
    for key in ("final_accuracy", "backdoor_accuracy"):
        if (value := getattr(result, key)) is not None:
            beside_it = f"; with no attacker {getattr(control, key):.2%}" if control else ""
            print(f"{key.replace('_', ' '):<19}{value:.2%}{beside_it}")
    if result.epsilon is not None:
        print(
            f"epsilon            {result.epsilon:.4g}, but the noise is seeded: this is not private"
        )
    print(f"rounds             {choices(result)}; {result.seconds['total']:.1f} s")
    print(f"result             {out / RESULT_FILE}")
