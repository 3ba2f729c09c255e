"""What crosses the bus in a round, and what stays on the card, as the emulator counts them."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fedserve.kernels.columnwise import ColumnwiseMatrix
from fedserve.kernels.cuda.backend import CudaBackend
from fedserve.tasks.task import Task
from tests.cuda.shim.arrays import ndarray
from tests.cuda.test_engine import (
    RUNS,
    SITES,
    Rounds,
    assert_alike,
    emulated,
    handed_out,
    torch_task,
)

SIZE = 20_000


@pytest.fixture
def backend(gpu):
    return emulated(gpu)


def plain_task():
    return Task({"weight": np.zeros(SIZE, np.float32), "running_var": np.ones(4, np.float32)})


@pytest.fixture
def traffic(gpu, monkeypatch):
    """Plays a round, and counts in models' worth. Row tables and flags stay below a tenth."""
    uploads, upload = [], gpu.asarray

    def counted(array, *arguments, **options):
        uploads.append(array.nbytes if isinstance(array, np.ndarray) else 0)
        return upload(array, *arguments, **options)

    def play(run, *arguments, **options):
        collected, model = run.collect(*arguments, **options), run.state.model.floats.nbytes
        uploads.clear()
        gpu.bytes_to_host = 0
        result = run.finish(collected)
        durable = sum(array.nbytes for array in handed_out(result).values())
        up, down = (pytest.approx(x / model, abs=0.1) for x in (sum(uploads), gpu.bytes_to_host))
        return SimpleNamespace(up=up, down=down, durable=durable / model, record=result.record)

    monkeypatch.setattr(gpu, "asarray", counted)
    return play


@pytest.mark.parametrize("name", RUNS)
def test_only_noise_goes_up_and_what_is_stored_comes_down_once(backend, traffic, name):
    run = Rounds(backend, plain_task(), **RUNS[name])
    assert traffic(run).up == 1 + (name == "privacy")
    second = traffic(run)
    assert second.record.status == "committed"
    assert (second.up, second.down) == (name == "privacy", second.durable)


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({"rule": "ensemble", "optimizer": "fedadam", "transfer": "int8"}, torch.float32),
        ({"rule": "ensemble", "rule_params": {"members": ["foolsgold", "median"]}}, torch.float32),
        ({"rule": "guard"}, torch.float32),
        ({"rule": "ensemble"}, torch.float64),
        ({"rule": "ensemble"}, torch.bfloat16),
    ],
)
def test_validation_moves_no_model(backend, traffic, settings, dtype):
    run = Rounds(backend, torch_task(2000, dtype), **settings)
    run.play(change=lambda rows: rows.__imul__(0.01))
    second = traffic(run, change=lambda rows: rows.__imul__(0.01))
    assert second.record.status == "committed" and second.record.validation_score is not None
    assert (second.up, second.down) == (0, second.durable)


def test_an_abandoned_round_moves_nothing_and_keeps_the_state_on_the_card(backend, traffic):
    run = Rounds(backend, plain_task(), optimizer="fedadam")
    run.play()
    abandoned = traffic(run, change=lambda rows: rows.fill(0))
    assert (abandoned.record.status, abandoned.up, abandoned.down) == ("abandoned", 0, 0)
    assert traffic(run).up == 0


def test_after_a_restart_each_array_goes_up_once(backend, traffic):
    run = Rounds(backend, plain_task(), rule="fedavg", optimizer="fedadam", scaffold=True)
    run.play()
    run.state = replace(run.state, resident=None)
    assert traffic(run).up == 1 + 2 + 1 + len(SITES)


def test_histories_beyond_the_bound_come_from_the_store(backend, traffic):
    run = Rounds(backend, plain_task(), rule="foolsgold")
    for sites in (SITES, "fghij", "klmno"):
        run.play(sites)
    assert len(run.state.resident.vectors) == len(SITES) + 2
    assert traffic(run, "fghij").up == len(SITES)
    assert traffic(run, "fghij").up == 0


def test_a_card_without_room_keeps_no_history_of_each_client(backend, monkeypatch):
    run = Rounds(backend, plain_task(), rule="foolsgold")
    run.play()
    monkeypatch.setattr(backend, "has_room", lambda rows, columns: False)
    assert len(run.play().vectors) == len(SITES)
    assert len(run.state.resident.vectors) == 2


class _HostMatrix(ColumnwiseMatrix):
    """One tile, of rows on the host."""

    def _answer(self, job):
        return job.on(CudaBackend.matrix(self.backend, list(self.rows)))

    def _new_rows(self, job):
        return [vector.get() for vector in self._answer(job).vectors]


class _SmallCard(CudaBackend):
    def matrix(self, rows):
        if isinstance(rows[0], np.ndarray):
            return _HostMatrix(self, rows, self.from_host)
        assert len(rows) <= 2, "the card has no room for a vector of each client"
        return super().matrix(rows)


@pytest.mark.parametrize("name", ["foolsgold", "scaffold", "centered-clipping"])
def test_rows_that_lie_elsewhere_do_not_pile_up_on_the_card(backend, gpu, name):
    small = Rounds(_SmallCard(gpu, 1), plain_task(), **RUNS[name])
    small.hold = lambda row: row
    large = Rounds(backend, plain_task(), **RUNS[name])
    for _ in range(3):
        assert_alike(small.play(), large.play())
        kept = small.state.resident.vectors.values()
        assert 0 < len(kept) <= 2 and all(isinstance(vector, ndarray) for vector in kept)
