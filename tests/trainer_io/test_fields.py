"""From a file of rows to the texts of each role: tables, their headers and cells, and --fields."""

import csv
import io
import json

import pytest
from tiny import put, write_rows

from trainer_io.fields import Columns

ROLES = {"query": "query|anchor", "positive": "positive", "negative": r"negative(_\d+)?"}
TEXTS = ["the cat sees a dog near the river", "a red\u2028bird, 天地; likes it", 'the "blue" fish\nfinds a tree']


def texts(path, *fields):
    return list(Columns(fields, "utf-8").texts(path))


def pairs(path, *fields):
    columns = Columns(fields, "utf-8", ROLES)
    rows = columns.rows(path, default_header=[*ROLES])
    found = [(row.text("query"), row.items("positive"), row.items("negative", required=False)) for row in rows]
    columns.require_used()
    return found


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.CSV", ";"), ("a.csv", "\t"), ("a.tsv", "\t")])
@pytest.mark.parametrize("header", [[], [["Anchor", " POSITIVE", "negative_1"]]])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_tables_from_a_csv_writer(name, delimiter, header, quoting, tmp_path):
    text, rows = io.StringIO(), [*header, *(["q", t, "n"] for t in TEXTS), [], ["q", "p", ""], [""] * 3]
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(rows)
    expected = [*(("q", [t], ["n"]) for t in TEXTS), ("q", ["p"], [])]
    assert pairs(put(tmp_path / name, text.getvalue(), "utf-8-sig")) == expected


@pytest.mark.parametrize(
    "above",
    ["My export\n", "sep=,\n", "# columns: id, title, text\n", '# 12" rows; made today, by hand\n', "Report,\n,\n\n"],
)
def test_lines_above_the_header_make_no_difference(above, tmp_path):
    path = put(tmp_path / "a.csv", f'{above}id,text\n1,"a cat, a dog"\n2,a fish\n')
    assert texts(path) == texts(path, "text=TEXT") == ["a cat, a dog", "a fish"]


@pytest.mark.parametrize(
    "content",
    [
        "Review ID,Review Text\n1,a cat\n",
        "id,type,content\n1,text,Hi\n2,image,A cat\n",
        "the cat sees a red dog,and a fish\n",
    ],
)
def test_a_table_is_never_read_as_plain_text(content, tmp_path, refusal):
    line = refusal(texts, put(tmp_path / "a.csv", content))
    assert "--fields" in line and content.splitlines()[0] in line


@pytest.mark.parametrize("delimiter", ",;")
def test_a_table_of_one_column_shows_no_separator(delimiter, tmp_path):
    text, expected = io.StringIO(), [*TEXTS, "a cat, a dog", "a cat; a dog"]
    csv.writer(text, delimiter=delimiter).writerows([["Text"], *zip(expected)])
    assert texts(put(tmp_path / "a.csv", text.getvalue())) == expected


@pytest.mark.parametrize(
    ("saved_as", "rows"), [("utf-8", ["Größe"]), ("utf-8", ["size"] * 9000 + ["Größe"]), ("utf-8-sig", ["size"])]
)
def test_the_encoding_of_one_file_does_not_garble_another(saved_as, rows, tmp_path, refusal):
    def read(encoding):
        return list(Columns([], "cp1252").texts(put(tmp_path / "a.csv", "\n".join(["text", *rows]), encoding)))

    assert read("cp1252") == rows
    assert "a.csv: is UTF-8, but --encoding cp1252" in refusal(read, saved_as)


def test_fields_find_a_header_of_other_names(tmp_path):
    assert texts(put(tmp_path / "a.csv", "Reviews\nReview ID;Review Text\n1;a, b\n"), "text=Review Text") == ["a, b"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("query,positive\na,b\nc,d, e\n", ":3: over 2 fields"),
        ('query,positive\na,"b\nc,d\n', ":2: unexpected end"),
        ("query,body\na,b\n", ":2: no column gives the positive; there are ['query', 'body']"),
        ("query,query,positive\na,b,c\n", ":1: two columns"),
        ("query,anchor,positive\na,b,c\n", ":2: several columns"),
        ("id,title,body\n1,the cat,the cat sees a red dog.\n", "id,title,body"),
        ("First Sentence,Second Sentence\na,b\n", "--fields"),
        ("Where is the red cat?,under a tree,0.5\n", "--fields"),
        ("Where is the cat?,a;b\n", "--fields"),
        ("Timestamp,What was asked?,What did you say?\n2025/03/01 9:15 AM,Is it red?,It is blue.\n", "--fields"),
        ("Case,What was asked?,What did you say?\n17,Is it red?,It is blue.\n", "--fields"),
    ],
)
def test_ambiguous_tables_are_refused(content, cause, tmp_path, refusal):
    assert cause in refusal(pairs, put(tmp_path / "a.csv", content))


def test_the_second_header_of_joined_files_is_not_a_row(tmp_path):
    rows = pairs(put(tmp_path / "a.csv", "query,positive\na,b\n\ufeffpositive,query\nd,c\n"))
    assert rows == [("a", ["b"], []), ("c", ["d"], [])]


def test_stray_quotation_marks_in_a_tsv_join_no_rows(tmp_path, refusal):
    rows = pairs(put(tmp_path / "a.tsv", 'query\tpositive\n"a" b\t"open\nc\tsize 5"\n'))
    assert rows == [('"a" b', ['"open'], []), ("c", ['size 5"'], [])]
    unequal = put(tmp_path / "b.tsv", 'query\tpositive\tnegative\na\t"open\nb\tc\td\ne\tsize 5"\n')
    assert "b.tsv:2: a quotation mark joins several rows" in refusal(pairs, unequal)


@pytest.mark.parametrize("cell", ["['a cat', 'a dog']", "['a cat'\n 'a dog']", '[""a cat"", ""a dog""]'])
def test_a_list_in_a_cell_is_a_list_where_one_may_stand(cell, tmp_path):
    path = put(tmp_path / "a.csv", f'query,positive,negative\n[],"{cell}",[]\n')
    assert pairs(path) == pairs(path, "query=query") == [("[]", ["a cat", "a dog"], [])]
    assert pairs(write_rows(tmp_path / "a.jsonl", [{"query": "q", "positive": cell}])) == [("q", [cell], [])]


def test_a_null_and_a_nan_are_empty_cells(tmp_path):
    rows = [{"task": "see", "detail": value} for value in (float("nan"), None, "", 7)]
    table = put(tmp_path / "a.csv", "task,detail\nsee,\nsee,\nsee\nsee,7\n")
    template = "text={task} {detail}"
    assert texts(write_rows(tmp_path / "a.jsonl", rows), template) == texts(table, template) == ["see "] * 3 + ["see 7"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_fields_name_columns_and_fill_templates(name, tmp_path, capsys):
    row = {"Title": "cat", "body": "a {title} dog", "anchor": "tree", "one": "red", "two": "blue"}
    content = json.dumps(row) if name == "a.jsonl" else f"{','.join(row)}\n{','.join(row.values())}"
    fields = ["query=TITLE", "positive=the {title} sees {Body}", "negative=one", "negative=two"]
    assert pairs(put(tmp_path / name, content), *fields) == [("cat", ["the cat sees a {title} dog"], ["red", "blue"])]


def test_rows_of_different_shapes_mix_and_the_report_names_each_column(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"Body": "a", "id": 1}, {"text": "b"}, {"text": " "}, {"text": None}])
    columns = Columns(["text=Body"], "utf-8")
    assert list(columns.texts(path)) == ["a", "b"]
    assert "text ['Body', 'text']; ignored ['id']; skipped 2 " in columns.report()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (["title"], "ROLE=COLUMN"),
        (["text=title"], "'text'"),
        (["query=title", "query=body"], "several columns give the query"),
        (["query={title} {title.__class__}", "positive=body"], "title.__class__"),
        (["query=title", "positive={body} {tags}"], "'tags' must hold text"),
        (["query=title", "positive=body", "negative=hrad"], "negative=hrad: no row"),
        (["query=title", "positive=body", "negative=body.hrad"], "negative=body.hrad: no row"),
        ([], "['title', 'body', 'tags'], so name one with --fields"),
    ],
)
def test_bad_fields_are_refused(fields, cause, tmp_path, refusal):
    path = write_rows(tmp_path / "a.jsonl", [{"title": "cat", "body": "dog", "tags": ["a"]}])
    assert cause in refusal(pairs, path, *fields)


def test_one_column_may_have_two_roles(tmp_path):
    assert pairs(write_rows(tmp_path / "a.jsonl", [{"body": "a"}]), "query=body", "positive=body") == [("a", ["a"], [])]


def test_a_dotted_name_reaches_inside(tmp_path):
    rows = [
        {"query": "q", "Answers": {"Text": ["dog", "bird"], "answer_start": [1, 2]}},
        {"query": "q", "answers": [{"text": "fish"}, {"text": "bird"}]},
        {"query": "q", "answers": {"text": ["dog"]}, "answers.text": "tree"},
    ]
    found = pairs(write_rows(tmp_path / "a.jsonl", rows), "positive=answers.text")
    assert [positives for _, positives, _ in found] == [["dog", "bird"], ["fish", "bird"], ["tree"]]
    table = put(tmp_path / "a.csv", f'query,answers\nq,"{rows[0]["Answers"]}"\n')
    assert pairs(table, "positive=answers.text") == found[:1]
