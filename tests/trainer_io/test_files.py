"""Files as people save them give the same data as clean ones, or a line that names the cause."""

import csv
import gzip
import io
import json

import pytest
from transformers import AutoTokenizer

import common
import gpt2_pretrain
import grad_cache
import latent_gpt2
import t5_span

TEXTS = [
    "the cat sees a dog near the river",
    "a red\u2028bird, 天地; likes the large stone house",
    'the "blue" fish\nfinds a tree',
]
ROWS = [{"text": text, "query": f"cat {index}", "positive": text} for index, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def digest(job, tmp_path):
    """Reads a path as the trainer does, and names the result."""
    tokenizer = AutoTokenizer.from_pretrained(job.model)

    def read(path, encoding="utf-8"):
        paths, flags = ([str(path)], "--train_data"), {"cache_dir": str(tmp_path / "cache"), "encoding": encoding}
        if job.name == "grad_cache":
            return grad_cache.load_data(*paths, tokenizer, grad_cache.Config(**flags)).digest
        if job.name == "gpt2":
            return gpt2_pretrain.Windows(*paths, tokenizer, 400, gpt2_pretrain.Config(block_size=4, **flags)).digest
        if job.name == "t5":
            return t5_span.Corpus(*paths, tokenizer, t5_span.Config(max_unk_share=1, **flags)).digest
        cfg = latent_gpt2.Config(max_missing_share=1, **flags)
        return latent_gpt2.Strips(*paths, latent_gpt2.build_renderer(cfg, latent_gpt2.Saved()), cfg).digest

    return read


def put(path, content, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return path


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
    text, suffix = "a cat\tsees the dog\n\nthe 天地\tnear a river\n", "tsv" if job.name == "grad_cache" else "txt"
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
        "number.jsonl": (JSONL + '{"text": 5, "query": 5, "pos": "a"}', ":4: needs a field"),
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


def test_a_folder_says_what_it_skipped(tmp_path, capsys, refusal):
    assert "holds no file" in refusal(common.data_files, [put(tmp_path / "notes.md", "a").parent], "--train_data")
    put(tmp_path / "b.txt", "a"), put(tmp_path / "a.TXT.gz", "a")
    assert [path.name for path in common.data_files([tmp_path], "--train_data")] == ["a.TXT.gz", "b.txt"]
    assert "'notes.md'" in capsys.readouterr().out


@pytest.mark.parametrize(
    "row",
    [
        {"query": "q", "positive": "t p", "negative": ["n", "m"]},
        {"anchor": "q", "positive": "t p", "negative_1": "n", "negative_2": "m", "negative_3": None, "negative_4": ""},
        {"query": "q", "pos": ["t p"], "neg": ["n", "m"], "pos_scores": [1.0], "prompt": "x"},
        {
            "query_id": 1,
            "query": "q",
            "positive_passages": [{"title": "t", "text": "p"}],
            "negative_passages": [{"text": "n"}, {"title": "", "text": "m"}],
        },
        {
            "question": "q",
            "answers": ["x"],
            "positive_ctxs": [{"title": "t", "text": "p"}],
            "negative_ctxs": [{"text": "x"}],
            "hard_negative_ctxs": [{"text": "n"}, {"text": "m"}],
        },
    ],
)
def test_the_spellings_of_retrieval_rows(row):
    assert grad_cache.row_texts("", row) == ("q", ["t p"], ["n", "m"])


def test_a_title_is_checked_as_its_text_is(refusal):
    row = {"query": "q", "pos": [{"title": "\ud83d", "text": "p"}]}
    assert "a.jsonl:7: 'pos' holds half a surrogate pair" in refusal(grad_cache.row_texts, "a.jsonl:7", row)


def test_a_file_that_may_not_be_read_is_named(tmp_path, refusal, monkeypatch):
    monkeypatch.setattr(common.os, "access", lambda *_: False)  # root may read any file
    assert "a.bin may not be read" in refusal(common.data_files, [put(tmp_path / "a.bin", "ab")], "--train_data")


def table(path):
    return [grad_cache.row_texts(where, row) for where, row in grad_cache.table_rows(path, "utf-8")]


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.CSV", ";"), ("a.csv", "\t"), ("a.tsv", "\t")])
@pytest.mark.parametrize("header", [[], [["Anchor", " POSITIVE", "negative_1"]]])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_tables_from_a_csv_writer(name, delimiter, header, quoting, tmp_path):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(
        [*header, *(["q", t, "n"] for t in TEXTS), [], ["q", "p", ""], [""] * 3]
    )
    assert table(put(tmp_path / name, text.getvalue(), "utf-8-sig")) == [
        *(("q", [t], ["n"]) for t in TEXTS),
        ("q", ["p"], []),
    ]


def test_the_second_header_of_joined_files_is_not_a_row(tmp_path):
    rows = table(put(tmp_path / "a.csv", "query,positive\na,b\n\ufeffpositive,query\nd,c\n"))
    assert rows == [("a", ["b"], []), ("c", ["d"], [])]


def test_quotation_marks_in_an_unquoted_tsv_are_text(tmp_path):
    rows = table(put(tmp_path / "a.tsv", '"a" b\t"open\nc\tsize 5"\n'))
    assert rows == [('"a" b', ['"open'], []), ("c", ['size 5"'], [])]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("query,positive\na,b\nc,d, e\n", ":3: over 2 fields"),
        ("query,positive\na,\n", ":2: the positive is missing"),
        ('query,positive\na,"b\nc,d\n', ":2: unexpected end"),
        ("query,body\na,b\n", ":1: the columns are unclear"),
        ("sentence1,sentence2\na,b\n", ":1: the columns are unclear"),
        ("My export,\nquery,positive\na,b\n", ":1: the columns are unclear"),
        ("Exported,today\nquery,positive\na,b\n", ":2: the header must be the first line"),
        ("a,b,0.5\n", ":1: the columns are unclear"),
        ("a, b;c\n", ":1: the separator is unclear"),
    ],
)
def test_ambiguous_tables_are_refused(content, cause, tmp_path, refusal):
    assert cause in refusal(table, put(tmp_path / "a.csv", content))
