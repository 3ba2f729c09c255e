"""Which sites a server waits for before it exits, so that each can fetch the final model."""

from fedserve.rounds.presence import Presence
from fedserve.runs.recent import RecentHistory

_STRANGERS_SECONDS = 5  # a site that is waiting for a server calls more often than this


class ExpectedSites:
    def __init__(self, idle_seconds: float, deadline_seconds: float) -> None:
        self._idle, self._busy = Presence(idle_seconds), Presence(idle_seconds)
        self._anyone_until = 0.0
        self.allow_for(deadline_seconds)

    def allow_for(self, deadline_seconds: float) -> None:
        self.longest_wait = self._busy.idle_seconds = 2 * deadline_seconds + self._idle.idle_seconds

    def heard(self, client: str, now: float, *, busy: bool = False) -> None:
        """A `busy` site has work, and makes no calls until it asks for more."""
        self.forget(client)
        for sites in (self._idle, self._busy):
            sites.expire(now)
        (self._busy if busy else self._idle).seen(client, now)

    def renew(self, client: str, now: float) -> None:
        self.heard(client, now, busy=client in self._busy)

    def forget(self, client: str) -> None:
        self._idle.forget(client)
        self._busy.forget(client)

    def recall(self, recent: RecentHistory, now: float) -> None:
        """After a restart, any site of the recent rounds may be on its way."""
        self._anyone_until = now + _STRANGERS_SECONDS
        last = recent.last_round.number if recent.last_round else 0
        for client, record in recent.clients.items():
            late = record.round == last and record.status in ("missing", "pending")
            self.heard(client, now, busy=late)

    def names(self, now: float) -> list[str]:
        return sorted([*self._idle.at(now), *self._busy.at(now)])

    def any(self, now: float) -> bool:
        return now < self._anyone_until or self._idle.count(now) + self._busy.count(now) > 0
