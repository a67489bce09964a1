"""Time contenders side by side. Each has a process of its own, for its memory, and they take turns step by step."""

import contextlib
import importlib
import io
import multiprocessing
import os
import platform
import statistics
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
PRECISION = os.environ.get("PRECISION", "auto")  # in the environment, since every contender has a process of its own
DTYPE = common.pick_dtype(PRECISION, DEVICE)

Tick = Callable[[], None]


class Contender(NamedTuple):
    name: str
    train: Callable[..., None]  # takes a Tick, to be called after every step, and then `arguments`
    arguments: tuple[Any, ...]
    stock_allocator: bool = False  # otherwise a peer gets the setting that the trainers make for themselves


class Race(NamedTuple):
    title: str
    unit: str
    units: float  # in a step
    flops: float  # that a step needs: none for padding or recomputation
    contenders: list[Contender]  # the first is the one that the others are compared with


def as_installed(peer: Contender) -> list[Contender]:
    """The same peer without our allocator setting, which only a CPU has."""
    return [peer._replace(name=f"{peer.name}, as installed", stock_allocator=True)] * (DEVICE.type == "cpu")


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_mb() -> float:
    status = Path("/proc/self/status")  # getrusage would count the parent's memory too
    if DEVICE.type == "cpu" and status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024
    return common.peak_memory_mb(DEVICE)


def ours(tick: Tick, script: str, flags: dict[str, Any]) -> None:
    """The real script, held up after each step."""
    common.Log.train = lambda *_, **__: tick()  # type: ignore[method-assign]
    flags = flags | {"precision": PRECISION}
    sys.argv = [script, *(str(word) for name, value in flags.items() for word in (f"--{name}", value))]
    importlib.import_module(script).main()


def work(pipe: Any, contender: Contender, steps: int) -> None:
    start, count = now(), 0
    transformers.logging.disable_progress_bar()
    tqdm.set_lock(threading.RLock())  # its own lock is a semaphore, which a killed process would leak

    def tick() -> None:
        nonlocal start, count
        count += 1
        if count % steps == 0:
            pipe.send(((now() - start) / steps, peak_mb()))
            pipe.recv()
            start = now()

    if DEVICE.type == "cpu" and not contender.stock_allocator:
        common.keep_freed_memory()
    with contextlib.redirect_stdout(io.StringIO()):
        contender.train(tick, *contender.arguments)


def measure(contenders: list[Contender], rounds: int, steps: int) -> list[tuple[list[float], float]]:
    """For each contender, its seconds a step in every round and its peak memory. A first round warms up."""
    context, processes, pipes = multiprocessing.get_context("spawn"), [], []
    try:
        results = []
        for contender in contenders:
            mine, theirs = context.Pipe()
            processes.append(context.Process(target=work, args=(theirs, contender, steps)))
            processes[-1].start()
            theirs.close()
            pipes.append(mine)
            results.append([mine.recv()])
        for _ in range(rounds):
            for pipe, result in zip(pipes, results, strict=True):
                pipe.send(None)
                result.append(pipe.recv())
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [([seconds for seconds, _ in result[1:]], result[-1][1]) for result in results]


def ceiling() -> float:
    """The best FLOP/s of a large matrix product."""
    size = 8192 if DEVICE.type == "cuda" else 2048
    matrix, times = torch.randn(size, size, device=DEVICE).to(DTYPE), []
    for _ in range(10):
        start = now()
        torch.mm(matrix, matrix)
        times.append(now() - start)
    return 2 * size**3 / min(times)


def hardware() -> str:
    if DEVICE.type == "cuda":
        return torch.cuda.get_device_name()
    name = torch.cpu.get_capabilities()["cpu_name"] if hasattr(torch.cpu, "get_capabilities") else platform.machine()
    return f"{name}, {torch.get_num_threads()} threads"


def report(race: Race, rounds: int, steps: int, peak_flops: float) -> None:
    results = measure(race.contenders, rounds, steps)
    first = statistics.median(results[0][0])
    print(f"\n| {race.title} | {race.unit}/s (min to max) | Time, against the first | Peak MB | Of the ceiling |")
    print("|---|---:|---:|---:|---:|")
    for contender, (times, memory) in zip(race.contenders, results, strict=True):
        median = statistics.median(times)
        speed = f"{race.units / median:.4g} ({race.units / max(times):.4g} to {race.units / min(times):.4g})"
        share = race.flops / median / peak_flops
        print(f"| {contender.name} | {speed} | {median / first:.2f} | {memory:,.0f} | {share:.0%} |", flush=True)
