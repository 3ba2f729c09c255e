"""A small run with rule and optimiser state, played on a real server."""

from contextlib import contextmanager

import numpy as np

from fedserve.store.directory import run_folder
from fedserve.store.reader import RunReader
from tests.resilience.rig import STATEFUL_RUN, fingerprint
from tests.server.harness import federation


@contextmanager
def stateful(state_dir, count=3, disk=None, **run):
    settings = {"state_dir": state_dir, "disk": disk}
    with federation(
        count, settings=settings, **{**STATEFUL_RUN, "keep_milestones": False, **run}
    ) as sites:
        yield sites


def play(sites, *seeds):
    """One round for each seed, which decides the updates. Returns the last record."""
    for seed in seeds:
        for index in map(site_index, sites.server.open_round().selected):
            round_ = sites.clients[index].receive(sites.models[index])
            noise = np.random.default_rng([seed, index])
            round_.submit(1, noise.random(round_.update().shape) - 0.5)
        record = sites.server.close_round()
        assert record.status == "committed"
    return record


def site_index(name):
    return int(name.removeprefix("site-"))


def stored(state_dir):
    return RunReader(run_folder(state_dir, "default"))


def state_of(state_dir, number=None):
    with stored(state_dir) as run:
        return fingerprint(run, number)


def file_of(state_dir, key, number=None):
    with stored(state_dir) as run:
        return run.files / run.contents(number)[key].name


def statuses(state_dir):
    with stored(state_dir) as run:
        return [record.status for record in run.history()]


def flip_bit(path, position=-1):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)
