"""Everything that decides a simulation's result. The defaults are Study A's protocol."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedserve.config import PrivacyConfig, Transfer
from fedserve.parsing import StrictModel

Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Knowledge = Literal["full", "partial"]


class Failure(StrictModel):
    """An attack or a data fault, and the share of all clients that it affects."""

    attack: str = "none"
    """A built-in name, an entry point in `fedserve.attacks`, or `package.module:Class`."""
    attack_fraction: Share = 0.3
    attack_strength: Annotated[float, Field(ge=0)] | None = None
    """The attack's one main parameter. None: its default."""
    attack_params: dict[str, Any] = Field(default_factory=dict)
    attack_start: Count = 1
    """Attackers are honest before this round."""
    knowledge: Knowledge = "full"
    """What colluders see: the round's honest updates, or only their own."""
    inflate: Annotated[float, Field(ge=1, le=1e12)] = 1
    """Attackers report this many times their example count."""


class Settings(Failure):
    """None stands for the task's own default."""

    task: str = "fashion-mnist"
    task_params: dict[str, Any] = Field(default_factory=dict)
    data_dir: Path | None = None
    """Shorthand for the task parameter of this name, as is `validation_size`."""
    validation_size: Count | None = None

    rule: str = "guard"
    """Any server rule, or `oracle`, `fedprox` or `validation-only`."""
    rule_params: dict[str, Any] = Field(default_factory=dict)
    f: Annotated[int, Field(ge=0)] | None = None
    """For rules that take it. None: ⌊affected clients × sampling fraction⌋."""
    strict: bool = False
    weighting: Literal["equal", "examples"] = "equal"
    transfer: Transfer = "float32"
    min_clients: Count | None = None
    """None: 1, or the server's default under `strict`."""
    clip: float | None = None
    """With this, the run is private; it and the next four are the keys of `[run.privacy]`."""
    noise_multiplier: float | None = None
    epsilon: float | None = None
    delta: float | None = None
    rounds_per_site: Count | None = None

    clients: Count | None = None
    clients_per_round: Count | None = None
    non_iid: Share | None = None
    """With neither this nor `dirichlet`: the task's natural clients, or else degree 0."""
    dirichlet: Annotated[float, Field(gt=0)] | None = None
    size_ratio: Annotated[float, Field(ge=1)] = 1
    """Thins the shards geometrically, so that the largest is this many times the smallest."""
    enrol_sizes: bool = True
    """Whether the server is told each client's true size, as an operator could."""

    rounds: Count | None = None
    local_epochs: Count | None = None
    batch_size: Count | None = None
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    prox_mu: Annotated[float, Field(ge=0)] | None = None
    """None: 0, or 0.01 under the rule `fedprox`."""
    scaffold: bool = False
    partial_work: Share = 0
    """The share of clients that run only 1 to `local_epochs` - 1 epochs."""

    also: tuple[Failure, ...] = ()
    """Further failures. Each draws its own clients, so a client may have several."""
    dropout: Share = 0
    stragglers: Share = 0
    min_delay: Count = 1
    max_delay: Count = 5

    evaluate_every: Annotated[int, Field(ge=0)] = 1
    """The tail (the last tenth of the rounds) is always evaluated; 0 evaluates nothing else."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0

    @model_validator(mode="before")
    @classmethod
    def _private_default(cls, given: Any) -> Any:
        is_private = isinstance(given, dict) and given.get("clip") is not None
        return {"rule": "screen-each", **given} if is_private else given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.privacy:
            PrivacyConfig.parse(self.privacy, "privacy")
        if self.non_iid is not None and self.dirichlet is not None:
            raise ValueError("non_iid and dirichlet are two partitions: give only one")
        if self.min_delay > self.max_delay:
            raise ValueError(f"min_delay {self.min_delay} is above max_delay {self.max_delay}")
        return self

    def without_attackers(self) -> Self:
        """The control: nobody attacks, and any backdoor's rate is still measured."""
        nobody = {"attack_fraction": 0}
        also = tuple(failure.model_copy(update=nobody) for failure in self.also)
        return self.model_copy(update=nobody | {"also": also})

    @property
    def privacy(self) -> dict[str, Any] | None:
        return self.model_dump(include=set(PrivacyConfig.model_fields), exclude_none=True) or None

    @property
    def failures(self) -> list[Failure]:
        return [failure for failure in (self, *self.also) if failure.attack != "none"]
