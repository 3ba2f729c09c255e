"""Which of the kept models is the best. The best is always kept, so it is also the run's."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fedserve.config import RunConfig
from fedserve.site_metrics import direction

_USUAL_METRICS = ("accuracy", "loss")


@dataclass(frozen=True)
class Scores:
    """One kept model's."""

    version: int
    validation: float | None = None
    sites: dict[str, float] = field(default_factory=dict)
    """The medians of the sites' evaluation."""


@dataclass(frozen=True)
class Best:
    round: int
    metric: str | None
    """A site metric; None is the validation score."""
    value: float


def best_of(scores: Mapping[int, Scores], config: RunConfig) -> Best | None:
    """The earliest of equals."""
    metric = config.best_by or _usual_metric(scores)
    sign, values = (
        direction(metric, config.lower_is_better) if metric else 1,
        _values(scores, metric),
    )
    number = max(sorted(values), key=lambda number: sign * values[number], default=None)
    return None if number is None else Best(number, metric, values[number])


def has_levelled_off(scores: Mapping[int, Scores], config: RunConfig) -> bool:
    """Whether `early_stop_rounds` later models have been scored, and none was better."""
    if not (config.early_stop_rounds and (best := best_of(scores, config))):
        return False
    if best.metric:  # the final model's evaluation must not set a run going again that has ended
        scores = {number: scores[number] for number in sorted(scores)[:-1]}
        if not (best := best_of(scores, config)):
            return False
    latest = max(_values(scores, best.metric))
    return scores[latest].version - scores[best.round].version >= config.early_stop_rounds


def _usual_metric(scores: Mapping[int, Scores]) -> str | None:
    if _values(scores, None):
        return None
    names = sorted({name for each in scores.values() for name in each.sites})
    only = names[0] if len(names) == 1 else None
    return next((name for name in _USUAL_METRICS if name in names), only)


def _values(scores: Mapping[int, Scores], metric: str | None) -> dict[int, float]:
    found = {k: x.sites.get(metric) if metric else x.validation for k, x in scores.items()}
    return {number: value for number, value in found.items() if value is not None}
