"""`device = "auto"` goes on on the CPU whenever the GPU cannot."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import fedserve
from fedserve.cli.inspection import inspect
from fedserve.errors import CannotInspect, ConfigError, DeviceError, FedserveError, device_errors
from fedserve.kernels.cpu import CpuBackend
from fedserve.kernels.cuda.backend import CudaBackend
from fedserve.kernels.cuda.catalogue import SORT_TILE
from fedserve.kernels.cuda.matrix import CudaMatrix
from fedserve.privacy.accounting import epsilon_of
from tests.server.harness import federation, names, small_model, take_part

ILLEGAL = "cudaErrorIllegalAddress: an illegal memory access was encountered"
GAVE_UP = "this failed on the GPU"


@pytest.fixture(autouse=True)
def card(gpu, monkeypatch):
    """What "auto" and "cuda" choose."""
    backend = CudaBackend(gpu, 0)
    backend.name = "cpu"  # where PyTorch finds the emulated card's memory
    monkeypatch.setattr("fedserve.kernels.cuda.first_working_backend", lambda _: backend)
    return backend


def failing(error):
    def fail(*_):
        raise error

    return fail


def with_no_room(gpu, card):
    gpu.free_bytes = 1 << 20
    return {}


def with_too_many_updates(gpu, card):
    return {"count": SORT_TILE // 1000 + 1, "max_staleness": 1000}


def with_a_task_that_needs_the_cpu(gpu, card):
    card.to_torch = failing(RuntimeError("Expected all tensors to be on the same device"))
    task = fedserve.Task(torch.nn.Linear(8, 4), evaluate=lambda model: 0.0)
    return {"task": task, "make_model": lambda: torch.nn.Linear(8, 4)}


AT_START = {
    with_no_room: "working room",
    with_too_many_updates: "at most 11,264 updates",
    with_a_task_that_needs_the_cpu: "same device",
}


@pytest.mark.parametrize("fault", AT_START)
def test_a_run_that_cannot_start_on_the_gpu(gpu, card, caplog, fault):
    run = {"rule": "median", **fault(gpu, card)}
    with (
        pytest.raises(FedserveError, match=AT_START[fault]),
        federation(settings={"device": "cuda"}, **run),
    ):
        pass
    with federation(settings={"device": "auto"}, **run) as f:
        assert f.play(range(len(f.clients))).status == "committed"
    assert GAVE_UP in caplog.text and AT_START[fault] in caplog.text


def test_a_mistake_that_is_not_the_gpus_is_still_reported():
    with (
        pytest.raises(ConfigError, match="validation"),
        federation(settings={"device": "auto"}, rule="ensemble"),
    ):
        pass


def in_an_upload(gpu, monkeypatch):
    gpu._fault = ILLEGAL


def in_the_rule(gpu, monkeypatch):
    gpu.fail_at = "network_means"


def in_torch(gpu, monkeypatch):
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    monkeypatch.setattr(CudaMatrix, "median", failing(error))


def in_validation(gpu, monkeypatch):
    gpu.fail_at = "first_non_finite"


def train_three_rounds(server, before_the_second):
    def train(round_):
        if round_.number == 2:
            before_the_second()
        round_.submit(1, np.ones(36))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: take_part(server, name, train), names(3)))


@pytest.mark.parametrize("fault", [in_an_upload, in_the_rule, in_torch, in_validation])
def test_a_run_goes_on_after_a_fault_with_every_update(gpu, monkeypatch, caplog, fault):
    run = {"rule": "median", "rounds": 3, "clients_per_round": 3, "min_clients": 3}
    task = fedserve.Task(small_model(), evaluate=lambda model: float(model["bias"].sum()))
    with fedserve.Server(run, task=task) as server:
        train_three_rounds(server, lambda: fault(gpu, monkeypatch))
        server.wait(30)
        assert [record.status for record in server.history()] == ["committed"] * 3
        assert (server.weights()["weight"] == 3).all()
    assert caplog.text.count(GAVE_UP) == 1


def test_a_run_that_was_told_to_use_the_gpu_fails_and_says_why(gpu, monkeypatch):
    with federation(settings={"device": "cuda"}, rule="median") as f:
        in_torch(gpu, monkeypatch)
        with pytest.raises(DeviceError, match="the GPU failed: CUDA out of memory"):
            f.play([1, 2, 3])
        assert f.server.app.host.runs["default"].awaits_operator


def test_a_stepped_run_loses_only_the_round_that_lay_on_the_gpu(gpu, monkeypatch):
    with federation(settings={"device": "auto"}, rule="median") as f:
        f.play([1, 2, 3])
        in_the_rule(gpu, monkeypatch)
        assert [f.play([1, 2, 3]).status for _ in range(2)] == ["abandoned", "committed"]
        assert (f.server.weights()["weight"] == 4).all()


def test_a_stepped_run_takes_an_upload_again_on_the_cpu(gpu, monkeypatch):
    with federation(settings={"device": "auto"}, rule="median") as f:
        in_an_upload(gpu, monkeypatch)
        assert f.play([1, 2, 3]).status == "committed"
        assert (f.server.weights()["weight"] == 2).all()


def test_a_private_round_that_fails_on_the_gpu_is_paid_for(gpu):
    privacy = {"clip": 1.0, "noise_multiplier": 1.0}
    with federation(settings={"device": "auto"}, privacy=privacy) as f:
        assert f.play([1, 2, 3]).epsilon == epsilon_of(1, 1e-5)
        gpu.fail_at = "weighted_sum"
        assert f.play([1, 2, 3]).status == "abandoned"
        assert f.play([1, 2, 3]).epsilon == epsilon_of(3, 1e-5)


def test_a_site_whose_budget_a_failed_try_has_spent_is_left_out_of_the_next(gpu):
    def train(name, round_):
        if round_.number == 1 and name != names(3)[0]:
            return round_.decline("saving its budget")
        gpu.fail_at = "weighted_sum" if round_.number == 2 else None
        round_.submit(1, np.ones(36))

    privacy = {"clip": 1.0, "noise_multiplier": 1.0, "epsilon": epsilon_of(2, 1e-5) + 0.01}
    run = {"privacy": privacy, "rounds": 2, "clients_per_round": 3, "min_clients": 1}
    with fedserve.Server(run, task=fedserve.Task(small_model())) as server:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda name: take_part(server, name, partial(train, name)), names(3)))
        last = server.history()[-1]
    assert (last.number, last.status, last.epsilon) == (2, "committed", epsilon_of(2, 1e-5))


def test_a_fault_that_the_cpu_shows_too_fails_the_run_and_resuming_tries_the_gpu(gpu):
    broken = []
    task = fedserve.Task(small_model(), schedule=lambda _, config: broken[0] if broken else config)
    with federation(task=task, settings={"device": "auto"}, rule="median") as f:
        run = f.server.app.host.runs["default"]
        broken.append("no dict")
        with pytest.raises(FedserveError, match="`schedule` fails"):
            f.server.open_round()
        assert run.awaits_operator and "`schedule` fails" in run.error
        broken.clear()
        f.server._call(run.set_state("running"))
        assert f.play([1, 2, 3]).status == "committed" and "network_means<4, 4>" in gpu.launched


def test_inspect_searches_on_the_cpu_if_the_gpu_fails(monkeypatch, tmp_path, card):
    used = []

    def inspect_model(task, state, backend, *_):
        used.append(backend)
        raise (DeviceError if backend is card else CannotInspect)("no")

    monkeypatch.setattr("fedserve.engine.inspection.inspect_model", inspect_model)
    monkeypatch.setattr(
        "fedserve.tasks.registry.load_task", lambda *_: fedserve.Task(small_model())
    )
    with federation(settings={"state_dir": tmp_path}):
        pass
    with pytest.raises(CannotInspect):
        inspect(tmp_path, task="any:task")
    assert [type(backend) for backend in used] == [CudaBackend, CpuBackend]


def test_flowers_strategy_plays_the_round_again_on_the_cpu(gpu, monkeypatch, caplog):
    from flwr.supercore.task_identity import TaskIdentity

    from fedserve.flower.strategy import Robust
    from tests.flower.test_strategy import node, run

    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    in_the_rule(gpu, monkeypatch)
    result = run(Robust(rule="median"), [node(1), node(2), node(9)])
    assert (result.arrays["weight"].numpy() == 4).all() and GAVE_UP in caplog.text


@pytest.mark.parametrize(
    ("error", "reported"),
    [
        (RuntimeError("CUDA error: device-side assert triggered\nCompile with"), DeviceError),
        (RuntimeError("cuDNN error: CUDNN_STATUS_NOT_INITIALIZED"), DeviceError),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied"), RuntimeError),
        (MemoryError(), MemoryError),
    ],
)
def test_only_the_cards_errors_are_called_so(error, reported):
    with pytest.raises(reported, match=r"^[^\n]*$"), device_errors():
        raise error
