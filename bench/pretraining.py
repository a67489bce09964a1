"""gpt2_pretrain.py beside a nanoGPT-style model and transformers.Trainer, and AGD beside random dropout. GPT-2 124M."""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import stand_ins
import torch
import torch.nn.functional as F
from race import DEVICE, DTYPE, ON_GPU, TINY, Contender, Race, Tick, autocast, common, ours
from stand_ins import sized
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GPT2Config

CONFIG = sized(GPT2Config(embd_pdrop=0, resid_pdrop=0, attn_pdrop=0, use_cache=False))
BLOCK = 64 if TINY else 1024
MICRO_BATCH, BATCH = (16, 128) if ON_GPU else (1, 1)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, bias=False)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        up, down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        self.mlp = nn.Sequential(nn.LayerNorm(width, bias=False), up, nn.GELU(), down)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            part.unflatten(2, (CONFIG.n_head, -1)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, 2)
        )
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class PlainGPT(nn.Module):
    """With nanoGPT's choices for speed: no biases, a vocabulary padded to a multiple of 64, and the loss inside."""

    def __init__(self) -> None:
        super().__init__()
        width = CONFIG.n_embd
        self.words = nn.Embedding(math.ceil(CONFIG.vocab_size / 64) * 64, width)
        self.places = nn.Parameter(torch.zeros(BLOCK, width))
        self.body = nn.Sequential(*(Block(width) for _ in range(CONFIG.n_layer)), nn.LayerNorm(width, bias=False))
        for matrix in (parameter for parameter in self.parameters() if parameter.ndim == 2):
            nn.init.normal_(matrix, std=0.02)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        logits = F.linear(self.body(self.words(inputs) + self.places), self.words.weight)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def nano(tick: Tick) -> None:
    """Compiled whole, with fused AdamW, on batches that cost nothing to make."""
    model = PlainGPT().to(DEVICE)
    model.compile()
    optimizer = torch.optim.AdamW(common.decay_groups(model.parameters(), 0.1), 1e-5, fused=True)
    while True:
        for _ in range(BATCH // MICRO_BATCH):
            inputs, targets = torch.randint(CONFIG.vocab_size, (2, MICRO_BATCH, BLOCK), device=DEVICE)
            with autocast():
                loss = model(inputs, targets)
            (loss * MICRO_BATCH / BATCH).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tick()


def trainer(tick: Tick, scratch: Path, compiled: bool) -> None:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Ticker(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick()

    model = AutoModelForCausalLM.from_config(CONFIG)
    windows = torch.from_numpy(np.fromfile(scratch / "tokens.bin", np.uint16).astype(np.int64)).view(-1, BLOCK)
    arguments = TrainingArguments(
        scratch / "trainer",
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=BATCH // MICRO_BATCH,
        max_steps=10_000,
        optim="adamw_torch_fused",
        bf16=DTYPE.itemsize == 2,
        use_cpu=not ON_GPU,
        torch_compile=compiled,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    rows = [{"input_ids": window, "labels": window} for window in windows]
    Trainer(model, arguments, train_dataset=rows, callbacks=[Ticker()]).train()


def races(options: argparse.Namespace, scratch: Path) -> Iterator[Race]:
    np.random.default_rng(0).integers(0, CONFIG.vocab_size, 1024 * BLOCK, np.uint16).tofile(scratch / "tokens.bin")
    shared = {
        "model_name_or_path": stand_ins.model_folder(scratch / "gpt2", CONFIG),
        "train_data": scratch / "tokens.bin",
        "cache_dir": scratch / "cache",
        "max_steps": 10_000,
        "block_size": BLOCK,
        "global_batch_size": BATCH,
        "micro_batch_size": MICRO_BATCH,
        "compile": options.compile,
    }

    def arm(mode: str) -> Contender:
        flags = shared | {"dropout_mode": mode, "output_dir": scratch / f"gpt2-{mode}"}
        return Contender(f"gpt2_pretrain.py --dropout_mode {mode}", ours, ("gpt2_pretrain", flags), options.compile)

    width, layers, tokens = CONFIG.n_embd, CONFIG.n_layer, BATCH * BLOCK
    flops = 6 * tokens * (layers * (12 * width + BLOCK) + CONFIG.vocab_size) * width
    contenders = [
        arm("none"),
        Contender("nanoGPT-style", nano, (), compiled=True),
        Contender("Trainer", trainer, (scratch, options.compile), options.compile),
    ]
    yield Race("GPT-2 124M, no dropout", "tokens", tokens, flops, contenders)
    yield Race("GPT-2 124M, random dropout", "tokens", tokens, flops, [arm("random"), arm("agd")])
