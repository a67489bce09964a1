"""A tiny BEIR folder, and ways to run search.py and mine.py on it. Test files load its fixtures by importing them."""

import json
import random
import sys
from collections import Counter

import _ranking
import _reranking
import pytest
import pytrec_eval
import tiny
import torch
from launcher import ROOT, Ranks
from retrievers import sentence_model

import common

# So that a tiny corpus streams, and every rank gets some.
SMALL_BLOCKS = {"BLOCK": 16, "_SPAN": 3, "_ROWS": 8}
PRELUDE = f"import sys\nsys.path.append({str(ROOT / 'run')!r})\nimport _ranking\nvars(_ranking).update({SMALL_BLOCKS})"
PRELUDE += "\nimport _reranking\n_reranking.BLOCK = 5"
QUERIES = tiny.sentences(40, 1)


@pytest.fixture(scope="module")
def beir(assets, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("beir"), random.Random(0)
    sentence_model(assets / "bert", folder / "model", "mean", length=12, prompts={"query": "red "})
    texts = [*tiny.sentences(150, 0, 20), "", *tiny.sentences(9, 0, 20)]  # an empty document, and duplicates
    corpus = [{"_id": f"d-{n}", "title": [None, "", "a cat"][n % 3], "text": text} for n, text in enumerate(texts)]
    tiny.write_rows(folder / "corpus.jsonl", corpus)
    tiny.write_rows(folder / "queries.jsonl", [{"_id": n, "text": text} for n, text in enumerate(QUERIES)])
    grades = {str(n): {f"d-{d}": rng.randint(0, 3) for d in rng.sample(range(170), n % 9 + 1)} for n in range(35)}
    lines = [f"{query}\t{name}\t{grade}\r\n" for query in grades for name, grade in grades[query].items()]
    (folder / "qrels").mkdir()
    (folder / "qrels/test.tsv").write_text("\ufeffquery-id\tcorpus-id\tscore\r\n" + "".join(lines) + "\r\n")
    return folder, {row["_id"]: f"{row['title'] or ''} {row['text']}".strip() for row in corpus}, grades


def with_model(folder, flags):
    return ["--model_name_or_path", str(folder / "model"), "--precision", "fp32", *map(str, flags)]


@pytest.fixture
def run_script(beir, monkeypatch, capsys):
    """Runs a script in this process, on the CPU, and gives the lines that it printed."""
    monkeypatch.setattr(common, "pick_device", lambda: torch.device("cpu"))
    for name, value in SMALL_BLOCKS.items():
        monkeypatch.setattr(_ranking, name, value)
    monkeypatch.setattr(_reranking, "BLOCK", 5)

    def call(script, *flags):
        monkeypatch.setattr(sys, "argv", ["script", *with_model(beir[0], flags)])
        capsys.readouterr()
        script.main()
        return capsys.readouterr().out.splitlines()

    yield call
    common.leave_ranks()  # after a refusal


def on_ranks(script, ranks, folder, *flags):
    return Ranks(f"run/{script}.py", with_model(folder, flags), ranks, PRELUDE).succeeds().out.splitlines()


def similarities(model, queries, documents):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(model), device="cpu")
    return model.similarity(model.encode_query(queries), model.encode_document(documents))


def read_run(path):
    return pytrec_eval.parse_run(path.read_text().splitlines())


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def small_task(folder, corpus, queries, judgments):
    tiny.write_rows(folder / "corpus.jsonl", [{"_id": name, "text": text} for name, text in corpus.items()])
    tiny.write_rows(folder / "queries.jsonl", [{"_id": name, "text": text} for name, text in queries.items()])
    (folder / "qrels").mkdir()
    (folder / "qrels/test.tsv").write_text(judgments)
    return folder


@pytest.fixture
def embedded(monkeypatch):
    """How often each text was embedded, by its kind."""
    counts, embed = Counter(), _ranking.Encoder.embed

    def counting(self, texts, kind):
        counts.update((text, kind) for text in texts)
        return embed(self, texts, kind)

    monkeypatch.setattr(_ranking.Encoder, "embed", counting)
    return counts
