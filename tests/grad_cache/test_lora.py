"""The retriever with adapters."""

import shutil

import peft
import pytest
import tiny
import torch
from launcher import checkpoint, metrics
from retrievers import opened
from safetensors.torch import load_file, save_file
from tiny import KILL, Job, at_step
from transformers import AutoModel, AutoTokenizer, MambaConfig, MambaModel, T5EncoderModel

import grad_cache
from trainer_io.exports import Exports, Metric


def export(model, source, cfg, folder):
    grad_cache.export(
        model, source, cfg, Exports(folder, Metric("ndcg@10", "max", None), {"began_with": {}}), "final", 0
    )


@pytest.mark.parametrize(("name", "pooling"), [("gpt2", "last"), ("t5", "mean")])
def test_a_lora_run_resumes_exactly_and_exports_a_merged_model(name, pooling, assets, tmp_path):
    job, flags = Job("grad_cache", assets), f"--pooling {pooling} --save_steps 2 --resume --model_name_or_path"
    lora = [flags, assets / name, "--lora_rank", 2, "--lr", 0.03, "--gradient_checkpointing"]
    job.run(tmp_path / "whole", *lora, "--eval_steps", 1)  # each best/ is a merge, which must not alter training
    job.start(tmp_path / "broken", *lora, "--eval_steps", 0, prelude=at_step(4, KILL)).is_killed()
    job.run(tmp_path / "broken", *lora, "--eval_steps", 0)
    state = checkpoint(tmp_path / "whole")
    torch.testing.assert_close(state["model"], checkpoint(tmp_path / "broken")["model"], rtol=0, atol=0)
    assert all("lora_" in key for key in state["model"]) and len(state["optimizers"][0]) == len(state["model"])

    job.run(tmp_path / "source", flags, assets / name, "--max_steps", 0)
    job.run(tmp_path / "merged", "--max_steps 0 --model_name_or_path", tmp_path / "whole/final")
    first, *_, last = (row["valid_loss"] for row in metrics(tmp_path / "whole", "valid_loss"))
    assert first != last == pytest.approx(metrics(tmp_path / "merged", "valid_loss")[0]["valid_loss"], rel=1e-4)
    source, merged = (load_file(tmp_path / run / "final/model.safetensors") for run in ("source", "whole"))
    changed = {key for key in source if not source[key].equal(merged[key])}
    assert source.keys() == merged.keys() and len(changed) == len(state["model"]) / 2

    base = (AutoModel if name == "gpt2" else T5EncoderModel).from_pretrained(assets / name)
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "whole/final/adapter").merge_and_unload().state_dict()
    torch.testing.assert_close({key: adapted[key] for key in changed}, {key: merged[key] for key in changed})


def test_frozen_weights_are_in_the_compute_precision_and_the_export_is_not_rounded(assets, tmp_path, world):
    cfg, source = opened(assets / "bert", lora_rank=2)
    model = grad_cache.build_model(cfg, source, world._replace(dtype=torch.bfloat16))
    assert {(p.requires_grad, p.dtype) for p in model.parameters()} == {(True, torch.float32), (False, torch.bfloat16)}
    chunk = grad_cache.Chunk(None, torch.ones(2, 3, dtype=torch.int64), torch.tensor([3, 2]))
    assert grad_cache.embed(model, "mean", torch.bfloat16, chunk).dtype == torch.float32
    export(model, source, cfg, tmp_path)
    weights = [load_file(folder / "model.safetensors") for folder in (assets / "bert", tmp_path / "final")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_adapters_are_not_merged_into_other_weights(assets, tmp_path, world, refusal):
    cfg, source = opened(shutil.copytree(assets / "bert", tmp_path / "m"), lora_rank=2)
    model = grad_cache.build_model(cfg, source, world)
    others = {key: weight + 1 for key, weight in load_file(assets / "bert/model.safetensors").items()}
    (tmp_path / "m/model.safetensors").unlink()
    save_file(others, tmp_path / "m/model.safetensors")
    assert "has changed during the run" in refusal(export, model, source, cfg, tmp_path)


def test_lora_on_mamba_is_refused_by_name(assets, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(assets / "gpt2")
    config = MambaConfig(vocab_size=len(tokenizer), hidden_size=8, num_hidden_layers=1, state_size=2)
    tiny.save(tmp_path / "mamba", MambaModel, config, tokenizer)
    job, flags = Job("grad_cache", assets, valid=False), "--max_steps 1 --pooling last --model_name_or_path"
    job.start(tmp_path / "lora", flags, tmp_path / "mamba", "--lora_rank", 2).refuses("--lora_rank", "MambaModel")
    job.run(tmp_path / "full", flags, tmp_path / "mamba")
