"""Learn a vocabulary from a book or a corpus, and leave a model folder that gpt2_pretrain.py trains from scratch.

    python run/vocabulary.py book.txt --output_dir out/characters
    python run/vocabulary.py docs.jsonl --output_dir out/pairs --vocab_size 1024
    python gpt2_pretrain.py --model_name_or_path out/pairs --from_scratch \\
        --train_data out/pairs/train.txt --valid_data out/pairs/valid.txt

The folder has a tokenizer, the config of a small model, and the text in two parts: valid.txt is its last tenth.
Characters get the ids from 0 in sorted order, as in nanoGPT, so its train.bin of the same book fits.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, GPT2Tokenizer, PreTrainedTokenizerFast

if not __package__:  # run as a script from a checkout
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common
from common import require, say
from trainer_io import cache, disk, readers, sample
from trainer_io.fields import Columns
from trainer_io.folders import data_files

END, UNKNOWN = "<|endoftext|>", "<|unknown|>"


def characters(text: str) -> Any:
    """A tokenizer with one id for each character of `text`, and the special tokens after those."""
    ids = {token: number for number, token in enumerate([*sorted(set(text)), END, UNKNOWN])}
    tokenizer = Tokenizer(models.BPE(ids, merges=[], unk_token=UNKNOWN))  # with no merges, it stops at characters
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, unk_token=UNKNOWN)


def byte_pairs(texts: Iterable[str], size: int) -> Any:
    """GPT-2's byte-level BPE, for which no text is out of vocabulary. It has `size` ids, or fewer on little text."""
    batches = ([part] for text in texts for part in cache.text_parts(text))
    return GPT2Tokenizer().train_new_from_iterator(batches, size, show_progress=False)


def _small_model(model_type: str, tokenizer: Any, positions: int) -> Any:
    """The config of a model that learns a book in seconds. The trainer's --config_overrides changes its shape."""
    shape = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "max_position_embeddings": positions}
    if model_type != "gpt2":
        shape |= {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 32}
    end = tokenizer.eos_token_id
    return AutoConfig.for_model(model_type, vocab_size=len(tokenizer), bos_token_id=end, eos_token_id=end, **shape)


def _documents(files: list[Path], columns: Columns) -> Iterator[str]:
    """As for gpt2_pretrain.py, a row is a document, and so is a whole text file."""
    for path in files:
        if readers.holds_rows(path, columns.encoding):
            yield from columns.texts(path)
        else:
            yield "".join(line for _, line in readers.read_lines(path, columns.encoding))


def _hold_out_last_tenth(text: str) -> tuple[str, str]:
    """The cut never falls inside an end-of-text token."""
    cut = len(text) * 9 // 10
    marker = text.rfind(END, 0, cut + len(END))
    if marker >= 0 and cut < marker + len(END):
        cut = marker
    return text[:cut], text[cut:]


def _save(folder: Path, tokenizer: Any, config: Any, texts: dict[str, str]) -> None:
    """Nothing is replaced. A folder that already holds just this stays as it is, so a command can be repeated."""
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        config.save_pretrained(scratch)
        files = {path.name: path.read_bytes() for path in Path(scratch).iterdir()}
    files |= {name: text.encode() for name, text in texts.items()}
    with common.or_fail(OSError, f"--output_dir {folder}", "choose a new folder"):
        if folder.exists() and (names := {path.name for path in folder.iterdir()}):
            is_same = names == files.keys() and all((folder / name).read_bytes() == files[name] for name in names)
            require(is_same, f"--output_dir {folder} holds another text, vocabulary or model; choose a new folder")
            return
    with disk.atomic_folder(folder.resolve()) as partial:
        for name, content in files.items():
            (partial / name).write_bytes(content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.error = common.fail  # type: ignore[method-assign]
    parser.add_argument("paths", nargs="*", help="files or folders, as for --train_data; with none, a built-in sample")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--vocab_size", type=int, help="learn this many BPE tokens, in place of the characters")
    parser.add_argument("--model_type", choices=("qwen3", "llama", "gpt2"), default="qwen3")
    parser.add_argument("--block_size", type=int, default=64, help="the longest sequence, in tokens")
    parser.add_argument("--fields", nargs="*", default=[], metavar="text=COLUMN", help="which column of rows to read")
    parser.add_argument("--encoding", default="utf-8", help="of the files; the two parts are written in UTF-8")
    options = parser.parse_args()
    size = options.vocab_size
    require(size is None or 256 < size <= 2**20, f"--vocab_size must be from 257 (the bytes and an end) to {2**20:,}")
    require(0 < options.block_size <= 2**20, f"--block_size must be from 1 to {2**20:,}")
    with common.or_fail(LookupError, "--encoding", "try utf-8, utf-16, gb18030 or cp1252"):
        "".encode(options.encoding)

    columns = Columns(options.fields, options.encoding)
    if options.paths:
        files = data_files(options.paths, "--train_data")
        text = END.join(_documents(files, columns))  # the trainer reads this marker as its token
    else:
        say("notice: no book; using the built-in sample, which is made from Python's standard library")
        text = "\n".join(dict.fromkeys(row["text"] for row in sample.prose()))
    columns.require_used()
    train, valid = _hold_out_last_tenth(text)
    require(train.strip() and valid.strip(), f"{options.paths}: too little text to hold out its last tenth; add some")
    if columns.found:
        say(columns.report())
    # Every character needs an id, but which pairs are frequent is learned, and so not from the held-out part.
    tokenizer = characters(text.replace(END, "")) if size is None else byte_pairs(train.split(END), size)
    if size and len(tokenizer) < size:
        say(f"notice: the text has too few different words for --vocab_size {size:,}")
    config = _small_model(options.model_type, tokenizer, options.block_size)
    folder = options.output_dir.expanduser()
    _save(folder, tokenizer, config, {"train.txt": train, "valid.txt": valid})
    say(f"{folder}: {len(tokenizer):,} tokens; {len(train):,} characters to train on, {len(valid):,} held out")


if __name__ == "__main__":
    main()
