"""What search and mining read: a corpus, queries and judgments, from a BEIR folder or from files of pairs."""

import heapq
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import common
import grad_cache
from common import require

# What a header may call the query, the document and the grade, once case and punctuation are gone.
_COLUMNS = ("q[a-z]*|topic(id)?", "(corpus|doc|document|passage|d|p)(id|no)?", "score|rel|relevance|grade|label")
_NO_GRADES = ("nan", "inf", "infinity", "na", "null", "none", "true", "false")  # and no names of columns either
_WHOLE = re.compile(r"-?\d{1,9}(\.0*)?([eE]\+?0+)?")  # also as pandas and numpy write one
_TREC_ROUND = re.compile(r"Q?\d(\.\d)?")  # the second of TREC's four columns, which is nearly always 0


class Task(NamedTuple):
    corpus: Callable[[], Iterator[tuple[str, str]]]  # streams (id, text), anew at each call
    queries: dict[str, str]  # the judged ones, by id
    grades: dict[str, dict[str, int]]  # of each query's judged documents


def beir_texts(path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    for where, row in common.read_rows(path, encoding):
        require(isinstance(row.get("_id"), str | int), f"{where}: needs a field '_id'")
        row = {"title": ""} | {name: "" if value is None else value for name, value in row.items()}
        text = f"{common.text_field(where, row, 'title')} {common.text_field(where, row)}"
        yield str(row["_id"]).strip(), text.strip()


def by_id(texts: Iterable[tuple[str, str]], wanted: Container[str], kind: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, text in texts:
        if name in wanted:
            require(found.setdefault(name, text) == text, f"--beir: the {kind} id {name!r} has two texts; keep one")
    return found


def _filled_cells(path: Path, encoding: str) -> Iterator[tuple[str, list[str]]]:
    """The cells of each line that has any. In a line with no tab, spaces separate them, as in TREC's files."""
    for where, cells in common.table_cells(path, encoding):
        if cells := [cell.strip() for cell in cells if cell.strip()]:
            yield where, cells if len(cells) > 1 else cells[0].split()


def _header(cells: list[str], is_first_line: bool) -> list[int] | None:
    """Where a header has the query, the document and the grade; None for a line that is no header."""
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    found = [[place for place, name in enumerate(names) if re.fullmatch(column, name)] for column in _COLUMNS]
    if all(len(places) == 1 for places in found):
        return [place for (place,) in found]
    # Under other names the columns have to be in BEIR's order.
    is_in_order = len(cells) == 3 and found[0] == [0] and found[1] in ([], [1]) and found[2] in ([], [2])
    are_names = all(name.isalpha() and name not in _NO_GRADES for name in names)
    return [0, 1, 2] if is_first_line and is_in_order and are_names else None


def _judgments(path: Path, encoding: str) -> Iterator[tuple[str, str, str, int]]:
    """Each judgment's place, query, document and grade."""
    _, first = next(_filled_cells(path, encoding), ("", []))
    named = None
    for where, cells in _filled_cells(path, encoding):
        if not cells[-1].isdigit() and (header := _header(cells, cells == first)):  # joined files have several
            named = header
            continue
        is_trec = len(cells) == 4 and _TREC_ROUND.fullmatch(cells[1])
        fits = len(cells) == len(first) and (named or is_trec or len(cells) == 3)
        require(fits, f"{where}: each line needs query-id, corpus-id and score between tabs, or TREC's four columns")
        query, document, grade = (cells[place] for place in named or ([0, 2, 3] if is_trec else [0, 1, 2]))
        cure = "give a whole number, or in a header the names query-id, corpus-id and score"
        require(_WHOLE.fullmatch(grade), f"{where}: the score is {grade[:40]!r}; {cure}")
        yield where, query, document, int(float(grade))


def read_beir(folder: Path, split: str, encoding: str) -> Task:
    paths = [str(folder / name) for name in ("corpus.jsonl", "queries.jsonl", f"qrels/{split}.tsv")]
    corpus, queries, judgments = common.data_files(paths, "--beir")
    grades: dict[str, dict[str, int]] = defaultdict(dict)
    for where, query, document, grade in _judgments(judgments, encoding):
        is_consistent = grades[query].setdefault(document, grade) == grade
        require(is_consistent, f"{where}: this pair has another score above; keep one")
    texts = by_id(beir_texts(queries, encoding), grades, "query")
    lacking = [name for name in grades if name not in texts]
    require(grades, f"{judgments}: holds no judgments; add some, or choose another --split")
    require(not lacking, f"{judgments}: judges queries that {queries} lacks, such as {lacking[:3]}; check the ids")
    return Task(lambda: beir_texts(corpus, encoding), texts, grades)


def read_pairs(cfg: grad_cache.Config) -> Task:
    """The trainer's files as a task: all their passages are the corpus, and a text is its own id."""
    flag_name = "--train_data" if cfg.train_data else "--valid_data"
    passages: dict[str, str] = {}
    grades: dict[str, dict[str, int]] = defaultdict(dict)
    for query, positives, negatives in grad_cache.training_texts(cfg):
        passages.update((text, text) for text in positives + negatives)
        grades[query].update(dict.fromkeys(positives, 1))
    require(grades, f"{flag_name} holds no rows")
    return Task(lambda: iter(passages.items()), {query: query for query in grades}, grades)


def survey(task: Task) -> tuple[int, dict[str, str]]:
    """Say what was read. Gives the corpus's size, and the texts of the relevant documents by id."""
    wanted = {name for grades in task.grades.values() for name, grade in grades.items() if grade > 0}
    relevant = by_id(task.corpus(), wanted, "document")  # this pass also refuses a bad line before any work is done
    problem = f"no relevant document is in the corpus, which lacks {heapq.nsmallest(3, wanted)}"
    require(relevant, f"{problem}; check the ids and scores of the judgments")
    size, namesakes = 0, set()
    for name, _ in task.corpus():
        size += 1
        if is_left_out(task, name):
            namesakes.add(name)
    empty = sum(not text for text in task.queries.values())
    common.say(f"{len(task.queries):,} judged queries, {empty:,} of them empty")
    common.say(f"{size:,} documents; {len(wanted) - len(relevant):,} relevant ones are not among them")
    if namesakes:
        common.say(f"notice: {len(namesakes):,} queries have the id of a document, which is left out of their results")
    return size, relevant


def is_left_out(task: Task, name: str) -> bool:
    """As in BEIR, a query does not find the document with its own id; unless the judgments call that relevant."""
    return name in task.queries and task.grades[name].get(name, 0) <= 0
