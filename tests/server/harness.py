"""Real servers and clients, small enough to start in every test."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np

import fedserve
from fedserve.client.connection import Connection


def small_model():
    return {"weight": np.zeros((4, 8), np.float32), "bias": np.zeros(4, np.float32)}


def names(count):
    return [f"site-{index}" for index in range(count)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


class Federation:
    """A stepped server, and one client and model for each site."""

    def __init__(self, server, connection, make_model, count):
        self.server, self.connection = server, connection
        self.models = [make_model() for _ in range(count)]
        self.clients = [
            fedserve.Client(connection, name, patience_seconds=30) for name in names(count)
        ]

    def open(self):
        """Opens a round that every site is in; returns each one's Round."""
        assert len(self.server.open_round().selected) == len(self.clients)
        return [
            client.receive(model) for client, model in zip(self.clients, self.models, strict=True)
        ]

    def play(self, values, examples=None):
        """A whole round in which site i's update is values[i] everywhere; returns its record."""
        for index, (round_, value) in enumerate(zip(self.open(), values, strict=True)):
            update = np.full_like(round_.update(), value)
            round_.submit(examples[index] if examples else 1, update)
        return self.server.close_round()


@contextmanager
def federation(count=3, make_model=small_model, task=None, settings=None, **run):
    task = task or fedserve.Task(make_model())
    roster = dict.fromkeys(names(count))
    settings = {"roster": roster, "device": "cpu", **(settings or {})}
    run = {"clients_per_round": count, **run}
    with fedserve.Server(run, task=task, stepped=True, **settings) as server:
        connection = Connection(server.address)
        try:
            yield Federation(server, connection, make_model, count)
        finally:
            connection.close()


def live_server(**run):
    return fedserve.Server(run, task=fedserve.Task(small_model()), device="cpu")


def take_part(server, name, train):
    model = small_model()
    with fedserve.Client(server.address, name, patience_seconds=2) as client:
        for round_ in client.rounds(model):
            train(round_)


def fedserve_command(*arguments, **options):
    command = [sys.executable, "-m", "fedserve", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


@contextmanager
def serving(config, *arguments):
    """`fedserve serve` as a process, with its log beside the config."""
    command = [sys.executable, "-m", "fedserve", "serve", str(config), *arguments]
    with config.with_suffix(".log").open("a") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
