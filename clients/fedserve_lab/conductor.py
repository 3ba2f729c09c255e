"""Has the client processes play out their turns in a round."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedserve.errors import ConfigError
from fedserve_lab.attacks.base import RoundView
from fedserve_lab.messages import Work
from fedserve_lab.pool import Job, Pool
from fedserve_lab.scenario import Group, Scenario, Turn
from fedserve_lab.seeds import stream

Vectors = dict[str, NDArray[np.float32]]


@dataclass(frozen=True)
class _Delivery:
    turn: Turn
    worker: int | None
    forged: NDArray[np.float32] | None


class Conductor:
    def __init__(self, scenario: Scenario, pool: Pool) -> None:
        self.training_seconds = 0.0
        self._scenario = scenario
        self._settings = scenario.settings
        self._pool = pool
        self._due: defaultdict[int, list[_Delivery]] = defaultdict(list)

    def play(self, number: int, selected: Sequence[str]) -> list[str]:
        """Returns, once all that is due has reached the server, who of them attacked."""
        turns = [self._scenario.turn(number, client) for client in selected]
        working = [turn for turn in turns if turn.action == "work"]
        # Longest first, so that no worker is left alone with a large shard at the end.
        working.sort(key=lambda turn: -self._scenario.shard(turn).size)
        used = [turn for turn in working if number + turn.delay <= self._scenario.rounds]
        jobs = {
            turn.client_id: self._pool.submit("work", self._work(number, turn, used))
            for turn in working
        }
        errands = [
            self._pool.submit(turn.action.replace("-", "_"), turn.client_id)
            for turn in turns
            if turn.action in ("decline", "cut-upload")
        ]
        forged = self._forge(number, used, self._updates(jobs))
        for turn in used:
            if turn.delay or turn.tampers:
                delivery = _Delivery(turn, jobs[turn.client_id].worker, forged.get(turn.client_id))
                self._due[number + turn.delay].append(delivery)
        due = self._due.pop(number, [])
        errands += map(self._deliver, due)
        for errand in errands:
            errand.result()
        present = turns + [delivery.turn for delivery in due]
        return sorted({turn.client_id for turn in present if turn.groups})

    def _work(self, number: int, turn: Turn, used: list[Turn]) -> Work:
        """Training is skipped wherever its result would reach neither server nor attacker."""
        spied_on = any(
            group.attack.colludes and group.failure.knowledge == "full"
            for other in used
            for group in other.groups
        )
        has_honest = not all(other.tampers for other in used)
        trains = turn in used and all(
            group.attack.trains
            or (group.attack.colludes and not (has_honest and group.failure.knowledge == "full"))
            for group in turn.groups
        )
        return Work(
            client_id=turn.client_id,
            shard=self._scenario.shard(turn) if trains else None,
            seed=int(stream(self._settings.seed, "train", number, turn.client_id).integers(2**63)),
            config={"local_epochs": turn.epochs} if turn.epochs else {},
            submit_as=None if turn.delay or turn.tampers else self._claimed_examples(turn),
            report_update=turn.tampers or spied_on,
            attacks=[group.attack for group in turn.groups if group.attack.changes_training],
        )

    def _claimed_examples(self, turn: Turn) -> int:
        inflation = math.prod(group.failure.inflate for group in turn.groups)
        return round(self._scenario.shard(turn).size * inflation)

    def _updates(self, jobs: dict[str, Job]) -> Vectors:
        results = {client: job.result() for client, job in jobs.items()}
        self.training_seconds += sum(trained.seconds for trained in results.values())
        return {client: trained.update for client, trained in results.items()}

    def _forge(self, number: int, used: list[Turn], updates: Vectors) -> Vectors:
        """Applies each attack in turn to what its members would otherwise send."""
        honest = sorted(turn.client_id for turn in used if not turn.tampers)
        forged: Vectors = {}
        for index, group in enumerate(self._scenario.groups):
            members = sorted(turn.client_id for turn in used if group in turn.groups)
            if not (members and group.attack.changes_updates):
                continue
            own = known = np.stack([forged.get(client, updates[client]) for client in members])
            partial = not (honest and group.attack.colludes and group.failure.knowledge == "full")
            if not partial:
                known = np.stack([updates[client] for client in honest])
            rng = stream(self._settings.seed, "attack", number, index)
            view = RoundView(own, _finite(known), partial, len(used), self._settings.f or 0, rng)
            forged.update(zip(members, _crafted(group, view), strict=True))
        return forged

    def _deliver(self, delivery: _Delivery) -> Job:
        client, examples = delivery.turn.client_id, self._claimed_examples(delivery.turn)
        return self._pool.submit(
            "submit", client, examples, delivery.forged, worker=delivery.worker
        )


def _finite(updates: NDArray[np.float32]) -> NDArray[np.float32]:
    """Without the rows of clients whose training diverged; one zero row if that is all of them."""
    usable = np.isfinite(updates).all(axis=1)
    if usable.all():
        return updates
    return updates[usable] if usable.any() else np.zeros_like(updates[:1])


def _crafted(group: Group, view: RoundView) -> NDArray[np.float32]:
    with np.errstate(all="ignore"):  # what overflows is for the server to refuse
        crafted = np.asarray(group.attack.corrupt_updates(view), np.float32)
    if crafted.shape not in (view.own.shape, view.own.shape[1:]):
        raise ConfigError(
            f"attack {group.failure.attack!r} returned shape {crafted.shape}, "
            f"not {view.own.shape} or {view.own.shape[1:]}"
        )
    return np.broadcast_to(crafted, view.own.shape)
