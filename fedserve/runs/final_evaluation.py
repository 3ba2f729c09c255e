"""The sites' evaluation of a run's final model. It is one record, which grows as they report."""

import time

from fedserve.config import RunConfig
from fedserve.engine.summarise import summarise
from fedserve.history import ClientRecord, RoundRecord
from fedserve.site_metrics import Evaluation


class FinalEvaluation:
    def __init__(self, last: RoundRecord | None, latest_number: int, model_hash: str) -> None:
        """`last` is the run's last record, which goes on if it is an evaluation of that model."""
        begun = (
            last if last and (last.status, last.model_hash) == ("evaluated", model_hash) else None
        )
        self._number = begun.number if begun else latest_number + 1
        self._opened_at = begun.opened_at if begun else None
        self._model_hash = model_hash
        self.reports = {
            row.client_id: Evaluation(row.metrics, row.reported_examples)
            for row in (begun.clients if begun else ())
        }
        self.is_saved = True
        self.unannounced: RoundRecord | None = None
        """As last saved, until no more sites are expected."""
        self._last_report = 0.0

    def add(self, client: str, evaluation: Evaluation, most_sites: int) -> None:
        earlier = self.reports.get(client)
        if earlier != evaluation and (earlier or len(self.reports) < most_sites):
            self.reports[client], self.is_saved = evaluation, False
            self._opened_at, self._last_report = self._opened_at or time.time(), time.monotonic()

    def record(self, rule: str, evaluated_round: int, config: RunConfig) -> RoundRecord:
        now = time.time()
        record = RoundRecord(self._number, "evaluated", rule, self._opened_at or now, now)
        record.model_hash, record.evaluated_round = self._model_hash, evaluated_round
        record.clients = [
            ClientRecord(client, "accepted", reported_examples=self.reports[client].examples)
            for client in sorted(self.reports)
        ]
        summarise(record, self.reports, config.lower_is_better)
        return record

    def is_enough(self, config: RunConfig, quorum: int, awaits_others: bool) -> bool:
        """For a run that only evaluates, by the bounds on which a round would open."""
        waited = time.monotonic() - self._last_report >= config.start_wait_seconds
        needed = quorum if waited and not awaits_others else config.clients_per_round
        return self.is_saved and len(self.reports) >= needed
