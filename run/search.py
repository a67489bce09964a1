"""Score a retriever by searching a whole corpus: a BEIR split, or the passages of a file of pairs.

    python run/search.py --model_name_or_path M --beir DIR --split test [--output run.trec]
    python run/search.py --model_name_or_path M --valid_data pairs.jsonl

The search is exact, and gives the same result on any number of ranks. The last line printed is JSON.
With --mine N, it does what mine.py does.
"""

import argparse
import json
import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parent))
from _output import write_lines
from _ranking import BLOCK, Encoder, best, distinct, nearest
from _retriever import TRAINER_FLAGS, read_flags, start
from _tasks import Task, beir_texts, by_id, is_left_out, read_beir, read_pairs
from mine import mine, mine_to_file, plain

import common
import grad_cache

__all__ = ["BLOCK", "TRAINER_FLAGS", "Encoder", "Hit", "Task", "beir_texts", "best", "by_id", "main", "measures"]
__all__ += ["mine", "parse_flags", "plain", "read_beir", "read_pairs", "score", "search"]

_DEPTH = 100  # documents in a query's ranking


class _Rankings:
    """Each judged query's best documents. They are kept as tensors, and get their ids one query at a time."""

    def __init__(self, encoder: Encoder, task: Task) -> None:
        self.task = task
        self.rows = {text: row for row, text in enumerate(dict.fromkeys(task.queries.values()))}
        queries = encoder.vectors(list(self.rows), "query")
        numbers, is_first = distinct(text for _, text in task.corpus())
        size = int(is_first.sum())
        blocks = encoder.blocks(compress((text for _, text in task.corpus()), is_first), "document", size)
        scores, hits = nearest(queries, blocks, min(size, _DEPTH + 1))  # one more, for the query's own document
        self.scores, self.hits = scores.cpu().numpy(), hits.cpu().numpy()

        is_hit = torch.zeros(size, dtype=torch.bool).index_fill_(0, hits.cpu().flatten(), True).numpy()
        self.names: list[tuple[str, ...]] = [()] * size  # the ids under which each text that was found stands
        for (name, _), number in zip(task.corpus(), numbers, strict=True):
            if is_hit[number] and len(self.names[number]) <= _DEPTH:
                self.names[number] += (name,)

    def __iter__(self) -> Iterator[tuple[str, dict[str, float]]]:
        """Each query's id, and its documents' scores by id, from the best down."""
        for query, text in self.task.queries.items():
            row, scores = self.rows[text], dict[str, float]()
            for number, score in zip(self.hits[row].tolist(), self.scores[row].tolist(), strict=True):
                for name in self.names[number]:
                    scores.setdefault(name, score)  # an id that stands twice counts once
            if is_left_out(self.task, query):
                scores.pop(query, None)
            top = list(scores.items())[:_DEPTH]
            yield query, dict(sorted(top, key=lambda hit: (hit[1], hit[0]), reverse=True))  # trec_eval's order of ties


def measures(ranking: list[str], grades: dict[str, int]) -> dict[str, float]:
    """As trec_eval has them: a document's gain is its grade, and it is relevant from grade 1 up."""

    def dcg(gains: list[int]) -> float:
        return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains[:10], 1))

    gains = [max(0, grades.get(name, 0)) for name in ranking]
    ideal = sorted((grade for grade in grades.values() if grade > 0), reverse=True)
    return {
        "ndcg@10": dcg(gains) / dcg(ideal) if ideal else 0.0,
        "mrr@10": next((1 / rank for rank, gain in enumerate(gains[:10], 1) if gain), 0.0),
        "recall@100": sum(gain > 0 for gain in gains[:100]) / max(1, len(ideal)),
    }


def _mean_measures(rankings: _Rankings, task: Task) -> dict[str, float]:
    sums = Counter[str]()
    for query, scores in rankings:
        sums.update(measures(list(scores), task.grades[query]))
    return {name: total / len(task.queries) for name, total in sums.items()}


def _trec_lines(rankings: Iterable[tuple[str, dict[str, float]]]) -> Iterator[str]:
    for query, scores in rankings:
        for rank, (name, score) in enumerate(scores.items(), 1):
            words = [query, "Q0", name, str(rank), repr(score), "search"]
            yield "\t".join("_".join(word.split()) for word in words)  # in a TREC run, a space ends an id


def parse_flags() -> tuple[argparse.Namespace, grad_cache.Config]:
    return read_flags(__doc__)


def main() -> None:
    options, cfg = parse_flags()
    if options.mine:
        return mine_to_file(options, cfg)
    encoder, task, _, _ = start(options, cfg)
    rankings = _Rankings(encoder, task)
    dist.destroy_process_group()
    if encoder.world.rank == 0:
        if options.output:
            write_lines(options.output, _trec_lines(rankings))
            common.say("--output is a TREC run: query, Q0, document, rank, score and name, between tabs")
        common.say(json.dumps(_mean_measures(rankings, task)))


# ---------------------------------------------------------------- For use from Python


class Hit(NamedTuple):
    name: str
    text: str
    score: float


def search(encoder: Encoder, task: Task, size: int, queries: Tensor, ceilings: Tensor, k: int) -> list[list[Hit]]:
    """Each query's best k of the corpus's `size` documents, leaving out those that score above its ceiling."""
    blocks = encoder.blocks((text for _, text in task.corpus()), "document", size)
    scores, places = nearest(queries, blocks, k, ceilings)
    wanted = set(places.unique().tolist())
    documents = {place: document for place, document in enumerate(task.corpus()) if place in wanted}
    hits = (zip(*row, strict=True) for row in zip(scores.tolist(), places.tolist(), strict=True))
    return [[Hit(*documents[place], score) for score, place in row if score > -math.inf] for row in hits]


def score(encoder: Encoder, task: Task, size: int) -> tuple[dict[str, Any], list[str]]:
    """The mean measures, and the lines of a TREC run."""
    rankings = _Rankings(encoder, task)
    return _mean_measures(rankings, task), list(_trec_lines(rankings))


if __name__ == "__main__":
    main()
