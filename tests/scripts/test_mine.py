"""run/mine.py, against sentence-transformers' vectors."""

import json
import shutil
import statistics
from functools import partial

import _ranking
import mine
import pytest
import searching
import tiny
import torch
import transformers as hf
from searching import on_ranks, read_rows, similarities, small_task

import grad_cache
from trainer_io import disk

beir, run_script, embedded = searching.beir, searching.run_script, searching.embedded


@pytest.fixture
def run(run_script):
    return partial(run_script, mine)


@pytest.mark.parametrize("share", [0.95, 0])
def test_mined_negatives_are_the_hardest_that_are_allowed(share, beir, run, tmp_path):
    folder, corpus, _ = beir
    flags = ["--beir", folder, "--split", "test", "--mine", 3, "--max_share", share, "--output"]
    out, ranks = run(*flags, tmp_path / "1"), []
    rows, texts = read_rows(tmp_path / "1"), sorted(set(corpus.values()) - {""})
    assert len(rows) > 25 and any(len(row["negative"]) == 3 for row in rows)
    table = similarities(folder / "model", [row["query"] for row in rows], texts).tolist()
    for row, scores in zip(rows, table, strict=True):
        score = dict(zip(texts, scores, strict=True))
        ceiling = share * statistics.mean(score[text] for text in row["positive"]) or 2
        allowed = sorted(score[text] for text in texts if text not in row["positive"] and score[text] <= ceiling)
        assert row["negative_scores"] == pytest.approx(allowed[::-1][:3], abs=1e-5)
        others = [score[text] for text in texts if text not in row["positive"]]
        ranks += [sum(other >= score[text] for other in others) for text in row["negative"]]
        for kind in ("positive", "negative"):
            assert row[f"{kind}_scores"] == pytest.approx([score[text] for text in row[kind]], abs=1e-5)
        assert len({*row["negative"], *row["positive"]}) == len(row["negative"] + row["positive"])
    assert json.loads(out[-1])["median_negative_rank"] == statistics.median_low(ranks)
    assert on_ranks("mine", 2, folder, *flags, tmp_path / "2")[-1] == out[-1]
    assert (tmp_path / "1").read_text() == (tmp_path / "2").read_text()


def cross_encoder(assets, folder, labels=1):
    torch.manual_seed(0)
    hf.BertForSequenceClassification.from_pretrained(assets / "bert", num_labels=labels).save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(assets / "bert", model_max_length=24).save_pretrained(folder)
    return folder


def test_a_reranker_keeps_the_hardest_negatives_that_it_rates_below_the_positives(beir, run, assets, tmp_path):
    from sentence_transformers import CrossEncoder

    folder, reranker = beir[0], cross_encoder(assets, tmp_path / "reranker")
    shared = ["--beir", folder, "--split", "test"]
    run(*shared, "--mine", 2 * mine.CANDIDATES, "--max_share", 0, "--output", tmp_path / "all")
    flags = [*shared, "--mine", 2, "--reranker", reranker, "--output"]
    out, ranks = run(*flags, tmp_path / "1"), []
    reference = partial(CrossEncoder(str(reranker), device="cpu").predict, activation_fn=torch.nn.Identity())
    for row, plain in zip(read_rows(tmp_path / "1"), read_rows(tmp_path / "all"), strict=True):
        positive, negative = (reference([(row["query"], t) for t in plain[kind]]) for kind in ("positive", "negative"))
        kept = [index for index, score in enumerate(negative) if score < positive.mean()][:2]
        assert row["negative"] == [plain["negative"][index] for index in kept]
        assert row["positive_scores"] + row["negative_scores"] == pytest.approx([*positive, *negative[kept]], abs=1e-5)
        ranks += [index + 1 for index in kept]
    assert max(ranks) > 4 and json.loads(out[-1])["median_negative_rank"] == statistics.median_low(ranks)
    assert on_ranks("mine", 2, folder, *flags, tmp_path / "2")[-1] == out[-1]
    assert (tmp_path / "1").read_text() == (tmp_path / "2").read_text()


def test_what_is_no_reranker_is_refused_before_the_search(beir, run, assets, refusal, monkeypatch, tmp_path):
    monkeypatch.delattr(_ranking.Encoder, "vectors")
    for model in (assets / "bert", cross_encoder(assets, tmp_path / "nli", labels=3), tmp_path / "none"):
        flags = ["--beir", beir[0], "--split", "test", "--output", tmp_path / "a", "--reranker", model]
        assert f"--reranker {model}" in refusal(run, *flags)


def test_a_query_with_many_positives_does_not_deepen_the_search(run, monkeypatch, tmp_path):
    depths, nearest = [], _ranking.nearest
    monkeypatch.setattr(_ranking, "nearest", lambda *given: depths.append(given[2]) or nearest(*given))
    rows = [{"query": "cat", "positive": tiny.sentences(60, 0)}, {"query": "dog", "positive": ["a tree", "fish"]}]
    path = tiny.write_rows(tmp_path / "a.jsonl", rows)
    run("--train_data", path, "--max_share", 0, "--output", tmp_path / "mined")
    assert depths == [4] and set(read_rows(tmp_path / "mined")[0]["negative"]) == {"a tree", "fish"}


def test_rows_mined_from_a_training_file_train(run, assets, tmp_path):
    rows = [{"q": "cat", "p": "a red cat"}, {"q": "dog", "p": "A  red cat"}, {"q": "cat", "p": "a tree"}]
    path = tiny.write_rows(tmp_path / "a.jsonl", [*rows, {"q": "fish", "p": "the river"}])
    flags = ["--train_data", path, "--fields", "query=q", "positive=p", "--mine", 2, "--max_share", 0]
    out = run(*flags, "--output", tmp_path / "mined.jsonl")
    assert json.loads(out[-1]) == {"rows": 3, "rows_with_fewer_negatives": 1, "median_negative_rank": 1}
    first = read_rows(tmp_path / "mined.jsonl")[0]
    assert (first["query"], first["positive"], first["negative"]) == ("cat", ["a red cat", "a tree"], ["the river"])
    tiny.Job("grad_cache", assets, valid=False).run(
        tmp_path / "run", "--max_steps 1 --train_data", tmp_path / "mined.jsonl"
    )


def test_each_text_is_embedded_once(beir, run, embedded, tmp_path):
    run("--beir", beir[0], "--split", "test", "--output", tmp_path / "a")
    assert len(embedded) > 170 and set(embedded.values()) == {1}


def test_a_cross_encoder_is_refused(beir, run, assets, refusal, tmp_path):
    model = shutil.copytree(assets / "bert", tmp_path / "model")
    disk.update_json(model / "config.json", {"architectures": ["BertForSequenceClassification"]})
    flags = ["--beir", beir[0], "--split", "test", "--output", tmp_path / "a", "--model_name_or_path", model]
    assert "cross-encoder" in refusal(run, *flags)


def test_the_document_with_a_querys_own_id_is_no_negative(run, tmp_path):
    corpus = {"a": "a red cat", "b": "the river", "c": "blue fish", "d": "a tree"}
    small_task(tmp_path, corpus, {"a": "a red cat", "b": "the river"}, "a\tc\t1\nb\tb\t1\n")
    run("--beir", tmp_path, "--split", "test", "--mine", 9, "--max_share", 0, "--output", tmp_path / "mined")
    assert set(read_rows(tmp_path / "mined")[0]["negative"]) == {"the river", "a tree"}


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        ("--output m.jsonl", "train.tsv"),  # and never the test split, unasked
        ("--split test", "--output"),
        ("--output m.csv", ".jsonl"),
        ("--output m.tsv", ".jsonl"),
        ("--output m.jsonl --mine 0", "--mine"),
        ("--output m.jsonl --max_share 2", "--max_share"),
    ],
)
def test_bad_flags_are_refused_before_the_model_loads(flags, word, beir, run, refusal, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(grad_cache, "build_model")
    assert word in refusal(run, "--beir", beir[0], *flags.split())
