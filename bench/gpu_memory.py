"""Estimate one GPU's peak memory for a trainer's command, with no GPU, weights or data. docs/scale.md has the limits.

python bench/gpu_memory.py --ranks 4 grad_cache.py --model_name_or_path bert-base-uncased --batch_size 4096
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from bench.memory.estimate import KINDS, MB, by_kind, estimate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=1, help="GPUs over all nodes")
    parser.add_argument("--largest", type=int, default=0, help="also list this many of the largest activations")
    parser.add_argument("script", help="a trainer")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the trainer's own")
    options = parser.parse_args()
    blocks = estimate(options.script, options.flags, options.ranks)
    origins = Counter[str]()
    for block, size in blocks.items():
        origins[block.origin] += size if block.kind == "activations" else 0
    for origin, size in origins.most_common(options.largest):
        print(f"{size / MB:10,.0f} MB from {origin}")
    for kind, size in zip(KINDS, by_kind(blocks), strict=True):
        print(f"{size / MB:10,.0f} MB of {kind}")
    print(f"{blocks.total() / MB:10,.0f} MB at the peak on one GPU of {options.ranks}: an estimate")


if __name__ == "__main__":
    main()
