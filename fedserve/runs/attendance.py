"""What each site is doing, as far as its calls tell, and when it was last heard."""

import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import get_args

from fedserve.rounds.machine import RoundMachine
from fedserve.runs.snapshot import MAX_LISTED, LatestRecord, SiteState, SiteStatus

_STATES: tuple[SiteState, ...] = get_args(SiteState)
_EXAMINED = 1000
"""Of the enrolled sites, and of those heard last, so that `status` stays quick."""
_OVERDUE = 2
"""Times the usual length of training."""


@dataclass
class _Heard:
    at: float
    ending: SiteState | None = None
    note: str | None = None
    began_work: float | None = None
    usual_work: float | None = None


class Attendance:
    def __init__(self, idle_seconds: float, most_sites: int) -> None:
        self._idle_seconds, self._most_sites = idle_seconds, most_sites
        self._heard: OrderedDict[str, _Heard] = OrderedDict()  # longest unheard first
        self._anyones_work: float | None = None

    def heard(self, client: str, ending: SiteState | None = None, note: str | None = None) -> None:
        site = self._heard.setdefault(client, _Heard(0))
        site.at, site.ending, site.note = time.time(), ending, note
        self._heard.move_to_end(client)
        if len(self._heard) > self._most_sites:
            self._heard.popitem(last=False)

    def began_work(self, client: str) -> None:
        self.heard(client)
        self._heard[client].began_work = time.time()

    def ended_work(self, client: str) -> None:
        self.heard(client)
        site = self._heard[client]
        if site.began_work:
            site.usual_work = self._anyones_work = site.at - site.began_work
            site.began_work = None

    def is_silent(self, client: str) -> bool:
        """A site makes no calls while it trains, so only its taking far too long shows its end."""
        site = self._heard.get(client)
        if site is None:
            return True
        usual = site.usual_work or self._anyones_work
        return bool(usual and time.time() - site.at > max(self._idle_seconds, _OVERDUE * usual))

    def sites(
        self,
        machine: RoundMachine | None,
        enrolled: Iterable[str],
        records: Mapping[str, LatestRecord],
    ) -> list[SiteStatus]:
        """Those of most concern, in that order."""
        known = (
            enrolled,
            reversed(self._heard),
            machine.awaited() if machine else (),
            reversed(list(records)),
        )
        now = time.monotonic()
        ranked = sorted(
            (_STATES.index(self._state(machine, client, now)), client)
            for client in set(chain.from_iterable(islice(names, _EXAMINED) for names in known))
        )
        found = []
        for rank, client in ranked[:MAX_LISTED]:
            site, record = self._heard.get(client), records.get(client)
            last_heard = site.at if site else record.last_heard if record else None
            found.append(SiteStatus(client, _STATES[rank], last_heard, site.note if site else None))
        return found

    def _state(self, machine: RoundMachine | None, client: str, now: float) -> SiteState:
        site = self._heard.get(client)
        if site and site.ending:
            return site.ending
        if machine and client in machine.barred:
            return "spent"
        if machine and machine.work_for(client):
            return "silent" if self.is_silent(client) else "training"
        return "waiting" if machine and machine.presence.has(client, now) else "absent"
