"""What the defence against backdoors remembers from one round to the next."""

from dataclasses import fields
from typing import Any, TypeVar

from fedserve.rules.base import Inspector, RoundContext
from fedserve.rules.guard.backdoors.case import Case
from fedserve.rules.guard.backdoors.lookout import Lookout
from fedserve.triggers import Triggers

_FIRST_SEARCH = 3
_QUIET_ROUNDS = 50
_MOST_CASES = 10
_LOOKOUT = "lookout"

Holder = TypeVar("Holder", Case, Lookout)


class Docket:
    """Triggers are kept in the rule's vectors, and all else in its notes."""

    def __init__(self, context: RoundContext, inspector: Inspector) -> None:
        self._vectors, self._size = context.vectors, inspector.trigger_size
        self._on_disk: dict[int | str, Triggers] = {}
        stored = context.notes.get("backdoors", {})
        self.due: float = stored.get("due", _FIRST_SEARCH)
        """The round of the next search."""
        self.turn: int = stored.get("turn", 0)
        self.clean_in: list[int] = stored.get("clean_in", [0] * inspector.classes)
        recalled = (self._recalled(Case, each, each["target"]) for each in stored.get("cases", []))
        self.cases = {
            case.target: case
            for case in recalled
            if case and context.number - case.active_in <= _QUIET_ROUNDS
        }
        self.lookout = self._recalled(Lookout, stored.get(_LOOKOUT), _LOOKOUT)
        if self.lookout and len(self.lookout.targets) != len(self.lookout.triggers):
            self.lookout = None

    def open(self, case: Case, number: int) -> None:
        if len(self.cases) >= _MOST_CASES:
            del self.cases[min(self.cases.values(), key=lambda case: case.active_in).target]
        case.found_in = case.active_in = case.news_in = number
        case.last_clean_round = self.clean_in[case.target]
        self.cases[case.target] = case

    def stored(self) -> dict[str, Any]:
        """For the notes. Triggers that have changed go to the vectors."""
        return {
            "due": self.due,
            "turn": self.turn,
            "clean_in": self.clean_in,
            "cases": [self._stored(case, target) for target, case in self.cases.items()],
            _LOOKOUT: self.lookout and self._stored(self.lookout, _LOOKOUT),
        }

    def _recalled(
        self, kind: type[Holder], note: dict[str, Any] | None, name: int | str
    ) -> Holder | None:
        """Notes outlast a round that is abandoned, and vectors do not."""
        if not note or (flat := self._vectors.get(_key(name))) is None:
            return None
        self._on_disk[name] = flat.reshape(-1, self._size)
        values = {each.name: note[each.name] for each in fields(kind) if each.name in note}
        return kind(**values, triggers=self._on_disk[name])

    def _stored(self, holder: Case | Lookout, name: int | str) -> dict[str, Any]:
        if holder.triggers is not self._on_disk.get(name):
            self._vectors[_key(name)] = holder.triggers.reshape(-1)
        return {field: value for field, value in vars(holder).items() if field != "triggers"}


def _key(name: int | str) -> str:
    return f"guard/triggers/{name}"
