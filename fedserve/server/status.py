"""The server's state as plain data, for `fedserve status` and the dashboard."""

import time
from typing import Any

from fedserve.server.hub import Hub
from fedserve.server.run import Run

FORMAT_VERSION = 1
MAX_LISTED = 200


def server_status(hub: Hub, runs: list[Run]) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "time": time.time(),
        "server": hub.facts,
        "runs": [run_status(hub, run) for run in runs],
    }


def run_status(hub: Hub, run: Run) -> dict[str, Any]:
    config, ledger, last = run.config, hub.ledgers[run.name], run.last_record
    status = {
        "name": run.name,
        "state": run.state,
        "error": run.error,
        "task": config.task,
        "rule": last.rule if last else config.rule,
        "rounds": config.rounds,
        "clients_per_round": config.clients_per_round,
        "min_clients": config.min_clients,
        "committed": None,
        "connected": 0,
        "open_round": None,
        "last_round": last and {key: v for key, v in vars(last).items() if key != "clients"},
        "validation_score": ledger.validation_score,
        "estimated_attackers": ledger.estimated_attackers,
        "alert": ledger.alert,
        "clients": ledger.clients(MAX_LISTED),
        "client_count": len(ledger),
    }
    if live := hub.live(run):
        (machine, aggregator), now = live, time.monotonic()
        machine.presence.expire(now)
        awaited = machine.awaited()
        status["rule"], status["committed"] = aggregator.plan.meaning["rule"], aggregator.version
        status["min_clients"] = machine.policy.quorum
        # A site that is training makes no calls, so it may have dropped out of the presence list.
        training = sum(client not in machine.presence for client in awaited)
        status["connected"] = len(machine.presence) + training
        if machine.phase != "waiting":
            status["open_round"] = {
                "number": machine.number,
                "phase": "collecting" if machine.phase == "open" else "aggregating",
                "seconds_left": machine.seconds_left(now),
                "awaited": awaited[:MAX_LISTED],
                "awaited_count": len(awaited),
            }
    return status
