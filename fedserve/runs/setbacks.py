"""How long a run waits after a failure, or after rounds that changed nothing."""

from fedserve.history import RoundRecord

STALL_AFTER_ROUNDS = 5
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0
# A stalled run still tries, for the cause may pass, but in a twentieth of the time at most.
_STALL_PAUSE, _PAUSE_PER_ROUND_SECOND = 60.0, 20


class Setbacks:
    """Since the last commit, or the operator's last word."""

    def __init__(self) -> None:
        self.not_before = 0.0
        self.stall: str | None = None
        """Why the run is stalled, if it is."""
        self._count = 0
        self._fruitless_rounds = 0

    def note_failure(self, now: float) -> None:
        self._count += 1
        self.not_before = now + min(_FIRST_PAUSE * 2 ** min(self._count, 10), _LONGEST_PAUSE)

    def note_abandoned(self, record: RoundRecord, now: float) -> None:
        self.note_failure(now)
        self._fruitless_rounds += 1
        if self._fruitless_rounds >= STALL_AFTER_ROUNDS:
            pause = max(_STALL_PAUSE, _PAUSE_PER_ROUND_SECOND * record.seconds["collect"])
            self.not_before = now + pause
            causes = [f"{row.client_id}: {row.reason}" for row in record.clients if row.reason]
            self.stall = (
                f"{self._fruitless_rounds} rounds in a row changed nothing. In round "
                f"{record.number}: {'; '.join([str(record.reason), *causes[:3]])}. The next try is "
                f"{pause:.0f} s after it, or at `fedserve run resume`"
            )
