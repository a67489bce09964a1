"""Mine hard negatives with a retriever, and write rows that grad_cache.py trains on as they are.

    python run/mine.py --model_name_or_path M --train_data pairs.jsonl --mine 4 --output mined.jsonl
    python run/mine.py --model_name_or_path M --beir DIR --split train --mine 4 --output mined.jsonl

The search is exact, and gives the same rows on any number of ranks. The last line printed is JSON.
"""

import argparse
import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, compress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parent))
from _output import write_lines
from _ranking import Encoder, distinct, nearest
from _retriever import read_flags, start
from _tasks import Task, is_left_out

import common
import grad_cache
from common import require


def plain(text: str) -> str:
    """Texts that differ only in case or white space are duplicates."""
    return " ".join(text.casefold().split())


def _answers(task: Task, relevant: dict[str, str]) -> dict[str, list[str]]:
    """Each query's positives. Both go by their texts, since two ids may stand for one text."""
    answers: dict[str, list[str]] = defaultdict(list)
    for name, query in task.queries.items():
        for document, grade in task.grades[name].items():
            if query and grade > 0 and relevant.get(document):
                answers[query].append(relevant[document])
    require(answers, "no query has a relevant document with a text, so there is nothing to mine for; check the files")
    return {query: list(dict.fromkeys(texts)) for query, texts in answers.items()}


def _ceilings(positive_scores: list[list[float]], share: float) -> Tensor | None:
    """`share` of each query's weakest positive's score, and below it for a negative score too."""
    weakest = torch.tensor([min(scores) for scores in positive_scores])
    return weakest - (1 - share) * weakest.abs() if share else None


class _Candidates:
    """The corpus less empty texts and duplicates, numbered with the `positives` first, whose vectors are at hand."""

    def __init__(self, task: Task, positives: list[str]) -> None:
        self.task, self.positives = task, positives
        self.numbers, self.is_first = distinct(map(plain, self.all_texts()))

    def documents(self) -> Iterator[tuple[str, str]]:
        return ((name, text) for name, text in self.task.corpus() if text)

    def all_texts(self) -> Iterator[str]:
        return chain(self.positives, (text for _, text in self.documents()))

    def blocks(self, encoder: Encoder, positive_vectors: Tensor) -> Iterator[tuple[int, Tensor]]:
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
            if is_left_out(self.task, name) and self.task.queries[name] in row:
                pairs.append((row[self.task.queries[name]], own))
        return torch.tensor(pairs)

    def texts(self, wanted: set[int]) -> dict[int, str]:
        numbered = enumerate(compress(self.all_texts(), self.is_first))
        return {number: text for number, text in numbered if number in wanted}


def _mined(
    encoder: Encoder, task: Task, relevant: dict[str, str], count: int, share: float
) -> tuple[dict[str, int], Iterator[str]]:
    """The counts, and a line of JSON for each query."""
    answers = _answers(task, relevant)
    place = {text: index for index, text in enumerate(dict.fromkeys(chain(*answers.values())))}
    queries, positives = encoder.vectors(list(answers), "query"), encoder.vectors(list(place), "document")
    positive_scores = [
        (positives[[place[text] for text in texts]] @ query).tolist()
        for query, texts in zip(queries, answers.values(), strict=True)
    ]

    candidates, ceilings = _Candidates(task, list(place)), _ceilings(positive_scores, share)
    ceilings = None if ceilings is None else ceilings.to(queries.device)
    barred = candidates.barred(answers).to(queries.device)
    scores, numbers = nearest(queries, candidates.blocks(encoder, positives), count, ceilings, barred)
    scores, numbers = scores.cpu(), numbers.cpu()
    is_found = scores > -math.inf
    text_of = candidates.texts(set(numbers[is_found].unique().tolist()))

    def lines() -> Iterator[str]:
        for row, (query, texts) in enumerate(answers.items()):
            negatives = [text_of[number] for number in numbers[row, is_found[row]].tolist()]
            negative_scores = scores[row, is_found[row]].tolist()
            their_scores = {"positive_scores": positive_scores[row], "negative_scores": negative_scores}
            yield json.dumps({"query": query, "positive": texts, "negative": negatives} | their_scores)

    return {"rows": len(answers), "rows_with_fewer_negatives": int((~is_found[:, -1]).sum())}, lines()


def mine(
    encoder: Encoder, task: Task, size: int, relevant: dict[str, str], count: int, share: float
) -> tuple[dict[str, Any], list[str]]:
    """A training row for each query, with `count` negatives that score at most `share` of its weakest positive."""
    counts, lines = _mined(encoder, task, relevant, count, share)
    return counts, list(lines)


def mine_to_file(options: argparse.Namespace, cfg: grad_cache.Config) -> None:
    encoder, task, _, relevant = start(options, cfg)
    counts, lines = _mined(encoder, task, relevant, options.mine, options.max_share)
    dist.destroy_process_group()
    if encoder.world.rank == 0:
        write_lines(options.output, lines)
    common.say(json.dumps(counts))


def main() -> None:
    mine_to_file(*read_flags(__doc__, mine=4, split="train"))


if __name__ == "__main__":
    main()
