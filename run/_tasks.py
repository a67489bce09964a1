"""What search.py and mine.py are asked to do: their flags, and the corpus, queries and judgments that those name."""

import argparse
import heapq
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import common
import grad_cache
from common import require, say
from trainer_io import readers
from trainer_io.fields import Columns
from trainer_io.folders import data_files

TRAINER_FLAGS = (
    *("model_name_or_path", "pooling", "query_prefix", "document_prefix", "q_len", "d_len", "plain_encoder"),
    *("chunk_sizes", "precision", "train_data", "valid_data", "fields", "encoding"),
)

# What a header may call the query, the document and the grade, once case and punctuation are gone.
_COLUMNS = ("q[a-z]*|topic(id)?", "(corpus|doc|document|passage|d|p)(id|no)?", "score|rel|relevance|grade|label")
_NO_GRADES = ("nan", "inf", "infinity", "na", "null", "none", "true", "false")  # and no names of columns either
_WHOLE = re.compile(r"-?\d{1,9}(\.0*)?([eE]\+?0+)?")  # also as pandas and numpy write one
_TREC_ROUND = re.compile(r"Q?\d(\.\d)?")  # the second of TREC's four columns, which is nearly always 0


class Task(NamedTuple):
    corpus: Callable[[], Iterator[tuple[str, str]]]  # streams (id, text), anew at each call
    queries: dict[str, str]  # the judged ones, by id
    grades: dict[str, dict[str, int]]  # of each query's judged documents


def flag_parser(description: str | None, split: str) -> argparse.ArgumentParser:
    """With the flags that both scripts have."""
    epilog = "flags of grad_cache.py, by default as the model says:\n  --" + "\n  --".join(TRAINER_FLAGS)
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=description, epilog=epilog, formatter_class=style, allow_abbrev=False)
    parser.error = common.fail  # type: ignore[method-assign]
    parser.add_argument("--beir", type=Path, help="a folder with corpus.jsonl, queries.jsonl and qrels/SPLIT.tsv")
    parser.add_argument("--split", default=split, help="of --beir; by default %(default)s")
    return parser


def parse_flags(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, grad_cache.Config]:
    """The script's own flags, and the trainer's."""
    options, rest = parser.parse_known_args()
    require(not any(word.startswith("--mine") for word in rest), "--mine is a flag of run/mine.py")
    cfg = common.parse_flags(grad_cache.Config, "", rest)
    grad_cache.check_flags(cfg)
    others = sorted(set(cfg.given) - set(TRAINER_FLAGS))
    require(not others, f"only training takes {others}")
    require("model_name_or_path" in cfg.given, "name the retriever with --model_name_or_path")
    inputs = sum(map(bool, (options.beir, cfg.train_data, cfg.valid_data)))
    require(inputs == 1, "give one of --beir, --train_data and --valid_data")
    require(not (options.beir and cfg.fields), "--fields is for files of pairs; BEIR's fields are _id, title and text")
    return options, cfg


def read_task(options: argparse.Namespace, cfg: grad_cache.Config) -> Task:
    return read_beir(options.beir, options.split, cfg.encoding) if options.beir else read_pairs(cfg)


def beir_texts(path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    for row in Columns([], encoding).rows(path):
        name = row.cells.get("_id", "")
        require(isinstance(name, str | int) and name != "", f"{row.where}: needs a field '_id'")
        title, text = row.checked("title", row.cells.get("title", "")), row.checked("text", row.cells.get("text"))
        yield str(name).strip(), f"{title} {text}".strip()


def by_id(texts: Iterable[tuple[str, str]], wanted: Container[str], kind: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, text in texts:
        if name in wanted:
            require(found.setdefault(name, text) == text, f"--beir: the {kind} id {name!r} has two texts; keep one")
    return found


def _filled_cells(path: Path, encoding: str) -> Iterator[tuple[str, list[str]]]:
    """The cells of each line that has any. In a line with no tab, spaces separate them, as in TREC's files."""
    for where, cells in readers.table_cells(path, encoding, 0, "\t"):
        if cells := [cell.strip() for cell in cells if cell.strip()]:
            yield where, cells if len(cells) > 1 else cells[0].split()


def _header(cells: list[str], is_first_line: bool) -> list[int] | None:
    """Where a header has the query, the document and the grade; None for a line that is no header."""
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    found = [[index for index, name in enumerate(names) if re.fullmatch(column, name)] for column in _COLUMNS]
    if all(len(indices) == 1 for indices in found):
        return [index for (index,) in found]
    # Under other names the columns have to be in BEIR's order.
    is_in_order = len(cells) == 3 and found[0] == [0] and found[1] in ([], [1]) and found[2] in ([], [2])
    are_names = all(name.isalpha() and name not in _NO_GRADES for name in names)
    return [0, 1, 2] if is_first_line and is_in_order and are_names else None


def _judgments(path: Path, encoding: str) -> Iterator[tuple[str, str, str, int]]:
    """Each judgment's file and line, query, document and grade."""
    _, first = next(_filled_cells(path, encoding), ("", []))
    named = None
    for where, cells in _filled_cells(path, encoding):
        if not cells[-1].isdigit() and (header := _header(cells, cells == first)):  # joined files have several
            named = header
            continue
        is_trec = len(cells) == 4 and _TREC_ROUND.fullmatch(cells[1])
        fits = len(cells) == len(first) and (named or is_trec or len(cells) == 3)
        require(fits, f"{where}: each line needs query-id, corpus-id and score between tabs, or TREC's four columns")
        query, document, grade = (cells[index] for index in named or ([0, 2, 3] if is_trec else [0, 1, 2]))
        cure = "give a whole number, or in a header the names query-id, corpus-id and score"
        require(_WHOLE.fullmatch(grade), f"{where}: the score is {grade[:40]!r}; {cure}")
        yield where, query, document, int(float(grade))


def read_beir(folder: Path, split: str, encoding: str) -> Task:
    paths = [str(folder / name) for name in ("corpus.jsonl", "queries.jsonl", f"qrels/{split}.tsv")]
    corpus, queries, judgments = data_files(paths, "--beir")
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
    files = data_files(cfg.train_data or cfg.valid_data, flag_name, ())
    columns = Columns(cfg.fields, cfg.encoding, grad_cache.ROLES)
    passages: dict[str, str] = {}
    grades: dict[str, dict[str, int]] = defaultdict(dict)
    for query, positives, negatives in grad_cache.read_pairs(files, columns, cfg):
        passages.update((text, text) for text in positives + negatives)
        grades[query].update(dict.fromkeys(positives, 1))
    require(grades, f"{flag_name} holds no row with a query and a positive")
    columns.require_used()
    say(f"{flag_name}: {files[0]}" + (f" and {len(files) - 1:,} more" if files[1:] else ""))
    say(columns.report())
    return Task(lambda: iter(passages.items()), {query: query for query in grades}, grades)


def survey(task: Task) -> dict[str, str]:
    """Say what was read. Gives the texts of the relevant documents by id."""
    wanted = {name for grades in task.grades.values() for name, grade in grades.items() if grade > 0}
    relevant = by_id(task.corpus(), wanted, "document")  # this pass also refuses a bad line before any work is done
    problem = f"no relevant document is in the corpus, which lacks {heapq.nsmallest(3, wanted)}"
    require(relevant, f"{problem}; check the ids and scores of the judgments")
    size, namesakes = 0, set()
    for name, _ in task.corpus():
        size += 1
        if is_left_out(task, name):
            namesakes.add(name)
    say(f"{len(task.queries):,} different queries with marked passages, and {size:,} passages to search")
    if empty := sum(not text for text in task.queries.values()):
        say(f"notice: {empty:,} queries have no text")
    if lacking := len(wanted) - len(relevant):
        say(f"notice: the corpus lacks {lacking:,} passages that qrels marks as relevant, so no search can find those")
    if namesakes:
        say(f"notice: {len(namesakes):,} queries have the id of a document, which is left out of their results")
    return relevant


def is_left_out(task: Task, name: str) -> bool:
    """As in BEIR, a query does not find the document with its own id; unless the judgments call that relevant."""
    return name in task.queries and task.grades[name].get(name, 0) <= 0
