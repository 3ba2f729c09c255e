"""The vectors of the rule and of SCAFFOLD, as one round sees them."""

from fedserve.engine.state import Floats32, StoredVectors
from fedserve.kernels.base import Backend, Vector
from fedserve.rules.memory import ResidentMemory


class RoundMemory(ResidentMemory):
    """Up to `room` vectors stay on the card. Any other is fetched from `stored` when wanted."""

    def __init__(
        self, backend: Backend, stored: StoredVectors, resident: dict[str, Vector], room: int
    ) -> None:
        self._backend, self._stored, self._room = backend, stored, room
        self.resident = dict(list(resident.items())[:room])
        self._changed: dict[str, Floats32 | None] = {}
        """None for one that is only on the card so far."""
        self._used: set[str] = set()

    def get(self, key: str, /) -> Floats32 | None:
        return self._changed_on_host(key) if key in self._changed else self._stored.get(key)

    def __setitem__(self, key: str, vector: Floats32, /) -> None:
        self.resident.pop(key, None)
        self._changed[key] = vector

    def recall(self, key: str) -> Vector | None:
        self._used.add(key)
        if key in self.resident:
            return self.resident[key]
        if (stored := self.get(key)) is None:
            return None
        vector = self._backend.from_host(stored)
        self._admit(key, vector)
        return vector

    def keep(self, key: str, vector: Vector) -> None:
        self._used.add(key)
        self._changed[key] = None if self._admit(key, vector) else self._backend.to_host(vector)

    def changes(self) -> dict[str, Floats32]:
        return {key: self._changed_on_host(key) for key in self._changed}

    def discard_changes(self) -> None:
        for key in self._changed:
            self.resident.pop(key, None)
        self._changed.clear()

    def _changed_on_host(self, key: str) -> Floats32:
        if (vector := self._changed[key]) is None:
            vector = self._changed[key] = self._backend.to_host(self.resident[key])
        return vector

    def _admit(self, key: str, vector: Vector) -> bool:
        if key not in self.resident and len(self.resident) >= self._room:
            # From the end: clients come in the same order each round, so the first is wanted next.
            idle = next((each for each in reversed(self.resident) if each not in self._used), None)
            if idle is None:
                return False
            del self.resident[idle]
        self.resident[key] = vector
        return True
