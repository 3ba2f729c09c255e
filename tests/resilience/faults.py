"""Fails each disk operation of a run in turn, and cuts the power after each."""

import random
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import fedserve
from fedserve.errors import StateError
from fedserve.store.directory import DATABASE, run_folder
from fedserve.store.disk import Disk
from fedserve.store.reader import RunReader
from fedserve.store.writer import RunWriter
from tests.resilience.disks import FaultyDisk, ForgetfulDisk
from tests.resilience.findings import Findings, tally
from tests.resilience.rig import (
    STATEFUL_RUN,
    HonestSite,
    check_sites,
    fingerprint,
    make_model,
    outcome,
)

_VALUES = 64
_KEEP = 2
_LUCKY_CUTS = 3


class Trial:
    """A run with real clients that creates, commits and prunes; and then a rollback of it."""

    def __init__(self, root: Path, rounds: int, clients: int, findings: Findings) -> None:
        root.mkdir(parents=True)
        self.root, self._rounds, self._clients = root.resolve(), rounds, clients
        self.folder = run_folder(self.root / "state", "default")
        self._findings = findings
        self.states: dict[int, dict[str, str]] = {}
        """The fingerprint of each round, as `note_state` saw it."""

    def run(self, disk: Disk, label: str = "") -> None:
        """The server retries by itself, even if the fault strikes as it starts."""
        run = {**STATEFUL_RUN, "rounds": self._rounds, "keep_checkpoints": _KEEP}
        run |= {"clients_per_round": self._clients, "min_clients": self._clients}
        task = fedserve.Task(make_model(_VALUES))
        with fedserve.Server(run, task=task, disk=disk, state_dir=self.root / "state") as server:
            sites = [HonestSite(server.address, index, _VALUES) for index in range(self._clients)]
            check_sites(sites, self._rounds, self._findings, label)

    def roll_back(self, disk: Disk) -> None:
        for _ in range(2):  # an operator who sees an error tries again
            with suppress(StateError), RunWriter(self.folder, disk) as store:
                return store.rollback(self._rounds - 1, "on trial")

    def note_state(self) -> int:
        """The newest round that a reader can see."""
        if not (self.folder / DATABASE).exists():
            return 0
        with RunReader(self.folder) as stored:
            number = stored.checkpoint().round
            self.states[number] = fingerprint(stored)
        return number

    def cut_power(self, disk: ForgetfulDisk, lucky: Callable[[], bool], label: str) -> None:
        """What is left must open undamaged, at the very round that readers could see."""
        visible, image = self.note_state(), self.root.with_name("image")
        disk.cut_power(image, lucky)
        folder, problem = image / self.folder.relative_to(self.root), None
        if folder.exists():
            try:
                with RunWriter(folder, ForgetfulDisk(image)) as store:
                    problem = store.recover()
                    if fingerprint(store) != self.states[visible]:
                        problem = problem or f"round {visible} is lost"
            except StateError as error:
                problem = str(error)
        elif visible:
            problem = "the whole run is lost"
        self._findings.require(not problem, f"{label}after a power cut, {problem}")
        shutil.rmtree(image)


def cut_power_throughout(trial: Trial, disk: ForgetfulDisk, seed: int) -> tuple[list[str], object]:
    """A run without faults. Returns its disk operations, and its outcome before the rollback."""
    chance = random.Random(seed)

    def cut() -> None:
        label = f"at operation {len(watched.operations)} ({watched.operations[-1]}): "
        trial.cut_power(disk, lambda: False, label)
        for _ in range(_LUCKY_CUTS):
            trial.cut_power(disk, lambda: chance.random() < 0.7, label)

    watched = FaultyDisk(disk, after_each=cut)
    trial.run(watched)
    expected = outcome(trial.folder)
    trial.roll_back(watched)
    return watched.operations, expected


def prove(folder: Path, rounds: int, clients: int, stride: int, seed: int) -> Findings:
    findings = Findings()
    calm = Trial(folder / "calm", rounds, clients, findings)
    operations, expected = cut_power_throughout(calm, ForgetfulDisk(calm.root), seed)
    faults = [(at, late) for at in range(len(operations)) for late in (False, True)][::stride]
    injected: Counter[str] = Counter()
    for at, late in faults:
        label = f"fault {'after' if late else 'in'} operation {at} ({operations[at]}): "
        trial = Trial(folder / "hurt", rounds, clients, findings)
        forgetful = ForgetfulDisk(trial.root)
        disk = FaultyDisk(forgetful, at, late)
        trial.run(disk, label)
        findings.require(outcome(trial.folder) == expected, f"{label}the run ended differently")
        trial.cut_power(forgetful, lambda: False, label)
        trial.roll_back(disk)
        back = trial.states.get(trial.note_state()) == calm.states[rounds - 1]
        findings.require(back, f"{label}the rollback ended differently")
        trial.cut_power(forgetful, lambda: False, label)
        findings.require(len(disk.operations) > at, f"{label}it was never reached")
        injected.update(disk.operations[at : at + 1])
        shutil.rmtree(trial.root)
    findings.figures = {
        "disk operations": f"{len(operations)} in {rounds} rounds and a rollback",
        "faults": f"{injected.total()}: {tally(injected)}",
        "power cuts": len(operations) * (1 + _LUCKY_CUTS) + 2 * len(faults),
    }
    return findings
