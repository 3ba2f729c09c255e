"""Plays one run through the server's own engine and selection, without a network."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import mean

from bench.field.problem import Problem, joined
from bench.field.sites import Sites
from fedserve.blocks import decode, encoded_bytes
from fedserve.client.packing import pack, rounding_seed
from fedserve.config import RunConfig, Transfer
from fedserve.engine.engine import run_round
from fedserve.engine.setup import Setup, set_up
from fedserve.engine.state import Collected, Contribution, EngineState, Floats32
from fedserve.history import RoundRecord
from fedserve.kernels.cpu import CpuBackend
from fedserve.rounds.sampling import sample
from fedserve.runs.setbacks import STALL_AFTER_ROUNDS
from fedserve.tasks.task import Task
from fedserve.tensors.difference import windows_of
from fedserve.tensors.state import ModelState
from fedserve.wire.federation_pb2 import DescribeResponse

_SCORED_ROUNDS = 3


@dataclass(frozen=True, order=True)
class Run:
    task: str
    seed: int
    rule: str
    """A rule, or a key of `_VARIANTS`, or `validation-only`."""
    fault: str = "none"
    share: float = 0.0
    """Of the sites; rounded down, but at least one."""
    transfer: Transfer = "float32"


@dataclass(frozen=True)
class Played:
    score: float
    """On the test data: the mean over the last rounds."""
    stalled: bool
    honest_updates: int
    honest_dropped: int
    honest_accused: int
    """Sites that end `suspect` or `excluded`."""
    faulty_seen: int
    faulty_named: int
    server_seconds: float
    """CPU time a round."""
    site_seconds: float
    found_backdoor: bool


# What the task gives the server, and the rule. None is the default one.
_VARIANTS: dict[str, tuple[tuple[str, ...], str | None]] = {
    "default": ((), None),
    "no-search": ((), "guard"),
    "loss-alone": (("train",), "guard"),
    "no-data": (("train", "validation"), None),
    "median": (("train", "validation"), "median"),
    "oracle": (("train", "validation"), "fedavg"),
}


def play(run: Run, problem: Problem) -> Played:
    count = max(1, int(run.share * len(problem.sites))) if run.share else 0
    sites = Sites(problem, run.fault, count, run.seed)
    if run.rule == "validation-only":
        return _trained_alone(problem, run.seed)
    records, scores, seconds = [], [], []
    for record, model, spent in play_rounds(run, sites):
        records.append(record)
        seconds.append(spent)
        if record.number > problem.rounds - _SCORED_ROUNDS:
            scores.append(sites.test_score(model))
    rows = [row for record in records for row in record.clients]
    honest = [row for row in rows if row.client_id not in sites.faulty]
    standing = {row.client_id: row.standing for row in rows}
    accused = {name for name, word in standing.items() if word in ("suspect", "excluded")}
    statuses = "".join(record.status[0] for record in records)
    return Played(
        mean(scores),
        "a" * STALL_AFTER_ROUNDS in statuses,
        len(honest),
        sum(row.weight == 0 for row in honest),
        len(accused - sites.faulty),
        len(sites.faulty & standing.keys()),
        len(sites.faulty & accused),
        mean(seconds),
        mean(sites.training_seconds),
        any(record.backdoors for record in records),
    )


def play_rounds(run: Run, sites: Sites) -> Iterator[tuple[RoundRecord, ModelState, float]]:
    problem = sites.problem
    withheld, rule = _VARIANTS.get(run.rule, ((), run.rule))
    task: Task = replace(problem.task, **dict.fromkeys(withheld))  # type: ignore[arg-type]
    per_round = problem.per_round or len(sites.names)
    local = [f"{prefix}*" for prefix in problem.local]
    params = {"backdoors": False} if run.rule == "no-search" else {}
    config = RunConfig(
        rule=rule,
        rule_params=params,
        seed=run.seed,
        clients_per_round=per_round,
        local=local,
        transfer=run.transfer,
    )
    # A round goes on without the refused and, under the oracle, without the faulty.
    setup = replace(set_up(config, task, CpuBackend(1)), quorum=1)
    vectors: dict[str, Floats32] = {}
    state = EngineState(ModelState.of(task.model, setup.layout), vectors=vectors)
    for number in range(1, problem.rounds + 1):
        chances = setup.rule.sampling_weights(state.notes)
        names = sample(sites.names, per_round, run.seed, number, chances)
        if run.rule == "oracle":
            names = [name for name in names if name not in sites.faulty]
        sent = sites.answer(names, state.model, number)
        if config.code_bits:
            sent = [_as_it_arrives(each, setup, number) for each in sent]
        collected = Collected(number, 0, 0, sent)
        started = time.thread_time()
        result = run_round(setup, state, collected)
        spent = time.thread_time() - started
        state = result.state
        vectors |= result.vectors
        yield result.record, state.model, spent


def _as_it_arrives(sent: Contribution, setup: Setup, number: int) -> Contribution:
    bits, count = setup.config.code_bits, setup.layout.parameter_count
    run = DescribeResponse(update_dtype="float32", code_bits=bits)
    seed = rounding_seed(f"{sent.client_id} {setup.config.seed}", number)
    payload = pack(windows_of(sent.row), setup.layout, run, seed).payload
    sent.row[:count] = decode(payload[: encoded_bytes(count, bits)], bits)[:count]
    return sent


def _trained_alone(problem: Problem, seed: int) -> Played:
    """The control: one site that holds the validation data, and nothing else."""
    alone = replace(problem, sites=[problem.task.validation], per_round=None, privacy=None)
    pooled = [joined(alone.tests)]
    return play(Run("", seed, "oracle"), replace(alone, local=(), tests=pooled))
