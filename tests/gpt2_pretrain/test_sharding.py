"""--strategy fsdp against the replicated run, on real ranks."""

import shutil

import pytest
import torch
from causal_models import GROUPED, build
from launcher import assert_same_bits, checkpoint, gradient, metrics
from tiny import KILL, Job, at_step, sentences, write_rows
from transformers import AutoModelForCausalLM

ONE_STEP = "--dropout_mode none --max_steps 1 --max_grad_norm 0"
SHARDED = ("--strategy", "fsdp")


def assert_same_scores(one, other, rel=1e-5):
    for row, expected in zip(metrics(one, "step"), metrics(other, "step"), strict=True):
        assert row.pop("sample", None) == expected.pop("sample", None)
        assert row == pytest.approx(expected, rel=rel)


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3"])
def test_the_gradient_scores_and_export_are_the_replicated_ones(family, tied, assets, tmp_path):
    settings = {"n_inner": 24} if family == "gpt2" else GROUPED
    model = build(family, tmp_path / "model", assets, num_hidden_layers=2, tie_word_embeddings=tied, **settings)
    # Each family starts once from its weights, and once from the seed.
    job, flags = Job("gpt2", assets), f"{ONE_STEP} --model_name_or_path {model} --from_scratch {tied}"
    job.run(tmp_path / "ddp", flags)
    expected = gradient(tmp_path / "ddp")
    for ranks in (1, 2, 3):
        job.run(run := tmp_path / str(ranks), flags, *SHARDED, "--gradient_checkpointing", ranks == 2, ranks=ranks)
        assert (gradient(run) - expected).norm() < 1e-5 * expected.norm()
        assert_same_scores(run, tmp_path / "ddp")
    exported = AutoModelForCausalLM.from_pretrained(run / "final")
    assert (exported.lm_head.weight is exported.get_input_embeddings().weight) == tied
    torch.testing.assert_close(dict(exported.named_parameters()), checkpoint(run)["model"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("mixtral", {"num_local_experts": 4, "intermediate_size": 32}), ("gemma2", {"final_logit_softcapping": 30.0})],
)
def test_a_model_whose_loss_is_not_tiled_from_bf16_files(family, settings, assets, tmp_path):
    model = build(family, tmp_path / "model", assets, **GROUPED | settings)
    AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).save_pretrained(model)
    job, flags = Job("gpt2", assets, valid=False), f"{ONE_STEP} --model_name_or_path {model} --from_scratch false"
    job.run(tmp_path / "ddp", flags, ranks=2)
    job.run(tmp_path / "fsdp", flags, *SHARDED, ranks=2)
    expected = gradient(tmp_path / "ddp")
    assert (gradient(tmp_path / "fsdp") - expected).norm() < 1e-5 * expected.norm()


def test_in_bf16_the_weights_stay_fp32(assets, tmp_path):
    job = Job("gpt2", assets)
    job.run(tmp_path / "fp32", ONE_STEP)
    job.run(tmp_path / "bf16", ONE_STEP, *SHARDED, "--precision", "bf16", ranks=2)
    assert {weight.dtype for weight in checkpoint(tmp_path / "bf16")["model"].values()} == {torch.float32}
    expected = gradient(tmp_path / "fp32")
    assert 0 < (gradient(tmp_path / "bf16") - expected).norm() < 0.03 * expected.norm()


def test_a_killed_run_ends_with_the_same_bits_and_may_change_its_ranks_and_strategy(assets, tmp_path):
    job, flags = Job("gpt2", assets), "--save_steps 2 --eval_steps 3 --resume --dropout_mode none"
    job.run(tmp_path / "whole", flags, *SHARDED, ranks=3)
    job.start(tmp_path / "fsdp", flags, *SHARDED, ranks=3, prelude=at_step(4, KILL)).is_killed()
    shutil.copytree(tmp_path / "fsdp", tmp_path / "changed")
    job.run(tmp_path / "fsdp", flags, ranks=3)
    assert_same_bits(tmp_path / "whole", tmp_path / "fsdp")
    job.start(tmp_path / "changed", flags, "--strategy", "ddp", prelude=at_step(5, KILL)).is_killed()
    job.run(tmp_path / "changed", flags, *SHARDED, ranks=2)
    assert_same_scores(tmp_path / "changed", tmp_path / "whole", rel=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_an_evaluation_that_saves_nothing_leaves_no_gradient_behind(name, assets, tmp_path):
    """With no learning, no evaluation after the first writes best/."""
    job = Job(name, assets)
    for every in (0, 1):
        job.run(tmp_path / str(every), f"--lr 0 --max_steps 4 --eval_steps {every}", *SHARDED)
    assert metrics(tmp_path / "1") == metrics(tmp_path / "0")


def test_lambada_alone_on_ranks_with_unequally_many_passages(assets, tmp_path):
    passages = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in sentences(17, 0)])
    job, flags = Job("gpt2", assets, valid=False), f"--max_steps 0 --lambada_data {passages}"
    job.run(tmp_path / "ddp", flags)
    job.run(tmp_path / "fsdp", flags, *SHARDED, ranks=2)
    assert_same_scores(tmp_path / "fsdp", tmp_path / "ddp")


@pytest.mark.parametrize("flags", ["--optimizer muon", "--dropout_mode agd"])
def test_what_needs_whole_matrices_is_refused_before_the_model_loads(flags, assets, tmp_path):
    Job("gpt2", assets).start(tmp_path, flags, *SHARDED, "--model_name_or_path", "no/such").refuses(flags, "ddp")


PEAK = """
import os, re, threading, time
from trainer_io.checkpoints import Checkpoints
from trainer_io.models import Source
def anonymous(): return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
seen, load_model = [], Source.load_model
def watch():
    while True: seen.append(anonymous()), time.sleep(0.002)
def load(*arguments, **options):
    seen or threading.Thread(target=watch, daemon=True).start()
    return load_model(*arguments, **options)
def attach(self, model, *_):
    os.write(1, f"added {(max(seen) - seen[0]) / (4 * model.num_parameters())}\\n".encode())
    raise SystemExit(0)
Source.load_model, Checkpoints.attach = load, attach
"""


@pytest.mark.parametrize("from_scratch", [True, False])
def test_no_rank_holds_the_whole_model(from_scratch, assets, tmp_path):
    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 12}  # 200 MB
    model = build("llama", tmp_path / "model", assets, dtype=torch.bfloat16, **shape)
    flags = f"--model_name_or_path {model} --from_scratch {from_scratch}"
    out = Job("gpt2", assets, valid=False).run(tmp_path / "run", flags, *SHARDED, ranks=4, prelude=PEAK).out
    added = [float(line.split()[1]) for line in out.splitlines() if line.startswith("added")]
    assert len(added) == 4 and 0 < min(added) <= max(added) < 0.5
