"""How data is understood: columns and their roles, splits in folders, what is refused, and the start-up report."""

import bz2
import json
import lzma
import shutil
import textwrap

import pytest
import tiny
from test_files import JSONL, ROWS, digest, put  # noqa: F401
from test_t5_span import corpus
from tiny import Job
from transformers import AutoTokenizer

import common
import grad_cache


def pairs(assets, path, *fields):
    """The rows of a file as the retriever takes them: a query, its positives and its negatives."""
    tokenizer = AutoTokenizer.from_pretrained(assets / "bert")
    cfg = grad_cache.Config(cache_dir=str(path.parent / "cache"), fields=list(fields))
    data = grad_cache.load_data([str(path)], "--train_data", tokenizer, cfg)
    rows = [grad_cache.Row(data[index]) for index in range(len(data))]

    def texts(row, numbers):
        return [tokenizer.decode(row.text(number)[1][1:-1]) for number in numbers]

    return [(*texts(row, [0]), texts(row, row.positives), texts(row, row.negatives)) for row in rows]


def test_other_names_and_packings_of_rows_give_the_same_data(digest, tmp_path):  # noqa: F811
    import datasets
    import pyarrow

    table = datasets.Dataset.from_list(ROWS)
    variants = {
        "part.jsonl.00": JSONL,
        "x.jsonlines": "\ufeff" + JSONL,
        "x.jsonl.bz2": bz2.compress(JSONL.encode()),
        "x.json.XZ": lzma.compress(json.dumps(ROWS).encode()),
        "x.jsonl.zst": pyarrow.compress(JSONL.encode(), "zstd", asbytes=True),
        "x.csv": table.to_pandas().to_csv(lineterminator="\r\n"),
        "x.tsv": table.to_pandas().to_csv(sep="\t", index=False),
    }
    table.save_to_disk(tmp_path / "arrow")
    variants["x.arrow"] = next(tmp_path.glob("arrow/*.arrow")).read_bytes()
    clean = digest(put(tmp_path / "clean.jsonl", JSONL))
    for number, (name, content) in enumerate(variants.items()):
        path = put(tmp_path / str(number) / name, content)
        assert digest(path) == digest(path.parent) == clean, name


def test_a_file_that_is_something_else_is_refused_as_that(digest, tmp_path, refusal):  # noqa: F811
    archive = shutil.make_archive(tmp_path / "a", "zip", put(tmp_path / "in/a.jsonl", JSONL).parent)
    assert "unpack an archive" in refusal(digest, archive)


@pytest.mark.parametrize(
    ("names", "train", "valid"),
    [
        ("test-00000-of-00001.parquet train-00000-of-00001.parquet validation-00000-of-00001.parquet", [1], [2]),
        ("extra.txt latest.txt wiki.test.txt wiki.train.txt", [0, 1, 3], [2]),
        ("a.txt test_driven_development.txt", [0, 1], [0, 1]),  # with no training split, a name is only a name
        ("a.csv b.txt c.jsonl.bz2", [1], [1]),  # newer kinds do not change what a folder meant
        ("LICENSE.txt dataset_infos.json devset.csv trainset.csv", [3], [2]),
        ("index.csv license_texts.txt", [1], [1]),
        ("training_data_test.txt training_data_train.txt training_data_val.txt", [1], [2]),
        ("extra.txt input.txt train.bin val.bin", [0, 2], [3]),
        ("input.txt train.txt val.txt", [0, 1], [2]),
    ],
)
def test_the_splits_of_a_folder(names, train, valid, tmp_path, capsys):
    files = [put(tmp_path / name, "a") for name in names.split()]
    assert common.data_files([tmp_path], "--train_data", (".txt", ".bin")) == [files[number] for number in train]
    out = capsys.readouterr().out.partition("seems to be for evaluation")[0]
    assert all((file.name in out) != (number in train) for number, file in enumerate(files))
    assert common.data_files([tmp_path], "--valid_data", (".txt", ".bin")) == [files[number] for number in valid]


def test_one_folder_with_no_splits_serves_both_flags_with_a_notice(tmp_path, capsys):
    files = [put(tmp_path / name, "a") for name in ("a.txt", "b.txt")]
    assert common.data_files([tmp_path], "--train_data", valid_data=[tmp_path]) == files
    assert "for evaluation: ['a.txt', 'b.txt']" in capsys.readouterr().out


def test_a_folder_never_trains_on_a_file_of_the_validation_data(job, tmp_path):
    for name, source in (("a", job.train), ("b", job.valid)):
        put(tmp_path / "data" / f"{name}{source.suffix}", source.read_bytes())
    held_out = tmp_path / "data/../data" / f"b{job.valid.suffix}"
    job.run(tmp_path / "run", "--max_steps 1")
    out = job.run(
        tmp_path / "run", "--max_steps 1 --resume --train_data", tmp_path / "data", "--valid_data", held_out
    ).out
    assert "resumed from" in out and f"leaves out 1 in {tmp_path / 'data'}" in out and held_out.name in out


def test_hard_negatives_are_used_and_other_fields_listed(assets, tmp_path, capsys):
    row = {"query": "cat", "positive": "dog", "hard_negatives": ["red fish"], "pos_scores": [1]}
    assert pairs(assets, tiny.write_rows(tmp_path / "a.jsonl", [row])) == [("cat", ["dog"], ["red fish"])]
    assert "negative ['hard_negatives']; ignored ['pos_scores']" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_labels_and_ids_are_refused_by_the_file_and_fields_insist(name, assets, tmp_path, refusal):
    def write(*rows):
        lines = ["query,positive,label", *(",".join(map(str, row)) for row in rows)]
        if name == "a.jsonl":
            lines = [json.dumps(dict(zip(("query", "positive", "label"), row, strict=True))) for row in rows]
        return put(tmp_path / str(len(list(tmp_path.iterdir()))) / name, "\n".join(lines))

    labelled, ids = write(("cat", "dog", 1), ("cat", "tree", 0)), write(("cat", "1017", 1), ("dog", "2017", 1))
    assert "'label'" in (line := refusal(pairs, assets, labelled)) and "--fields" in line
    assert "every positive is an id" in (line := refusal(pairs, assets, ids)) and "--fields" in line
    assert len(pairs(assets, labelled, "query=query", "positive=positive") + pairs(assets, ids, "query=query")) == 4
    assert len(pairs(assets, write(("cat", "1945", 1), ("cat", "tree", 1)))) == 2
    assert len(pairs(assets, write(*(("cat", "tree", topic) for topic in range(3))))) == 3
    assert len(pairs(assets, write(("sku-17", "C1CCCCC1", 0.0), ("sku-18", "C1CCOC1", 0.0)))) == 2


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize("hard", [["D12", "D15"], [12, 15], "doc-7", ["red fish", "b"], ["D12", "cat"]])
def test_hard_negatives_are_ignored_where_they_are_all_ids(name, hard, assets, tmp_path, capsys):
    row = {"query": "cat", "positive": "dog", "negative": "tree", "hard_negatives": hard}
    content = json.dumps(row) if name == "a.jsonl" else f'Query,Positive,Negative,Hard Negatives\ncat,dog,tree,"{hard}"'
    ((_, _, negatives),) = pairs(assets, put(tmp_path / name, content))
    are_ids = hard[-1] not in ("b", "cat")
    assert len(negatives) == (1 if are_ids else 3) and "tree" in negatives
    assert ("ignored ['hard" in capsys.readouterr().out) == are_ids


@pytest.mark.parametrize("cell", ["['a cat', 'a dog']", "['a cat'\n 'a dog']", '[""a cat"", ""a dog""]'])
def test_a_list_in_a_cell_is_several_passages(cell, assets, tmp_path):
    path = put(tmp_path / "a.csv", f'query,positive,negative\nfish,"{cell}",[]\n')
    assert pairs(assets, path) == pairs(assets, path, "query=query") == [("fish", ["a cat", "a dog"], [])]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_fields_name_columns_and_fill_templates(name, assets, tmp_path):
    row = {"Title": "cat", "body": "a {title} dog", "question": "tree", "one": "red", "two": "blue"}
    content = json.dumps(row) if name == "a.jsonl" else f"{','.join(row)}\n{','.join(row.values())}"
    fields = ["query=TITLE", "positive=the {title} sees {Body}", "negative=one", "negative=two"]
    expected = "the cat sees a [UNK] [UNK] [UNK] dog"  # braces in a value are text
    assert pairs(assets, put(tmp_path / name, content), *fields) == [("cat", [expected], ["red", "blue"])]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (["title"], "ROLE=COLUMN"),
        (["text=title"], "not 'text'"),
        (["query=title", "query=body"], "twice"),
        (["query={title} {title.__class__}", "positive=body"], "title.__class__"),
        (["query=title", "positive={body} {tags}"], "'tags' that holds text"),
        (["query=title", "positive=body", "negative=hrad"], "negative=hrad: no row"),
        (["query=title", "positive=body", "negative=body.hrad"], "negative=body.hrad: no row"),
        ([], "['title', 'body', 'tags']; name one of those with --fields"),
    ],
)
def test_bad_fields_are_refused(fields, cause, assets, tmp_path, refusal):
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"title": "cat", "body": "dog", "tags": ["a"]}])
    assert cause in refusal(pairs, assets, path, *fields)


def test_the_report_says_how_the_data_was_read_also_from_a_cache_and_on_a_resume(job, tmp_path):
    rows = [{"id": number, "head": "red cat", "content": "the dog " * (1 + number % 2 * 20)} for number in range(8)]
    path, job = tiny.write_rows(tmp_path / "a\x1b[2J.jsonl", rows), Job(job.name, job.model.parent, valid=False)
    fields = {"grad_cache": ["query=head", "positive=content"], "t5": ["source={content}", "target=head"]}
    flags = ["--max_steps", 1, "--resume", "--train_data", path]
    first = job.run(tmp_path, "", *flags, "--fields", *fields.get(job.name, ["text={head} {content}"])).out
    again = job.run(tmp_path, "", *flags).out  # --fields comes from the checkpoint
    assert "preparing" in first and "preparing" not in again and "\x1b" not in first
    report = again[again.index("--train_data: ") :].splitlines()[:3]
    assert "\n".join(report) in first and "a\\x1b[2J.jsonl" in report[0]
    assert "content" in report[1] and report[1].endswith("ignored ['id']") and "red cat" in report[2]
    cut = {"grad_cache": "0.0% of queries and 50.0% of passages", "t5": "4 sources and 0 targets truncated"}
    assert cut.get(job.name, "") in report[0]


def test_what_is_trained_on_though_it_looks_wrong_is_said(assets, tmp_path, capsys):
    common.data_files(
        [put(tmp_path / name, "a") for name in ("a.txt", "test.txt")], "--train_data", valid_data=[tmp_path / "a.txt"]
    )
    data, _ = corpus(assets / "t5", tiny.write_rows(tmp_path / "b.jsonl", [{"text": "cat"}, *[{"text": " "}] * 9]))
    data.report("--train_data", "")
    out = capsys.readouterr().out
    assert "evaluation: ['a.txt', 'test.txt']" in out and "9 empty rows" in out


def test_tables_for_t5(assets, tmp_path, refusal):
    assert "--fields" in refusal(corpus, assets / "t5", put(tmp_path / "e.csv", "id,review.body\n1,a cat\n"))
    data, tokenizer = corpus(assets / "t5", put(tmp_path / "a.csv", "Source,Target\nthe cat,dog\n"))
    assert [tokenizer.decode(ids) for ids in data.pair(0, ())] == ["the cat</s>", "dog</s>"]
    assert "--fields" in refusal(corpus, assets / "t5", put(tmp_path / "b.csv", "question,answer\nthe cat,dog\n"))
    data, _ = corpus(assets / "t5", put(tmp_path / "c.csv", "body,target\nthe cat,1\n"), fields=["text=body"])
    assert tokenizer.decode(data[0][1:]) == "the cat</s>"


def test_a_table_with_no_header_is_text_and_one_with_other_names_is_refused(job, digest, tmp_path, refusal, capsys):  # noqa: F811
    if job.name != "grad_cache":
        lines = "the cat\ta dog\n" * 30
        assert digest(put(tmp_path / "a.tsv", lines)) == digest(put(tmp_path / "a.txt", lines))
        assert "a.tsv is read as plain text" in capsys.readouterr().out
        line = refusal(digest, put(tmp_path / "b.csv", "\ufeffTitle,body\r\nthe cat,a dog\r\n"))
        assert "--fields" in line and ".txt" in line


def test_a_dotted_name_reaches_inside_and_the_first_target_is_trained(assets, tmp_path):
    rows = [
        {"question": "the cat", "Answers": {"Text": ["dog", "bird"], "answer_start": [1, 2]}},
        {"question": "the cat", "answers": [{"text": "fish"}, {"text": "bird"}]},
        {"question": "the cat", "answers": {"text": ["dog"]}, "answers.text": "tree"},
    ]
    path = tiny.write_rows(tmp_path / "a.jsonl", rows)
    data, tokenizer = corpus(assets / "t5", path, fields=["source=question", "target=answers.text"])
    assert [tokenizer.decode(data.pair(index, ())[1][:-1]) for index in range(3)] == ["dog", "fish", "tree"]
    assert "ignored" not in data.columns.found.values()


def test_paragraphs_joins_wrapped_text(assets, tmp_path):
    paragraphs = [" ".join(tiny.sentences(8, seed)) for seed in range(5)]
    wrapped = put(tmp_path / "a.txt", "\n \n".join(textwrap.fill(text, 70) for text in paragraphs))
    joined, _ = corpus(assets / "t5", wrapped, paragraphs=True)
    assert joined.digest == corpus(assets / "t5", put(tmp_path / "b.txt", "\n".join(paragraphs)))[0].digest
    assert joined.digest != corpus(assets / "t5", wrapped)[0].digest
