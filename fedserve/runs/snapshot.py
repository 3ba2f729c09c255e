"""A run as the operator sees it. These fields are those of `status --json`."""

from dataclasses import dataclass, field
from typing import Literal

from fedserve.history import Change, ClientRecord, MetricDetail, RoundOutline
from fedserve.store.best import Best

State = Literal["running", "stalled", "paused", "stopped", "finished", "failed"]
SiteState = Literal["turned-away", "silent", "absent", "left", "spent", "training", "waiting"]
"""In order of concern."""
MAX_LISTED = 200


@dataclass(kw_only=True)
class LatestRecord(ClientRecord):
    """A client's latest round, with the latest standing that the rule gave it."""

    round: int
    last_heard: float | None = None
    """When the latest round that it answered closed."""
    incidents: int = 0
    """Recent rounds in which it was refused, missing or left out, or declined."""
    last_incident: int | None = None
    failures_in_a_row: int = 0
    """Rounds in which it was refused or missing."""


@dataclass
class SiteStatus:
    name: str
    state: SiteState
    last_heard: float | None
    note: str | None
    """Why it left or was turned away."""
    epsilon: float | None = None


@dataclass
class PrivacyStatus:
    epsilon: float
    """The most that any site has spent."""
    delta: float
    limit: float | None
    clip: float
    noise_multiplier: float
    sites_spent: int
    """Those that cannot afford another round."""
    is_out_of_budget: bool


@dataclass
class MetricStatus(MetricDetail):
    """A site metric, as last reported."""

    name: str
    median: float
    round: int
    """Whose model was evaluated, or in which the metric was submitted."""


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
    metrics: list[MetricStatus]
    sites: list[SiteStatus] = field(default_factory=list)
    best: Best | None = None
    stopped_early: bool = False
    pending_changes: list[Change] = field(default_factory=list)
    """They take effect with the next round."""
    privacy: PrivacyStatus | None = None
