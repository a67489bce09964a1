"""Atomic writes, so that a kill leaves no part of a file or a folder under its real name; and what names a file."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common import Json, or_fail, require, say
from trainer_io import FORMAT


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Write under a hidden name, and rename once all of it is on disk."""
    scratch = path.with_name(f".{path.name}.partial")
    with or_fail(OSError, f"could not write {path}", "choose a folder that can be written, with space left"):
        try:
            # Half a surrogate pair has no UTF-8, and becomes the escape that JSON has for it.
            with scratch.open("w", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(f"{line}\n" for line in lines)
            sync(scratch)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


def read_json(path: Path) -> Json:
    """Empty if there is no such file."""
    with or_fail((OSError, ValueError), f"{path} cannot be read", "restore or delete it"):
        return json.loads(path.read_bytes()) if path.exists() else {}


def update_json(path: Path, changes: Json) -> None:
    path.write_text(json.dumps(read_json(path) | changes, indent=2) + "\n")


def remove(folder: Path) -> None:
    """Rename first, so that a folder under its real name is always complete."""
    doomed = folder.with_name(f".{folder.name}.old")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(doomed), ignore_errors=True)


def _companions(folder: Path) -> tuple[Path, Path, Path]:
    """Where a folder's new content is written, where its old content waits, and the file that marks the swap."""
    name, beside = folder.name, folder.with_name
    return beside(f".{name}.partial"), beside(f"{name}.being-replaced"), beside(f"{name}.INCOMPLETE")


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `folder` once all of it is on disk. Only then does an older one go."""
    scratch, older, marker = _companions(folder)
    with or_fail(Exception, f"could not write {folder}", "if the disk is full, free some space and run again"):
        try:
            marker.unlink(missing_ok=True)
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(parents=True)
            yield scratch
            for path in [*scratch.rglob("*"), scratch]:
                sync(path)
            # Blob storage renames a folder file by file, so a kill can leave a part of it under the real name.
            marker.write_text(f"While this file exists, {folder.name} may lack files. --resume repairs it.\n")
            if folder.exists():
                remove(older)
                folder.rename(older)
            sync(scratch.rename(folder).parent)
            marker.unlink()
            remove(older)
        finally:
            if not marker.exists():
                shutil.rmtree(scratch, ignore_errors=True)


def repair(folder: Path) -> None:
    """Make a folder complete again, after a kill in the renames of `atomic_folder`."""
    say(f"notice: a save of {folder} was cut short; repairing it")
    scratch, older, marker = _companions(folder)
    if marker.exists() and folder.exists() and scratch.exists():  # between them, they hold all of the new content
        for path in [path for path in scratch.rglob("*") if path.is_file()]:
            os.renames(path, folder / path.relative_to(scratch))
    elif older.exists() and not folder.exists():
        older.rename(folder)
    marker.unlink(missing_ok=True)
    shutil.rmtree(scratch, ignore_errors=True)
    remove(older)


def require_complete(name: str) -> None:
    is_torn = os.path.exists(f"{os.path.realpath(name)}.INCOMPLETE")
    require(not is_torn, f"{name} is incomplete, since its save was cut short; --resume that run, which repairs it")


def file_digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(2**24):
                digest.update(block)
    return digest.hexdigest()[:16]


def model_identity(name: str, with_weights: bool = True) -> str:
    """A folder is known by its content, wherever it lies, and a model of the hub by its name."""
    patterns = ["config.json"]
    if with_weights:
        patterns += ["*.safetensors", "pytorch_model*.bin", "[0-9]_*/*.*", "pixels.pt"]
    files = sorted(file for pattern in patterns for file in Path(name).glob(pattern))
    return f"files {file_digest(files)}" if name and files else name


def with_absolute_paths(flags: Json) -> Json:
    """So that they hold in any directory. A name that is no path here, such as a model's on the hub, stays as it is."""

    def absolute(path: Any) -> Any:
        if isinstance(path, list):
            return list(map(absolute, path))
        return os.path.abspath(path) if path and os.path.exists(path) else path

    endings = ("_data", "_dir", "_path", "_file")
    return {name: absolute(value) if name.endswith(endings) else value for name, value in flags.items()}


@contextmanager
def cache_entry(cache_dir: str, key: object) -> Iterator[Path]:
    """Hold the lock of the cache folder for `key`: the first process to come builds it, and the others wait."""
    folder = Path(cache_dir).expanduser() / hashlib.sha256(repr((FORMAT, key)).encode()).hexdigest()[:24]
    if folder.exists():  # then it is complete, and needs neither a lock nor the right to write
        yield folder
        return
    with or_fail(OSError, f"--cache_dir {cache_dir}", "choose a folder that can be written and locked"):
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = folder.with_suffix(".lock").open("w")
        fcntl.lockf(lock, fcntl.LOCK_EX)
    with lock:
        yield folder
