"""The server's state as plain data, for `fedserve status` and the dashboard.

These classes are its schema: `make protos` writes protos/fedserve/v1/status.schema.json from them.
"""

import json
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from fedserve.runs.run import Run
from fedserve.runs.snapshot import RunStatus


@dataclass
class ServerStatus:
    address: str
    started_at: float
    http: str | None = None
    tls: bool = False
    enrolled_only: bool = False
    certificate_expires: float | None = None


@dataclass
class Status:
    """What `fedserve status --json` prints. Times are seconds since 1970."""

    version: Literal[1]
    time: float
    server: ServerStatus
    runs: list[RunStatus]


def status_json(server: ServerStatus, runs: Iterable[Run]) -> str:
    return json.dumps(
        Status(1, time.time(), server, [run.snapshot() for run in runs]), default=vars
    )


def schema_json() -> str:
    from pydantic import TypeAdapter

    return json.dumps(TypeAdapter(Status).json_schema(mode="serialization"), indent=1)
