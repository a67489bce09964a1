"""Mine, fine-tune and search with grad_cache.py and with sentence-transformers, and print the scores of each.

    python bench/experiments/retrievers.py out/beir --output_dir out/retrievers    # about half an hour on two cores

Both get the same rows, steps, precision and learning rate, and no dropout, and each keeps its own schedule and weight
decay. sentence-transformers drops the rare row with too few negatives. Neither uses its gradient cache, which would
give the same gradient more slowly. One run goes on each core, and finished runs of a corpus are not repeated.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))
from bench.tables import header, row  # noqa: E402
from trainer_io.disk import file_digest  # noqa: E402

MODEL, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
LENGTH, BATCH, STEPS, LR = 128, 32, 40, 5e-5
MINING = {"mined": [], "reranked": ["--reranker", RERANKER]}


class Variant(NamedTuple):
    title: str
    is_ours: bool
    rows: str  # a key of MINING
    negatives: int


VARIANTS = (
    Variant("grad_cache.py, in-batch negatives only", True, "mined", 0),
    Variant("sentence-transformers, the same", False, "mined", 0),
    Variant("grad_cache.py, three mined negatives", True, "mined", 3),
    Variant("grad_cache.py, mined with `--reranker`", True, "reranked", 3),
    Variant("sentence-transformers, the same rows", False, "reranked", 3),
)


def run(log: Path, script: str, *flags: object) -> str:
    """Unless `log` shows that it has run. Gives the last line that it printed."""
    if not log.exists():
        env = os.environ | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        done = subprocess.run([sys.executable, ROOT / script, *map(str, flags)], env=env, capture_output=True)
        if done.returncode:
            sys.exit(done.stderr.decode())
        log.write_bytes(done.stdout)
    return log.read_text("utf-8").splitlines()[-1]


def search(model: object, beir: Path, log: Path) -> float:
    flags = ["--model_name_or_path", model, "--beir", beir, "--d_len", LENGTH]
    return json.loads(run(log, "run/search.py", *flags))["ndcg@10"]


def train(variant: Variant, seed: int, folder: Path) -> Path:
    """Gives the trained model's folder."""
    name = f"{'ours' if variant.is_ours else 'theirs'}-{variant.rows}-{variant.negatives}-{seed}"
    output, log, rows = folder / name, folder / f"{name}.log", folder / f"{variant.rows}.jsonl"
    flags = f"--batch_size {BATCH} --max_steps {STEPS} --lr {LR} --num_negatives {variant.negatives} --seed {seed}"
    if not variant.is_ours:
        run(log, "bench/experiments/peer_retriever.py", MODEL, rows, output, "--length", LENGTH, *flags.split())
        return output
    flags += f" --model_name_or_path {MODEL} --d_len {LENGTH} --dropout 0 --chunk_sizes -1 --resume"
    run(log, "grad_cache.py", "--train_data", rows, "--output_dir", output, *flags.split())
    return output / "final"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("beir", type=Path, help="a folder in BEIR's layout, with the splits train and test")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    options = parser.parse_args()
    beir, seeds = options.beir, range(1, options.seeds + 1)
    folder = options.output_dir / file_digest([beir / "corpus.jsonl", beir / "queries.jsonl"])
    folder.mkdir(parents=True, exist_ok=True)

    def mine(name: str) -> None:
        flags = ["--model_name_or_path", MODEL, "--beir", beir, "--d_len", LENGTH, *MINING[name]]
        run(folder / f"{name}.log", "run/mine.py", *flags, "--output", folder / f"{name}.jsonl")

    def train_and_search(job: tuple[int, Variant]) -> float:
        seed, variant = job
        model = train(variant, seed, folder)
        return search(model, beir, model / "search.log")

    jobs = list(product(seeds, VARIANTS))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        mining, before = pool.map(mine, MINING), pool.submit(search, MODEL, beir, folder / "before.log")
        list(mining)
        results = dict(zip(jobs, pool.map(train_and_search, jobs), strict=True))
    print(header("", "`ndcg@10` (min to max)"))
    print(row("Before", f"{before.result():.3f}"))
    for variant in VARIANTS:
        scores = [results[seed, variant] for seed in seeds]
        spread = f"{statistics.mean(scores):.3f} ({min(scores):.3f} to {max(scores):.3f})"
        print(row(variant.title, spread))


if __name__ == "__main__":
    main()
