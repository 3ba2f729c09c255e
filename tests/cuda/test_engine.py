"""The engine on a card: the CPU's model, and only what is committed crosses the bus."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fedserve.config import RunConfig
from fedserve.engine.card_codec import quantise_on_card
from fedserve.engine.engine import run_round
from fedserve.engine.setup import set_up
from fedserve.engine.state import Collected, Contribution, EngineState
from fedserve.errors import DeviceError
from fedserve.kernels.codec import codec
from fedserve.kernels.cpu import CpuBackend
from fedserve.kernels.cuda.backend import CudaBackend
from fedserve.tasks.task import Task
from fedserve.tensors.state import ModelState

SITES = "abcde"
RUNS = {
    "plain": {},
    "sgd": {"optimizer": {"learning_rate": 0.5}},
    **{name: {"optimizer": name} for name in ("fedavgm", "fedadam", "fedyogi")},
    "privacy": {"rule": "fedavg", "privacy": {"clip": 0.5, "noise_multiplier": 0.1}},
    "int8": {"transfer": "int8"},
    "int4": {"transfer": "int4", "optimizer": "fedavgm"},
    "scaffold": {"scaffold": True},
    "foolsgold": {"rule": "foolsgold"},
    "centered-clipping": {"rule": "centered-clipping"},
}


def mixed_task():
    def tensor(size, dtype):
        return np.random.default_rng(size).uniform(0, 0.02, size).astype(dtype)

    model = {"a": tensor(131, "f4"), "b": tensor(7, "f8"), "c": tensor(9, "f2")}
    model |= {"running_var": tensor(30, "f4"), "wide_var": tensor(31, "f8")}
    return Task(model)


def torch_task(width=9, dtype=torch.float32):
    torch.manual_seed(0)
    layers = torch.nn.Linear(6, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 3)
    inputs = torch.randn(64, 6, dtype=dtype)
    model = torch.nn.Sequential(*layers).to(dtype)
    return Task(model, validation=(inputs, inputs[:, :3].argmax(1)))


class Rounds:
    """Plays the server's part: it stores the vectors that a round hands out."""

    def __init__(self, backend, task, **run):
        run = {"rule": "median", "clients_per_round": len(SITES), "buffers": ["*_var"], **run}
        self.setup = replace(set_up(RunConfig.parse(run), task, backend), noise_seed=0)
        self.stored, self.number = {}, 0
        self.state = EngineState(ModelState.of(task.model, self.setup.layout), vectors=self.stored)

    def collect(self, sites=SITES, change=lambda rows: None):
        self.number += 1
        shape = len(sites), self.setup.layout.float_count
        rows = np.random.default_rng(self.number).normal(0, 0.02, shape).astype(np.float32)
        change(rows)
        sent = [
            Contribution(site, self.hold(row), self.state.model.integers, 10, step_sum=0.3)
            for site, row in zip(sites, rows, strict=True)
        ]
        return Collected(self.number, 0, 0, sent)

    def hold(self, row):
        return self.setup.backend.from_host(row)

    def finish(self, collected):
        result = run_round(self.setup, self.state, collected)
        self.state = result.state
        self.stored |= result.vectors
        return result

    def play(self, *arguments, **options):
        return self.finish(self.collect(*arguments, **options))


def handed_out(result):
    state = result.state
    arrays = {**state.model.to_arrays(), **state.moments, **result.vectors}
    arrays |= {"remainder": state.remainder, "step": result.step}
    return {name: array for name, array in arrays.items() if array is not None}


def assert_alike(result, expected, tolerance=0.0):
    """Without a tolerance, bit for bit."""
    assert (result.record.status, result.record.reason) == (
        expected.record.status,
        expected.record.reason,
    )
    ours, theirs = handed_out(result), handed_out(expected)
    assert ours.keys() == theirs.keys()
    for name, array in ours.items():
        assert type(array) is np.ndarray and array.dtype == theirs[name].dtype, name
        if tolerance:
            np.testing.assert_allclose(array, theirs[name], tolerance, tolerance, err_msg=name)
        else:
            assert array.tobytes() == theirs[name].tobytes(), name


def beside_the_cpu(backend, task, **run):
    return Rounds(backend, task, **run), Rounds(CpuBackend(1), task, **run)


class EngineRounds:
    """For a card, emulated or not."""

    @pytest.mark.parametrize("name", RUNS)
    def test_it_commits_what_the_cpu_does(self, backend, name):
        """A median of five is exact on both, and a sum differs in its last digits."""
        card, cpu = beside_the_cpu(backend, mixed_task(), **RUNS[name])
        tolerance = {"privacy": 1e-4, "foolsgold": 1e-5, "centered-clipping": 1e-6}.get(name, 0)
        for sites in (SITES, SITES, "acefg"):
            result = card.play(sites)
            assert result.record.status == "committed"
            assert_alike(result, cpu.play(sites), tolerance)

    @pytest.mark.parametrize("name", RUNS)
    def test_a_state_of_host_arrays_alone_gives_the_same_bits(self, backend, name):
        warm, cold = (Rounds(backend, mixed_task(), **RUNS[name]) for _ in range(2))
        for sites in (SITES, "abfgh", "ijklm", "acfin", SITES):
            cold.state = replace(cold.state, resident=None)
            assert_alike(warm.play(sites), cold.play(sites))

    def test_a_state_goes_on_on_the_cpu_and_lets_go_of_the_card(self, backend):
        card, cpu = beside_the_cpu(backend, mixed_task(), scaffold=True, optimizer="fedadam")
        card.play(), cpu.play()
        card.setup = cpu.setup
        assert_alike(card.play(), cpu.play())
        assert card.state.resident is None

    def test_a_round_played_again_or_on_another_model_meets_no_stale_copy(self, backend):
        card, cpu = beside_the_cpu(backend, mixed_task(), scaffold=True, optimizer="fedavgm")
        results = []
        for run in (card, cpu):
            first = run.state.model
            run.play()
            collected = run.collect()
            run_round(run.setup, run.state, collected)
            run.state = replace(run.state, model=first)
            results.append(run.finish(collected))
        assert_alike(*results)

    def test_an_abandoned_round_leaves_no_history_on_the_card(self, backend):
        card, cpu = beside_the_cpu(backend, mixed_task(), rule="foolsgold")
        for run in (card, cpu):
            run.play()
            assert run.play(change=lambda rows: rows.fill(1e6)).record.status == "abandoned"
        assert_alike(card.play(), cpu.play(), 1e-5)

    def test_a_history_saturates(self, backend):
        card = Rounds(backend, mixed_task(), rule="foolsgold")
        for _ in range(2):
            result = card.play(change=lambda rows: rows[:2, :100].fill(3e38))
        assert result.vectors["foolsgold/a"].max() == np.finfo(np.float32).max

    def test_a_variance_that_would_go_negative_keeps_its_value(self, backend):
        task = mixed_task()
        result = Rounds(backend, task).play(change=lambda rows: rows.fill(-0.01))
        for name in ("running_var", "wide_var"):
            before, after = task.model[name], result.state.model.tensors()[name]
            np.testing.assert_allclose(
                after, np.where(before < 0.01, before, before - 0.01), 0, 1e-8
            )

    @pytest.mark.parametrize(
        ("run", "column", "value", "harm"),
        [
            ({}, 140, 1e6, "would overflow in 'c'"),
            ({"transfer": "int8"}, 140, 1e6, "would overflow in 'c'"),
            ({"optimizer": "fedadam"}, 0, 1e30, "would overflow the server optimiser's state"),
        ],
    )
    def test_an_overflow_costs_only_its_sender_the_round(self, backend, run, column, value, harm):
        card, cpu = beside_the_cpu(backend, mixed_task(), rule="fedavg", **run)
        result, expected = (
            x.play(change=lambda rows: rows.put(column, value)) for x in (card, cpu)
        )
        assert result.record.status == "committed" and harm in result.record.clients[0].reason
        np.testing.assert_allclose(result.state.model.floats, expected.state.model.floats, 0, 1e-3)

    def test_a_step_beyond_float32_is_not_quantised_away(self, backend):
        run = {"transfer": "int4", "optimizer": {"learning_rate": 1e30}}
        result = Rounds(backend, mixed_task(), **run).play(
            change=lambda rows: rows[:, 0].fill(1e30)
        )
        assert result.record.status == "abandoned" and "overflow in 'a'" in result.record.reason

    @pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
    def test_it_scores_the_model_that_it_commits(self, backend, dtype):
        run = {"rule": "ensemble", "rule_params": {"members": ["median"]}, "optimizer": "fedavgm"}
        card, cpu = beside_the_cpu(backend, torch_task(dtype=dtype), **run)
        result, expected = card.play(), cpu.play()
        assert_alike(result, expected)
        scores = result.record.validation_score, expected.record.validation_score
        assert scores[0] == pytest.approx(scores[1], abs=0.05)
        scored = card.setup.validator.replica.model[0].weight.detach().cpu().double().numpy()
        assert (scored == result.state.model.tensors()["0.weight"].astype(np.float64)).all()

    def test_gradients_repeat_their_bits_and_keep_float32s_digits(self, backend):
        """TF32 has 10 bits, which the tolerance does not allow."""
        torch.manual_seed(0)
        layers = torch.nn.Conv2d(32, 64, 3), torch.nn.Tanh(), torch.nn.Flatten()
        model = torch.nn.Sequential(*layers, torch.nn.Linear(64 * 36, 3))
        task = Task(model, validation=(torch.randn(64, 32, 8, 8), torch.randint(3, (64,))))

        def gradient(on):
            run = Rounds(on, task, buffers=[])
            validator = run.setup.validator
            return on.to_host(
                validator.gradient(validator.set_state(run.state.model), np.arange(64))
            )

        first, expected = gradient(backend), gradient(CpuBackend(1))
        assert first.tobytes() == gradient(backend).tobytes()
        assert np.linalg.norm(first - expected) < 3e-5 * np.linalg.norm(expected)

    @pytest.mark.parametrize("bits", [8, 4])
    @pytest.mark.parametrize("count", [1, 64, 64 * 40 + 5])
    def test_quantising_gives_the_codecs_bits(self, backend, bits, count):
        random, xp = np.random.default_rng(count), backend.xp
        remainder = np.zeros(-(-count // 64) * 66, np.uint8)
        scales = np.resize(np.repeat([1, 0, 1e-25, 1e-3, 1e37], 64), count + 3)
        for _ in range(3):
            step = (random.normal(size=count + 3) * scales).astype(np.float32)
            ours = quantise_on_card(xp, bits, xp.asarray(step), count, xp.asarray(remainder))
            theirs = codec(bits).quantise(step, count, remainder)
            assert [x.get().tobytes() for x in ours] == [x.tobytes() for x in theirs]
            remainder = theirs[2]


def emulated(gpu):
    backend = CudaBackend(gpu, len(gpu.cards) - 1)
    backend.name = "cpu"  # where PyTorch finds the emulated card's memory
    return backend


@pytest.fixture
def backend(gpu):
    return emulated(gpu)


class TestEmulatedEngine(EngineRounds):
    pass


def test_running_out_of_memory_is_a_device_error_that_spoils_no_state(backend, gpu, monkeypatch):
    def allocate(*_, **__):
        raise gpu.cuda.memory.OutOfMemoryError("Out of memory allocating 1,024 bytes")

    card, cpu = beside_the_cpu(backend, mixed_task(), scaffold=True, optimizer="fedadam")
    card.play(), cpu.play()
    collected = card.collect()
    with monkeypatch.context() as patch, pytest.raises(DeviceError, match="Out of memory"):
        patch.setattr(gpu, "sqrt", allocate)
        card.finish(collected)
    assert_alike(card.finish(collected), cpu.play())
