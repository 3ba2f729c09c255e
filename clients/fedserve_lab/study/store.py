"""The folder in which a study keeps each finished or failed run."""

from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal

from pydantic import BaseModel, ValidationError

from fedserve.files import replacing
from fedserve_lab.provenance import FIRST_RELEASE
from fedserve_lab.result import SimulationResult
from fedserve_lab.study.plan import Run

ABANDONED = "abandoned"


class Curves(BaseModel):
    """What a report needs of a result: a hundredth of its size, and the mark of a finished run."""

    version: Literal[1] = 1
    made_by: str = FIRST_RELEASE
    classes: int | None
    seconds: float
    accuracy: list[float]
    backdoor_accuracy: list[float]
    """Empty without a backdoor."""
    chosen: list[str]
    epsilon: float | None = None


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def prepare(self) -> None:
        """Raises `OSError` now, not after the first run, if results cannot be written."""
        (self.folder / "runs").mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=self.folder / "runs").close()

    def _folder(self, run: Run) -> Path:
        return self.folder / "runs" / run.id

    def curves(self, run: Run) -> Curves | None:
        """None unless the run has finished and its record is whole."""
        try:
            return Curves.model_validate_json((self._folder(run) / "curves.json").read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def error(self, run: Run) -> str | None:
        """Why the last attempt failed, in one line."""
        path = self._folder(run) / "error.txt"
        return path.read_text(encoding="utf-8").partition("\n")[0] if path.exists() else None

    def save(self, run: Run, result: SimulationResult, seconds: float) -> Curves:
        rounds = result.rounds
        curves = Curves(
            made_by=result.made_by,
            classes=result.classes,
            seconds=seconds,
            accuracy=[r.accuracy for r in rounds if r.accuracy is not None],
            backdoor_accuracy=[
                r.backdoor_accuracy for r in rounds if r.backdoor_accuracy is not None
            ],
            epsilon=result.epsilon,
            chosen=[
                r.record.chosen or r.record.rule if r.record.status == "committed" else ABANDONED
                for r in rounds
            ],
        )
        folder = self._folder(run)
        folder.mkdir(parents=True, exist_ok=True)
        result.save(folder)
        with replacing(folder / "curves.json") as draft:
            draft.write_text(curves.model_dump_json(), encoding="utf-8")
        (folder / "error.txt").unlink(missing_ok=True)
        return curves

    def save_error(self, run: Run, error: str) -> None:
        self._folder(run).mkdir(parents=True, exist_ok=True)
        (self._folder(run) / "error.txt").write_text(error, encoding="utf-8", errors="replace")
