"""Federated-learning aggregation that stays right when clients lie, break or vanish."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedserve.errors import ConfigError, ConnectionFailed, FedserveError, UpdateRefused

if TYPE_CHECKING:
    from fedserve.client.client import Client
    from fedserve.rules.aggregate import aggregate, explain
    from fedserve.server.embedded import Server
    from fedserve.tasks.dataset import Examples, SimulationTask, TaskData
    from fedserve.tasks.task import Task
    from fedserve.tensors.files import load_weights

__all__ = [
    "Client",
    "ConfigError",
    "ConnectionFailed",
    "Examples",
    "FedserveError",
    "Server",
    "SimulationTask",
    "Task",
    "TaskData",
    "UpdateRefused",
    "aggregate",
    "explain",
    "load_weights",
]

# Loaded on first use, so that a client never imports the server or the native kernels.
_HOMES = {
    "Client": "fedserve.client.client",
    "Examples": "fedserve.tasks.dataset",
    "SimulationTask": "fedserve.tasks.dataset",
    "TaskData": "fedserve.tasks.dataset",
    "explain": "fedserve.rules.aggregate",
    "load_weights": "fedserve.tensors.files",
    "Server": "fedserve.server.embedded",
    "Task": "fedserve.tasks.task",
    "aggregate": "fedserve.rules.aggregate",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedserve' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_HOMES[name]), name)
    return globals()[name]
