"""`python -m bench.backdoors`: each attack with and without the defence, beside a control."""

import argparse
import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from statistics import median

import torch

from bench.backdoors.cases import LONGEST, Case, cases
from bench.lab import cached_run, folder_of
from fedserve.tensors.files import load_weights
from fedserve.validation.metric import accuracy
from fedserve_lab.result import RESULT_FILE, SimulationResult, tail_length
from fedserve_lab.scenario import Scenario, load_simulation_task
from fedserve_lab.settings import Settings
from fedserve_lab.simulation import simulate

_HEADER = (
    "Case",
    "Rate without",
    "Rate with",
    "Control",
    "Accuracy without",
    "Accuracy with",
    "Found in round",
    "Attackers named",
    "Honest named",
)


def _control_of(settings: Settings) -> Settings:
    """One run serves every trigger that is fixed, since it keeps its models."""
    if settings.attack == "optimised-backdoor":
        return settings.without_attackers()
    shared = {"attack": "none", "attack_params": {}, "attack_fraction": 0, "rounds": LONGEST}
    return settings.model_copy(update=shared)


def _run(out: Path, settings: Settings) -> None:
    logging.disable()
    folder = folder_of(settings, out)
    if settings.attack == "none" and not (folder / RESULT_FILE).exists():

        def keep(number: int, weights: dict[str, object]) -> None:
            torch.save({k: torch.tensor(x) for k, x in weights.items()}, folder / f"{number}.pt")

        simulate(settings, folder, 1, on_model=keep)
    cached_run(settings, out, 1)


@torch.no_grad()
def _control_rate(settings: Settings, out: Path) -> float | None:
    control = _control_of(settings)
    if control.attack != "none":
        return cached_run(control, out, 1).backdoor_accuracy
    scenario, rates = Scenario(settings, load_simulation_task(settings)), []
    assert scenario.backdoor_test
    model, (inputs, targets) = scenario.task.model.eval(), map(torch.tensor, scenario.backdoor_test)
    for back in range(tail_length(scenario.rounds)):
        load_weights(model, folder_of(control, out) / f"{scenario.rounds - back}.pt")
        rates.append(accuracy(model(inputs), targets))
    return median(rates)


def table_row(case: Case, out: Path) -> list[str]:
    without, defended = (cached_run(each, out, 1) for each in (case.undefended, case.settings))
    shares = (
        *(without.backdoor_accuracy, defended.backdoor_accuracy),
        *(_control_rate(case.settings, out), without.final_accuracy, defended.final_accuracy),
    )
    percents = ["" if share is None else f"{100 * share:.1f}" for share in shares]
    return [case.name, *percents, *_findings(defended)]


def _findings(result: SimulationResult) -> list[str]:
    records = [played.record for played in result.rounds]
    events = [backdoor for record in records for backdoor in record.backdoors]
    seen = {client.client_id for record in records for client in record.clients}
    named = {client for backdoor in events for client in backdoor.blamed}
    rounds = ", ".join(str(backdoor.found_in) for backdoor in events if backdoor.trigger)
    groups = seen & set(result.affected), seen - set(result.affected)
    return [rounds or "never", *(f"{len(named & group)} of {len(group)}" for group in groups)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.backdoors", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="cases, such as 'core/*'")
    parser.add_argument("--out", type=Path, required=True, help="finished runs in it are reused")
    parser.add_argument("--seed", type=int, default=12)
    parser.add_argument("--samples", type=Path, help="the folder with the real data sets")
    parser.add_argument("--workers", type=int, default=2, help="runs at a time")
    given = parser.parse_args()
    known = list(cases(given.seed, given.samples))
    chosen = [x for x in known if any(fnmatchcase(x.name, pattern) for pattern in given.patterns)]
    if not chosen:
        parser.error(f"no case matches; cases: {', '.join(case.name for case in known)}")

    runs = {
        folder_of(settings, given.out): settings
        for case in chosen
        for settings in (_control_of(case.settings), case.settings, case.undefended)
    }
    with ProcessPoolExecutor(given.workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(_run, given.out), runs.values()))
    for row in (_HEADER, ["---"] * len(_HEADER), *(table_row(case, given.out) for case in chosen)):
        print(f"| {' | '.join(row)} |")
