"""What `fedserve study` prints."""

from collections import Counter
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from fedserve.names import one_line
from fedserve_lab.provenance import mixture, this_fedserve
from fedserve_lab.study.executors import Executor
from fedserve_lab.study.plan import Study
from fedserve_lab.study.runner import Backlog
from fedserve_lab.study.store import Store


def _console() -> Console:
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def count(study: Study, path: Path, store: Store | None) -> None:
    console = _console()
    console.print(f"{one_line(study.title)} ({path})")
    for setup, runs in Counter(run.setup for run in study.runs).items():
        console.print(f"{runs:>7}  {one_line(setup)}")
    asked = [run for run in study.runs if not run.is_added_baseline]
    configurations = len({(run.setup, run.failure, run.rule) for run in asked})
    console.print(
        f"{len(study.runs)} runs: {len(asked)} of {configurations} configurations, "
        f"and {len(study.runs) - len(asked)} added as baselines"
    )
    if store:
        console.print(_state(study, Backlog(study.runs, store)))


def run(study: Study, store: Store, executor: Executor) -> int:
    """Returns how many runs failed."""
    console, backlog = _console(), Backlog(study.runs, store)
    console.print(f"{one_line(study.title)}: {_state(study, backlog)}")
    total, failed = len(study.runs), 0
    kept = total - len(backlog.runs)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
    )
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(
            _left(backlog.seconds_left(executor.slots)), total=total, completed=kept
        )
        for done, step in enumerate(backlog.work(executor), start=kept + 1):
            left = _left(step.seconds_left) if done < total else "done"
            if step.final_accuracy is None:
                failed += 1
                outcome = f"FAILED: {store.error(step.run)}"
            else:
                outcome = f"{step.final_accuracy:.1%}"
            console.print(one_line(f"[{done}/{total}] {step.run}: {outcome} ({left})", 1000))
            bar.update(task, completed=done, description=left)
    if failed:
        console.print(f"{failed} of {total} runs failed; the same command tries them again")
    return failed


def report(study: Study, store: Store) -> None:
    from fedserve_lab.study.analysis import ranking
    from fedserve_lab.study.report import REPORT_FILE, write_report

    console = _console()
    headings = "composite", "mean final accuracy", "top ranks", "scenarios"
    table = Table("rule", *(Column(heading, justify="right") for heading in headings), box=None)
    for rank in ranking(write_report(study, store)):
        composite = "–" if rank.composite is None else f"{rank.composite:.1f}"
        figures = f"{rank.final_accuracy:.1%}", str(rank.top_ranks), str(rank.scenarios)
        table.add_row(one_line(rank.rule), composite, *figures)
    if table.rows:
        console.print(table)
    if warning := mixture(Backlog(study.runs, store).made_by):
        console.print(one_line(warning, 1000))
    console.print(f"Report: {store.folder / REPORT_FILE}")


def _state(study: Study, backlog: Backlog) -> str:
    state = f"{len(study.runs) - len(backlog.runs)} runs finished, {len(backlog.runs)} to go"
    warning = mixture(backlog.made_by + Counter({this_fedserve(): len(backlog.runs)}))
    return f"{state}\n{one_line(warning, 1000)}" if warning else state


def _left(seconds: float | None) -> str:
    if seconds is None:
        return "no estimate until a run finishes"
    return f"about {timedelta(seconds=round(seconds))} left"
