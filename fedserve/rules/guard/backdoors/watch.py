"""A round's work against backdoors: blame before the updates are mixed, search and repair after."""

import logging
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from fedserve.errors import CannotInspect
from fedserve.history import Backdoor
from fedserve.kernels.base import Mask, UpdateMatrix, Vector
from fedserve.names import some_of
from fedserve.rules.base import Inspector, RoundContext
from fedserve.rules.guard.backdoors.blame import blame
from fedserve.rules.guard.backdoors.case import Case
from fedserve.rules.guard.backdoors.docket import Docket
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
from fedserve.rules.guard.backdoors.lookout import Lookout
from fedserve.rules.guard.ledger import MARGINAL, Strike, heaviest
from fedserve.rules.guard.probe import Probe
from fedserve.triggers import Triggers

log = logging.getLogger("fedserve")

_WORK_BY_SAMPLE = 3.3
"""A round's allowance, in passes over the probes' sample. The rest of guard takes about five."""
_SOONEST = 4
_LOOKOUTS_SHARE, _MOST_DELAY = 0.35, 0.5
"""Of a round's allowance. What the lookout spends puts off the next search."""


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
        self._number, self._clients = context.number, context.client_ids
        self._probe, self._rows = probe, rows
        self._scene = Scene(
            inspector, rows.backend, probe.model, first, context.random().spawn(2)[1]
        )
        self._allowance = _WORK_BY_SAMPLE * len(probe.sample)
        self._events: dict[int, Backdoor] = {}
        self.docket = Docket(context, inspector)
        self.alerts: list[str] = []

    @property
    def events(self) -> list[Backdoor]:
        return list(self._events.values())

    def strikes(self, earlier: dict[int, Strike], accused: Mask) -> dict[int, Strike]:
        """The `earlier` ones, and those for updates that teach a removed backdoor again."""
        # An update that is plainly wrong in some other way moves every pull.
        skipped = {row: strike for row, strike in earlier.items() if strike.weight > MARGINAL}
        with _warning_of_failure():
            for case in self.docket.cases.values():
                earlier = heaviest(self._strikes_in(case, skipped), earlier)
            self._look_out(~accused & ~np.isin(np.arange(len(accused)), list(earlier)))
        return earlier

    def _strikes_in(self, case: Case, skipped: dict[int, Strike]) -> dict[int, Strike]:
        found = blame(
            self._scene, self._probe.critic, case, self._rows, self._clients, skipped, self._number
        )
        if found.blamed:
            self._event(case).blamed, case.active_in = found.blamed, self._number
        if found.newly_named:
            sites = some_of(found.newly_named)
            self.alerts.append(f"the backdoor to class {case.target} is taught by {sites}")
        return found.strikes

    def _look_out(self, eligible: Mask) -> None:
        docket, scene, started = self.docket, self._scene, self._scene.inspector.work
        if not docket.lookout:
            return
        work = _LOOKOUTS_SHARE * self._allowance
        proofs = list(docket.lookout.proofs(scene, self._rows, eligible, work))
        docket.due += min((scene.inspector.work - started) / self._allowance, _MOST_DELAY)
        for target, trigger, limits, row in proofs:
            if known := docket.cases.get(target):
                known.reopen(scene, trigger)
            case = known or Case.of(scene, target, trigger, limits)
            case.learn_from(scene, self._rows.rows[row])
            if not known:
                self._report(scene, case, case.triggers[-2])

    def checked(self, update: Vector) -> Vector:
        """The same object, unless the model that it leads to needed repair."""
        scene = proposed = replace(self._scene, model=self._probe.moved(update))
        with _warning_of_failure():
            if self._number >= self.docket.due:
                self._look_closely(scene, [x.target for x in self._glance(scene) if x.stands_out])
            for case in self.docket.cases.values():
                if case.needs_repair(scene):
                    scene = self._repaired(scene, case)
        return update if scene is proposed else scene.model - self._probe.model

    def _glance(self, scene: Scene) -> list[Lead]:
        """As many rounds pass between glances as keep their cost below that of guard's probes."""
        docket, inspector, started = self.docket, scene.inspector, scene.inspector.work
        batches, sighted = (
            batches_of_classes(inspector),
            docket.lookout.sighted if docket.lookout else {},
        )
        classes = with_commonest(inspector, [*batches[docket.turn % len(batches)], *sighted])
        try:
            leads = search(scene, classes, GLANCE)
            docket.lookout = Lookout.of(scene, leads, sighted)
        finally:
            docket.due = self._number + max((inspector.work - started) / self._allowance, _SOONEST)
            docket.turn += 1
        for lead in leads:
            if lead.plainness >= PLAIN and lead.target not in sighted:
                docket.clean_in[lead.target] = self._number
        return leads

    def _look_closely(self, scene: Scene, suspects: list[int]) -> None:
        if not suspects:
            return
        for lead in search(scene, with_commonest(scene.inspector, suspects), CLOSE_LOOK):
            if lead.stands_out and lead.target in self.docket.cases:
                self.docket.cases[lead.target].reopen(scene, lead.trigger)
            elif lead.stands_out and lead.target in suspects:
                case = Case.of(scene, lead.target, lead.trigger, lead.limits)
                self._report(scene, case, lead.trigger)

    def _report(self, scene: Scene, case: Case, trigger: Triggers) -> None:
        self.docket.open(case, self._number)
        event = self._event(case)
        event.trigger, picture = scene.inspector.describe(scene.model, trigger)
        event.picture = b64encode(picture).decode() if picture else None
        self.alerts.append(
            f"a backdoor to class {case.target} was found: its trigger is {event.trigger}. "
            f"The model of round {case.last_clean_round} showed no sign of it"
        )

    def _repaired(self, scene: Scene, case: Case) -> Scene:
        probe, case.active_in = self._probe, self._number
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


@contextmanager
def _warning_of_failure() -> Iterator[None]:
    """Triggered inputs are not the task's own, so a failure on them must not end its run."""
    try:
        yield
    except CannotInspect as error:
        log.warning("this round's search for backdoors is incomplete: %s", error)
