"""t5_span.py beside a stock model: with source and target padded to 512, as is usual, and with no padding."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import Adafactor, AutoModelForSeq2SeqLM, MT5Config, T5Config

from bench import stand_ins
from bench.speed.timing import DEVICE, ON_GPU, Job, Tick, Variant, autocast, ours
from bench.stand_ins import TINY, sized

WINDOW, SOURCE, TARGET = 568, 512, 114
MICRO_BATCH, BATCH = (16, 64) if ON_GPU else (2, 2) if TINY else (4, 8)
SHAPES = {
    "t5-small": sized(T5Config(dropout_rate=0.0, decoder_start_token_id=0)),
    "mT5-small": sized(MT5Config(dropout_rate=0.0)),
}


def stock(tick: Tick, config: Any, target_length: int, compiled: bool) -> None:
    """Its batches cost nothing to make, and each source is as full as ours."""
    model = AutoModelForSeq2SeqLM.from_config(config).train()
    if config.model_type == "mt5":  # as from_pretrained leaves it
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) * config.d_model**-0.5)
    model.to(DEVICE)
    if compiled:
        model.compile()
    optimizer = Adafactor(model.parameters(), 1e-3, scale_parameter=False, relative_step=False)
    while True:
        for _ in range(BATCH // MICRO_BATCH):
            source, labels = (
                torch.randint(3, 30_000, (MICRO_BATCH, n), device=DEVICE) for n in (SOURCE, target_length)
            )
            labels[:, TARGET:] = -100
            with autocast():
                loss = model(input_ids=source, labels=labels, use_cache=False).loss
            (loss * MICRO_BATCH / BATCH).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tick()


def jobs(options: argparse.Namespace, scratch: Path) -> Iterator[Job]:
    (scratch / "corpus.txt").write_text("\n".join(stand_ins.texts(1000, 150, 0)))
    for name, config in SHAPES.items():
        flags = {
            "model_name_or_path": stand_ins.model_folder(scratch / name, config),
            "from_scratch": True,
            "train_data": scratch / "corpus.txt",
            "cache_dir": scratch / "cache",
            "output_dir": scratch / f"{name}-run",
            "global_batch_size": BATCH,
            "micro_batch_size": MICRO_BATCH,
            "compile": options.compile,
        }
        width, inner = config.d_model, config.num_heads * config.d_kv
        mlp = (2 + config.is_gated_act) * width * config.d_ff
        layer = SOURCE * (6 * width * inner + mlp) + TARGET * (6 * width * inner + mlp)
        attention = 2 * inner * (SOURCE**2 + SOURCE * TARGET + TARGET**2 / 2)
        flops = 6 * BATCH * (config.num_layers * (layer + attention) + TARGET * width * config.vocab_size)
        variants = [
            Variant("t5_span.py", ours, ("t5_span", flags), options.compile),
            Variant("stock, unpadded", stock, (config, TARGET, options.compile), options.compile),
        ]
        if name == "t5-small":  # mT5's variants take over 5 GB each
            variants.append(Variant("stock, padded to 512", stock, (config, 512, options.compile), options.compile))
        yield Job(f"{name}, no dropout", "corpus tokens", BATCH * WINDOW, flops, variants)
