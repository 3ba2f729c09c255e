"""What an attack may see and change."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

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
    """Override any of the methods. Fields are set by `attack_params`, and the one called
    `strength` by `attack_strength`."""

    trains: ClassVar[bool] = True
    """False if `corrupt_updates` ignores the values in `own`, which saves the training."""
    colludes: ClassVar[bool] = False
    """True if `corrupt_updates` reads `known`."""

    def study_data(self, train: Examples, classes: int | None, rng: Generator) -> None:
        """Called first, with all of the clients' data, which it must not change."""

    def study_model(self, model: Any, rng: Generator) -> None:
        """Called before each round, with a copy of its model. Data is then corrupted afresh."""

    def corrupt_data(self, shard: Examples, classes: int | None, rng: Generator) -> Examples:
        """Called once per affected client, with a copy of its data that may be changed in place."""
        return shard

    def while_training(self, model: Any) -> AbstractContextManager[None]:
        """Surrounds an attacker's training. It runs in a client process, on a copy of `self`."""
        return nullcontext()

    def corrupt_updates(self, view: RoundView) -> Updates:
        """What the round's attackers send: b×d, or one vector for all of them."""
        return view.own

    def backdoor_examples(self, test: Examples, rng: Generator) -> Examples | None:
        """Triggered inputs and the labels that the attacker wants, to measure a backdoor on."""
        return None

    @property
    def changes_updates(self) -> bool:
        return type(self).corrupt_updates is not Attack.corrupt_updates

    @property
    def changes_training(self) -> bool:
        return type(self).while_training is not Attack.while_training

    @property
    def adapts(self) -> bool:
        return type(self).study_model is not Attack.study_model


def class_count(classes: int | None, attack: str) -> int:
    if classes is None or classes < 2:
        raise ConfigError(f"{attack} needs a task whose data has two or more classes")
    return classes
