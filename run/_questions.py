"""The rows that write.py predicts for, and SQuAD's measures of a prediction."""

import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import common
from common import require

_TABLES = (".csv", ".tsv")


class Question(NamedTuple):
    row: dict[str, Any]  # as the file has it
    source: str
    references: list[str] | None  # None where the row has no target; an empty list says that there is no answer


class _Columns(common.Columns):
    def by_name(self, row: dict[str, Any], named: set[str]) -> dict[str, str]:
        roles = ("target",) if named & {"source", "text"} else ("source", "text", "target")
        return {role: role for role in roles}


class Questions:
    """Streams the rows of `files`, anew each time. A text that has both of T5's `markers` holds its own target."""

    def __init__(self, files: list[Path], fields: Sequence[str], encoding: str, markers: Sequence[str]) -> None:
        self.files, self.encoding = files, encoding
        self.columns = _Columns(fields, ("source", "target", "text"))
        self._marked = None
        if markers:
            question, answer = (re.sub("[:：]", "[:：]", re.escape(marker)) for marker in markers)
            self._marked = re.compile(rf"\s*({question}.*){answer}\s*(\S.*)?", re.DOTALL)

    def __iter__(self) -> Iterator[Question]:
        for path in self.files:
            if common.suffix(path) in _TABLES or common.holds_rows(path, self.encoding):
                yield from (self._of_row(where, row) for where, row in _rows(path, self.encoding))
            else:
                lines = (line.strip() for _, line in common.read_lines(path, self.encoding))
                yield from (self._of_text({"text": line}, line, None) for line in lines if line)

    def _of_row(self, where: str, row: Any) -> Question:
        require(isinstance(row, dict), f"{where}: a row must be an object with named fields")
        require("prediction" not in row, f"{where}: the row has a field 'prediction' already; rename or remove it")
        roles = self.columns.assign(where, {name.strip().lower(): value for name, value in row.items()})
        require(roles.keys() != {"target"}, f"{where}: needs a source; name its column with --fields source=COLUMN")
        # Many corpora use `source` for where a text came from.
        is_unclear = roles.keys() == {"source", "text"}
        require(not is_unclear, f"{where}: has a source and a text; choose with --fields source=COLUMN")
        role = "source" if "source" in roles else "text"
        source = common.text_field(where, roles, role)
        require(source.strip(), f"{where}: the {role} is empty; fill it or remove the row")
        references = _references(where, roles.get("target"))
        return Question(row, source, references) if role == "source" else self._of_text(row, source, references)

    def _of_text(self, row: dict[str, Any], text: str, references: list[str] | None) -> Question:
        if self._marked and (match := self._marked.fullmatch(text)):
            return Question(row, match[1], [match[2]] if match[2] else references)
        return Question(row, text, references)


def _rows(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    """As `common.read_rows`, but the names keep their letter case, since the rows are written out again."""
    if path.is_dir() or common.suffix(path) in (".parquet", ".arrow"):
        yield from common.arrow_rows(path)
    elif common.suffix(path) in _TABLES:
        lines = (cells for _, cells in common.table_cells(path, encoding) if "".join(cells).strip())
        header: list[str] = next(lines, [])
        spelling = {name.strip().lower(): name.strip() for name in header}
        for where, row in common.table_rows(path, encoding):
            yield where, {spelling[name]: cell for name, cell in row.items()}
    else:
        yield from common.json_rows(path, encoding)


def _references(where: str, target: Any) -> list[str] | None:
    if target is None or (isinstance(target, str) and not target.strip()):
        return None
    targets = target if isinstance(target, list) else [target]
    return [common.text_field(where, {"target": text}, "target") for text in targets]


def _words(text: str) -> list[str]:
    """In lower case, without ASCII punctuation and without articles."""
    text = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", text).split()


def _f1(words: list[str], right: list[str]) -> float:
    shared = (Counter(words) & Counter(right)).total()
    return 2 * shared / (len(words) + len(right)) if words or right else 1.0


def squad_scores(prediction: str, references: list[str]) -> dict[str, float]:
    """Each against the reference that suits it best. Where there is no answer, the empty text is right."""
    words, answers = _words(prediction), [right for right in map(_words, references) if right] or [[]]
    return {"exact_match": float(words in answers), "f1": max(_f1(words, right) for right in answers)}
