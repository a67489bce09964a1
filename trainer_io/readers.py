"""Turn a file into lines or rows. Each comes after its place, such as "a.jsonl:7", for messages."""

import csv
import importlib
import io
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common import fail, or_fail, require

MAX_LINE = 16_000_000  # characters in one line or row
MAX_PACKED_ARRAY = 256_000_000  # characters that a compressed JSON array may unpack to
TABLES = (".csv", ".tsv")
ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", *TABLES)
_COMPRESSORS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "pyarrow"}  # the module that unpacks each
_ONE_ENCODING = "save all data files as UTF-8, or give the one --encoding that they share, such as cp1252 or utf-16"

Rows = Iterator[tuple[str, Any]]


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSORS else path


def suffix(path: Path) -> str:
    return uncompressed(path).suffix.lower()


def holds_rows(path: Path, encoding: str) -> bool:
    """By its suffix, or under an unknown one by its beginning, as for part.jsonl.00."""
    if path.is_dir() or suffix(path) in ROW_SUFFIXES:
        return True
    return suffix(path) != ".txt" and bool(re.match(r'\[?\s*\{\s*"[^"\n]*"\s*:', _beginning(path, encoding)))


@contextmanager
def _open_text(path: Path, encoding: str) -> Iterator[Any]:
    """Bad bytes come through as surrogates, so that `read_lines` can name their line."""
    if not encoding.lower().startswith("utf"):  # an encoding such as cp1252 would garble UTF-8 without an error
        with _open_text(path, "utf-8") as file:
            telling = next(itertools.filterfalse(str.isascii, iter(lambda: file.read(2**14), "")), "")
        problem = f"{path}: is UTF-8, but --encoding {encoding} holds for every file"
        require(not telling or re.search("[\ud800-\udfff]", telling), f"{problem}; save them all as UTF-8")
    name = _COMPRESSORS.get(path.suffix.lower(), "io")
    with or_fail(Exception, f"{path}: cannot be read"), or_fail(UnicodeError, str(path), _ONE_ENCODING):
        module = importlib.import_module(name)
        raw = module.input_stream(path, "zstd") if name == "pyarrow" else module.open(path, "rb")
        with io.TextIOWrapper(raw, encoding, "surrogateescape") as file:
            yield file


def _beginning(path: Path, encoding: str) -> str:
    with _open_text(path, encoding) as file:
        return file.read(2**14).lstrip("\ufeff \t\n")


def read_lines(path: Path, encoding: str) -> Rows:
    """Each line ends in \\n, and has no byte order mark."""
    is_empty = True
    with _open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
            where, line = f"{path}:{number}", line.removeprefix("\ufeff")
            if re.search("[\0\ud800-\udfff]", line):
                problem = f"{where}: holds bytes that are not {encoding}, or a NUL"
                fail(f"{problem}; {_ONE_ENCODING}; if it is an archive, unpack it")
            if len(line) >= MAX_LINE - 1:
                fail(f"{where}: the line is over the limit of {MAX_LINE:,} characters; split it")
            is_empty = is_empty and not line.strip()
            yield where, line
    require(not is_empty, f"{path}:1: the file is empty; fill it or leave it out")


def _parse_json(path: Path, first_line: int, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        where, cause = f"{path}:{first_line + getattr(error, 'lineno', 1) - 1}", getattr(error, "msg", error)
        fail(f"{where}: invalid JSON ({cause}); expected one object a line, or one array of objects")


def json_rows(path: Path, encoding: str) -> Rows:
    """JSON Lines, streamed; or one JSON array, loaded whole."""
    if not _beginning(path, encoding).startswith("["):
        for number, (where, line) in enumerate(read_lines(path, encoding), 1):
            if line.strip():
                yield where, _parse_json(path, number, line.rstrip())
        return
    limit = -1 if uncompressed(path) == path else MAX_PACKED_ARRAY
    with _open_text(path, encoding) as file:
        file.reconfigure(errors="strict")
        text = file.read(limit)
    require(len(text) != limit, f"{path}: a compressed JSON array may hold {limit:,} characters; unpack the file")
    rows = _parse_json(path, 1, text.removeprefix("\ufeff"))
    require(rows, f"{path}:1: the array is empty")
    yield from ((f"{path}: row {number}", row) for number, row in enumerate(rows, 1))


def arrow_rows(path: Path) -> Rows:
    """Parquet, an Arrow file or a `save_to_disk` folder."""
    with or_fail(ImportError, f"{path}: reading it needs `pip install datasets`"):
        import datasets
        import pyarrow.parquet
    with or_fail((OSError, ValueError, KeyError), f"{path}: cannot be read"):
        if path.is_dir() or suffix(path) == ".arrow":
            rows = (datasets.load_from_disk if path.is_dir() else datasets.Dataset.from_file)(str(path))
        else:
            rows = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches(256) for row in batch.to_pylist())
        yield from ((f"{path}: row {number}", row) for number, row in enumerate(rows, 1))


def table_cells(path: Path, encoding: str, skip: int, separator: str) -> Rows:
    """The cells of each row that is not blank, after `skip` lines."""

    def lines() -> Rows:
        return itertools.islice(read_lines(path, encoding), skip, None)

    tabs = {line.count("\t") for _, line in lines() if line.strip()} if separator == "\t" else {0}
    if len(tabs) == 1 and tabs != {0}:
        # A row a line. Such files are often written with no quoting, so a stray quotation mark is text.
        quoted = re.compile('"[^"]*(""[^"]*)*"')
        for where, line in lines():
            cells = line.rstrip("\n").split("\t")
            if line.strip('"\t \n'):
                yield where, [cell[1:-1].replace('""', '"') if quoted.fullmatch(cell) else cell for cell in cells]
        return
    csv.field_size_limit(MAX_LINE)
    reader = csv.reader((line for _, line in lines()), delimiter=separator, strict=True, skipinitialspace=True)
    where, cure = f"{path}:{skip + 1}", "put the field in quotation marks, and double those inside it"
    try:
        for cells in reader:
            if separator == "\t" and any(re.search("\n[^\t\n]+\t", cell) for cell in cells):
                fail(f"{where}: a quotation mark joins several rows; give all rows equally many tabs, or {cure}")
            if "".join(cells).strip():
                yield where, cells
            where = f"{path}:{skip + reader.line_num + 1}"
    except csv.Error as error:
        fail(f"{where}: {error}; {cure}")


def table_rows(cells: Rows, header: list[str] | None = None) -> Rows:
    """Rows from `table_cells`. Unless a `header` is given, the first row is it."""
    for where, row in cells:
        names = [cell.strip().lower() for cell in row]
        if not header or sorted(names) == sorted(map(str.lower, header)):  # joined files have it more than once
            header = [cell.strip() for cell in row]
            require(all(names.count(name) == 1 for name in names if name), f"{where}: two columns have the same name")
        elif any(names[len(header) :]):
            fail(f"{where}: over {len(header)} fields; put quotation marks around a text that holds the separator")
        else:
            yield where, dict(itertools.zip_longest(header, row[: len(header)], fillvalue=""))
