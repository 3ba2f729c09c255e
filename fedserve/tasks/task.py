"""The description of a learning problem that a user hands to the server."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fedserve.history import RoundRecord


@dataclass(frozen=True)
class Task:
    model: Any
    """Any model that a client can hold. It fixes the layout and the initial weights."""

    validation: Any = None
    """Held-out (inputs, targets), each a tensor or a nest of them; a Dataset; or a DataLoader."""

    metric: Callable[[Any, Any], float] | None = None
    """(all outputs, all targets) -> a score, higher being better. Default: accuracy."""

    loss: Callable[[Any, Any], Any] | None = None
    """(outputs, targets) -> a batch's mean loss, as a tensor. Default: cross-entropy."""

    evaluate: Callable[[Any], float] | None = None
    """model -> a score, higher being better: an alternative to `validation`, for any model."""

    train: Callable[[Any, Any, Any, Mapping[str, Any]], None] | None = None
    """(model, inputs, targets, config): trains in place, just as a client does in one round.

    The examples are one batch of validation data. They and the model are on the server's device.
    """

    config: Mapping[str, Any] = field(default_factory=dict)
    """Training settings, sent to clients as `round_.config`. The run's `config` overrides them."""

    client_examples: int | None = None
    """How many examples a typical client holds, for clients with no enrolled size."""

    schedule: Callable[[int, dict[str, Any]], Mapping[str, Any]] | None = None
    """(round number, config) -> that round's training settings."""

    on_round: Callable[[RoundRecord], object] | None = None
    """Gets each round's record, in order, on a thread of its own. Rounds never wait for it."""
