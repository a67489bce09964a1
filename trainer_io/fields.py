"""Give the columns of a row their roles, such as text or query: by --fields, or else by their names."""

import ast
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from common import Json, fail, require
from trainer_io import readers

_BRACED = re.compile(r"\{([^{}]*)\}")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


class Entry(NamedTuple):
    """One ROLE=COLUMN of --fields."""

    role: str
    value: str  # a column, or a template such as "{title}: {body}"

    @property
    def columns(self) -> list[str]:
        return [name.strip().lower() for name in _BRACED.findall(self.value) or [self.value]]


class Columns:
    """Reads rows. `roles` maps each role to a regular expression for the names of the columns that have it."""

    def __init__(self, fields: Sequence[str], encoding: str, roles: dict[str, str] | None = None) -> None:
        self.encoding, self.roles = encoding, roles or {"text": "text"}
        self.entries = [Entry(*field.partition("=")[::2]) for field in fields]
        for role, value in self.entries:
            require(role in self.roles and value, f"--fields takes ROLE=COLUMN with one of {[*self.roles]}: {role!r}")
        columns = [column for entry in self.entries for column in entry.columns]
        self.named = sorted({*columns, *(column.split(".")[0] for column in columns)})  # answers.text, and answers
        self.found: set[str] = set()  # the columns that rows have, for the start-up report
        self.used: dict[str, set[str]] = {role: set() for role in self.roles}  # the columns or templates of each role
        self.skipped = 0  # empty rows, and lines above a header
        self.headerless = 0  # tables whose columns were taken by their order

    def rows(self, path: Path, default_header: list[str] | None = None) -> Iterator["Row"]:
        """With a `default_header`, a table may have none of its own."""
        is_table = readers.suffix(path) in readers.TABLES
        if path.is_dir() or readers.suffix(path) in (".parquet", ".arrow"):
            rows = readers.arrow_rows(path)
        else:
            rows = self._table_rows(path, default_header) if is_table else readers.json_rows(path, self.encoding)
        for where, cells in rows:
            require(isinstance(cells, dict), f"{where}: a row must be an object with named fields")
            yield Row(where, cells, self, is_table)

    def texts(self, path: Path) -> Iterator[str]:
        """The role "text" of each row, where it is not blank."""
        for row in self.rows(path):
            if (text := row.text("text")).strip():
                yield text
            else:
                self.skipped += 1

    def require_used(self, data: str = "the data") -> None:
        """After the training data: a misspelt entry of --fields must not pass unnoticed."""
        for entry in self.entries:
            role, value = entry
            problem = "needs that role; leave it out" if self.found.issuperset(entry.columns) else "has that column"
            require(value in self.used[role], f"--fields {role}={value}: no row of {data} {problem}")

    def report(self) -> str:
        """For start-up: the columns behind each role, and what was left out."""
        by_role = self.used | {"ignored": self.found.difference(self.named, *self.used.values())}
        facts = [f"{role} {sorted(names)}" for role, names in by_role.items() if names]
        if self.skipped:
            facts.append(f"skipped {self.skipped:,} empty rows or title lines")
        if self.headerless:
            facts.append(f"tables with no header: {self.headerless:,}; their columns are taken as {[*self.roles]}")
        return "  columns: " + "; ".join(facts) if facts else "  read as plain text"

    def _table_rows(self, path: Path, default_header: list[str] | None) -> readers.Rows:
        names = "|".join([*self.roles.values(), *map(re.escape, self.named)])
        top = [line for _, line in itertools.islice(readers.read_lines(path, self.encoding), 10)]
        is_tsv = readers.suffix(path) == ".tsv"
        if header := _find_header(top, names, "\t,;|" if is_tsv else ",;\t|"):
            self.skipped += header[0]
            return readers.table_rows(readers.table_cells(path, self.encoding, *header))
        beginning = "".join(top).lstrip()
        marks = {"\t"} if is_tsv else set(re.sub('"[^"]*"', "", beginning.partition("\n")[0])) & set(",;\t")
        if default_header and not self.entries and len(marks) == 1:
            cells = readers.table_cells(path, self.encoding, 0, marks.pop())
            rows = list(itertools.islice(cells, 2))
            if rows and _cannot_be_header(first := rows[0][1], rows[-1][1]) and len(first) <= len(default_header):
                self.headerless += 1
                width = None if is_tsv else len(first)  # in a CSV file, a comma may lack its quoting
                return readers.table_rows(itertools.chain(rows, cells), default_header[:width])
        problem = f"no column is called any of {self.named or [*self.roles]}, and the file begins {beginning[:200]!r}"
        choices = ", ".join(f"{role}=COLUMN" for role in self.roles)
        cure = f"add a header if there is none, or give --fields whichever of these you have: {choices}"
        fail(f"{path}:1: {problem}; {cure}")


def _find_header(top: list[str], names: str, separators: str) -> tuple[int, str] | None:
    """The first of a table's top lines with a column that matches `names`: the lines above it, and its separator."""
    for skip, line in enumerate(top):
        for separator in separators:
            cells = [cell.strip('" \t\n') for cell in line[:100_000].lower().split(separator)]
            is_comment = line.startswith("# ")
            is_data = skip and any(map(str.isdigit, cells))  # such as 1,text,Hello below the header id,type,content
            if any(re.fullmatch(names, cell) for cell in cells) and not is_comment and not is_data:
                is_one_column = len(cells) == 1 and separator == ","  # then commas and semicolons are both text
                return skip, "\x1f" if is_one_column else separator
    return None


def _cannot_be_header(cells: list[str], below: list[str]) -> bool:
    """Two or more texts, of which one is a sentence and none a number.

    A form's header has sentences too, but the row `below` it begins with a number or a date.
    """
    has_sentence = any(len(cell.split()) > 4 or len(cell) > 40 or re.search("[.?!。？！]", cell[-2:]) for cell in cells)
    has_number = any(re.fullmatch(r"[-\d. ]+|\d+[-/.]\d+[-/.]\d+.*", cell) for cell in (*cells, below[0]))
    return has_sentence and not has_number and len(cells) > 1 and all(cells[:2])


class Row:
    """Its `cells` have names in lower case, and hold "" for a null or a NaN. Ask it for a role."""

    def __init__(self, where: str, cells: Json, columns: Columns, is_table: bool = False) -> None:
        self.where, self.original, self.columns, self.is_table = where, cells, columns, is_table
        self.cells = {
            name.strip().lower(): "" if cell is None or cell != cell else cell for name, cell in cells.items()
        }
        if len(columns.found) < 100:
            columns.found.update(self.cells)

    def sources(self, role: str) -> list[str]:
        """The columns or templates that have `role`. A row that lacks the columns of --fields goes by its names."""
        entries = [entry for entry in self.columns.entries if any(self._cell(c) is not None for c in entry.columns)]
        if named := [entry.value for entry in entries if entry.role == role]:
            return named
        taken = {name for entry in entries for name in entry.columns}
        return sorted(name for name in self.cells if name not in taken and re.fullmatch(self.columns.roles[role], name))

    def text(self, role: str) -> str:
        """The one text that has `role`."""
        texts = {self.checked(role, value) for value in self._values(role, required=True)}
        require(len(texts) == 1, f"{self.where}: several columns give the {role}; name one, or join them in a template")
        return texts.pop()

    def items(self, role: str, required: bool = True) -> list[Any]:
        """All that has `role`, in any number of columns, each of which may hold a list. Empty cells give nothing."""
        items = []
        for value in self._values(role, required):
            unpacked = _unpacked(value) if self.is_table else value
            items += unpacked if isinstance(unpacked, list) else [value]
        return [item for item in items if item not in ("", None)]

    def checked(self, name: str, text: Any) -> str:
        if not isinstance(text, str):
            fail(f"{self.where}: {name!r} must hold text, not {json.dumps(text, default=str)[:40]}")
        if len(text) >= readers.MAX_LINE or re.search("[\ud800-\udfff]", text):
            fail(f"{self.where}: {name!r} is over {readers.MAX_LINE:,} characters or holds half a surrogate pair")
        return text

    def _values(self, role: str, required: bool) -> list[Any]:
        sources = self.sources(role)
        if required and not sources:
            cure = f"name one with --fields {role}=COLUMN"
            fail(f"{self.where}: no column gives the {role}; there are {list(self.cells)[:10]}, so {cure}")
        self.columns.used[role].update(sources)
        return [_BRACED.sub(self._filled, name) if _BRACED.search(name) else self._cell(name) for name in sources]

    def _filled(self, braced: re.Match[str]) -> str:
        """In a template a number will do too."""
        cell = self._cell(braced[1])
        require(cell is not None, f"{self.where}: there is no column {braced[1]!r} among {list(self.cells)[:10]}")
        return str(cell) if isinstance(cell, int | float) else self.checked(braced[1], cell)

    def _cell(self, name: str) -> Any:
        name = name.strip().lower()
        return self.cells[name] if name in self.cells else _reach(self.cells, name)


def _reach(value: Any, name: str) -> Any:
    """What a dotted name, such as answers.text, finds inside an object, or in each item of a list."""
    if isinstance(value, list):
        return [_reach(item, name) for item in value]
    first, _, rest = name.partition(".")
    found = {str(key).lower(): item for key, item in value.items()}.get(first) if isinstance(value, dict) else None
    return _reach(_unpacked(found), rest) if rest else found


def _unpacked(cell: Any) -> Any:
    """A table's cell, or the list or object that JSON, pandas or numpy has written into it."""
    if not (isinstance(cell, str) and re.fullmatch(r"""\s*(\[\s*(['"{].*)?\]|\('.*\)|\{['"].*\})\s*""", cell, re.S)):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if not re.sub(_QUOTED, "", cell).strip("[](), \n"):  # numpy puts no commas between texts
            return [ast.literal_eval(text) for text in re.findall(_QUOTED, cell)]
        return ast.literal_eval(cell.strip())
    return cell
