"""The baseline of quick_start.py, written from the settings of nanoGPT's README for Shakespeare on a CPU.

Four layers of 128 with four heads, no biases, no dropout and a tied output layer; 12 windows of 64 characters a step,
from random places; AdamW (0.9, 0.99, decay 0.1), clipped at 1; 5% of warm-up, then a cosine to a tenth; not compiled.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYERS, WIDTH, HEADS, BLOCK, BATCH = 4, 128, 4, 64, 12


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH, bias=False), nn.LayerNorm(WIDTH, bias=False)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, dim=2)
        q, k, v = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in parts)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Baseline(nn.Module):
    def __init__(self, characters: int) -> None:
        super().__init__()
        self.characters, self.places = nn.Embedding(characters, WIDTH), nn.Embedding(BLOCK, WIDTH)
        self.blocks, self.norm = nn.Sequential(*(Block() for _ in range(LAYERS))), nn.LayerNorm(WIDTH, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                ends_a_branch = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * LAYERS) if ends_a_branch else 0.02)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of windows (B, BLOCK + 1)."""
        hidden = self.norm(self.blocks(self.characters(windows[:, :-1]) + self.places.weight))
        return F.cross_entropy(F.linear(hidden, self.characters.weight).flatten(0, 1), windows[:, 1:].flatten())


def rate(step: int, steps: int, peak: float) -> float:
    """Steps count from 0."""
    warmup, floor = steps // 20, peak / 10
    if step < warmup:
        return peak * (step + 1) / (warmup + 1)
    return floor + (peak - floor) * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def train(model: Baseline, ids: Tensor, steps: int, peak: float, seed: int) -> Iterator[None]:
    """Yields after each step. AdamW is fused, which nanoGPT keeps for GPUs, so that the baseline loses no time."""
    matrices = [weight for weight in model.parameters() if weight.ndim == 2]
    norms = [weight for weight in model.parameters() if weight.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": norms, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    windows, generator = ids.unfold(0, BLOCK + 1, 1), torch.Generator().manual_seed(seed)
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = rate(step, steps, peak)
        model(windows[torch.randint(len(windows), (BATCH,), generator=generator)]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield


@torch.no_grad()
def valid_loss(model: Baseline, ids: Tensor) -> float:
    """Over every whole window, as gpt2_pretrain.py takes it. nanoGPT itself draws 240 windows at random."""
    windows = ids.unfold(0, BLOCK + 1, BLOCK)
    return sum(model(batch).item() * len(batch) for batch in windows.split(BATCH)) / len(windows)
