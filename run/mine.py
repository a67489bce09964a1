"""Mine hard negatives with a retriever, and write rows that grad_cache.py trains on as they are.

    python run/mine.py --model_name_or_path M --train_data pairs.jsonl --mine 4 --output mined.jsonl
    python run/mine.py --model_name_or_path M --beir DIR --split train --mine 4 --output mined.jsonl

The search is exact, and gives the same rows on any number of ranks. The last line printed is JSON.
"""

import json
import math
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, compress
from pathlib import Path

import torch
from torch import Tensor

if __package__:  # installed
    from . import _output, _ranking, _tasks
else:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    import _output  # type: ignore[no-redef]
    import _ranking  # type: ignore[no-redef]
    import _tasks  # type: ignore[no-redef]

import common
from common import require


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


def _mined(
    encoder: _ranking.Encoder, task: _tasks.Task, relevant: dict[str, str], count: int, fraction: float
) -> tuple[common.Json, Iterator[str]]:
    """The counts, and a line of JSON for each query."""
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

    def lines() -> Iterator[str]:
        for row, (query, texts) in enumerate(answers.items()):
            negatives = [text_of[number] for number in numbers[row, is_found[row]].tolist()]
            negative_scores = scores[row, is_found[row]].tolist()
            their_scores = {"positive_scores": positive_scores[row], "negative_scores": negative_scores}
            yield json.dumps({"query": query, "positive": texts, "negative": negatives} | their_scores)

    ranks = (skipped[:, None] + torch.arange(1, count + 1))[is_found]  # among the passages that are no positives
    counts = {"rows": len(answers), "rows_with_fewer_negatives": int((~is_found[:, -1]).sum())}
    return counts | {"median_negative_rank": int(ranks.median()) if len(ranks) else None}, lines()


def main() -> None:
    parser = _tasks.flag_parser(__doc__, split="train")
    parser.add_argument("--mine", type=int, default=4, metavar="N", help="hard negatives in a row; by default 4")
    about_ceiling = (
        "a passage that scores above this fraction of the positives' mean score is skipped, as a likely answer that "
        "nobody marked; by default 0.95, and 0 skips none"
    )
    parser.add_argument("--max_share", type=float, default=0.95, help=about_ceiling)
    parser.add_argument("--output", type=Path, required=True, help="a new file for the rows, as JSON Lines")
    options, cfg = _tasks.parse_flags(parser)
    require(0 < options.mine <= 1000, "--mine must be from 1 to 1,000")
    require(0 <= options.max_share <= 1, "--max_share must be from 0 to 1")
    writes = int(os.getenv("RANK", 0)) == 0
    if writes:
        _output.require_new(options.output, is_json=True)
    task = _tasks.read_task(options, cfg)
    relevant = _tasks.survey(task)
    counts, lines = _mined(_ranking.Encoder(cfg), task, relevant, options.mine, options.max_share)
    common.leave_ranks()
    if writes:
        _output.write_lines(options.output, lines)
    common.say(json.dumps(counts))


if __name__ == "__main__":
    main()
