"""Run the trainers beside what people would otherwise use, and print Markdown tables.

python bench/compare.py                 # every job, with no network: random weights of the real shapes
python bench/compare.py --compile       # with every variant compiled
python bench/compare.py retrieval --encoder sentence-transformers/all-MiniLM-L6-v2 --pairs train.jsonl
PRECISION=fp32 python bench/compare.py  # also where the hardware has bf16
TINY=1 python bench/compare.py          # a rehearsal on tiny models
"""

import argparse
import importlib
import os
import sys
import tempfile
import time
from pathlib import Path

import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common
from bench.speed import report, timing
from bench.stand_ins import TINY

SUITES = ("retrieval", "pretraining", "spans", "pixels")


def main() -> None:
    transformers.logging.disable_progress_bar()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--rounds", type=int, default=1 if TINY else 3, help="timed turns of each variant")
    parser.add_argument("--steps", type=int, default=3 if timing.ON_GPU else 1, help="steps in a turn")
    parser.add_argument("--compile", action="store_true", help="compile every variant")
    parser.add_argument("--operations", action="store_true", help="count a step's operations, in one more step")
    parser.add_argument("--encoder", help="a BERT-like model for the retrieval suite")
    parser.add_argument("--pairs", help="JSON Lines with query and positive, for the retrieval suite")
    parser.add_argument("--only", default="", help="run only the tables whose title holds this")
    options = parser.parse_args()
    for suite in options.suites:
        common.require(suite in SUITES, f"{suite!r} is not one of {', '.join(SUITES)}")
    # For the variants: with several GPUs in sight, Trainer would use them all.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    peak_flops = timing.peak_flops()
    print(timing.setting())
    print(f"A large matrix product runs at {peak_flops / 1e9:,.0f} GFLOP/s. docs/benchmarks.md explains the columns")
    start, titles, summary, failed = time.monotonic(), [], [], False
    with tempfile.TemporaryDirectory() as scratch:
        for suite in options.suites:
            for job in importlib.import_module(f"bench.speed.{suite}").jobs(options, Path(scratch)):
                titles.append(job.title)
                if options.only in job.title:
                    results = timing.measure(job.variants, options.rounds, options.steps, options.operations)
                    print(f"\n{report.table(job, results, peak_flops)}", flush=True)
                    summary.append(report.summary_row(job, results, peak_flops))
                    failed |= any(result.error for result in results)
    common.require(summary, f"no table's title holds {options.only!r}; they are {titles}")
    print("", report.SUMMARY_HEADER, *summary, sep="\n")
    print(f"\nThat took {(time.monotonic() - start) / 60:.1f} minutes.")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
