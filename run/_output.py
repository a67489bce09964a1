"""The scripts' --output: a new file, which is written atomically."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from common import or_fail, require
from trainer_io import disk, readers

_NOT_JSON = (*readers.TABLES, ".parquet", ".arrow", ".xlsx")  # these names promise a table


def require_new(path: Path, is_json: bool) -> None:
    """Refuse, before any work is done, a file that could not be written afterwards."""
    require(readers.uncompressed(path) == path, "--output cannot be compressed; pack the file afterwards")
    is_misnamed = is_json and path.suffix.lower() in _NOT_JSON
    require(not is_misnamed, f"--output {path} would hold JSON Lines; end its name in .jsonl")
    require(not os.path.lexists(path), f"--output {path} exists; name a new file")
    with or_fail(OSError, f"--output {path}", "name a new file in a folder that exists and can be written"):
        tempfile.TemporaryFile(dir=path.parent).close()


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Making the lines may take hours, and a file that has appeared meanwhile is not replaced either."""

    def lines_then_check() -> Iterator[str]:
        yield from lines
        require(not os.path.lexists(path), f"--output {path} has appeared meanwhile; name a new file")

    disk.write_lines(path, lines_then_check())
