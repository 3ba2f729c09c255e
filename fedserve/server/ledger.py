"""What a run's recent rounds say about each client, kept in memory for `status`."""

from collections import OrderedDict
from pathlib import Path
from typing import Any

from fedserve.history import RoundRecord
from fedserve.store.reader import RunReader

MAX_CLIENTS = 2000
_MAX_ROUNDS, _MAX_CLIENT_RECORDS = 1000, 20_000


def recent_rounds(clients_per_round: int) -> int:
    """How many of a run's latest records can be read in a moment."""
    return min(_MAX_ROUNDS, max(2, _MAX_CLIENT_RECORDS // clients_per_round))


class Ledger:
    def __init__(self) -> None:
        self._clients: OrderedDict[str, dict[str, Any]] = OrderedDict()  # longest unseen first
        self.validation_score: float | None = None
        self.estimated_attackers: int | None = None
        self.alert: dict[str, Any] | None = None

    def recall(self, folder: Path, clients_per_round: int) -> None:
        with RunReader(folder) as stored:
            for record in stored.history(last=recent_rounds(clients_per_round)):
                self.add(record)

    def add(self, record: RoundRecord) -> None:
        if record.status == "rolled-back":
            return
        if record.status == "committed":
            self.validation_score = record.validation_score
        if record.chosen:  # else the rule did not run, and its last word stands
            self.estimated_attackers = record.estimated_attackers
            self.alert = {"round": record.number, "text": record.alert} if record.alert else None
        for client in record.clients:
            earlier = self._clients.pop(client.client_id, {})
            standing = client.standing or earlier.get("standing")
            row = {**vars(client), "round": record.number, "standing": standing}
            self._clients[client.client_id] = row
        while len(self._clients) > MAX_CLIENTS:
            self._clients.popitem(last=False)

    def __len__(self) -> int:
        return len(self._clients)

    def clients(self, limit: int) -> list[dict[str, Any]]:
        """Each client's latest round. Those with something against them come first."""
        return sorted(self._clients.values(), key=_concern)[:limit]


def _concern(row: dict[str, Any]) -> tuple[bool, bool, bool, str]:
    standing = row["standing"]
    return standing != "excluded", standing != "suspect", not row["reason"], row["client_id"]
