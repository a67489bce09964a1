"""Time the variants of a job. Each has a process of its own, for its memory, and they take turns step by step."""

import contextlib
import gc
import importlib
import io
import multiprocessing
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from tqdm import tqdm

import common
from bench.stand_ins import TINY
from trainer_io.log import Log

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"
# These are in the environment, since every variant has a process of its own.
PRECISION = os.environ.get("PRECISION", "auto")
DEADLINE = float(os.environ.get("DEADLINE", 0))  # in seconds since the epoch; gpu_report.py sets it
DTYPE = common.pick_dtype(PRECISION, DEVICE)
common.require(DTYPE != torch.float16, "PRECISION is auto, bf16 or fp32: the baselines have no loss scaling")

Tick = Callable[[], None]


class Variant(NamedTuple):
    name: str
    train: Callable[..., None]  # takes a Tick, to be called after every step, and then `arguments`
    arguments: tuple[Any, ...]
    compiled: bool = False  # then its operations cannot be counted

    @property
    def label(self) -> str:
        return f"{self.name}, compiled" if self.compiled else self.name


class Job(NamedTuple):
    title: str
    unit: str
    units: float  # in a step
    flops: float  # that a step needs: none for padding or recomputation
    variants: list[Variant]  # the first is the one that the others are compared with


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)  # of a step, in each round
    peak_mb: float = 0
    operations: int = 0
    error: str = ""


class Counting(TorchDispatchMode):
    """Counts the operations that compute or copy. On a GPU each launches a kernel or a few."""

    count = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not operation.is_view and not re.search("empty|unsafe_view|profiler", operation.name())
        return operation(*args, **(kwargs or {}))


def autocast() -> torch.autocast:
    return torch.autocast(DEVICE.type, DTYPE, enabled=DTYPE != torch.float32)


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_mb() -> float:
    if ON_GPU:
        return torch.cuda.max_memory_reserved() / 2**20  # what nvidia-smi shows, less CUDA's own context
    status = Path("/proc/self/status")  # getrusage would count the parent's memory too
    return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024


def command_line(flags: dict[str, Any]) -> list[str]:
    return [str(word) for name, value in (flags | {"precision": PRECISION}).items() for word in (f"--{name}", value)]


def ours(tick: Tick, script: str, flags: dict[str, Any]) -> None:
    """The real script, held up after each step. It runs until its process is ended."""
    Log.train = lambda *_, **__: tick()  # type: ignore[method-assign]
    sys.argv = [script, *command_line(flags | {"max_steps": 10_000, "eval_steps": 0, "save_steps": 0})]
    importlib.import_module(script).main()


def work(pipe: Any, variant: Variant, warm_up: int, steps: int) -> None:
    """Send the result so far after each turn, and be told whether the next is to be timed or counted."""
    transformers.logging.disable_progress_bar()
    tqdm.set_lock(threading.RLock())  # its own lock is a semaphore, which a killed process would leak
    if not ON_GPU:
        common.keep_freed_memory()  # baselines get the settings that the trainers make for themselves
    torch.set_float32_matmul_precision("high" if ON_GPU else "highest")

    def turns() -> Iterator[None]:
        """Runs up to each `yield` as a step ends."""
        result = Result()
        for _ in range(warm_up - 1):
            yield
        gc.collect()
        gc.freeze()  # as the trainers do
        now()
        pipe.send(result)
        while pipe.recv() == "time":
            start = now()
            for _ in range(steps):
                yield
            result.seconds.append((now() - start) / steps)
            result.peak_mb = peak_mb()
            pipe.send(result)
        with Counting() as counting:
            yield
        result.operations = counting.count
        pipe.send(result)
        pipe.recv()

    try:
        with contextlib.redirect_stdout(io.StringIO()):
            variant.train(turns().__next__, *variant.arguments)
    except Exception as error:
        traceback.print_exc(limit=-3)
        pipe.send(Result(error=f"{type(error).__name__}: {error}".splitlines()[0][:200]))


def measure(variants: list[Variant], rounds: int, steps: int, count: bool = False) -> list[Result]:
    """A variant that fails drops out, and the others go on. So does one that is still warming up at DEADLINE."""
    context, processes, pipes = multiprocessing.get_context("forkserver"), [], []
    context.set_forkserver_preload(["torch", "transformers.modeling_utils"])
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # else an import that looks for a GPU would bar forks from it
    warm_up = max(steps, 2)  # the second step is the first that has the optimiser's state in memory

    def answer(pipe: Any, seconds: float | None = None) -> Result:
        try:
            return pipe.recv() if pipe.poll(seconds) else Result(error="it did not warm up in time")
        except EOFError:
            return Result(error="its process ended")

    try:
        for variant in variants:
            mine, theirs = context.Pipe()
            processes.append(context.Process(target=work, args=(theirs, variant, warm_up, steps)))
            processes[-1].start()
            theirs.close()
            pipes.append(mine)
            if not ON_GPU:
                mine.poll(None)  # a CPU's cores are too few for all to warm up at once
        results = [answer(pipe, max(0, DEADLINE - time.time()) if DEADLINE else None) for pipe in pipes]
        for process in (process for process, result in zip(processes, results, strict=True) if result.error):
            process.kill()  # or it would slow the others
        for order in ["time"] * rounds + ["count"] * count:
            for index, (variant, pipe) in enumerate(zip(variants, pipes, strict=True)):
                if not results[index].error and not (order == "count" and variant.compiled):
                    pipe.send(order)
                    result = answer(pipe)
                    if order == "time" or not result.error:  # a failure to count does not cost the times
                        results[index] = result
    finally:
        for process in processes:
            process.kill()
            process.join()
    return results


def peak_flops() -> float:
    """The best FLOP/s of a large matrix product."""
    torch.set_float32_matmul_precision("high" if ON_GPU else "highest")
    size = 8192 if ON_GPU else 256 if TINY else 2048
    matrix, times = torch.randn(size, size, device=DEVICE).to(DTYPE), []
    for _ in range(10):
        start = now()
        torch.mm(matrix, matrix)
        times.append(now() - start)
    return 2 * size**3 / min(times)


def hardware() -> str:
    if ON_GPU:
        return torch.cuda.get_device_name()
    return f"{torch.cpu.get_capabilities()['cpu_name']}, threads: {torch.get_num_threads()}"


def setting() -> str:
    line = f"{hardware()}, {DTYPE}, torch {torch.__version__}, transformers {transformers.__version__}"
    return f"{line}. A REHEARSAL on tiny models: the figures mean nothing" if TINY else line
