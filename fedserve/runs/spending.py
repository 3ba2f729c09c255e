"""What a site, and what the operator, is told of a private run's ledger."""

from fedserve.privacy.ledger import Ledger
from fedserve.runs.snapshot import PrivacyStatus
from fedserve.wire import federation_pb2 as pb


def for_site(ledger: Ledger, client: str) -> pb.Privacy:
    """Its own spending, and nobody else's."""
    own, terms = ledger.of(client), ledger.mechanism
    return pb.Privacy(
        epsilon=ledger.epsilon(own),
        delta=terms.delta,
        limit=terms.limit,
        rounds=own.rounds,
        is_spent=client in ledger.exhausted,
        clip=terms.clip,
        noise_multiplier=terms.noise_multiplier,
    )


def for_operator(ledger: Ledger, is_out_of_budget: bool) -> PrivacyStatus:
    terms = ledger.mechanism
    return PrivacyStatus(
        epsilon=ledger.worst_epsilon(),
        delta=terms.delta,
        limit=terms.limit,
        clip=terms.clip,
        noise_multiplier=terms.noise_multiplier,
        sites_spent=len(ledger.exhausted),
        is_out_of_budget=is_out_of_budget,
    )
