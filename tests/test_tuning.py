"""The retriever's LoRA, Matryoshka prefixes, end-of-text token and length of run."""

import math
import shutil

import pytest
import tiny
import torch
import torch.distributed as dist
import torch.nn.functional as F
from launcher import CONTEXT, assert_same_bits, checkpoint, metrics
from safetensors.torch import load_file, save_file
from test_grad_cache import ROWS, load
from tiny import KILL, Job, at_step
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

import common
import grad_cache

SETTINGS = [{"lora_rank": 2}, {"matryoshka_dims": [4, 8]}]


def gradients_with_dropout(rank, size, assets, folder):
    """The cached gradient, and plain autograd's through the same chunks with the same dropout, all graphs at once."""
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    world, results = common.World(rank, size, torch.device("cpu"), torch.float32), []
    for settings in SETTINGS:
        flags = {"global_batch_size": 7, "num_negatives": 2, "chunk_sizes": [1], "q_len": 8, "d_len": 16}
        cfg = grad_cache.Config(str(assets / "bert"), dropout=0.3, **flags, **settings)
        model = grad_cache.build_model(cfg, common.load_config(cfg), world).double()
        parameters = [p for p in model.parameters() if p.requires_grad]
        for parameter in (p for p in parameters if not p.any()):
            torch.nn.init.normal_(parameter)  # half of an adapter starts at zero, and the other would get no gradient
        batch = grad_cache.training_batch(load(assets, folder / "rows.jsonl"), 1, cfg)
        cached = grad_cache._gradient_buffer(parameters)
        torch.manual_seed(rank)
        grad_cache.batch_backward(model, batch, cfg, world, torch.amp.GradScaler(enabled=False))
        dist.all_reduce(cached)

        vectors = {}
        for other in range(size):
            chunks = grad_cache.make_chunks(batch, cfg, world._replace(rank=other), 0)
            torch.manual_seed(other)
            for chunk, seed in zip(chunks, torch.randint(2**62, (len(chunks),)).tolist(), strict=True):
                torch.manual_seed(seed)
                vectors.update(
                    zip(chunk.places.tolist(), grad_cache.embed(model, "mean", world.dtype, chunk), strict=True)
                )
        table, losses = torch.stack([vectors[place] for place in sorted(vectors)]), []
        for width in [16, *cfg.matryoshka_dims]:
            for query, (target, *others) in zip(table, batch.positives, strict=False):
                scores = F.cosine_similarity(query[:width], table[7:, :width], dim=-1) / 0.05
                losses.append(scores[[p for p in range(len(scores)) if p not in others]].logsumexp(0) - scores[target])
        plain = torch.autograd.grad(torch.stack(losses).mean(), parameters)
        results.append((cached, torch.cat([part.to_dense().flatten() for part in plain])))
    torch.save(results, folder / f"{rank}.pt")


@pytest.mark.parametrize("ranks", [1, 3])
def test_gradients_equal_plain_autograds_with_dropout_replayed(ranks, assets, tmp_path):
    tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    processes = [
        CONTEXT.Process(target=gradients_with_dropout, args=(r, ranks, assets, tmp_path)) for r in range(ranks)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    for cached, plain in torch.load(tmp_path / "0.pt"):
        assert plain.norm() > 0.1
        torch.testing.assert_close(cached, plain, rtol=1e-8, atol=1e-11)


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


def test_frozen_weights_are_in_the_compute_precision_and_the_export_is_not_rounded(assets, tmp_path, world):
    cfg = grad_cache.Config(str(assets / "bert"), lora_rank=2, output_dir=str(tmp_path))
    config, tokenizer = grad_cache.adopt_model(cfg)
    model = grad_cache.build_model(cfg, config, world._replace(dtype=torch.bfloat16))
    assert {(p.requires_grad, p.dtype) for p in model.parameters()} == {(True, torch.float32), (False, torch.bfloat16)}
    chunk = grad_cache.Chunk(None, torch.ones(2, 3, dtype=torch.int64), torch.tensor([3, 2]))
    assert grad_cache.embed(model, "mean", torch.bfloat16, chunk).dtype == torch.float32
    grad_cache.export(model, tokenizer, cfg, "final")
    weights = [load_file(folder / "model.safetensors") for folder in (assets / "bert", tmp_path / "final")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_last_token_pooling_ends_a_plain_decoders_texts_after_truncation(assets, tmp_path):
    out = (
        Job("grad_cache", assets)
        .run(tmp_path, "--pooling last --max_steps 0 --model_name_or_path", assets / "gpt2")
        .out
    )
    source, exported = (AutoTokenizer.from_pretrained(folder) for folder in (assets / "gpt2", tmp_path / "final"))
    text = "the cat sees a dog near the river"
    assert exported(text, truncation=True, max_length=4).input_ids == [*source(text).input_ids[:3], source.eos_token_id]
    assert "<|endoftext|>', positive" in out
    cfg = grad_cache.Config(str(assets / "gpt2"), pooling="last")
    cfg.begun_in = 1
    assert grad_cache.load_tokenizer(cfg, common.load_config(cfg))(text).input_ids == source(text).input_ids


def test_each_prefix_gets_a_score_and_the_run_resumes_exactly(assets, tmp_path):
    job, flags = Job("grad_cache", assets), "--matryoshka_dims 8 16 4 --save_steps 2 --resume"
    job.run(tmp_path / "whole", flags, ranks=2)
    job.start(tmp_path / "broken", flags, ranks=2, prelude=at_step(4, KILL)).is_killed()
    job.run(tmp_path / "broken", flags, ranks=2)
    assert_same_bits(tmp_path / "whole", tmp_path / "broken")
    scores = metrics(tmp_path / "whole", "ndcg@10")[-1]
    assert len({scores[name] for name in ("ndcg@10", "ndcg@10_dim4", "ndcg@10_dim8")}) == 3
    job.start(tmp_path / "wide", "--matryoshka_dims 17").refuses("--matryoshka_dims", 16)


def test_epochs_and_the_notices(assets, tmp_path):
    job = Job("grad_cache", assets)
    del job.flags[job.flags.index("--max_steps") : job.flags.index("--max_steps") + 2]
    assert "very many epochs" in job.start(tmp_path / "default", prelude=at_step(1, KILL)).is_killed().out
    out = job.run(tmp_path / "still", "--max_epochs 1.5 --lr 0").out
    assert len(metrics(tmp_path / "still")) == math.ceil(1.5 * 37 / 7) and "no evaluation beat step 0" in out
    assert "step 0 (" not in job.run(tmp_path / "learns", "--max_epochs 3 --valid_data", job.train).out


def test_adapters_are_not_merged_into_other_weights(assets, tmp_path, world, refusal):
    cfg = grad_cache.Config(
        str(shutil.copytree(assets / "bert", tmp_path / "m")), lora_rank=2, output_dir=str(tmp_path)
    )
    config, tokenizer = grad_cache.adopt_model(cfg)
    model = grad_cache.build_model(cfg, config, world)
    others = {key: weight + 1 for key, weight in load_file(assets / "bert/model.safetensors").items()}
    (tmp_path / "m/model.safetensors").unlink()
    save_file(others, tmp_path / "m/model.safetensors")
    assert "has changed during the run" in refusal(grad_cache.export, model, tokenizer, cfg, "final")


def test_an_undeclared_first_token_survives_the_added_last_one(assets):
    tokenizer = common.load_tokenizer(cfg := common.Flags(str(assets / "gpt2")), common.load_config(cfg))
    tokenizer.bos_token = None
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("! $A", special_tokens=[("!", 1)])
    before = tokenizer("cat").input_ids
    grad_cache._end_every_text(tokenizer)
    assert before[0] == 1 and tokenizer("cat").input_ids == [*before, tokenizer.eos_token_id]
