"""On a resume, a flag that is not given comes from the run."""

import os
import shutil
from dataclasses import dataclass

import pytest
import torch
from launcher import Ranks, assert_same_bits, checkpoint, metrics
from tiny import Job

import common
import gpt2_pretrain
import grad_cache
import t5_span
from trainer_io import stored_flags
from trainer_io.checkpoints import Checkpoints


def test_the_folder_is_enough_also_elsewhere_and_for_a_checkpoint_alone(job, assets, tmp_path):
    shutil.copy(job.train, tmp_path / job.train.name)
    flags = f"--save_steps 3 --dropout 0.2 --warmup 0 --weight_decay 0.3 --seed 5 --train_data {job.train.name}"
    here = f"import os\nos.chdir({str(tmp_path)!r})\n"
    job.run(tmp_path / "whole", flags, prelude=here)
    shutil.copytree(tmp_path / "whole/checkpoints/step_000003", tmp_path / "branch/checkpoints/step_000003")
    argv = ["--resume", "--cache_dir", assets / "cache"]
    Ranks(job.script, [*argv, "--output_dir", tmp_path / "branch"]).succeeds()
    torch.testing.assert_close(*(checkpoint(tmp_path / name)["model"] for name in ("whole", "branch")), rtol=0, atol=0)
    assert metrics(tmp_path / "branch", "step") == [
        row for row in metrics(tmp_path / "whole", "step") if row["step"] > 3
    ]

    trained = (tmp_path / "whole/final/model.safetensors").read_bytes()
    shutil.rmtree(tmp_path / "whole/final")
    os.remove(tmp_path / job.train.name)
    out = Ranks(job.script, [*argv, "--output_dir", tmp_path / "whole", "--max_steps", 0]).succeeds().out
    assert (tmp_path / "whole/final/model.safetensors").read_bytes() == trained and "--valid_data:" not in out


def test_a_run_on_the_sample_is_extended_and_says_when_it_is_past_its_length(assets, tmp_path):
    job = Job("gpt2", assets, valid=False)
    del job.flags[2:4]
    job.run(tmp_path / "whole", "--min_lr 3e-3 --warmup 0 --dropout 0 --max_valid_samples 2 --eval_steps 4")
    job.run(tmp_path / "run", "--min_lr 3e-3 --warmup 0 --dropout 0 --max_valid_samples 2 --eval_steps 4 --max_steps 4")
    assert checkpoint(tmp_path / "run")["settings"]["train_data"] == []
    argv = ["--output_dir", tmp_path / "run", "--resume", "--cache_dir", assets / "cache"]
    Ranks(job.script, [*argv, "--max_steps", 6]).succeeds()
    assert_same_bits(tmp_path / "whole", tmp_path / "run")
    assert "at step 6, already past 5" in Ranks(job.script, [*argv, "--max_steps", 5]).succeeds().out


def parsed(config, *argv):
    cfg = stored_flags.restore(common.parse_flags(config, "", list(map(str, argv))))
    if config is t5_span.Config:
        t5_span.check_flags(cfg)
    return cfg


@pytest.fixture
def recall(world, tmp_path):
    """Saves a checkpoint under one command line, and parses another as a resume."""

    def call(config, first, second=""):
        folder = tmp_path / f"run{len(list(tmp_path.glob('run*')))}"
        checkpoints = Checkpoints(parsed(config, *first.split(), "--output_dir", folder), ())
        checkpoints.attach(torch.nn.Linear(1, 1), [], torch.amp.GradScaler(enabled=False))
        checkpoints.save(1)
        return parsed(config, *second.split(), "--output_dir", folder, "--resume")

    return call


def test_a_forks_flags_are_restored_and_a_new_default_changes_nothing(recall, tmp_path):
    @dataclass
    class Fork(gpt2_pretrain.Config):
        z_loss: float = common.flag(0.0, "")
        beta2: float = common.flag(0.5, "")

    assert recall(Fork, "--z_loss 0.1").z_loss == 0.1
    later = parsed(gpt2_pretrain.Config, "--output_dir", tmp_path / "run0", "--resume")
    assert later.beta2 == 0.5


def test_flags_about_the_machine_are_not_restored(recall):
    cfg = recall(t5_span.Config, "--compile --gpus 4 --num_workers 2 --micro_batch_size 9 --cache_dir c --lr 0.5")
    assert (cfg.compile, cfg.gpus, cfg.num_workers, cfg.micro_batch_size, cfg.lr) == (False, None, None, 9, 0.5)
    cfg = recall(grad_cache.Config, "--batch_size 3 --chunk_sizes 2")
    assert (cfg.batch_size, cfg.chunk_sizes) == (256, [2]) and "batch_size" not in cfg.given


def test_a_new_length_replaces_both_old_ones(recall):
    cfg = recall(grad_cache.Config, "--max_steps 5", "--max_epochs 2")
    assert (cfg.max_steps, cfg.max_epochs) == (None, 2) and "max_steps" not in cfg.given
    cfg = recall(grad_cache.Config, "--max_epochs 2")
    assert cfg.max_epochs == 2 and "max_steps" not in cfg.given


def test_a_restored_flag_acts_as_it_did(recall, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.txt").touch()
    cfg = recall(t5_span.Config, "--data_dir data --train_data a.txt --valid_data a.txt", "--monitor valid_accuracy")
    assert cfg.train_data == cfg.valid_data == [str(tmp_path / "data/a.txt")]
    cfg = recall(t5_span.Config, "--train_data data --valid_data data --monitor valid_loss", "--max_steps 0")
    assert (cfg.train_data, cfg.valid_data) == ([str(tmp_path / "data")], [])
    assert "dropout" in recall(gpt2_pretrain.Config, "--dropout 0.1").given


def test_a_folder_with_nothing_to_resume_is_named(tmp_path, capsys):
    parsed(common.Flags, "--resume", "--output_dir", tmp_path)
    assert f"{tmp_path} holds no run" in capsys.readouterr().out
