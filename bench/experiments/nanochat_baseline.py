"""The second baseline of quick_start.py: nanochat's architecture, as transformers has it, with nanochat's training.

The output layer and each block's two outputs start at zero. The embedding, the output layer and the blocks each have
their own learning rate, which stays at its peak and then falls linearly to zero. The blocks get plain Muon.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import NanoChatConfig, NanoChatForCausalLM

import common
from bench.experiments.nano_baseline import BLOCK

BATCH = 24


class Settings(NamedTuple):
    """The best of those tried on tiny Shakespeare. The shape of attention is that of run/quick_start.sh."""

    steps: int = 340
    layers: int = 2
    heads: int = 2
    mlp: int = 192
    block_lr: float = 0.028
    embedding_lr: float = 0.3
    output_lr: float = 0.02
    momentum: float = 0.8


class NanoChat(nn.Module):
    def __init__(self, characters: int, settings: Settings) -> None:
        super().__init__()
        config = NanoChatConfig(
            vocab_size=characters,
            hidden_size=64,
            intermediate_size=settings.mlp,
            num_hidden_layers=settings.layers,
            num_attention_heads=settings.heads,
            num_key_value_heads=1,
            head_dim=16,
            rope_parameters={"rope_type": "default", "rope_theta": 100},
        )
        self.gpt = NanoChatForCausalLM(config)
        for name, weight in self.gpt.named_parameters():
            if name.endswith(("lm_head.weight", "o_proj.weight", "fc2.weight")):
                nn.init.zeros_(weight)
            else:
                nn.init.normal_(weight, std=1 if "embed" in name else weight.shape[1] ** -0.5)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of windows (B, BLOCK + 1)."""
        logits = self.gpt(windows[:, :-1], use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def train(model: NanoChat, ids: Tensor, settings: Settings) -> Iterator[None]:
    """Yields after each step. As in gpt2_pretrain.py, the windows come in shuffled epochs."""
    body, steps = model.gpt.model, settings.steps
    tables = [{"params": body.embed_tokens.parameters()}, {"params": model.gpt.lm_head.parameters()}]
    adamw = torch.optim.AdamW(tables, betas=(0.8, 0.95), eps=1e-10, weight_decay=0, fused=True)
    muon = common.Muon(body.layers.parameters(), weight_decay=0, momentum=settings.momentum)
    peaks = settings.embedding_lr, settings.output_lr, settings.block_lr
    windows = ids.unfold(0, BLOCK + 1, BLOCK)
    order = torch.cat([torch.randperm(len(windows)) for _ in range(1 + steps * BATCH // len(windows))])
    for step, rows in enumerate(order.split(BATCH)[:steps]):
        for group, peak in zip(adamw.param_groups + muon.param_groups, peaks, strict=True):
            group["lr"] = peak * min(1, 2 * (1 - step / steps))
        model(windows[rows]).backward()
        adamw.step()
        muon.step()
        model.zero_grad()
        yield
