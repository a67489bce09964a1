"""From the data flags to the data sets of a run: one to train on, and those to evaluate on."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from common import Flags, Json, require, say
from trainer_io import sample
from trainer_io.folders import data_files
from trainer_io.readers import holds_rows, uncompressed

MAX_NAMED_SETS = 16  # past this many paths, those whose names differ only in numbers are shards of one set


class Split(NamedTuple):
    flag: str
    sources: list[list[Path]]  # the files of each path that has a weight; without weights, one list of all files
    most: int = 0  # --max_valid_samples, where that applies
    is_part: bool = False  # one path of --valid_data; the checks that refuse data look only at all paths together
    needs_all_fields: bool = False  # then an entry of --fields that no row has is refused as misspelt

    @property
    def files(self) -> list[Path]:
        return [file for files in self.sources for file in files]


def find(cfg: Flags, sample_rows: Iterable, suffixes: Sequence[str], trains: bool) -> tuple[Split | None, dict]:
    """The validation sets come by the ending of their metrics' names: "" for all paths, and "/NAME" for each one."""
    train_paths, valid_paths = sample.data_paths(cfg, sample_rows)
    valid = {}
    for ending, paths in _named_sets(valid_paths).items():
        files = data_files(paths, "--valid_data", suffixes)
        valid[ending] = Split("--valid_data", [files], cfg.max_valid_samples, is_part=bool(ending))
    if not trains:
        return None, valid
    files = data_files(train_paths, "--train_data", suffixes, valid_paths)
    sources = _weighted_sources(cfg.train_data, cfg.train_weights, files) if cfg.train_weights else [files]
    # Beside plain text, --fields may be meant for the validation data alone.
    needs_all_fields = bool(cfg.fields and cfg.train_data) and (not valid or any(holds_rows(f, "utf-8") for f in files))
    return Split("--train_data", sources, needs_all_fields=needs_all_fields), valid


def _weighted_sources(paths: list[str], weights: list[float], files: list[Path]) -> list[list[Path]]:
    require(
        len(weights) == len(paths), f"--train_weights needs one weight for each of the {len(paths)} --train_data paths"
    )
    is_usable = min(weights) >= 0 and 0 < sum(weights) < math.inf
    require(is_usable, f"--train_weights must be finite, not negative and not all 0, and these are {weights}")
    sources = []
    for path in (Path(name).expanduser() for name in paths):
        sources.append([file for file in dict.fromkeys(files) if path in (file, file.parent)])
        require(sources[-1], f"--train_weights: all of {path} is validation data; leave it out, with its weight")
    return sources


def _named_sets(paths: list[str]) -> dict[str, list[str]]:
    stems = [uncompressed(Path(os.path.abspath(path))).with_suffix("") for path in paths]
    names = [stem.name for stem in stems]
    if len(set(names)) < len(names):  # as for news/valid.txt and code/valid.txt
        names = [os.path.relpath(stem, os.path.commonpath(stems)) for stem in stems]
    if len(paths) > MAX_NAMED_SETS:
        names = [re.sub(r"[-_.]*\d+(-of)?", "", name) for name in names]
    sets = {"": paths} if paths else {}
    if len(set(names)) > MAX_NAMED_SETS:
        say(f"notice: --valid_data has over {MAX_NAMED_SETS} sets, so it is scored only as a whole")
    elif len(set(names)) > 1:
        for path, name in zip(paths, names, strict=True):
            sets.setdefault(f"/{name}", []).append(path)
    return sets


def named(scores: dict[str, Json]) -> Json:
    """The scores of several validation sets in one row, as valid_loss, valid_loss/news and so on."""
    return {metric + ending: score for ending in scores for metric, score in scores[ending].items()}
