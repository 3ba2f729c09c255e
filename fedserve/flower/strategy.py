"""A Flower strategy that aggregates with fedserve's own engine."""

import logging
import time
from collections.abc import Iterable, Mapping
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from fedserve.config import RunConfig
from fedserve.engine.engine import run_round
from fedserve.engine.setup import Setup, set_up
from fedserve.engine.state import Collected, Contribution, EngineState, Floats32, Moments, Result
from fedserve.errors import UpdateRefused
from fedserve.flower.replies import read_update, usable_metrics
from fedserve.history import ClientRecord, RoundRecord
from fedserve.kernels.devices import DeviceChoice
from fedserve.tasks.task import Task
from fedserve.tensors.named import load_into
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
        self._device = DeviceChoice()
        self._setup: Setup | None = None
        self._moments: Moments = {}
        self._notes: Mapping[str, Any] = {}
        self._vectors: dict[str, Floats32] = {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(super().configure_train(server_round, arrays, config, grid))
        self._opened_at = time.time()
        self._arrays = {name: array.numpy() for name, array in arrays.items()}
        if messages and (not self._setup or self._setup.config.clients_per_round != len(messages)):
            run = RunConfig.parse({**self._run, "clients_per_round": len(messages)})
            self._setup = self._set_up(run)
        return messages

    def _set_up(self, run: RunConfig) -> Setup:
        task = self._task or Task(self._arrays)
        return self._device.attempt(lambda backend: set_up(run, task, backend))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if (setup := self._setup) is None:
            return None, None
        replies = list(replies)
        try:
            result, accepted = self._play(setup, server_round, replies)
        except Exception as error:
            if not self._device.gives_up_gpu(error):
                raise
            self._setup = self._set_up(setup.config)
            result, accepted = self._play(self._setup, server_round, replies)
        self.history.append(record := result.record)
        self._moments, self._notes = result.state.moments, result.state.notes
        self._vectors.update(result.vectors)
        if record.alert:
            log.error("round %d: %s", server_round, record.alert)
        if record.status != "committed":
            log.warning("round %d leaves the model as it is: %s", server_round, record.reason)
            return None, None
        load_into(self._arrays, result.state.model.tensors())
        arrays = ArrayRecord({name: Array(values) for name, values in self._arrays.items()})
        return arrays, self._metrics(accepted, self.train_metrics_aggr_fn)

    def _play(
        self, setup: Setup, number: int, replies: Iterable[Message]
    ) -> tuple[Result, list[Message]]:
        """Also gives the accepted replies. It changes no state, so it can be done again."""
        closed_at, model = time.time(), ModelState.of(self._arrays, setup.layout)
        sent, refused, accepted = self._screen(setup, model, replies)
        before = EngineState(model, self._moments, self._notes, self._vectors)
        collected = Collected(number, self._opened_at, closed_at, sent, refused)
        return run_round(setup, before, collected), accepted

    def _screen(
        self, setup: Setup, model: ModelState, replies: Iterable[Message]
    ) -> tuple[list[Contribution], list[ClientRecord], list[Message]]:
        sent, refused, accepted, start = [], [], [], model.tensors()
        for reply in sorted(replies, key=lambda reply: reply.metadata.src_node_id):
            node = str(reply.metadata.src_node_id)
            try:
                sent.append(read_update(reply, self.weighted_by_key, start, setup))
                accepted.append(reply)
            except UpdateRefused as refusal:
                refused.append(ClientRecord(node, "refused", refusal.reason))
                log.warning("refused the update from node %s: %s", node, refusal)
        return sent, refused, accepted

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self._metrics(replies, self.evaluate_metrics_aggr_fn)

    def _metrics(self, replies: Iterable[Message], aggregate: Any) -> MetricRecord | None:
        contents = usable_metrics(replies, self.weighted_by_key)
        return aggregate(contents, self.weighted_by_key) if contents else None
