"""How the retriever understands its files, and which it refuses."""

import csv
import io

import pytest
import tiny
from retrievers import load
from tiny import Job

import grad_cache
from trainer_io.fields import Columns

TEXTS = [
    "the cat sees a dog near the river",
    "a red\u2028bird, 天地; likes the large stone house",
    'the "blue" fish\nfinds a tree',
]


def put(path, content, encoding="utf-8"):
    path.write_bytes(content.encode(encoding))
    return path


def write(path, rows):
    """As JSON Lines or as a table, by the suffix."""
    if path.suffix == ".jsonl":
        return tiny.write_rows(path, rows)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
    return path


def pairs(path, *fields):
    cfg = grad_cache.Config(fields=list(fields))
    return list(grad_cache.read_pairs([path], Columns(fields, "utf-8", grad_cache.ROLES), cfg))


in_both_formats = pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])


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
def test_the_spellings_of_retrieval_rows(row, tmp_path):
    assert pairs(write(tmp_path / "a.jsonl", [row])) == [("q", ["t p"], ["n", "m"])]


def test_a_title_is_checked_as_its_text_is(refusal, tmp_path):
    row = {"query": "q", "pos": [{"title": "\ud83d", "text": "p"}]}
    line = refusal(pairs, write(tmp_path / "a.jsonl", [row]))
    assert "a.jsonl:1:" in line and "surrogate" in line


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.CSV", ";"), ("a.csv", "\t"), ("a.tsv", "\t")])
@pytest.mark.parametrize("header", [[], [["Anchor", " POSITIVE", "negative_1"]]])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_tables_from_a_csv_writer(name, delimiter, header, quoting, tmp_path):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(
        [*header, *(["q", t, "n"] for t in TEXTS), [], ["q", "p", ""], [""] * 3]
    )
    assert pairs(put(tmp_path / name, text.getvalue(), "utf-8-sig")) == [
        *(("q", [t], ["n"]) for t in TEXTS),
        ("q", ["p"], []),
    ]


def test_the_second_header_of_joined_files_is_not_a_row(tmp_path):
    rows = pairs(put(tmp_path / "a.csv", "query,positive\na,b\n\ufeffpositive,query\nd,c\n"))
    assert rows == [("a", ["b"], []), ("c", ["d"], [])]


@pytest.mark.parametrize("cell", ["['a cat', 'a dog']", "['a cat'\n 'a dog']", '[""a cat"", ""a dog""]'])
def test_a_list_in_a_cell_is_several_passages(cell, tmp_path):
    path = put(tmp_path / "a.csv", f'query,positive,negative\nfish,"{cell}",[]\n')
    assert pairs(path) == pairs(path, "query=query") == [("fish", ["a cat", "a dog"], [])]


def test_quotation_marks_in_an_unquoted_tsv_are_text(tmp_path):
    rows = pairs(put(tmp_path / "a.tsv", '"a" b?\t"open\nc\tsize 5"\n'))
    assert rows == [('"a" b?', ['"open'], []), ("c", ['size 5"'], [])]


def test_a_title_above_the_header_is_no_row(tmp_path):
    assert pairs(put(tmp_path / "a.csv", "Exported,today\nquery,positive\na,b\n")) == [("a", ["b"], [])]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("query,positive\na,b\nc,d, e\n", [":3: over 2 fields"]),
        ('query,positive\na,"b\nc,d\n', [":2: unexpected end"]),
        ("query,body\na,b\n", ["body", "--fields positive="]),
        ("sentence1,sentence2\na,b\n", ["sentence1,sentence2", "--fields"]),
        ("id,title,body\n1,a cat,the cat sees a dog near the river\n", ["id,title,body", "--fields"]),
        ("a cat?,the cat sees a dog near the river,0.5\n", ["add a header"]),
        ("a, b;c\n", ["add a header"]),
    ],
)
def test_ambiguous_tables_are_refused(content, words, tmp_path, refusal):
    line = refusal(pairs, put(tmp_path / "a.csv", content))
    assert all(word in line for word in words)


def test_a_row_without_a_positive_is_skipped_and_counted(assets, tmp_path, capsys, refusal):
    rows = [{"question": "cat", "positive_ctxs": found} for found in ([], [{"text": "dog"}], [{"text": " "}])]
    assert len(load(assets, write(tmp_path / "a.jsonl", rows))) == 1
    assert "skipped 2 " in capsys.readouterr().out
    assert "holds no row" in refusal(load, assets, write(tmp_path / "b.jsonl", rows[:1]))


@in_both_formats
@pytest.mark.parametrize(
    ("column", "marks"),
    [
        ("is_duplicate", [1, 0]),
        ("label", [False, True]),
        ("score", [3, 2, 1, 0]),
        ("Relevance Score", [*(n / 2000 for n in range(1, 1500)), 0.0]),
        ("relevant", ["Yes", "No"]),
    ],
)
def test_a_pair_that_is_marked_wrong_refuses_the_file(name, column, marks, tmp_path, refusal):
    path = write(tmp_path / name, [{"question1": "cat", "question2": "dog", column: mark} for mark in marks])
    assert f"{column.lower()!r} marks" in refusal(pairs, path, "query=question1", "positive=question2")
    path = write(path, [{"query": "cat", "positive": "dog", column: mark} for mark in marks])
    assert f"{column.lower()!r} marks" in refusal(pairs, path)


@in_both_formats
@pytest.mark.parametrize(
    ("column", "values"), [("label", [0, 0]), ("score", [0.5, 3]), ("id", [0, 1]), ("negative_score", [0, 1])]
)
def test_other_numbers_are_no_marks(name, column, values, tmp_path):
    assert len(pairs(write(tmp_path / name, [{"query": "a", "pos": "b", column: value} for value in values]))) == 2


def test_a_mark_that_only_the_wrong_rows_have(tmp_path, refusal):
    rows = [{"query": "cat", "positive": "dog"}, {"query": "cat", "positive": "tree", "label": 0}]
    assert "a.jsonl:2: 'label' marks" in refusal(pairs, write(tmp_path / "a.jsonl", rows))


def test_wrong_pairs_in_a_file_of_their_own(tmp_path, refusal):
    files = [write(tmp_path / f"{mark}.csv", [{"query": "cat", "positive": "dog", "label": mark}]) for mark in (1, 0)]
    read = grad_cache.read_pairs(files, Columns([], "utf-8", grad_cache.ROLES), grad_cache.Config())
    assert "0.csv:2: 'label' marks" in refusal(list, read)


def test_a_label_may_be_the_positive_itself(tmp_path):
    path = write(tmp_path / "a.csv", [{"query": "cat", "label": label} for label in ("no", "yes")])
    assert len(pairs(path, "positive=label")) == 2


@in_both_formats
def test_positives_that_are_all_ids_are_refused_unless_they_are_named(name, tmp_path, refusal):
    def with_positives(*texts):
        return write(tmp_path / name, [{"query": "cat", "positive": text} for text in texts])

    for ids in (["1017", "2017"], ["doc-7", "D12"]):
        assert "every positive is an id" in (line := refusal(pairs, with_positives(*ids))) and "--fields" in line
        assert len(pairs(with_positives(*ids), "positive=positive")) == 2
    assert len(pairs(with_positives("1945", "tree")) + pairs(with_positives("C1CCCCC1", "C1CCOC1"))) == 4


def test_a_run_that_has_begun_keeps_a_file_that_a_new_one_refuses(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"query": "cat", "positive": "dog", "score": score} for score in (0, 2)])
    cfg = grad_cache.Config()
    cfg.is_resuming = True
    assert len(list(grad_cache.read_pairs([path], Columns([], "utf-8", grad_cache.ROLES), cfg))) == 2


@in_both_formats
@pytest.mark.parametrize("hard", [["D12", "D15"], [12, 15], "doc-7", ["red fish", "b"], ["D12", "cat"]])
def test_hard_negatives_are_ignored_where_they_are_all_ids(name, hard, assets, tmp_path, capsys):
    column = "hard_negatives" if name == "a.jsonl" else "Hard Negatives"
    path = write(tmp_path / name, [{"Query": "cat", "Positive": "dog", "Negative": "tree", column: hard}])
    ((_, _, negatives),) = pairs(path)
    are_ids = hard[-1] not in ("b", "cat")
    assert len(negatives) == (1 if are_ids else 3) and "tree" in negatives
    load(assets, path)
    assert ("ignored ['hard" in capsys.readouterr().out) == are_ids


@in_both_formats
def test_fields_name_columns_and_fill_templates(name, tmp_path):
    row = {"Title": "cat", "body": "a {title} dog", "question": "tree", "one": "red", "two": "blue"}
    fields = ["query=TITLE", "positive=the {title} sees {Body}", "negative=one", "negative=two"]
    assert pairs(write(tmp_path / name, [row]), *fields) == [("cat", ["the cat sees a {title} dog"], ["red", "blue"])]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (["title"], "ROLE=COLUMN"),
        (["text=title"], "'text'"),
        (["query=title", "query=body", "positive=body"], "several columns"),
        (["query={title} {title.__class__}", "positive=body"], "title.__class__"),
        (["query=title", "positive={body} {tags}"], "'tags' must hold text"),
        (["query=title", "positive=body", "negative=hrad"], "negative=hrad: no row"),
        (["query=title", "positive=body", "negative=body.hrad"], "negative=body.hrad: no row"),
        ([], "['title', 'body', 'tags']"),
    ],
)
def test_bad_fields_are_refused(fields, cause, assets, tmp_path, refusal):
    path = write(tmp_path / "a.jsonl", [{"title": "cat", "body": "dog", "tags": ["a"]}])
    assert cause in refusal(load, assets, path, fields=fields)


@pytest.mark.parametrize("flag_name", ["--train_data", "--valid_data"])
def test_a_beir_folder_is_refused_with_the_scripts_that_read_it(flag_name, assets, tmp_path):
    (tmp_path / "beir/qrels").mkdir(parents=True)
    for name in ("corpus", "queries"):
        write(tmp_path / f"beir/{name}.jsonl", [{"_id": "1", "text": "cat"}])
    Job("grad_cache", assets).start(tmp_path / "run", flag_name, tmp_path / "beir").refuses(
        "run/search.py", "run/mine.py"
    )


def test_every_start_says_once_that_a_table_has_no_header(assets, tmp_path, capsys):
    path = put(tmp_path / "a.tsv", "where is the cat?\tnear the river\n")
    for _ in range(2):  # the second reads the cache
        load(assets, path)
        assert capsys.readouterr().out.count("no header: 1;") == 1
