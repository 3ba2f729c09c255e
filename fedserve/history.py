"""The audit record of one round: who was selected, refused and weighted how."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, Self

ClientStatus = Literal["accepted", "refused", "declined", "failed", "missing", "pending"]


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
    status: Literal["committed", "abandoned", "rolled-back"]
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

    @property
    def repaired_classes(self) -> list[int]:
        return [backdoor.target for backdoor in self.backdoors if backdoor.repaired]


@dataclass
class RoundRecord(RoundOutline):
    clients: list[ClientRecord] = field(default_factory=list)

    def outline(self) -> RoundOutline:
        return RoundOutline(**{key: v for key, v in vars(self).items() if key != "clients"})

    def to_json(self) -> str:
        return json.dumps(self, default=vars, allow_nan=False)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        clients = [ClientRecord(**row) for row in fields["clients"]]
        backdoors = [Backdoor(**row) for row in fields.get("backdoors", ())]
        return cls(**{**fields, "clients": clients, "backdoors": backdoors})
