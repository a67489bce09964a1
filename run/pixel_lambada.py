"""Score a saved pixel model on LAMBADA, as PIXAR is: it generates the last word of each passage, and that is read.

    python run/pixel_lambada.py out/columns/final data/lambada/lambada_test.jsonl --words data/books

The last line is JSON. `accuracy` is the fraction of passages whose word is right, and `real_words` the fraction whose
word is in the files of --words. `distinct_words` counts each real word once, so it is low if the model repeats
itself. Letter case and the punctuation around a word do not count.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

if not __package__:  # run as a script from a checkout
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common
import latent_gpt2 as pixels
from trainer_io.fields import Columns
from trainer_io.folders import data_files

BATCH = 32
LONGEST = "incomprehensibilities, "  # the model writes as many patches as this takes, which is room for any usual word


def first_word(text: str) -> str:
    """In lower case. A dash ends a word, and an apostrophe or a hyphen inside it does not."""
    word = re.split(r"\s|--|—", text.lstrip(" "))[0]
    return word.lower().strip(pixels.PUNCTUATION)


def read_words(paths: list[str]) -> set[str]:
    pieces = pixels.corpus_text(data_files(paths, "--words"), Columns([], "utf-8"))
    return {first_word(word) for piece in pieces for word in piece.split()} - {""}


def read_passages(path: str) -> Iterator[tuple[str, str]]:
    """Each passage up to and with its last space, and the word after that."""
    for file in data_files([path], "data"):
        for row in Columns([], "utf-8").rows(file):
            context, space, answer = pixels.clean(row.text("text")).rpartition(" ")
            common.require(context, f"{row.where}: a passage needs at least two words; remove the row")
            yield context + space, first_word(answer)


@torch.no_grad()
def generate(model: pixels.LatentGPT2, prompts: list[Tensor], count: int) -> dict[int, Tensor]:
    """The likeliest `count` patches after each prompt, by its index. Only prompts of one length share a batch."""
    written: dict[int, Tensor] = {}
    for length in {len(prompt) for prompt in prompts}:
        alike = [index for index, prompt in enumerate(prompts) if len(prompt) == length]
        for indices in common.batched(alike, BATCH):
            batch = torch.stack([prompts[index] for index in indices]).to(model.backbone.device)
            written |= dict(zip(indices, model.generate(batch, count, temperature=0).cpu(), strict=True))
    return written


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.error = common.fail  # type: ignore[method-assign]
    parser.add_argument("model", help="a folder of stage 1 or 2, such as RUN/final")
    parser.add_argument("data", help="rows with a field `text`")
    parser.add_argument("--words", nargs="+", help="files or folders that hold the real words; by default the data")
    parser.add_argument("--limit", type=int, help="score only the first so many passages")
    args = parser.parse_args()
    common.require(args.limit is None or args.limit > 0, "--limit must be at least 1")
    passages = list(read_passages(args.data))[: args.limit]
    words = read_words(args.words or [args.data])

    cfg = common.parse_flags(pixels.Config, None, [f"--backbone_path={args.model}"])
    model, renderer, saved = pixels.load_for_generation(cfg)
    reader = pixels.build_reader(renderer, saved.alphabet)
    if reader is None:
        common.fail(f"{args.model} generates a script that the reader cannot read; give a model of English")
    missing = set(renderer.missing({c for context, _ in passages for c in context}))
    if boxed := sum(not missing.isdisjoint(context) for context, _ in passages):
        common.say(f"notice: {boxed:,} passages hold characters that the model's font lacks: {sorted(missing)[:10]}")

    count = min(len(renderer.patches(LONGEST)), saved.strip // 2)
    room = saved.strip - count  # for the end of a passage
    guesses, truncated = [], 0
    for part in common.batched(passages, 8 * BATCH):  # a part at a time, since pixels are large
        prompts = [pixels.prompt_patches(renderer, context) for context, _ in part]
        truncated += sum(len(prompt) > room for prompt in prompts)
        written = generate(model, [prompt[-room:] for prompt in prompts], count)
        guesses += [first_word(reader.read(written[index].numpy())) for index in range(len(part))]

    right = [guess == answer != "" for guess, (_, answer) in zip(guesses, passages, strict=True)]
    real = [guess for guess in guesses if guess in words]
    counts = {"accuracy": sum(right), "real_words": len(real), "distinct_words": len(set(real)), "truncated": truncated}
    print(json.dumps({"passages": len(passages)} | {name: n / len(passages) for name, n in counts.items()}))


if __name__ == "__main__":
    main()
