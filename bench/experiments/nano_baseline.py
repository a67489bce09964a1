"""The baseline of quick_start.py, written from the settings of nanoGPT's README for Shakespeare on a CPU.

Four layers of 128 with four heads; 12 windows of 64 characters a step, from random positions; AdamW (0.9, 0.99, decay
0.1), clipped at 1; 5% of warm-up, then a cosine to a tenth; not compiled.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import common
from bench.nano_gpt import NanoGPT

BLOCK, BATCH = 64, 12


def build_model(characters: int) -> NanoGPT:
    return NanoGPT(characters, BLOCK, layers=4, width=128, heads=4)


def learning_rate(step: int, steps: int, peak: float) -> float:
    """nanoGPT's own, whose steps count from 0."""
    warmup, floor = steps // 20, peak / 10
    if step < warmup:
        return peak * (step + 1) / (warmup + 1)
    return floor + (peak - floor) * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def train(model: NanoGPT, ids: Tensor, steps: int, peak: float, seed: int) -> Iterator[None]:
    """Yields after each step. AdamW is fused, which nanoGPT keeps for GPUs, so that the baseline loses no time."""
    optimizer = torch.optim.AdamW(common.decay_groups(model.parameters(), 0.1), betas=(0.9, 0.99), fused=True)
    windows, generator = ids.unfold(0, BLOCK + 1, 1), torch.Generator().manual_seed(seed)
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, steps, peak)
        model(windows[torch.randint(len(windows), (BATCH,), generator=generator)]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield


@torch.no_grad()
def valid_loss(model: nn.Module, ids: Tensor) -> float:
    """Over every whole window, as gpt2_pretrain.py takes it. nanoGPT itself draws 240 windows at random."""
    windows = ids.unfold(0, BLOCK + 1, BLOCK)
    return sum(model(batch).item() * len(batch) for batch in windows.split(BATCH)) / len(windows)
