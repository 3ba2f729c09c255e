"""The promises hold through any sequence of events, and the test notices when they do not."""

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from fedserve.engine import verify
from fedserve.rounds.machine import RoundMachine
from fedserve.validation import scorer
from fedserve.validation.faults import NotFinite
from tests.resilience.sequences import AnySequence


def run_sequences(**changes):
    chosen = settings(stateful_step_count=20, suppress_health_check=list(HealthCheck), **changes)
    run_state_machine_as_test(AnySequence, settings=chosen)


@pytest.mark.heavy
def test_any_sequence_keeps_the_promises():
    run_sequences()


def commit_integers_unseen(patch):
    def unseen(setup, candidate, proposal, judging):
        specs = [spec for spec, _ in setup.layout.integers]
        candidate.model = candidate.model.with_integers(proposal.integers, specs)
        return candidate, None

    patch.setattr(verify, "_with_integers", unseen)


def let_exceptions_escape(patch):
    def unguarded(work, model):
        try:
            return work(model), None
        except (OSError, NotFinite) as error:  # neither is an exception that a site causes
            return None, error

    patch.setattr(scorer, "outcome_of", unguarded)


def forget_answers(patch):
    drop = RoundMachine.drop

    def unsaved(machine, *arguments):
        revision, dropped = machine.revision, drop(machine, *arguments)
        machine.revision = revision
        return dropped

    patch.setattr(RoundMachine, "drop", unsaved)


@pytest.mark.parametrize(
    ("remove_fix", "sign"),
    [
        (commit_integers_unseen, "wrong score|integers harm|out of bounds"),
        (let_exceptions_escape, "between 0 and 1|out of bounds"),
        (forget_answers, "awaits the wrong sites"),
    ],
)
@pytest.mark.heavy
def test_it_notices_a_missing_fix(monkeypatch, remove_fix, sign):
    remove_fix(monkeypatch)
    with pytest.raises((AssertionError, RuntimeError, IndexError), match=sign):
        run_sequences(phases=[Phase.generate], report_multiple_bugs=False)
