"""Prepare data once, then map it into memory."""

import fcntl
import hashlib
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from common import T, or_fail, say
from trainer_io import FORMAT
from trainer_io.disk import atomic_folder, file_digest, read_json, update_json
from trainer_io.fields import Columns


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


class Cache:
    """Arrays of different lengths, end to end in one memory-mapped file. `digest` names the content.

    `arrays` is a generator, and runs only if no cache exists for these files and this `key` (all else that decides its
    output). What it leaves in `columns` and `counts` is stored too.
    """

    def __init__(
        self, cache_dir: str, files: list[Path], key: Any, dtype: Any, arrays: Iterable, columns: Columns, counts: Any
    ) -> None:
        parts = [part for file in files for part in (sorted(file.iterdir()) if file.is_dir() else [file])]
        stamps = [(str(part.resolve()), part.stat().st_size, part.stat().st_mtime_ns) for part in parts]
        with cache_entry(cache_dir, (stamps, columns.encoding, columns.entries, key)) as folder:
            if not folder.exists():
                say(f"preparing the data that begins with {files[0]}")
                with atomic_folder(folder) as scratch:
                    digests = _write(scratch, (np.asarray(array, dtype) for array in arrays))
                    about = {"format": FORMAT, "digests": digests, "counts": counts}
                    update_json(scratch / "about.json", about | {"found": columns.found, "skipped": columns.skipped})
        with or_fail((OSError, ValueError, KeyError), f"the cache {folder} is damaged", "delete it"):
            about = read_json(folder / "about.json")
            self.offsets = _mapped(folder / "offsets", np.int64, about["digests"]["offsets"])
            self.values = _mapped(folder / "values", dtype, about["digests"]["values"])
        columns.found, columns.skipped = about["found"], about["skipped"]
        self.files, self.columns, self.digest = files, columns, about["digests"]["values"]
        self.counts: Any = Counter(about["counts"])

    def keep(self, most: int) -> None:
        """Only the arrays that `evenly_spread` picks."""
        kept, self.digest = evenly_spread(len(self), most, self.digest)
        if len(kept) < len(self):
            arrays = [self[index] for index in kept]
            self.values, self.offsets = np.concatenate(arrays), np.cumsum([0, *map(len, arrays)])

    def report(self, flag_name: str, facts: str, example: str) -> None:
        """Say how the data was understood."""
        more = f" and {len(self.files) - 3:,} more" if self.files[3:] else ""
        say(f"{flag_name}: {', '.join(map(str, self.files[:3]))}{more}: {facts}")
        self.columns.report()
        say(f"  example: {example}")

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]


def _write(folder: Path, arrays: Iterable[np.ndarray]) -> dict[str, str]:
    """Returns the digests of the two files."""
    end = 0
    with (folder / "values").open("wb") as values, (folder / "offsets").open("wb") as offsets:
        offsets.write(np.int64(end).tobytes())
        for array in progress(arrays, "prepared"):
            end += len(array)
            values.write(array.tobytes())
            offsets.write(np.int64(end).tobytes())
    return {name: file_digest([folder / name]) for name in ("values", "offsets")}


def _mapped(path: Path, dtype: Any, digest: str) -> np.ndarray:
    """Checking a huge file at every start would take minutes, so that is done only if it was modified."""
    size, is_modified = path.stat().st_size, path.stat().st_mtime > path.with_name("about.json").stat().st_mtime
    if (size < 2**30 or is_modified) and file_digest([path]) != digest:
        raise ValueError(f"its {path.name} have changed")
    return np.asarray(np.memmap(path, dtype, "r") if size else [], dtype)


def evenly_spread(total: int, most: int, digest: str) -> tuple[Sequence[int], str]:
    """For --max_valid_samples: the examples to keep, and the digest of that choice."""
    if not 0 < most < total:
        return range(total), digest
    return [index * total // most for index in range(most)], f"{digest}, {most} of it"


def progress(items: Iterable[T], label: str, **options: Any) -> Iterable[T]:
    """For work that takes over five seconds: a bar on a terminal, and in a log file a line now and then."""
    plain: Any = {} if sys.stdout.isatty() else {"mininterval": 10, "bar_format": "{desc} {r_bar}\n"}
    return tqdm(items, label, file=sys.stdout, unit_scale=True, delay=5, **plain, **options)


def text_parts(text: str, size: int = 500_000) -> Iterator[str]:
    """A tokenizer needs 200 bytes a character, so cut a long text between a word and a space, which changes no id."""
    start = 0
    while len(text) - start > size:
        words = re.compile(r".*\S(?=[ \t\n])", re.DOTALL).match(text, start, start + size)
        end = words.end() if words else start + size
        yield text[start:end]
        start = end
    yield text[start:]


def text_batches(records: Iterable[T]) -> Iterator[list[T]]:
    """Groups of about half a million characters: enough for a tokenizer's threads, and little memory."""
    group, size = [], 0
    for record in records:
        group.append(record)
        size += len(str(record)) + 100
        if size > 500_000:
            yield group
            group, size = [], 0
    if group:
        yield group
