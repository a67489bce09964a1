"""Fine-tune with sentence-transformers' own trainer and loss, at grad_cache.py's settings.

python bench/experiments/peer_retriever.py MODEL mined.jsonl out/peer \\
    --length 128 --batch_size 32 --max_steps 40 --lr 5e-5 --num_negatives 3
"""

import argparse
import json
import random
import sys
from pathlib import Path

import datasets
import sentence_transformers as st
import torch
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
import common


def columns(path: Path, negatives: int, seed: int) -> datasets.Dataset:
    """From rows as run/mine.py writes them: a positive and that many negatives, drawn as grad_cache.py draws them."""
    rng, rows = random.Random(seed), []
    for row in map(json.loads, path.read_bytes().splitlines()):
        if len(row["negative"]) >= negatives:  # its rows must all have the same columns
            drawn = {f"negative_{n}": text for n, text in enumerate(rng.sample(row["negative"], negatives))}
            rows.append({"query": row["query"], "positive": rng.choice(row["positive"]), **drawn})
    return datasets.Dataset.from_list(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "pairs", "output_dir"):
        parser.add_argument(name)
    for name, kind in (("length", int), ("batch_size", int), ("max_steps", int), ("lr", float)):
        parser.add_argument(f"--{name}", type=kind, required=True)
    parser.add_argument("--num_negatives", type=int, default=0)
    parser.add_argument("--seed", type=int, default=42)
    options = parser.parse_args()
    on_gpu, has_bf16 = torch.cuda.is_available(), common.has_bf16(common.pick_device())
    common.keep_freed_memory()  # as grad_cache.py does
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    attention = {"attn_implementation": "eager" if has_bf16 and not on_gpu else "sdpa"}  # the faster one
    model = st.SentenceTransformer(options.model, config_kwargs=no_dropout, model_kwargs=attention)
    model.max_seq_length = options.length
    arguments = st.SentenceTransformerTrainingArguments(
        options.output_dir,
        per_device_train_batch_size=options.batch_size,
        max_steps=options.max_steps,
        learning_rate=options.lr,
        warmup_steps=round(options.max_steps / 10),
        batch_sampler="no_duplicates",
        bf16=has_bf16,
        use_cpu=not on_gpu,
        seed=options.seed,
        save_strategy="no",
        report_to=[],
    )
    rows = columns(Path(options.pairs), options.num_negatives, options.seed)
    st.SentenceTransformerTrainer(model, arguments, rows, loss=MultipleNegativesRankingLoss(model)).train()
    model.save(options.output_dir, create_model_card=False)


if __name__ == "__main__":
    main()
