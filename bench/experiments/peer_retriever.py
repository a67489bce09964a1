"""Fine-tune with sentence-transformers' own trainer and loss, at grad_cache.py's settings, to compare the models.

python bench/experiments/peer_retriever.py MODEL pairs.jsonl out/peer \\
    --length 128 --batch_size 32 --max_steps 40 --lr 5e-5
"""

import argparse

import datasets
import sentence_transformers as st
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "pairs", "output_dir"):
        parser.add_argument(name)
    for name, kind in (("length", int), ("batch_size", int), ("max_steps", int), ("lr", float)):
        parser.add_argument(f"--{name}", type=kind, required=True)
    parser.add_argument("--seed", type=int, default=42)
    options = parser.parse_args()
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = st.SentenceTransformer(options.model, config_kwargs=no_dropout)
    model.max_seq_length = options.length
    rows = datasets.Dataset.from_json(options.pairs)  # as run/mine.py writes them; the negatives stay out
    pairs = datasets.Dataset.from_dict({"query": rows["query"], "positive": [texts[0] for texts in rows["positive"]]})
    arguments = st.SentenceTransformerTrainingArguments(
        options.output_dir,
        per_device_train_batch_size=options.batch_size,
        max_steps=options.max_steps,
        learning_rate=options.lr,
        warmup_steps=round(options.max_steps / 10),
        batch_sampler="no_duplicates",
        seed=options.seed,
        save_strategy="no",
        report_to=[],
    )
    st.SentenceTransformerTrainer(model, arguments, pairs, loss=MultipleNegativesRankingLoss(model)).train()
    model.save(options.output_dir, create_model_card=False)


if __name__ == "__main__":
    main()
