"""Runs a Flower `NumPyClient` against a fedserve server."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedserve.client.client import Client
from fedserve.errors import ConfigError, UpdateRefused
from fedserve.tensors.binding import positional_order
from fedserve.tensors.layout import Layout

log = logging.getLogger("fedserve")


def run_numpy_client(
    numpy_client: Any, *arguments: Any, names: Sequence[str] | None = None, **options: Any
) -> None:
    """Calls `evaluate` and `fit` in each round. Other arguments are `fedserve.Client`'s.

    `names` says which tensor each of the client's arrays is. It is needed only if the server
    started from a weights file whose tensors are not named "0", "1" and so on.
    """
    with Client(*arguments, **options) as client:
        session = client.session
        order = list(names or positional_order(session.layout, session.description.declared_order))
        model = _first_model(numpy_client, session.layout, order)

        def arrays() -> list[Any]:
            return [model[name].copy() for name in order]

        def config() -> dict[str, Any]:
            return {**session.config(), "server_round": session.latest.assignment.round}

        def evaluate(_: object) -> dict[str, Any] | None:
            loss, examples, metrics = numpy_client.evaluate(arrays(), config())
            # Flower's own `evaluate`, for a client that has none, reports no examples.
            return (
                {"loss": loss, **_numbers(metrics), "num_examples": examples} if examples else None
            )

        for round_ in client.rounds(model, evaluate if hasattr(numpy_client, "evaluate") else None):
            trained, examples, metrics = numpy_client.fit(arrays(), config())
            if len(trained) != len(order):
                raise ConfigError(f"fit returned {len(trained)} arrays instead of {len(order)}")
            shared = {name: model[name] for name in session.layout.names}
            model.update(zip(order, trained, strict=True))
            try:
                round_.submit(examples, metrics=_numbers(metrics))
            except UpdateRefused as refusal:
                log.warning("%s", refusal)
            model.update(shared)


def _first_model(numpy_client: Any, layout: Layout, order: list[str]) -> dict[str, Any]:
    """Room for the shared tensors, and the client's own local ones."""
    specs = {name: spec for spec in layout.specs for name in spec.names}
    if sorted(name for name in order if not layout.is_local(name)) != sorted(specs):
        raise ConfigError(f"names must list each of the run's tensors once: {sorted(specs)}")
    model = {name: np.empty(spec.shape, spec.dtype) for name, spec in specs.items()}
    if len(model) == len(order):
        return model
    if len(own := numpy_client.get_parameters({})) != len(order):
        raise ConfigError(
            f"the run has local tensors, so get_parameters must return all {len(order)}"
        )
    return dict(zip(order, map(np.array, own), strict=True)) | model


def _numbers(metrics: Mapping[str, Any] | None) -> dict[str, Any]:
    """Flower's metrics may also be text, which is for the client's own strategy."""
    return {name: x for name, x in (metrics or {}).items() if not isinstance(x, str | bytes)}
