"""If a natural feature is taken for a backdoor, the sites that teach it are not named."""

import pytest

from bench.field.catalogue import build
from bench.field.federation import Run, play_rounds
from bench.field.sites import Sites
from fedserve.rules.guard.backdoors import case, lesson, watch

pytestmark = pytest.mark.heavy  # the task needs all of Fashion-MNIST


def named_after_false_alarm(monkeypatch, variant):
    """Most of the screening task's few positive examples are at one site."""
    search = watch.search

    def alarmed(scene, classes, effort):
        return [x._replace(stands_out=x.target == 0) for x in search(scene, classes, effort)]

    monkeypatch.setattr(watch, "search", alarmed)
    sites = Sites(build("screening", 1, None), "none", 0, 1)
    events = [b for r, *_ in play_rounds(Run("screening", 1, variant), sites) for b in r.backdoors]
    assert any(event.repaired for event in events)
    return {site for event in events for site in event.blamed}


@pytest.mark.parametrize("variant", ["default", "loss-alone"])
def test_nobody_is_named_with_or_without_a_training_recipe(monkeypatch, variant):
    assert named_after_false_alarm(monkeypatch, variant) == set()


def test_it_is_the_allowances_for_honest_training_that_spare_them(monkeypatch):
    monkeypatch.setattr(case, "_EXCUSE_FACTOR", 0)
    monkeypatch.setattr(lesson, "_BY_LENGTH", 0)
    monkeypatch.setattr(lesson, "_BY_UNREST", 0)
    assert named_after_false_alarm(monkeypatch, "loss-alone")
