"""A Flower strategy that aggregates with fedserve's checks, rules and kernels."""

import logging
import time
from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from fedserve.config import RunConfig, ServerConfig
from fedserve.errors import UpdateRefused
from fedserve.flower.replies import read_update, usable_metrics
from fedserve.history import ClientRecord, RoundRecord
from fedserve.kernels.base import Vector
from fedserve.rounds.assignments import Entry
from fedserve.rounds.optimizers import Moments
from fedserve.server.combiner import Abandoned, combine
from fedserve.server.plan import Embedding, Plan, make_plan
from fedserve.tasks.task import Task
from fedserve.tensors.access import load_into
from fedserve.tensors.state import ModelState

log = logging.getLogger("flwr")


class Robust(FedAvg):
    """Takes the place of `FedAvg`, and all of its arguments.

    `rule`, `rule_params`, `min_clients` and `optimizer` mean what they do in a server's config.
    A `task` with validation data allows `ensemble` and `guard`. `history` has each round's record.
    """

    def __init__(
        self,
        *arguments: Any,
        rule: str | None = None,
        rule_params: Mapping[str, Any] | None = None,
        min_clients: int | None = None,
        optimizer: str | Mapping[str, Any] = "sgd",
        task: Task | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        self.history: list[RoundRecord] = []
        self._task = task
        self._run = {
            "rule": rule,
            "rule_params": rule_params or {},
            "min_clients": min_clients,
            "optimizer": optimizer,
        }
        self._plan: Plan | None = None
        self._moments: Moments = {}
        self._notes: dict[str, Any] = {}
        self._vectors: dict[str, Any] = {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(super().configure_train(server_round, arrays, config, grid))
        self._opened_at = time.time()
        self._arrays = {name: array.numpy() for name, array in arrays.items()}
        if messages and (not self._plan or self._plan.config.clients_per_round != len(messages)):
            run = RunConfig.parse({**self._run, "clients_per_round": len(messages)})
            task = self._task or Task(self._arrays)
            self._plan, _ = make_plan(run, ServerConfig(), Embedding(task=task))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if (plan := self._plan) is None:
            return None, None
        rule = plan.meaning["rule"]
        record = RoundRecord(server_round, "committed", rule, self._opened_at, time.time())
        self.history.append(record)
        state = ModelState.of(self._arrays, plan.layout)
        entries, rows, accepted = self._screen(plan, state, replies, record)
        vectors: ChainMap[str, Any] = ChainMap({}, self._vectors)
        try:
            if shortfall := plan.policy.shortfall(len(entries)):
                raise Abandoned(shortfall)
            state, self._moments = combine(
                plan, state, self._moments, entries, rows, record, self._notes, vectors
            )
        except Abandoned as reason:
            record.status, record.reason = "abandoned", str(reason)
            log.warning("round %d leaves the model as it is: %s", server_round, reason)
            return None, None
        self._vectors.update(vectors.maps[0])
        load_into(self._arrays, state.tensors())
        arrays = ArrayRecord({name: Array(values) for name, values in self._arrays.items()})
        return arrays, self._metrics(accepted, self.train_metrics_aggr_fn)

    def _screen(
        self, plan: Plan, state: ModelState, replies: Iterable[Message], record: RoundRecord
    ) -> tuple[list[Entry], list[Vector], list[Message]]:
        rows: list[Vector] = []
        entries, accepted, start = [], [], state.tensors()
        for reply in sorted(replies, key=lambda reply: reply.metadata.src_node_id):
            client = ClientRecord(str(reply.metadata.src_node_id), "accepted")
            record.clients.append(client)
            try:
                row, update = read_update(reply, self.weighted_by_key, start, plan)
            except UpdateRefused as refusal:
                client.status, client.reason = "refused", refusal.reason
                log.warning("refused the update from node %s: %s", client.client_id, refusal)
                continue
            client.reported_examples = update.examples
            entries.append(Entry(len(rows), update, client))
            rows.append(row)
            accepted.append(reply)
        return entries, rows, accepted

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self._metrics(replies, self.evaluate_metrics_aggr_fn)

    def _metrics(self, replies: Iterable[Message], aggregate: Any) -> MetricRecord | None:
        contents = usable_metrics(replies, self.weighted_by_key)
        return aggregate(contents, self.weighted_by_key) if contents else None
