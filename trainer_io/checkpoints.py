"""Save a run and resume it exactly, on any number of ranks, replicated or sharded."""

import fcntl
import re
import shutil
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from common import Flags, Json, fail, on_rank_zero, or_fail, require, say
from trainer_io import FORMAT, disk, upgrade


class Checkpoints:
    """Owns --output_dir for this job. `step` is the step to go on from, and `progress` is saved with the weights.

    A resumed run may not change the model, the seed, the batch, the flags in `fixed`, or what `digests` stand for.
    """

    def __init__(self, cfg: Flags, fixed: Sequence[str], **digests: str | None) -> None:
        self.cfg, self.folder = cfg, Path(cfg.output_dir)
        names = ("from_scratch", "config_overrides", "seed", "global_batch_size", "train_weights", *fixed)
        self.fixed = {name: getattr(cfg, name) for name in names} | digests
        self.step: int = self._claim()
        self.progress: Json = _read(_path(self.folder, self.step))["progress"] if self.step else {}
        self.progress.setdefault("began_with", dict(self.fixed))

    @on_rank_zero
    def _claim(self) -> int:
        """Lock the folder, refuse what would lose work, and return the step of the newest intact checkpoint."""
        folder = self.folder
        self.lock = _lock(folder)
        for path in [*folder.glob("*"), *folder.glob("epochs/*"), *folder.glob("checkpoints/*")]:
            if re.fullmatch(r"(final|best|epoch_|step_).*\.(being-replaced|INCOMPLETE)", path.name):
                disk.repair(path.with_suffix(""))
        saved = _saved(folder)
        _refuse_to_overwrite(folder, bool(saved), self.cfg.resume)
        newest = next(map(_step, filter(_is_intact, saved)), 0)
        require(newest or not saved, f"every checkpoint in {folder} is damaged; restore one or start anew")
        self.fixed["model_name_or_path"] = disk.model_identity(self.cfg.model_name_or_path, not self.cfg.from_scratch)
        if newest:
            self._refuse_changes(_path(folder, newest))
        for path in (path for path in saved if _step(path) > newest):
            say(f"notice: {path} is damaged; going back to step {newest}")
            disk.remove(path.with_suffix(".damaged"))
            path.rename(path.with_suffix(".damaged"))
        for leftover in [*folder.glob("*/.step_*"), *folder.glob("*/.epoch_*")]:  # of a killed save
            shutil.rmtree(leftover, ignore_errors=True)
        (folder / "STOPPED").unlink(missing_ok=True)
        return newest

    def _refuse_changes(self, path: Path) -> None:
        state = _read(path)
        for name, was in state["fixed"].items():
            now = self.fixed.get(name)
            if was == now or (self.cfg.only_exports and name in ("train_data", "global_batch_size")):
                continue
            if name != "train_data" or not upgrade.accepts_corrected_data(state, path, self.cfg):
                fail(f"--resume: --{name} has changed ({was!r}, now {now!r}); undo that, or start a new run")

    def attach(self, model: nn.Module, optimizers: Sequence[Any], scaler: torch.amp.GradScaler) -> None:
        """Name what is to be saved, and on a resume load it. Flags still set the learning rates."""
        self.model, self.optimizers, self.scaler = model, optimizers, scaler
        if not self.step:
            return
        state, weights = _read(_path(self.folder, self.step)), distinct_weights(model)
        same = {name: w.shape for name, w in weights.items()} == {name: w.shape for name, w in state["model"].items()}
        require(same, "--resume: --model_name_or_path has changed its shape; undo that, or start a new run")
        for name, weight in weights.items():
            weight.copy_(placed_like(state["model"][name], weight))
        for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            mine = {i: {key: placed_like(value, parameters[i]) for key, value in saved[i].items()} for i in saved}
            optimizer.load_state_dict({**optimizer.state_dict(), "state": mine})
        if state["scaler"]:
            scaler.load_state_dict(state["scaler"])
        say(f"resumed from {_path(self.folder, self.step)}")

    def save(self, step: int, stopping: bool = False) -> None:
        state = {
            "format": FORMAT,
            "settings": disk.with_absolute_paths(asdict(self.cfg)),
            "fixed": self.fixed,
            "progress": self.progress,
            "model": gathered(distinct_weights(self.model)),
            "optimizers": [gathered(optimizer.state_dict()["state"]) for optimizer in self.optimizers],
            "scaler": self.scaler.state_dict(),
        }
        self._write(step, state, stopping)

    @on_rank_zero
    def _write(self, step: int, state: Json, stopping: bool) -> None:
        with disk.atomic_folder(_path(self.folder, step)) as scratch, (scratch / "state.pt").open("wb") as file:
            torch.save(state, file)
        (self.folder / ".trained").touch()  # stays when the user deletes the checkpoints, and so guards final/
        if self.cfg.keep_checkpoints:
            for old in _saved(self.folder)[self.cfg.keep_checkpoints :]:
                disk.remove(old)
        if stopping:  # job scripts requeue by this marker, since torchrun's exit status tells them nothing
            (self.folder / "STOPPED").write_text(f"{step}\n")
            say(f"stopped by a signal; saved {_path(self.folder, step)}. Continue with --resume and this --output_dir")


def _path(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step_{step:06d}"


def _saved(folder: Path) -> list[Path]:
    """The run's checkpoints, newest first."""
    paths = (path for path in folder.glob("checkpoints/*") if re.fullmatch(r"step_\d{6,}", path.name))
    return sorted(paths, key=_step, reverse=True)


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step_"))


def _is_intact(checkpoint: Path, part: str = "") -> bool:
    """torch.save writes a zip file with checksums, which torch.load does not look at. Reading an entry checks it."""
    with suppress(Exception), zipfile.ZipFile(checkpoint / "state.pt") as archive:
        if part:
            return any(archive.read(name) for name in archive.namelist() if name.endswith(part))
        return archive.testzip() is None
    return False


def _read(checkpoint: Path) -> Json:
    require(checkpoint.exists(), f"a rank cannot see {checkpoint}; --output_dir must be on a shared file system")
    return upgrade.checkpoint(torch.load(checkpoint / "state.pt", "cpu", weights_only=True, mmap=True), checkpoint)


def newest_flags(folder: Path) -> Json:
    """Every rank asks, so only the part that holds the flags is verified here."""
    for path in _saved(folder):
        if _is_intact(path, "data.pkl"):
            with suppress(RuntimeError):  # another part is damaged
                return _read(path)["settings"]
    return {}


def _lock(folder: Path) -> Any:
    """The lock lasts while the result is held, and ends with the process, however that ends."""
    with or_fail(OSError, f"--output_dir {folder}", "choose a folder that can be written"):
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        fail(f"--output_dir {folder} is in use; end that job or choose another folder. For several ranks, use torchrun")
    except OSError as error:
        say(f"notice: --output_dir cannot be locked ({error.strerror}); do not give it to a second job")
    return lock


def _refuse_to_overwrite(folder: Path, has_checkpoints: bool, resume: bool) -> None:
    where, has_models = f"--output_dir {folder}", any((folder / name).exists() for name in ("final", "best", "epochs"))
    if has_models and not has_checkpoints:
        require((folder / "metrics.jsonl").exists(), f"{where} holds a model from elsewhere; choose another")
        require(not (folder / ".trained").exists(), f"{where} holds a trained model and no checkpoint; choose another")
    require(resume or not (has_checkpoints or has_models), f"{where} holds a run; add --resume or choose another")


def distinct_weights(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, with a tied weight under its first name only."""
    first: dict[Tensor, str] = {}
    for name, weight in model.state_dict(keep_vars=True).items():
        first.setdefault(weight, name)
    return {name: weight.detach() for weight, name in first.items()}


def gathered(state: Any) -> Any:
    """A nest of dicts with every sharded tensor made whole on rank 0. All ranks must call it."""
    if isinstance(state, DTensor):
        whole = state.full_tensor()
        return whole.cpu() if dist.get_rank() == 0 else None
    if isinstance(state, dict):
        return {key: gathered(value) for key, value in state.items()}
    return state


def placed_like(saved: Any, parameter: Tensor) -> Any:
    """This rank's part of a saved tensor, sharded as `parameter` is, and no longer tied to the file."""
    if isinstance(parameter, DTensor) and saved.shape == parameter.shape:
        saved = distribute_tensor(saved, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return saved.clone(memory_format=torch.contiguous_format) if isinstance(saved, Tensor) else saved
