"""Prepare data once, then map it into memory."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from common import Json, T, or_fail, say
from trainer_io import FORMAT
from trainer_io.disk import atomic_folder, cache_entry, file_digest, read_json, update_json
from trainer_io.fields import Columns
from trainer_io.splits import Split


class Cache:
    """Arrays of different lengths, end to end in one memory-mapped file. `digest` names the content.

    `arrays` has a generator for each source of `split`. They run only if no cache exists for these files and this `key`
    (all else that decides their output). What they leave in `columns` and `counts` is stored too.
    """

    def __init__(
        self, cache_dir: str, split: Split, key: Any, dtype: Any, arrays: Iterable, columns: Columns, counts: Any
    ) -> None:
        parts = [part for file in split.files for part in (sorted(file.iterdir()) if file.is_dir() else [file])]
        stamps = [(str(part.resolve()), part.stat().st_size, part.stat().st_mtime_ns) for part in parts]
        reading = [*map(len, split.sources)], split.needs_all_fields, columns.encoding, columns.entries
        with cache_entry(cache_dir, (stamps, reading, key)) as folder:
            if not folder.exists():
                say(f"preparing {split.flag}, and keeping it in {cache_dir} for later runs")
                with atomic_folder(folder) as scratch:
                    about = _write(scratch, arrays, dtype) | {"counts": counts, "columns": columns.report()}
                    if split.needs_all_fields:
                        columns.require_used(split.flag)
                    update_json(scratch / "about.json", about)
        with or_fail((OSError, ValueError, KeyError), f"the cache {folder} is damaged", "delete it"):
            about = read_json(folder / "about.json")
            self.offsets = _mapped(folder / "offsets", np.int64, about["digests"]["offsets"])
            self.values = _mapped(folder / "values", dtype, about["digests"]["values"])
        self.split, self.sizes, self.digest = split, about["sizes"], about["digests"]["values"]
        self.columns_report: str = about["columns"]
        self.counts: Any = Counter(about["counts"])

    def thin_out(self) -> None:
        """Keep only the arrays that `evenly_spread` picks."""
        kept, self.digest = evenly_spread(len(self), self.split.most, self.digest)
        if len(kept) < len(self):
            arrays = [self[index] for index in kept]
            self.values, self.offsets = np.concatenate(arrays), np.cumsum([0, *map(len, arrays)])

    def report(self, facts: str, example: str) -> None:
        """Say how the data was understood."""
        files = self.split.files
        more = f" and {len(files) - 3:,} more" if files[3:] else ""
        say(f"{self.split.flag}: {', '.join(map(str, files[:3]))}{more}: {facts}")
        say(f"{self.columns_report}\n  start of the first example: {example}")

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]


def _write(folder: Path, sources: Iterable[Iterable], dtype: Any) -> Json:
    """Returns the number of arrays of each source, and the digests of the two files."""
    end, sizes = 0, []
    with (folder / "values").open("wb") as values, (folder / "offsets").open("wb") as offsets:
        offsets.write(np.int64(end).tobytes())
        for arrays in sources:
            sizes.append(0)
            for array in progress(arrays, "prepared"):
                end += len(array)
                sizes[-1] += 1
                values.write(np.asarray(array, dtype).tobytes())
                offsets.write(np.int64(end).tobytes())
    digests = {name: file_digest([folder / name]) for name in ("values", "offsets")}
    return {"format": FORMAT, "sizes": sizes, "digests": digests}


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
