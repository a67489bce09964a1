"""The CUDA path against the CPU's. These skip where there is no GPU."""

import os

import pytest
import torch
from causal_models import GROUPED, build
from launcher import gradient, metrics
from tiny import KILL, Job, adamw, at_step
from transformers import AutoModel, Qwen3Config

import common
import grad_cache
from trainer_io import kernels

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
GPUS = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")}
NO_OVERFLOW = "import functools, torch\ntorch.amp.GradScaler = functools.partial(torch.amp.GradScaler, init_scale=64.0)"
RANKS = min(2, torch.cuda.device_count())


@pytest.mark.parametrize("flags", ["", "--precision bf16", "--precision fp16", "--precision bf16 --compile"])
def test_the_gradient_is_the_cpus(job, flags, tmp_path):
    if job.name == "t5" and "fp16" in flags:
        flags = "--precision bf16 --strategy fsdp"
    shared = "--dropout 0 --max_steps 1 --max_grad_norm 0" + adamw(job)
    job.run(tmp_path / "cpu", shared)
    on_gpus = job.start(tmp_path / "gpu", f"{shared} {flags}", env=GPUS, ranks=RANKS, prelude=NO_OVERFLOW)
    assert "x cuda" in on_gpus.wait(seconds=600).succeeds().out  # compiling from cold takes minutes
    expected = gradient(tmp_path / "cpu")
    assert (gradient(tmp_path / "gpu").cpu() - expected).norm() < (0.15 if flags else 0.01) * expected.norm()


def test_a_run_resumes_on_the_gpu_with_the_same_dropout(job, tmp_path):
    flags = "--save_steps 2 --resume" + " --dropout_mode agd --optimizer muon" * (job.name == "gpt2")
    job.run(tmp_path / "whole", flags, env=GPUS, ranks=RANKS)
    job.start(tmp_path / "broken", flags, env=GPUS, ranks=RANKS, prelude=at_step(4, KILL)).is_killed()
    job.run(tmp_path / "broken", flags, env=GPUS, ranks=RANKS)
    whole, broken = ([row["loss"] for row in metrics(tmp_path / name)] for name in ("whole", "broken"))
    assert broken == pytest.approx(whole, rel=2e-3)


@pytest.mark.parametrize("flags", ["", "--precision fp16", "--precision bf16 --compile --gradient_checkpointing"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_sharded_causal_model_has_the_cpus_gradient(family, flags, assets, tmp_path):
    model = assets / "gpt2" if family == "gpt2" else build(family, tmp_path / "model", assets, **GROUPED)
    job, shared = Job("gpt2", assets), f"--model_name_or_path {model} --from_scratch false --max_steps 1 --dropout 0"
    job.run(tmp_path / "cpu", shared)
    on_gpus = job.start(
        tmp_path / "gpu", f"{shared} {flags} --strategy fsdp", env=GPUS, ranks=RANKS, prelude=NO_OVERFLOW
    )
    assert "x cuda" in on_gpus.wait(seconds=600).succeeds().out
    expected = gradient(tmp_path / "cpu")
    assert (gradient(tmp_path / "gpu").cpu() - expected).norm() < (0.15 if flags else 0.01) * expected.norm()


def test_a_gpu_checkpoint_resumes_on_a_cpu(assets, tmp_path):
    job = Job("gpt2", assets)
    job.start(tmp_path, "--save_steps 2 --precision fp16", env=GPUS, prelude=at_step(4, KILL)).is_killed()
    assert "resumed from" in job.run(tmp_path, "--resume").out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_replay_repeats_cuda_dropout(dtype, compiled, assets):
    model, outputs = AutoModel.from_pretrained(assets / "bert").train().cuda(), []
    if compiled:
        kernels.compile_blocks(model, dynamic=True)
    chunk, mask = torch.randint(5, 20, (3, 16)).cuda(), (torch.arange(16) < torch.tensor([[16], [7], [4]])).cuda()

    def encode(chunk):
        with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
            outputs.append(torch.nn.functional.normalize(model(chunk, mask).last_hidden_state.float().mean(dim=1)))
        return outputs[-1]

    grad_cache.cached_backward(encode, [chunk, chunk], lambda e: (e.sum(), torch.randn_like(e)))
    torch.testing.assert_close(outputs[:2], outputs[2:], rtol=0, atol=0.01 * compiled)  # two graphs round differently
    assert not torch.allclose(outputs[0], outputs[1], rtol=0, atol=0.01)


def test_grouped_queries_in_fp32_keep_no_matrix_of_scores():
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
    config = Qwen3Config(vocab_size=9, num_attention_heads=4, num_key_value_heads=2, **shape)
    kernels.pick_attention(config, common.World(0, 1, torch.device("cuda"), torch.float32), True, 8192)
    model, ids = AutoModel.from_config(config).cuda(), torch.randint(9, (1, 8192)).cuda()
    torch.cuda.reset_peak_memory_stats()
    before, states = torch.cuda.memory_allocated(), model(ids, use_cache=False).last_hidden_state
    assert torch.cuda.max_memory_allocated() - before < 8192**2 * 4  # the scores of one head
    model.set_attn_implementation("eager")
    torch.testing.assert_close(states[:, :64], model(ids[:, :64]).last_hidden_state, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_another_family_has_the_cpus_gradient(family, assets, tmp_path):
    model = build(family, tmp_path / "model", assets, num_key_value_heads=1, head_dim=8, intermediate_size=32)
    job, flags = Job("gpt2", assets), f"--model_name_or_path {model} --max_steps 1 --max_grad_norm 0"
    job.run(tmp_path / "cpu", flags)
    job.run(tmp_path / "gpu", flags, "--precision", "bf16", env=GPUS)
    expected = gradient(tmp_path / "cpu")
    assert (gradient(tmp_path / "gpu").cpu() - expected).norm() < 0.15 * expected.norm()
