"""What each site has spent. It belongs to no checkpoint, so nothing takes it back."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fedserve.privacy.accounting import Mechanism, epsilon_of


class Spending(NamedTuple):
    rounds: int = 0
    cost: float = 0.0


class Ledger:
    def __init__(self, mechanism: Mechanism, spent: Mapping[str, Spending]) -> None:
        self.mechanism = mechanism
        self._spent: dict[str, Spending] = {}
        self._most = 0.0
        self.exhausted: frozenset[str] = frozenset()
        """The sites that cannot afford another round."""
        self.enter(spent)

    def of(self, client: str) -> Spending:
        return self._spent.get(client, Spending())

    def after_round(self, clients: Iterable[str]) -> dict[str, Spending]:
        """To be stored, and then entered."""
        earlier = {client: self.of(client) for client in clients}
        return {c: Spending(x.rounds + 1, x.cost + self.mechanism.cost) for c, x in earlier.items()}

    def enter(self, spent: Mapping[str, Spending]) -> None:
        """The event loop reads meanwhile, so nothing that it iterates over is changed in place."""
        self._spent = {**self._spent, **spent}
        self._most = self._most_with(spent)
        allows = self.mechanism.allows_round_after
        self.exhausted |= {client for client, each in spent.items() if not allows(each.cost)}

    def _most_with(self, spent: Mapping[str, Spending]) -> float:
        return max([self._most, *(each.cost for each in spent.values())])

    def sites(self) -> Iterable[str]:
        return self._spent.keys()

    def epsilon(self, spending: Spending) -> float:
        return epsilon_of(spending.cost, self.mechanism.delta)

    def worst_epsilon(self, pending: Mapping[str, Spending] | None = None) -> float:
        return epsilon_of(self._most_with(pending or {}), self.mechanism.delta)
