"""A run as the operator sees it. These fields are those of `status --json`."""

from dataclasses import dataclass
from typing import Literal

from fedserve.history import ClientRecord, RoundOutline

State = Literal["running", "stalled", "paused", "stopped", "finished", "failed"]
MAX_LISTED = 200


@dataclass(kw_only=True)
class LatestRecord(ClientRecord):
    """A client's latest round, with the latest standing that the rule gave it."""

    round: int


@dataclass
class Alert:
    round: int
    text: str


@dataclass
class BackdoorStatus:
    """What the recent rounds' records say of one backdoor."""

    target: int
    found_in: int
    last_clean_round: int
    trigger: str | None
    picture: str | None
    """A PNG, in base64."""
    repaired_in: int | None
    """The latest round."""
    blamed: list[str]
    blamed_count: int


@dataclass
class OpenRoundStatus:
    number: int
    phase: Literal["collecting", "aggregating"]
    seconds_left: float | None
    awaited: list[str]
    awaited_count: int


@dataclass
class RunStatus:
    name: str
    state: State
    error: str | None
    task: str | None
    rule: str | None
    rounds: int | None
    clients_per_round: int
    min_clients: int | None
    committed: int | None
    connected: int
    open_round: OpenRoundStatus | None
    last_round: RoundOutline | None
    validation_score: float | None
    estimated_attackers: int | None
    alert: Alert | None
    backdoors: list[BackdoorStatus]
    clients: list[LatestRecord]
    client_count: int
