"""Large inputs take memory in proportion to a batch, or get a quick refusal."""

import dataclasses
import gzip
import json
import re

import numpy as np
import pytest
import tiny
from tiny import Job
from transformers import AutoTokenizer

import common
import t5_span
from trainer_io import cache, readers

# The job may take 700 MB more than the imports have, and says how much it took.
CAPPED = """
import re, resource
def size(name): return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (size("VmData") + 700 * 2**20,) * 2)
"""


def test_a_compressed_array_is_refused_at_a_stated_size(assets, tmp_path):
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(b"[") + gzip.compress(b'{"text": "a"},' * 10**6) * 300)  # 4 GB
    running = Job("gpt2", assets).start(tmp_path, "--train_data", tmp_path / "a.json.gz", prelude=CAPPED)
    running.refuses("256,000,000", "unpack")


def test_the_limit_is_on_compressed_arrays_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_PACKED_ARRAY", 100)
    (tmp_path / "a.json").write_text(json.dumps([{"text": "a"}] * 50))
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(b'{"text": "a"}\n' * 50))
    assert [len(list(readers.json_rows(tmp_path / name, "utf-8"))) for name in ("a.json", "b.json.gz")] == [50, 50]


def test_one_very_long_line_fits_under_a_cap(job, tmp_path):
    text = "a cat sees a dog " * 300_000  # tokenised whole, these 5 million characters would take over a gigabyte
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"query": "cat", "positive": text, "text": text}])
    Job(job.name, job.model.parent, valid=False).run(tmp_path, "--max_steps 1 --train_data", path, prelude=CAPPED)


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_cutting_a_long_text_changes_no_id(name, assets):
    tokenizer = AutoTokenizer.from_pretrained(assets / name)
    encode = t5_span.plain_encoder(tokenizer) if name == "t5" else lambda texts: tokenizer(texts)["input_ids"]
    text = "".join(np.random.default_rng(0).choice([*tiny.WORDS, *" " * 20, *"\n\t.", "'s"], 3000))
    parts = list(cache.text_parts(text, 90))
    assert max(map(len, parts)) <= 90 and [token for ids in encode(parts) for token in ids] == encode([text])[0]


def test_every_number_has_a_limit(job, refusal):
    config = __import__(re.sub(r"\.py$", "", job.script)).Config
    for entry in dataclasses.fields(config):
        if entry.init and isinstance(entry.default, int | None) and re.search(r"\bint\b", str(entry.type)):
            assert f"--{entry.name}" in refusal(common.parse_flags, config, "", [f"--{entry.name}", str(10**30)])
