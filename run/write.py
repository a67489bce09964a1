"""Write with a saved causal model or T5: from one prompt, or a prediction for each row of a file.

    python run/write.py --model_name_or_path out/gpt2_pretrain/final --prompt "Once upon a time" --temperature 0.8
    python run/write.py --model_name_or_path out/t5_span/final --prompt "The <extra_id_0> walks in <extra_id_1> park"
    python run/write.py --model_name_or_path out/t5_span/final --input questions.jsonl --output predictions.jsonl

The last thing printed is the text, or for a file one line of JSON, with exact match and F1 if its rows have targets.
"""

import argparse
import json
import math
import os
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import logging

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parent))
from _output import require_new, write_lines
from _questions import Questions, squad_scores
from _writer import Writer, is_t5, require_writes

import common
import t5_span
from common import require

_BATCHES_AT_ONCE = 32  # are read, and sorted by length


def _parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.error = common.fail  # type: ignore[method-assign]
    add = parser.add_argument
    add("--model_name_or_path", required=True)
    add("--prompt", default="", help="what a causal model continues, or a T5's source")
    add("--max_new_tokens", type=int, default=64)
    add("--temperature", type=float, default=0.0, help="0 always takes the likeliest token")
    add("--seed", type=int, default=42)
    add("--block_size", type=int, help="most tokens that a causal model sees; by default all that it has learnt to")
    add("--precision", choices=("fp32", "bf16", "auto"), default="fp32")
    add = parser.add_argument_group("predictions for a file").add_argument
    add("--input", nargs="+", action="extend", metavar="PATH", help="files or folders, as the trainers read them")
    add("--output", type=Path, help="a new file of JSON Lines, for each row with its prediction")
    add("--fields", nargs="*", action="extend", metavar="ROLE=COLUMN", help="by default those of the model's run")
    add("--encoding", default="utf-8")
    add("--batch_size", type=int, default=16, help="rows at a time; fewer where sources pass 512 tokens")
    add("--source_max_token_len", type=int, default=4096, help="a T5 keeps a source's start, a causal model its end")
    options = parser.parse_args()

    require(0 < options.max_new_tokens <= 100_000, "--max_new_tokens must be from 1 to 100,000")
    is_usable = options.temperature == 0 or 1e-3 <= options.temperature < math.inf
    require(is_usable, "--temperature must be 0, or from 0.001")
    require(options.block_size is None or options.block_size > 0, "--block_size must be at least 1")
    require(0 < options.batch_size <= 10_000, "--batch_size must be from 1 to 10,000")
    require(options.source_max_token_len > 1, "--source_max_token_len must be at least 2")
    require(not common.NOT_TEXT.search(options.prompt), "--prompt is not valid text; give it in UTF-8")
    if options.input:
        require(not options.prompt, "give either --prompt or --input")
        require(options.output, "--input needs --output, a new file for the predictions")
        require(os.environ.get("WORLD_SIZE", "1") == "1", "one process predicts for a file; start it without torchrun")
        require_new(options.output, is_json=True)
    else:
        require(not options.output and not options.fields, "--output and --fields need --input")
    return options


def _flags_of_run(model: str) -> dict[str, Any]:
    """Of the run that left the model in final/, best/ or epochs/."""
    folder = Path(model).resolve().parent
    path = (folder.parent if folder.name == "epochs" else folder) / "run.json"
    if not (Path(model).is_dir() and path.is_file()):
        return {}
    try:
        return dict(json.loads(path.read_bytes())["flags"])
    except (OSError, ValueError, KeyError, TypeError):
        common.say(f"notice: {path} is damaged or not a trainer's, so no default comes from it")
        return {}


def _read_questions(options: argparse.Namespace, run: dict[str, Any], config: Any) -> tuple[Questions, int]:
    """Go through all rows, so that a bad one is refused before the model loads. Also gives their number."""
    fields = options.fields
    if fields is None and (fields := run.get("fields", [])):
        common.say(f"--fields as in the model's run: {fields}")
    names = ("question_marker", "answer_marker") if is_t5(config) else ()
    markers = [run.get(name, getattr(t5_span.Config, name)) for name in names]
    files = common.data_files(options.input, "--input")
    questions = Questions(files, fields, options.encoding, markers)
    has_target = Counter(question.references is not None for question in questions)
    require(has_target, f"--input: {files[0]} holds no rows")
    if options.fields:
        questions.columns.require_found()
        wants_target = any(entry.startswith("target=") for entry in options.fields)
        require(has_target[True] or not wants_target, "--fields: no row has that target; check its name, or omit it")

    first = next(iter(questions))
    names_of_files = ", ".join(map(str, files[:3])) + (f" and {len(files) - 3:,} more" if files[3:] else "")
    common.say(f"--input: {names_of_files}: {has_target.total():,} rows, {has_target[True]:,} with a target")
    common.say(f"  fields: {questions.columns.found or 'none, so each line is a source'}")
    targets = "" if first.references is None else f", targets {[text[:80] for text in first.references[:3]]}"
    common.say(f"  example: source {first.source[:200]!r}{targets}")
    return questions, has_target.total()


def _load_writer(options: argparse.Namespace, run: dict[str, Any], cfg: common.Flags, config: Any) -> Writer:
    """A model that began at random knows only its run's windows: no position past them, and no token to open a text."""
    from_scratch = run.get("from_scratch")
    window = options.block_size or (run.get("block_size") if from_scratch else None)
    writer = Writer(cfg, config, window, options.max_new_tokens, options.temperature)
    if from_scratch:
        writer.start = []
    return writer


def _predict(writer: Writer, questions: Questions, total: int, options: argparse.Namespace) -> dict[str, float]:
    """Write --output. Gives the counts, and the mean scores of the rows that have a target."""
    counts = Counter(rows=total, cut_sources=0, unspellable_sources=0, cut_predictions=0, scored_rows=0)
    sums = Counter[str]()
    longest, batch_size = min(options.source_max_token_len, writer.window), options.batch_size
    left_out = writer.specials - writer.sentinels  # a sentinel says which gap a span fills
    if batch_size > 1 and not writer.can_pad():
        common.say("notice: padding would change this model's predictions, so it takes one row at a time")
        batch_size = 1

    def encode(source: str) -> list[int]:
        most = 100 * longest  # characters; a tokenizer would work through all of a text
        ids = writer.encode(source[:most] if writer.is_t5 else source[-most:])
        counts["cut_sources"] += len(ids) > longest or len(source) > most
        counts["unspellable_sources"] += writer.unknown in ids
        return [*ids[:-1][: longest - 1], writer.end] if writer.is_t5 else ids[-longest:]

    def lines(bar: Any) -> Iterator[str]:
        for group in common.batched(questions, _BATCHES_AT_ONCE * batch_size):
            written = writer.write_all([encode(question.source) for question in group], batch_size, bar)
            for question, ids in zip(group, written, strict=True):
                prediction = writer.decode(ids, left_out)
                counts["cut_predictions"] += ids[-1] not in writer.ends
                if question.references is not None:
                    counts["scored_rows"] += 1
                    sums.update(squad_scores(prediction, question.references))
                yield json.dumps(question.row | {"prediction": prediction}, ensure_ascii=False, default=str)

    with common.progress("predicted", " rows", total) as bar:
        write_lines(options.output, lines(bar))
    return dict(counts) | {name: value / counts["scored_rows"] for name, value in sums.items()}


def _continue(writer: Writer, prompt: str) -> str:
    ids = writer.encode(prompt)
    if len(ids) > writer.window:
        common.say(f"notice: --prompt has {len(ids):,} tokens, of which the model sees the last {writer.window:,}")
    if writer.unknown in ids:
        common.say(f"notice: the vocabulary cannot spell all of --prompt, and has {writer.tokenizer.unk_token} for it")
    (written,) = writer.write([ids])
    shown = written if writer.is_t5 else ids[len(writer.start) :] + written
    return writer.decode(shown, left_out=writer.ends)


def main() -> None:
    options = _parse_flags()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    model = options.model_name_or_path
    cfg = common.Flags(model, seed=options.seed, encoding=options.encoding, precision=options.precision)
    config, run = common.load_config(cfg), _flags_of_run(model)
    require_writes(config)
    if options.input:
        questions, total = _read_questions(options, run, config)
        common.say(json.dumps(_predict(_load_writer(options, run, cfg, config), questions, total, options)))
    else:
        common.say(_continue(_load_writer(options, run, cfg, config), options.prompt))


if __name__ == "__main__":
    main()
