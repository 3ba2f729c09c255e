"""What a tracker is, and the numbers that it gets."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple, Protocol

from fedserve.history import RoundRecord
from fedserve.site_metrics import MAX_METRICS, is_metric_name

_MOST_SITES = 20
"""With more in a round, there is no curve for each."""


class Tracker(Protocol):
    last_round: int
    """The latest that it has been given."""

    def add(self, record: RoundRecord) -> None: ...

    def close(self) -> None: ...


class Scalar(NamedTuple):
    name: str
    step: int
    value: float


def title(run: str, first: RoundRecord) -> str:
    """Tells a run from an earlier one of the same name."""
    return f"{run}-{datetime.fromtimestamp(first.opened_at, UTC):%Y%m%d-%H%M%S-%f}"[:-3]


def scalars(record: RoundRecord) -> Iterator[Scalar]:
    if record.status == "rolled-back":
        return
    is_private = record.epsilon is not None  # then nothing leaves that no noise covers
    for name, detail in () if is_private else record.metric_details.items():
        values = {"median": record.metrics[name], "mean": detail.mean, "worst": detail.worst}
        for client in record.clients if len(record.clients) <= _MOST_SITES else ():
            if (value := client.metrics.get(name)) is not None:
                values[f"sites/{client.client_id}"] = value
        for kind, value in values.items():
            yield Scalar(f"{name}/{kind}", record.round_of(name), value)
    if record.status == "evaluated":
        return
    settings = [name for name in record.config if is_metric_name(name)][:MAX_METRICS]
    numbers = {
        "server/validation_score": record.validation_score,
        "server/estimated_attackers": record.estimated_attackers,
        "server/updates_used": None if is_private else record.updates_used,
        "server/epsilon": record.epsilon,
        "server/round_seconds": record.closed_at - record.opened_at,
        **{f"config/{name}": record.config[name] for name in settings},
    }
    for name, number in numbers.items():
        if isinstance(number, int | float):
            yield Scalar(name, record.number, float(number))
