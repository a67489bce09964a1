"""The CUDA path against the CPU's. These skip where there is no GPU."""

import os

import pytest
import torch
from launcher import gradient, metrics
from tiny import KILL, Job, at_step
from transformers import AutoModel

import common
import grad_cache

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
GPUS = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")}
RANKS = min(2, torch.cuda.device_count())


@pytest.mark.parametrize("flags", ["", "--precision bf16", "--precision fp16", "--precision bf16 --compile"])
def test_the_gradient_is_the_cpus(job, flags, tmp_path):
    if job.name == "t5" and "fp16" in flags:
        flags = "--precision bf16 --strategy fsdp"
    shared = "--dropout 0 --max_steps 1 --max_grad_norm 0" + " --optimizer adamw" * (job.name == "t5")
    no_overflow = (
        "import functools, torch\ntorch.amp.GradScaler = functools.partial(torch.amp.GradScaler, init_scale=64.0)"
    )
    job.run(tmp_path / "cpu", shared)
    on_gpus = job.start(tmp_path / "gpu", f"{shared} {flags}", env=GPUS, ranks=RANKS, prelude=no_overflow)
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


def test_a_gpu_checkpoint_resumes_on_a_cpu(assets, tmp_path):
    job = Job("gpt2", assets)
    job.start(tmp_path, "--save_steps 2 --precision fp16", env=GPUS, prelude=at_step(4, KILL)).is_killed()
    assert "resumed from" in job.run(tmp_path, "--resume").out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_replay_repeats_cuda_dropout(dtype, compiled, assets):
    model, outputs = AutoModel.from_pretrained(assets / "bert").train().cuda(), []
    if compiled:
        common.compile_blocks(model, dynamic=True)
    chunk = grad_cache.Chunk(None, torch.randint(5, 20, (3, 16)).cuda(), torch.tensor([16, 7, 4]).cuda())

    def encode(chunk):
        outputs.append(grad_cache.embed(model, "mean", dtype, chunk))
        return outputs[-1]

    grad_cache.cached_backward(encode, [chunk, chunk], lambda e: (e.sum(), torch.randn_like(e)))
    torch.testing.assert_close(outputs[:2], outputs[2:], rtol=0, atol=0.01 * compiled)  # two graphs round differently
    assert not torch.allclose(outputs[0], outputs[1], rtol=0, atol=0.01)
