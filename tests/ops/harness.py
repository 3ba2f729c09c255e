"""A real server with enrolled sites, and the means to call it as anyone."""

from contextlib import ExitStack, contextmanager

import numpy as np
from safetensors.numpy import save_file
from typer.testing import CliRunner

import fedserve
from fedserve.access.certificates import certify
from fedserve.access.enrolment import enrol
from fedserve.cli import build_app
from fedserve.cli.place import connect
from fedserve.rules.base import Outcome, Rule
from tests.server.harness import names, small_model, wait_for


def cli(*arguments):
    """Runs a command in this process, and returns what it printed. Its errors are raised."""
    result = CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def write_weights(folder):
    save_file(small_model(), folder / "initial.safetensors")
    return folder / "initial.safetensors"


class Consortium:
    def __init__(self, server, folder, stack):
        self.server, self.folder, self.state_dir = server, folder, server.state_dir
        self._stack = stack
        self.operator = stack.enter_context(connect(self.state_dir, None, None))

    def enrol(self, *sites, runs=("default",), **options):
        enrol(self.state_dir, sites, self.server.address, self.folder, runs=runs, **options)
        self.operator.status()  # as the command does, so that the server has acted on it

    def client(self, site, **options):
        client = fedserve.Client(credentials=self.folder / f"{site}.json", **options)
        return self._stack.enter_context(client)

    def run_status(self, name="default"):
        return self.operator.status(name)["runs"][0]

    def open(self, clients):
        self.server.open_round()
        return [client.receive(small_model()) for client in clients]

    def wait_for_round(self, number, run="default"):
        wait_for(lambda: (self.run_status(run)["last_round"] or {}).get("number", 0) >= number)


def submit(round_, value=1.0, examples=1):
    return round_.submit(examples, np.full_like(round_.update(), value))


@contextmanager
def consortium(folder, count=3, tls=True, enrolled=True, stepped=True, task=None, run=(), **more):
    """Sites site-0... have their credentials in `folder`."""
    if tls:
        certify(folder / "state", ["127.0.0.1"])
    server = fedserve.Server(
        {"clients_per_round": count, "rule": "fedavg", **dict(run)},
        task=task or fedserve.Task(small_model()),
        roster=dict.fromkeys(names(count)) if stepped else None,
        stepped=stepped,
        state_dir=folder / "state",
        device="cpu",
        **more,
    )
    with server, ExitStack() as stack:
        made = Consortium(server, folder, stack)
        if enrolled:
            made.enrol(*names(count))
        yield made


HOSTILE_TEXT = '=cmd|x;@SUM(1)\n<img src=x onerror="document.title=1">[red]%s'


class Judge(Rule):
    """Gives a known verdict: site-2 is an attacker."""

    name = "judge"

    def aggregate(self, updates, context):
        weights = np.array([client != "site-2" for client in context.client_ids], float)
        weights /= weights.sum()
        row = context.client_ids.index("site-2")
        return Outcome(
            updates.weighted_sum(weights),
            self.name,
            weights=weights,
            excluded={row: "far too long"},
            standing={at: "excluded" if at == row else "trusted" for at in range(updates.n)},
            estimated_attackers=1,
            alert="look at site-2",
        )


def scored_task():
    return fedserve.Task(small_model(), evaluate=lambda model: float(model["bias"][0]) / 4)


@contextmanager
def judged_rounds(folder, **settings):
    """Two rounds, scoring 0.25 and 0.5, and an open third. site-3 declines the second."""
    run = {"rule": "tests.ops.harness:Judge"}
    with consortium(folder, 4, task=scored_task(), run=run, **settings) as group:
        group.clients = [group.client(name) for name in names(4)]
        for number in (1, 2):
            *others, last = group.open(group.clients)
            assert all(map(submit, others))
            submit(last) if number == 1 else last.decline(HOSTILE_TEXT)
            group.server.close_round()
        group.server.open_round()
        yield group
