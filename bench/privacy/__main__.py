"""The command line: `python -m bench.privacy`. It prints Markdown tables."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from statistics import mean
from typing import Annotated

import typer

from bench.field.suite import start_worker
from bench.privacy.accuracy import CROWDS, Case, score
from bench.privacy.audit import SABOTAGES, audit
from fedserve.errors import unknown_choice
from fedserve.kernels.cpu import available_cores

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

ATTACKS = ("wrong-labels", "sign-flip", "ipm", "alie", "min-max", "fang-trim")
_MOST_BEHIND = 3.0  # points


def _row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _header(*cells: str) -> None:
    _row(*cells)
    print("|---" * len(cells) + "|")


@app.command()
def accuracy(
    task: Annotated[list[str] | None, typer.Option(help="Only this task; repeatable.")] = None,
    epsilon: Annotated[list[float] | None, typer.Option(help="Default: 1, 4 and 8.")] = None,
    seed: Annotated[list[int] | None, typer.Option(min=0, help="Default: 41, 42, 43.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Default: every core.")] = None,
) -> None:
    """Accuracy against ε with 2,000 sites, clean and with 30% attackers."""
    for unknown in set(task or ()) - CROWDS.keys():
        raise typer.BadParameter(str(unknown_choice("task", unknown, CROWDS)))
    seeds, spawning = seed or [41, 42, 43], multiprocessing.get_context("spawn")
    plays = [("fedavg", "none"), ("screen-each", "none"), ("honest", ATTACKS[0])]
    plays += [(rule, attack) for rule in ("fedavg", "screen-each") for attack in ATTACKS]
    _header(
        *("Task", "ε", "Clean: `fedavg`", "`screen-each`", "Honest sites alone"),
        *("Attacked: `fedavg`, worst", "`screen-each`, mean", "worst"),
    )
    with ProcessPoolExecutor(workers or available_cores(), spawning, start_worker) as pool:
        for name in task or CROWDS:
            for budget in epsilon or [1, 4, 8]:
                cases = [Case(name, each, budget, *play) for play in plays for each in seeds]
                scores = iter(pool.map(score, cases))
                plain, screened, honest, *attacked = (
                    mean(next(scores) for _ in seeds) for _ in plays
                )
                undefended, defended = attacked[: len(ATTACKS)], attacked[len(ATTACKS) :]
                worst = f"{min(defended) - honest:+.1f} ({ATTACKS[defended.index(min(defended))]})"
                _row(
                    *(f"`{name}`", f"{budget:g}", f"{plain:.1f}", f"{screened - plain:+.1f}"),
                    *(f"{honest:.1f}", f"{min(undefended) - honest:+.1f}"),
                    f"{mean(defended) - honest:+.1f}",
                    worst if min(defended) >= honest - _MOST_BEHIND else f"**{worst}**",
                )


@app.command("audit")
def audit_with_a_canary(trials: Annotated[int, typer.Option(min=20)] = 2000) -> None:
    """A lower bound on ε: it must be below the stated one, unless the mechanism is sabotaged."""
    start_worker()
    _header("Sabotage", "Stated ε", "Lower bound")
    has_failed = False
    for sabotage in SABOTAGES:
        stated, bound = audit(sabotage, trials)
        _row(sabotage, f"{stated:.2f}", f"{bound:.2f}")
        has_failed |= (bound > stated) != (sabotage != "none")
    raise typer.Exit(has_failed)


if __name__ == "__main__":
    app(prog_name="python -m bench.privacy")
