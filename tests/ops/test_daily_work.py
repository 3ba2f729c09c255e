"""One run, in which no site restarts while the operator does all that a consortium's day brings."""

import json
import threading

from safetensors.numpy import load_file, save_file

import fedserve
from fedserve.store.reader import RunReader
from tests.ops.harness import cli
from tests.ops.test_trackers import curves
from tests.server.harness import free_port, serving, small_model, wait_for

CONFIG = """
[server]
listen = "{address}"
http = false

[run]
weights = "start.safetensors"
clients_per_round = 4
min_clients = 4
early_stop_rounds = 4
keep_checkpoints = 2
keep_milestones = false
config.rate = 1.0
tracking.tensorboard = "logs"
"""
IDEAL = 5


def test_steer_grow_switch_crash_stop_early_and_export_the_best(tmp_path):
    address, config = f"127.0.0.1:{free_port()}", tmp_path / "fedserve.toml"
    config.write_text(CONFIG.format(address=address))
    save_file(small_model(), tmp_path / "start.safetensors")
    allowed, trained = [2], {}

    def site(name):
        model = small_model()
        with fedserve.Client(address, name, patience_seconds=60) as client:
            for round_ in client.rounds(model, lambda m: {"error": abs(m["bias"][0] - IDEAL)}):
                trained.setdefault(name, []).append(round_.number)
                wait_for(lambda number=round_.number: number <= allowed[0])
                for values in model.values():
                    values += round_.config["rate"]
                round_.submit(10)

    def until_all_are_in(number, count):
        wait_for(lambda: sum(number in rounds for rounds in list(trained.values())) == count)

    sites = [
        threading.Thread(target=site, args=(f"site-{index}",), daemon=True) for index in range(5)
    ]
    with serving(config):
        for each in sites[:4]:
            each.start()
        until_all_are_in(3, 4)
        sites[4].start()
        wait_for(lambda: "site-4" in cli("status", config))
        cli("run", "set", "config.rate=0.5", "clients_per_round=5", "-c", config)
        allowed[0] = 4
        until_all_are_in(5, 5)
        cli("run", "set", "rule=median", "-c", config)
    # It has been killed, with round 5 open and a change pending.
    with serving(config, "--exit-when-done") as server:
        allowed[0] = 99
        assert server.wait(60) == 0
    report = json.loads(cli("export", config, tmp_path / "best.safetensors", "--best", "--json"))
    with RunReader(tmp_path / "state/runs/default") as stored:
        history = list(stored.history())

    assert [(x.config["rate"], x.updates_used, x.rule) for x in history[:-1]] == [
        *[(1, 4, "screened-mean")] * 3,
        *[(0.5, 5, "screened-mean")] * 2,
        *[(0.5, 5, "median")] * 7,
    ]
    assert (report["round"], load_file(tmp_path / "best.safetensors")["bias"][0]) == (7, IDEAL)
    assert trained["site-0"] == list(range(1, 13)), "no site trained twice"
    assert sorted(dict(curves(tmp_path / "logs")["error/sites/site-0"])) == list(range(13))
