"""What a run's recent rounds say about it and about each client, kept in memory for `status`."""

from collections import OrderedDict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from fedserve.errors import StateError
from fedserve.history import Backdoor, RoundOutline, RoundRecord
from fedserve.runs.snapshot import MAX_LISTED, Alert, BackdoorStatus, LatestRecord
from fedserve.store.reader import RunReader

MAX_CLIENTS = 2000
_MAX_BACKDOORS = 10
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
        self.alert: Alert | None = None
        self._backdoors: dict[int, BackdoorStatus] = {}

    @classmethod
    def recall(cls, folder: Path, clients_per_round: int) -> Self:
        """As much as can be read: loading the run reports any damage."""
        recent = cls()
        with suppress(StateError), RunReader(folder) as stored:
            for record in stored.history(last=recent_rounds(clients_per_round)):
                recent.add(record)
        return recent

    def add(self, record: RoundRecord) -> None:
        self.last_round = record.outline()
        if record.status == "rolled-back":
            return
        if record.status == "committed":
            self.validation_score = record.validation_score
        if record.chosen:  # else the rule did not run, and its last word stands
            self.estimated_attackers = record.estimated_attackers
            self.alert = Alert(record.number, record.alert) if record.alert else None
        for backdoor in record.backdoors:
            self._add_backdoor(backdoor, record.number)
        for client in record.clients:
            earlier = self.clients.pop(client.client_id, None)
            latest = self.clients[client.client_id] = LatestRecord(
                **vars(client), round=record.number
            )
            if earlier and not latest.standing:
                latest.standing = earlier.standing
        while len(self.clients) > MAX_CLIENTS:
            self.clients.popitem(last=False)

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

    def of_most_concern(self, limit: int) -> list[LatestRecord]:
        return sorted(self.clients.values(), key=_concern)[:limit]


def _concern(row: LatestRecord) -> tuple[bool, bool, bool, str]:
    return row.standing != "excluded", row.standing != "suspect", not row.reason, row.client_id
