"""An MLflow run for each of the server's, in the experiment "fedserve"."""

import os
import re
from typing import Any

from fedserve.history import RoundRecord
from fedserve.server.monitor.trackers.base import scalars

_EXPERIMENT, _BOOKMARK = "fedserve", "fedserve.last_round"
_BATCH = 900  # MLflow takes 1,000 at once


class MlflowRun:
    def __init__(self, uri: str, title: str) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient

        client = self._client = MlflowClient(uri)
        known = client.get_experiment_by_name(_EXPERIMENT)
        experiment = known.experiment_id if known else client.create_experiment(_EXPERIMENT)
        earlier = client.search_runs([experiment], f"run_name = '{title}'")  # a name has no quotes
        run: Any = earlier[0] if earlier else client.create_run(experiment, run_name=title)
        self._id, self.last_round = run.info.run_id, int(run.data.tags.get(_BOOKMARK, 0))
        client.update_run(self._id, "RUNNING")

    def add(self, record: RoundRecord) -> None:
        from mlflow.entities import Metric

        moment = round(1000 * record.closed_at)
        metrics = [Metric(_key(name), value, moment, step) for name, step, value in scalars(record)]
        for start in range(0, len(metrics), _BATCH):
            self._client.log_batch(self._id, metrics[start : start + _BATCH])
        self._client.set_tag(self._id, _BOOKMARK, record.number)
        self.last_round = record.number

    def close(self) -> None:
        self._client.set_terminated(self._id)


def _key(name: str) -> str:
    """MLflow takes fewer marks, and nothing that could be read as a path's `..`."""
    return re.sub(r"[^\w ./-]|(?<=/)[./]", "_", name)
