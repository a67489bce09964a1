"""Loading and exporting a model, in all four trainers."""

import shutil

import pytest
import tiny
import torch
import transformers as hf
from launcher import checkpoint
from tiny import Job

import common
from trainer_io import disk
from trainer_io.models import Source


def test_the_export_has_the_sources_dropout_length_and_tokenizer(job, tmp_path):
    job.run(tmp_path, "--dropout 0 --max_steps 1")
    was, now = disk.read_json(job.model / "config.json"), disk.read_json(tmp_path / "final/config.json")
    kept = [name for name in was if "drop" in name or name == "use_cache"]
    assert 0.1 in map(was.get, kept) and [now[name] for name in kept] == [was[name] for name in kept]
    if job.name != "pixels":
        assert (tmp_path / "final/tokenizer.json").read_bytes() == (job.model / "tokenizer.json").read_bytes()
    if job.name == "grad_cache":
        assert (
            disk.read_json(tmp_path / "final/sentence_bert_config.json")["max_seq_length"] == 512
        )  # and not --d_len 24


def test_transposed_weights_train_as_contiguous_ones(job, tmp_path):
    shutil.copytree(job.model, tmp_path / "model")
    weights = hf.modeling_utils.load_state_dict(str(job.model / "model.safetensors"))
    torch.save({k: w.t().contiguous().t() for k, w in weights.items()}, tmp_path / "model/pytorch_model.bin")
    (tmp_path / "model/model.safetensors").unlink()
    flags = "--from_scratch false --max_steps 2" + " --strategy fsdp" * (job.name == "t5")
    job.run(tmp_path / "plain", flags)
    job.run(tmp_path / "transposed", flags, "--model_name_or_path", tmp_path / "model")
    torch.testing.assert_close(
        *(checkpoint(tmp_path / name)["model"] for name in ("plain", "transposed")), rtol=0, atol=0
    )


def test_a_resume_knows_the_model_by_its_content(job, tmp_path):
    flags = "--resume --from_scratch false --max_steps 1 --model_name_or_path"
    job.run(tmp_path / "run", flags, shutil.copytree(job.model, tmp_path / "model"))
    moved = (tmp_path / "model").rename(tmp_path / "moved")
    assert "resumed from" in job.run(tmp_path / "run", flags, moved).out
    moved.rename(tmp_path / "model")
    shutil.copy(tmp_path / "run/final/model.safetensors", tmp_path / "model")
    job.start(tmp_path / "run", flags, tmp_path / "model").refuses("--model_name_or_path has changed")


def test_overrides_reach_the_settings_that_derive_from_them(assets):
    overrides = "feed_forward_proj=gated-silu,tie_word_embeddings=false"
    config = Source(common.Flags(str(assets / "t5"), config_overrides=overrides)).config
    assert (config.dense_act_fn, config.is_gated_act, config.scale_decoder_outputs) == ("silu", True, False)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("gpt2", "attn_pdrop=0.1"),
        ("gpt2", "n_ctx=256"),
        ("gpt2", "n_layer=1,n_layer=2"),
        ("gpt2", "n_embd=16,hidden_size=8"),
        ("t5", "tie_word_embeddings=true"),
        ("pixels", "resid_pdrop=0.3"),
        ("grad_cache", "dtype=bfloat16"),
    ],
)
def test_an_override_that_would_have_no_effect_is_refused(name, overrides, assets, tmp_path):
    job = Job(name, assets)
    disk.update_json(shutil.copytree(job.model, tmp_path / "model") / "config.json", {"n_ctx": 1024})
    running = job.start(tmp_path / "run", f"--config_overrides {overrides} --model_name_or_path", tmp_path / "model")
    running.refuses("--config_overrides", overrides.partition("=")[0])


def test_an_unmerged_adapter_is_refused(job, tmp_path):
    (shutil.copytree(job.model, tmp_path / "model") / "adapter_config.json").write_text("{}")
    job.start(tmp_path / "run", "--from_scratch false --model_name_or_path", tmp_path / "model").refuses("adapter")


def test_code_of_a_models_own_is_named_and_never_run(assets, tmp_path):
    model, job = shutil.copytree(assets / "bert", tmp_path / "model"), Job("grad_cache", assets, valid=False)
    flags = f"--max_steps 0 --model_name_or_path {model}"
    disk.update_json(model / "config.json", {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}})
    assert "auto_map names code" in job.run(tmp_path / "run", flags).out
    assert "auto_map" not in disk.read_json(tmp_path / "run/final/config.json")
    disk.update_json(model / "config.json", {"num_hidden_layers": 2})
    job.start(tmp_path / "unfit", flags).refuses("no stock BertModel")
    disk.update_json(model / "config.json", {"model_type": "their_own"})
    job.start(tmp_path / "unknown", flags).refuses("does not load")


def test_a_config_with_a_text_config_is_refused(tmp_path, refusal):
    hf.CLIPConfig().save_pretrained(tmp_path)
    assert "text_config" in refusal(Source, common.Flags(str(tmp_path)))


@pytest.mark.parametrize("name", ["grad_cache", "gpt2", "t5"])
def test_an_id_past_the_table_is_refused_only_in_the_data(name, assets, tmp_path):
    job = Job(name, assets, valid=False)
    tokenizer = hf.AutoTokenizer.from_pretrained(model := shutil.copytree(job.model, tmp_path / "model"))
    spare = disk.read_json(model / "config.json")["vocab_size"] - len(tokenizer)
    tokenizer.add_tokens([*(f"<spare{n}>" for n in range(spare)), "<image>"])
    tokenizer.save_pretrained(model)
    job.run(tmp_path / "run", "--max_steps 1 --model_name_or_path", model)
    rows = tiny.write_rows(tmp_path / "a.jsonl", [dict.fromkeys(("text", "query", "positive"), "a <image> cat")])
    job.start(tmp_path / "other", "--model_name_or_path", model, "--train_data", rows).refuses("<image>")


def test_half_precision_files_give_fp32_weights(assets, tmp_path):
    hf.AutoModel.from_pretrained(assets / "bert", dtype=torch.bfloat16).save_pretrained(tmp_path)
    for from_scratch in (False, True):
        cfg = common.Flags(str(tmp_path), from_scratch=from_scratch)
        assert Source(cfg).load_model(hf.AutoModel).dtype == torch.float32


def test_config_overrides(assets, refusal):
    config = Source(common.Flags(str(assets / "gpt2"), config_overrides="n_inner=7, scale_attn_weights=False")).config
    assert (config.n_inner, config.scale_attn_weights) == (7, False)
    assert "n_layers" in refusal(Source, common.Flags(str(assets / "gpt2"), config_overrides="n_layers=1"))
