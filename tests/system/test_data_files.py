"""In all four trainers, files as people save them give the same data as clean ones, or a line that names the cause."""

import bz2
import gzip
import importlib
import json
import lzma
import shutil
import sys

import pytest
import tiny
import torch
from tiny import Job, put

import common

TEXTS = [
    "the cat sees a dog near the river",
    "a red\u2028bird, 天地; likes the large stone house",
    'the "blue" fish\nfinds a tree',
]
ROWS = [{"text": text, "query": f"cat {index}", "positive": text} for index, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def digest(job, tmp_path, monkeypatch):
    """Runs the trainer's `main` until it has read a path, and names the result."""
    trainer, job = importlib.import_module(job.script.removesuffix(".py")), Job(job.name, job.model.parent, valid=False)
    lenient = {"gpt2": "--block_size 4", "t5": "--max_unk_share 1", "pixels": "--max_missing_share 1"}.get(job.name, "")

    def stop(*_, train_data, **__):
        raise StopIteration(train_data)

    def read(path, encoding="utf-8"):
        argv = job.argv(tmp_path / ".run", lenient, "--train_data", path, "--encoding", encoding)
        monkeypatch.setattr(sys, "argv", [job.script, *map(str, argv)])
        with pytest.raises(StopIteration) as stopped:
            trainer.main()
        return stopped.value.value

    monkeypatch.setattr(common, "join_ranks", lambda *_, **__: common.World(0, 1, torch.device("cpu"), torch.float32))
    monkeypatch.setattr(common, "StopFlag", lambda: None)
    monkeypatch.setattr(trainer, "Checkpoints", stop)
    return read


def test_variants_of_rows_give_the_same_data(digest, tmp_path):
    import datasets

    variants = {
        "bom.jsonl": "\ufeff" + JSONL,
        "crlf.jsonl": JSONL.replace("\n", "\r\n"),
        "blank.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
        "unended.jsonl": JSONL.rstrip(),
        "UPPER.JSONL": "".join(json.dumps({k.upper(): v for k, v in row.items()}) + "\n" for row in ROWS),
        "lines.json": JSONL,
        "array.json": "\ufeff\n" + json.dumps(ROWS, indent=2),
        "我的 数据/a b.jsonl.GZ": gzip.compress(JSONL.encode()),
    }
    clean = digest(put(tmp_path / "clean.jsonl", JSONL))
    assert {name: digest(put(tmp_path / name, content)) for name, content in variants.items()} == dict.fromkeys(
        variants, clean
    )
    for name in (".DS_Store", "._a.jsonl", "README.md"):
        put(tmp_path / "我的 数据" / name, b"\0\xff")
    assert digest(tmp_path / "我的 数据") == clean
    table = datasets.Dataset.from_list(ROWS)
    table.to_parquet(tmp_path / "a.parquet")
    datasets.DatasetDict(train=table, test=table.select([0])).save_to_disk(tmp_path / "arrow")
    assert {digest(tmp_path / name) for name in ("a.parquet", "arrow", "arrow/train")} == {clean}


def test_variants_and_encodings_of_text_give_the_same_data(job, digest, tmp_path, refusal):
    text, suffix = "a cat\tsees the dog.\n\nthe 天地\tnear a river\n", "tsv" if job.name == "grad_cache" else "txt"
    clean = digest(put(tmp_path / f"clean.{suffix}", text))
    assert digest(put(tmp_path / f"WINDOWS.{suffix.upper()}", text.replace("\n", "\r\n"), "utf-8-sig")) == clean
    for encoding in ("gb18030", "utf-16", "utf-16-le"):
        path = put(tmp_path / f"{encoding}.{suffix}", text, encoding)
        assert digest(path, encoding) == clean
        line = refusal(digest, path)
        assert "--encoding" in line and f"{path}:{3 if encoding == 'gb18030' else 1}:" in line


def test_bad_rows_are_refused_by_place(digest, tmp_path, refusal):
    cases = {
        "empty.jsonl": ("", ":1: the file is empty"),
        "blank.jsonl": ("\ufeff\n \n", ":1: the file is empty"),
        "cut.jsonl": (JSONL[:-9], ":3: invalid JSON"),
        "cut.json": ('[\n{"text": "a"},\n{"text" "b"}]', ":3: invalid JSON"),
        "none.json": ("[]", "empty"),
        "field.jsonl": (JSONL + '{"body": "a"}', ":4: "),
        "number.jsonl": (JSONL + '{"text": 5, "query": 5, "pos": "a"}', "must hold text"),
        "string.jsonl": (JSONL + '"a"', ":4: a row must be an object"),
        "surrogate.jsonl": ('{"text": "\\ud83d", "query": "\\ud83d", "pos": "a"}', ":1: "),
        "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "cannot be read"),
        "fake.parquet": (JSONL, "cannot be read"),
        "huge.jsonl": (b"a" * 100_000_000, ":1: the line is over the limit of 16,000,000"),
    }
    for name, (content, cause) in cases.items():
        line = refusal(digest, put(tmp_path / name, content))
        assert name in line and cause in line
        (tmp_path / name).unlink()


def test_other_names_and_packings_of_rows_give_the_same_data(digest, tmp_path):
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
        "titled.csv": "My export\n\n" + table.to_pandas().to_csv(sep=";", index=False),
        "x.tsv": table.to_pandas().to_csv(sep="\t", index=False),
    }
    table.save_to_disk(tmp_path / "arrow")
    variants["x.arrow"] = next(tmp_path.glob("arrow/*.arrow")).read_bytes()
    clean = digest(put(tmp_path / "clean.jsonl", JSONL))
    for number, (name, content) in enumerate(variants.items()):
        path = put(tmp_path / str(number) / name, content)
        assert digest(path) == digest(path.parent) == clean, name


def test_a_file_that_is_something_else_is_refused_as_that(digest, tmp_path, refusal):
    archive = shutil.make_archive(tmp_path / "a", "zip", put(tmp_path / "in/a.jsonl", JSONL).parent)
    assert "if it is an archive" in refusal(digest, archive)


def test_a_folder_never_trains_on_a_file_of_the_validation_data(job, tmp_path):
    for name, source in (("a", job.train), ("b", job.valid)):
        put(tmp_path / "data" / f"{name}{source.suffix}", source.read_bytes())
    held_out = tmp_path / "data/../data" / f"b{job.valid.suffix}"
    job.run(tmp_path / "run", "--max_steps 1")
    out = job.run(
        tmp_path / "run", "--max_steps 1 --resume --train_data", tmp_path / "data", "--valid_data", held_out
    ).out
    assert "resumed from" in out and "leaves out 1" in out and held_out.name in out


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
    cut = {"grad_cache": "0.0% of queries and 50.0% of passages", "t5": "4 sources and 0 targets are truncated"}
    assert cut.get(job.name, "") in report[0]


@pytest.mark.parametrize("job", ["gpt2", "t5", "pixels"], indirect=True)
def test_beside_plain_text_fields_may_be_for_the_validation_rows_alone(job, tmp_path):
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"body": text} for text in tiny.sentences(20, 0)])
    flags = "--max_steps 0 --fields text=body"
    assert "text ['body']" in job.run(tmp_path / "run", flags, "--valid_data", rows).out
    Job(job.name, job.model.parent, valid=False).start(tmp_path / "other", flags).refuses("no row of --train_data")
