"""Which committed models stay on disk."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Retention:
    latest: int
    milestones: bool
    """Also keep older ones, at most 2·log₂(rounds) + 2: harm is often found long after it began."""
    best_round: int | None = None

    def wants(self, version: int, newest: int) -> bool:
        """Versions count commits. One that is dropped is never wanted again as `newest` grows."""
        age, roundness = newest - version, version & -version
        if age < self.latest:
            return True
        # The first model, the powers of two, and of later ones the rounder the older they are.
        return self.milestones and (version == roundness or age < 2 * roundness)
