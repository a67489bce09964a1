"""How t5_span.py understands rows, tables and text files."""

import math
import textwrap

import pandas
import pytest
import tiny
from t5_models import corpus

from t5_span import make_pair


@pytest.fixture
def read(assets, tmp_path):
    """From a file's name and its text or rows to its corpus, with `texts`: the supervised rows, then the windows."""

    def function(name, content, **flags):
        path = tmp_path / name
        path.write_text(content) if isinstance(content, str) else tiny.write_rows(path, content)
        data, tokenizer = corpus(assets / "t5", path, **flags)
        examples = (make_pair(data, n) if data[n][0] else [data[n][1:]] for n in range(len(data)))
        data.texts = [tuple(tokenizer.decode(ids[:-1]) for ids in example) for example in examples]
        return data

    return function


def test_tables(read, refusal):
    assert "--fields" in refusal(read, "e.csv", "id,review.body\n1,a cat\n")
    assert read("a.csv", "Source,Target\nthe cat,dog\n").texts == [("the cat", "dog")]
    assert "--fields" in refusal(read, "b.csv", "question,answer\nthe cat,dog\n")
    assert read("c.csv", "body,target\nthe cat,1\n", fields=["text=body"]).texts == [("the cat",)]
    assert "--fields text=" in refusal(read, "d.csv", "text,target\nthe cat,1\n")


def test_rows_with_other_names_are_told_of_both_kinds_of_example(read, refusal):
    line = refusal(read, "a.jsonl", [{"context": "the cat", "question": "dog"}])
    assert "['context', 'question']" in line and "source=COLUMN target=COLUMN" in line and "text=COLUMN" in line


def test_an_entry_of_fields_that_is_not_needed_is_told_from_a_missing_column(read, refusal):
    table, pair = "in,out\nthe cat,dog\n", ["source=in", "target=out"]
    assert "leave it out" in refusal(lambda: read("a.csv", table, fields=["text=in", *pair]))
    assert "has that column" in refusal(lambda: read("b.csv", table, fields=["text=body", *pair]))


def test_a_table_is_never_plain_text(read, refusal):
    assert read("a.csv", "My export\nid,text\n1,the cat\n").texts == [("the cat",)]
    assert "--fields" in refusal(read, "b.csv", "Review ID,Review Text\n1,the cat\n")
    assert "--fields" in refusal(read, "c.tsv", "the cat\ta dog\n" * 30)


def test_a_list_of_targets_in_a_table_is_as_in_json_lines(read):
    rows = [{"source": "the cat", "target": target} for target in (["dog", "bird"], [], "fish")]
    table = read("a.csv", pandas.DataFrame(rows).to_csv())
    assert table.texts == read("a.jsonl", rows).texts == [("the cat", "dog"), ("the cat", "fish")]


def test_a_json_object_in_a_table_is_a_target_as_any_text_is(read):
    rows = [{"source": "the cat", "target": '{"dog": 1}'}]
    table = read("a.csv", pandas.DataFrame(rows).to_csv(), max_unk_share=1)
    assert table.digest == read("a.jsonl", rows, max_unk_share=1).digest


@pytest.mark.parametrize("fields", [[], ["source=source", "target=target"]])
def test_a_row_with_no_target_is_skipped_and_counted(fields, read, capsys, refusal):
    rows = [{"source": "the cat", "target": target} for target in ("dog", "", " ", [], None, math.nan)]
    assert read("a.jsonl", rows, fields=fields).texts == [("the cat", "dog")]
    assert "skipped 5 empty rows" in capsys.readouterr().out
    assert "no row with a target" in refusal(read, "b.jsonl", rows[1:], fields=fields)
    assert "c.jsonl:1" in refusal(read, "c.jsonl", [{"source": None, "target": "dog"}], fields=fields)


def test_one_table_may_hold_documents_and_supervised_rows(read, capsys):
    table = "text,source,target\na bird,wiki,\n,the cat,dog\n ,wiki,\n"
    assert read("a.csv", table).texts == [("the cat", "dog"), ("a bird",)]
    assert "skipped 1 empty rows" in capsys.readouterr().out
    assert read("a.csv", table, fields=["source=source", "target=target"]).texts == [("the cat", "dog")]


def test_nan_in_a_template_is_an_empty_cell(read):
    rows = [{"task": "sees", "detail": math.nan, "target": "dog"}]
    assert read("a.jsonl", rows, fields=["source={task} {detail}"]).texts == [("sees", "dog")]


def test_a_dotted_name_reaches_inside_and_the_first_target_is_trained(read):
    rows = [
        {"question": "the cat", "Answers": {"Text": ["dog", "bird"], "answer_start": [1, 2]}},
        {"question": "the cat", "answers": [{"text": "fish"}, {"text": "bird"}]},
        {"question": "the cat", "answers": {"text": ["dog"]}, "answers.text": "tree"},
    ]
    data = read("a.jsonl", rows, fields=["source=question", "target=answers.text"])
    assert [target for _, target in data.texts] == ["dog", "fish", "tree"]


def test_the_report_counts_empty_documents_and_ignores_no_column_that_was_read(read, capsys):
    read("a.jsonl", [{"text": "cat"}, *[{"text": " "}] * 9])
    read("b.jsonl", [{"source": "cat", "answers": {"text": ["dog"]}}], fields=["target=answers.text"])
    out = capsys.readouterr().out
    assert "9 empty rows" in out and "ignored" not in out


def test_paragraphs_joins_wrapped_text(read):
    paragraphs = [" ".join(tiny.sentences(8, seed)) for seed in range(5)]
    wrapped = "\n \n".join(textwrap.fill(text, 70) for text in paragraphs)
    joined = read("a.txt", wrapped, paragraphs=True)
    assert joined.digest == read("b.txt", "\n".join(paragraphs)).digest != read("a.txt", wrapped).digest
