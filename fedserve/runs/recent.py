"""What a run's recent rounds say about it and about each client, kept in memory for `status`."""

from collections import OrderedDict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from fedserve.errors import StateError
from fedserve.history import Backdoor, ClientRecord, RoundOutline, RoundRecord
from fedserve.names import some_of
from fedserve.runs.snapshot import MAX_LISTED, Alert, BackdoorStatus, LatestRecord, MetricStatus
from fedserve.site_metrics import MAX_METRICS
from fedserve.store.reader import RunReader

MAX_CLIENTS = 2000
_MAX_BACKDOORS = 10
_FAILURES_TO_ALERT, _ALERT_ROUNDS = 3, 20
_MAX_ROUNDS, _MAX_CLIENT_RECORDS = 1000, 20_000


def recent_rounds(clients_per_round: int) -> int:
    """How many of a run's latest records can be read in a moment."""
    return min(_MAX_ROUNDS, max(2, _MAX_CLIENT_RECORDS // clients_per_round))


class RecentHistory:
    def __init__(self) -> None:
        self.clients: OrderedDict[str, LatestRecord] = OrderedDict()  # longest unseen first
        self.last_round: RoundOutline | None = None
        self.validation_score: float | None = None
        self.estimated_attackers: int | None = None
        self.metrics: dict[str, MetricStatus] = {}  # longest unreported first
        self.of_most_concern: list[LatestRecord] = []
        self.alert: Alert | None = None
        """The rule's; or else one for the sites that round after round have no update."""
        self._rules_alert: Alert | None = None
        self._backdoors: dict[int, BackdoorStatus] = {}

    @classmethod
    def recall(cls, folder: Path, clients_per_round: int) -> Self:
        """As much as can be read: loading the run reports any damage."""
        recent = cls()
        with suppress(StateError), RunReader(folder) as stored:
            for record in stored.history(last=recent_rounds(clients_per_round)):
                recent._enter(record)
        recent._sum_up()
        return recent

    def add(self, record: RoundRecord) -> None:
        self._enter(record)
        self._sum_up()

    def _sum_up(self) -> None:
        """Once a round, and not at every `status`."""
        self.of_most_concern = sorted(self.clients.values(), key=_concern)[:MAX_LISTED]
        self.alert = self._rules_alert or self._alert_of_failures()

    def _enter(self, record: RoundRecord) -> None:
        self.last_round = record.outline()
        if record.status == "rolled-back":
            return
        self._add_metrics(record)
        if record.status == "committed":
            self.validation_score = record.validation_score
        if record.chosen:  # else the rule did not run, and its last word stands
            self.estimated_attackers = record.estimated_attackers
            self._rules_alert = Alert(record.number, record.alert) if record.alert else None
        for backdoor in record.backdoors:
            self._add_backdoor(backdoor, record.number)
        for client in record.clients:
            earlier = self.clients.pop(client.client_id, None)
            self.clients[client.client_id] = _latest(client, record, earlier)
        while len(self.clients) > MAX_CLIENTS:
            self.clients.popitem(last=False)

    def _alert_of_failures(self) -> Alert | None:
        if (last := self.last_round) is None:
            return None
        failing = [
            row
            for row in self.clients.values()
            if row.failures_in_a_row >= _FAILURES_TO_ALERT
            and last.number - row.round < _ALERT_ROUNDS
        ]
        if not failing:
            return None
        names = some_of(sorted(f"{row.client_id} ({row.status})" for row in failing))
        text = f"no usable update in {_FAILURES_TO_ALERT} or more rounds running from {names}"
        return Alert(max(row.round for row in failing), text)

    def _add_metrics(self, record: RoundRecord) -> None:
        for name, detail in record.metric_details.items():
            self.metrics.pop(name, None)
            self.metrics[name] = MetricStatus(
                **vars(detail), name=name, median=record.metrics[name], round=record.round_of(name)
            )
        for name in list(self.metrics)[: -2 * MAX_METRICS]:
            del self.metrics[name]

    def _add_backdoor(self, news: Backdoor, number: int) -> None:
        known = self._backdoors.pop(news.target, None)
        if known is None or known.found_in != news.found_in:
            facts = news.target, news.found_in, news.last_clean_round, news.trigger, news.picture
            known = BackdoorStatus(*facts, None, known.blamed if known else [], 0)
        known.blamed = list(dict.fromkeys([*known.blamed, *news.blamed]))
        known.repaired_in = number if news.repaired else known.repaired_in
        self._backdoors[news.target] = known

    def backdoors(self) -> list[BackdoorStatus]:
        """Those with the latest news."""
        latest = list(self._backdoors.values())[-_MAX_BACKDOORS:]
        return [
            replace(each, blamed=each.blamed[:MAX_LISTED], blamed_count=len(each.blamed))
            for each in sorted(latest, key=lambda each: each.target)
        ]


def _latest(
    client: ClientRecord, record: RoundRecord, earlier: LatestRecord | None
) -> LatestRecord:
    if earlier and record.status == "evaluated":
        return replace(
            earlier, metrics=earlier.metrics | client.metrics, last_heard=record.closed_at
        )
    latest = LatestRecord(**vars(client), round=record.number)
    earlier = earlier or latest
    has_failed = client.is_incident and client.status in ("refused", "missing")
    if not latest.standing and not (has_failed and earlier.standing == "trusted"):
        latest.standing = earlier.standing
    is_unheard = client.status in ("missing", "pending")
    latest.last_heard = earlier.last_heard if is_unheard else record.closed_at
    latest.last_incident = record.number if client.is_incident else earlier.last_incident
    latest.incidents = earlier.incidents + client.is_incident
    latest.failures_in_a_row = (earlier.failures_in_a_row + 1) * has_failed
    return latest


def _concern(row: LatestRecord) -> tuple[bool, bool, bool, int, str]:
    doubts = row.standing != "excluded", row.standing != "suspect", not row.is_incident
    return *doubts, -row.incidents, row.client_id
