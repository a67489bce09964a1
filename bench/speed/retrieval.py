"""grad_cache.py beside sentence-transformers' CachedMultipleNegativesRankingLoss, and beside GradCache's loop."""

import argparse
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoTokenizer, BertConfig

import common
from bench import stand_ins
from bench.speed.timing import DEVICE, DTYPE, ON_GPU, Job, Tick, Variant, autocast, ours
from bench.stand_ins import TINY, sized
from trainer_io import kernels

BATCH, CHUNK = (2048, 256) if ON_GPU else (16 if TINY else 64, 8)
LENGTH, SEED = 256, 42
MINILM = sized(BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536))

Pairs = list[dict[str, str]]


def dropout_rates(dropout: float) -> dict[str, float]:
    return {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}


def train(tick: Tick, model: Any, pairs: Pairs, tokenise: Callable[..., Any], backward: Callable[..., None]) -> None:
    """A bare loop on the batches that grad_cache.py sees, tokenised beforehand."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # as grad_cache.py does: it stalls on each new shape
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    batches = []
    for step in range(1, min(8, len(pairs) // BATCH) + 1):
        rows = [
            pairs[index]
            for _, index in common.global_batch(common.Flags(seed=SEED, global_batch_size=BATCH), step, [len(pairs)])
        ]
        batches.append([tokenise([row[column] for row in rows]) for column in ("query", "positive")])
    for batch in itertools.cycle(batches):
        backward([{k: v.to(DEVICE) if torch.is_tensor(v) else v for k, v in column.items()} for column in batch])
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tick()


def sentence_transformers(tick: Tick, name: str, pairs: Pairs, dropout: float, attention: str, compiled: bool) -> None:
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

    settings = {"config_kwargs": dropout_rates(dropout), "model_kwargs": {"attn_implementation": attention}}
    model = SentenceTransformer(name, device=str(DEVICE), **settings).train()
    model.max_seq_length = LENGTH
    if compiled:
        kernels.compile_blocks(model, dynamic=True)
    model.forward = autocast()(model.forward)  # as its Trainer does
    # It drops the padding that a whole chunk shares, so on a CPU, where padding costs most, small chunks suit it best.
    loss = CachedMultipleNegativesRankingLoss(model, mini_batch_num_tokens=CHUNK * LENGTH // (1 if ON_GPU else 2))
    train(tick, model, pairs, model.preprocess, lambda columns: loss(columns, None).backward())


def fixed_chunks(tick: Tick, name: str, pairs: Pairs, dropout: float, attention: str, compiled: bool) -> None:
    """The loop of Gao et al.'s paper: each side is padded to its longest text, and cut into chunks of one size."""
    model = AutoModel.from_pretrained(name, attn_implementation=attention, **dropout_rates(dropout)).to(DEVICE).train()
    tokenizer = AutoTokenizer.from_pretrained(name)
    if compiled:
        kernels.compile_blocks(model, dynamic=True)

    def embed(seed: int, ids: Tensor, mask: Tensor) -> Tensor:
        torch.manual_seed(seed)
        with autocast():
            states = model(input_ids=ids, attention_mask=mask).last_hidden_state.float()
        return F.normalize((states * mask[..., None]).sum(dim=1))

    def backward(columns: list[dict[str, Tensor]]) -> None:
        chunks = []
        for column, size in zip(columns, (4 * CHUNK, CHUNK), strict=True):  # queries are short
            for ids, mask in zip(column["input_ids"].split(size), column["attention_mask"].split(size), strict=True):
                chunks.append((int(torch.randint(2**62, ())), ids, mask))
        with torch.no_grad():
            vectors = [embed(*part).requires_grad_() for part in chunks]
        queries, passages = torch.cat(vectors).split(BATCH)
        F.cross_entropy(queries @ passages.T / 0.05, torch.arange(BATCH, device=DEVICE)).backward()
        for part, cached in zip(chunks, vectors, strict=True):
            embed(*part).backward(cached.grad)

    def tokenise(texts: list[str]) -> Any:
        return tokenizer(texts, padding=True, truncation=True, max_length=LENGTH, return_tensors="pt")

    train(tick, model, pairs, tokenise, backward)


def prepare(options: argparse.Namespace, scratch: Path) -> tuple[dict[str, Any], Pairs]:
    """The flags of grad_cache.py, and pairs in which no passage repeats."""
    if not (name := options.encoder):
        name = stand_ins.model_folder(scratch / "minilm", MINILM)
        AutoModel.from_config(MINILM).save_pretrained(name)
    if options.pairs:
        rows = map(json.loads, Path(options.pairs).read_bytes().splitlines())
        pairs = list({row["positive"]: row for row in rows}.values())
    else:
        texts = zip(stand_ins.texts(8 * BATCH, 14, 0), stand_ins.texts(8 * BATCH, 150, 1), strict=True)
        pairs = [{"query": query, "positive": passage} for query, passage in texts]
    (scratch / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    flags = {"model_name_or_path": name, "train_data": scratch / "pairs.jsonl", "cache_dir": scratch / "cache"}
    return flags | {"batch_size": BATCH, "chunk_sizes": max(32, CHUNK), "d_len": LENGTH, "seed": SEED}, pairs


def jobs(options: argparse.Namespace, scratch: Path) -> Iterator[Job]:
    flags, pairs = prepare(options, scratch)
    name = flags["model_name_or_path"]
    config, tokenizer = AutoConfig.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    texts = [pair[column] for pair in pairs for column in ("query", "positive")]
    lengths = np.array([len(ids) for ids in tokenizer(texts, truncation=True, max_length=LENGTH)["input_ids"]])
    width = config.hidden_size
    layer = 6 * (4 * width + 2 * config.intermediate_size) * width * lengths + 12 * width * lengths**2
    flops = config.num_hidden_layers * layer.sum() * BATCH / len(pairs)
    # In bf16 a CPU's fused attention is the slower one. With dropout it has none, so the two are the same.
    attention = "eager" if not ON_GPU and DTYPE == torch.bfloat16 else "sdpa"

    for dropout in (0.0, 0.1):
        settings = name, pairs, dropout, attention
        # On a CPU, compiling gains a tenth without dropout, and nothing with it.
        compiled = options.compile or not (dropout or ON_GPU or TINY)
        run = flags | {"dropout": dropout, "compile": compiled, "output_dir": scratch / f"pairs-{dropout}"}
        variants = [
            Variant("grad_cache.py", ours, ("grad_cache", run), compiled),
            Variant("sentence-transformers", sentence_transformers, (*settings, compiled), compiled),
        ]
        if not dropout:
            variants.append(Variant("GradCache's loop", fixed_chunks, (*settings, options.compile), options.compile))
        yield Job(f"Retrieval, dropout {dropout}", "pairs", BATCH, flops, variants)
