"""Searches a run's whole record for what went wrong, newest first."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fedserve.history import RoundRecord
from fedserve.store.reader import RunReader

_ENOUGH, _RECORDS_PER_READ, _SECONDS = 50, 50, 2.0


class Incident(NamedTuple):
    round: int
    site: str | None
    what: str
    reason: str | None


def incidents(folder: Path, site: str, before: int | None) -> tuple[list[Incident], int | None]:
    """Of the sites whose names hold `site`. Also the round before which to go on, if any."""
    found: list[Incident] = []
    until = time.monotonic() + _SECONDS
    with RunReader(folder) as stored:
        while records := stored.history_before(before, _RECORDS_PER_READ):
            for record in records:
                if len(found) >= _ENOUGH or time.monotonic() > until:
                    return found, before
                found += (x for x in _of(record) if site.casefold() in (x.site or "").casefold())
                before = record.number
    return found, None


def _of(record: RoundRecord) -> Iterator[Incident]:
    if record.status in ("abandoned", "rolled-back"):
        yield Incident(record.number, None, record.status, record.reason)
    for what, text in (("alert", record.alert), ("withheld", record.withheld)):
        if text:
            yield Incident(record.number, None, what, text)
    for client in record.clients:
        if client.is_incident:
            what = "left out" if client.status == "accepted" else client.status
            yield Incident(record.number, client.client_id, what, client.reason or client.standing)
