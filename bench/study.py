"""Two small experiments with gpt2_pretrain.py, one run a core.

    python bench/study.py muon books/ --output_dir out/muon    # each optimiser at several rates
    python bench/study.py arms books/ --output_dir out/arms    # three arms, three seeds, until they overfit

The first 5% of every book is held out. A byte-pair vocabulary of 1,024 is trained on the rest, since GPT-2's own
would be nearly all of so small a model. Finished runs are not repeated.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from transformers import GPT2Config, GPT2Tokenizer

SCRIPT = Path(__file__).resolve().parents[1] / "gpt2_pretrain.py"
Rows = list[dict[str, Any]]


def prepare(books: Path, folder: Path, layers: int, train_characters: int | None) -> None:
    """Each book's training and validation text as one JSON Lines row, and a model folder."""
    texts = [path.read_text("utf-8") for path in sorted(books.glob("*.txt"))]
    train = [text[len(text) // 20 :] for text in texts]
    tokenizer = GPT2Tokenizer().train_new_from_iterator([train], 1024, show_progress=False)
    tokenizer.save_pretrained(folder / "model")
    shape = {"n_layer": layers, "n_embd": 128, "n_head": 4, "n_positions": 128}
    GPT2Config(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **shape).save_pretrained(folder / "model")
    parts = {"train": [t[:train_characters] for t in train], "valid": [t[: len(t) // 20][-8000:] for t in texts]}
    for name, part in parts.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in part))


def train_all(folder: Path, runs: dict[str, str]) -> dict[str, Rows]:
    def train(name: str) -> Rows:
        paths = {"model_name_or_path": "model", "train_data": "train.jsonl", "valid_data": "valid.jsonl"}
        flags = [f"--{flag}={folder / path}" for flag, path in (paths | {"output_dir": name}).items()]
        command = [sys.executable, str(SCRIPT), *flags, "--resume", "--micro_batch_size=16", *runs[name].split()]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"})
        return [json.loads(line) for line in (folder / name / "metrics.jsonl").read_text().splitlines()]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(runs, pool.map(train, runs), strict=True))


def column(rows: Rows, name: str) -> list[float]:
    return [row[name] for row in rows if name in row]


def muon(books: Path, folder: Path) -> None:
    prepare(books, folder, layers=3, train_characters=None)
    plans = {"adamw": (300, (1e-3, 2e-3, 4e-3, 8e-3)), "muon": (180, (2e-3, 4e-3, 8e-3, 16e-3))}
    runs = {
        f"{optimizer}-{lr}": f"--optimizer {optimizer} --lr {lr} --max_steps {steps} --dropout_mode none"
        for optimizer, (steps, rates) in plans.items()
        for lr in rates
    }
    print("| Optimiser and rate | Steps | Final `valid_loss` | Seconds of training |\n|---|---:|---:|---:|")
    for name, rows in train_all(folder, runs).items():
        seconds = sum(10 * 32 / speed for speed in column(rows, "samples_per_s"))  # a row is 10 steps of 32 windows
        print(f"| {name.replace('-', ', ')} | {rows[-1]['step']} | {rows[-1]['valid_loss']:.3f} | {seconds:.0f} |")


def arms(books: Path, folder: Path) -> None:
    import matplotlib.pyplot as plt

    prepare(books, folder, layers=2, train_characters=6000)
    modes, seeds = ("agd", "random", "none"), (1, 2, 3)
    shared = "--max_epochs 50 --global_batch_size 16 --lr 4e-3 --eval_steps 50"
    results = train_all(folder, {f"{m}-{s}": f"{shared} --dropout_mode {m} --seed {s}" for m in modes for s in seeds})
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    print("| Arm | Best `valid_loss` | Final `valid_loss` | Final `loss` | `drop_rate` |\n|---|---:|---:|---:|---:|")
    for number, mode in enumerate(modes):
        runs = [results[f"{mode}-{seed}"] for seed in seeds]
        scores = np.array([[min(v := column(r, "valid_loss")), v[-1], column(r, "loss")[-1]] for r in runs])
        cells = [f"{mean:.3f} ± {std:.3f}" for mean, std in zip(scores.mean(0), scores.std(0, ddof=1), strict=True)]
        rates = [rate for rows in runs for rate in column(rows, "drop_rate")]
        print(f"| {mode} | {' | '.join(cells)} | {f'{min(rates):.4f} to {max(rates):.4f}' if rates else ''} |")
        for panel, name in zip(panels, ("loss", "valid_loss"), strict=True):
            for rows in runs:
                points = [(row["step"], row[name]) for row in rows if name in row and row["step"]]
                panel.plot(*zip(*points, strict=True), f"C{number}", lw=1, label=mode if rows is runs[0] else None)
            panel.set(xlabel="step", ylabel=name)
    panels[0].legend()
    figure.savefig(folder / "arms.png", dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=("muon", "arms"))
    parser.add_argument("books", type=Path, help="a folder of .txt files")
    parser.add_argument("--output_dir", type=Path, required=True)
    options = parser.parse_args()
    {"muon": muon, "arms": arms}[options.experiment](options.books, options.output_dir)


if __name__ == "__main__":
    main()
