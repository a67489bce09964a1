"""The estimate itself: two steps of a trainer on the meta device, with a ledger of what they allocate."""

from collections import Counter
from unittest.mock import patch

import torch

import common
from bench.memory.ledger import Block, Ledger
from bench.memory.meta_gpu import meta_gpu
from bench.memory.two_steps import two_steps

KINDS = ("weights", "gradients", "optimiser state", "activations")
MB = 2**20


def estimate(script: str, flags: list[str], ranks: int) -> Counter[Block]:
    """The bytes of each storage that is alive on rank 0 at the peak."""
    ledger = Ledger()
    with (
        meta_gpu(ranks) as device,
        ledger.keeping(),
        patch.object(common, "has_bf16", return_value=True),
        patch.dict(common.TILE_LOGITS, meta=common.TILE_LOGITS["cuda"]),
        patch.dict(common.SLICE_LOGITS, meta=common.SLICE_LOGITS["cuda"]),
        # Two trainers try their model and compare its outputs, which needs real values. They get the usual answers:
        # a causal model's logits equal its head's, and a retriever's first state changes with the later tokens.
        patch.object(torch.Tensor, "equal", lambda *_: script.endswith("gpt2_pretrain.py")),
    ):
        two_steps(script, flags, common.World(0, ranks, device, torch.float32), ledger.watch)
    return ledger.at_peak()


def by_kind(blocks: Counter[Block]) -> list[int]:
    return [sum(size for block, size in blocks.items() if block.kind == kind) for kind in KINDS]
