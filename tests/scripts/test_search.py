"""run/search.py, against sentence-transformers' vectors and trec_eval's measures."""

import itertools
import json
import os
import random
import shutil
import tracemalloc
from functools import partial

import _ranking
import _tasks
import pytest
import pytrec_eval
import search
import searching
import tiny
import torch
from retrievers import retriever, sentence_model
from searching import QUERIES, on_ranks, read_run, similarities, small_task

import grad_cache
from trainer_io import disk

beir, run_script, embedded = searching.beir, searching.run_script, searching.embedded


@pytest.fixture
def run(run_script):
    return partial(run_script, search)


def test_the_measures_are_trec_evals_and_the_search_is_exact_on_any_ranks(beir, run, tmp_path):
    folder, corpus, grades = beir
    out = run("--beir", folder, "--output", tmp_path / "1")
    assert on_ranks("search", 3, folder, "--beir", folder, "--output", tmp_path / "3") == out
    assert (tmp_path / "1").read_text() == (tmp_path / "3").read_text()
    found = read_run(tmp_path / "1")
    expected = similarities(folder / "model", QUERIES[:35], list(corpus.values())).topk(100).values
    torch.testing.assert_close(torch.tensor([list(found[query].values()) for query in grades]), expected)
    top = {query: dict(list(found[query].items())[:10]) for query in found}
    names = {"ndcg@10": ("ndcg_cut_10", found), "mrr@10": ("recip_rank", top), "recall@100": ("recall_100", found)}
    for ours, (theirs, ranked) in names.items():
        rows = pytrec_eval.RelevanceEvaluator(grades, {theirs}).evaluate(ranked).values()
        assert 0 < json.loads(out[-1])[ours] == pytest.approx(sum(row[theirs] for row in rows) / 35)


@pytest.mark.parametrize(
    ("similarity", "normalize", "width"),
    [*itertools.product(["cosine", "dot", "euclidean"], [True, False], [None, 5]), ("manhattan", True, None)],
)
def test_the_ranking_is_sentence_transformers_or_is_refused(
    similarity, normalize, width, assets, run, refusal, tmp_path
):
    rng = random.Random(f"{similarity} {normalize} {width}")  # the other settings vary along
    options = {"similarity_fn_name": similarity, "truncate_dim": width, "length": rng.choice([8, 40])}
    options["prompts"] = rng.choice([None, {"query": "red "}, {"query": "red ", "document": "blue "}])
    pooling, dense = rng.choice(["mean", "cls", "lasttoken"]), rng.choice([(), (8,)])
    model = sentence_model(assets / "bert", tmp_path / "model", pooling, dense, normalize, **options)
    retriever(assets).run(tmp_path / "copy", "--max_steps 0 --model_name_or_path", model)
    exported, source = (similarities(folder, QUERIES[:2], QUERIES) for folder in (tmp_path / "copy/final", model))
    assert exported.equal(source)
    corpus = {f"d{n}": text for n, text in enumerate(tiny.sentences(20, 2))}
    small_task(tmp_path, corpus, {"q0": QUERIES[0], "q1": QUERIES[1]}, "q0\td0\t1\nq1\td1\t1\n")
    flags = ["--model_name_or_path", model, "--beir", tmp_path, "--output", tmp_path / "run"]
    is_as_cosine = (similarity, normalize, width) == ("euclidean", True, None)
    if similarity in ("euclidean", "manhattan") and not is_as_cosine:
        assert similarity in refusal(run, *flags)
        return
    run(*flags)
    expected = similarities(model, QUERIES[:2], list(corpus.values())).sort(descending=True)
    for found, scores, order in zip(read_run(tmp_path / "run").values(), *expected, strict=True):
        theirs = dict(zip((f"d{n}" for n in order.tolist()), scores.tolist(), strict=True))
        assert [theirs[name] for name in found] == pytest.approx(scores.tolist(), abs=1e-5)  # truncated texts may tie
        assert is_as_cosine or list(found.values()) == pytest.approx(scores.tolist(), abs=1e-5)


def test_of_equal_scores_the_lower_index_wins():
    generator = torch.Generator().manual_seed(0)
    scores = torch.randint(30, (50, 40), generator=generator).float()
    places = torch.rand(50, 40, generator=generator).argsort()
    for k in (1, 7, 40, 50):
        for row, found in enumerate(_ranking.best(scores, places, k)[1].tolist()):
            pairs = sorted(zip((-scores[row]).tolist(), places[row].tolist(), strict=True))
            assert found == [place for _, place in pairs[:k]]


def test_rows_without_ties_are_not_sorted(monkeypatch):
    sizes, in_order = [], _ranking._in_order
    monkeypatch.setattr(_ranking, "_in_order", lambda *given: sizes.append(given[0].numel()) or in_order(*given))
    scores = torch.randperm(4000).view(4, 1000).float()
    assert _ranking.best(scores, torch.arange(1000).expand(4, -1), 9)[1].equal(scores.argsort(descending=True)[:, :9])
    assert sum(sizes) == 0


def test_a_query_costs_few_python_objects(run, monkeypatch, tmp_path):
    """Its hits are in tensors, at 12 bytes each, which this does not see."""
    monkeypatch.setattr(_ranking.Encoder, "embed", lambda _, texts, kind: torch.randn(len(texts), 8))
    peaks = []
    for count in (20, 220):
        rows = [{"query": f"cat {n}", "positive": f"dog {n}", "negative": f"fish {n}"} for n in range(count)]
        path = tiny.write_rows(tmp_path / "a.jsonl", [*rows, {"query": "a", "pos": "b", "neg": tiny.sentences(99, 0)}])
        tracemalloc.start()
        run("--train_data", path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (peaks[1] - peaks[0]) / 200 < 3000


def test_a_query_does_not_find_its_own_id_unless_that_is_relevant(run, tmp_path):
    corpus = {"a": "a red cat", "b": "the river", "c": "blue fish", "d": "a tree"}
    small_task(tmp_path, corpus, {"a": "a red cat", "b": "the river"}, "a\tc\t1\nb\tb\t1\n")
    assert "1 queries have the id of a document" in "".join(run("--beir", tmp_path, "--output", tmp_path / "run"))
    found = read_run(tmp_path / "run")
    assert set(found["a"]) == {"b", "c", "d"} and set(found["b"]) == set(corpus)


def test_validation_pairs_are_scored(beir, run, tmp_path):
    passages = tiny.sentences(40, 3)
    rows = [{"query": query, "positive": passage} for query, passage in zip(QUERIES, passages, strict=True)]
    out = run("--valid_data", tiny.write_rows(tmp_path / "pairs.jsonl", rows))
    scores = similarities(beir[0] / "model", QUERIES, passages)
    ranks = (scores >= scores.diag()[:, None]).sum(dim=1)
    assert json.loads(out[-1])["mrr@10"] == pytest.approx(((ranks <= 10) / ranks).mean().item())


def test_each_text_is_embedded_once(beir, run, embedded, tmp_path):
    run("--beir", beir[0], "--split", "test", "--output", tmp_path / "a")
    assert len(embedded) > 170 and set(embedded.values()) == {1}


def test_a_cross_encoder_is_refused(beir, run, assets, refusal, tmp_path):
    model = shutil.copytree(assets / "bert", tmp_path / "model")
    disk.update_json(model / "config.json", {"architectures": ["BertForSequenceClassification"]})
    flags = ["--beir", beir[0], "--split", "test", "--output", tmp_path / "a", "--model_name_or_path", model]
    assert "cross-encoder" in refusal(run, *flags)


def judged(folder, text):
    return _tasks.read_beir(small_task(folder, {"7": "a"}, {"q0": "b", "2": "c"}, text), "test", "utf-8").grades


@pytest.mark.parametrize(
    "text",
    [
        "q0\t1001\t2\n2\t7\t0\n",
        "q0\t0\t1001\t2.000e+00\n2\t0\t7\t0\n",
        "q0 Q0 1001 2\n2  Q0 7 0.0\n",
        "corpus-id\tscore\tquery-id\n1001\t2\tq0\n7\t0\t2\n",
        "Doc_ID\tQID\tnote\tRelevance\n1001\tq0\tx\t2\n7\t2\ty\t0\n",
        "query\tanswer\tverdict\nq0\t1001\t2\nquery\tanswer\tverdict\n2\t7\t0\n",
    ],
)
def test_judgments_are_read(text, tmp_path):
    assert judged(tmp_path, text) == {"q0": {"1001": 2}, "2": {"7": 0}}


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("q0\t1001\tNaN\n2\t7\t1\n", 1),
        ("qa\tdb\tNaN\n2\t7\t1\n", 1),
        ("2\t7\t1\nq0\t1001\tyes\n", 2),
        ("2\t7\t1\nq0\t1001\t0.5\n", 2),
        ("q0\t1001\t2\t1\n", 1),  # a fourth column that is not TREC's
        ("2\t0\t7\t1\nq0\t0\t\t1\n", 2),
        ("query\tscore\tanswer\n2\t1\t7\n", 1),
        ("2\t7\t1\n2\t7\t0\n", 2),
    ],
)
def test_a_bad_judgment_is_refused_by_line(text, line, refusal, tmp_path):
    assert f"test.tsv:{line}:" in refusal(judged, tmp_path, text)


def test_an_id_with_two_texts_is_refused(beir, run, refusal, tmp_path):
    folder = shutil.copytree(beir[0], tmp_path / "copy")
    with (folder / "queries.jsonl").open("a") as file:
        file.write('{"_id": 0, "text": "b"}')
    assert "two texts" in refusal(run, "--beir", folder)


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        ("--split dev", "dev.tsv"),
        ("--lr 1", "lr"),
        ("--mine 2 --output m.jsonl", "run/mine.py"),
        ("--output run.gz", "compressed"),
        ("--output taken", "new file"),
        ("--output taken/run", "folder"),
    ],
)
def test_bad_flags_are_refused_before_the_model_loads(flags, word, beir, run, refusal, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(grad_cache, "build_model")
    (tmp_path / "taken").touch()
    assert word in refusal(run, "--beir", beir[0], *flags.split())


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_read_only_folder_is_refused_at_once(beir, run, refusal, monkeypatch, tmp_path):
    monkeypatch.delattr(grad_cache, "build_model")
    (tmp_path / "locked").mkdir(0o555)
    assert "Permission denied" in refusal(run, "--beir", beir[0], "--output", tmp_path / "locked/run")
