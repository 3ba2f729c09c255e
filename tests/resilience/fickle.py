"""Sites that answer in every other way, and whose process ends after each round."""

import threading
from collections import Counter
from contextlib import closing, suppress

import numpy as np

import fedserve
from fedserve.client.connection import Connection
from fedserve.client.round import Round
from fedserve.wire import federation_pb2 as pb
from tests.resilience.rig import PATIENCE_SECONDS, make_model

HABITS = ("submits-and-leaves", "just-leaves", "declines", "is-refused")


class FickleSite(threading.Thread):
    """A new client keeps no answer, so only the server can know that this one has been given."""

    def __init__(self, address: str, habit: str, values: int) -> None:
        super().__init__(name=habit, daemon=True)
        self.model = make_model(values)
        self.trainings: Counter[int] = Counter()
        self.error: Exception | None = None
        self._address, self._answered, self._change = address, 0, threading.Condition()
        self.start()

    def await_answer(self, number: int) -> None:
        """Left to chance, its leaving could fall in the next round, and no two runs would agree."""
        with self._change:
            self._change.wait_for(lambda: self._answered >= number, PATIENCE_SECONDS)

    def run(self) -> None:
        try:
            with closing(Connection(self._address)) as connection:
                while self._take_one_turn(connection):
                    pass
        except Exception as error:
            self.error = error

    def _take_one_turn(self, connection: Connection) -> bool:
        client = fedserve.Client(connection, self.name, patience_seconds=PATIENCE_SECONDS)
        if (round_ := client.receive(self.model)) is None:
            return False
        self.trainings[round_.number] += 1
        self._answer(round_)
        if self.name.endswith("leaves"):  # as `close` does, but outlasting any run of kills
            client.session.leave(pb.LeaveRequest(), round_.accepted, PATIENCE_SECONDS)
        with self._change:
            self._answered = round_.number
            self._change.notify_all()
        return True

    def _answer(self, round_: Round) -> None:
        update = np.random.default_rng(round_.number).random(len(self.model["weight"]))
        if self.name == "submits-and-leaves":
            round_.submit(10, update)
        elif self.name == "declines":
            round_.decline("no data today")
        elif self.name == "is-refused":
            with suppress(fedserve.UpdateRefused):
                round_.submit(10, update * np.nan)
