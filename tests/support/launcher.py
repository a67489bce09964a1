"""Runs the real scripts on real ranks, forked from a server that has already paid for the imports."""

import json
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["warm_up"])
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests/support"), *filter(None, [os.environ.get("PYTHONPATH")])])
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # else an import that looks for a GPU would bar forks from using it
# Tests compare bits, so they keep off any GPU; test_cuda.py undoes this.
ENV = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "TOKENIZERS_PARALLELISM": "false"}
ENV |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "PET_LOCAL_ADDR": "127.0.0.1"}
ENV |= {"WANDB_DISABLED": "true"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def rank_main(root, script, argv, env, logs, rank, prelude):
    os.environ.update(env)
    sys.path.insert(0, str(root))
    if root != ROOT:
        for name in [name for name in sys.modules if name.partition(".")[0] in ("common", "trainer_io")]:
            del sys.modules[name]  # the server has imported today's
    torch.set_num_threads(1)
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{logs}/{name}", os.O_WRONLY | os.O_APPEND), number)
    sys.argv = [str(root / script), *argv]
    exec(prelude, {"rank": rank})
    runpy.run_path(sys.argv[0], run_name="__main__")


class Ranks:
    """A running job of the code in `root`. Each rank first runs `prelude`, to plant a fault or a probe."""

    def __init__(self, script, argv, ranks=1, prelude="", env=None, root=ROOT):
        self.logs = tempfile.TemporaryDirectory()
        for name in ("out", "err"):
            Path(self.logs.name, name).touch()
        group = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        self.processes = []
        for rank in range(ranks):
            own = group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
            arguments = (root, script, list(map(str, argv)), ENV | own | (env or {}), self.logs.name, rank, prelude)
            self.processes.append(CONTEXT.Process(target=rank_main, args=arguments))
            self.processes[-1].start()

    out = property(lambda self: Path(self.logs.name, "out").read_text())
    err = property(lambda self: Path(self.logs.name, "err").read_text())
    running = property(lambda self: any(process.is_alive() for process in self.processes))

    def send(self, number):
        for process in self.processes:
            if process.is_alive():
                os.kill(process.pid, number)

    def wait(self, seconds=150):
        """As torchrun does: when one rank fails, end the others."""
        deadline = time.monotonic() + seconds
        while self.running and not any(p.exitcode for p in self.processes) and time.monotonic() < deadline:
            time.sleep(0.01)
        hung = self.running and time.monotonic() >= deadline
        self.status = next((p.exitcode for p in self.processes if p.exitcode), 0)
        for process in self.processes:
            process.kill()
            process.join()
        assert not hung, f"the job hung\n{self.out}{self.err}"
        return self

    def succeeds(self):
        assert self.wait().status == 0, self.out + self.err
        return self

    def refuses(self, *words):
        """Status 2 and one line that holds `words`."""
        assert self.wait().status == 2, self.out + self.err
        assert len(self.err.splitlines()) == 1, self.err
        assert all(str(word) in self.err for word in words), self.err
        return self

    def is_killed(self):
        self.wait()
        assert -signal.SIGKILL in [process.exitcode for process in self.processes], self.out + self.err
        assert self.status != 0
        return self


def shell(command, env=None, **options):
    """A command in a process of its own, with this Python first on the path."""
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    env = os.environ | ENV | path | {name: str(value) for name, value in (env or {}).items()}
    options = {"cwd": ROOT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    return subprocess.Popen(list(map(str, command)), env=env, **options)


def finish(process, seconds=240):
    try:
        output = process.communicate(timeout=seconds)[0]
    finally:
        process.terminate()
    assert process.returncode == 0, output
    return output


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def metrics(folder, key="loss"):
    """The rows that hold `key`, without what depends on the clock."""
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    timeless = ({k: v for k, v in row.items() if not k.endswith(("_per_s", "_mb"))} for row in rows)
    return [row for row in timeless if key in row]


def checkpoint(folder):
    return torch.load(max(Path(folder).glob("checkpoints/step_??????")) / "state.pt", weights_only=True)


def gradient(folder):
    """After one step of AdamW, its first moment is the raw gradient, times a constant."""
    states = [state for optimizer in checkpoint(folder)["optimizers"] for _, state in sorted(optimizer.items())]
    return torch.cat([state["exp_avg"].flatten() for state in states])


def assert_same_bits(one, other):
    """Two runs ended with the same weights, optimiser state, exports and metrics."""
    states = [checkpoint(folder) for folder in (one, other)]
    torch.testing.assert_close(*([s["model"], s["optimizers"]] for s in states), rtol=0, atol=0)
    assert states[0]["progress"] == states[1]["progress"]
    assert metrics(one, "step") == metrics(other, "step")
    exports = [{p.relative_to(f): p.read_bytes() for p in Path(f).rglob("*.safetensors")} for f in (one, other)]
    assert not [name for name in exports[0] | exports[1] if exports[0].get(name) != exports[1].get(name)]


def torchrun_arguments(recipe, tmp_path, env):
    """What a recipe gives torchrun, split into torchrun's part and the script's."""
    (tmp_path / "torchrun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "torchrun").chmod(0o755)
    words = finish(shell(["bash", *recipe], env | {"PATH": f"{tmp_path}:/usr/bin:/bin"})).splitlines()
    return words[: words.index("--")], words[words.index("--") + 2 :]
