"""Other people's T5s and tokenizers: what goes in comes back, and the tokenizer decides the special tokens."""

import shutil

import numpy as np
import pytest
import sentencepiece
import tiny
import torch
import transformers as hf
from launcher import metrics
from t5_models import build_t5, corpus
from tiny import Job

import t5_span
from trainer_io import cache, disk


def of_text(model, text):
    (path := model.parent / "a.txt").write_text(text, "utf-8")
    return corpus(model, path)[0]


@pytest.mark.parametrize("kind", ["v1.0", "v1.1", "flan", "mt5", "byt5"])
def test_a_t5_comes_back(kind, assets, tmp_path):
    source, job = build_t5(kind, tmp_path / "source", assets), Job("t5", assets, valid=False)
    job.run(tmp_path / "1", "--max_steps 0 --model_name", source)
    job.run(tmp_path / "2", "--max_steps 0 --model_name", tmp_path / "1/final")
    results = []
    for folder in (source, tmp_path / "2/final"):
        inputs = hf.AutoTokenizer.from_pretrained(folder)("a cat <extra_id_0> sees", return_tensors="pt")
        model = hf.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
        results.append(model(**inputs, labels=inputs["input_ids"]).logits)
        assert disk.read_json(folder / "config.json")["tie_word_embeddings"] == (kind == "v1.0")
    assert results[0].equal(results[1])
    assert (tmp_path / "2/final/tokenizer_config.json").read_bytes() == (source / "tokenizer_config.json").read_bytes()


def test_byt5s_sentinels_count_down_from_258(assets, tmp_path):
    source, _ = t5_span.make_pair(of_text(build_t5("byt5", tmp_path / "byt5", assets), "a cat sees a dog " * 9), 0)
    assert [token for token in source if token > 130][:3] == [258, 257, 256]


@pytest.mark.parametrize("byte_fallback", [False, True])
def test_a_folder_with_spiece_model_alone_gives_sentencepieces_ids(byte_fallback, assets, tmp_path):
    shutil.copytree(assets / "mt5", folder := tmp_path / "mt5", ignore=shutil.ignore_patterns("token*"))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*tiny.sentences(200, 0), *["1 4 0 x > <"] * 20]),
        model_prefix=folder / "spiece",
        vocab_size=300 if byte_fallback else 44,
        hard_vocab_limit=False,
        byte_fallback=byte_fallback,
        minloglevel=2,
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    )
    disk.update_json(folder / "config.json", {"vocab_size": 512})
    text = "the cat sees 天地 near <0x41> é" if byte_fallback else "the cat sees a dog"
    expected = sentencepiece.SentencePieceProcessor(str(folder / "spiece.model")).encode(text)
    assert of_text(folder, text)[0][1:].tolist() == [*expected, 1] and 2 not in expected


def test_overrides_reach_the_settings_that_derive_from_them(assets):
    overrides = "feed_forward_proj=gated-silu,tie_word_embeddings=false"
    config = t5_span.open_source(t5_span.Config(str(assets / "t5"), config_overrides=overrides)).config
    assert (config.dense_act_fn, config.is_gated_act, t5_span.shares_head(config)) == ("silu", True, False)


def test_cutting_a_long_text_changes_no_id(assets):
    encode = t5_span.plain_encoder(hf.AutoTokenizer.from_pretrained(assets / "t5"))
    text = "".join(np.random.default_rng(0).choice([*tiny.WORDS, *" " * 20, *"\n\t.", "'s"], 3000))
    parts = list(cache.text_parts(text, 90))
    assert max(map(len, parts)) <= 90 and [token for ids in encode(parts) for token in ids] == encode([text])[0]


@pytest.mark.parametrize(
    ("stated", "start"),
    [
        ({"eos_token_id": 7, "pad_token_id": 1, "decoder_start_token_id": 1}, 0),
        ({"decoder_start_token_id": 9}, 0),
        ({"decoder_start_token_id": 1}, 1),  # a model that was trained to start from its end-of-sequence token
    ],
)
def test_the_tokenizer_decides_the_special_tokens(stated, start, assets, tmp_path):
    folder, names = shutil.copytree(assets / "t5", tmp_path / "model"), ("config.json", "generation_config.json")
    for name in names:
        disk.update_json(folder / name, stated)
    disk.update_json(folder / "generation_config.json", {"temperature": 0.6})
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"source": "the cat", "target": "a dog"}])
    Job("t5", assets).run(tmp_path / "run", "--max_steps 0 --model_name", folder, "--valid_data", rows)
    right = {"eos_token_id": 1, "pad_token_id": 0, "decoder_start_token_id": start}
    assert all(disk.read_json(tmp_path / "run/final" / name).items() >= right.items() for name in names)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "run/final")
    inputs = hf.AutoTokenizer.from_pretrained(folder)("the cat", text_target="a dog", return_tensors="pt")
    assert metrics(tmp_path / "run", "valid_loss")[0]["valid_loss"] == pytest.approx(model(**inputs).loss.item())


def test_special_tokens_under_other_names_stay_text_too():
    pieces = [(name, 0.0) for name in ("[PAD]", "[END]", "<unk>")] + [(piece, -5.0) for piece in "▁[]PADEN"]
    tokenizer = hf.T5Tokenizer(vocab=pieces, pad_token="[PAD]", eos_token="[END]", extra_ids=0)
    (ids,) = t5_span.plain_encoder(tokenizer)(["A [END] [PAD]"])
    assert "".join(tokenizer.convert_ids_to_tokens(ids)) == "▁A▁[END]▁[PAD]" and min(ids) > 2
