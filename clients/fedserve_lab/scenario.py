"""Who holds what, and who does what in each round: all of it a function of the settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fedserve import plugins
from fedserve.errors import ConfigError
from fedserve.rules import registry as rules
from fedserve.seeding import seeded
from fedserve.tasks import registry as tasks
from fedserve.tasks.dataset import Examples, SimulationTask
from fedserve.tensors.named import load_into
from fedserve.validation.copying import private_copy
from fedserve_lab.attacks.base import Attack
from fedserve_lab.attacks.registry import make_attack
from fedserve_lab.population import checked, deal, load_data
from fedserve_lab.seeds import stream
from fedserve_lab.settings import Failure, Settings

CONTROLS = ("oracle", "fedprox", "validation-only")
"""Rules of the lab alone. The server runs FedAvg for each."""

_FEDPROX_MU = 0.01
_TRAINING_KEYS = {"local_epochs", "batch_size", "learning_rate", "prox_mu"}


@dataclass(frozen=True, eq=False)
class Group:
    """The clients that one failure affects."""

    failure: Failure
    attack: Attack
    members: frozenset[str]


@dataclass(frozen=True)
class Turn:
    """What a selected client does in a round."""

    client_id: str
    action: Literal["work", "decline", "go-silent", "cut-upload"]
    groups: tuple[Group, ...]
    delay: int = 0
    epochs: int | None = None
    """None: as many as the server asks for."""

    @property
    def tampers(self) -> bool:
        return any(group.attack.changes_updates for group in self.groups)


def check(settings: Settings) -> None:
    """Refuses unknown names and bad attack parameters, without loading any data."""
    if settings.task not in tasks.BUILT_IN:
        plugins.load("task", settings.task, tasks.BUILT_IN)
    if settings.rule not in (*rules.BUILT_IN, *CONTROLS):
        plugins.load("rule", settings.rule, rules.BUILT_IN | dict.fromkeys(CONTROLS, ""))
    for failure in settings.failures:
        make_attack(failure)


def load_simulation_task(settings: Settings) -> SimulationTask:
    shorthands = settings.model_dump(include={"data_dir", "validation_size"}, exclude_none=True)
    task = tasks.load_task(settings.task, settings.task_params | shorthands, settings.seed)
    if not isinstance(task, SimulationTask):
        raise ConfigError(
            f"task {settings.task!r} has no client data: return a fedserve.SimulationTask"
        )
    if task.train is None or not callable(task.model):
        raise ConfigError(
            f"to be simulated, task {settings.task!r} needs a torch Module and a `train` recipe, "
            "such as fedserve.tasks.training.train_sgd"
        )
    return task


class Scenario:
    def __init__(self, settings: Settings, task: SimulationTask) -> None:
        self.task = task
        self.data = load_data(task)
        self._seed = settings.seed
        self._rows = deal(settings, task, self.data)
        self.groups = [
            Group(failure, make_attack(failure), self._draw(failure.attack_fraction, index))
            for index, failure in enumerate(settings.failures)
        ]
        self.affected = frozenset().union(*(group.members for group in self.groups))
        self.settings = self._with_defaults(settings)
        self.rounds = settings.rounds or task.rounds
        self.training = {**task.config} | self.settings.model_dump(
            include=_TRAINING_KEYS, exclude_none=True
        )
        self._slow = self._draw(settings.stragglers, "stragglers")
        self._partial_workers = self._draw(settings.partial_work, "partial work")
        for index, group in enumerate(self.groups):
            rng = stream(self._seed, "study", index)
            group.attack.study_data(self.data.train, self.data.classes, rng)
        self.backdoor_test = self._backdoor_test()

        self.sizes = {client: len(rows) for client, rows in self._rows.items()}
        self._shards: dict[tuple[str, tuple[Group, ...]], Examples] = {}
        for group in self.groups:  # a fault that cannot apply to this data shows before round 1
            self._corrupted(next(iter(self._rows)), (group,))
        if settings.rule == "validation-only":
            self._keep_only_validation_data()

    @property
    def adapts(self) -> bool:
        return any(group.attack.adapts for group in self.groups)

    def show_model(self, number: int, weights: Mapping[str, Any]) -> None:
        """Lets the attacks adapt to the model of round `number`."""
        for index, group in enumerate(self.groups):
            if not group.attack.adapts:
                continue
            model = private_copy(self.task.model).eval()
            load_into(model, weights)
            rng = stream(self._seed, "adapt", number, index)
            with seeded(int(rng.integers(2**63))):
                group.attack.study_model(model, rng)
        self._shards = {
            key: shard
            for key, shard in self._shards.items()
            if not any(group.attack.adapts for group in key[1])
        }
        self.backdoor_test = self._backdoor_test()

    def turn(self, number: int, client: str) -> Turn:
        settings, rng = self.settings, stream(self._seed, "turn", number, client)
        groups = tuple(
            group
            for group in self.groups
            if client in group.members and number >= group.failure.attack_start
        )
        drops, cuts, lateness, effort = rng.random(4)
        if groups and settings.rule == "oracle":
            return Turn(client, "decline", groups)
        if drops < settings.dropout and settings.rule != "validation-only":
            return Turn(client, "cut-upload" if cuts < 0.5 else "go-silent", groups)
        delay, epochs = 0, None
        if client in self._slow:
            delay = settings.min_delay + int(
                lateness * (settings.max_delay - settings.min_delay + 1)
            )
        if client in self._partial_workers:
            epochs = 1 + int(effort * (self.training["local_epochs"] - 1))
        return Turn(client, "work", groups, delay, epochs)

    def shard(self, turn: Turn) -> Examples:
        """The client's data, with the changes of every failure that has begun."""
        key = turn.client_id, turn.groups
        if key not in self._shards:
            self._shards[key] = self._corrupted(*key)
        return self._shards[key]

    def _corrupted(self, client: str, groups: tuple[Group, ...]) -> Examples:
        shard = self.data.train.take(self._rows[client])
        for group in groups:
            rng = stream(self._seed, "data", client, self.groups.index(group))
            shard = Examples(*group.attack.corrupt_data(shard, self.data.classes, rng))
        return shard

    def _backdoor_test(self) -> Examples | None:
        backdoors = (
            group.attack.backdoor_examples(self.data.test, stream(self._seed, "backdoor test"))
            for group in self.groups
        )
        return next((found for found in backdoors if found is not None), None)

    def _draw(self, share: float, purpose: str | int) -> frozenset[str]:
        order = stream(self._seed, "clients", purpose).permutation(list(self._rows))
        return frozenset(order[: round(share * len(order))].tolist())

    def _with_defaults(self, given: Settings) -> Settings:
        clients = len(self._rows)
        per_round = given.clients_per_round or min(self.task.clients_per_round, clients)
        if per_round > clients:
            raise ConfigError(f"clients_per_round {per_round} exceeds the {clients} clients")
        defaults: dict[str, Any] = {
            "clients_per_round": per_round,
            "rounds": self.task.rounds,
            "f": given.rule_params.get("f", len(self.affected) * per_round // clients),
            "min_clients": None if given.strict else 1,
            **{key: self.task.config.get(key) for key in _TRAINING_KEYS},
        }
        if given.rule == "fedprox":
            defaults["prox_mu"] = defaults["prox_mu"] or _FEDPROX_MU
        chosen = given.model_dump(exclude_none=True)
        settings = Settings.parse(defaults | chosen | {"clients": clients})
        if settings.partial_work and (settings.local_epochs or 1) < 2:
            raise ConfigError("partial_work needs local_epochs of 2 or more")
        return settings

    def _keep_only_validation_data(self) -> None:
        if self.task.validation is None:
            raise ConfigError("rule 'validation-only' needs a task with validation data")
        held_out = checked("validation", self.task.validation, self.task, self.data.classes)
        self.sizes = {"validation": held_out.size}
        self._shards = {("validation", ()): held_out}
        self.groups, self.affected = [], frozenset()
