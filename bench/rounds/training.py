"""The default rules at work: sites really train a CNN, and the server holds validation data.

The model is the CIFAR-10 one, of the standard size. Its data is the packaged sample of
Fashion-MNIST, brought to that shape. Training happens between the timed parts of the rounds.
"""

from collections.abc import Mapping
from multiprocessing.connection import Connection as Pipe
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.harness import WrongResult, check
from bench.jobs import MODEL_SIZE
from bench.rounds.contender import Job
from bench.rounds.ours import Fedserve, site_name
from bench.rounds.workload import Floats32, Workload
from fedserve.client.client import Client
from fedserve.history import RoundRecord
from fedserve.seeding import seeded
from fedserve.tasks.cifar10 import CifarCnn
from fedserve.tasks.dataset import Examples
from fedserve.tasks.fashion_mnist_files import MINI_FOLDER, read_split
from fedserve.tasks.task import Task
from fedserve.tasks.training import glorot, train_sgd

_HEAD = "dense2."


def _examples(rows: Any) -> Examples:
    images, labels = read_split(MINI_FOLDER, "train").take(rows)
    return Examples(np.pad(images, [(0, 0), (0, 0), (2, 2), (2, 2)]).repeat(3, axis=1), labels)


def _model() -> CifarCnn:
    with seeded(0):
        return glorot(CifarCnn())


def make_task(validation_examples: int, site_examples: int) -> Task:
    return Task(
        _model(),
        validation=_examples(np.arange(validation_examples)),
        train=train_sgd,
        config={"learning_rate": 0.05, "local_epochs": 1, "batch_size": 10},
        client_examples=site_examples,
    )


def _shared(model: CifarCnn, personal_head: bool) -> Floats32:
    named = model.named_parameters()
    shared = [x for name, x in named if not (personal_head and name.startswith(_HEAD))]
    return torch.nn.utils.parameters_to_vector(shared).detach().numpy()


def take_part(pipe: Pipe, options: Mapping[str, Any], rows: Any, personal_head: bool) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rows[0])
    model, examples = _model(), _examples(rows)
    with Client(**options) as client:
        for round_ in client.rounds(model):
            pipe.send(None)
            pipe.recv()
            start = _shared(model, personal_head)
            train_sgd(model, *examples, round_.config)
            pipe.send((start, _shared(model, personal_head) - start))
            pipe.recv()
            round_.submit(num_examples=examples.size)


class Training(Fedserve):
    """The server is left to choose its rule. With a personal head, that is `screened-mean`."""

    warm_up_rounds = 1

    def __init__(
        self, n: int, folder: Path, run: Mapping[str, Any], personal_head: bool, quick: bool
    ) -> None:
        self._personal_head = personal_head
        self.fewest_rounds = 2 if quick else 8
        self.validation_examples, all_sites = (300, 300) if quick else (3000, 3000)
        held = np.arange(all_sites) + self.validation_examples
        self._rows = np.array_split(held, n)
        sizes = {"validation_examples": self.validation_examples, "site_examples": all_sites // n}
        keys = {"task": f"{__name__}:make_task", "task_params": sizes, "rule": None}
        workload = Workload("screened-mean" if personal_head else "guard", n, MODEL_SIZE)
        super().__init__(
            workload, folder, run={**keys, "local": [f"{_HEAD}*"] * personal_head, **run}
        )
        self._trained_for = -1

    def idle_bytes(self) -> int:
        """Of a plain server, so that PyTorch and the validation data count as the rule's cost."""
        return Fedserve(Workload("median", 3, 100), self._folder).idle_bytes()

    def clients(self) -> list[Job]:
        return [
            (take_part, self.client_options(site), rows, self._personal_head)
            for site, rows in enumerate(self._rows)
        ]

    def between_rounds(self) -> None:
        """The sites train, and show which model they were given."""
        if self._trained_for == self.played:
            return
        starts, updates = zip(*self._ask(None), strict=True)
        if not all(np.array_equal(start, starts[0]) for start in starts):
            raise WrongResult(f"{self.name} left its sites with different models")
        if self.played:
            self._check_step(self.server.history()[-1], starts[0].astype(np.float64) - self._start)
        self._start: Floats32 = starts[0]
        self._updates = np.array(updates, np.float64)
        self._trained_for = self.played

    def _check_step(self, record: RoundRecord, step: Any) -> None:
        """It must be the sum of the updates, in float64, with the weights on the audit record."""
        if (record.status, record.rule) != ("committed", self.workload.rule):
            raise WrongResult(f"round {record.number} was {record.status}, under {record.rule}")
        weights = {client.client_id: client.weight or 0.0 for client in record.clients}
        in_order = np.array([weights[site_name(site)] for site in range(self.workload.n)])
        if not record.repaired_classes:  # else the server's own training is in it too
            check(f"{self.name} under {record.rule}", step, in_order @ self._updates)

    def check(self) -> None:
        """The last step; and that the score on record is that of the model which the sites got."""
        self.between_rounds()
        if self._personal_head:
            return
        model, (images, labels) = _model().eval(), _examples(np.arange(self.validation_examples))
        torch.nn.utils.vector_to_parameters(torch.from_numpy(self._start), model.parameters())
        with torch.no_grad():
            outputs = torch.cat([model(batch) for batch in torch.from_numpy(images).split(100)])
        accuracy = np.mean(outputs.argmax(1).numpy() == labels)
        score = self.server.history()[-1].validation_score
        if score is None or abs(score - accuracy) > 2.5 / len(labels):  # near ties may fall apart
            raise WrongResult(f"{self.name} recorded a score of {score}, not {accuracy}")
