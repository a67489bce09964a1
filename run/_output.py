"""The scripts' --output: a new file, which appears whole or not at all."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import common
from common import require

_NOT_JSON = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")  # these names promise a table


def require_new(path: Path, is_json: bool) -> None:
    """Refuse, before any work is done, a file that could not be written afterwards."""
    require(common.suffix(path) == path.suffix.lower(), "--output cannot be compressed; pack the file afterwards")
    is_misnamed = is_json and path.suffix.lower() in _NOT_JSON
    require(not is_misnamed, f"--output {path} would hold JSON Lines; end its name in .jsonl")
    require(not os.path.lexists(path), f"--output {path} exists; name a new file")
    with common.or_fail(OSError, f"--output {path}", "name a new file in a folder that exists and can be written"):
        tempfile.TemporaryFile(dir=path.parent).close()


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Write under a hidden name, and rename once all of it is on disk."""
    scratch = path.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        with common.or_fail(OSError, f"could not write --output {path}", "free some space there and run again"):
            # Half a surrogate pair has no UTF-8, and becomes the escape that JSON has for it.
            with scratch.open("x", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(f"{line}\n" for line in lines)
            common.sync(scratch)
            require(not os.path.lexists(path), f"--output {path} has appeared meanwhile; name a new file")
            scratch.rename(path)
    finally:
        scratch.unlink(missing_ok=True)
