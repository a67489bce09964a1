"""Turn what a run of format 1, 2 or 3 stored into today's, in memory. No other file knows of old formats.

What an old release did unasked becomes an ordinary setting of the run.
"""

import os
import string
from pathlib import Path

from common import Flags, Json, require, say
from trainer_io import FORMAT, disk

# A trainer is known by a flag that only it has. With each: the defaults that it had until format 3.
_OLD_DEFAULTS: dict[str, Json] = {
    "pooling": {"max_steps": 10_000},  # grad_cache.py
    "dropout_mode": {"from_scratch": True, "lr": 6e-4, "balance_experts": False},  # gpt2_pretrain.py
    "dpi": {"optim": "AdamW", "lr": 1.5e-4},  # latent_gpt2.py
    "seed": {"keep_layer_types": False},  # all four
}


def flags(run: Json, of_checkpoint: Json, has_checkpoint: bool) -> Json:
    """A run's flags, from its run.json and its newest checkpoint. Either may be empty.

    Without a checkpoint, only those that were given count: what was derived from them is derived again.
    """
    require(run.get("format", 0) <= FORMAT, "--resume: this run was written by a newer release; upgrade to resume it")
    of_run = run.get("flags", {})
    given = {name: of_run[name] for name in of_run.get("given", ())}
    if run.get("format") == FORMAT:
        return of_run if has_checkpoint else given
    merged: Json = {}  # checkpoints before format 3 hold only a few flags
    for telltale, defaults in _OLD_DEFAULTS.items():
        if telltale in of_run | of_checkpoint:
            merged |= defaults
    if "head" in of_run:  # a saved model may have brought it
        merged["head"] = of_run["head"]
    merged |= disk.with_absolute_paths(given) | ({"given": list(given)} if has_checkpoint else {}) | of_checkpoint
    if merged.get("max_epochs") is not None and "max_steps" not in merged.get("given", given):
        merged["max_steps"] = None
    return merged


def checkpoint(state: Json, path: Path) -> Json:
    require(state["format"] <= FORMAT, f"{path} was written by a newer release; upgrade to resume it")
    if state["format"] == FORMAT:
        return state
    fixed, progress, run = state["fixed"], state["progress"], path.parents[1]
    settings = state.setdefault("settings", {n: v for n, v in fixed.items() if n not in ("train_data", "font_file")})
    if state["format"] == 1:  # it knew a model by its path
        for name in fixed.keys() & {"model_name_or_path", "coder_path"}:
            fixed[name] = disk.model_identity(fixed[name], name == "coder_path" or not fixed["from_scratch"])
    fixed["train_weights"] = []
    began_in_format_1 = state.get("begun_in", 1) == 1
    if "pooling" in fixed:
        settings["plain_encoder"] = began_in_format_1
    if "dropout_mode" in fixed and "dropout" not in settings.get("given", ()):
        settings.pop("dropout", None)  # the default of 0.1 held for GPT-2 alone
    if "dpi" in fixed:
        fixed.setdefault("optim", "adamw")
        if began_in_format_1:
            settings["whole_glyphs"] = False
            exported = disk.read_json(run / "final/pixels.json") or disk.read_json(run / "best/pixels.json")
            progress.setdefault("alphabet", exported.get("alphabet", string.printable.strip()))
    _describe_exports(progress, "pooling" in fixed, run)
    return state


def _describe_exports(progress: Json, is_retriever: bool, run: Path) -> None:
    """best/ and final/ held no record. The checkpoint has the best score, with its sign turned where more is better."""
    metric = progress.pop("judge", None)  # T5's whole metric, or else the digest of the validation data
    if not isinstance(metric, tuple):
        name = "ndcg@10" if is_retriever else "valid_loss" if metric else "avg_train_loss"
        metric = (name, "max" if is_retriever else "min", metric)
    last_step = max(int(path.name[5:].partition(".")[0]) for path in run.glob("checkpoints/step_[0-9]*"))
    progress["records"] = {"final": {"step": last_step}}  # it cannot be later than every checkpoint
    if "best" in progress:
        score = progress.pop("best") * (1 if metric[1] == "min" else -1)
        progress["records"]["best"] = {"metric": list(metric), "score": score}
    if "epoch_scores" in progress:
        progress["epoch_metric"] = list(metric)


def accepts_corrected_data(state: Json, path: Path, cfg: Flags) -> bool:
    """Where today's reading of an old run's own, unchanged files gives other examples, it goes on with those."""
    earlier = flags(disk.read_json(path.parents[1] / "run.json"), state["settings"], has_checkpoint=True)
    paths, own = [Path(os.path.abspath(name)) for name in cfg.train_data], earlier.get("train_data", [])
    are_its_own = bool(own) == bool(paths) and all(any(map(now.is_relative_to, own)) for now in paths)
    changed = max((file.stat().st_mtime for now in paths for file in (now, *now.glob("*"))), default=0)
    is_read_alike = all(
        earlier.get(name, getattr(Flags(), name)) == getattr(cfg, name) for name in ("fields", "encoding")
    )
    if state["format"] == FORMAT or not are_its_own or not is_read_alike or changed > path.stat().st_mtime:
        return False
    say(f"notice: --train_data gives other examples than in format {state['format']}; the run goes on with these")
    return True
