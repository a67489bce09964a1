"""Learn a vocabulary from a book, and leave a model folder that gpt2_pretrain.py trains from scratch.

    python run/vocabulary.py book.txt --output_dir out/characters
    python run/vocabulary.py book.txt --output_dir out/pairs --vocab_size 1024
    python gpt2_pretrain.py --model_name_or_path out/pairs --from_scratch \\
        --train_data out/pairs/train.txt --valid_data out/pairs/valid.txt

The folder has a tokenizer, the config of a small model, and the book in two parts: valid.txt is its last tenth.
Characters get the ids from 0 in sorted order, as in nanoGPT, so its train.bin of the same book fits.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, PreTrainedTokenizerFast

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common
from common import require

_END, _UNKNOWN = "<|endoftext|>", "<|unknown|>"


def characters(text: str) -> Any:
    """A tokenizer with one id for each character of `text`, and the special tokens after those."""
    ids = {token: number for number, token in enumerate([*sorted(set(text)), _END, _UNKNOWN])}
    tokenizer = Tokenizer(models.BPE(ids, merges=[], unk_token=_UNKNOWN))  # with no merges, it stops at characters
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, unk_token=_UNKNOWN)


def byte_pairs(texts: Iterable[str], size: int) -> Any:
    """A tokenizer of GPT-2's kind, which can spell anything. It has `size` ids, unless the texts run out of pairs."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    all_bytes = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[_END], initial_alphabet=all_bytes, show_progress=False
    )
    tokenizer.train_from_iterator((part for text in texts for part in common.text_parts(text)), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END)


def _small_model(model_type: str, tokenizer: Any, positions: int) -> Any:
    """The config of a model that learns a book in seconds. The trainer's --config_overrides changes its shape."""
    shape = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "max_position_embeddings": positions}
    if model_type != "gpt2":
        shape |= {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 32}
    end = tokenizer.eos_token_id
    return AutoConfig.for_model(model_type, vocab_size=len(tokenizer), bos_token_id=end, eos_token_id=end, **shape)


def _read_book(name: str, encoding: str) -> str:
    with common.or_fail(LookupError, "--encoding", "try utf-8, utf-16, gb18030 or cp1252"):
        "".encode(encoding)
    path = Path(name).expanduser()
    require(path.is_file(), f"{path} is not a file; name a book in plain text")
    require(not common.Columns().holds_rows(path, encoding), f"{path} holds rows; name a book in plain text (.txt)")
    return "".join(line for _, line in common.read_lines(path, encoding))


def _files(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def _save(folder: Path, tokenizer: Any, config: Any, texts: dict[str, str]) -> None:
    """Nothing is replaced. A folder that already holds just this stays as it is, so a command can be repeated."""
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        config.save_pretrained(scratch)
        files = _files(Path(scratch)) | {name: text.encode() for name, text in texts.items()}
    with common.or_fail(OSError, f"--output_dir {folder}", "choose a new folder"):
        if folder.exists() and any(folder.iterdir()):
            is_same = {path.name for path in folder.iterdir()} == files.keys() and _files(folder) == files
            require(is_same, f"--output_dir {folder} holds another book, vocabulary or model; choose a new folder")
            return
    with common.whole_folder(folder.resolve()) as partial:
        for name, content in files.items():
            (partial / name).write_bytes(content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.error = common.fail  # type: ignore[method-assign]
    parser.add_argument("book", help="a text file, which may be compressed")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--vocab_size", type=int, help="learn this many byte-pair tokens, in place of the characters")
    parser.add_argument("--model_type", choices=("qwen3", "llama", "gpt2"), default="qwen3")
    parser.add_argument("--block_size", type=int, default=64, help="the model's positions")
    parser.add_argument("--encoding", default="utf-8", help="of the book; the two parts are written in UTF-8")
    options = parser.parse_args()
    size = options.vocab_size
    require(size is None or 256 < size <= 2**20, f"--vocab_size must be from 257 (the bytes and an end) to {2**20:,}")
    require(0 < options.block_size <= 2**20, f"--block_size must be from 1 to {2**20:,}")

    text = _read_book(options.book, options.encoding)
    cut = len(text) * 9 // 10
    train, valid = text[:cut], text[cut:]
    require(train.strip() and valid.strip(), f"{options.book}: too little text to hold out its last tenth; add some")
    # Every character needs an id, but which pairs are frequent is learned, and so not from the held-out part.
    tokenizer = characters(text) if size is None else byte_pairs([train], size)
    if size and len(tokenizer) < size:
        common.say(f"notice: the book has too few different words for --vocab_size {size:,}")
    config = _small_model(options.model_type, tokenizer, options.block_size)
    folder = options.output_dir.expanduser()
    _save(folder, tokenizer, config, {"train.txt": train, "valid.txt": valid})
    common.say(f"{folder}: {len(tokenizer):,} tokens; {len(train):,} characters to train on, {len(valid):,} held out")


if __name__ == "__main__":
    main()
