"""Whatever ends a run or gets in its way, no checkpoint, model, row or setting is lost."""

import json
import os
import pty
import shutil
import signal
import struct

import pytest
from launcher import ROOT, Ranks, assert_same_bits, metrics, shell, wait_until
from tiny import KILL, Job, at_step


def send(*names):
    return ", ".join(f"os.kill(os.getpid(), signal.{name}), time.sleep(0.01)" for name in names)


HEEDING = "import signal\nsignal.signal(2, signal.default_int_handler), signal.signal(1, signal.SIG_DFL)\n"


@pytest.mark.parametrize("job", ["gpt2"], indirect=True)
def test_ctrl_c_a_hangup_and_a_dead_pipe_save(job, tmp_path):
    dead_pipe = "os.dup2((pipe := os.pipe())[1], 1), os.close(pipe[0]), "
    for step, action in enumerate([send("SIGINT"), send("SIGHUP"), dead_pipe + send("SIGTERM")], 1):
        job.run(tmp_path, "--resume", prelude=HEEDING + at_step(step, action))
        assert (tmp_path / "STOPPED").read_text() == f"{step}\n"


def test_a_second_ctrl_c_leaves_at_once_and_nohup_trains_on(assets, tmp_path):
    job = Job("gpt2", assets)
    assert job.start(tmp_path, prelude=HEEDING + at_step(2, send("SIGINT", "SIGINT"))).wait().status == -signal.SIGINT
    job.run(tmp_path, prelude="import signal\nsignal.signal(1, signal.SIG_IGN)\n" + at_step(2, send("SIGHUP")))
    assert len(metrics(tmp_path)) == 6


@pytest.mark.parametrize(("launcher", "ending"), [("torchrun", "close"), ("--gpus", "ctrl-c")])
def test_a_real_terminal(launcher, ending, assets, tmp_path):
    argv = [ROOT / "t5_span.py", *Job("t5", assets, valid=False).argv(tmp_path, "--max_steps 99999")]
    command = ["torchrun", "--standalone", "--", *argv] if launcher == "torchrun" else ["python", *argv, "--gpus", 2]
    terminal, its_end = pty.openpty()
    heeding = ["env", "--default-signal=INT,HUP", "setsid", "--ctty"]
    process = shell([*heeding, *command], stdin=its_end, stdout=its_end)
    os.close(its_end)
    try:
        wait_until(lambda: any(path.stat().st_size for path in tmp_path.glob("metrics.jsonl")))
        os.close(terminal) if ending == "close" else os.write(terminal, b"\x03")
        process.wait(60)
    finally:
        process.terminate()
    assert int((tmp_path / "STOPPED").read_text()) == metrics(tmp_path)[-1]["step"]


@pytest.mark.parametrize("name", ["final", "best"])
@pytest.mark.parametrize("job", ["gpt2"], indirect=True)
def test_a_model_from_elsewhere_is_not_replaced(name, job, tmp_path):
    shutil.copytree(job.model, tmp_path / name)
    job.start(tmp_path, "--resume").refuses("--output_dir", "from elsewhere")


def test_a_kill_while_best_is_replaced_leaves_one_of_the_two(assets, tmp_path):
    job, flags = Job("gpt2", assets), "--eval_steps 1 --save_steps 1 --resume"
    kill = f"""
import os, pathlib, signal
rename = pathlib.Path.rename
def planted(path, target):
    if path.name == ".best.partial" and os.path.exists({str(tmp_path / "checkpoints")!r}):
        {KILL}
    return rename(path, target)
pathlib.Path.rename = planted
"""
    job.start(tmp_path, flags, prelude=kill).is_killed()
    older = (tmp_path / "best.being-replaced/model.safetensors").read_bytes()
    job.run(tmp_path, flags, "--max_steps", 0)
    assert (tmp_path / "best/model.safetensors").read_bytes() == older and not list(tmp_path.glob("*.being-replaced"))


@pytest.mark.parametrize("job", ["gpt2"], indirect=True)
def test_a_resume_keeps_rows_after_a_blank_line_and_an_export_keeps_the_flags(job, tmp_path):
    job.run(tmp_path, "--max_steps 3 --seed 5")
    rows, run = metrics(tmp_path), (tmp_path / "run.json").read_text()
    (tmp_path / "metrics.jsonl").write_text((tmp_path / "metrics.jsonl").read_text().replace("\n", "\r\n\n"))
    job.run(tmp_path, "--resume --max_steps 0 --lr 1")
    assert metrics(tmp_path) == rows and (tmp_path / "run.json").read_text() == run


def record(folder):
    return json.loads((folder / "training.json").read_text())


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


WHILE_READING = f"import os, signal\nfrom trainer_io import cache\ncache.cache_entry = lambda *_: {KILL}"


@pytest.mark.parametrize("kill", [at_step(4, KILL), WHILE_READING], ids=["in a step", "while reading data"])
def test_after_a_kill_before_the_first_checkpoint_the_folder_is_enough(kill, job, tmp_path):
    flags = "--eval_steps 2 --seed 5"
    job.run(tmp_path / "whole", flags)
    job.start(tmp_path / "broken", flags, prelude=kill).is_killed()
    Ranks(job.script, ["--output_dir", tmp_path / "broken", "--resume"]).succeeds()
    assert_same_bits(tmp_path / "whole", tmp_path / "broken")


def test_a_refused_command_hands_no_flag_on_to_the_corrected_one(assets, tmp_path):
    job = Job("gpt2", assets)
    job.start(tmp_path, "--resume --config_overrides n_layers=1").refuses("n_layers")
    job.run(tmp_path, "--resume --max_steps 1")


def test_a_new_length_is_remembered_before_the_next_checkpoint(assets, tmp_path):
    job = Job("gpt2", assets)
    job.run(tmp_path, "--max_steps 2")
    job.start(tmp_path, "--resume --max_steps 5", prelude=at_step(4, KILL)).is_killed()
    Ranks(job.script, ["--output_dir", tmp_path, "--resume", "--cache_dir", assets / "cache"]).succeeds()
    assert record(tmp_path / "final")["step"] == 5


@pytest.mark.parametrize("job", ["grad_cache", "t5"], indirect=True)
def test_a_best_model_whose_score_does_not_compare_is_kept(job, tmp_path):
    job.run(tmp_path, "--max_steps 2")
    best = weights(tmp_path / "best")
    assert "best_earlier_1" in job.run(tmp_path, "--resume --max_steps 3 --max_valid_samples 2").out
    assert weights(tmp_path / "best_earlier_1") == best and record(tmp_path / "best")["step"] == 3


def test_another_run_in_the_folder_of_one_with_no_checkpoint_keeps_its_best(assets, tmp_path):
    job = Job("gpt2", assets)
    job.start(tmp_path, "--eval_steps 1", prelude=at_step(5, KILL)).is_killed()
    job.run(tmp_path, "--resume --seed 1 --max_steps 1")
    assert [record(tmp_path / name)["step"] for name in ("best_earlier_1", "best")] == [4, 1]


def test_a_run_that_goes_back_replaces_no_later_or_better_model(job, tmp_path):
    job.run(tmp_path, "--save_steps 3 --eval_steps 1")
    final, best = weights(tmp_path / "final"), record(tmp_path / "best")
    os.truncate(tmp_path / "checkpoints/step_000006/state.pt", 1000)
    assert "final_step_000003" in job.run(tmp_path, "--resume --max_steps 0").out.splitlines()[-1]
    job.run(tmp_path, "--resume --max_steps 4 --lr 0")
    assert weights(tmp_path / "final") == final != weights(tmp_path / "final_step_000004")
    assert record(tmp_path / "best") == best


def test_a_flipped_bit_in_a_checkpoints_flags_is_never_read(assets, tmp_path):
    job = Job("gpt2", assets)
    job.run(tmp_path / "whole", "--save_steps 2")
    shutil.copytree(tmp_path / "whole/checkpoints", tmp_path / "run/checkpoints")  # so that run.json cannot help
    path, lr = tmp_path / "run/checkpoints/step_000006/state.pt", struct.pack(">d", 3e-3)
    assert lr in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(lr, struct.pack(">d", 6e-3)))
    Ranks(job.script, ["--output_dir", tmp_path / "run", "--resume", "--cache_dir", assets / "cache"]).succeeds()
    assert metrics(tmp_path / "run") == metrics(tmp_path / "whole")[4:]


def test_the_last_line_says_when_no_step_beat_the_start(job, tmp_path):
    last = job.run(tmp_path, "--lr 0 --max_steps 2").out.splitlines()[-1]
    name = "ndcg@10" if job.name == "grad_cache" else "valid_loss"
    score = f"{metrics(tmp_path, name)[0][name]:.4g}"
    assert f"no step beat the start: {name} was {score} before training, and at best {score} after" in last


def test_with_no_checkpoint_nothing_is_exported_and_derived_settings_are_derived_again(assets, tmp_path):
    job = Job("gpt2", assets)
    job.flags.remove("--from_scratch")
    no_weights = shutil.copytree(job.model, tmp_path / "config", ignore=shutil.ignore_patterns("*.safetensors"))
    job.start(
        run := tmp_path / "run", "--eval_steps 1 --model_name_or_path", no_weights, prelude=at_step(3, KILL)
    ).is_killed()
    job.start(run, "--resume --max_steps 0").refuses("no checkpoint to export")
    assert "from pretrained weights" in job.run(run, "--resume --max_steps 1").out
    assert record(run / "best_earlier_1")["step"] == 2
