"""Make a small mT5 whose tokenizer can spell CMRC 2018's text, and a split that shares no passage.

python bench/experiments/small_mt5.py cmrc2018_dev.txt out/cmrc
"""

import argparse
import unicodedata
from pathlib import Path

from transformers import MT5Config, T5Tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    lines = options.corpus.read_text("utf-8").splitlines()
    held_out = lines[:500:20]  # the question lines repeat the first 500 passages
    parts: dict[str, list[str]] = {"train": [], "valid": []}
    for line in lines:
        parts["valid" if any(passage in line for passage in held_out) else "train"].append(line)

    characters = sorted({c for line in parts["train"] for c in line if unicodedata.category(c)[0] not in "ZC"})
    pieces = ["<pad>", "</s>", "<unk>", "▁", *characters, *(f"▁<extra_id_{index}>" for index in reversed(range(100)))]
    T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0).save_pretrained(options.folder)
    shape = {"d_model": 128, "d_kv": 32, "num_heads": 4, "d_ff": 256, "num_layers": 2}
    MT5Config(vocab_size=len(pieces), **shape).save_pretrained(options.folder)
    for name, part in parts.items():
        (options.folder / f"{name}.txt").write_text("\n".join(part) + "\n", "utf-8")


if __name__ == "__main__":
    main()
