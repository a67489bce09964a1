"""Generate with a saved causal model or T5: from one prompt, or a prediction for each row of a file.

    python run/write.py --model_name_or_path out/gpt2_pretrain/final --prompt "Once upon a time" --temperature 0.8
    python run/write.py --model_name_or_path out/t5_span/final --prompt "The <extra_id_0> walks in <extra_id_1> park"
    python run/write.py --model_name_or_path out/t5_span/final --input questions.jsonl --output predictions.jsonl

The last thing printed is the text, or for a file one line of JSON, with exact match and F1 if its rows have targets.
"""

import argparse
import json
import math
import os
import re
import string
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import transformers

if __package__:  # installed
    from . import _generation, _output
else:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    import _generation  # type: ignore[no-redef]
    import _output  # type: ignore[no-redef]

import common
import t5_span
from common import Json, require, say
from trainer_io import cache, disk, models, readers
from trainer_io.fields import Columns, Row
from trainer_io.folders import data_files

BATCHES_AT_ONCE = 32  # are read, and sorted by length

# ---------------------------------------------------------------- Exact match and F1

# Scripts that put no space between words: Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese.
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af"


def _words(text: str) -> list[str]:
    """As in MLQA: lower case, no punctuation, no English articles, and a word for each character of `UNSPACED`."""
    kept = (c for c in text.lower() if c not in string.punctuation and not unicodedata.category(c).startswith("P"))
    return re.findall(rf"[{UNSPACED}]|[^\s{UNSPACED}]+", re.sub(r"\b(a|an|the)\b", " ", "".join(kept)))


def _f1(words: list[str], right: list[str]) -> float:
    shared = (Counter(words) & Counter(right)).total()
    return 2 * shared / (len(words) + len(right)) if words or right else 1.0


def answer_scores(prediction: str, references: list[str]) -> dict[str, float]:
    """Each against the reference that suits it best. Where there is no answer, the empty text is right."""
    words, answers = _words(prediction), [right for right in map(_words, references) if right] or [[]]
    return {"exact_match": float(words in answers), "f1": max(_f1(words, right) for right in answers)}


# ---------------------------------------------------------------- The rows of --input


class Example(NamedTuple):
    row: Json  # as the file has it
    source: str
    references: list[str] | None  # None where the row has no target; an empty list says that there is no answer


class Examples:
    """Streams the rows of `files`, anew each time. A text that has both of T5's `markers` holds its own target."""

    def __init__(self, files: list[Path], fields: Sequence[str], encoding: str, markers: Sequence[str]) -> None:
        self.files, self.columns = files, Columns(fields, encoding, {r: r for r in ("source", "text", "target")})
        self.marked = None
        if markers:
            question, answer = (re.sub("[:：]", "[:：]", re.escape(marker)) for marker in markers)
            self.marked = re.compile(rf"\s*({question}.*){answer}\s*(\S.*)?", re.DOTALL)

    def __iter__(self) -> Iterator[Example]:
        for path in self.files:
            if readers.holds_rows(path, self.columns.encoding):
                yield from map(self._of_row, self.columns.rows(path))
            else:
                lines = readers.read_lines(path, self.columns.encoding)
                yield from (self._of_line(where, line.strip()) for where, line in lines if line.strip())

    def _of_row(self, row: Row) -> Example:
        require("prediction" not in row.original, f"{row.where}: has a column 'prediction'; rename or remove it")
        roles = [role for role in ("source", "text") if row.sources(role)]
        named = [role for role, value in self.columns.entries if role in roles and value in row.sources(role)]
        # Many corpora use `source` for where a text came from.
        is_clear = named or len(roles) < 2 or row.sources("target")
        require(is_clear, f"{row.where}: has a source and a text; choose with --fields source=COLUMN")
        role = (named or roles or ["source"])[0]
        source = row.text(role)
        require(source.strip(), f"{row.where}: the {role} is empty; fill it or remove the row")
        references = [row.checked("target", text) for text in row.items("target", required=False)]
        has_target = any(str(row.cells.get(name.lower())).strip() for name in row.sources("target"))  # [] is one
        example = Example(row.original, source, references if has_target else None)
        return (role == "text" and self._split_at_marker(example)) or example

    def _of_line(self, where: str, line: str) -> Example:
        """A line stands for the one column of the source's template, if --fields has a template."""
        example = Example({"text": line}, line, None)
        if marked := self._split_at_marker(example):
            return marked
        templates = {entry for entry in self.columns.entries if entry.role != "target" and "{" in entry.value}
        if not templates:
            return example
        template = templates.pop()
        problem = f"{where}: one line cannot fill the columns of --fields"
        cure = "give --input rows with those columns, or an empty --fields if each line is a whole source"
        require(not templates and len(set(template.columns)) == 1, f"{problem}; {cure}")
        return example._replace(source=Row(where, {template.columns[0]: line}, self.columns).text(template.role))

    def _split_at_marker(self, example: Example) -> Example | None:
        if self.marked and (match := self.marked.fullmatch(example.source)):
            return Example(example.row, match[1], [match[2]] if match[2] else example.references)
        return None


def read_examples(options: argparse.Namespace, run: Json, is_t5: bool) -> tuple[Examples, int]:
    """Go through all rows, so that a bad one is refused before the model loads. Also gives their number."""
    fields = options.fields
    if fields is None and (fields := run.get("fields", [])):
        say(f"--fields defaults to that of the model's run: {fields}")
    names = ("question_marker", "answer_marker") if is_t5 else ()
    markers = [run.get(name, getattr(t5_span.Config, name)) for name in names]
    examples = Examples(data_files(options.input, "--input"), fields, options.encoding, markers)
    has_target = Counter(example.references is not None for example in examples)
    require(has_target, f"--input: {examples.files[0]} holds no rows")
    if options.fields:
        examples.columns.require_used()

    first = next(iter(examples))
    more = f" and {len(examples.files) - 1:,} more" if examples.files[1:] else ""
    say(f"--input: {examples.files[0]}{more}: {has_target.total():,} rows, {has_target[True]:,} with a target")
    say(examples.columns.report())
    targets = "" if first.references is None else f", targets {[text[:80] for text in first.references[:3]]}"
    say(f"  start of the first example: source {first.source[:200]!r}{targets}")
    return examples, has_target.total()


# ---------------------------------------------------------------- Generating


def predict(generator: _generation.Generator, examples: Examples, total: int, options: argparse.Namespace) -> Json:
    """Write --output. Gives the counts, and the mean scores of the rows that have a target."""
    counts = Counter(rows=total, scored_rows=0)
    sums = Counter[str]()
    longest, batch_size = min(options.source_max_token_len, generator.window), options.batch_size
    if batch_size > 1 and not generator.can_pad():
        say("notice: padding would change this model's predictions, so it takes one row at a time")
        batch_size = 1

    def encode(source: str) -> list[int]:
        most = 100 * longest  # characters; a tokenizer would work through all of a text
        ids = generator.encode(source[:most] if generator.is_t5 else source[-most:])
        counts["truncated_sources"] += len(ids) > longest or len(source) > most
        counts["out_of_vocabulary_sources"] += generator.unknown in ids
        return generator.truncated(ids, longest)

    def lines() -> Iterator[str]:
        for group in common.batched(examples, BATCHES_AT_ONCE * batch_size):
            prompts = [encode(example.source) for example in group]
            for example, prompt, new in zip(group, prompts, generator.generate_all(prompts, batch_size), strict=True):
                prediction = generator.prediction(prompt, new)
                counts["truncated_predictions"] += new[-1] not in generator.ends
                if example.references is not None:
                    counts["scored_rows"] += 1
                    sums.update(answer_scores(prediction, example.references))
                yield json.dumps(example.row | {"prediction": prediction}, ensure_ascii=False, default=str)

    _output.write_lines(options.output, cache.progress(lines(), "predicted", total=total))
    return dict(counts) | {name: value / counts["scored_rows"] for name, value in sums.items()}


def continuation(generator: _generation.Generator, prompt: str) -> str:
    """A T5's output, or the prompt with what a causal model adds to it."""
    ids = generator.encode(prompt)
    if len(ids) > generator.window:
        say(f"notice: --prompt has {len(ids):,} tokens, of which the model sees the last {generator.window:,}")
    if generator.unknown in ids:
        say(f"notice: some of --prompt is out of vocabulary, and becomes {generator.tokenizer.unk_token}")
    (new,) = generator.generate([ids])
    return generator.decode(new if generator.is_t5 else ids[len(generator.opening) :] + new, left_out=generator.ends)


# ---------------------------------------------------------------- Flags


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.error = common.fail  # type: ignore[method-assign]
    add = parser.add_argument
    add("--model_name_or_path", required=True)
    add("--prompt", default="", help="what a causal model continues, or a T5's source")
    add("--max_new_tokens", type=int, default=64)
    add("--temperature", type=float, help="0 is greedy, and the default; with --top_k or --top_p the default is 1")
    add("--top_k", type=int, default=0, help="sample among this many likeliest tokens; 0 takes all")
    add("--top_p", type=float, default=1.0, help="sample among the likeliest tokens whose probabilities reach this")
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
    require(not options.temperature or 1e-3 <= options.temperature < math.inf, "--temperature must be 0, or from 0.001")
    require(options.top_k >= 0, "--top_k must be at least 0")
    require(0 < options.top_p <= 1, "--top_p must be above 0 and at most 1")
    require(options.block_size is None or options.block_size > 0, "--block_size must be at least 1")
    require(0 < options.batch_size <= 10_000, "--batch_size must be from 1 to 10,000")
    require(options.source_max_token_len > 1, "--source_max_token_len must be at least 2")
    require(not re.search("[\ud800-\udfff]", options.prompt), "--prompt is not valid text; give it in UTF-8")
    if options.input:
        require(not options.prompt, "give either --prompt or --input")
        require(options.output, "--input needs --output, a new file for the predictions")
        require(os.getenv("WORLD_SIZE", "1") == "1", "one process predicts for a file; start it without torchrun")
        _output.require_new(options.output, is_json=True)
    else:
        require(not options.output and not options.fields, "--output and --fields need --input")
    return options


def sampling_settings(options: argparse.Namespace) -> Json:
    """For `generate`. Whoever gives --top_k or --top_p means to sample."""
    temperature = options.temperature
    if temperature is None:
        temperature = 1.0 if options.top_k or options.top_p < 1 else 0.0
    if temperature == 0:
        return {"do_sample": False}
    return {"do_sample": True, "temperature": temperature, "top_k": options.top_k, "top_p": options.top_p}


def flags_of_run(model: str) -> Json:
    """Of the run that left the model in final/, best/ or epochs/."""
    folder = Path(model).resolve().parent
    path = (folder.parent if folder.name == "epochs" else folder) / "run.json"
    return disk.read_json(path).get("flags", {}) if Path(model).is_dir() else {}


def main() -> None:
    options = parse_flags()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name = options.model_name_or_path
    cfg = common.Flags(name, seed=options.seed, encoding=options.encoding, precision=options.precision)
    source, run = models.Source(cfg), flags_of_run(name)
    if options.input:
        examples, total = read_examples(options, run, _generation.is_t5(source.config))
    # A model that began at random has learnt no position past its run's windows.
    window = options.block_size or (run.get("block_size") if run.get("from_scratch") else None)
    generator = _generation.Generator(source, window, options.max_new_tokens, sampling_settings(options))
    if options.input:
        say(json.dumps(predict(generator, examples, total, options)))
    else:
        say(continuation(generator, options.prompt))


if __name__ == "__main__":
    main()
