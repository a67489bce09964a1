"""--compile, with a backend that counts graphs and runs them as they are, and once with Inductor."""

import shutil

import pytest
import torch
from causal_models import FAMILIES, build
from launcher import checkpoint, gradient, metrics
from tiny import Job

COUNTING = """
import sys, torch
def backend(graph, inputs, options=None):
    print("compiled a graph", flush=True)
    if "agd" in sys.argv:  # a site's backward pass draws its noise again, and it is AOTAutograd that sees to that
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
    return graph.forward
compile = torch.compile
torch.compile = lambda function, **options: compile(function, backend=backend, fullgraph=True, **options)
"""
# Scalar kernels, since probing for vector instructions and compiling their headers is slow.
SCALAR = """
from torch._inductor import config, cpu_vec_isa
cpu_vec_isa.valid_vec_isa_list = list
config.cpp_cache_precompile_headers = False
"""


def test_compiling_changes_nothing_and_new_lengths_need_no_new_graph(job, tmp_path):
    del job.flags[6:8]  # evaluation has graphs of its own
    flags = "--max_steps 8" + " --dropout_mode agd --gradient_checkpointing" * (job.name == "gpt2")
    job.run(tmp_path / "plain", flags)
    out = job.run(tmp_path / "compiled", flags, "--compile", prelude=COUNTING).out
    # At most one for each of: with a gradient or without, padded or not, one row or more. The lengths number dozens.
    assert 0 < out.count("compiled a graph") <= 8
    losses = [[row["loss"] for row in metrics(tmp_path / name)] for name in ("plain", "compiled")]
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
    assert list(checkpoint(tmp_path / "compiled")["model"]) == list(checkpoint(tmp_path / "plain")["model"])


def test_another_causal_family_compiles_whole_blocks(assets, tmp_path):
    source = build("qwen3", tmp_path / "model", assets, **FAMILIES["qwen3"][0])
    job, flags = Job("gpt2", assets, valid=False), f"--model_name_or_path {source} --max_steps 1 --global_batch_size 2"
    job.run(tmp_path / "plain", flags)
    assert job.run(tmp_path / "compiled", flags, "--compile", prelude=COUNTING).out.count("compiled a graph") == 2
    torch.testing.assert_close(gradient(tmp_path / "compiled"), gradient(tmp_path / "plain"))


def test_a_compiled_adversary_stays_inside_its_block(assets, tmp_path):
    job, flags = Job("gpt2", assets, valid=False), "--dropout_mode agd --max_steps 1 --global_batch_size 2"
    job.run(tmp_path / "plain", flags)
    out = job.run(tmp_path / "compiled", flags, "--compile", prelude=COUNTING).out
    assert out.count("compiled a graph") == 3  # the blocks, the embedding's dropout and the loss
    torch.testing.assert_close(gradient(tmp_path / "compiled"), gradient(tmp_path / "plain"))


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs g++")
def test_inductor_gives_the_same_dropout_loss_and_gradient(assets, tmp_path):
    job, flags = Job("gpt2", assets, valid=False), "--dropout 0.3 --global_batch_size 2 --max_steps 1"
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "kernels"), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    job.run(tmp_path / "plain", flags)
    job.run(tmp_path / "compiled", flags, "--compile", env=env, prelude=SCALAR)
    assert list(tmp_path.glob("kernels/**/*.so"))
    assert metrics(tmp_path / "compiled")[0]["loss"] == pytest.approx(metrics(tmp_path / "plain")[0]["loss"], rel=1e-5)
    expected = gradient(tmp_path / "plain")
    assert (gradient(tmp_path / "compiled") - expected).norm() < 1e-4 * expected.norm()


def test_ddp_leaves_a_compiled_block_whole(assets, tmp_path):
    flags = "--config_overrides n_embd=256 --max_steps 1 --global_batch_size 2 --compile"  # over DDP's first bucket
    assert Job("gpt2", assets, valid=False).run(tmp_path, flags, prelude=COUNTING).out.count("compiled a graph") == 2
