"""What a proof measured, and which promises it saw broken."""

from collections import Counter
from dataclasses import dataclass, field


class Stuck(Exception):
    """The proof cannot go on, because the server died or stopped answering."""


@dataclass
class Findings:
    figures: dict[str, object] = field(default_factory=dict)
    broken: list[str] = field(default_factory=list)

    def require(self, kept: object, otherwise: str) -> None:
        if not kept:
            self.broken.append(otherwise)


def tally(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.most_common())
