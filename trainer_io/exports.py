"""best/ and final/: whether a model may take the place of the one that is there.

Each holds a record of its step and its score. So a run that goes back to an earlier checkpoint loses neither.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

from common import Json, on_rank_zero, say
from trainer_io import FORMAT, disk

RECORD = "training.json"


class Metric(NamedTuple):
    """What picks best/. Scores compare only where all three fields are the same."""

    name: str
    mode: str  # "min" or "max"
    data: str | None  # the digest of the validation data

    def is_better(self, score: float, other: float) -> bool:
        return score < other if self.mode == "min" else score > other


class Exports:
    def __init__(self, output_dir: str, metric: Metric, progress: Json) -> None:
        self.folder, self.metric = Path(output_dir), metric
        self.run: Json = progress["began_with"]  # with no checkpoint, --resume may change the model or the data
        self.records: Json = progress.get("records", {})  # for exports that have no RECORD file
        self.score: float | None = None  # that `is_best` last accepted
        self.final = self.folder / "final"

    def _record(self, name: str) -> Json:
        return disk.read_json(self.folder / name / RECORD) or self.records.get(name, {})

    @on_rank_zero
    def is_best(self, score: float) -> bool:
        """Whether a model with this score is to become best/. One that was scored in another way moves aside."""
        best, record = self.folder / "best", self._record("best")
        if best.exists() and (record.get("metric"), record.get("run", self.run)) != (list(self.metric), self.run):
            aside = next(path for number in count(1) if not (path := self.folder / f"best_earlier_{number}").exists())
            say(f"notice: {best} has a score that does not compare, and is kept as {best.rename(aside)}")
        self.score = score
        return score == score and (not best.exists() or self.metric.is_better(score, record["score"]))  # not NaN

    @contextmanager
    def writing(self, name: str, step: int) -> Iterator[Path]:
        """On rank 0: the folder into which to write a model. It gets the name `name` once it is complete."""
        folder, record = self.folder / name, Json(format=FORMAT, step=step)
        if name == "best":
            record |= {"metric": self.metric, "score": self.score, "run": self.run}
        if name == "final" and folder.exists() and self._record(name).get("step", 0) > step:
            say(f"notice: {folder} holds a later step than {step}, and stays as it is")
            folder = self.final = self.folder / f"final_step_{step:06d}"
        with disk.atomic_folder(folder) as scratch:
            yield scratch
            disk.update_json(scratch / RECORD, record)
