"""Whatever ends a run or gets in its way, no checkpoint, model, row or setting is lost."""

import json
import os
import pty
import shutil
import signal

import numpy as np
import pytest
from launcher import ROOT, metrics, shell, wait_until
from tiny import KILL, Job, at_step

import common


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


def cache(folder):
    (folder / "a.txt").exists() or (folder / "a.txt").touch()
    arrays = (np.arange(length) for length in (3, 5))
    return common.Cache(common.Flags(cache_dir=str(folder / "cache")), [folder / "a.txt"], "key", np.int32, arrays)


@pytest.mark.parametrize("name", ["values", "offsets"])
@pytest.mark.parametrize("damage", [lambda data: data[:-8], lambda data: data[:8] + b"\1" + data[9:]])
def test_a_damaged_cache_is_noticed(name, damage, tmp_path, refusal):
    cache(tmp_path)
    (path,) = tmp_path.glob(f"cache/*/{name}")
    path.write_bytes(damage(path.read_bytes()))
    assert "is damaged" in refusal(cache, tmp_path)


def test_a_finished_cache_is_used_without_writing(tmp_path):
    digest = cache(tmp_path).digest
    (lock,) = tmp_path.glob("cache/*.lock")
    lock.unlink()
    lock.mkdir()  # not even root can open this to write
    assert cache(tmp_path).digest == digest


def test_a_failed_write_gives_its_own_cause(tmp_path, refusal):
    def write():
        with common.whole_folder(tmp_path / "final"):
            json.dumps({"a": set()})

    line = refusal(write)
    assert "not JSON serializable" in line
