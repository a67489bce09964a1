"""Search a whole corpus with a retriever: score it on a BEIR split, or mine hard negatives for grad_cache.py.

    python run/search.py --model_name_or_path M --beir DIR --split test [--output run.trec]
    python run/search.py --model_name_or_path M --beir DIR --split train --mine 4 --output mined.jsonl
    python run/search.py --model_name_or_path M --train_data pairs.jsonl --mine 4 --output mined.jsonl

The search is exact. The corpus streams past the queries in blocks, and each query keeps its best few, so memory does
not grow with it. Under torchrun the ranks take whole blocks in turn, which leaves the result the same.
"""

import argparse
import json
import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common
import grad_cache
from common import World, require

BLOCK = 1024  # texts embedded, and queries scored, at a time
TRAINER_FLAGS = (
    *("model_name_or_path", "pooling", "query_prefix", "document_prefix", "q_len", "d_len"),
    *("chunk_sizes", "precision", "train_data", "fields", "encoding"),
)


class Hit(NamedTuple):
    name: str
    text: str
    score: float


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


def read_beir(folder: Path, split: str, encoding: str) -> Task:
    paths = [str(folder / name) for name in ("corpus.jsonl", "queries.jsonl", f"qrels/{split}.tsv")]
    corpus, queries, judgments = common.data_files(paths, "--beir")
    grades: dict[str, dict[str, int]] = defaultdict(dict)
    for where, cells in common.table_cells(judgments, encoding):
        cells = [cell.strip() for cell in cells if cell.strip()]
        if len(cells) == 3 and re.fullmatch(r"-?\d{1,9}(\.0*)?", cells[2]):
            query, document, grade = cells[0], cells[1], int(float(cells[2]))
            require(grades[query].setdefault(document, grade) == grade, f"{where}: this pair has another score above")
        else:
            is_header = len(cells) == 3 and cells[0].lower().startswith("q") and cells[2].isalpha()
            require(not cells or is_header, f"{where}: needs query-id, corpus-id and a whole score, between tabs")
    texts = by_id(beir_texts(queries, encoding), grades, "query")
    lacking = [name for name in grades if name not in texts]
    require(grades and not lacking, f"{judgments}: judges no query, or ones that {queries} lacks: {lacking[:3]}")
    return Task(lambda: beir_texts(corpus, encoding), texts, grades)


def read_pairs(cfg: grad_cache.Config) -> Task:
    """Training files as a task: all their passages are the corpus, and a text is its own id."""
    passages: dict[str, str] = {}
    grades: dict[str, dict[str, int]] = defaultdict(dict)
    for query, positives, negatives in grad_cache.training_texts(cfg):
        passages.update((text, text) for text in positives + negatives)
        grades[query].update(dict.fromkeys(positives, 1))
    require(grades, "--train_data holds no rows")
    return Task(lambda: iter(passages.items()), {query: query for query in grades}, grades)


class Encoder:
    def __init__(self, cfg: grad_cache.Config, config: Any, tokenizer: Any, world: World) -> None:
        self.world, model = world, grad_cache.build_model(cfg, config, world).eval()
        self.embed = lambda texts, kind: grad_cache.embed_texts(model, tokenizer, texts, kind, cfg, world)

    def blocks(self, texts: Iterable[str], kind: str, total: int) -> Iterator[tuple[int, Tensor]]:
        """This rank's blocks: where each starts, and its vectors."""
        with common.progress(f"{kind} vectors", " texts", total, disable=self.world.rank > 0) as bar:
            for number, block in enumerate(common.batched(texts, BLOCK)):
                if number % self.world.size == self.world.rank:
                    yield number * BLOCK, self.embed(block, kind)
                bar.update(len(block))

    def vectors(self, texts: list[str], kind: str) -> Tensor:
        """Of all `texts`, on every rank."""
        table = self.embed(texts[:1], kind).repeat(len(texts), 1).zero_()
        for start, vectors in self.blocks(texts, kind, len(texts)):
            table[start : start + len(vectors)] = vectors
        dist.all_reduce(table)
        return table


def best(scores: Tensor, places: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each row's k highest scores, and their places in the corpus. Of equal scores the earlier place wins."""
    places, order = places.sort(dim=1)
    scores, order = scores.gather(1, order).sort(dim=1, descending=True, stable=True)
    return scores[:, :k], places.gather(1, order[:, :k])


def search(encoder: Encoder, task: Task, size: int, queries: Tensor, ceilings: Tensor, k: int) -> list[list[Hit]]:
    """Each query's best k of the corpus's `size` documents, leaving out those that score above its ceiling."""
    scores = queries.new_full((len(queries), k), -math.inf)
    places = torch.zeros_like(scores, dtype=torch.int64)
    for start, vectors in encoder.blocks((text for _, text in task.corpus()), "document", size):
        for rows in (slice(first, first + BLOCK) for first in range(0, len(queries), BLOCK)):
            new = queries[rows] @ vectors.T
            new.masked_fill_(new > ceilings[rows, None], -math.inf)
            new_places = torch.arange(start, start + len(vectors), device=new.device).expand_as(new)
            both = torch.cat([scores[rows], new], dim=1), torch.cat([places[rows], new_places], dim=1)
            scores[rows], places[rows] = best(*both, k)
    of_ranks = [[torch.empty_like(mine) for _ in range(encoder.world.size)] for mine in (scores, places)]
    dist.all_gather(of_ranks[0], scores)
    dist.all_gather(of_ranks[1], places)
    scores, places = best(torch.cat(of_ranks[0], dim=1), torch.cat(of_ranks[1], dim=1), k)
    wanted = set(places.unique().tolist())
    documents = {place: document for place, document in enumerate(task.corpus()) if place in wanted}
    hits = (zip(*row, strict=True) for row in zip(scores.tolist(), places.tolist(), strict=True))
    return [[Hit(*documents[place], score) for score, place in row if score > -math.inf] for row in hits]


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


def score(encoder: Encoder, task: Task, size: int) -> tuple[dict[str, Any], list[str]]:
    """The mean measures, and the lines of a TREC run."""
    queries = encoder.vectors(list(task.queries.values()), "query")
    found = search(encoder, task, size, queries, queries.new_full((len(queries),), math.inf), 100)
    rows, lines = [], []
    for query, hits in zip(task.queries, found, strict=True):
        scores = {hit.name: hit.score for hit in reversed(hits)}  # an id that stands twice counts once
        ranking = sorted(scores, key=lambda name: (scores[name], name), reverse=True)  # trec_eval's order of ties
        rows.append(measures(ranking, task.grades[query]))
        for rank, name in enumerate(ranking, 1):
            words = [query, "Q0", name, str(rank), repr(scores[name]), "search"]
            lines.append("\t".join("_".join(word.split()) for word in words))  # in a TREC run, a space ends an id
    return {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}, lines


def mine(
    encoder: Encoder, task: Task, size: int, relevant: dict[str, str], count: int, share: float
) -> tuple[dict[str, Any], list[str]]:
    """A training row for each query, with `count` negatives that score at most `share` of its weakest positive."""
    answers: dict[str, dict[str, None]] = defaultdict(dict)  # by text, since two ids may stand for one query
    for name, query in task.queries.items():
        for document in (document for document, grade in task.grades[name].items() if grade > 0):
            if query and relevant.get(document):
                answers[query][relevant[document]] = None
    require(answers, "no query has a relevant document with a text, so there is nothing to mine for")
    place = {text: index for index, text in enumerate(dict.fromkeys(relevant.values()))}
    queries, positives = encoder.vectors(list(answers), "query"), encoder.vectors(list(place), "document")
    rows = zip(queries, answers.values(), strict=True)
    weakest = torch.stack([(positives[[place[text] for text in texts]] @ query).min() for query, texts in rows])
    ceilings = weakest - (1 - share) * weakest.abs()  # share * weakest, and below it for a negative score too
    if share == 0:
        ceilings.fill_(math.inf)
    k = 2 * count + 20 + max(map(len, answers.values()))  # room for the positives and for duplicates
    lines, short = [], 0
    for query, hits in zip(answers, search(encoder, task, size, queries, ceilings, k), strict=True):
        seen, negatives = {"", *map(plain, answers[query])}, []
        for hit in hits:
            if plain(hit.text) not in seen:
                seen.add(plain(hit.text))
                negatives.append(hit.text)
        short += len(negatives) < count
        lines.append(json.dumps({"query": query, "positive": list(answers[query]), "negative": negatives[:count]}))
    return {"rows": len(lines), "rows_with_fewer_negatives": short}, lines


def plain(text: str) -> str:
    """Texts that differ only in case or white space are duplicates."""
    return " ".join(text.casefold().split())


def parse_flags() -> tuple[argparse.Namespace, grad_cache.Config]:
    epilog = "flags of grad_cache.py, by default as the model says:\n  --" + "\n  --".join(TRAINER_FLAGS)
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, formatter_class=style, allow_abbrev=False)
    parser.error = common.fail  # type: ignore[method-assign]
    parser.add_argument("--beir", type=Path, help="a folder with corpus.jsonl, queries.jsonl and qrels/SPLIT.tsv")
    parser.add_argument("--split", default="test")
    parser.add_argument("--mine", type=int, metavar="N", help="write training rows with N hard negatives each")
    parser.add_argument("--max_share", type=float, default=0.95, help="of a positive's score for a negative; 0: any")
    parser.add_argument("--output", type=Path, help="a new file, for the mined rows or else a TREC run")
    options, rest = parser.parse_known_args()
    cfg = common.parse_flags(grad_cache.Config, "", rest)
    require(set(cfg.given) <= set(TRAINER_FLAGS), f"only training takes {sorted(set(cfg.given) - set(TRAINER_FLAGS))}")
    require("model_name_or_path" in cfg.given, "name the retriever with --model_name_or_path")
    require(bool(options.beir) != bool(cfg.train_data), "give either --beir or --train_data")
    require(
        options.mine is None or (0 < options.mine <= 1000 and options.output), "--mine takes 1 to 1,000, and --output"
    )
    require(0 <= options.max_share <= 1, "--max_share must be from 0 to 1")
    require(cfg.train_data or not cfg.fields, "--fields is for --train_data; BEIR's fields are _id, title and text")
    if options.output:
        require(options.mine or options.beir, "--output: a TREC run needs the ids of --beir")
        is_new = options.output.parent.is_dir() and not options.output.exists()
        require(is_new, f"--output {options.output} must be a new file in a folder that exists")
        require(common.suffix(options.output) == options.output.suffix.lower(), "--output cannot be compressed")
    return options, cfg


def main() -> None:
    options, cfg = parse_flags()
    config, tokenizer = grad_cache.adopt_model(cfg, full_length=True)
    task = read_beir(options.beir, options.split, cfg.encoding) if options.beir else read_pairs(cfg)
    wanted = {name for grades in task.grades.values() for name, grade in grades.items() if grade > 0}
    relevant = by_id(task.corpus(), wanted, "document")  # this pass also refuses a bad line before any work is done
    require(relevant, "no relevant document is in the corpus; check the ids of the judgments")
    size, empty = sum(1 for _ in task.corpus()), sum(not text for text in task.queries.values())
    common.say(f"{len(task.queries):,} judged queries, {empty:,} of them empty")
    common.say(f"{size:,} documents; {len(wanted) - len(relevant):,} relevant ones are not among them")

    torch.backends.cuda.enable_cudnn_sdp(False)  # it stalls to make a plan for each new shape
    encoder = Encoder(cfg, config, tokenizer, common.join_ranks(cfg, tf32=False))
    if options.mine:
        result, lines = mine(encoder, task, size, relevant, options.mine, options.max_share)
    else:
        result, lines = score(encoder, task, size)
    if options.output and encoder.world.rank == 0:
        with common.or_fail(OSError, f"--output {options.output}"), options.output.open("w", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)
    common.say(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
