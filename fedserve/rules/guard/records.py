"""What `guard` remembers of each client: one letter for each of its last few rounds."""

from collections.abc import Iterator, Mapping
from enum import StrEnum
from functools import cache

_REMEMBERED = 5
_EXCLUDING_SHARE = 0.4
_APPEALS_TO_WIN = 3
_SUSPECT_CHANCE = 0.15


class Mark(StrEnum):
    CLEAN = "."
    HARMFUL = "h"
    """Admitted, but the fit found that it raised the loss."""
    OPPOSED = "o"
    """It undid training."""
    GATED = "g"
    LARGE = "l"
    """Over the gate, but only just, or in the way that a site with more data is."""


# An honest update can be at odds with one round's others, so that alone counts for little.
_SUSPICION = {Mark.GATED: 1.0, Mark.LARGE: 1.0, Mark.OPPOSED: 1.0, Mark.HARMFUL: 0.48}


def extended(record: str, mark: Mark) -> str:
    return (record + mark)[-_REMEMBERED:]


def is_large_site(record: str) -> bool:
    return record.count(Mark.LARGE) >= _APPEALS_TO_WIN


def is_excluded(record: str) -> bool:
    often_gated = record.count(Mark.GATED) >= _EXCLUDING_SHARE * len(record) > 0
    return often_gated and not is_large_site(record)


def standing(record: str) -> str:
    if is_large_site(record):
        return "large"
    if is_excluded(record):
        return "excluded"
    suspicion = sum(_SUSPICION.get(Mark(letter), 0.0) for letter in record)
    return "suspect" if suspicion >= _EXCLUDING_SHARE * (len(record) + 0.5) else "trusted"


@cache
def chance(record: str) -> float:
    """Relative chance of being selected. Never zero, since only new rounds clear a record."""
    return _SUSPECT_CHANCE if standing(record) in ("excluded", "suspect") else 1.0


class Chances(Mapping[str, float]):
    """A view of the records, so that selection costs nothing for clients that are not there."""

    def __init__(self, records: Mapping[str, str]) -> None:
        self._records = records

    def __getitem__(self, client: str) -> float:
        return chance(self._records[client])

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)
