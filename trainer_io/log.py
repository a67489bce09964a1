"""metrics.jsonl, the terminal and the trackers."""

import gc
import importlib.util
import json
import math
import os
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from common import Flags, Json, World, due, leave_ranks, on_rank_zero, or_fail, require, say
from trainer_io import disk, stored_flags
from trainer_io.exports import Exports


class Log:
    """For a run that goes on from step `start` to step `steps`, over `train`: its `sizes` are those of its sources."""

    def __init__(self, cfg: Flags, world: World, start: int, steps: int, train: Any, name: str = "") -> None:
        self.cfg, self.device, self.steps, self.path = cfg, world.device, steps, Path(cfg.output_dir, "metrics.jsonl")
        self.trackers: dict[str, Wandb | TensorBoard] = {}
        self.evaluations: list[Json] = []  # the rows that are not training rows
        _announce(cfg, world, steps, train.sizes if train else [])
        if start > steps > 0:
            say(f"notice: the run is at step {start:,}, already past {steps:,}, so nothing is trained")
        self._begin(start, name or self.path.parent.name)
        self.bar = tqdm(initial=start, total=steps, unit="step", disable=world.rank > 0 or None, leave=False)
        gc.collect()
        gc.freeze()  # until `close`; else every few large batches the collector spends 0.25 s on torch's own objects
        self.clock = time.perf_counter()
        self.durations: list[float] = []  # of the steps since the last row

    @on_rank_zero
    def _begin(self, start: int, name: str) -> None:
        """Update run.json, cut metrics.jsonl back to step `start`, and open the trackers."""
        if not start or start < self.steps:  # else run.json keeps the flags that trained the model
            stored_flags.write(self.cfg)
        rows = []
        for line in self.path.read_bytes().splitlines() if start and self.path.exists() else ():
            with suppress(ValueError):  # a blank line, or one that a kill cut short
                rows.append(json.loads(line))
        disk.write_lines(self.path, (json.dumps(row) for row in rows if row["step"] <= start))
        self.evaluations = [row for row in rows if row["step"] <= start and "loss" not in row]
        wanted = "wandb" in self.cfg.report_to or (os.getenv("WANDB_PROJECT") and importlib.util.find_spec("wandb"))
        if wanted and os.getenv("WANDB_DISABLED", "").lower() not in ("true", "1", "yes", "on"):
            with self._optional("wandb"):
                self.trackers["wandb"] = Wandb(self.cfg, name)
        if "tensorboard" in self.cfg.report_to:
            with self._optional("tensorboard"):
                self.trackers["tensorboard"] = TensorBoard(self.path.parent, start)

    @contextmanager
    def _optional(self, name: str) -> Iterator[None]:
        """A tracker that fails is dropped, and training goes on."""
        try:
            yield
        except Exception as error:
            self.trackers.pop(name, None)
            say(f"notice: going on without {name}: {error!r}")

    @on_rank_zero
    def _write(self, step: int, values: Json) -> Json:
        """Returns the row as it was written. A "picture" among the values goes to the trackers alone."""
        values = {name: v.item() if isinstance(v, torch.Tensor | np.generic) else v for name, v in values.items()}
        # JSON has no word for infinity, which is the norm of a step that loss scaling skipped.
        row = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in values.items()}
        row.pop("picture", None)
        with or_fail(OSError, f"could not write {self.path}", "free some space"), self.path.open("a") as file:
            file.write(json.dumps({"step": step, **row}) + "\n")
        for name, tracker in list(self.trackers.items()):
            with self._optional(name):
                tracker.send(step, values)
        return row

    def train(self, step: int, *, tokens_per_sample: int = 0, **values: Any) -> None:
        """Call after every step; writes a row every --log_steps."""
        self.bar.update()
        self.durations.append(time.perf_counter() - self.clock)
        self.clock += self.durations[-1]
        if not due(step, self.cfg.log_steps, self.steps):
            return
        values["samples_per_s"] = self.cfg.global_batch_size * len(self.durations) / sum(self.durations)
        if tokens_per_sample:
            values["tokens_per_s"] = values["samples_per_s"] * tokens_per_sample
        self.durations.clear()
        row = self._write(step, values | {"peak_memory_mb": peak_memory_mb(self.device)})
        if self.bar.disable:
            say(f"step {step}/{self.steps}  {describe(row)}")
        else:
            self.bar.set_postfix(loss=row["loss"], refresh=False)

    def evaluation(self, step: int, scores: Json) -> None:
        self.evaluations.append({"step": step} | self._write(step, scores))
        say(describe(self.evaluations[-1]))
        self.clock = time.perf_counter()  # the time of an evaluation is not the next step's

    def close(self) -> None:
        """The run's last use of its process group."""
        self.bar.close()
        for name, tracker in list(self.trackers.items()):
            with self._optional(name):
                tracker.close()
        gc.unfreeze()
        leave_ranks()

    def finish(self, exports: Exports) -> None:
        """Close, and say where the model is and how it scored."""
        self.close()
        latest = {name: value for row in self.evaluations for name, value in row.items() if not isinstance(value, str)}
        line = f"the model is in {exports.final}" + (f"; at {describe(latest)}" if latest else "")
        name, mode, _ = exports.metric
        scores = {row["step"]: row[name] for row in self.evaluations if row.get(name) is not None}
        start = scores.pop(0, None)
        if start is not None and scores:
            best = min(scores.values()) if mode == "min" else max(scores.values())
            if not exports.metric.is_better(best, start):
                line += f"; no step beat the start: {name} was {start:.4g} before training, "
                line += f"and at best {best:.4g} after. A lower --lr may help"
        say(line)


def _announce(cfg: Flags, world: World, steps: int, sizes: list[int]) -> None:
    batch, precision, examples = cfg.global_batch_size, str(world.dtype).removeprefix("torch."), sum(sizes)
    length = f"{steps:,} steps, which make {steps * batch / max(1, examples):.3g} epochs of {examples:,} examples"
    say(f"{world.size} x {world.device.type}, {precision}, global batch {batch:,}, {length}")
    for path, weight, size in zip(cfg.train_data, cfg.train_weights, sizes, strict=False):
        require(size, f"--train_weights: {path} is too short for one example; leave it out, with its weight")
        fraction = weight / sum(cfg.train_weights)
        say(f"  {path}: {size:,} examples, {fraction:.1%} of those drawn, {steps * batch * fraction / size:.3g} epochs")
    if steps and batch > min(sizes, default=batch):
        say("notice: the global batch is larger than the data set, so examples can repeat within a step")


def peak_memory_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def describe(values: Json) -> str:
    def short(value: Any) -> str:
        return format(value, ".0f" if abs(value) > 999 else ".4g") if isinstance(value, float) else repr(value)

    return "  ".join(f"{name} {short(value)}" for name, value in values.items())


class Wandb:
    def __init__(self, cfg: Flags, name: str) -> None:
        import wandb

        name, folder = os.getenv("WANDB_NAME", name), os.getenv("WANDB_DIR", cfg.output_dir)
        run_id = disk.read_json(Path(cfg.output_dir, "run.json")).get("id")
        self.run = wandb.init(id=run_id, resume="allow", name=name, dir=folder, config=asdict(cfg))
        self.run.define_metric("*", step_metric="step")  # its own step cannot go back on a resume
        self.image, self.close = wandb.Image, self.run.finish
        sent = "flags, metrics, this output and any samples or pictures, all of which may quote the data,"
        say(f"sending {sent} to the wandb project {self.run.project!r}; WANDB_DISABLED=true stops that")

    def send(self, step: int, values: Json) -> None:
        self.run.log({"step": step} | {name: self.image(v) if name == "picture" else v for name, v in values.items()})


class TensorBoard:
    def __init__(self, folder: Path, start: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.board = SummaryWriter(folder / "tensorboard", purge_step=start + 1 if start else 0)
        self.close = self.board.close

    def send(self, step: int, values: Json) -> None:
        for name, value in values.items():
            if name == "picture":
                self.board.add_image(name, value, step, dataformats="HW")
            else:
                (self.board.add_text if isinstance(value, str) else self.board.add_scalar)(name, value, step)
        self.board.flush()
