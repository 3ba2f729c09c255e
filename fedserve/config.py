"""The server's configuration file."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from fedserve.errors import ConfigError
from fedserve.names import check_name, parse_device
from fedserve.parsing import StrictModel, read_toml
from fedserve.site_metrics import LOWER_IS_BETTER, is_metric_name
from fedserve.wire.addresses import split_address

SQLITE = "sqlite:///"

Transfer = Literal["float32", "bfloat16", "int8", "int4"]


def _address(address: str) -> str:
    split_address(address)
    return address


def _device(device: str) -> str:
    parse_device(device)
    return device


def _plain_json(table: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(table, allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"only text, finite numbers, lists and tables fit here ({error})"
        ) from None


def _metric_name(name: str) -> str:
    if not is_metric_name(name):
        raise ConfigError(f"{name[:80]!r} is no metric's name")
    return name


Address = Annotated[str, AfterValidator(_address)]
Table = Annotated[dict[str, Any], AfterValidator(_plain_json)]
Device = Annotated[str, AfterValidator(_device)]
Decay = Annotated[float, Field(ge=0, lt=1)]


class OptimizerConfig(StrictModel):
    name: Literal["sgd", "fedavgm", "fedadam", "fedyogi"] = "sgd"
    learning_rate: PositiveFloat | None = None
    """Default: 1 for sgd and fedavgm, 0.01 for the others."""
    beta1: Decay = 0.9
    beta2: Decay = 0.99
    epsilon: PositiveFloat = 0.001


class TrackingConfig(StrictModel):
    tensorboard: Path | None = None
    """A folder."""
    mlflow: Annotated[str, Field(min_length=1)] | None = None
    """A tracking URI."""

    def relative_to(self, folder: Path) -> Self:
        uri = self.mlflow
        if uri and uri.startswith(SQLITE):
            uri = f"{SQLITE}{folder / uri.removeprefix(SQLITE)}"
        elif uri and ":" not in uri and uri != "databricks":
            uri = str(folder / uri)
        paths = {"tensorboard": self.tensorboard and folder / self.tensorboard, "mlflow": uri}
        return self.model_copy(update=paths)


class PrivacyConfig(StrictModel):
    clip: float = Field(ge=1e-12, le=1e12)
    noise_multiplier: float | None = Field(default=None, ge=1e-3, le=1e6)
    epsilon: float | None = Field(default=None, ge=1e-3, le=1e4)
    """Each site's budget."""
    delta: float = Field(default=1e-5, ge=1e-15, le=0.1)
    rounds_per_site: PositiveInt | None = None
    """How many the budget must last for, if that is to set the noise. Default: all."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not (self.noise_multiplier or self.epsilon):
            raise ConfigError("needs noise_multiplier, or a target epsilon")
        if self.rounds_per_site and self.noise_multiplier:
            raise ConfigError("rounds_per_site sets the noise from epsilon; leave out one of them")
        return self


class RunConfig(StrictModel):
    name: Annotated[str, AfterValidator(lambda name: check_name("run name", name))] = "default"
    task: str | None = None
    task_params: Table = {}
    weights: Path | None = None
    frozen: list[str] = []
    local: list[str] = []
    buffers: list[str] = []
    tied: list[Annotated[list[str], Field(min_length=2)]] = []
    rule: str | None = None
    rule_params: Table = {}
    strict: bool = True
    weighting: Literal["examples", "equal"] = "examples"
    optimizer: OptimizerConfig = OptimizerConfig()
    config: Table = {}
    seed: NonNegativeInt = 0
    scaffold: bool = False
    rounds: NonNegativeInt | None = None
    """0: the sites only evaluate the model."""
    early_stop_rounds: PositiveInt | None = None
    best_by: Annotated[str, AfterValidator(_metric_name)] | None = None
    lower_is_better: list[str] = list(LOWER_IS_BETTER)
    clients_per_round: int = Field(default=10, ge=1, le=10_000)
    min_clients: PositiveInt | None = None
    deadline_seconds: PositiveFloat = 600
    start_wait_seconds: NonNegativeFloat = 5
    max_staleness: int = Field(default=0, ge=0, le=1000)
    buffer_size: PositiveInt | None = Field(default=None, le=10_000)
    transfer: Transfer = "float32"
    keep_checkpoints: int = Field(default=10, ge=2)
    keep_milestones: bool = True
    report_score: bool = True
    device: Device | None = None
    tracking: TrackingConfig = TrackingConfig()
    privacy: PrivacyConfig | None = None

    @model_validator(mode="before")
    @classmethod
    def _equal_weights_under_privacy(cls, given: Any) -> Any:
        is_private = isinstance(given, dict) and given.get("privacy") is not None
        return {"weighting": "equal", **given} if is_private else given

    @field_validator("optimizer", mode="before")
    @classmethod
    def _optimizer_by_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.buffer_size and not self.max_staleness:
            raise ConfigError("buffer_size needs max_staleness of 1 or more, such as 10")
        if self.min_clients and self.min_clients > self.updates_per_round:
            limit = "buffer_size" if self.buffer_size else "clients_per_round"
            raise ConfigError(
                f"min_clients = {self.min_clients} exceeds {limit} = {self.updates_per_round}"
            )
        if self.privacy:
            self._check_privacy(self.privacy)
        return self

    def _check_privacy(self, privacy: PrivacyConfig) -> None:
        uncovered = {
            'weighting = "examples"': (
                self.weighting == "examples",
                "a site's count moves the model",
            ),
            "scaffold": (self.scaffold, "its corrections are sent to the sites without noise"),
            "buffer_size": (
                self.buffer_size,
                "one site's speed decides which others are in a round",
            ),
            "best_by": (self.best_by, "the sites' metrics would choose the model, without noise"),
        }
        for setting, (is_set, reason) in uncovered.items():
            if is_set:
                raise ConfigError(f"{setting} would void the privacy guarantee: {reason}")
        if not (privacy.noise_multiplier or privacy.rounds_per_site or self.rounds):
            raise ConfigError(
                "privacy.epsilon needs `rounds` or privacy.rounds_per_site, to work out the noise"
            )

    @property
    def code_bits(self) -> int:
        """0 unless transfers are quantised."""
        return {"int8": 8, "int4": 4}.get(self.transfer, 0)

    @property
    def update_dtype(self) -> str:
        """Of what an upload does not quantise."""
        return "float32" if self.code_bits else self.transfer

    @property
    def updates_per_round(self) -> int:
        return self.buffer_size or self.clients_per_round

    @property
    def rows_held(self) -> int:
        """The most updates that can be there at once."""
        if self.buffer_size:
            return self.clients_per_round + self.buffer_size
        return self.clients_per_round * (1 + self.max_staleness)

    def relative_to(self, folder: Path) -> Self:
        """With its paths counting from `folder`."""
        weights, tracking = (
            self.weights and folder / self.weights,
            self.tracking.relative_to(folder),
        )
        return self.model_copy(update={"weights": weights, "tracking": tracking})


class Limits(StrictModel):
    max_clients: PositiveInt = 20_000
    max_examples: PositiveInt = 1_000_000_000
    in_flight_mb: PositiveInt = 1024
    idle_seconds: PositiveFloat = 30
    stall_seconds: PositiveFloat = 60


class ServerConfig(StrictModel):
    listen: Address = "127.0.0.1:7040"
    http: Address | Literal[False] | None = None
    """Default: loopback, on the port after `listen`'s."""
    http_hosts: list[str] = []
    """Further names by which the HTTP port may be reached."""
    state_dir: Path = Path("state")
    device: Device = "auto"
    threads: PositiveInt | None = None
    memory_budget_mb: PositiveInt | None = None
    shard_interface: str | None = None
    """Under torchrun, the private network that the ranks use in place of loopback."""
    allowed_tasks: list[str] = []
    allowed_paths: list[Path] = []
    """Where a run that an operator starts may read."""
    limits: Limits = Limits()


class Config(StrictModel):
    server: ServerConfig = ServerConfig()
    run: list[RunConfig] = []

    @field_validator("run", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return given if isinstance(given, list) else [given]

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        names = [run.name.lower() for run in self.run]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ConfigError(f"two runs are named {repeated[0]!r}; give each its own name")
        return self


def load_config(path: Path) -> Config:
    """Paths in the file count from its own folder, so the working directory does not matter."""
    config = Config.parse(read_toml(path), path)
    folder = path.resolve().parent
    paths = {
        "state_dir": folder / config.server.state_dir,
        "allowed_paths": [folder / allowed for allowed in config.server.allowed_paths],
    }
    server = config.server.model_copy(update=paths)
    runs = [run.relative_to(folder) for run in config.run]
    return config.model_copy(update={"server": server, "run": runs})
