"""Put two files of query and positive pairs into BEIR's layout, with all their passages as one corpus.

python bench/experiments/as_beir.py train.jsonl eval.jsonl out/beir
"""

import argparse
import json
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("train", "test", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--train_rows", type=int, default=4000, help="judge about this many, spread over the file")
    options = parser.parse_args()
    (options.folder / "qrels").mkdir(parents=True)
    queries: dict[str, str] = {}
    corpus: dict[str, str] = {}
    for split in ("train", "test"):
        rows = [json.loads(line) for line in getattr(options, split).read_bytes().splitlines()]
        every = max(1, round(len(rows) / options.train_rows)) if split == "train" else 1
        lines = ["query-id\tcorpus-id\tscore"]
        for number, row in enumerate(rows):
            query = queries.setdefault(row["query"], f"q{len(queries)}")
            passage = corpus.setdefault(row["positive"], f"d{len(corpus)}")
            if number % every == 0:
                lines.append(f"{query}\t{passage}\t1")
        (options.folder / f"qrels/{split}.tsv").write_text("\n".join(dict.fromkeys(lines)) + "\n")
    for name, texts in (("queries", queries), ("corpus", corpus)):
        lines = [json.dumps({"_id": key, "text": text}) for text, key in texts.items()]
        (options.folder / f"{name}.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
