"""Sums up what the sites report. Any of them may lie, so the headline is the median."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean, median, median_low
from typing import Literal, NamedTuple

from fedserve.engine.weigh import MEDIAN_MULTIPLE
from fedserve.history import MetricDetail, RoundRecord
from fedserve.site_metrics import Evaluation, direction

Source = Literal["evaluate", "submit"]


class _Reading(NamedTuple):
    site: str
    value: float | None
    examples: int | None


def summarise(
    record: RoundRecord, evaluations: Mapping[str, Evaluation], lower_is_better: Iterable[str]
) -> None:
    """Adds the evaluations to the clients' own `metrics`, and sums all up in the record's."""
    if not (evaluations or any(client.metrics for client in record.clients)):
        return
    readings: dict[tuple[Source, str], list[_Reading]] = defaultdict(list)
    reporters: Counter[Source] = Counter()
    for client in record.clients:
        evaluated, examples = evaluations.get(client.client_id) or Evaluation({})
        reports: dict[Source, Evaluation] = {
            "submit": Evaluation(client.metrics, client.reported_examples),
            "evaluate": Evaluation(evaluated, examples or client.reported_examples),
        }
        client.metrics = evaluated | client.metrics
        for source, report in reports.items():
            reporters[source] += bool(report.metrics)
            for name, value in report.metrics.items():
                readings[source, name].append(_Reading(client.client_id, value, report.examples))
    # Of two with one name, the one that more sites report comes last, and stands.
    for (source, name), found in sorted(readings.items(), key=lambda x: (x[0][1], len(x[1]))):
        values = {each.site: each.value for each in found if each.value is not None}
        if 2 * len(values) > reporters[source]:  # else one site could make up a headline
            sign = direction(name, lower_is_better)
            worst = min(values, key=lambda site: sign * values[site])
            mean = fmean(values.values(), _weights([x.examples for x in found if x.site in values]))
            record.metrics[name] = median(values.values())
            record.metric_details[name] = MetricDetail(
                source, len(values), mean, values[worst], worst
            )


def _weights(counts: list[int | None]) -> list[int]:
    usual = median_low([count for count in counts if count] or [1])
    return [min(count or usual, MEDIAN_MULTIPLE * usual) for count in counts]
