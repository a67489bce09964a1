"""gpt2_pretrain.py beside transformers.Trainer, and its adversarial arm beside its random one. GPT-2 124M."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import stand_ins
import torch
from race import DEVICE, DTYPE, Contender, Race, Tick, as_installed, ours
from transformers import AutoModelForCausalLM, GPT2Config

# A table's contenders are in memory together. In fp32, three with micro-batches of four would need 24 GB.
BLOCK, MICRO_BATCH, BATCH = (1024, 16, 64) if DEVICE.type == "cuda" else (1024, 4 if DTYPE.itemsize == 2 else 2, 4)


def trainer(tick: Tick, scratch: Path, compiled: bool) -> None:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Ticker(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick()

    model = AutoModelForCausalLM.from_config(GPT2Config(embd_pdrop=0, resid_pdrop=0, attn_pdrop=0, use_cache=False))
    windows = torch.from_numpy(np.fromfile(scratch / "tokens.bin", np.uint16).astype(np.int64)).view(-1, BLOCK)
    arguments = TrainingArguments(
        scratch / "trainer",
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=BATCH // MICRO_BATCH,
        max_steps=10_000,
        optim="adamw_torch_fused",
        bf16=DTYPE.itemsize == 2,
        use_cpu=DEVICE.type == "cpu",
        torch_compile=compiled,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    rows = [{"input_ids": window, "labels": window} for window in windows]
    Trainer(model, arguments, train_dataset=rows, callbacks=[Ticker()]).train()


def races(options: argparse.Namespace, scratch: Path) -> Iterator[Race]:
    config = GPT2Config()
    np.random.default_rng(0).integers(0, config.vocab_size, 1024 * BLOCK, np.uint16).tofile(scratch / "tokens.bin")
    shared = {
        "model_name_or_path": stand_ins.model_folder(scratch / "gpt2", config),
        "train_data": scratch / "tokens.bin",
        "cache_dir": scratch / "cache",
        "max_steps": 10_000,
        "global_batch_size": BATCH,
        "micro_batch_size": MICRO_BATCH,
    }

    def arm(mode: str, compiled: bool = False) -> Contender:
        flags = shared | {"dropout_mode": mode, "compile": compiled, "output_dir": scratch / f"gpt2{mode}{compiled}"}
        return Contender(f"gpt2_pretrain.py {mode}" + " --compile" * compiled, ours, ("gpt2_pretrain", flags))

    width, layers, tokens = config.n_embd, config.n_layer, BATCH * BLOCK
    flops = 6 * tokens * (layers * (12 * width + BLOCK) + config.vocab_size) * width
    plain, compiled = (Contender("Trainer" + ", torch_compile" * on, trainer, (scratch, on)) for on in (False, True))
    yield Race("GPT-2 124M, no dropout", "tokens", tokens, flops, [arm("none"), plain, *as_installed(plain)])
    yield Race("GPT-2 124M, compiled", "tokens", tokens, flops, [arm("none", compiled=True), compiled])
    yield Race("GPT-2 124M, dropout 0.1", "tokens", tokens, flops, [arm("random"), arm("agd")])
