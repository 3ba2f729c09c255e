"""What an attack may see and change."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from fedserve.errors import ConfigError
from fedserve.parsing import StrictModel
from fedserve.tasks.dataset import Examples

Updates = NDArray[np.floating]


@dataclass(frozen=True)
class RoundView:
    own: Updates
    """b×d: the attackers' trained updates, or zeros where they did not train."""
    known: Updates
    """For colluders: the round's honest updates or, with partial knowledge, `own`. Never empty."""
    partial: bool
    """Whether `known` is the attackers' own work."""
    n: int
    """How many clients work in this round, attackers included."""
    f: int
    """How many attackers the server's rule is told to expect."""
    rng: Generator

    @property
    def b(self) -> int:
        return len(self.own)


class Attack(StrictModel):
    """Override either method, or both. Fields are set by `attack_params`, and the one called
    `strength` by `attack_strength`."""

    trains: ClassVar[bool] = True
    """False if `corrupt_updates` ignores the values in `own`, which saves the training."""
    colludes: ClassVar[bool] = False
    """True if `corrupt_updates` reads `known`."""

    def corrupt_data(self, shard: Examples, classes: int | None, rng: Generator) -> Examples:
        """Called once per affected client, with a copy of its data that may be changed in place."""
        return shard

    def corrupt_updates(self, view: RoundView) -> Updates:
        """What the round's attackers send: b×d, or one vector for all of them."""
        return view.own

    def backdoor_examples(self, test: Examples, rng: Generator) -> Examples | None:
        """Triggered inputs and the labels that the attacker wants, to measure a backdoor on."""
        return None

    @property
    def changes_updates(self) -> bool:
        return type(self).corrupt_updates is not Attack.corrupt_updates


def class_count(classes: int | None, attack: str) -> int:
    if classes is None or classes < 2:
        raise ConfigError(f"{attack} needs a task whose data has two or more classes")
    return classes
