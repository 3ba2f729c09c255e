"""Kills a FoolsGold + FedAdam run at random moments; it must end as if nothing had happened."""

import random
import time
from collections import Counter
from pathlib import Path

from tests.resilience.fickle import HABITS, FickleSite
from tests.resilience.findings import Findings, tally
from tests.resilience.phases import PHASES, WatchedServer
from tests.resilience.rig import (
    PATIENCE_SECONDS,
    STATEFUL_RUN,
    Deployment,
    HonestSite,
    check_sites,
    outcome,
)

_ROUNDS_AFTER_LAST_KILL = 3


def prove(
    folder: Path, kills: int, clients: int, values: int, seed: int, transfer: str = "float32"
) -> Findings:
    findings = Findings()
    run = {**STATEFUL_RUN, "clients_per_round": clients + len(HABITS), "min_clients": clients}
    run |= {"transfer": transfer, "keep_checkpoints": 3, "start_wait_seconds": PATIENCE_SECONDS}
    battered, calm = Deployment(folder / "killed", values), Deployment(folder / "calm", values)

    battered.configure(**run)
    sites = _sites(battered.address, clients, values)
    server, chance = WatchedServer(battered), random.Random(seed)
    struck = Counter(start_and_kill(server, chance) for _ in range(kills))
    # How far the run gets depends on the timing, so its length is set only now.
    rounds = max(server.committed, default=0) + _ROUNDS_AFTER_LAST_KILL
    battered.configure(**run, rounds=rounds)
    with battered.serving():
        check_sites(sites, rounds, findings)

    calm.configure(**run, rounds=rounds)
    with calm.serving():
        check_sites(_sites(calm.address, clients, values), rounds, findings)

    # Clients would send a lost round's updates again, so the final model alone cannot show one.
    again = [number for number, count in Counter(server.committed).items() if count > 1]
    findings.require(not again, f"rounds {again} were lost and committed again")
    history, state, model = outcome(battered.run_folder)
    calm_history, calm_state, calm_model = outcome(calm.run_folder)
    findings.require(history == calm_history, "the history differs from the uninterrupted run's")
    findings.require(state == calm_state, "the stored state differs from the uninterrupted run's")
    findings.require(model == calm_model, "the model differs from the uninterrupted run's")
    findings.require(any(model), "the model never moved")
    for site in sites:
        findings.require(site.model["weight"].tobytes() == model, f"{site.name} has another model")
    battered.check_log(findings)
    findings.figures = {
        "kills": struck.total(),
        "they fell in": tally(struck),
        "rounds": rounds,
        "trainings": f"{sum(site.trainings.total() for site in sites):,} by {len(sites)} clients",
        "final model": state["model"],
        "uninterrupted": calm_state["model"],
    }
    return findings


def _sites(address: str, honest: int, values: int) -> list[HonestSite | FickleSite]:
    fickle = [FickleSite(address, habit, values) for habit in HABITS]
    return [*(HonestSite(address, index, values, fickle) for index in range(honest)), *fickle]


def start_and_kill(server: WatchedServer, chance: random.Random) -> str:
    """Draws a phase, then a moment in it. Drawn by the clock, most kills would hit idle time."""
    phase = chance.choice(PHASES)
    once_a_start = PHASES.index(phase) <= PHASES.index("rejoining")
    server.start()
    try:
        for _ in range(1 if once_a_start else chance.randint(1, 2)):
            server.await_phase(phase)
        time.sleep(chance.random() * server.usual_seconds(phase))
    finally:
        struck = server.kill()
    return struck
