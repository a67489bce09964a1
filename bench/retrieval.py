"""grad_cache.py beside sentence-transformers' CachedMultipleNegativesRankingLoss."""

import argparse
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import stand_ins
import torch
from race import DEVICE, DTYPE, Contender, Race, Tick, as_installed, common, ours
from transformers import AutoConfig, AutoModel, AutoTokenizer, BertConfig

BATCH, CHUNK, LENGTH, SEED = 256, 32, 256, 42
MINILM = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)


def sentence_transformers(tick: Tick, name: str, pairs: list[dict[str, str]], dropout: float, attention: str) -> None:
    """Its model and loss in a bare loop, on the batches that grad_cache.py sees, tokenised beforehand."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    model = SentenceTransformer(
        name, device=str(DEVICE), config_kwargs=rates, model_kwargs={"attn_implementation": attention}
    ).train()
    model.max_seq_length = LENGTH
    model.forward = torch.autocast(DEVICE.type, DTYPE, enabled=DTYPE != torch.float32)(model.forward)  # as its Trainer
    loss = CachedMultipleNegativesRankingLoss(model, mini_batch_size=CHUNK)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    batches = []
    for step in range(1, len(pairs) // BATCH + 1):
        rows = [pairs[index] for _, index in common.global_batch(SEED, step, BATCH, len(pairs))]
        batches.append([model.preprocess([row[column] for row in rows]) for column in ("query", "positive")])
    for batch in itertools.cycle(batches):
        features = [{k: v.to(DEVICE) if torch.is_tensor(v) else v for k, v in column.items()} for column in batch]
        loss(features, None).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tick()


def prepare(options: argparse.Namespace, scratch: Path) -> tuple[dict[str, Any], list[dict[str, str]]]:
    """The flags of grad_cache.py, and pairs in which no passage repeats."""
    if not (name := options.encoder):
        name = stand_ins.model_folder(scratch / "minilm", MINILM)
        AutoModel.from_config(MINILM).save_pretrained(name)
    if options.pairs:
        rows = (row for _, row in common.read_rows(Path(options.pairs), "utf-8"))
        pairs = list({row["positive"]: row for row in rows}.values())
    else:
        texts = zip(stand_ins.texts(8192, 14, 0), stand_ins.texts(8192, 150, 1), strict=True)
        pairs = [{"query": query, "positive": passage} for query, passage in texts]
    (scratch / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    flags = {"model_name_or_path": name, "train_data": scratch / "pairs.jsonl", "cache_dir": scratch / "cache"}
    return flags | {"batch_size": BATCH, "chunk_sizes": CHUNK, "d_len": LENGTH, "seed": SEED}, pairs


def races(options: argparse.Namespace, scratch: Path) -> Iterator[Race]:
    flags, pairs = prepare(options, scratch)
    name = flags["model_name_or_path"]
    config, tokenizer = AutoConfig.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    texts = [pair[column] for pair in pairs for column in ("query", "positive")]
    lengths = np.array([len(ids) for ids in tokenizer(texts, truncation=True, max_length=LENGTH)["input_ids"]])
    width = config.hidden_size
    layer = 6 * (4 * width + 2 * config.intermediate_size) * width * lengths + 12 * width * lengths**2
    flops = config.num_hidden_layers * layer.sum() * BATCH / len(pairs)
    for dropout in (0.0, 0.1):
        run = flags | {"dropout": dropout, "output_dir": scratch / f"retrieval{dropout}"}
        contenders = [
            Contender("grad_cache.py", ours, ("grad_cache", run)),
            Contender("sentence-transformers", sentence_transformers, (name, pairs, dropout, "sdpa")),
        ]
        if DEVICE.type == "cpu" and not dropout:  # with dropout a CPU has no fused attention in any case
            eager = Contender("sentence-transformers, eager", sentence_transformers, (name, pairs, 0.0, "eager"))
            contenders += [eager, *as_installed(contenders[1])]
        yield Race(f"Retrieval, dropout {dropout}", "pairs", BATCH, flops, contenders)
