"""Prometheus metrics. No label names a client or a round, so their number stays small."""

from collections import Counter as Tally
from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fedserve.history import ClientRecord, RoundRecord
from fedserve.runs.host import RunHost
from fedserve.runs.run import Run
from fedserve.runs.snapshot import State
from fedserve.server.monitor.status import ServerStatus

# From a small model's rule to a round that takes hours.
_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2, 10, 30, 120, 600, 1800, 7200, 28800)
_REFUSAL_CODES = ("late", "duplicate", "layout", "examples", "values")


def _outcome(client: ClientRecord, is_private: bool) -> str:
    """Anyone may read the metrics, so under privacy they say nothing of an update's values."""
    if is_private:
        return "accepted" if client.status == "refused" else client.status
    return "excluded" if client.status == "accepted" and client.is_incident else client.status


class Metrics(Collector):
    """Use it on the event loop: it reads the runs as they are."""

    def __init__(
        self,
        host: RunHost,
        server: ServerStatus,
        refused_calls: Tally[str],
        between_ranks: Mapping[str, int],
    ) -> None:
        self._host, self._server, self._refused_calls = host, server, refused_calls
        self._between_ranks = between_ranks
        registry = self._registry = CollectorRegistry()
        self._rounds = Counter(
            "fedserve_rounds", "Rounds closed.", ["run", "status"], registry=registry
        )
        self._chosen = Counter(
            "fedserve_rule_chosen", "Rounds won by each rule.", ["run", "rule"], registry=registry
        )
        self._updates = Counter(
            "fedserve_updates",
            "What became of selected clients; excluded means accepted, then left out by the rule.",
            ["run", "outcome"],
            registry=registry,
        )
        self._phases = Histogram(
            "fedserve_round_phase_seconds",
            "Time that a round spent in each phase.",
            ["run", "phase"],
            buckets=_BUCKETS,
            registry=registry,
        )
        ProcessCollector(registry=registry)
        registry.register(self)
        host.listeners.append(self._observe)

    def render(self) -> bytes:
        for name in self._host.runs:  # a series must exist at zero for its first rise to be seen
            for status in ("committed", "abandoned"):
                self._rounds.labels(name, status)
        return generate_latest(self._registry)

    def _observe(self, run: str, record: RoundRecord) -> None:
        if record.status == "evaluated":
            return
        self._rounds.labels(run, record.status).inc()
        if record.status == "committed":
            self._chosen.labels(run, record.chosen).inc()
        for phase, seconds in record.seconds.items():
            self._phases.labels(run, phase).observe(seconds)
        outcomes = Tally(
            _outcome(client, is_private=record.epsilon is not None) for client in record.clients
        )
        for outcome, count in outcomes.items():
            self._updates.labels(run, outcome).inc(count)

    def collect(self) -> Iterator[Metric]:
        runs = list(self._host.runs.values())
        yield from self._gauges(runs)
        states = GaugeMetricFamily(
            "fedserve_run_state", "1 for the state that the run is in.", labels=["run", "state"]
        )
        moved = CounterMetricFamily(
            "fedserve_transfer_bytes",
            "Models sent and updates received.",
            labels=["run", "direction"],
        )
        refused = CounterMetricFamily(
            "fedserve_refused_updates", "Updates refused, by reason.", labels=["run", "reason"]
        )
        for run in runs:
            for state in get_args(State):
                states.add_metric([run.name, state], run.state == state)
            moved.add_metric([run.name, "upload"], run.traffic.uploaded_bytes)
            moved.add_metric([run.name, "download"], run.traffic.downloaded_bytes)
            for code in sorted({*_REFUSAL_CODES, *run.traffic.refusals}):
                if code in ("layout", "values") and run.config.privacy:
                    continue
                refused.add_metric([run.name, code], run.traffic.refusals[code])
        calls = CounterMetricFamily(
            "fedserve_refused_calls", "Calls refused, by gRPC status.", labels=["reason"]
        )
        for reason in sorted({"unauthenticated", "permission_denied", *self._refused_calls}):
            calls.add_metric([reason], self._refused_calls[reason])
        yield from (states, moved, refused, calls)
        if self._between_ranks and not any(run.config.privacy for run in runs):
            shards = CounterMetricFamily(
                "fedserve_shard_bytes", "Moved between rank 0 and the others.", labels=["purpose"]
            )
            for purpose, nbytes in self._between_ranks.items():
                shards.add_metric([purpose], nbytes)
            yield shards
        if expires := self._server.certificate_expires:
            name = "fedserve_certificate_expiry_timestamp_seconds"
            yield GaugeMetricFamily(name, "When the server's certificate expires.", expires)

    def _gauges(self, runs: list[Run]) -> Iterator[Metric]:
        families = {
            name: GaugeMetricFamily(f"fedserve_{name}", meaning, labels=["run"])
            for name, meaning in {
                "committed_rounds": "Rounds committed to the current model.",
                "connected_clients": "Clients that are waiting or training.",
                "awaited_clients": "Clients that the open round still waits for.",
                "validation_score": "The current model's score on the server's data.",
                "best_round": "The round whose model is the best so far.",
                "estimated_attackers": "The rule's latest estimate.",
                "alert": "1 while there is something that the operator must act on.",
                "backdoors": "Classes for which the recent rounds found a backdoor.",
                "privacy_epsilon": "The most that any site has spent.",
                "privacy_sites_spent": "Sites that cannot afford another round.",
                "last_round_timestamp_seconds": "When the latest round closed.",
            }.items()
        }
        reported = GaugeMetricFamily(
            "fedserve_site_metric",
            "What the sites last reported.",
            labels=["run", "name", "statistic"],
        )
        for run in runs:
            status = run.snapshot(with_sites=False)
            for metric in () if run.config.privacy else status.metrics:
                for statistic in ("median", "mean", "worst", "sites"):
                    reported.add_metric(
                        [run.name, metric.name, statistic], getattr(metric, statistic)
                    )
            values = {
                "committed_rounds": status.committed,
                "connected_clients": status.connected,
                "awaited_clients": status.open_round.awaited_count if status.open_round else 0,
                "validation_score": status.validation_score,
                "best_round": status.best.round if status.best else None,
                "estimated_attackers": status.estimated_attackers,
                "alert": bool(status.alert) or status.state == "stalled",
                "backdoors": len(status.backdoors),
                "privacy_epsilon": status.privacy.epsilon if status.privacy else None,
                "privacy_sites_spent": status.privacy.sites_spent if status.privacy else None,
                "last_round_timestamp_seconds": status.last_round.closed_at
                if status.last_round
                else None,
            }
            for name, value in values.items():
                if value is not None:
                    families[name].add_metric([run.name], value)
        yield from (*families.values(), reported)
