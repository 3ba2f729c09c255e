"""A round's work against backdoors: blame before the updates are mixed, search and repair after."""

import logging
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fedserve.errors import CannotInspect
from fedserve.history import Backdoor
from fedserve.kernels.base import Mask, UpdateMatrix, Vector
from fedserve.names import some_of
from fedserve.rules.base import Inspector, RoundContext, Trainer, Triggers
from fedserve.rules.guard.backdoors.case import Case, Examination
from fedserve.rules.guard.backdoors.finding import (
    CLOSE_LOOK,
    GLANCE,
    PLAIN,
    Lead,
    Scene,
    batches_of_classes,
    search,
    with_commonest,
)
from fedserve.rules.guard.backdoors.hunch import Hunch, can_be_settled
from fedserve.rules.guard.ledger import FLAGRANT, MARGINAL, Strike, heaviest
from fedserve.rules.guard.probe import Probe

log = logging.getLogger("fedserve")

_FIRST_SEARCH = 3
_WORK_BY_SAMPLE = 3.6
"""A round's allowance, in passes over the probes' sample. The rest of guard takes about five."""
_QUIET_ROUNDS, _HUNCH_ROUNDS = 50, 13
_MOST_CASES = 10
_HUNCH_KEY = "guard/triggers/hunch"


class Watch:
    """It draws random numbers of its own, so a round in which it finds nothing is unchanged."""

    def __init__(
        self,
        inspector: Inspector,
        context: RoundContext,
        probe: Probe,
        first: Vector,
        rows: UpdateMatrix,
    ) -> None:
        self._context, self._probe, self._rows = context, probe, rows
        random = context.random().spawn(2)[1]
        self._scene = Scene(inspector, rows.backend, probe.model, first, random)
        stored = context.notes.get("backdoors", {})
        self._due, self._turn = stored.get("due", _FIRST_SEARCH), stored.get("turn", 0)
        self._clean_in: list[int] = stored.get("clean_in", [0] * inspector.classes)
        self._allowance = _WORK_BY_SAMPLE * len(probe.sample)
        self._stored_triggers: dict[str, Triggers] = {}
        recalled = (self._recalled(each, _key(each["target"])) for each in stored.get("cases", []))
        self._cases = {case.target: case for case in recalled if case}
        case = self._recalled(stored.get("hunch"), _HUNCH_KEY)
        self._hunch = Hunch(case, stored["sightings"]) if case else None
        self._events: dict[int, Backdoor] = {}
        self.alerts: list[str] = []

    def _recalled(self, fields: dict[str, Any] | None, key: str) -> Case | None:
        """Notes outlast a round that is abandoned, and vectors do not."""
        if not fields or self._context.number - fields["active_in"] > _QUIET_ROUNDS:
            return None
        if (flat := self._context.vectors.get(key)) is None:
            return None
        triggers = self._stored_triggers[key] = flat.reshape(-1, self._scene.inspector.trigger_size)
        return Case(**fields, triggers=triggers)

    def strikes(self, earlier: dict[int, Strike], accused: Mask) -> dict[int, Strike]:
        """The `earlier` ones, and those for updates that teach a removed backdoor again."""
        # An update that is plainly wrong in some other way moves every pull.
        skipped = {row: strike for row, strike in earlier.items() if strike.weight > MARGINAL}
        with _warning_of_failure():
            for case in self._cases.values():
                earlier = heaviest(self._strikes_in(case, skipped), earlier)
            self._follow_hunch(
                [row for row in np.flatnonzero(~accused).tolist() if row not in earlier]
            )
        return earlier

    def _follow_hunch(self, eligible: list[int]) -> None:
        hunch, scene, started = self._hunch, self._scene, self._scene.inspector.work
        if hunch and hunch.is_confirmed_by(scene, self._rows, eligible, self._probe.moved):
            self._report(scene, hunch.case, hunch.case.triggers[0])
        self._due += min((scene.inspector.work - started) / self._allowance, 0.5)

    def _strikes_in(self, case: Case, skipped: dict[int, Strike]) -> dict[int, Strike]:
        rows, clients, earlier = self._rows, self._context.client_ids, len(case.named)
        lesson_of, struck = Examination(self._scene, case).lesson, np.zeros(rows.n, bool)
        case.allow_for(self._honest_lesson(case, lesson_of))
        for row in sorted(set(range(rows.n)) - skipped.keys()):
            with suppress(CannotInspect):  # one site's values must not spare the others
                lesson = lesson_of(self._probe.moved(rows.rows[row]))
                struck[row] = case.weigh(clients[row], lesson)
        blamed = struck & np.isin(clients, case.named)
        if blamed.any():
            self._event(case).blamed = np.compress(blamed, clients).tolist()
            case.active_in = self._context.number
        if new := case.named[earlier:]:
            self.alerts.append(f"the backdoor to class {case.target} is taught by {some_of(new)}")
            case.learn_from(
                self._scene, self._probe.moved(rows.weighted_sum(blamed / blamed.sum()))
            )
        what = f"a backdoor to class {case.target}"
        sure, unsure = f"its update teaches {what}", f"its update may teach {what}"
        recalled = {
            row: strike._replace(reason=f"it has taught {what}, and {strike.reason}")
            for row, strike in skipped.items()
            if clients[row] in case.named
        }
        return recalled | {
            row: Strike(sure, FLAGRANT) if blamed[row] else Strike(unsure, MARGINAL)
            for row in np.flatnonzero(struck).tolist()
        }

    def _honest_lesson(self, case: Case, lesson_of: Callable[[Vector], float]) -> float:
        """Of the server's own training on a slice rich in the class.

        A trigger may have come to include real features of its class, which honest sites teach.
        """
        trainer, probe, random = self._probe.critic, self._probe, self._context.random()
        own = np.flatnonzero(self._scene.inspector.labels == case.target)
        if not (isinstance(trainer, Trainer) and len(own)):
            return 0.0
        half = min(len(probe.sample), (trainer.most_examples or 2 * len(probe.sample)) // 2)
        examples = np.append(random.choice(own, half), probe.sample[:half])
        update = trainer.train(
            probe.model, random.permutation(examples), int(random.integers(2**31))
        )
        return lesson_of(probe.moved(update[: self._rows.d]))

    def checked(self, update: Vector) -> Vector:
        """The same object, unless the model that it leads to needed repair."""
        scene = proposed = replace(self._scene, model=self._probe.moved(update))
        with _warning_of_failure():
            if self._context.number >= self._due:
                self._search(scene)
            for case in self._cases.values():
                if case.needs_repair(scene):
                    scene = self._repaired(scene, case)
        return update if scene is proposed else scene.model - self._probe.model

    def _search(self, scene: Scene) -> None:
        """As many rounds pass between searches as keep their cost below that of guard's probes."""
        inspector, started = scene.inspector, scene.inspector.work
        batches = batches_of_classes(inspector)
        try:
            leads = search(scene, batches[self._turn % len(batches)], GLANCE)
            self._note(scene, leads)
        finally:
            self._due = self._context.number + (inspector.work - started) / self._allowance
            self._turn += 1
        if suspects := [lead.target for lead in leads if lead.stands_out]:
            for lead in search(scene, with_commonest(inspector, suspects), CLOSE_LOOK):
                if lead.stands_out and lead.target in self._cases:
                    self._cases[lead.target].reopen(scene, lead)
                elif lead.stands_out and lead.target in suspects:
                    self._report(scene, Case.of(scene, lead, self._context.number), lead.trigger)

    def _note(self, scene: Scene, leads: list[Lead]) -> None:
        """The least plain class becomes the hunch, unless the present one has been sighted."""
        number, hunch = self._context.number, self._hunch
        for lead in leads:
            if lead.plainness >= PLAIN:
                self._clean_in[lead.target] = number
        doubtful = [x for x in leads if x.plainness < PLAIN and x.target not in self._cases]
        if hunch and hunch.sightings and number - hunch.case.active_in < _HUNCH_ROUNDS:
            return
        least = min(doubtful, key=lambda lead: lead.plainness, default=None)
        self._hunch = None
        if least and can_be_settled(scene, self._rows):
            self._hunch = Hunch(Case.of(scene, least, number))

    def _report(self, scene: Scene, case: Case, trigger: Triggers) -> None:
        target, number = case.target, self._context.number
        if len(self._cases) >= _MOST_CASES:
            del self._cases[min(self._cases.values(), key=lambda case: case.active_in).target]
        if self._hunch and self._hunch.case.target == target:
            self._hunch = None
        case.found_in = case.active_in = number
        case.last_clean_round = self._clean_in[target]
        self._cases[target], event = case, self._event(case)
        event.trigger, picture = scene.inspector.describe(scene.model, trigger)
        event.picture = b64encode(picture).decode() if picture else None
        self.alerts.append(
            f"a backdoor to class {target} was found: its trigger is {event.trigger}. "
            f"The model of round {case.last_clean_round} showed no sign of it"
        )

    def _repaired(self, scene: Scene, case: Case) -> Scene:
        probe, case.active_in = self._probe, self._context.number
        model = case.repair(scene, lambda model: probe.critic.loss(model, probe.sample))
        self._event(case).repaired = model is not None
        if model is None:
            self.alerts.append(
                f"the backdoor to class {case.target} is still there, since unlearning it raises "
                f"the validation loss; consider a rollback to round {case.last_clean_round}"
            )
        return scene if model is None else replace(scene, model=model)

    def _event(self, case: Case) -> Backdoor:
        fresh = Backdoor(case.target, case.found_in, case.last_clean_round)
        return self._events.setdefault(case.target, fresh)

    @property
    def events(self) -> list[Backdoor]:
        return list(self._events.values())

    def stored(self) -> dict[str, Any]:
        """For the notes. Triggers that have changed go to the rule's vectors."""
        return {
            "due": self._due,
            "turn": self._turn,
            "clean_in": self._clean_in,
            "cases": [self._stored(case, _key(target)) for target, case in self._cases.items()],
            "hunch": self._hunch and self._stored(self._hunch.case, _HUNCH_KEY),
            "sightings": self._hunch.sightings if self._hunch else 0,
        }

    def _stored(self, case: Case, key: str) -> dict[str, Any]:
        if case.triggers is not self._stored_triggers.get(key):
            self._context.vectors[key] = case.triggers.reshape(-1)
        return {name: value for name, value in vars(case).items() if name != "triggers"}


def _key(target: int) -> str:
    return f"guard/triggers/{target}"


@contextmanager
def _warning_of_failure() -> Iterator[None]:
    """Triggered inputs are not the task's own, so a failure on them must not end its run."""
    try:
        yield
    except CannotInspect as error:
        log.warning("this round's search for backdoors is incomplete: %s", error)
