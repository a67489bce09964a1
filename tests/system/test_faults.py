"""Each fault ends in an exact continuation or a clear message. What the shared code alone handles is tried once."""

import os
import random
import re
import signal
import time
import zipfile

import pytest
from launcher import ROOT, assert_same_bits, finish, free_port, metrics, shell, wait_until
from tiny import KILL, Job, at_step

FLAGS = "--save_steps 2 --eval_steps 3 --keep_checkpoints 2 --resume"


@pytest.fixture
def unbroken(job, assets):
    """The folder of the same job on two ranks with no fault, made once."""
    folder = assets / f"unbroken-{job.name}"
    if not folder.exists():
        job.run(folder, FLAGS, ranks=2)
    return folder


def saved(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("checkpoints/step_??????"))


def test_killed_while_tokenising_saving_and_exporting(job, unbroken, tmp_path):
    def kill_at_sync(part):
        cut = f"os.truncate(path, path.stat().st_size // 2), {KILL}"
        hit = f"{part!r} in str(path) and path.is_file()"
        return f"import os, signal\nfrom trainer_io import disk\ndisk.sync = lambda path: {hit} and ({cut})"

    arguments = (tmp_path / "run", FLAGS, "--cache_dir", tmp_path / "cache")
    for part, checkpoints in (("/values", []), (".best", [2]), (".step_000004", [2]), (".final", [4, 6])):
        job.start(*arguments, ranks=2, prelude=kill_at_sync(part)).is_killed()
        assert saved(tmp_path / "run") == checkpoints and not (tmp_path / "run/final").exists()
    job.run(*arguments, ranks=2)
    assert_same_bits(unbroken, tmp_path / "run")
    assert not list(tmp_path.rglob("*.partial"))


def test_killed_at_random_instants(job, unbroken, tmp_path):
    rng, hold = random.Random(job.name), at_step(6, "time.sleep(150)")  # however late a kill is, work remains
    for step in (2, 3, 4):  # a save, an evaluation and a save come next
        running = job.start(tmp_path, FLAGS, ranks=2, prelude=hold)
        wait_until(lambda r=running, step=step: re.search(f"step [{step}-5]/6", r.out) or not r.running)
        time.sleep(rng.uniform(0, 0.02))
        running.send(signal.SIGKILL)
        assert running.wait().status == -signal.SIGKILL, running.out + running.err
        assert step <= len(metrics(tmp_path)) < 6 and not (tmp_path / "final").exists()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1, "lo')
    job.run(tmp_path, FLAGS, ranks=2)
    assert_same_bits(unbroken, tmp_path)


def test_a_signal_to_any_rank_makes_all_save_and_leave(job, unbroken, tmp_path):
    for step, name, ranks in ((1, "SIGTERM", [1]), (3, "SIGUSR1", [0]), (5, "SIGTERM", [0, 1])):
        job.run(tmp_path, FLAGS, ranks=2, prelude=at_step(step, f"os.kill(os.getpid(), signal.{name})", ranks))
        assert (tmp_path / "STOPPED").read_text() == f"{step}\n" and saved(tmp_path)[-1] == step
        assert not (tmp_path / "final").exists()
    job.run(tmp_path, FLAGS, ranks=2, prelude=at_step(6, "os.kill(os.getpid(), signal.SIGTERM)"))
    assert not (tmp_path / "STOPPED").exists()  # a signal in the last step leaves nothing to requeue for
    assert_same_bits(unbroken, tmp_path)


@pytest.mark.parametrize("job", ["grad_cache"], indirect=True)  # the next test has DDP; torchrun starts slowly
def test_under_torchrun_a_dead_rank_restarts_and_sigterm_saves(job, unbroken, tmp_path):
    wait = f"open({str(tmp_path / 'waiting')!r}, 'w'), time.sleep(3)"
    (tmp_path / "faulty.py").write_text(
        f"import os, runpy, sys\nsys.path.insert(0, {str(ROOT)!r})\n"
        f"first_try = os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'\n"
        f"exec({at_step(3, KILL, [1])!r} if first_try else {at_step(5, wait)!r})\n"
        f"runpy.run_path({str(ROOT / job.script)!r}, run_name='__main__')\n"
    )
    command = ["torchrun", "--standalone", "--nproc_per_node=2", "--max-restarts=1", "--", tmp_path / "faulty.py"]
    torchrun = shell([*command, *job.argv(tmp_path / "run", FLAGS)], start_new_session=True)
    try:
        wait_until(lambda: (tmp_path / "waiting").exists() or torchrun.poll() is not None, 240)
    finally:
        os.killpg(torchrun.pid, signal.SIGTERM)
    output = torchrun.communicate(timeout=60)[0]
    assert "resumed from" in output and (tmp_path / "run/STOPPED").read_text() == "5\n", output
    job.run(tmp_path / "run", FLAGS, ranks=2)
    assert_same_bits(unbroken, tmp_path / "run")


@pytest.mark.parametrize("job", ["gpt2"], indirect=True)
def test_two_nodes_meet_again_though_only_one_has_counted_a_restart(job, unbroken, tmp_path):
    """Rank 1 dies while rank 0 is busy, so rank 0's agent restarts it for the newcomer, and counts no failure."""
    first_try = f"not os.path.exists({str(tmp_path / 'died')!r})"
    fault = f"(open({str(tmp_path / 'died')!r}, 'w'), {KILL}) if rank else time.sleep(200)"
    (tmp_path / "faulty.py").write_text(
        f"import os, runpy, sys\nsys.path.insert(0, {str(ROOT)!r})\n"
        f"print('restart count', os.environ['TORCHELASTIC_RESTART_COUNT'], flush=True)\n"
        f"if {first_try}:\n    exec({at_step(3, fault)!r})\n"
        f"runpy.run_path({str(ROOT / job.script)!r}, run_name='__main__')\n"
    )
    command = ["torchrun", "--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    command += ["--max-restarts=1", "--", tmp_path / "faulty.py", *job.argv(tmp_path / "run", FLAGS)]
    agents = [shell(command, {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": 1}) for _ in range(2)]
    try:
        output = "".join([finish(agent) for agent in agents])
    finally:
        for agent in agents:
            agent.terminate()
    assert sorted(re.findall(r"restart count (\d)", output)) == ["0", "0", "0", "1"], output
    assert_same_bits(unbroken, tmp_path / "run")


@pytest.mark.parametrize("job", ["gpt2", "grad_cache"], indirect=True)
def test_when_a_rank_dies_the_other_leaves_by_itself(job, tmp_path):
    running = job.start(tmp_path, FLAGS, ranks=2, prelude=at_step(3, KILL, [1]))
    wait_until(lambda: not running.running, 60)
    assert running.processes[0].exitcode > 0 and saved(tmp_path) == [2]


@pytest.mark.parametrize("job", ["t5"], indirect=True)
def test_a_full_disk_loses_no_checkpoint(job, unbroken, tmp_path):
    full = at_step(4, "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))")
    job.start(tmp_path, FLAGS, "--keep_checkpoints", 1, ranks=2, prelude=full).refuses(
        "step_000004", "too large", "space"
    )
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step_000002"]
    job.run(tmp_path, FLAGS, ranks=2)
    assert_same_bits(unbroken, tmp_path)


@pytest.mark.parametrize("job", ["t5"], indirect=True)
def test_a_damaged_checkpoint_is_passed_over(job, unbroken, tmp_path):
    job.start(tmp_path, FLAGS, ranks=2, prelude=at_step(5, KILL)).is_killed()
    newest = tmp_path / "checkpoints/step_000004/state.pt"
    content = bytearray(newest.read_bytes())
    largest = max(zipfile.ZipFile(newest).infolist(), key=lambda entry: entry.file_size * ("/data/" in entry.filename))
    content[largest.header_offset + 500] ^= 1  # one bit of one tensor
    newest.write_bytes(content)
    assert "step_000004 is damaged; going back to step 2" in job.run(tmp_path, FLAGS, ranks=2).out
    assert_same_bits(unbroken, tmp_path)
    for path in tmp_path.glob("checkpoints/*/state.pt"):
        os.truncate(path, 1000)
    job.start(tmp_path, FLAGS).refuses("every checkpoint", "damaged")


def test_nan_on_one_rank_stops_all_before_the_update(job, unbroken, tmp_path):
    poison = "torch.Tensor.backward = lambda t, g=None, backward=torch.Tensor.backward: backward(t * torch.nan, g)"
    job.start(tmp_path, FLAGS, "--save_steps", 1, ranks=2, prelude=at_step(3, poison, [1])).refuses(
        "step 3", "not finite"
    )
    assert saved(tmp_path) == [1, 2]
    job.run(tmp_path, FLAGS, ranks=2)
    assert_same_bits(unbroken, tmp_path)


@pytest.mark.parametrize("job", ["gpt2"], indirect=True)
def test_a_second_job_is_refused_the_folder(job, unbroken, tmp_path):
    go = tmp_path / "go"
    first = job.start(
        tmp_path, FLAGS, ranks=2, prelude=at_step(2, f"while not os.path.exists({str(go)!r}): time.sleep(0.01)")
    )
    try:
        wait_until(lambda: "step 1/6" in first.out)
        job.start(tmp_path, FLAGS, ranks=2).refuses("--output_dir", "in use", "torchrun")
        assert len(metrics(tmp_path)) == 1
    finally:
        go.touch()
    first.succeeds()
    assert_same_bits(unbroken, tmp_path)


TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver"


def cuda_build(error):
    """A prelude that makes torch answer as a CUDA build does when its driver gives `error`."""
    return f"""
import torch
def init():
    raise RuntimeError({error!r})
torch.version.cuda, torch.cuda.init = "13.0", init
"""


def test_a_driver_that_fails_is_refused_in_torchs_words(job, tmp_path):
    flags = "--gpus 2" if job.name == "t5" else ""
    failing = job.start(tmp_path, flags, prelude=cuda_build(TOO_OLD), env={"CUDA_VISIBLE_DEVICES": "0"})
    failing.refuses(TOO_OLD, "CUDA 13.0", "CUDA_VISIBLE_DEVICES=")


@pytest.mark.parametrize(
    ("error", "visible"),
    [("Found no NVIDIA driver on your system.", "0"), ("No CUDA GPUs are available", "-1"), (TOO_OLD, "")],
    ids=["no driver", "no GPU", "hidden"],
)
def test_no_gpu_still_means_the_cpu(error, visible, assets, tmp_path):
    options = {"prelude": cuda_build(error), "env": {"CUDA_VISIBLE_DEVICES": visible}}
    assert "1 x cpu" in Job("gpt2", assets, valid=False).run(tmp_path, "--max_steps 1", **options).out
