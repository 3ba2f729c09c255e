"""Writes a study's report: one self-contained HTML page, and CSV files beside it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import jinja2

from fedserve_lab.provenance import mixture
from fedserve_lab.study import analysis, plots
from fedserve_lab.study.analysis import Configuration, Rank, Scenario, ScoredRun, grouped
from fedserve_lab.study.csv_files import write_csv_files
from fedserve_lab.study.metrics import CHANCE_MARGIN
from fedserve_lab.study.plan import Study
from fedserve_lab.study.store import Store

REPORT_FILE = "report.html"


@dataclass(frozen=True)
class _Section:
    """All that the page shows of one setup."""

    scenarios: list[Scenario]
    rules: list[str]
    ranking: list[Rank]
    best: float
    chance: float
    figures: list[tuple[str, str]]
    """Caption and image."""
    choices: list[tuple[Configuration, dict[str, float]]]
    """The share of rounds that went to each candidate."""

    def goodness(self, final: float) -> float:
        """1 for the best, and 0 once half of its lead over guessing is lost."""
        if self.best < 0:  # a loss with its sign turned: twice as much is as bad
            return 2 - final / self.best
        lead = self.best - self.chance
        return 1 - 2 * (self.best - final) / lead if lead > CHANCE_MARGIN else 0


def write_report(study: Study, store: Store) -> list[Scenario]:
    """Covers the runs that have finished, and says which have not."""
    scored = analysis.score_runs(study.runs, store)
    scenarios = analysis.scenarios(scored)
    write_csv_files(store.folder, scored, scenarios)

    finished = {entry.run.id: entry for entry in scored}
    errors = {run: store.error(run) for run in study.runs if run.id not in finished}
    candidates = sorted({name for entry in scored for name in entry.curves.chosen})
    colours = plots.palette([*(run.rule for run in study.runs), *candidates])
    makers = Counter(entry.curves.made_by for entry in scored)
    choosers = _choosing_rules(scored)
    sections = {
        setup: _section(own, finished, colours, choosers)
        for setup, own in grouped(scenarios, lambda scenario: scenario.run.setup).items()
    }
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("report.html.jinja").render(
        study=study,
        finished=len(scored),
        makers=sorted(makers),
        mixture=mixture(makers),
        failures=grouped(filter(errors.get, errors), errors.get),
        seeds=sorted({len(c.seeds) for s in scenarios for c in s.asked_for}),
        ranking=analysis.ranking(scenarios),
        sections=sections,
        colours=colours,
        heat=plots.heat,
        version=version("fedserve"),
    )
    (store.folder / REPORT_FILE).write_text(page, encoding="utf-8")
    return scenarios


def _choosing_rules(scored: Sequence[ScoredRun]) -> set[str]:
    """The ensemble, and any other rule whose rounds did not all end the same way."""
    return {
        rule
        for rule, own in grouped(scored, lambda entry: entry.run.rule).items()
        if own[0].run.settings.rule == "ensemble"
        or len({name for entry in own for name in entry.curves.chosen}) > 1
    }


def _section(
    scenarios: list[Scenario],
    finished: Mapping[str, ScoredRun],
    colours: Mapping[str, str],
    choosers: set[str],
) -> _Section:
    configurations = [c for scenario in scenarios for c in scenario.configurations]
    curves = [seed.curves.accuracy for c in configurations for seed in c.seeds]
    limits = min(0, *map(min, curves)), max(map(max, curves))
    figures = []
    for scenario in scenarios:
        if not scenario.asked_for:
            continue
        seeds = {c.run.rule: c.seeds for c in scenario.configurations}
        ideal_ids = {seed.run.ideal_id for own in seeds.values() for seed in own}
        ideal = [finished[key].curves.accuracy for key in ideal_ids & finished.keys()]
        main = {rule: [s.curves.accuracy for s in own] for rule, own in seeds.items()}
        image = plots.curves_image(main, colours, "test accuracy, %", limits, ideal)
        figures.append((scenario.run.failure, image))
        if scenario.configurations[0].metrics["backdoor_accuracy"] is not None:
            backdoor = {r: [s.curves.backdoor_accuracy for s in own] for r, own in seeds.items()}
            image = plots.curves_image(backdoor, colours, "backdoor accuracy, %", (0, 1))
            figures.append((f"{scenario.run.failure}: the backdoor", image))
    return _Section(
        scenarios=scenarios,
        rules=list(dict.fromkeys(c.run.rule for c in configurations)),
        ranking=analysis.ranking(scenarios),
        best=max(c.final for c in configurations),
        chance=1 / classes if (classes := configurations[0].seeds[0].curves.classes) else 0,
        figures=figures,
        choices=[(c, _shares(c)) for c in configurations if c.run.rule in choosers],
    )


def _shares(configuration: Configuration) -> dict[str, float]:
    rounds = Counter(name for seed in configuration.seeds for name in seed.curves.chosen)
    return {name: rounds[name] / rounds.total() for name in sorted(rounds)}
