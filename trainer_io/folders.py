"""Find the data files behind the paths of a flag. What a folder leaves ambiguous is refused."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from common import fail, require, say
from trainer_io.readers import ROW_SUFFIXES, holds_rows, suffix, uncompressed

_ABOUT_DATA = re.compile(r"(?i)(readme|licen[cs]e|copying|notice|changelog|citation|dataset_infos?|meta(data)?)(\.|$)")
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "valid")


def data_files(
    paths: Sequence[str], flag_name: str, suffixes: Sequence[str] = (".txt",), valid_data: Sequence[str] = ()
) -> list[Path]:
    """A folder gives its files of rows or of one of `suffixes`. A `save_to_disk` folder counts as one file.

    --train_data takes a folder's training split, less the files of `valid_data`; any other flag its validation split.
    """
    valid = [file for path in valid_data for file in _files_at(path, "--valid_data", suffixes, set())]
    held_out = {uncompressed(file.resolve()) for file in valid}
    named = [file for path in paths for file in _files_at(path, flag_name, suffixes, held_out)]
    files = [file for file in named if uncompressed(file.resolve()) not in held_out]
    if not files:
        say("notice: all of --train_data is also in --valid_data, so the scores are of data that is trained on")
        files = named
    folders = {Path(path).expanduser() for path in paths}.difference(named)
    chosen = set(files)
    if left_out := sorted({*named, *(file for folder in folders for file in folder.glob("[!.]*"))} - chosen):
        reasons = "subfolders, files of another split and other kinds of file are not read"
        say(f"notice: {flag_name} leaves out {len(left_out)} in all, {_names(left_out)}, since {reasons}")
    for file in files:
        require(os.access(file, os.R_OK), f"{flag_name}: {file} may not be read; change its permissions")
        is_twin = uncompressed(file) != file and uncompressed(file) in chosen
        require(not is_twin, f"{flag_name} has both {uncompressed(file)} and {file}; name one, as in *{suffix(file)}")
    return files


def _files_at(name: str, flag_name: str, suffixes: Sequence[str], held_out: set[Path]) -> list[Path]:
    path = Path(name).expanduser()
    require(path.is_file() or path.is_dir(), f"{flag_name}: {path} does not exist, or is neither a file nor a folder")
    if (path / "dataset_dict.json").exists():
        parts = filter(Path.is_dir, sorted(path.iterdir()))
        return _of_split({part: _SPLITS.get(part.name, "other") for part in parts}, flag_name, path)
    if path.is_file() or (path / "state.json").exists():
        return [path]
    inside = [file for file in sorted(path.glob("[!.]*")) if file.is_file() and not _ABOUT_DATA.match(file.name)]
    known = (*suffixes, *ROW_SUFFIXES)
    files = [file for file in inside if suffix(file) in known] or [f for f in inside if holds_rows(f, "utf-8")]
    cure = "subfolders are not searched, so name those, or the files themselves"
    require(files, f"{flag_name}: {path} holds no file of the kinds {' '.join(known)}; {cure}")
    splits = _splits(files)
    kept = {file: split for file, split in splits.items() if uncompressed(file.resolve()) not in held_out}
    return _of_split(kept or splits, flag_name, path)


def _of_split(splits: dict[Path, str], flag_name: str, folder: Path) -> list[Path]:
    if "train" in splits.values():  # nanoGPT keeps its whole text in input.txt
        splits = {file: split for file, split in splits.items() if file.name.lower() != "input.txt"}
    present = set(splits.values())
    wanted = "train" if flag_name == "--train_data" else "valid" if "valid" in present else "test"
    files = [file for file, split in splits.items() if split in (wanted, "")]
    require(files, f"{flag_name}: {folder} holds no such split, only {_names([*splits])}; name the ones to read")
    if ("" in present and len(present) > 1) or len(set(map(suffix, files))) > 1:
        likeliest = max(files, key=lambda file: (splits[file], file.stat().st_size))
        pattern = re.sub(r"\d+", "*", likeliest.name) if any(present) else f"*{likeliest.suffix}"
        problem = f"{folder} mixes kinds of files, or splits and other files: {_names([*splits])}"
        fail(f"{flag_name}: {problem}; name the ones to read, as in {flag_name} {folder / pattern}")
    return files


def _splits(files: list[Path]) -> dict[Path, str]:
    """The split that each file's name states, or "".

    A word of a book's title states none, as in the_great_train_robbery.txt or the_acid_test.txt. But my_text_test.txt
    is no title where its sibling my_text_train.txt or my_text.txt stands beside it.
    """
    parsed = {file: _parse_name(file) for file in files}
    siblings = Counter((before, after) for _, before, after in set(parsed.values()))  # the splits of each name
    splits = {}
    for file, (split, before, after) in parsed.items():
        is_title = len(before + after) > 1 and (split == "test" or (split == "train" and before and after))
        splits[file] = "" if suffix(file) == ".txt" and is_title and siblings[before, after] == 1 else split
    return splits


def _parse_name(file: Path) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
    """The split of the last word that could name one, the words before it and those after. Numbers do not count."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", uncompressed(file).stem)
    lower = tuple(word.lower().removesuffix("set") for word in words if word not in ("of", "v"))
    for index in reversed(range(len(lower))):
        if lower[index] in _SPLITS:
            return _SPLITS[lower[index]], lower[:index], lower[index + 1 :]
    return "", lower, ()


def _names(files: list[Path]) -> list[str]:
    return [file.name for file in files[:10]]
