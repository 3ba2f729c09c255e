"""What the rules that allow for a stated number of attackers share."""

from fedserve.rules.base import Rule


class BoundedRule(Rule):
    """Allows for f attackers. Unless `strict`, it also runs on fewer updates than that takes."""

    def __init__(self, *, f: int, strict: bool = True) -> None:
        self.f = f
        self.strict = strict

    @property
    def bound(self) -> int:
        """The fewest updates among which it resists f attackers."""
        return 2 * self.f + 1

    @property
    def min_updates(self) -> int:
        return self.bound if self.strict else 1
