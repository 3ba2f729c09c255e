"""FedAvg (McMahan et al., 2017): the mean, weighted by example counts."""

from fedserve.kernels.base import Floats, UpdateMatrix
from fedserve.rules.base import Outcome, RoundContext, Rule

NO_EXAMPLES = "every client reported 0 examples"


def example_shares(context: RoundContext) -> Floats | None:
    total = context.examples.sum()
    return context.examples / total if total > 0 else None


class FedAvg(Rule):
    name = "fedavg"
    reads_every_row = True

    def reads(self, n: int, context: RoundContext) -> tuple[list[int], Floats | None]:
        return [], example_shares(context)

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        shares = example_shares(context)
        if shares is None:
            return Outcome(None, self.name, alert=NO_EXAMPLES)
        return Outcome(updates.weighted_sum(shares), self.name, weights=shares)
