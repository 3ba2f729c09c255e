"""The evidence against each site, which adds up over rounds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fedserve.rules.guard.probe import SIGNIFICANT

# Strikes are halved at each round, so a flagrant one accuses a site at once, a plain one if it is
# repeated, and a marginal one never. A slight one does not even make its selection less likely,
# which would keep more evidence from coming.
SLIGHT, MARGINAL, PLAIN, FLAGRANT = 0.2, 0.5, 1.0, 2.0
_ACCUSING = (PLAIN + FLAGRANT) / 2

LEAST_WEIGHT = 0.25
"""Of a site's share, so that the validation data cannot decide whose data is learnt from."""

_MEMORY = 0.95
# Both are in standard deviations of an update's effect on one example. The second allows for an
# honest update that is at odds with one round's model, and so shrinks as rounds are added.
_TOLERATED_HARM = 0.12
_ONE_ROUNDS_LUCK = 0.35
_ROUNDS_TO_EXCLUDE = 3
_DOUBTED_CHANCE = 0.15

_HARMFUL = (
    "its updates keep raising the validation loss, unlike other sites'; check its labels, its "
    "inputs' units and the sign of its update"
)

Stored = Sequence[Any]


class Strike(NamedTuple):
    reason: str
    weight: float


def heaviest(*by_row: Mapping[int, Strike]) -> dict[int, Strike]:
    """For each row; the earliest of equals."""
    pairs = [pair for strikes in reversed(by_row) for pair in strikes.items()]
    return dict(sorted(pairs, key=lambda pair: pair[1].weight))


class Evidence(NamedTuple):
    """One round's."""

    harm: float
    """The slope of the validation loss along the update."""
    spread: float
    """Its standard deviation over the examples."""
    follows_progress: bool
    strike: Strike | None
    plain_length: float = 0.0
    """Its length, if that needed no benefit of the doubt."""


class Record(NamedTuple):
    harm: float = 0.0
    """This and the next two are sums over the site's rounds, older ones counting less."""
    spread: float = 0.0
    rounds: float = 0.0
    amends: float = 0.0
    """How much an accused site's latest unbroken run of good updates has helped."""
    strikes: float = 0.0
    accused_for: int = 0
    """Rounds in a row."""
    cause: str = ""
    doubt: float = 0.0
    """`harm` as a share of what would accuse the site."""
    longest: float = 0.0
    """Of its plain lengths."""

    @property
    def standing(self) -> str:
        if self.accused_for >= _ROUNDS_TO_EXCLUDE:
            return "excluded"
        return "suspect" if self.accused_for else "trusted"

    @property
    def trust(self) -> float:
        """A factor on its weight. It falls once the evidence is half of what would accuse it."""
        return min(max(2 - 2 * self.doubt, LEAST_WEIGHT), 1.0)

    def stored(self) -> Stored:
        return [float(f"{x:.6g}") if isinstance(x, float) else x for x in self]

    def extended(self, seen: Evidence, sample: int, available: int) -> "Record":
        """With one more round, which looked at `sample` of the `available` examples."""
        # The same examples serve in every round, so their error does not average out.
        rounds = _MEMORY * self.rounds + 1
        error = 1 / math.sqrt(min(available, sample * rounds))
        latest, amends, was_harmful = seen.harm, 0.0, self.cause == _HARMFUL
        if was_harmful and seen.harm < 0 < seen.spread:
            # Wrong labels also help a little, by pulling back a model that is too sure of itself.
            doubt = SIGNIFICANT * error if seen.follows_progress else _ONE_ROUNDS_LUCK
            latest = min(0.0, seen.harm + doubt * seen.spread)
            amends = self.amends - latest / seen.spread
        harm, spread = _MEMORY * self.harm + latest, _MEMORY * self.spread + seen.spread
        if amends > 1:  # early slopes dwarf later ones, so the sum alone might never clear it
            harm, amends, was_harmful = min(harm, 0.0), 0.0, False

        allowed = max(_TOLERATED_HARM, SIGNIFICANT * error) + _ONE_ROUNDS_LUCK / rounds
        cause = _HARMFUL if harm > spread * (-error if was_harmful else allowed) else ""
        strikes = self.strikes / 2 + (seen.strike.weight if seen.strike else 0)
        if strikes >= _ACCUSING and not cause:
            cause = seen.strike.reason if seen.strike else self.cause
        accused_for = self.accused_for + 1 if cause else 0
        doubt = harm / (spread * allowed) if spread else 0.0
        longest = max(self.longest, seen.plain_length)
        return Record(harm, spread, rounds, amends, strikes, accused_for, cause, doubt, longest)


def records_in(notes: Mapping[str, Any]) -> dict[str, Stored]:
    if "records" not in notes:
        return notes.get("sites", {})
    return {site: _from_letters(letters) for site, letters in notes["records"].items()}


def _from_letters(letters: str) -> Stored:
    """Format 1 has a letter a round: gated, opposed, harmful, or one that is no charge."""
    record, weights = Record(), {"g": FLAGRANT, "o": PLAIN, "h": MARGINAL}
    for letter in letters:
        reason = "its earlier updates were too long, or undid training"
        strike = Strike(reason, weights[letter]) if letter in weights else None
        record = record.extended(Evidence(0.0, 0.0, False, strike), 1, 1)
    return record._replace(rounds=0.0).stored()


class Chances(Mapping[str, float]):
    """Of being selected; never zero, since only new rounds clear a site.

    It is a view of the records, so that selection costs nothing for sites that are not there.
    """

    def __init__(self, records: Mapping[str, Stored]) -> None:
        self._records = records

    def __getitem__(self, client: str) -> float:
        record = Record(*self._records[client])
        return _DOUBTED_CHANCE if record.cause or record.strikes >= MARGINAL else 1.0

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)
