"""gpt2_pretrain.py beside a nanoGPT-style model and transformers.Trainer, and AGD beside random dropout. GPT-2 124M."""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, GPT2Config

import common
from bench import stand_ins
from bench.nano_gpt import NanoGPT
from bench.speed.timing import DEVICE, DTYPE, ON_GPU, Job, Tick, Variant, autocast, ours
from bench.stand_ins import TINY, sized

CONFIG = sized(GPT2Config(embd_pdrop=0, resid_pdrop=0, attn_pdrop=0, use_cache=False))
BLOCK = 64 if TINY else 1024
MICRO_BATCH, BATCH = (16, 128) if ON_GPU else (2, 2)


def nano(tick: Tick) -> None:
    """Compiled whole, with fused AdamW, on batches that cost nothing to make."""
    vocabulary = math.ceil(CONFIG.vocab_size / 64) * 64  # nanoGPT pads it, for faster matrix products
    model = NanoGPT(vocabulary, BLOCK, CONFIG.n_layer, CONFIG.n_embd, CONFIG.n_head).to(DEVICE)
    model.compile()
    optimizer = torch.optim.AdamW(common.decay_groups(model.parameters(), 0.1), 1e-5, fused=True)
    while True:
        for _ in range(BATCH // MICRO_BATCH):
            windows = torch.randint(CONFIG.vocab_size, (MICRO_BATCH, BLOCK + 1), device=DEVICE)
            with autocast():
                loss = model(windows)
            (loss * MICRO_BATCH / BATCH).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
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


def jobs(options: argparse.Namespace, scratch: Path) -> Iterator[Job]:
    np.random.default_rng(0).integers(0, CONFIG.vocab_size, 1024 * BLOCK, np.uint16).tofile(scratch / "tokens.bin")
    shared = {
        "model_name_or_path": stand_ins.model_folder(scratch / "gpt2", CONFIG),
        "from_scratch": True,
        "train_data": scratch / "tokens.bin",
        "cache_dir": scratch / "cache",
        "block_size": BLOCK,
        "global_batch_size": BATCH,
        "micro_batch_size": MICRO_BATCH,
    }

    def with_dropout(mode: str, compiled: bool = options.compile) -> Variant:
        flags = shared | {"dropout_mode": mode, "compile": compiled, "output_dir": scratch / f"gpt2-{mode}"}
        return Variant(f"gpt2_pretrain.py --dropout_mode {mode}", ours, ("gpt2_pretrain", flags), compiled)

    width, layers, tokens = CONFIG.n_embd, CONFIG.n_layer, BATCH * BLOCK
    flops = 6 * tokens * (layers * (12 * width + BLOCK) + CONFIG.vocab_size) * width
    variants = [
        with_dropout("none", compiled=options.compile or not TINY),
        Variant("nanoGPT-style", nano, (), compiled=True),
        Variant("Trainer", trainer, (scratch, options.compile), options.compile),
    ]
    yield Job("GPT-2 124M, no dropout", "tokens", tokens, flops, variants)
    yield Job("GPT-2 124M, random dropout", "tokens", tokens, flops, [with_dropout("random"), with_dropout("agd")])
