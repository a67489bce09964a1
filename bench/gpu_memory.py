"""Estimate one GPU's peak memory for a trainer's command, with no GPU, weights or data. docs/memory.md has the limits.

python bench/gpu_memory.py --ranks 4 grad_cache.py --model_name_or_path bert-base-uncased --batch_size 4096
"""

import argparse
from collections import Counter
from unittest.mock import patch

import torch
from ledger import Block, Ledger
from meta_gpu import meta_gpu
from two_steps import common, two_steps

import gpt2_pretrain

KINDS = ("weights", "gradients", "optimiser state", "activations")
MB = 2**20


def estimate(script: str, flags: list[str], ranks: int) -> Counter[Block]:
    """The bytes of each storage that is alive on rank 0 at the peak."""
    ledger = Ledger()
    with (
        meta_gpu(ranks) as device,
        ledger.keeping(),
        patch.object(common, "has_bf16", return_value=True),
        patch.dict(common.LOGITS_AT_ONCE, meta=common.LOGITS_AT_ONCE["cuda"]),
        patch.object(gpt2_pretrain, "_head_loss_suits", return_value=True),  # it would need real values
    ):
        two_steps(script, flags, common.World(0, ranks, device, torch.float32), ledger.watch)
    return ledger.at_peak()


def by_kind(blocks: Counter[Block]) -> list[int]:
    return [sum(size for block, size in blocks.items() if block.kind == kind) for kind in KINDS]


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
