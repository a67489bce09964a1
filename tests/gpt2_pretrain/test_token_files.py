"""Token files are read where they lie, or refused."""

import gzip
import hashlib
import resource

import numpy as np
import pytest
import torch
from causal_models import rows_of, tokens_of, windows_of
from tiny import Job
from transformers import AutoTokenizer

import gpt2_pretrain


def shard(ids, magic=20240520, dtype="<u2"):
    return np.array([magic, 1, len(ids), *[0] * 253], "<i4").tobytes() + np.array(ids, dtype).tobytes()


@pytest.mark.parametrize(
    ("content", "top"),
    [
        (np.array([1, 2, 3, 4, 399], "<u2").tobytes(), 399),
        (shard([1, 2, 3, 4, 399]), 399),
        (shard([1, 2, 3, 4, 70_000], 20240801, "<u4"), 70_000),
    ],
    ids=["raw", "llm.c", "wide"],
)
def test_token_files(content, top, assets, tmp_path):
    (tmp_path / "a.BIN").write_bytes(content)
    assert tokens_of(windows_of(tmp_path / "a.BIN", assets / "gpt2", vocabulary=top + 1)) == [1, 2, 3, 4, top]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.bin", bytes(21), "truncated"),
        ("a.bin", b"", "empty"),
        ("a.bin", shard([1] * 9)[:-2], "truncated"),
        ("a.bin", shard([1] * 9)[:100], "truncated"),
        ("a.bin", shard([1, 2, 400, 4, 5]), "ids from 1 to 400"),
        ("a.bin", bytes(8), "--block_size"),
        ("a.bin.gz", gzip.compress(bytes(40)), "unpack"),
        ("a.bin", b"LITPKDS" + bytes(17) + bytes(40), "litgpt"),
        ("a.tokens", np.arange(200, 240, dtype="<u2").tobytes(), "not utf-8"),
        ("a.bin", shard([1] * 9) * 2, "longer than its header"),
    ],
    ids=range(10),
)
def test_bad_token_files_are_refused(name, content, cause, assets, tmp_path, refusal):
    (tmp_path / name).write_bytes(content)
    line = refusal(windows_of, tmp_path / name, assets / "gpt2")
    assert cause in line and name in line


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32"])
def test_wide_token_ids_are_refused_raw_and_read_as_npy(dtype, assets, tmp_path, refusal):
    ids = np.arange(100, 120, dtype=dtype)
    ids.tofile(tmp_path / "train.bin")
    line = refusal(windows_of, tmp_path / "train.bin", assets / "gpt2")
    assert "not 16-bit" in line and ".npy" in line
    (tmp_path / "shards").mkdir()
    for number, part in enumerate(np.split(ids, 2), 1):
        np.save(tmp_path / f"shards/edu_train_{number:06d}.npy", part)
    assert tokens_of(windows_of(tmp_path / "shards", assets / "gpt2")) == ids.tolist()


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.ones(9), "float64"),
        (np.ones((3, 3), int), "(3, 3)"),
        (np.arange(9) - 100, "from -100"),
        ([{}], "Python objects"),
    ],
)
def test_a_npy_file_that_holds_no_tokens_is_refused(array, cause, assets, tmp_path, refusal):
    np.save(tmp_path / "a.npy", array)
    assert cause in refusal(windows_of, tmp_path / "a.npy", assets / "gpt2")


def test_windows_run_over_the_edges_of_more_shards_than_may_be_open(assets, tmp_path, monkeypatch):
    rng, tokenizer, stream = np.random.default_rng(0), AutoTokenizer.from_pretrained(assets / "gpt2"), []
    (folder := tmp_path / "shards").mkdir()
    for number in range(600):
        ids = rng.integers(4, 300, 100_000 if number == 7 else rng.integers(1, 9)).tolist()
        content = [np.array(ids, "<u2").tobytes(), shard(ids), shard(ids, 20240801, "<u4")][number % 3]
        if number % 100 == 50:
            (folder / f"{number:03d}.txt").write_text(f"the cat {number}")
            ids = [*tokenizer.encode(f"the cat {number}"), tokenizer.eos_token_id]
        else:
            (folder / f"{number:03d}.bin").write_bytes(content)
        stream += ids
    files = sorted(folder.iterdir())
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        windows = windows_of(files, assets / "gpt2", size=20)
        assert rows_of(windows).equal(torch.tensor(stream).unfold(0, 21, 20))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert windows.digest == hashlib.sha256(np.array(stream, "<u2").tobytes()).hexdigest()[:16]  # as released
    assert sum(path.stat().st_size for path in folder.glob(".cache/*/*")) < 50_000
    monkeypatch.setattr(gpt2_pretrain, "token_file", None)  # a second start opens no shard
    assert windows_of(files, assets / "gpt2", size=20).digest == windows.digest


def test_start_up_shows_ids_that_are_too_few_for_the_tokenizer(assets, tmp_path):
    np.arange(65, dtype="<u2").tofile(tmp_path / "a.bin")
    job, flags = Job("gpt2", assets, valid=False), f"--max_steps 0 --train_data {tmp_path / 'a.bin'}"
    assert "the largest id is 64, in a vocabulary of 331" in job.run(tmp_path / "run", flags).out
    job.start(tmp_path / "small", flags, "--config_overrides", "vocab_size=65").refuses("run/vocabulary.py")


def test_a_file_that_shrinks_during_a_run_is_refused(assets, tmp_path, refusal):
    np.arange(65, dtype="<u2").tofile(path := tmp_path / "a.bin")
    windows = windows_of(path, assets / "gpt2")
    path.write_bytes(bytes(10))
    assert "has changed" in refusal(rows_of, windows)
