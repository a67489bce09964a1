"""A run remembers its flags in run.json, from its first moment, and --resume restores those that are not given."""

import json
import os
from dataclasses import asdict, fields
from pathlib import Path

import numpy as np
import torch
import transformers

from common import C, Flags, Json, or_fail, require, say
from trainer_io import FORMAT, checkpoints, disk, upgrade


def restore(cfg: C) -> C:
    """On a resume, fill in the flags that this command line does not give with the run's own."""
    if not cfg.resume:
        return cfg
    folder, given = Path(cfg.output_dir), {name: getattr(cfg, name) for name in cfg.given}
    has_checkpoint, has_begun = any(folder.glob("checkpoints/step_*")), (folder / "metrics.jsonl").exists()
    saved = upgrade.flags(disk.read_json(folder / "run.json"), checkpoints.newest_flags(folder), has_checkpoint)
    # A start that did not get to its first step may have been refused. A corrected command must not get its flags.
    if not saved or ("train_data" in given and not has_checkpoint and not has_begun):
        say(f"notice: {folder} holds no run to resume, so this is a new one")
        return cfg
    if given.get("max_steps") == 0 and saved.get("max_steps") != 0:
        require(has_checkpoint, f"--max_steps 0: {folder} has no checkpoint to export yet; --resume it without that")
    names = {entry.name for entry in fields(cfg) if entry.init} - set(cfg.NOT_RESTORED if has_checkpoint else ())
    restored = {name: saved[name] for name in names & saved.keys() if not _is_outdated(name, saved[name], given)}
    flags: Json = restored | given | {"output_dir": cfg.output_dir}
    cfg = type(cfg)(**flags)
    cfg.given = sorted({*given, *restored.keys() & saved.get("given", restored)})
    cfg.is_resuming = has_checkpoint
    return cfg


def _is_outdated(name: str, value: object, given: Json) -> bool:
    if name in ("max_steps", "max_epochs"):  # a new length replaces the old one, and 0 was only an evaluation
        return "max_steps" in given or "max_epochs" in given or value == 0
    # An export evaluates only on the data that it is given, since the run's own may be gone.
    return given.get("max_steps") == 0 and name.endswith("_data") and name != "train_data"


def remember(cfg: Flags) -> None:
    """Call before any slow work. It leaves alone a folder in which a run has begun: `Log` updates that one."""
    folder = Path(cfg.output_dir)
    has_begun = any((folder / name).exists() for name in ("metrics.jsonl", "checkpoints"))
    if int(os.getenv("RANK", 0)) == 0 and not has_begun:
        with or_fail(OSError, f"--output_dir {folder}", "choose a folder that can be written"):
            folder.mkdir(parents=True, exist_ok=True)
        write(cfg)


def write(cfg: Flags) -> None:
    """Trackers know a run by the id in this file, so a resume keeps it."""
    path = Path(cfg.output_dir, "run.json")
    earlier = disk.read_json(path) if cfg.resume else {}
    run_id = earlier.get("id") or os.getenv("WANDB_RUN_ID") or os.urandom(6).hex()
    versions = {module.__name__: module.__version__ for module in (torch, transformers, np)}
    run = {"format": FORMAT, "id": run_id, "flags": disk.with_absolute_paths(asdict(cfg)), "versions": versions}
    disk.write_lines(path, [json.dumps(run, indent=2)])
