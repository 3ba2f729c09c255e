"""What a simulation found: the content of result.json."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from fedserve.errors import DataError
from fedserve.files import replacing
from fedserve.history import RoundRecord
from fedserve_lab.provenance import FIRST_RELEASE
from fedserve_lab.settings import Settings

RESULT_FILE = "result.json"


class RoundResult(BaseModel, ser_json_inf_nan="strings"):
    record: RoundRecord
    """The server's audit record: the chosen rule, each client's weight or exclusion, timings."""
    attackers: list[str]
    """The clients in `record` whose work an attack or a data fault really changed."""
    accuracy: float | None = None
    """The task's metric on the test data after this round; None if it was not evaluated."""
    backdoor_accuracy: float | None = None


class SimulationResult(BaseModel, ser_json_inf_nan="strings"):
    version: Literal[1] = 1
    made_by: str = FIRST_RELEASE
    """The version of fedserve, and a digest of its source."""
    settings: Settings
    """As run, with the task's defaults filled in."""
    final_accuracy: float
    """The median over the tail, as is `backdoor_accuracy`."""
    backdoor_accuracy: float | None = None
    epsilon: float | None = None
    """The most that any client has spent, or would have with secret noise."""
    noise: Literal["seeded"] | None = None
    """A simulation's privacy noise follows from its seed, and so protects nobody."""
    classes: int | None
    client_sizes: dict[str, int]
    affected: list[str]
    """The clients that have an attack or a data fault."""
    seconds: dict[str, float]
    """`setup` and `total` by the clock; `training` and `evaluation` summed over the workers."""
    rounds: list[RoundResult]

    def save(self, folder: Path) -> None:
        with replacing(folder / RESULT_FILE) as draft:
            draft.write_text(self.model_dump_json(indent=1), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / RESULT_FILE
        try:
            return cls.model_validate_json(path.read_bytes())
        except OSError as error:
            raise DataError(f"cannot read {path}: {error.strerror}") from error
        except ValidationError as error:
            raise DataError(f"{path} is not a version 1 simulation result") from error


def tail_length(rounds: int) -> int:
    """How many of the last rounds make up the final figures."""
    return max(1, rounds // 10)
