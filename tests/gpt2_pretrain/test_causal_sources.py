"""What gpt2_pretrain.py takes from the model that it is given: its weights and its special tokens."""

import shutil

import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers as hf
from causal_models import build, opening_tokenizer, rows_of, tokens_of, windows_of
from launcher import Ranks, assert_same_bits, checkpoint, metrics
from tiny import KILL, Job, at_step

import common
import gpt2_pretrain as trainer
from trainer_io import disk


def unflagged_job(assets, valid=True):
    job = Job("gpt2", assets, valid)
    job.flags.remove("--from_scratch")
    return job


def test_a_named_model_brings_its_weights_and_keeps_them_on_a_resume(assets, tmp_path):
    job = unflagged_job(assets)
    job.run(tmp_path / "whole", "--max_steps 3")
    model, tokenizer = (kind.from_pretrained(job.model) for kind in (hf.AutoModelForCausalLM, hf.AutoTokenizer))
    windows = torch.tensor([*tokenizer.encode(job.valid.read_text()), 0]).unfold(0, 17, 16)
    expected = model(windows, labels=windows).loss.item()
    assert metrics(tmp_path / "whole", "valid_loss")[0]["valid_loss"] == pytest.approx(expected, rel=1e-6)
    job.start(tmp_path / "broken", "--max_steps 3 --save_steps 1", prelude=at_step(2, KILL)).is_killed()
    Ranks(job.script, ["--output_dir", tmp_path / "broken", "--resume"]).succeeds()
    assert_same_bits(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize(("from_scratch", "peak"), [(True, 6e-4), (False, 1e-4)])
def test_loaded_weights_get_a_lower_learning_rate(from_scratch, peak, assets, tmp_path):
    job = Job("gpt2", assets, valid=False)
    job.flags = [word for word in job.flags if word not in ("--lr", "3e-3")]
    job.run(tmp_path, f"--max_steps 3 --warmup 1 --from_scratch {from_scratch}")
    assert [row["lr"] for row in metrics(tmp_path)] == pytest.approx([peak, peak, peak / 10])


def test_a_run_from_scratch_stays_one_on_a_resume(assets, tmp_path):
    job = unflagged_job(assets, valid=False)
    job.run(tmp_path, "--max_steps 1 --from_scratch --config_overrides n_embd=8")
    assert "from a checkpoint's weights" in job.run(tmp_path, "--max_steps 2 --resume").out
    assert checkpoint(tmp_path)["settings"]["from_scratch"]


def test_no_name_or_a_folder_without_weights_starts_at_random(assets, tmp_path, monkeypatch):
    def starts_at_random(*argv):
        cfg = common.parse_flags(trainer.Config, "", argv)
        trainer.open_source(cfg)
        return cfg.from_scratch

    monkeypatch.chdir(assets)  # here, gpt2 is a folder with weights
    assert starts_at_random() and not starts_at_random("--from_scratch", "false")
    assert not starts_at_random("--model_name_or_path", "gpt2")
    assert starts_at_random("--model_name_or_path", "gpt2", "--from_scratch")
    bare = shutil.copytree(assets / "gpt2", tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    (bare / "train.bin").touch()
    assert starts_at_random("--model_name_or_path", str(bare))
    (bare / "flax_model.msgpack").touch()
    assert not starts_at_random("--model_name_or_path", str(bare))


def test_documents_open_as_the_tokenizer_opens_them_and_with_loaded_weights_windows_too(assets, tmp_path):
    tokenizer, texts = opening_tokenizer(assets), ["a cat sees the dog", "the river " * 60_000]
    source = build("llama", tmp_path / "model", assets, tokenizer)
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    stream = [token for text in texts for token in (*tokenizer.encode(text), tokenizer.eos_token_id)]
    assert stream.count(tokenizer.bos_token_id) == 2
    expected = torch.tensor(stream).unfold(0, 513, 512).clone()
    assert rows_of(windows_of(rows, source, 512, from_scratch=True)).equal(expected)
    expected[:, 0] = tokenizer.bos_token_id
    assert rows_of(windows_of(rows, source, 512, from_scratch=False)).equal(expected)


def test_a_lambada_passage_keeps_its_opening_token_even_where_it_is_cut(assets, tmp_path):
    tokenizer, texts = opening_tokenizer(assets), ["a cat sees the zebra", "a dog " * 20 + "river"]
    source = build("llama", tmp_path / "model", assets, tokenizer, max_position_embeddings=16, initializer_range=0.5)
    lambada = tiny.write_rows(tmp_path / "lambada.jsonl", [{"text": text} for text in texts])
    unflagged_job(assets).run(tmp_path / "run", "--max_steps 0 --model_name_or_path", source, "--lambada_data", lambada)
    model, total = hf.AutoModelForCausalLM.from_pretrained(source), 0
    for text in texts:
        opening, *ids = tokenizer.encode(text)
        ids, count = torch.tensor([opening, *ids[-16:]]), len(tokenizer.tokenize(" " + text.split()[-1]))
        total += F.cross_entropy(model(ids[None, :-1]).logits[0, -count:], ids[-count:], reduction="sum")
    scores = metrics(tmp_path / "run", "valid_loss")[0]
    assert scores["lambada_perplexity"] == pytest.approx((total / 2).exp().item(), rel=1e-4)


def test_sep_ends_a_document_where_there_is_no_end_of_text_token(assets, tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(assets / "bert")
    config = hf.GPT2Config(vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1, tokenizer_class="BertTokenizer")
    tiny.save(tmp_path / "model", hf.GPT2LMHeadModel, config, tokenizer)
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"text": "a cat"}, {"text": "the dog"}])
    assert tokenizer.decode(tokens_of(windows_of(rows, tmp_path / "model"))) == "[CLS] a cat [SEP] [CLS] the dog [SEP]"
    Job("gpt2", assets).run(tmp_path / "run", "--max_steps 1 --model_name_or_path", tmp_path / "model")
    assert disk.read_json(tmp_path / "run/final/generation_config.json")["eos_token_id"] == tokenizer.sep_token_id


@pytest.mark.parametrize(("stated", "exported"), [(2, 0), ([5, 0], [5, 0])])
def test_the_export_has_the_tokenizers_ids_and_the_sources_sampling(stated, exported, assets, tmp_path):
    tokenizer = opening_tokenizer(assets)
    source = build("llama", tmp_path / "model", assets, tokenizer, bos_token_id=1, eos_token_id=stated)
    disk.update_json(source / "generation_config.json", {"temperature": 0.6, "_from_model_config": False})
    unflagged_job(assets).run(tmp_path / "run", "--max_steps 1 --model_name_or_path", source)
    for name in ("final", "best"):
        model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "run" / name)
        for config in (model.config, model.generation_config):
            assert (config.bos_token_id, config.eos_token_id) == (tokenizer.bos_token_id, exported)
        assert model.generation_config.temperature == 0.6  # with no do_sample, which save_pretrained would refuse


def test_a_padding_token_that_ends_texts_is_initialised_and_trained(assets, tmp_path):
    source = build("phi3", tmp_path / "model", assets, pad_token_id=0, tie_word_embeddings=False)
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"text": text} for text in tiny.sentences(20, 0)])
    job = Job("gpt2", assets, valid=False)
    job.run(tmp_path / "run", "--max_steps 1 --lr 0 --model_name_or_path", source, "--train_data", rows)
    state = checkpoint(tmp_path / "run")
    assert state["model"]["model.embed_tokens.weight"][0].std() == pytest.approx(0.02, rel=0.5)
    assert state["optimizers"][0][0]["exp_avg"][0].all()
    assert disk.read_json(tmp_path / "run/final/config.json")["pad_token_id"] == 0


def test_a_family_that_counts_positions_from_its_padding_token_keeps_them(assets, tmp_path):
    source = build("roberta", tmp_path / "model", assets, is_decoder=True, pad_token_id=1, initializer_range=0.5)
    job = unflagged_job(assets)
    job.run(tmp_path / "run", "--max_steps 0 --model_name_or_path", source)
    windows = rows_of(windows_of(shutil.copy(job.valid, tmp_path / "a.txt"), source, 16))
    expected = hf.AutoModelForCausalLM.from_pretrained(source)(windows, labels=windows).loss.item()
    assert metrics(tmp_path / "run", "valid_loss")[0]["valid_loss"] == pytest.approx(expected, rel=1e-5)
