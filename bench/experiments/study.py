"""Three small experiments with gpt2_pretrain.py and t5_span.py, one run a core.

    python bench/experiments/study.py muon books/ --output_dir out/muon

muon: GPT-2, with each optimiser at several learning rates.
arms: GPT-2, with each kind of dropout and three seeds.
t5: T5 from scratch, with each optimiser at several learning rates.

The first 5% of every book is held out. A BPE vocabulary of 1,024 is trained on the rest, since GPT-2's own would be
nearly all of so small a model. Finished runs are not repeated.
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
from transformers import GPT2Config, GPT2Tokenizer, T5Config

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "run"))
import vocabulary

ROOT = Path(__file__).resolve().parents[2]
Rows = list[dict[str, Any]]


def prepare(books: Path, folder: Path, layers: int, train_characters: int | None) -> None:
    """Each book's training and validation text as one JSON Lines row, and a model folder."""
    texts = [path.read_text("utf-8") for path in sorted(books.glob("*.txt"))]
    train = [text[len(text) // 20 :] for text in texts]
    tokenizer = vocabulary.byte_pairs(train, 1024)
    tokenizer.save_pretrained(folder / "model")
    shape = {"n_layer": layers, "n_embd": 128, "n_head": 4, "n_positions": 128}
    GPT2Config(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **shape).save_pretrained(folder / "model")
    parts = {"train": [t[:train_characters] for t in train], "valid": [t[: len(t) // 20][-8000:] for t in texts]}
    for name, part in parts.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in part))


def train_all(folder: Path, runs: dict[str, str], script: str = "gpt2_pretrain.py") -> dict[str, Rows]:
    def train(name: str) -> Rows:
        paths = {"model_name_or_path": "model", "train_data": "train.jsonl", "valid_data": "valid.jsonl"}
        flags = [f"--{flag}={folder / path}" for flag, path in (paths | {"output_dir": name}).items()]
        flags += ["--from_scratch", "--resume", "--micro_batch_size=16", *runs[name].split()]
        command = [sys.executable, str(ROOT / script), *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"})
        return [json.loads(line) for line in (folder / name / "metrics.jsonl").read_text().splitlines()]

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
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


def t5(books: Path, folder: Path) -> None:
    prepare(books, folder, layers=2, train_characters=200_000)
    tokenizer = GPT2Tokenizer.from_pretrained(folder / "model", pad_token="<pad>", unk_token="<unk>")
    tokenizer.add_tokens([f"<extra_id_{index}>" for index in range(10)], special_tokens=True)
    tokenizer.save_pretrained(folder / "model")
    shape = {"num_layers": 2, "d_model": 96, "d_kv": 24, "num_heads": 4, "d_ff": 256, "feed_forward_proj": "gated-gelu"}
    ids = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    T5Config(tie_word_embeddings=False, dropout_rate=0.0, **shape, **ids).save_pretrained(folder / "model")
    shared = "--source_max_token_len 64 --global_batch_size 16 --max_steps 400 --min_lr 1e-5"
    plans = {"adafactor": (1e-3, 3e-3, 1e-2, 3e-2), "adamw_rms": (2e-2, 5e-2, 1e-1)}
    runs = {f"{name}-{lr}": f"{shared} --optimizer {name} --lr {lr}" for name in plans for lr in plans[name]}
    print("| Optimiser and rate | Final `valid_loss` |\n|---|---:|")
    for name, rows in train_all(folder, runs, "t5_span.py").items():
        print(f"| {name.replace('-', ', ')} | {column(rows, 'valid_loss')[-1]:.3f} |")


ARMS = {
    "none": "--dropout_mode none",
    **{f"random {rate}": f"--dropout {rate}" for rate in (0.1, 0.2, 0.3)},
    "agd 0.1": "--dropout_mode agd --dropout 0.1",
    "bold agd 0.1": "--dropout_mode agd --dropout 0.1 --gen_lr 3e-3 --gen_entropy 0.01",
}


def arms(books: Path, folder: Path) -> None:
    import matplotlib.pyplot as plt

    prepare(books, folder, layers=2, train_characters=4000)
    shared = "--max_epochs 50 --global_batch_size 8 --lr 1.5e-3 --eval_steps 50 --max_valid_samples 48"
    seeds = (1, 2, 3)
    results = train_all(folder, {f"{arm}-{s}": f"{shared} {ARMS[arm]} --seed {s}" for s in seeds for arm in ARMS})
    figure, panels = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
    print("| Arm | Best `valid_loss` | Final `valid_loss` | Final `adversary_edge` |\n|---|---:|---:|---:|")
    for number, arm in enumerate(ARMS):
        runs = [results[f"{arm}-{seed}"] for seed in seeds]
        scores = [[min(column(rows, "valid_loss")) for rows in runs], [rows[-1]["valid_loss"] for rows in runs]]
        scores.append([edge for rows in runs for edge in column(rows[-1:], "adversary_edge")])
        cells = [f"{np.mean(values):.3f} ± {np.std(values, ddof=1):.3f}" if values else "" for values in scores]
        print(f"| {arm} | {' | '.join(cells)} |")
        for panel, name in zip(panels, ("loss", "valid_loss", "adversary_edge"), strict=True):
            steps = [row["step"] for row in runs[0] if name in row and row["step"]]
            if steps:
                means = np.mean([column(rows, name)[-len(steps) :] for rows in runs], axis=0)
                panel.plot(steps, means, f"C{number}", lw=1.2, label=arm)
            panel.set(xlabel="step", ylabel=name)
    panels[0].legend()
    figure.savefig(folder / "arms.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=("muon", "arms", "t5"))
    parser.add_argument("books", type=Path, help="a folder of .txt files")
    parser.add_argument("--output_dir", type=Path, required=True)
    options = parser.parse_args()
    {"muon": muon, "arms": arms, "t5": t5}[options.experiment](options.books, options.output_dir)


if __name__ == "__main__":
    main()
