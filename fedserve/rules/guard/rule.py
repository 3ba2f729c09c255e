"""Puts `guard` together: evidence first, and then the weights of the sites that it leaves in."""

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np

from fedserve.errors import CannotInspect
from fedserve.kernels.base import UpdateMatrix, Vector
from fedserve.rules.base import (
    Critic,
    Inspectable,
    Inspector,
    Outcome,
    RoundContext,
    Rule,
    Validator,
)
from fedserve.rules.guard.backdoors.watch import Watch
from fedserve.rules.guard.brake import Brake
from fedserve.rules.guard.combine import combine
from fedserve.rules.guard.ledger import Chances, Evidence, Record, records_in
from fedserve.rules.guard.probe import Probe
from fedserve.rules.guard.screen import screen
from fedserve.rules.guard.survey import Survey
from fedserve.rules.guard.yardstick import Yardstick
from fedserve.rules.memory import keep, recall
from fedserve.rules.parameters import flag, number, whole
from fedserve.rules.trusted import believed_sizes, parameters_of

log = logging.getLogger("fedserve")

_LIKELY_CAUSE = (
    "Likely cause: the sites' labels or preprocessing differ from the validation data's, their "
    "learning rate is too high, or every selected site is hostile"
)


class Guard(Rule):
    name = "guard"
    needs = "loss"
    remembers_clients = True

    def __init__(self, *, margin: float = 1.2, steps: int = 8, backdoors: bool = True) -> None:
        self.margin = number("margin", margin, above=1, below=4)
        self.steps = whole("steps", steps)
        self.backdoors = flag("backdoors", backdoors)

    def prepare(self, validator: Validator) -> None:
        try:
            self._inspector(validator)
        except CannotInspect as error:
            log.info("guard cannot search for backdoors of ordinary length: %s", error)

    def _inspector(self, validator: Validator) -> Inspector:
        if not self.backdoors:
            raise CannotInspect("rule_params.backdoors is false")
        if not isinstance(validator, Inspectable):
            raise CannotInspect("the validator has no inputs to change")
        return validator.inspector()

    def sampling_weights(self, notes: Mapping[str, Any]) -> Mapping[str, float]:
        return Chances(records_in(notes))

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        assert isinstance(context.validator, Critic)
        notes, known = context.notes, records_in(context.notes)
        sizes, counts = believed_sizes(context, context.validator.client_examples)
        probe = Probe(context, sizes.mean())
        if not math.isfinite(probe.before):
            return Outcome(None, self.name, alert="the model has no finite validation loss")
        yardstick, brake = Yardstick(**notes.get("yardstick", {})), Brake(**notes.get("step", {}))
        earlier = [Record(*known.get(client, ())) for client in context.client_ids]
        accused = np.array([bool(record.cause) for record in earlier])
        rows = parameters_of(updates, context)
        first = _first_parameters(context, rows)
        survey = Survey.of(rows, first, sizes, accused, context, probe, yardstick)
        ratios, shrink, strikes, plain = screen(survey, earlier, probe, yardstick, self.margin)
        watch = None
        with suppress(CannotInspect):
            watch = Watch(self._inspector(context.validator), context, probe, first, rows)
            strikes = watch.strikes(strikes, accused)
        harms, spreads = survey.harms * shrink, survey.effects.spread * shrink

        def judge() -> tuple[list[Record], dict[int, str]]:
            """The records with this round, and why rows are left out."""
            records = []
            for row, record in enumerate(earlier):
                follows = survey.alignments[row] > 0
                seen = Evidence(harms[row], spreads[row], follows, strikes.get(row), plain[row])
                # A tiny site's own examples are no fair sample either.
                available = min(survey.available, 2 * sizes[row])
                records.append(record.extended(seen, len(probe.sample), available))
            causes = {row: record.cause for row, record in enumerate(records) if record.cause}
            return records, causes | {row: strike.reason for row, strike in strikes.items()}

        records, left_out = judge()
        kept = [row for row in range(updates.n) if row not in left_out]
        trust = np.minimum([record.trust for record in records], survey.trust)
        counts = (counts if counts[kept].any() else 1) * trust
        combined = combine(updates, kept, counts, shrink, survey, probe, brake, self.steps)
        harms[combined.needed] = harms[combined.needed].clip(max=0)
        strikes |= combined.strikes
        records, left_out = judge()
        failure = (
            "even a short step raises the validation loss" if kept else "no update could be trusted"
        )

        alerts = [f"{failure}. {_LIKELY_CAUSE}"] if brake.is_on or not kept else []
        update = combined.update
        if watch and update is not None:
            update = watch.checked(update)

        known.update(zip(context.client_ids, map(Record.stored, records), strict=True))
        first_loss = notes["first_loss"]
        notes.clear()
        notes.update(
            sites=known, yardstick=asdict(yardstick), step=asdict(brake), first_loss=first_loss
        )
        if watch:
            notes["backdoors"] = watch.docket.stored()
            alerts += watch.alerts
        return Outcome(
            update,
            self.name,
            weights=combined.weights,
            scores=ratios,
            excluded=left_out,
            passed_over=failure if update is None else None,
            standing={row: record.standing for row, record in enumerate(records)},
            estimated_attackers=len(left_out),
            alert="; ".join(alerts) or None,
            backdoors=watch.events if watch else (),
        )


def _first_parameters(context: RoundContext, rows: UpdateMatrix) -> Vector:
    assert context.model is not None
    if (first := recall(context.vectors, "guard", rows.backend)) is None:
        first = context.model[: rows.d].copy()
        keep(context.vectors, "guard", first, rows.backend)
    return first
