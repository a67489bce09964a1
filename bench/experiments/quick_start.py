"""The recipe of run/quick_start.sh beside nanoGPT's and nanochat's, and a profile of its step.

    python bench/experiments/quick_start.py tinyshakespeare.txt                    # about twelve minutes
    python bench/experiments/quick_start.py book.txt --short --seeds 1             # without the long run
    python bench/experiments/quick_start.py book.txt --short --nanogpt_lr 4e-3     # the best on tiny Shakespeare

Time is the processor time of the training steps, on one thread, in fp32: start-up, evaluation and saving are left out.
A shared machine's speed drifts, so every run takes turns with nanoGPT's, and is compared with the steps of those turns.
"""

import argparse
import io
import json
import re
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoTokenizer

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT), str(ROOT / "run")]
import vocabulary  # noqa: E402

import common  # noqa: E402
import gpt2_pretrain  # noqa: E402
from bench.experiments import nano_baseline, nanochat_baseline  # noqa: E402
from bench.speed import timing  # noqa: E402
from bench.tables import header, row  # noqa: E402
from trainer_io.log import Log  # noqa: E402

NANOGPT_STEPS = 2000
TURN, NANOGPT_TURN = 10, 5  # steps of a run, and of nanoGPT's after them

# A run is the flags that are added to the recipe, or the settings of nanochat.
SHAPE = "num_key_value_heads=1,head_dim=16,rope_theta=100"  # what the script adds to --config_overrides
USUAL = "--muon_momentum 0.95 --weight_decay 0.1 --lr 1e-2 --warmup 0.05 --cooldown 1 --min_lr 1e-3 --config_overrides="
LARGER = f"--config_overrides num_hidden_layers=4,num_attention_heads=4,intermediate_size=192,{SHAPE}"
SHORT_RUNS: dict[str, Any] = {
    "The recipe, cut short": "--max_steps 180",
    "**The recipe**": "",
    "Untuned: the trainer's defaults for Muon, at 0.01": f"{USUAL} --max_steps 250",
}
LONG_RUN = {"The recipe, with four layers": f"{LARGER} --lr 1.5e-2 --weight_decay 0.05 --max_steps 1100"}
PARTS = {
    "forward": (torch.nn.parallel.DistributedDataParallel, "forward"),
    "backward": (torch.Tensor, "backward"),
    "Muon": (common.Muon, "step"),
    "AdamW": (torch.optim.AdamW, "step"),
    "clipping": (torch.nn.utils, "clip_grad_norm_"),
    "reading": (gpt2_pretrain.Windows, "read"),
}


class Book(NamedTuple):
    folder: Path  # as run/vocabulary.py leaves it
    train: Tensor
    valid: Tensor
    characters: int


class Result(NamedTuple):
    steps: int
    seconds: float
    speed: float  # nanoGPT's time over this run's
    loss: float


class Stopwatch:
    """Times the steps of one run, and the steps of `nanogpt` that it takes turns with."""

    def __init__(self, nanogpt: Iterator[None]) -> None:
        self.nanogpt, self.steps, self.seconds, self.nanogpt_steps, self.nanogpt_seconds = nanogpt, 0, 0.0, 0, 0.0
        self.parts: dict[str, float] = defaultdict(float)
        self.start, self.is_running = 0.0, False

    def resume(self) -> None:
        self.start, self.is_running = time.process_time(), True

    def after_step(self) -> None:
        end, self.is_running = time.process_time(), False
        self.steps += 1
        self.seconds += end - self.start
        if self.steps % TURN == 0:
            self.nanogpt_steps += len(list(islice(self.nanogpt, NANOGPT_TURN)))
            self.nanogpt_seconds += time.process_time() - end

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            start, result = time.process_time(), function(*arguments, **keywords)
            if self.is_running:
                self.parts[name] += time.process_time() - start
            return result

        return wrapper

    def nanogpt_time(self) -> float:
        """What all its steps would have taken at the machine's speed during this run."""
        return self.nanogpt_seconds / self.nanogpt_steps * NANOGPT_STEPS

    def result(self, loss: float) -> Result:
        return Result(self.steps, self.seconds, self.nanogpt_time() / self.seconds, loss)


def call(main: Callable[[], None], flags: list[str]) -> None:
    with patch.object(sys, "argv", ["quick_start", *flags]), redirect_stdout(io.StringIO()):
        main()


def prepare(path: str, folder: Path) -> Book:
    call(vocabulary.main, [path, "--output_dir", str(folder)])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    train, valid = (tokenizer((folder / name).read_text("utf-8")).input_ids for name in ("train.txt", "valid.txt"))
    return Book(folder, torch.tensor(train), torch.tensor(valid), max(train + valid) + 1)


def recipe() -> list[str]:
    """The flags that the script itself gives the trainer."""
    (flags,) = re.findall(r"^recipe=\((.*?)\)", (ROOT / "run/quick_start.sh").read_text(), re.DOTALL | re.MULTILINE)
    return [*flags.split(), "--config_overrides", SHAPE]


def run_trainer(book: Book, changes: str, seed: int, watch: Stopwatch) -> Result:
    """The real script. The clock starts after its first evaluation."""
    train, evaluation, folder = Log.train, Log.evaluation, book.folder

    def after_evaluation(log: Any, *arguments: Any) -> None:
        evaluation(log, *arguments)
        watch.resume()

    def after_step(log: Any, step: int, **values: Any) -> None:
        train(log, step, **values)
        watch.after_step()
        if step < log.steps:
            watch.resume()

    with tempfile.TemporaryDirectory() as output, ExitStack() as stack:
        stack.enter_context(patch.multiple(Log, train=after_step, evaluation=after_evaluation))
        for name, (owner, attribute) in PARTS.items():
            stack.enter_context(patch.object(owner, attribute, watch.timed(name, getattr(owner, attribute))))
        flags = ["--model_name_or_path", str(folder), "--output_dir", output, "--cache_dir", f"{folder}.cache"]
        flags += ["--train_data", f"{folder}/train.txt", "--valid_data", f"{folder}/valid.txt", "--precision", "fp32"]
        call(gpt2_pretrain.main, [*flags, *recipe(), *changes.split(), "--seed", str(seed)])
        last = json.loads(Path(output, "metrics.jsonl").read_text("utf-8").splitlines()[-1])
    return watch.result(last["valid_loss"])


def run_nanochat(book: Book, settings: nanochat_baseline.Settings, seed: int, watch: Stopwatch) -> Result:
    torch.manual_seed(seed)
    model = nanochat_baseline.NanoChat(book.characters, settings)
    watch.resume()
    for _ in nanochat_baseline.train(model, book.train, settings):
        watch.after_step()
        watch.resume()
    return watch.result(nano_baseline.valid_loss(model, book.valid))


def compare(book: Book, runs: dict[str, Any], seeds: range, nanogpt_lr: float) -> None:
    results: dict[str, list[Result]] = {name: [] for name in ("nanoGPT's settings", *runs)}
    for seed in seeds:
        torch.manual_seed(seed)
        model = nano_baseline.build_model(book.characters)
        nanogpt = nano_baseline.train(model, book.train, NANOGPT_STEPS, nanogpt_lr, seed)
        watches = {name: Stopwatch(nanogpt) for name in runs}
        for name, settings in runs.items():
            run: Any = run_trainer if isinstance(settings, str) else run_nanochat
            results[name].append(run(book, settings, seed, watches[name]))
        list(nanogpt)  # the rest of its steps
        seconds = statistics.mean(watch.nanogpt_time() for watch in watches.values())
        loss = nano_baseline.valid_loss(model, book.valid)
        results["nanoGPT's settings"].append(Result(NANOGPT_STEPS, seconds, 1, loss))

    print(header("", "Steps", "Seconds", "Times as fast", "`valid_loss` (min to max)"))
    for name, of_run in results.items():
        steps, times, speeds, losses = zip(*of_run, strict=True)
        spread = f"{statistics.mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})"
        print(row(name, f"{steps[0]:,}", f"{statistics.mean(times):.1f}", f"{statistics.mean(speeds):.2f}", spread))
    watch = watches["**The recipe**"]
    fractions = {name: watch.parts[name] / watch.seconds for name in PARTS}
    fractions["the rest"] = 1 - sum(fractions.values())
    print("\nThe recipe's step:", ", ".join(f"{name} {fraction:.0%}" for name, fraction in fractions.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.error = common.fail  # type: ignore[method-assign]
    parser.add_argument("book")
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--short", action="store_true", help="leave out the run with four layers")
    parser.add_argument("--nanogpt_lr", type=float, default=1e-3, help="by default that of nanoGPT's README")
    parser.add_argument("--nanochat_steps", type=int, default=nanochat_baseline.Settings().steps)
    options = parser.parse_args()
    is_usable = min(options.seeds, options.nanogpt_lr, options.nanochat_steps) > 0
    common.require(is_usable, "--seeds, --nanogpt_lr and --nanochat_steps must be above 0")
    common.require(not timing.ON_GPU, "this times a processor; hide the GPU with CUDA_VISIBLE_DEVICES=")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        book = prepare(options.book, Path(scratch, "start"))
        print(f"{Path(options.book).name}, seeds 1 to {options.seeds}; {timing.hardware()}, fp32\n", flush=True)
        runs = SHORT_RUNS | {"nanochat-style": nanochat_baseline.Settings(steps=options.nanochat_steps)}
        compare(book, runs if options.short else runs | LONG_RUN, range(1, options.seeds + 1), options.nanogpt_lr)


if __name__ == "__main__":
    main()
