"""The recipe of run/quick_start.sh beside nanoGPT's, with a row for each change between them, and its profile.

    python bench/experiments/quick_start.py tinyshakespeare.txt                  # about twenty minutes
    python bench/experiments/quick_start.py book.txt --rows ends --seeds 1       # the baseline and the recipe alone
    python bench/experiments/quick_start.py book.txt --rows rates --rates 2e-3 4e-3 8e-3 --seeds 1

Time is the processor time of the training steps, on one thread, in fp32: start-up, evaluation and saving are left out.
The baseline and the recipe take turns, since a shared machine's speed drifts.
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
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from transformers import AutoTokenizer

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT), str(ROOT / "run")]
import vocabulary  # noqa: E402

import common  # noqa: E402
import gpt2_pretrain  # noqa: E402
from bench.experiments import nano_baseline  # noqa: E402
from bench.speed import timing  # noqa: E402
from bench.tables import header, row  # noqa: E402
from trainer_io.log import Log  # noqa: E402

BASELINE_STEPS, BASELINE_RATE = 2000, 1e-3
BEST_RATE, SHORT_RATE = 4e-3, 2e-3  # the best of those tried on tinyshakespeare, for all steps and for an eighth
TURN = 25  # steps of the recipe, between two turns of the baseline

# Each row undoes, in the recipe, the changes that come after it. Its steps are as many as fit in about the same time.
SMALL_BATCH = "--global_batch_size 12"
LARGE = "--config_overrides num_hidden_layers=4,hidden_size=128,num_attention_heads=4"
LARGE_QWEN = f"{SMALL_BATCH} {LARGE},num_key_value_heads=4,intermediate_size=384"
LARGE_GPT2 = f"{SMALL_BATCH} --config_overrides n_layer=4,n_embd=128,n_head=4"
ADAMW = "--optimizer adamw --beta2 0.99 --lr 2e-3 --min_lr 2e-4"
COOLDOWN = "--cooldown 0.8 --min_lr 0"
CHANGES = {
    "This trainer, with a GPT-2 of that size": ("gpt2", f"{LARGE_GPT2} {ADAMW} --max_steps 175"),
    "Muon at 0.01, and a `--beta2` of 0.95": ("gpt2", f"{LARGE_GPT2} --max_steps 120"),
    "Qwen3's architecture": ("qwen3", f"{LARGE_QWEN} --max_steps 95"),
    "Two layers of 64, with an MLP of 128": ("qwen3", f"{SMALL_BATCH} --max_steps 400"),
}
PARTS = {
    "forward": (torch.nn.parallel.DistributedDataParallel, "forward"),
    "backward": (torch.Tensor, "backward"),
    "Muon": (torch.optim.Muon, "step"),
    "AdamW": (torch.optim.AdamW, "step"),
    "clipping": (torch.nn.utils, "clip_grad_norm_"),
    "reading": (gpt2_pretrain.Windows, "read"),
}


class Result(NamedTuple):
    steps: int
    seconds: float
    loss: float


class BaselineRun:
    def __init__(self, folder: Path, steps: int, rate: float, seed: int) -> None:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        texts = [(folder / name).read_text("utf-8") for name in ("train.txt", "valid.txt")]
        ids = tokenizer.get_vocab()
        train, self.valid = (torch.tensor([ids[character] for character in text]) for text in texts)
        torch.manual_seed(seed)
        self.model = nano_baseline.build_model(len(set("".join(texts))))
        self.training = nano_baseline.train(self.model, train, steps, rate, seed)
        self.steps, self.seconds = 0, 0.0

    def advance(self, steps: int | None) -> None:
        start = time.process_time()
        self.steps += sum(1 for _ in islice(self.training, steps))
        self.seconds += time.process_time() - start

    def finish(self) -> Result:
        self.advance(None)
        return Result(self.steps, self.seconds, nano_baseline.valid_loss(self.model, self.valid))


class Stopwatch:
    """Times a trainer's steps and their `PARTS`, from its first evaluation on. A `rival` keeps pace, off the clock."""

    def __init__(self, rival: BaselineRun | None = None) -> None:
        self.rival, self.seconds, self.start, self.is_running = rival, 0.0, 0.0, False
        self.parts: dict[str, float] = defaultdict(float)

    def run(self, main: Callable[[], None], flags: list[str]) -> None:
        train, evaluation = Log.train, Log.evaluation

        def after_evaluation(log: Any, *arguments: Any) -> None:
            evaluation(log, *arguments)
            self.start, self.is_running = time.process_time(), True

        def after_step(log: Any, step: int, **values: Any) -> None:
            train(log, step, **values)
            self.seconds += time.process_time() - self.start
            self.is_running = False
            if self.rival and step % TURN == 0:
                self.rival.advance(BASELINE_STEPS * TURN // log.steps)
            self.start, self.is_running = time.process_time(), step < log.steps

        with ExitStack() as stack:
            stack.enter_context(patch.multiple(Log, train=after_step, evaluation=after_evaluation))
            for name, (owner, attribute) in PARTS.items():
                stack.enter_context(patch.object(owner, attribute, self.timed(name, getattr(owner, attribute))))
            call(main, flags)

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            start, result = time.process_time(), function(*arguments, **keywords)
            if self.is_running:
                self.parts[name] += time.process_time() - start
            return result

        return wrapper


def call(main: Callable[[], None], flags: list[str]) -> None:
    with patch.object(sys, "argv", ["quick_start", *flags]), redirect_stdout(io.StringIO()):
        main()


def recipe() -> list[str]:
    """The flags that the script itself gives the trainer."""
    (flags,) = re.findall(r"^recipe=\((.*?)\)", (ROOT / "run/quick_start.sh").read_text(), re.DOTALL | re.MULTILINE)
    return flags.split()


def run_trainer(folder: Path, changes: str, seed: int, watch: Stopwatch) -> Result:
    with tempfile.TemporaryDirectory() as output:
        flags = ["--model_name_or_path", str(folder), "--output_dir", output, "--cache_dir", f"{folder}.cache"]
        flags += ["--train_data", f"{folder}/train.txt", "--valid_data", f"{folder}/valid.txt", "--precision", "fp32"]
        watch.run(gpt2_pretrain.main, [*flags, *recipe(), *changes.split(), "--seed", str(seed)])
        last = json.loads(Path(output, "metrics.jsonl").read_text("utf-8").splitlines()[-1])
    return Result(last["step"], watch.seconds, last["valid_loss"])


def print_row(name: str, results: list[Result], baseline: list[Result]) -> None:
    seconds, whole = (statistics.mean(result.seconds for result in runs) for runs in (results, baseline))
    losses = [result.loss for result in results]
    loss = f"{statistics.mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})"
    print(row(name, f"{results[0].steps:,}", f"{seconds:.1f}", f"{whole / seconds:.1f}", loss), flush=True)


def compare(scratch: Path, options: argparse.Namespace) -> None:
    folder, seeds = scratch / "qwen3", range(1, options.seeds + 1)
    rivals = [BaselineRun(folder, BASELINE_STEPS, BASELINE_RATE, seed) for seed in seeds]
    watches = [Stopwatch(rival) for rival in rivals]
    ours = [run_trainer(folder, "", seed, watch) for seed, watch in zip(seeds, watches, strict=True)]
    baseline = [rival.finish() for rival in rivals]

    print(header("", "Steps", "Seconds", "Times as fast", "`valid_loss` (min to max)"))
    print_row("nanoGPT's settings", baseline, baseline)
    if options.rows in ("all", "rates"):
        for rate in options.rates:
            runs = [BaselineRun(folder, BASELINE_STEPS, rate, seed).finish() for seed in seeds]
            print_row(f"At a rate of {rate:g}", runs, baseline)
    if options.rows in ("all", "changes"):
        runs = [BaselineRun(folder, BASELINE_STEPS // 8, SHORT_RATE, seed).finish() for seed in seeds]
        print_row(f"An eighth of the steps, at {SHORT_RATE:g}", runs, baseline)
        for name, (family, changes) in CHANGES.items():
            print_row(name, [run_trainer(scratch / family, changes, seed, Stopwatch()) for seed in seeds], baseline)
    print_row("24 windows a step: **the recipe**", ours, baseline)
    if options.rows in ("all", "changes"):
        runs = [run_trainer(folder, COOLDOWN, seed, Stopwatch()) for seed in seeds]
        print_row(f"Not taken: `{COOLDOWN}`", runs, baseline)

    total = sum(watch.seconds for watch in watches)
    fractions = {name: sum(watch.parts[name] for watch in watches) / total for name in PARTS}
    fractions["the rest"] = 1 - sum(fractions.values())
    print("\nThe recipe's step:", ", ".join(f"{name} {fraction:.0%}" for name, fraction in fractions.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.error = common.fail  # type: ignore[method-assign]
    parser.add_argument("book")
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--rows", choices=("all", "rates", "changes", "ends"), default="all")
    parser.add_argument("--rates", type=float, nargs="+", default=[BEST_RATE], help="further rates for the baseline")
    options = parser.parse_args()
    common.require(options.seeds > 0 and min(options.rates) > 0, "--seeds and --rates must be above 0")
    common.require(not timing.ON_GPU, "this times a processor; hide the GPU with CUDA_VISIBLE_DEVICES=")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for family in ("qwen3", "gpt2"):
            call(vocabulary.main, [options.book, "--output_dir", f"{scratch}/{family}", "--model_type", family])
        print(f"{Path(options.book).name}, seeds 1 to {options.seeds}; {timing.hardware()}, fp32\n", flush=True)
        compare(Path(scratch), options)


if __name__ == "__main__":
    main()
