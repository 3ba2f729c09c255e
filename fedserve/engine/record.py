"""Writes down what became of a round and of each client in it."""

import math
from collections.abc import Mapping, Sequence

from fedserve.engine.propose import Proposal
from fedserve.engine.state import Collected
from fedserve.engine.weigh import Weighed
from fedserve.history import NO_WEIGHT, ClientRecord, RoundRecord


def round_record(
    rule: str,
    collected: Collected,
    updates: Sequence[Weighed],
    proposal: Proposal | None,
    culprits: Mapping[str, str],
) -> RoundRecord:
    """As of a committed round; the engine adds what verification found."""
    clients = {
        each.sent.client_id: ClientRecord(
            each.sent.client_id,
            "accepted",
            culprits.get(each.sent.client_id),
            reported_examples=each.sent.examples,
            examples=each.examples,
            staleness=each.sent.staleness,
            metrics=each.sent.metrics,
        )
        for each in updates
    }
    record = RoundRecord(
        collected.number, "committed", rule, collected.opened_at, collected.closed_at
    )
    record.clients = sorted([*clients.values(), *collected.absent], key=lambda row: row.client_id)
    record.seconds = {"collect": collected.closed_at - collected.opened_at, **collected.seconds}
    if proposal is None:
        return record
    outcome = proposal.outcome
    record.chosen, record.alert = outcome.chosen, outcome.alert
    record.backdoors = list(outcome.backdoors)
    record.candidates = {name: _finite(score) for name, score in outcome.candidates.items()}
    if outcome.estimated_attackers is not None:
        record.estimated_attackers = int(outcome.estimated_attackers)
    if outcome.weights is not None:
        for client in clients.values():
            client.weight = 0.0  # stands for those that were taken out before the rule
    for row, each in enumerate(proposal.updates):
        client = clients[each.sent.client_id]
        client.weight = None if outcome.weights is None else _finite(outcome.weights[row])
        client.score = None if outcome.scores is None else _finite(outcome.scores[row])
        client.reason = outcome.excluded.get(row) or client.reason
        if client.weight == 0 and not client.reason:
            client.reason = ": ".join(filter(None, [NO_WEIGHT, outcome.passed_over]))
        client.standing = outcome.standing.get(row)
    return record


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
