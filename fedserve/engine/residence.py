"""Puts a state in the back end's memory for a round, and brings back what the round commits."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fedserve.engine.memory import RoundMemory
from fedserve.engine.setup import Setup
from fedserve.engine.state import Collected, EngineState, Resident

_SPARE_VECTORS = 2
"""Of a card's working vectors: for a rule's centre or first model, and SCAFFOLD's mean."""


class Residence:
    """For one round. On the CPU it copies nothing and keeps nothing."""

    def __init__(self, setup: Setup, before: EngineState, collected: Collected) -> None:
        self._backend, kept = setup.backend, before.resident
        if kept is None or kept.backend is not setup.backend:
            kept = Resident(setup.backend, [], {})
        room = _room(setup, collected, len(kept.vectors))
        self.memory = RoundMemory(setup.backend, before.vectors, kept.vectors, room)
        kept.vectors.clear()  # or the card would hold each history beside its successor
        copies = {id(array): copy for array, copy in kept.pairs}
        self._pairs: list[tuple[Any, Any]] = []

        def placed(array: Any) -> Any:
            copy = copies[id(array)] if id(array) in copies else setup.backend.xp.asarray(array)
            self._pairs.append((array, copy))
            return copy

        self.state = before if setup.backend.is_host else _each_array(placed, before)
        """`before`, as the stages take it."""

    def on_host(self, state: EngineState) -> EngineState:
        """Only the arrays that the round has made cross the bus."""
        if self._backend.is_host:
            return replace(state, resident=None)
        originals, pairs = {id(copy): array for array, copy in self._pairs}, []

        def fetched(copy: Any) -> Any:
            array = originals[id(copy)] if id(copy) in originals else self._backend.to_host(copy)
            pairs.append((array, copy))
            return array

        state = _each_array(fetched, state)
        return replace(state, resident=Resident(self._backend, pairs, self.memory.resident))


def _room(setup: Setup, collected: Collected, resident: int) -> int:
    """A vector of each client stays only on a card that holds the updates, and has room left."""
    backend = setup.backend
    if backend.is_host:
        return 0
    more = max(0, setup.rows_needed - setup.config.rows_held - resident)
    if (
        setup.rows_kept
        and all(isinstance(each.row, backend.xp.ndarray) for each in collected.contributions)
        and backend.has_room(more, setup.layout.float_count)
    ):
        return _SPARE_VECTORS + setup.rows_kept
    return _SPARE_VECTORS


def _each_array(move: Callable[[Any], Any], state: EngineState) -> EngineState:
    """Integers and frozen tensors stay on the host."""
    model = state.model
    doubles = {name: move(values) for name, values in model.doubles.items()}
    return replace(
        state,
        model=replace(model, floats=move(model.floats), doubles=doubles),
        moments={name: move(moment) for name, moment in state.moments.items()},
        remainder=None if state.remainder is None else move(state.remainder),
    )
