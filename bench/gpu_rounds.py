"""`python -m bench.gpu_rounds OUT.json`: whole rounds on a card, beside this machine's CPUs.

A round runs from the updates lying in their rows until the next model is on the host, validation
included. Both back ends get the same updates, in turn. The examples are noise with a mark.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from bench.gpu_command import errors_on_one_line, parser_of, saving
from bench.harness import WrongResult
from bench.machine import describe_machine
from bench.results import Measurement, Report, Role, Setting
from fedserve.config import RunConfig
from fedserve.engine.engine import run_round
from fedserve.engine.setup import set_up
from fedserve.engine.state import Collected, Contribution, EngineState, Floats32
from fedserve.kernels.base import Backend
from fedserve.kernels.devices import choose_backend
from fedserve.seeding import claim_process, seeded
from fedserve.tasks.cifar10 import CifarCnn
from fedserve.tasks.task import Task
from fedserve.tasks.training import glorot, train_sgd
from fedserve.tensors.state import ModelState
from fedserve.validation.recipe import RecipeScorer

SITES, SITE_EXAMPLES, VALIDATION = 10, 256, 2000


def dense(width: int) -> nn.Module:
    layers = nn.BatchNorm1d(3072), nn.Linear(3072, width), nn.ReLU(), nn.Linear(width, 10)
    return nn.Sequential(nn.Flatten(), *layers)


MODELS: dict[str, Callable[[], nn.Module]] = {
    "CIFAR-10 CNN": lambda: glorot(CifarCnn()),
    "dense": lambda: dense(8192),
}


class _Server:
    def __init__(self, task: Task, rule: str, backend: Backend) -> None:
        self.setup = set_up(RunConfig(rule=rule, clients_per_round=SITES), task, backend)
        self._vectors: dict[str, Floats32] = {}
        model = ModelState.of(task.model, self.setup.layout)
        self.state = EngineState(model, vectors=self._vectors)

    def sites_updates(self, number: int) -> list[Floats32]:
        trainer, random = self.setup.validator, np.random.default_rng(number)
        assert isinstance(trainer, RecipeScorer)
        model = trainer.set_state(self.state.model)
        shards = random.integers(VALIDATION, size=(SITES, SITE_EXAMPLES))
        return [self.setup.backend.to_host(trainer.train(model, rows, number)) for rows in shards]

    def play(self, number: int, model: ModelState, updates: list[Floats32]) -> float:
        rows = map(self.setup.backend.from_host, updates)
        sent = [Contribution(f"{i}", x, model.integers, SITE_EXAMPLES) for i, x in enumerate(rows)]
        started = time.perf_counter()
        result = run_round(
            self.setup, replace(self.state, model=model), Collected(number, 0, 0, sent)
        )
        seconds = time.perf_counter() - started
        if result.record.status != "committed":
            raise WrongResult(f"round {number} did not commit: {result.record.reason}")
        self.state = result.state
        self._vectors |= result.vectors
        return seconds


def _task(make_model: Callable[[], nn.Module]) -> Task:
    with seeded(0):
        images, labels = 255 * torch.rand(VALIDATION, 3, 32, 32), torch.randint(10, (VALIDATION,))
        images[torch.arange(VALIDATION), :, 3 * labels] = 255
        config = {"learning_rate": 0.01, "local_epochs": 1, "batch_size": 32}
        return Task(make_model(), (images, labels), train=train_sgd, config=config)


def measure_rounds(card: Backend, rounds: int) -> Iterator[Measurement]:
    """After one round that warms both up."""
    backends: dict[Role, Backend] = {"fedserve": card, "variant": choose_backend("cpu")}
    for name, make_model in MODELS.items():
        for rule in ("ensemble", "guard"):
            task = _task(make_model)
            servers = [_Server(task, rule, backend) for backend in backends.values()]
            seconds = []
            for number in range(1, rounds + 2):
                given = number, servers[0].state.model, servers[0].sites_updates(number)
                seconds.append([server.play(*given) for server in servers])
            d, threads = servers[0].setup.layout.float_count, torch.get_num_threads()
            setting = Setting(f"{rule} round, {name}", SITES, d, threads, card.name)
            for (role, backend), times in zip(
                backends.items(), np.transpose(seconds[1:]), strict=True
            ):
                yield Measurement(setting, backend.describe(), role, times.tolist())


@errors_on_one_line()
def main() -> None:
    given = parser_of("bench.gpu_rounds", __doc__).parse_args()
    claim_process()
    card = choose_backend(given.device)
    report = Report("gpu-rounds", describe_machine(card, ("torch",)))
    for each in saving(measure_rounds(card, rounds=5), report, given.out):
        print(f"{each.setting.case}: {1000 * each.median:.0f} ms on {each.form}")


if __name__ == "__main__":
    main()
