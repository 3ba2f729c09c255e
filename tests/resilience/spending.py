"""Kills a private run again and again, and rolls it back; its ledger must cover what sites saw."""

import random
import threading
from collections import Counter
from pathlib import Path

import fedserve
from fedserve.privacy.accounting import epsilon_of
from fedserve.store.reader import RunReader
from fedserve.store.writer import RunWriter
from tests.resilience.crash import start_and_kill
from tests.resilience.findings import Findings, Stuck, tally
from tests.resilience.phases import WatchedServer
from tests.resilience.rig import PATIENCE_SECONDS, Deployment, make_model

_MULTIPLIER, _DELTA, _VALUES = 5.0, 1e-5, 1000


class _Witness(threading.Thread):
    """Keeps every model that it is given. All sites are in every round, so each model costs all."""

    def __init__(self, address: str, index: int, seen: set[bytes]) -> None:
        super().__init__(name=f"site-{index}", daemon=True)
        self._address, self._seen, self.told = address, seen, [0.0]
        self.start()

    def run(self) -> None:
        model = make_model(_VALUES)
        with fedserve.Client(self._address, self.name, patience_seconds=PATIENCE_SECONDS) as client:
            for round_ in client.rounds(model):
                self._seen.add(model["weight"].tobytes())
                self.told.append(client.privacy.epsilon)
                model["weight"] += 1
                round_.submit(1)
            self._seen.add(model["weight"].tobytes())


def prove(folder: Path, kills: int, clients: int, seed: int) -> Findings:
    findings, deployment, chance = Findings(), Deployment(folder, _VALUES), random.Random(seed)
    run = {"clients_per_round": clients, "min_clients": clients, "keep_checkpoints": 100_000}
    run |= {"privacy.clip": 1, "privacy.noise_multiplier": _MULTIPLIER, "privacy.delta": _DELTA}
    deployment.configure(**run)
    initial = make_model(_VALUES)["weight"].tobytes()
    seen, charged = {initial}, [0]
    sites = [_Witness(deployment.address, index, seen) for index in range(clients)]

    def check(moment: str) -> None:
        released = len(seen) - 1  # before the ledger is read: a download may still be arriving
        if not (deployment.run_folder / "run.sqlite").exists():
            return
        with RunReader(deployment.run_folder) as stored:
            spent = stored.spending()
        least = min(spent[site.name].rounds if spent else 0 for site in sites)
        findings.require(least >= released, f"{moment}: {released} models seen, {least} paid for")
        findings.require(least >= charged[-1], f"{moment}: the ledger fell to {least} rounds")
        charged.append(least)

    server, struck, undone = WatchedServer(deployment), Counter[str](), 0
    for kill in range(kills):
        struck[start_and_kill(server, chance)] += 1
        check(f"kill {kill + 1}")
        if not undone and kill >= kills // 2 and len(seen) > 2:
            with RunWriter(deployment.run_folder) as store:
                undone = store.checkpoint().version
                store.rollback(0, "the proof goes back")
            check("the rollback")
    findings.require(undone, "the run never came far enough to be rolled back")

    with RunReader(deployment.run_folder) as stored:
        rounds = stored.checkpoint().version + 2
    deployment.configure(**run, rounds=rounds)
    with deployment.serving():
        for site in sites:
            site.join(PATIENCE_SECONDS)
            if site.is_alive():
                raise Stuck(f"{site.name} did not finish")
            findings.require(site.told == sorted(site.told), f"{site.name} was told of a fall")
    check("the end")
    with RunReader(deployment.run_folder) as stored:
        stated = max(record.epsilon or 0 for record in stored.history())
    needed = epsilon_of((len(seen) - 1) / _MULTIPLIER**2, _DELTA)
    findings.require(stated >= needed * (1 - 1e-9), f"the record has ε = {stated}, not {needed}")
    findings.require(len(seen) - 1 > rounds, "the sites saw no model that was rolled back")
    deployment.check_log(findings)
    findings.figures = {
        "kills": struck.total(),
        "they fell in": tally(struck),
        "rounds in the final model": rounds,
        "rounds rolled back": undone,
        "models that the sites received": len(seen) - 1,
        "rounds in each site's ledger": charged[-1],
    }
    return findings
