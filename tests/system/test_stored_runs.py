"""What a release of each format stored goes on with today's code, to the losses that it would have had."""

import json
import shutil

import numpy as np
import pytest
import torch
from causal_models import build
from launcher import Ranks, metrics
from PIL import Image
from releases import code_of
from retrievers import sentence_model
from tiny import KILL, Job, at_step, put, sentences, write_rows
from transformers import AutoModel


def assert_same_rows(whole, broken):
    for key in ("loss", "lr", "valid_loss", "gen_grad_norm"):
        expected, got = ({row["step"]: row[key] for row in metrics(run, key)} for run in (whole, broken))
        assert got == pytest.approx(expected, abs=1e-5, rel=1e-5), key


def assert_goes_on(job, release, folder, *flags, repeated=False):
    """Take a run of the release back to step 3, and resume it twice, from its folder alone or by the whole command."""
    whole, broken = folder / "whole", folder / "broken"
    job.run(whole, "--save_steps 3 --eval_steps 3", *flags, **code_of(release))
    shutil.copytree(whole, broken, ignore=shutil.ignore_patterns("step_000006", "final"))
    argv = [*(job.argv(broken, "", *flags) if repeated else []), "--output_dir", broken, "--resume"]
    argv += ["--cache_dir", folder / "cache"]
    out = Ranks(job.script, argv, prelude=at_step(4, "os.kill(os.getpid(), signal.SIGTERM)")).succeeds().out
    out += Ranks(job.script, argv).succeeds().out  # from a checkpoint of today's format
    assert "step_000003" in out and "other examples" not in out and "best_earlier" not in out
    assert_same_rows(whole, broken)


@pytest.mark.parametrize(
    ("number", "name", "flags"),
    [
        (1, "grad_cache", ""),
        (1, "gpt2", "--dropout_mode agd --gen_steps 1"),
        (1, "t5", ""),
        (1, "pixels", ""),
        (2, "grad_cache", "--lora_rank 2 --matryoshka_dims 8"),
        (2, "gpt2", "--dropout_mode agd --train_data {shards} --valid_data {shards}"),
        (2, "t5", "--optimizer adamw_rms --min_lr 1e-4"),
        (2, "pixels", "--head columns --optim muon"),
        (3, "grad_cache", ""),
        (3, "gpt2", "--from_scratch false --optimizer muon"),
        (3, "t5", "--save_top_k 1 --global_batch_size 16 --monitor valid_accuracy"),
        (3, "pixels", "--head mixture --binary --monospace --templates 32"),
    ],
)
def test_a_released_run_goes_on(number, name, flags, releases, assets, tmp_path):
    (shards := tmp_path / "shards").mkdir()
    for seed, stem in enumerate(("edu_train_1", "edu_train_2", "edu_val_0")):
        np.save(shards / stem, np.random.default_rng(seed).integers(0, 300, 99))
    assert_goes_on(
        Job(name, assets), releases[number], tmp_path, "--dropout", 0.2, *flags.format(shards=shards).split()
    )


def job_of_defaults(name, assets):
    """It leaves out the flags whose defaults have changed."""
    job = Job(name, assets)
    job.flags = [word for word in job.flags if word not in ("--from_scratch", "--lr", "3e-3")]
    return job


@pytest.mark.parametrize(("number", "name"), [(1, "gpt2"), (1, "pixels"), (2, "pixels"), (3, "gpt2"), (3, "pixels")])
def test_the_old_command_keeps_the_old_defaults(number, name, releases, assets, tmp_path):
    assert_goes_on(job_of_defaults(name, assets), releases[number], tmp_path, repeated=True)


@pytest.mark.parametrize("number", [1, 3])
def test_a_released_run_from_loaded_weights_keeps_its_learning_rate(number, releases, assets, tmp_path):
    assert_goes_on(job_of_defaults("gpt2", assets), releases[number], tmp_path, "--from_scratch", "false")


@pytest.mark.parametrize("name", ["gpt2", "pixels"])
def test_a_released_run_with_no_checkpoint_starts_again_as_it_began(name, releases, assets, tmp_path):
    job = job_of_defaults(name, assets)
    job.run(tmp_path / "whole", **code_of(releases[3]))
    job.start(tmp_path / "broken", **code_of(releases[3], at_step(2, KILL))).is_killed()
    Ranks(job.script, ["--output_dir", tmp_path / "broken", "--resume"]).succeeds()
    assert_same_rows(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize(
    ("family", "settings", "overrides"),
    [
        ("mixtral", {"num_local_experts": 4, "router_aux_loss_coef": 1.0}, ""),
        ("lfm2", {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}, "num_hidden_layers=3"),
    ],
)
def test_a_released_run_keeps_its_loss_and_its_layers(family, settings, overrides, releases, assets, tmp_path):
    model = build(family, tmp_path / "model", assets, num_key_value_heads=1, **settings)
    flags = ["--model_name_or_path", model, f"--config_overrides={overrides}"]
    assert_goes_on(Job("gpt2", assets), releases[3], tmp_path, *flags)


def test_a_retriever_of_format_1_keeps_its_plain_encoder(releases, assets, tmp_path):
    """The first release took no pooling, prompt or Dense layer from a model."""
    model = sentence_model(assets / "bert", tmp_path / "model", dense=(8,), prompts={"query": "red "})
    assert_goes_on(Job("grad_cache", assets), releases[1], tmp_path, "--model_name_or_path", model)
    assert not list(tmp_path.glob("broken/final/*Dense"))


def test_a_retriever_keeps_its_length_in_steps_or_epochs(releases, assets, tmp_path):
    job = Job("grad_cache", assets, valid=False)
    del job.flags[job.flags.index("--max_steps") : job.flags.index("--max_steps") + 2]
    stop = "os.kill(os.getpid(), signal.SIGTERM)"
    for flags, length in (("", "10,000 steps"), ("--max_epochs 7", " 37 steps")):
        job.run(run := tmp_path / str(len(flags)), flags, **code_of(releases[3], at_step(1, stop)))
        assert length in job.run(run, "--resume", prelude=at_step(2, stop)).out


def test_a_run_whose_examples_were_corrected_goes_on_and_says_so(releases, assets, tmp_path):
    job, run = Job("gpt2", assets), tmp_path / "run"
    for name in ("book.txt", "README.txt", "../other.txt"):
        put(tmp_path / "data" / name, "\n".join(sentences(40, len(name))))
    job.run(run, "--max_steps 2 --train_data", tmp_path / "data", **code_of(releases[3]))
    job.start(run, "--resume --train_data", tmp_path / "other.txt").refuses("--train_data has changed")
    changed = shutil.copytree(run, tmp_path / "changed")
    out = job.run(run, "--resume --train_data", tmp_path / "data").out
    put(tmp_path / "data/book.txt", "a cat " * 99)
    job.start(changed, "--resume --train_data", tmp_path / "data").refuses("--train_data has changed")
    assert "resumed from" in out and "other examples" in out and len(metrics(run)) == 6


def test_a_released_best_is_replaced_only_by_a_better_one(job, releases, tmp_path):
    job.run(tmp_path, "--max_steps 2", **code_of(releases[3]))
    job.run(tmp_path, "--resume --max_steps 3 --lr 0")
    assert not (tmp_path / "best/training.json").exists() and not list(tmp_path.glob("best_*"))
    assert json.loads((tmp_path / "final/training.json").read_text()) == {"format": 4, "step": 3}


def test_a_released_run_on_files_that_are_now_refused_can_be_exported(releases, assets, tmp_path):
    job = Job("gpt2", assets, valid=False)
    flags = ["--resume", "--train_data", put(tmp_path / "a.bin", np.arange(99, dtype="int32").tobytes())]
    job.run(tmp_path / "run", "", *flags, **code_of(releases[1]))
    (tmp_path / "run/final").rename(tmp_path / "released")
    job.start(tmp_path / "run", "--max_steps 9", *flags).refuses("not 16-bit")
    job.run(tmp_path / "run", "--max_steps 0", *flags)
    old, new = (AutoModel.from_pretrained(tmp_path / folder).state_dict() for folder in ("released", "run/final"))
    torch.testing.assert_close(new, old, rtol=0, atol=0)


def test_a_run_of_a_later_format_is_refused(assets, tmp_path):
    write_rows(tmp_path / "run.json", [{"format": 5}])
    Job("gpt2", assets).start(tmp_path, "--resume").refuses("newer release")


@pytest.mark.parametrize(("number", "flags"), [(1, "mixture --templates 16"), (3, "columns --lr 3e-2 --max_steps 40")])
def test_a_released_pixel_model_writes_the_same(number, flags, releases, assets, tmp_path):
    job, release = Job("pixels", assets, valid=False), releases[number]
    job.run(tmp_path, f"--binary --monospace --head {flags} --cache_dir", tmp_path / "cache", **code_of(release))
    argv = ["--backbone_path", tmp_path / "final", "--prompt", "the cat ", "--output_dir"]
    old = Ranks(job.script, [*argv, tmp_path / "old"], **code_of(release)).succeeds().out
    new = Ranks(job.script, [*argv, tmp_path / "new"]).succeeds().out
    text = old.partition("the picture is in")[0]
    assert len(set(text.removeprefix("the cat "))) > 1 and new.startswith(text)
    assert (tmp_path / "new/parts.png").exists()
    pictures = [Image.open(tmp_path / name / "continuation.png") for name in ("old", "new")]
    assert pictures[0].size == pictures[1].size and pictures[0].tobytes() == pictures[1].tobytes()
