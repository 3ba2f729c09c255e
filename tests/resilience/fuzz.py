"""Sends malformed and out-of-order calls in the middle of honest rounds, which must not notice."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import grpc
import numpy as np

import fedserve
from fedserve.client.connection import Connection
from fedserve.client.round import Round
from fedserve.store.reader import RunReader
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.options import CLIENT_OPTIONS, SERVICE
from tests.resilience.findings import Findings, Stuck, tally
from tests.resilience.mischief import Mischief
from tests.resilience.rig import PATIENCE_SECONDS, Deployment, make_model, wait_for

_VALUES = 64
_HONEST = ["honest-first", "honest-last"]
_FUZZERS = [f"fuzzer-{index}" for index in range(12)]
_BURST = 20
# An exception in a handler, a dead server, a hang, and an update that got through.
_NEVER = {"UNKNOWN", "INTERNAL", "UNAVAILABLE", "DEADLINE_EXCEEDED", "ACCEPTED"}
# Without these, the calls did not get far enough into the server to prove anything.
_EXPECTED = {
    *("INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION", "DATA_LOSS", "repeat acknowledged"),
    *(f"refused as {code}" for code in ("late", "duplicate", "layout", "examples", "values")),
}


class Siege:
    """In each round one honest site submits, the fuzzers have their turn, and another submits."""

    def __init__(self, deployment: Deployment, channel: grpc.Channel, link: Connection) -> None:
        self._deployment, self._channel, self._link = deployment, channel, link
        self._clients = [
            fedserve.Client(link, name, patience_seconds=PATIENCE_SECONDS) for name in _HONEST
        ]
        self._models = [make_model(_VALUES) for _ in _HONEST]
        self._polls: list[grpc.Future] = []
        self.answers: Counter[tuple[str, str]] = Counter()

    def _enlist(self) -> None:
        """The fuzzers poll, so that the next round selects them."""
        poll = self._channel.unary_unary(f"/{SERVICE}/Poll")
        requests = [pb.PollRequest(caller=pb.Caller(client_id=name)) for name in _FUZZERS]
        self._polls = [poll.future(request.SerializeToString()) for request in requests]

    def _receive(self, site: int) -> Round:
        round_ = self._clients[site].receive(self._models[site])
        assert round_, "the run has no end"
        self._models[site]["weight"] += 1 + 2 * site  # the mean is exactly 2
        self._models[site]["steps"] += 1
        return round_

    def play_round(
        self, pool: ThreadPoolExecutor, stored: RunReader, calls: int, seed: int
    ) -> None:
        first, last = pool.map(self._receive, range(len(_HONEST)))
        header, parts = first.encode(1)
        first.submit(1)
        wait_for(lambda: stored.fact("progress")["number"] == first.number, "the round's record")

        def burst(index: int) -> Counter[tuple[str, str]]:
            own = pb.UploadHeader.FromString(header.SerializeToString())
            own.caller.client_id = _FUZZERS[index]
            chance = random.Random(f"{seed}/{first.number}/{index}")
            accepted = (header, b"".join(parts))
            mischief = Mischief(self._channel, self._deployment.port, own, accepted, chance)
            deeds = [mischief.draw() for _ in range(index, calls, len(_FUZZERS))]
            return Counter((deed.__name__, deed()) for deed in deeds)

        for answers in pool.map(burst, range(len(_FUZZERS))):
            self.answers += answers
        # A mutated poll may have brought in a stranger, for whom the round would wait too.
        selected = {row[0] for row in stored.fact("progress")["assignments"]} - set(_HONEST)
        requests = [
            pb.DeclineRequest(caller=pb.Caller(client_id=name), round=first.number)
            for name in selected & set(_FUZZERS)
        ]
        list(pool.map(self._link.decline, requests))
        for name in selected - set(_FUZZERS):
            self._link.leave(pb.LeaveRequest(caller=pb.Caller(client_id=name)))
        self._enlist()
        last.submit(1)
        wait_for(lambda: next(stored.history(after=first.number - 1), None), "the round to close")


def prove(folder: Path, calls: int, seed: int) -> Findings:
    findings = Findings()
    deployment = Deployment(folder, _VALUES, idle_seconds=3600)
    deployment.configure(rule="fedavg", clients_per_round=100, min_clients=2, start_wait_seconds=0)
    per_round = _BURST * len(_FUZZERS)
    # A quiet round brings the fuzzers in, and one at the end shows that all is well.
    plan = [0, *(min(per_round, calls - done) for done in range(0, calls, per_round)), 0]
    options = [*CLIENT_OPTIONS, ("grpc.enable_http_proxy", 0)]
    with (
        deployment.serving() as server,
        ThreadPoolExecutor(len(_FUZZERS)) as pool,
        grpc.insecure_channel(deployment.address, options) as channel,
        closing(Connection(deployment.address)) as link,
        RunReader(deployment.run_folder) as stored,
    ):
        siege = Siege(deployment, channel, link)
        for count in plan:
            siege.play_round(pool, stored, count, seed)
            if server.poll() is not None:
                raise Stuck(f"the server died: {deployment.log.read_text()[-500:]}")
        history, model = list(stored.history()), stored.kept_model()[1].tensors()

    answers: Counter[str] = Counter()
    for (deed, answer), count in siege.answers.items():
        answers[answer] += count
        findings.require(answer not in _NEVER, f"{deed} was answered {answer}, {count} times")
    findings.require(set(answers) >= _EXPECTED, f"never answered: {_EXPECTED - set(answers)}")
    for record in history:
        used = [client.client_id for client in record.clients if client.status == "accepted"]
        findings.require(used == _HONEST, f"round {record.number} used updates from {used}")
    exact = np.all(model["weight"] == 2 * len(plan)) and model["steps"] == len(plan)
    findings.require(exact, "the model is not what the honest updates alone would make")
    deployment.check_log(findings, expected="two processes sent updates as honest-first")
    findings.figures = {
        "bad calls": f"{answers.total():,}",
        "answers": tally(answers),
        "honest rounds": sum(record.status == "committed" for record in history),
    }
    return findings
