"""Puts `guard` together: reference, gate, fit, brake and records."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from fedserve.kernels.base import Floats, UpdateMatrix, Vector
from fedserve.rules.base import Outcome, RoundContext, Rule, Trainer
from fedserve.rules.guard import records
from fedserve.rules.guard.brake import Brake
from fedserve.rules.guard.buffers import BufferMean
from fedserve.rules.guard.fit import fit_shares
from fedserve.rules.guard.gate import Screening, screen
from fedserve.rules.guard.objective import Objective
from fedserve.rules.guard.records import Mark
from fedserve.rules.guard.reference import Reference
from fedserve.rules.parameters import number, whole
from fedserve.rules.trusted import client_sizes, mix, parameters_of

_IDLE_ROUNDS_BEFORE_ALERT = 3


class Guard(Rule):
    name = "guard"
    needs = "recipe"

    def __init__(self, *, margin: float = 1.2, steps: int = 12) -> None:
        self.margin = number("margin", margin, above=1, below=4)
        self.steps = whole("steps", steps)

    def sampling_weights(self, notes: Mapping[str, Any]) -> Mapping[str, float]:
        return records.Chances(notes.get("records", {}))

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        assert isinstance(context.validator, Trainer)
        notes = context.notes
        sizes = client_sizes(context, context.validator)
        reference = Reference(**notes.get("reference", {}))
        reference.refresh(context, updates.backend, sizes)
        if not reference.size:
            alert = (
                "the task's `train` failed, diverged or changed nothing on the validation data, "
                "so guard cannot judge updates: check the run's training settings"
            )
            return Outcome(None, self.name, alert=alert)

        known = notes.setdefault("records", {})
        histories = [known.get(client, "") for client in context.client_ids]
        objective = Objective(context, updates.backend)
        parameters = parameters_of(updates, context)
        screening = screen(parameters, context, objective, reference, sizes, histories, self.margin)
        update, weights = None, np.zeros(updates.n)
        if screening.admitted:
            update, weights = self._combine(
                updates, context, screening, sizes, reference, objective
            )
        else:
            reference.due = 0  # the fault may be a stale measurement

        standing = {}
        for row, client in enumerate(context.client_ids):
            known[client] = records.extended(histories[row], screening.marks[row])
            standing[row] = records.standing(known[client])
        doubted = [
            screening.marks[row] in (Mark.GATED, Mark.OPPOSED) or word in ("suspect", "excluded")
            for row, word in standing.items()
        ]
        notes["reference"] = asdict(reference)
        notes["idle"] = 0 if weights.any() else notes.get("idle", 0) + 1
        return Outcome(
            update,
            self.name,
            weights=weights,
            scores=screening.ratios,
            excluded=screening.reasons,
            standing=standing,
            estimated_attackers=sum(doubted),
            alert=_alert(screening, notes["idle"]),
        )

    def _combine(
        self,
        updates: UpdateMatrix,
        context: RoundContext,
        screening: Screening,
        sizes: Floats,
        reference: Reference,
        objective: Objective,
    ) -> tuple[Vector, Floats]:
        """The update, and every row's weight in it. Marks the rows that the fit finds harmful."""
        rows = screening.admitted
        admitted = updates.take(rows)
        parameters = parameters_of(admitted, context)
        start, shrink = sizes[rows] / sizes[rows].sum(), screening.shrink[rows]
        buffers = None
        if parameters.d < updates.d:
            buffers = BufferMean(
                admitted.columns(parameters.d, updates.d),
                parameters.weighted_sum(start * shrink),
                reference.buffer_norm,
                objective,
            )
        shares, harmful = fit_shares(
            parameters, shrink, buffers(start) if buffers else None, start, objective, self.steps
        )
        update = mix(parameters, shares * shrink, buffers(shares) if buffers else None)
        brake = Brake(**context.notes.get("brake", {}))
        length = brake.step_length(update, objective)
        context.notes["brake"] = asdict(brake)

        weights = np.zeros(updates.n)
        weights[rows] = shares * shrink * length
        for row in np.compress(harmful, rows):
            if screening.marks[row] is Mark.CLEAN:
                screening.marks[row] = Mark.HARMFUL
        return update * np.float32(length), weights


def _alert(screening: Screening, idle: int) -> str | None:
    if idle < _IDLE_ROUNDS_BEFORE_ALERT:
        return None if screening.admitted else "no update in this round could be trusted"
    if (screening.ratios > screening.limit).all():
        return (
            f"guard has used no update for {idle} rounds: even the shortest is "
            f"{screening.ratios.min():.3g} times as long as the server's own. Likely cause: the "
            "clients hold more data than their enrolled sizes or the task's `client_examples` "
            "say, or do not train with the run's settings"
        )
    return (
        f"guard has used no update for {idle} rounds. Likely cause: the clients' labels or "
        "preprocessing differ from the validation data's, or every selected client is hostile"
    )
