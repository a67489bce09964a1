"""Which files a path gives to training and to validation."""

import glob
import os
import re

import pytest

from trainer_io.folders import data_files

KINDS = (".txt", ".bin", ".npy")


def folder_of(tmp_path, names):
    for name in names.split():
        (tmp_path / name).write_text("a" * len(name))
    return [tmp_path]


def names_of(files):
    return " ".join(file.name for file in files)


@pytest.mark.parametrize(
    ("names", "train", "valid"),
    [
        ("book.txt README.txt metadata.json LICENSE.txt notes.md", "book.txt", "book.txt"),
        ("train.txt val.txt input.txt", "train.txt", "val.txt"),
        ("train.bin val.bin input.txt meta.pkl prepare.py", "train.bin", "val.bin"),
        ("train.csv valid.jsonl", "train.csv", "valid.jsonl"),
        ("wiki.train.txt wiki.test.txt", "wiki.train.txt", "wiki.test.txt"),
        ("TrainData.csv TestData.csv", "TrainData.csv", "TestData.csv"),
        ("devset.csv trainset.csv dataset_infos.json", "trainset.csv", "devset.csv"),
        ("train-v1.1.json dev-v1.1.json", "train-v1.1.json", "dev-v1.1.json"),
        ("my_train_pairs_en.tsv my_test_pairs_en.tsv", "my_train_pairs_en.tsv", "my_test_pairs_en.tsv"),
        ("training_data_train.txt training_data_val.txt", "training_data_train.txt", "training_data_val.txt"),
        ("edu_web_train_1.bin edu_web_train_2.bin edu_web_val_0.bin", "edu_web_train_1.bin edu_web_train_2.bin", None),
        ("test-0-of-1.parquet train-0-of-1.parquet validation-0-of-1.parquet", None, "validation-0-of-1.parquet"),
        (
            "a.txt the_acid_test.txt the_great_train_robbery.txt",
            "a.txt the_acid_test.txt the_great_train_robbery.txt",
            None,
        ),
        ("test-0-of-1-8c7c5afc6d.parquet train-0-of-1-a09b74b3ef.parquet", "train-0-of-1-a09b74b3ef.parquet", None),
        ("train_en_de_large.txt valid_en_de.txt", "train_en_de_large.txt", "valid_en_de.txt"),
        ("a.txt test_driven_development.txt", "a.txt test_driven_development.txt", None),
        ("a.TXT.gz b.txt license_texts.txt", "a.TXT.gz b.txt license_texts.txt", None),
    ],
)
def test_each_flag_takes_its_own_files_and_names_the_rest(names, train, valid, tmp_path, capsys):
    paths = folder_of(tmp_path, names)
    for flag, expected in (("--train_data", train), ("--valid_data", valid)):
        if expected:
            assert names_of(data_files(paths, flag, KINDS)) == expected
            out = capsys.readouterr().out
            assert all((repr(name) in out) != (name in expected.split()) for name in names.split())


@pytest.mark.parametrize(
    ("names", "settled"),
    [
        ("my_data.csv notes.txt", "my_data.csv"),
        ("shard_train_01.npy shard_train_02.npy notes.txt", "shard_train_01.npy shard_train_02.npy"),
        ("train.txt holdout.txt", "train.txt"),
        ("my_corpus_train.txt my_corpus_holdout.txt", "my_corpus_train.txt"),
        ("corpus.txt valid.txt", "corpus.txt"),
        ("my_corpus.txt my_corpus_test.txt", "my_corpus.txt"),
        ("train_text_large.txt test_text_clean.txt", "train_text_large.txt"),
        ("train.csv train.jsonl", "train.jsonl"),
        ("a.txt a.txt.gz", "a.txt"),
    ],
)
def test_an_ambiguous_folder_is_refused_with_a_glob_that_settles_it(names, settled, tmp_path, refusal):
    line = refusal(data_files, folder_of(tmp_path, names), "--train_data", KINDS)
    assert all(name in line for name in names.split())
    pattern = os.path.join(tmp_path, re.search(r"\S+$", line)[0])
    assert names_of(data_files(sorted(glob.glob(pattern)), "--train_data", KINDS)) == settled


def test_a_folder_that_lacks_the_split_is_refused(tmp_path, refusal):
    assert "holds no file" in refusal(data_files, folder_of(tmp_path, "notes.md"), "--train_data")
    assert "no such split" in refusal(data_files, folder_of(tmp_path, "valid.txt test.txt"), "--train_data")


def test_a_dataset_dict_gives_the_split_and_ignores_others(tmp_path, refusal):
    paths = folder_of(tmp_path, "dataset_dict.json")
    for name in ("test", "unsupervised"):
        (tmp_path / name).mkdir()
    assert "no such split, only ['test', 'unsupervised']" in refusal(data_files, paths, "--train_data")
    assert names_of(data_files(paths, "--valid_data")) == "test"
    for name, flag in (("train", "--train_data"), ("validation", "--valid_data")):
        (tmp_path / name).mkdir()
        assert names_of(data_files(paths, flag)) == name


def test_no_file_of_the_validation_data_is_trained_on_unless_it_is_all(tmp_path, capsys):
    folder_of(tmp_path, "train.txt holdout.txt")
    held_out = [tmp_path / ".." / tmp_path.name / "holdout.txt"]
    for paths in ([tmp_path], sorted(tmp_path.glob("*.txt"))):
        assert names_of(data_files(paths, "--train_data", valid_data=held_out)) == "train.txt"
        assert "leaves out 1" in (out := capsys.readouterr().out) and "holdout.txt" in out
    assert names_of(data_files(held_out, "--train_data", valid_data=held_out)) == "holdout.txt"
    assert "data that is trained on" in capsys.readouterr().out


def test_a_file_that_may_not_be_read_is_named(tmp_path, refusal, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may read any file
    assert "a.txt may not be read" in refusal(data_files, folder_of(tmp_path, "a.txt"), "--train_data")
