"""The audit record of one round: who was selected, refused and weighted how."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from fedserve.site_metrics import Metrics

ClientStatus = Literal["accepted", "refused", "declined", "failed", "missing", "pending"]
NO_WEIGHT, RUN_STOPPED = "the rule gave it no weight", "the operator stopped the run"
_ROUTINE = {"accepted": NO_WEIGHT, "missing": RUN_STOPPED}
"""A site words the reasons of the other statuses itself, so none of those is routine."""


@dataclass
class ClientRecord:
    client_id: str
    status: ClientStatus
    """`failed`: it left on an exception. `missing`: nothing came in time. `pending`: it may still
    join a later round."""
    reason: str | None = None
    """Why it has no update in the round, or why its update was left out."""
    reported_examples: int | None = None
    examples: int | None = None
    """The count that was used, after capping."""
    staleness: int = 0
    weight: float | None = None
    score: float | None = None
    standing: str | None = None
    metrics: Metrics = field(default_factory=dict)
    """As reported, from its evaluation and with its update."""
    epsilon: float | None = None
    """Under privacy, what it has spent with this round, if the round cost it anything."""

    @property
    def is_incident(self) -> bool:
        """Whether something went wrong, beyond the rule's routine choice of other updates."""
        usual = _ROUTINE.get(self.status)
        routine = self.reason is None or bool(usual and self.reason.startswith(usual))
        return not routine or self.standing in ("suspect", "excluded")


@dataclass
class MetricDetail:
    """What stands beside a metric's median."""

    source: Literal["evaluate", "submit"]
    sites: int
    mean: float
    """Weighted by examples. One site can move it at will."""
    worst: float
    worst_site: str


@dataclass
class Change:
    """Of one setting."""

    key: str
    before: Any
    after: Any
    by: str
    """An operator's name, or "the config"."""
    at: float


@dataclass
class Backdoor:
    """What a round did about one."""

    target: int
    """The class that its trigger brings about."""
    found_in: int
    last_clean_round: int
    """The last whose model was searched and showed no sign of it; 0 is the initial model."""
    repaired: bool = False
    """Whether the server's own training, to unlearn it, entered this round's model."""
    blamed: list[str] = field(default_factory=list)
    """The clients that taught it again in this round."""
    trigger: str | None = None
    """In words. Only the round that found it has this and the picture."""
    picture: str | None = None
    """A PNG, in base64."""


@dataclass
class RoundOutline:
    """A round without its clients."""

    number: int
    status: Literal["committed", "abandoned", "rolled-back", "evaluated"]
    """`evaluated`: no training, but the sites' evaluation of the final model."""
    rule: str
    opened_at: float
    closed_at: float
    chosen: str | None = None
    reason: str | None = None
    """Why the round was abandoned or rolled back."""
    model_hash: str | None = None
    validation_score: float | None = None
    """Of the very model that was committed."""
    candidates: dict[str, float | None] = field(default_factory=dict)
    estimated_attackers: int | None = None
    alert: str | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    """By phase: collect (open to close), download, ingest, rule, validation, commit."""
    withheld: str | None = None
    """What verification kept out of the model, and why."""
    backdoors: list[Backdoor] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    """The median over the sites, of each metric that most of them report."""
    metric_details: dict[str, MetricDetail] = field(default_factory=dict)
    evaluated_round: int | None = None
    """Whose model the sites loaded, and so evaluated; 0 is the initial model."""
    config: dict[str, Any] = field(default_factory=dict)
    """The training settings that the sites got."""
    changes: list[Change] = field(default_factory=list)
    """Those that took effect with this round."""
    rolled_back_at: float | None = None
    epsilon: float | None = None
    """Under privacy, the most that any site has spent so far."""

    def add_alert(self, text: str) -> None:
        self.alert = f"{self.alert}; {text}" if self.alert else text

    def round_of(self, metric: str) -> int:
        """An evaluation belongs to the round that made the model."""
        is_evaluation = self.metric_details[metric].source == "evaluate"
        return (self.evaluated_round or 0) if is_evaluation else self.number

    @property
    def repaired_classes(self) -> list[int]:
        return [backdoor.target for backdoor in self.backdoors if backdoor.repaired]


@dataclass
class RoundRecord(RoundOutline):
    clients: list[ClientRecord] = field(default_factory=list)

    @property
    def updates_used(self) -> int:
        return sum(row.status == "accepted" and not row.reason for row in self.clients)

    def outline(self) -> RoundOutline:
        return RoundOutline(**{key: v for key, v in vars(self).items() if key != "clients"})

    def to_json(self) -> str:
        return json.dumps(self, default=vars, allow_nan=False)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        details = fields.get("metric_details", {})
        nested: dict[str, Any] = {
            "clients": [ClientRecord(**row) for row in fields["clients"]],
            "backdoors": [Backdoor(**row) for row in fields.get("backdoors", ())],
            "changes": [Change(**row) for row in fields.get("changes", ())],
            "metric_details": {name: MetricDetail(**row) for name, row in details.items()},
        }
        return cls(**(fields | nested))
