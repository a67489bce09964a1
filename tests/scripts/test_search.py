"""run/search.py and run/mine.py, against sentence-transformers' vectors and trec_eval's measures."""

import errno
import itertools
import json
import os
import random
import shutil
import sys
import tracemalloc
from collections import Counter

import _output
import _ranking
import mine
import pytest
import pytrec_eval
import search
import tiny
import torch
import torch.distributed as dist
from launcher import ROOT, Ranks
from test_models import retriever, sentence_model

import common
import grad_cache

# So that a tiny corpus streams, and every rank gets some.
SMALL_BLOCKS = {"BLOCK": 16, "_SPAN": 3, "_ROWS": 8}
PRELUDE = f"import sys\nsys.path.append({str(ROOT / 'run')!r})\nimport _ranking\nvars(_ranking).update({SMALL_BLOCKS})"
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
def run(beir, monkeypatch, capsys):
    """Runs a script in this process, on the CPU, and gives the lines that it printed."""
    monkeypatch.setattr(common, "pick_device", lambda: torch.device("cpu"))
    for name, value in SMALL_BLOCKS.items():
        monkeypatch.setattr(_ranking, name, value)

    def call(*flags, script=search):
        monkeypatch.setattr(sys, "argv", ["script", *with_model(beir[0], flags)])
        capsys.readouterr()
        script.main()
        return capsys.readouterr().out.splitlines()

    yield call
    if dist.is_initialized():  # after a refusal
        dist.destroy_process_group()


def on_ranks(ranks, folder, *flags):
    return Ranks("run/search.py", with_model(folder, flags), ranks, PRELUDE).succeeds().out.splitlines()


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


# ---------------------------------------------------------------- Scoring


def test_the_measures_are_trec_evals_and_the_search_is_exact_on_any_ranks(beir, run, tmp_path):
    folder, corpus, grades = beir
    out = run("--beir", folder, "--output", tmp_path / "1")
    assert on_ranks(3, folder, "--beir", folder, "--output", tmp_path / "3") == out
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


def test_of_equal_scores_the_earlier_place_wins():
    generator = torch.Generator().manual_seed(0)
    scores = torch.randint(30, (50, 40), generator=generator).float()
    places = torch.rand(50, 40, generator=generator).argsort()
    for k in (1, 7, 40, 50):
        for row, found in enumerate(search.best(scores, places, k)[1].tolist()):
            pairs = sorted(zip((-scores[row]).tolist(), places[row].tolist(), strict=True))
            assert found == [place for _, place in pairs[:k]]


def test_rows_without_ties_are_not_sorted(monkeypatch):
    sizes, in_order = [], _ranking._in_order
    monkeypatch.setattr(_ranking, "_in_order", lambda *given: sizes.append(given[0].numel()) or in_order(*given))
    scores = torch.randperm(4000).view(4, 1000).float()
    assert search.best(scores, torch.arange(1000).expand(4, -1), 9)[1].equal(scores.argsort(descending=True)[:, :9])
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
    run("--beir", tmp_path, "--mine", 9, "--max_share", 0, "--output", tmp_path / "mined")
    assert set(read_rows(tmp_path / "mined")[0]["negative"]) == {"the river", "a tree"}


def test_validation_pairs_are_scored(beir, run, tmp_path):
    passages = tiny.sentences(40, 3)
    rows = [{"query": query, "positive": passage} for query, passage in zip(QUERIES, passages, strict=True)]
    out = run("--valid_data", tiny.write_rows(tmp_path / "pairs.jsonl", rows))
    scores = similarities(beir[0] / "model", QUERIES, passages)
    ranks = (scores >= scores.diag()[:, None]).sum(dim=1)
    assert json.loads(out[-1])["mrr@10"] == pytest.approx(((ranks <= 10) / ranks).mean().item())


def test_the_functions_give_what_the_command_does(beir, run, monkeypatch, tmp_path):
    folder, corpus, _ = beir
    scored = run("--beir", folder, "--output", tmp_path / "run")
    mined = run("--beir", folder, "--mine", 2, "--output", tmp_path / "mined")
    monkeypatch.setattr(sys, "argv", ["script", *with_model(folder, ["--beir", folder])])
    options, cfg = search.parse_flags()
    encoder = search.Encoder(cfg, *grad_cache.adopt_model(cfg, full_length=True), common.join_ranks(cfg))
    task, size = search.read_beir(options.beir, options.split, cfg.encoding), len(corpus)
    assert search.score(encoder, task, size) == (json.loads(scored[-1]), (tmp_path / "run").read_text().splitlines())
    expected = json.loads(mined[-1]), (tmp_path / "mined").read_text().splitlines()
    assert search.mine(encoder, task, size, search.by_id(task.corpus(), corpus, "document"), 2, 0.95) == expected
    (hits,) = search.search(encoder, task, size, encoder.vectors(QUERIES[:1], "query"), torch.tensor([2.0]), 3)
    assert [hit.score for hit in hits] == pytest.approx(list(read_run(tmp_path / "run")["0"].values())[:3])


# ---------------------------------------------------------------- Mining


@pytest.mark.parametrize("share", [0.95, 0])
def test_mined_negatives_are_the_hardest_that_are_allowed(share, beir, run, tmp_path):
    folder, corpus, _ = beir
    flags = ["--beir", folder, "--mine", 3, "--max_share", share, "--output"]
    run(*flags, tmp_path / "1")
    rows, texts = read_rows(tmp_path / "1"), sorted(set(corpus.values()) - {""})
    assert len(rows) > 25 and any(len(row["negative"]) == 3 for row in rows)
    table = similarities(folder / "model", [row["query"] for row in rows], texts).tolist()
    for row, scores in zip(rows, table, strict=True):
        score = dict(zip(texts, scores, strict=True))
        ceiling = share * min(score[text] for text in row["positive"]) or 2
        allowed = sorted(score[text] for text in texts if text not in row["positive"] and score[text] <= ceiling)
        assert row["negative_scores"] == pytest.approx(allowed[::-1][:3], abs=1e-5)
        for kind in ("positive", "negative"):
            assert row[f"{kind}_scores"] == pytest.approx([score[text] for text in row[kind]], abs=1e-5)
        assert len({*row["negative"], *row["positive"]}) == len(row["negative"] + row["positive"])
    if not share:
        on_ranks(2, folder, *flags, tmp_path / "2")
        assert (tmp_path / "1").read_text() == (tmp_path / "2").read_text()


@pytest.mark.parametrize("flags", [[], ["--mine", 3]])
def test_each_text_is_embedded_once(flags, beir, run, monkeypatch, tmp_path):
    embedded, embed_texts = Counter(), grad_cache.embed_texts

    def counting(model, tokenizer, texts, kind, *arguments, **options):
        embedded.update((text, kind) for text in texts)
        return embed_texts(model, tokenizer, texts, kind, *arguments, **options)

    monkeypatch.setattr(grad_cache, "embed_texts", counting)
    run("--beir", beir[0], *flags, "--output", tmp_path / "a")
    assert len(embedded) > 170 and set(embedded.values()) == {1}


def test_a_query_with_many_positives_does_not_deepen_the_search(run, monkeypatch, tmp_path):
    depths = []
    monkeypatch.setattr(mine, "nearest", lambda *given: depths.append(given[2]) or _ranking.nearest(*given))
    rows = [{"query": "cat", "positive": tiny.sentences(60, 0)}, {"query": "dog", "positive": ["a tree", "fish"]}]
    path = tiny.write_rows(tmp_path / "a.jsonl", rows)
    run("--train_data", path, "--max_share", 0, "--output", tmp_path / "mined", script=mine)
    assert depths == [4] and set(read_rows(tmp_path / "mined")[0]["negative"]) == {"a tree", "fish"}


def test_rows_mined_from_a_training_file_train(run, assets, tmp_path):
    rows = [{"q": "cat", "p": "a red cat"}, {"q": "dog", "p": "A  red cat"}, {"q": "cat", "p": "a tree"}]
    path = tiny.write_rows(tmp_path / "a.jsonl", [*rows, {"q": "fish", "p": "the river"}])
    flags = ["--train_data", path, "--fields", "query=q", "positive=p", "--mine", 2, "--max_share", 0]
    out = run(*flags, "--output", tmp_path / "mined.jsonl")
    assert json.loads(out[-1]) == {"rows": 3, "rows_with_fewer_negatives": 1}
    cfg = grad_cache.Config(train_data=[str(tmp_path / "mined.jsonl")])
    assert list(grad_cache.training_texts(cfg))[0] == ("cat", ["a red cat", "a tree"], ["the river"])
    tiny.Job("grad_cache", assets, valid=False).run(tmp_path / "run", "--max_steps 1 --train_data", *cfg.train_data)


# ---------------------------------------------------------------- Files and flags


def judged(folder, text):
    return search.read_beir(small_task(folder, {"7": "a"}, {"q0": "b", "2": "c"}, text), "test", "utf-8").grades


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
        ("--mine 2", "--output"),
        ("--mine 2 --output m.csv", ".jsonl"),
        ("--mine 2 --output m.tsv", ".jsonl"),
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


def test_a_write_that_fails_leaves_nothing(refusal, tmp_path):
    def lines():
        yield from ["a line"] * 9999
        raise OSError(errno.ENOSPC, "No space left on device")

    assert "No space" in refusal(_output.write_lines, tmp_path / "a", lines())
    assert not list(tmp_path.iterdir())
