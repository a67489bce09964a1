"""The SLURM recipes under a real SLURM: two nodes on this machine, with their own daemons and munge key."""

import getpass
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import tiny
from launcher import ROOT, Ranks, assert_same_bits, finish, free_port, metrics, shell, wait_until

PROGRAMS = {
    name: shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    for name in ("munged", "slurmctld", "slurmd", "sbatch")
}
pytestmark = pytest.mark.skipif(not all(PROGRAMS.values()), reason="SLURM and munge are not installed")

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
ReturnToService=2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=32 Gres=gpu:4
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=32 Gres=gpu:4
PartitionName=all Nodes=n1,n2 Default=YES State=UP
"""


@pytest.fixture(scope="module")
def slurm():
    """Yields a function that runs one of SLURM's commands on the test's cluster."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, daemons = Path(scratch), []
        names = {"host": socket.gethostname().split(".")[0], "user": getpass.getuser(), "folder": folder}
        (folder / "slurm.conf").write_text(CONFIG.format(ports=[free_port() for _ in range(3)], **names))
        for index in range(4):  # SLURM wants a file for each GPU
            (folder / f"gpu{index}").touch()
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3] Flags=no_gpu_env\n")
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        for name in ("state", "spool-n1", "spool-n2"):
            (folder / name).mkdir()
        conf = {"SLURM_CONF": folder / "slurm.conf"}

        def start(name, *arguments):
            with (folder / "daemons.log").open("a") as log:
                daemons.append(shell([PROGRAMS[name], *arguments], conf, stdout=log))

        def command(*words, env=None):
            return finish(shell(words, conf | (env or {})), 60).strip()

        try:
            files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
            start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
            wait_until((folder / "munge.socket").exists, 20)
            start("slurmctld", "-D")
            for node in ("n1", "n2"):
                start("slurmd", "-D", "-N", node)
            wait_until(lambda: command("sinfo", "-h", "-o", "%D %t") == "2 idle", 60)
            yield command
            command("scancel", "--signal=KILL", "--full", "--partition=all")
        finally:
            print((folder / "daemons.log").read_text()[-3000:])
            for daemon in reversed(daemons):
                daemon.send_signal(signal.SIGTERM)
                try:
                    daemon.wait(10)
                except subprocess.TimeoutExpired:
                    daemon.kill()


def field(slurm, job, name):
    return slurm("scontrol", "show", "job", job).split(f" {name}=")[1].split()[0]


def wait_for_end(slurm, job, seconds=240):
    def ended():
        state = field(slurm, job, "JobState")
        if state == "PENDING" and field(slurm, job, "Restarts") != "0":
            # SLURM holds a requeued job for two minutes. A few seconds will do, but not none: a node refuses a
            # credential that is no newer than its revocation of the job's last one.
            time.sleep(4)
            slurm("sh", "-c", f"scontrol update JobId={job} StartTime=now || true")  # it may have just begun
        time.sleep(0.5)
        return state in ("COMPLETED", "FAILED")

    wait_until(ended, seconds)
    return field(slurm, job, "JobState"), int(field(slurm, job, "Restarts"))


@pytest.mark.parametrize("recipe", ["t5", "causal_fsdp"])
def test_a_signalled_job_requeues_and_ends_with_the_same_bits(recipe, slurm, assets, tmp_path):
    (folder := tmp_path / "my job").mkdir()
    env = {
        "OUTPUT_DIR": folder / "run",
        "DATA_DIR": folder / "data",
        "MODEL": assets / ("mt5" if recipe == "t5" else "gpt2"),
    }
    (folder / "data").mkdir()
    shutil.copy(assets / "mixed_train.txt", folder / "data/corpus.txt")
    if recipe == "causal_fsdp":
        shutil.copy(assets / "text_valid.txt", folder / "data/valid.txt")
        (folder / "data/corpus.txt").rename(folder / "data/train.txt")
    nodes, flags = {
        "t5": (1, "--source_max_token_len 24 --save_top_k 1 --patience 0 --show_training_ex 0"),
        "causal_fsdp": (2, "--block_size 16 --micro_batch_size 2"),
    }[recipe]
    flags = [*flags.split(), *"--max_steps 40 --global_batch_size 4 --log_steps 1 --precision fp32".split()]
    submit = ["sbatch", "--parsable", f"--nodes={nodes}", "--gpus-per-node=4", f"--output={tmp_path}/log"]
    submit.append(f"run/{recipe}.sbatch")
    job = slurm(*submit, *flags, "--cache_dir", tmp_path / "cache", env=env | {"NPROC_PER_NODE": 2 // nodes})
    log = tmp_path / "log"
    try:
        wait_until(lambda: log.exists() and ("step 1/" in log.read_text() or "rror" in log.read_text()), 240)
        slurm("scancel", "--signal=USR1", job)  # to the job's steps, as #SBATCH --signal sends it
        assert wait_for_end(slurm, job) == ("COMPLETED", 1)
    finally:
        print(log.read_text()[-5000:])
    assert "requeueing" in log.read_text() and "resumed from" in log.read_text() and "2 x cpu" in log.read_text()

    script = {"t5": "t5_span.py", "causal_fsdp": "gpt2_pretrain.py"}[recipe]
    argv = tiny.flags_of_run(folder / "run", leave_out=("data_dir", "gpus"))
    Ranks(script, [*argv, "--output_dir", tmp_path / "unbroken"], ranks=2).succeeds()
    assert_same_bits(tmp_path / "unbroken", folder / "run")
    assert len(metrics(folder / "run")) == 40


def test_a_crashed_job_does_not_requeue(slurm, tmp_path):
    (tmp_path / "STOPPED").write_text("5\n")  # of an earlier stop
    job = slurm(
        "sbatch",
        "--parsable",
        f"--output={tmp_path}/log",
        ROOT / "run/t5.sbatch",
        "--lr",
        "-1",
        env={"OUTPUT_DIR": tmp_path},
    )
    assert wait_for_end(slurm, job) == ("FAILED", 0)
    assert "--lr" in (tmp_path / "log").read_text()


def test_a_dead_node_ends_the_job(slurm, tmp_path):
    """The real torchrun of node 0 would wait a quarter of an hour for node 1."""
    (tmp_path / "torchrun").write_text(
        f"""#!/bin/sh
echo "$SLURMD_NODENAME $1"
[ "$SLURM_NODEID" = 1 ] && sleep 2 && kill -9 $$
exec {Path(sys.executable).with_name("torchrun")} "$@"
"""
    )
    (tmp_path / "torchrun").chmod(0o755)
    submit = ["sbatch", "--parsable", "--nodes=2", f"--output={tmp_path}/log", ROOT / "run/pixels.sbatch"]
    job = slurm(*submit, env={"OUTPUT_DIR": tmp_path, "PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert wait_for_end(slurm, job, seconds=90) == ("FAILED", 0)
    assert {"n1 --node-rank=0", "n2 --node-rank=1"} <= set((tmp_path / "log").read_text().splitlines())
