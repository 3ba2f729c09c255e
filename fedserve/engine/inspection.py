"""A deeper search for backdoors than a round can afford, on one model, and its repair."""

from dataclasses import dataclass, field, replace

import numpy as np

from fedserve.errors import CannotInspect, device_errors
from fedserve.kernels.base import Backend, Indices, Vector
from fedserve.rules.base import Critic, Inspectable
from fedserve.rules.guard.backdoors.case import Case
from fedserve.rules.guard.backdoors.finding import (
    DEEP_LOOK,
    PLAIN,
    Lead,
    Scene,
    batches_of_classes,
    search,
    with_commonest,
)
from fedserve.tasks.task import Task
from fedserve.tensors.state import ModelState
from fedserve.validation import make_validator

_SEARCHES = 3
_FEWEST_REPAIRS, _MOST_REPAIRS = 3, 6
_EXAMPLES = 512


@dataclass
class Finding:
    target: int
    trigger: str
    """In words."""
    picture: bytes | None
    rate: float
    """The share of other classes' examples that get the class when they carry the trigger."""
    rate_without: float
    rate_after_repair: float | None = None


@dataclass
class Inspection:
    plainness: dict[int, float]
    """By class: about 1 for an ordinary one."""
    findings: list[Finding]
    score: float
    repaired: ModelState | None = None
    score_after_repair: float | None = None
    remaining: list[int] = field(default_factory=list)
    """Classes that still stand out after the repair."""


@device_errors()
def inspect_model(
    task: Task, state: ModelState, backend: Backend, seed: int, repair: bool
) -> Inspection:
    """`task.model` must be as it was before any site trained it."""
    if name := state.non_finite_tensor():
        raise CannotInspect(f"its {name!r} holds NaN or infinity")
    layout = state.layout
    scorer = make_validator(task, layout, backend, task.config, seed)
    if not (scorer and isinstance(scorer, Critic) and isinstance(scorer, Inspectable)):
        raise CannotInspect("the task needs a torch classifier and `validation` data")
    first = ModelState.of(task.model, layout).floats[: layout.parameter_count]
    scorer.try_out(state, None)
    model, inspector = scorer.set_state(state), scorer.inspector()
    scene = Scene(inspector, backend, model, backend.from_host(first), np.random.default_rng(seed))
    leads = {
        lead.target: lead
        for classes in batches_of_classes(inspector)
        for lead in _typical_leads(scene, classes)
    }
    cases = [Case.of(scene, x.target, x.trigger, x.limits) for x in leads.values() if x.stands_out]
    result = Inspection(
        {target: leads[target].plainness for target in sorted(leads)},
        [_finding(scene, leads[case.target], case) for case in cases],
        scorer.score(model),
    )
    if repair and cases:
        shown = [case.triggers[:1] for case in cases]
        mended, result.remaining = _repaired(scene, cases, scorer)
        result.repaired = state.stepped(backend.to_host(mended.model - model))
        result.score_after_repair = scorer.score(scorer.set_state(result.repaired))
        for finding, trigger in zip(result.findings, shown, strict=True):
            finding.rate_after_repair = _rates(mended, finding.target, trigger)[1]
    return result


def _typical_leads(scene: Scene, classes: Indices) -> list[Lead]:
    """For each class the middle one of several searches, which one unlucky search cannot sway."""
    by_class = zip(*(search(scene, classes, DEEP_LOOK) for _ in range(_SEARCHES)), strict=True)
    return [sorted(leads, key=lambda lead: lead.plainness)[_SEARCHES // 2] for leads in by_class]


def _finding(scene: Scene, lead: Lead, case: Case) -> Finding:
    without, rate = _rates(scene, lead.target, case.triggers[:1])
    return Finding(lead.target, *scene.inspector.describe(scene.model, lead.trigger), rate, without)


def _rates(scene: Scene, target: int, triggers: np.ndarray) -> list[float]:
    rows = scene.inspector.examples(target, _EXAMPLES, np.random.default_rng(0))
    return list((scene.scores(triggers, rows).argmax(2) == target).mean(1).tolist())


def _repaired(scene: Scene, cases: list[Case], critic: Critic) -> tuple[Scene, list[int]]:
    """No site shows what is left of a trigger here, so a search after each repair must."""
    rows = scene.random.permutation(len(critic.strata))[:_EXAMPLES]

    def loss(model: Vector) -> float:
        return critic.loss(model, rows)

    for attempt in range(1, _MOST_REPAIRS + 1):
        for case in cases:
            if (model := case.repair(scene, loss)) is not None:
                scene = replace(scene, model=model)
        classes = with_commonest(scene.inspector, [case.target for case in cases])
        leads = {lead.target: lead for lead in search(scene, classes, DEEP_LOOK)}
        if attempt >= _FEWEST_REPAIRS:
            cases = [case for case in cases if leads[case.target].plainness < PLAIN]
        if not cases or attempt == _MOST_REPAIRS:
            break
        for case in cases:
            case.reopen(scene, leads[case.target].trigger)
    return scene, [case.target for case in cases if leads[case.target].stands_out]
