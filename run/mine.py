"""Mine hard negatives with a retriever, and write rows that grad_cache.py trains on as they are.

    python run/mine.py --model_name_or_path M --train_data pairs.jsonl --mine 4 --output mined.jsonl
    python run/mine.py --model_name_or_path M --beir DIR \\
        --reranker cross-encoder/ms-marco-MiniLM-L6-v2 --output mined.jsonl

The search is exact, and gives the same rows on any number of ranks. The last line printed is JSON.
"""

import json
import math
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, compress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

if __package__:  # installed
    from . import _output, _ranking, _reranking, _tasks
else:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    import _output  # type: ignore[no-redef]
    import _ranking  # type: ignore[no-redef]
    import _reranking  # type: ignore[no-redef]
    import _tasks  # type: ignore[no-redef]

import common
from common import require

CANDIDATES = 8  # for each negative that is wanted, the reranker looks at up to this many passages


def plain(text: str) -> str:
    """Texts that differ only in case or white space are duplicates."""
    return " ".join(text.casefold().split())


def _answers(task: _tasks.Task, relevant: dict[str, str]) -> dict[str, list[str]]:
    """Each query's positives. Both go by their texts, since two ids may stand for one text."""
    answers: dict[str, list[str]] = defaultdict(list)
    for name, query in task.queries.items():
        for document, grade in task.grades[name].items():
            if query and grade > 0 and relevant.get(document):
                answers[query].append(relevant[document])
    require(answers, "no query has a relevant document with a text, so there is nothing to mine for; check the files")
    return {query: list(dict.fromkeys(texts)) for query, texts in answers.items()}


def _ceilings(positive_scores: list[list[float]], fraction: float) -> Tensor:
    """That `fraction` of the mean score of each query's positives, or as far below it where that is negative.

    The weakest positive would let only easy negatives through, and under the best one the trained model scored lower.
    """
    means = torch.tensor([sum(scores) / len(scores) for scores in positive_scores])
    return means - (1 - fraction) * means.abs()


class _Candidates:
    """The corpus less empty texts and duplicates, numbered with the `positives` first, whose vectors are at hand."""

    def __init__(self, task: _tasks.Task, positives: list[str]) -> None:
        self.task, self.positives = task, positives
        self.numbers, self.is_first = _ranking.distinct(map(plain, self.all_texts()))

    def documents(self) -> Iterator[tuple[str, str]]:
        return ((name, text) for name, text in self.task.corpus() if text)

    def all_texts(self) -> Iterator[str]:
        return chain(self.positives, (text for _, text in self.documents()))

    def blocks(self, encoder: _ranking.Encoder, positive_vectors: Tensor) -> Iterator[tuple[int, Tensor]]:
        known = positive_vectors[torch.from_numpy(self.is_first[: len(self.positives)])]
        yield from encoder.blocks_of(known)
        is_new = self.is_first[len(self.positives) :]
        others = compress((text for _, text in self.documents()), is_new)
        for first, vectors in encoder.blocks(others, "document", int(is_new.sum())):
            yield len(known) + first, vectors

    def barred(self, answers: dict[str, list[str]]) -> Tensor:
        """Pairs of a query's row and a candidate: its positives, and the document with its own id."""
        row = {query: index for index, query in enumerate(answers)}
        number = dict(zip(self.positives, self.numbers, strict=False))
        pairs = [(row[query], number[text]) for query, texts in answers.items() for text in texts]
        for (name, _), own in zip(self.documents(), self.numbers[len(self.positives) :], strict=True):
            if _tasks.is_left_out(self.task, name) and self.task.queries[name] in row:
                pairs.append((row[self.task.queries[name]], own))
        return torch.tensor(pairs)

    def texts(self, wanted: set[int]) -> dict[int, str]:
        numbered = enumerate(compress(self.all_texts(), self.is_first))
        return {number: text for number, text in numbered if number in wanted}


class Negative(NamedTuple):
    text: str
    score: float
    rank: int  # by the retriever, among the passages that are no positives


class Row(NamedTuple):
    query: str
    positives: list[str]
    positive_scores: list[float]
    negatives: list[Negative]

    def as_json(self) -> str:
        texts = {"query": self.query, "positive": self.positives, "negative": [n.text for n in self.negatives]}
        scores = {"positive_scores": self.positive_scores, "negative_scores": [n.score for n in self.negatives]}
        return json.dumps(texts | scores)


def _mined(
    encoder: _ranking.Encoder, task: _tasks.Task, relevant: dict[str, str], count: int, fraction: float
) -> Iterator[Row]:
    """A row for each query, with up to `count` negatives."""
    answers = _answers(task, relevant)
    row_of = {text: index for index, text in enumerate(dict.fromkeys(chain(*answers.values())))}
    queries, positives = encoder.vectors(list(answers), "query"), encoder.vectors(list(row_of), "document")
    positive_scores = [
        (positives[[row_of[text] for text in texts]] @ query).tolist()
        for query, texts in zip(queries, answers.values(), strict=True)
    ]

    candidates = _Candidates(task, list(row_of))
    ceilings = _ceilings(positive_scores, fraction).to(queries.device) if fraction else None
    barred = candidates.barred(answers).to(queries.device)
    found = _ranking.nearest(queries, candidates.blocks(encoder, positives), count, ceilings, barred)
    scores, numbers, skipped = (tensor.cpu() for tensor in found)
    is_found = scores > -math.inf
    text_of = candidates.texts(set(numbers[is_found].unique().tolist()))
    for row, (query, texts) in enumerate(answers.items()):
        hits = zip(numbers[row, is_found[row]].tolist(), scores[row, is_found[row]].tolist(), strict=True)
        first = int(skipped[row]) + 1
        negatives = [Negative(text_of[number], score, rank) for rank, (number, score) in enumerate(hits, first)]
        yield Row(query, texts, positive_scores[row], negatives)


def _reranked(rows: list[Row], reranker: _reranking.Reranker, count: int) -> list[Row]:
    """The rows with the reranker's scores, and the first `count` negatives that it rates below the positives' mean."""
    scores = iter(reranker.scores([(row.query, text) for row in rows for text in row.positives]))
    kept = [Row(row.query, row.positives, [next(scores) for _ in row.positives], []) for row in rows]
    for index in range(max(len(row.negatives) for row in rows)):  # a row that is full needs no further scores
        waiting = [(new, old.negatives[index]) for new, old in zip(kept, rows, strict=True) if old.negatives[index:]]
        waiting = [(row, negative) for row, negative in waiting if len(row.negatives) < count]
        if not waiting:
            break
        pairs = [(row.query, negative.text) for row, negative in waiting]
        for (row, negative), score in zip(waiting, reranker.scores(pairs), strict=True):
            if score < statistics.mean(row.positive_scores):
                row.negatives.append(negative._replace(score=score))
    return kept


def main() -> None:
    parser = _tasks.flag_parser(__doc__, split="train")
    parser.add_argument("--mine", type=int, default=4, metavar="N", help="hard negatives in a row; by default 4")
    about_share = (
        "skip a passage that scores above this fraction of the positives' mean score, since it is likely an answer "
        "that nobody marked; 0 skips none. By default 0.95, and with --reranker 0"
    )
    parser.add_argument("--max_share", type=float, help=about_share)
    about_reranker = "a cross-encoder; skip a passage whose score from it reaches the mean of the positives' scores"
    parser.add_argument("--reranker", metavar="MODEL", help=about_reranker)
    parser.add_argument("--output", type=Path, required=True, help="a new file for the rows, as JSON Lines")
    options, cfg = _tasks.parse_flags(parser)
    require(0 < options.mine <= 1000, "--mine must be from 1 to 1,000")
    if options.max_share is None:
        options.max_share = 0 if options.reranker else 0.95
    require(0 <= options.max_share <= 1, "--max_share must be from 0 to 1")
    writes = int(os.getenv("RANK", 0)) == 0
    if writes:
        _output.require_new(options.output, is_json=True)
    task = _tasks.read_task(options, cfg)
    relevant = _tasks.survey(task)
    encoder = _ranking.Encoder(cfg)
    if options.reranker:
        reranker = _reranking.Reranker(options.reranker, encoder.world)
        candidates = _mined(encoder, task, relevant, CANDIDATES * options.mine, options.max_share)
        rows = _reranked(list(candidates), reranker, options.mine)
    else:
        rows = list(_mined(encoder, task, relevant, options.mine, options.max_share))
    common.leave_ranks()
    if writes:
        _output.write_lines(options.output, (row.as_json() for row in rows))
    ranks = [negative.rank for row in rows for negative in row.negatives]
    counts = {"rows": len(rows), "rows_with_fewer_negatives": sum(len(row.negatives) < options.mine for row in rows)}
    common.say(json.dumps(counts | {"median_negative_rank": statistics.median_low(ranks) if ranks else None}))


if __name__ == "__main__":
    main()
