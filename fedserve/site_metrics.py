"""The numbers that sites report, and the limits on them."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

MAX_METRICS = 32
"""In one report."""
MAX_MAGNITUDE = 1e100
LOWER_IS_BETTER = (
    *("*loss*", "*error*", "*mse*", "*mae*", "*nll*", "*perplexity*", "*ppl*", "*brier*"),
    *("wer", "cer", "epsilon", "*seconds*"),
)
_NAME = re.compile(r"[^\W_][\w ./@:%()+-]{0,63}")

Metrics = dict[str, float | None]
"""None stands for NaN, infinity and anything beyond `MAX_MAGNITUDE`."""


class Evaluation(NamedTuple):
    """One site's, of a model as it was loaded."""

    metrics: Metrics
    examples: int | None = None


def is_metric_name(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


def within_limits(reported: Mapping[str, Any]) -> Metrics:
    names = sorted(filter(is_metric_name, reported))[:MAX_METRICS]
    return {
        name: reported[name] if abs(reported[name]) <= MAX_MAGNITUDE else None for name in names
    }


def direction(name: str, lower_is_better: Iterable[str]) -> int:
    """1 if higher is better, and -1 if lower is."""
    return -1 if any(fnmatchcase(name.lower(), each.lower()) for each in lower_is_better) else 1
