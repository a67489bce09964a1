"""Score a retriever by searching a whole corpus: a BEIR split, or the passages of a file of pairs.

    python run/search.py --model_name_or_path M --beir DIR --split test [--output run.trec]
    python run/search.py --model_name_or_path M --valid_data pairs.jsonl

The search is exact, and gives the same result on any number of ranks. The last line printed is JSON.
"""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import compress
from pathlib import Path

import torch

if __package__:  # installed
    from . import _output, _ranking, _tasks
else:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    import _output  # type: ignore[no-redef]
    import _ranking  # type: ignore[no-redef]
    import _tasks  # type: ignore[no-redef]

import common
import grad_cache

_DEPTH = 100  # documents in a query's ranking


class _Rankings:
    """Each judged query's best documents. They are kept as tensors, and get their ids one query at a time."""

    def __init__(self, encoder: _ranking.Encoder, task: _tasks.Task) -> None:
        self.task = task
        self.rows = {text: row for row, text in enumerate(dict.fromkeys(task.queries.values()))}
        queries = encoder.vectors(list(self.rows), "query")
        numbers, is_first = _ranking.distinct(text for _, text in task.corpus())
        size = int(is_first.sum())
        blocks = encoder.blocks(compress((text for _, text in task.corpus()), is_first), "document", size)
        scores, hits, _ = _ranking.nearest(
            queries, blocks, min(size, _DEPTH + 1)
        )  # one more, for the query's own document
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
            if _tasks.is_left_out(self.task, query):
                scores.pop(query, None)
            top = list(scores.items())[:_DEPTH]
            yield query, dict(sorted(top, key=lambda hit: (hit[1], hit[0]), reverse=True))  # trec_eval's order of ties


def _mean_metrics(rankings: _Rankings, task: _tasks.Task) -> dict[str, float]:
    sums = Counter[str]()
    for query, scores in rankings:
        relevant = {name: grade for name, grade in task.grades[query].items() if grade > 0}
        found = [relevant.get(name, 0) for name in scores]
        sums.update(grad_cache.ranking_metrics(found, list(relevant.values()), [_DEPTH]))
    return {name: sums[name] / len(task.queries) for name in ("ndcg@10", "mrr@10", "recall@100")}


def _trec_lines(rankings: Iterable[tuple[str, dict[str, float]]]) -> Iterator[str]:
    for query, scores in rankings:
        for rank, (name, score) in enumerate(scores.items(), 1):
            words = [query, "Q0", name, str(rank), repr(score), "search"]
            yield "\t".join("_".join(word.split()) for word in words)  # in a TREC run, a space ends an id


def main() -> None:
    parser = _tasks.flag_parser(__doc__, split="test")
    parser.add_argument("--output", type=Path, help="a new file for each query's top 100, as a TREC run")
    options, cfg = _tasks.parse_flags(parser)
    common.require(options.beir or not options.output, "--output: a TREC run needs the ids of --beir")
    writes = options.output and int(os.getenv("RANK", 0)) == 0
    if writes:
        _output.require_new(options.output, is_json=False)
    task = _tasks.read_task(options, cfg)
    _tasks.survey(task)
    rankings = _Rankings(_ranking.Encoder(cfg), task)
    common.leave_ranks()
    if writes:
        _output.write_lines(options.output, _trec_lines(rankings))
        common.say("--output is a TREC run: query, Q0, document, rank, score and name, between tabs")
    common.say(json.dumps(_mean_metrics(rankings, task)))


if __name__ == "__main__":
    main()
