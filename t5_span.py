"""Train T5 or mT5 by span corruption, mixed with supervised rows, and sharded when the model is large.

Span corruption cuts spans out of a window of text. The source is what remains, with one sentinel token in each gap;
the target is each sentinel followed by what it hides. The lengths of both depend only on the window's, so the window
is sized to fill the source exactly, and packed text needs no padding. A supervised row brings its own source and
target, such as a question and its answer, and is trained on as it is.
Raffel et al., 2020, section 3.3.4: https://arxiv.org/abs/1910.10683

    python t5_span.py --model_name t5-small --source_max_token_len 128 --global_batch_size 8 --max_steps 20
        # on the built-in sample, valid_loss falls from about 3.3 to 2.8
    python t5_span.py --gpus 4 --strategy fsdp --model_name google/mt5-large --train_data corpus.txt

Shapes: B examples, S source tokens, T target tokens, D model width.
"""

import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoModelForSeq2SeqLM, ByT5Tokenizer

import common
from common import Amount, Count, Json, Share, Size, World, flag, require, say


@dataclass
class Config(common.Flags):
    model_name_or_path: str = flag("t5-small", "a T5, T5 v1.1, Flan-T5 or mT5, by name or folder", "--model_name")
    model_type: Literal["t5", "mt5"] | None = flag(None, "checked against the model")
    output_dir: str = flag("out/t5_span", "where the run's files go", "--save_dir")
    data_dir: str = flag("", "folder in which --train_data and --valid_data are looked up")
    num_workers: Count | None = flag(None, "most threads that tokenise; by default one a core")
    question_marker: str = flag("问题：", "a line that starts with this and holds --answer_marker is supervised")
    answer_marker: str = flag("答案：", "stands between a supervised line's source and its target")
    max_unk_share: Amount = flag(0.05, "refuse a corpus in which more than this share of the tokens is <unk>")

    training_objective: Literal["span_corruption", "prefix_lm"] = flag("span_corruption", "what plain text teaches")
    corruption_rate: Annotated[float, 1e-9, 1] = flag(0.15, "share of a window's tokens that is hidden")
    mean_span_length: Annotated[float, 1, math.inf] = flag(3.0, "mean length of a hidden span")
    max_extra_id: Size = flag(100, "most sentinels in a window")
    source_max_token_len: Annotated[int, 3, 100_001] = flag(512, "most tokens of a source")
    target_max_token_len: Annotated[int, 3, 100_001] = flag(512, "most tokens of a target")

    gpus: Annotated[int, 0, 257] | None = flag(None, "start this many ranks on this node")
    strategy: Literal["ddp", "fsdp", "deepspeed_stage_3"] = flag("ddp", "fsdp and deepspeed_stage_3 are the same")
    global_batch_size: Size = flag(128, "examples in a step, over all ranks")
    micro_batch_size: Size = flag(2, "examples in one pass of one rank")
    valid_batch_size: Size = flag(4, "examples in one pass of validation")
    optimizer: Literal["adafactor", "adamw", "adamw_rms"] | None = flag(None, "by default adafactor; adamw with fsdp")
    lr: float = flag(None, "rate after warm-up; by default 1e-3 for adafactor, 1e-4 for adamw, 2e-2 for adamw_rms")
    weight_decay: float = flag(None, "decay of matrices; by default 0.01 for adamw, and else 0", "--l2")
    beta1: Share = flag(0.9, "AdamW's first beta")
    beta2: Share = flag(0.95, "AdamW's second beta")
    max_grad_norm: float = flag(1.0, "clip the gradient to this norm; 0 does not clip", "--gradient_clip_val")

    max_epochs: Amount = flag(1.0, "length of the run, where --max_steps is not given")
    monitor: Literal["avg_train_loss", "valid_loss", "valid_accuracy", "exact_match"] = flag(None, "what picks best/")
    mode: Literal["min", "max"] | None = flag(None, "which way --monitor improves; by default as its name suggests")
    patience: Count = flag(0, "stop when --monitor has not improved for this many epochs; 0 never does")
    save_top_k: Annotated[int, -1, 2**25] = flag(0, "keep the weights of this many best epochs; -1 keeps every epoch's")
    check_val_every_n_epoch: Size | None = flag(None, "epochs between evaluations; 1 if epochs are judged by them")
    show_training_ex: Count = flag(0, "print a source, its target and the prediction every this many steps")
    log_steps: int = flag(10, "steps between training rows", "--log_every_n_steps")
    paragraphs: bool = flag(False, "in a text file a paragraph is a document, not a line; for wrapped text")
    min_lr: Amount | None = flag(None, "let the rate fall on a cosine to this; by default it stays constant")

    def __post_init__(self) -> None:
        super().__post_init__()
        _settle_flags(self)

    @property
    def reads_sentinels(self) -> bool:
        """In supervised rows. Runs of the first two formats took them as text."""
        return self.begun_in not in (1, 2)


# ---------------------------------------------------------------- The method


def span_counts(length: int, rate: float, mean_span: float) -> tuple[int, int]:
    """How many of a window's tokens are hidden, and in how many spans."""
    hidden = min(max(round(length * rate), 1), length - 1)  # hide at least one token, and keep at least one
    spans = min(max(round(hidden / mean_span), 1), length - hidden)  # a kept token stands before every span
    return hidden, spans


def corrupt_spans(
    tokens: Any, rate: float, mean_span: float, sentinels: Sequence[int], eos: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Hide random spans of two or more `tokens`. With sentinels X and Y:

    tokens  Thank you for inviting me to your party last week
    source  Thank you X me to your party Y </s>
    target  X for inviting Y last week </s>

    The first token is never hidden and the last always is, so pack short rows into full windows first.
    """
    tokens = np.asarray(tokens)
    hidden, spans = span_counts(len(tokens), rate, mean_span)
    if spans > len(sentinels):
        raise ValueError(f"{len(tokens)} tokens need {spans} sentinels, and there are {len(sentinels)}")

    def random_lengths(total: int) -> np.ndarray:  # `spans` of them, none zero; every such split is equally likely
        cuts = np.sort(rng.choice(total - 1, spans - 1, replace=False)) + 1
        return np.diff(cuts, prepend=0, append=total)

    kept_lengths = random_lengths(len(tokens) - hidden)
    hidden_lengths = random_lengths(hidden)
    source, target, start = [], [], 0
    for span in range(spans):  # kept and hidden runs take turns; as in T5, the first is kept and the last hidden
        gap = start + kept_lengths[span]
        end = gap + hidden_lengths[span]
        source += [*tokens[start:gap].tolist(), sentinels[span]]
        target += [sentinels[span], *tokens[gap:end].tolist()]
        start = end
    return np.array([*source, eos]), np.array([*target, eos])


def window_length(source_length: int, target_length: int, rate: float, mean_span: float) -> int:
    """The longest window whose source and target fit: 568 tokens for a source of 512, at rate 0.15 and span 3."""

    def fits(length: int) -> bool:
        hidden, spans = span_counts(length, rate, mean_span)
        added = spans + 1  # each side gets a sentinel for every span, and the end-of-sequence token
        return length - hidden + added <= source_length and hidden + added <= target_length

    length = 2
    while fits(length + 1):
        length += 1
    return length


def split_prefix(
    tokens: np.ndarray, source_length: int, target_length: int, eos: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The prefix language-model objective: cut anywhere that lets both parts fit, and predict the second."""
    earliest = max(1, len(tokens) - (target_length - 1))  # each side keeps one place for `eos`
    latest = min(len(tokens), source_length) - 1
    cut = rng.integers(earliest, latest + 1)
    return np.append(tokens[:cut], eos), np.append(tokens[cut:], eos)


# ---------------------------------------------------------------- The loss of a batch


class Batch(NamedTuple):
    source: Tensor  # (B, S)
    source_mask: Tensor | None  # (B, S); None where nothing is padded
    target: Tensor  # (B, T)
    weights: Tensor  # (B, T): 1, or 0 on padding and on filler rows, which give a rank as many passes as the others


def training_batches(train: "Corpus", step: int, cfg: Config, world: World) -> tuple[list[Batch], int]:
    """This rank's micro-batches, and the number of targets in the global batch."""
    drawn = common.global_batch(cfg.seed, step, cfg.global_batch_size, len(train))
    # `pair` gives a supervised row as it is, and a window of text through `corrupt_spans` or `split_prefix`. The epoch
    # is in its seed, so each epoch hides other spans.
    pairs = [train.pair(index, (cfg.seed, epoch)) for epoch, index in drawn]
    count = sum(len(target) for _, target in pairs)
    return train.batches(pairs, cfg.micro_batch_size, world), count


class Seq2Seq(nn.Module):
    """T5 and its loss as one module, since a sharded output layer is whole only inside `forward`."""

    def __init__(self, t5: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.t5, self.dtype = t5, dtype

    def forward(self, batch: Batch) -> Any:
        """In training, the summed cross-entropy. In evaluation, that of each target, and its likeliest token."""
        t5, config = self.t5, self.t5.config
        # The decoder predicts each target token from those before it, so its input is the target, shifted right.
        shifted = nn.functional.pad(batch.target[:, :-1], (1, 0), value=config.decoder_start_token_id)
        with torch.autocast(batch.source.device.type, self.dtype, enabled=self.dtype != torch.float32):
            encoded = t5.encoder(input_ids=batch.source, attention_mask=batch.source_mask).last_hidden_state
            hidden = t5.decoder(
                input_ids=shifted,
                encoder_hidden_states=encoded,
                encoder_attention_mask=batch.source_mask,
                use_cache=False,
            ).last_hidden_state  # (B, T, D)
        if shares_head(config):
            hidden = hidden * config.d_model**-0.5
        hidden, targets = hidden.flatten(0, 1), batch.target.flatten()
        if self.training:
            return common.HeadLoss.apply(hidden, t5.lm_head.weight, targets, batch.weights.flatten(), self.dtype)
        return common.head_scores(hidden, t5.lm_head.weight, targets, self.dtype)


def shares_head(config: Any) -> bool:
    """Whether the output layer is the embedding table, with its input scaled down. Only the first T5 is built so."""
    # tie_word_embeddings cannot tell, since transformers 5 sets it on every T5. mT5 never scales, and has no such flag.
    return getattr(config, "scale_decoder_outputs", False)


def batch_backward(wrapped: Any, batches: list[Batch], count: int, world: World) -> Tensor:
    """Put the gradient of the mean over `count` targets in `.grad`. Returns this rank's part of that loss."""
    wrapped.zero_grad(set_to_none=False)
    part = torch.zeros((), device=world.device)
    for batch in batches:
        if isinstance(wrapped, FSDPModule):
            # FSDP reduces in every pass. Putting that off would leave the whole gradient on every rank.
            loss = wrapped(batch) / count  # type: ignore[operator]
            (loss * world.size).backward()  # it averages over ranks, and we need the sum
        else:
            with nullcontext() if batch is batches[-1] else wrapped.no_sync():  # DDP sums over ranks in the last pass
                loss = wrapped(batch) / count
                loss.backward()
        part += loss.detach()
    return part


# ---------------------------------------------------------------- Training


def main() -> None:
    # The data comes first, so that no rank times out while another prepares it.
    cfg = common.parse_flags(Config, __doc__)
    config = _load_config(cfg)
    tokenizer = common.load_tokenizer(cfg, config)
    train, valid = _load_splits(cfg, tokenizer)
    if _launches(cfg):
        launch(cfg.gpus or 1)  # --gpus: start this script once for each rank, and wait for those

    # The run.
    world, stop = common.join_ranks(cfg), common.StopFlag()
    checkpoints, steps = _open_run(cfg, world, train, valid)
    epochs = Epochs(cfg, len(train) if train else 1, checkpoints)  # keeps the best weights, and stops early
    model = build_model(cfg, config, world)
    epochs.say_disk_needed(model, steps)
    wrapped = _wrap(model, train, cfg, world)  # Seq2Seq, inside DDP or FSDP
    parameters = list(model.parameters())
    optimizer = _build_optimizer(parameters, cfg)
    scaler = torch.amp.GradScaler(enabled=False)  # never on: T5 overflows in fp16, so that is refused
    checkpoints.attach(model, [optimizer], scaler)  # on a resume, this loads them

    # The loop.
    start = checkpoints.step
    log = common.Log(cfg, world, start, steps)
    min_lr = cfg.lr if cfg.min_lr is None else cfg.min_lr
    drawn = (training_batches(train, step, cfg, world) for step in range(start + 1, steps + 1))
    upcoming: Any = next(drawn, None)  # batches are built one step ahead
    if valid and (start == 0 or steps == 0):
        log.evaluation(start, evaluate(wrapped, valid, cfg, world))
    for step in range(start + 1, steps + 1):
        if epochs.out_of_patience():
            say(f"stopping early: {cfg.monitor} has not improved since epoch {epochs.ranked()[0]}")
            break
        common.seed_step(cfg.seed, step, world.rank)
        batches, count = upcoming
        loss = batch_backward(wrapped, batches, count, world)
        dist.all_reduce(loss)
        upcoming = next(drawn, None)  # the device is still busy, and the host first waits for it at .item()

        norm = nn.utils.clip_grad_norm_(parameters, cfg.max_grad_norm or math.inf)
        grad_norm = (norm.full_tensor() if isinstance(norm, DTensor) else norm).item()  # FSDP gives a DTensor
        common.require_finite(step, grad_norm, scaler)
        lr = common.learning_rate(step, steps, cfg.warmup, peak=cfg.lr, floor=min_lr)
        for group in optimizer.param_groups:
            group["lr"] = lr
        if cfg.optimizer == "adamw_rms":
            _scale_rates_by_rms(optimizer)
        optimizer.step()

        log.train(step, loss=loss.item(), grad_norm=grad_norm, lr=lr)
        if cfg.show_training_ex and step % cfg.show_training_ex == 0:
            show_example(wrapped, batches[0], tokenizer)
        epoch_scores = epochs.after_step(step, loss.item())  # empty unless an epoch ends with this step
        if epoch_scores:
            log.evaluation(step, epoch_scores)
        valid_scores = {}
        if valid and (common.due(step, cfg.eval_steps, steps) or epochs.needs_evaluation(epoch_scores)):
            valid_scores = evaluate(wrapped, valid, cfg, world)
            log.evaluation(step, valid_scores)
        epochs.keep_weights(epoch_scores | valid_scores, model, tokenizer)  # if they are among the best by --monitor
        if step < steps and stop.on_any_rank(world):
            checkpoints.save(step, stopping=True)
            return log.close(finished=False)
        if common.due(step, cfg.save_steps, steps) or epochs.out_of_patience():
            checkpoints.save(step)
    export(model, tokenizer, cfg, "final")
    log.close(finished=True)


# ======================================================================================================================
# You may stop reading here. The rest is support: file formats, the model's set-up, evaluation, export and launching.
# ======================================================================================================================

# ---------------------------------------------------------------- Data

_Encoder = Callable[[list[str]], list[list[int]]]  # from texts to their ids
_SENTINEL = re.compile(r"(<extra_id_\d+>)")


def plain_encoder(tokenizer: Any) -> _Encoder:
    """Encodes a literal </s> or <extra_id_0> as the text that it is.

    It is not enough to stop matching special tokens: T5's vocabulary holds them as ordinary pieces too.
    """
    if not tokenizer.is_fast:
        return lambda texts: tokenizer(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    special = re.compile(r"▁?<(pad|/s|unk|extra_id_\d+)>")
    spec = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    has_pieces = spec["model"]["type"] == "Unigram"
    for token in spec["added_tokens"]:
        if special.fullmatch(token["content"]):
            token["special"] = True
            if has_pieces:  # it is renamed with its piece, or the ids of later tokens would shift
                token["content"] = f"\0{token['id']}"
    if has_pieces:
        for index, piece in enumerate(spec["model"]["vocab"]):
            if special.fullmatch(piece[0]):
                piece[0] = f"\0{index}"
            elif re.fullmatch("<0x[0-9A-F]{2}>", piece[0]):
                # SentencePiece spells an unknown character in these bytes, and transformers 5 turns that off.
                spec["model"]["byte_fallback"] = True
                piece[1] = -1000.0  # so that a literal <0x41> is not taken for the byte
    backend = type(tokenizer.backend_tokenizer).from_str(json.dumps(spec))
    backend.encode_special_tokens = True
    return lambda texts: [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]


def _sentinel_vocabulary(tokenizer: Any) -> dict[str, int]:
    """ByT5 was pre-trained with its last bytes as sentinels, and never saw its tokenizer's own."""
    if isinstance(tokenizer, ByT5Tokenizer):
        return {f"<extra_id_{index}>": 258 - index for index in range(256)}
    return tokenizer.get_vocab()


def _by_name(vocabulary: dict[str, int]) -> dict[str, int]:
    """The sentinels. mT5 has them inside its vocabulary, with a leading ▁, and those win."""
    return {name.lstrip("▁"): vocabulary[name] for name in sorted(filter(_SENTINEL.search, vocabulary))}


def supervised_encoder(tokenizer: Any) -> _Encoder:
    """As `plain_encoder`, but <extra_id_0> and its kin are sentinels."""
    plain, sentinels = plain_encoder(tokenizer), _by_name(_sentinel_vocabulary(tokenizer))

    def encode(text: str) -> Iterator[int]:
        parts = _SENTINEL.split(text)
        for part, ids in zip(parts, plain(parts), strict=True):
            yield from [sentinels[part]] if part in sentinels else ids

    return lambda texts: [list(encode(text)) for text in texts]


class _Columns(common.Columns):
    def __init__(self, entries: Sequence[str]) -> None:
        super().__init__(entries, ("text", "source", "target"))

    def by_name(self, row: Json, named: set[str]) -> dict[str, str]:
        """Many corpora use `source` for where a text came from, so it is `target` that makes a row supervised."""
        has_target = row.get("target") is not None and not (row["target"] == "" and row.get("text"))
        is_supervised = named & {"source", "target"} or (has_target and not named)
        return {role: role for role in (("source", "target") if is_supervised else ("text",))}


def _documents(path: Path, supervised: re.Pattern[str], cfg: Config) -> Iterator[str]:
    """The lines of a text file, or its paragraphs. A supervised line always stands alone."""
    paragraph = ""
    for where, line in common.read_lines(path, cfg.encoding):
        line = line.strip()
        if cfg.paragraphs and line and not supervised.fullmatch(line):
            paragraph += f" {line}"
            require(len(paragraph) < common.MAX_LINE, f"{where}: a paragraph is over {common.MAX_LINE:,} characters")
        else:
            yield paragraph
            yield line
            paragraph = ""
    yield paragraph


def records(
    files: list[Path], cfg: Config, counts: Counter[str] | None = None, columns: common.Columns | None = None
) -> Iterator[tuple[str, str]]:
    """Yield (source, target) for a supervised row, and (text, "") for a document. Nothing is added to `counts`."""
    question, answer = (re.sub("[:：]", "[:：]", re.escape(m)) for m in (cfg.question_marker, cfg.answer_marker))
    supervised = re.compile(rf"({question}.*){answer}\s*(\S.*)", re.DOTALL)
    columns = columns or _Columns(cfg.fields)

    def from_text(text: str) -> Iterator[tuple[str, str]]:
        text = text.strip()
        if match := supervised.fullmatch(text):
            yield match[1].rstrip(), match[2]
        elif text:
            yield text, ""

    for path in files:
        if not columns.holds_rows(path, cfg.encoding):
            for text in _documents(path, supervised, cfg):
                yield from from_text(text)
            continue
        for where, row in columns.rows(path, cfg.encoding):
            if row.keys() == {"text"}:
                yield from from_text(common.text_field(where, row))
            else:
                cure = "name both with --fields, or take the row as plain text with --fields text=COLUMN"
                require(row.keys() >= {"source", "target"}, f"{where}: needs a source and a target; {cure}")
                if isinstance(row["target"], list):  # of several right answers, the first
                    row["target"] = next(iter(row["target"]), "")
                source, target = (common.text_field(where, row, name).strip() for name in ("source", "target"))
                require(source and target, f"{where}: the source or the target is empty; fill it or remove the row")
                yield source, target


def _short_records(pairs: Iterator[tuple[str, str]]) -> Iterator[tuple[str, str, bool]]:
    """(source, target, whether the record ends there), with a long document in parts and a long row cut short."""
    for source, target in pairs:
        if target:
            yield next(common.text_parts(source)), next(common.text_parts(target)), True
        else:
            *parts, last = common.text_parts(source)
            yield from ((part, "", False) for part in parts)
            yield last, "", True


def _example(source: list[int], target: list[int]) -> list[int]:
    """An example as the cache holds it: the source's length, the source, the target. A window has no source yet."""
    return [len(source), *source, *target]


def pack(
    files: list[Path],
    tokenizer: Any,
    window: int,
    counts: Counter[str],
    cfg: Config,
    columns: common.Columns | None = None,
) -> Iterator[list[int]]:
    """Yield an `_example` for each supervised row, and for each full window of the documents' tokens."""
    encode, eos, unk = plain_encoder(tokenizer), tokenizer.eos_token_id, tokenizer.unk_token_id
    S, T = cfg.source_max_token_len - 1, cfg.target_max_token_len - 1  # less the end-of-sequence token
    encode_row = supervised_encoder(tokenizer) if cfg.reads_sentinels else encode
    stream: list[int] = []
    for group in common.text_batches(_short_records(records(files, cfg, counts, columns))):
        documents = iter(encode([text for text, answer, _ in group if not answer]))
        for text, answer, ends in group:
            source, target = encode_row([text, answer]) if answer else (next(documents), [])
            common.require_embedded(tokenizer, source + target)
            counts.update(tokens=len(source) + len(target), unknown=source.count(unk) + target.count(unk))
            if answer:
                counts.update(supervised=1, cut_sources=int(len(source) > S), cut_targets=int(len(target) > T))
                counts.update(target_tokens=len(target), target_unknown=target.count(unk))
                yield _example([*source[:S], eos], [*target[:T], eos])
            else:
                stream += [*source, eos] if ends else source
                full = len(stream) // window * window
                yield from (_example([], stream[start : start + window]) for start in range(0, full, window))
                del stream[:full]
    if len(stream) > 1:  # the tail, unless it is only the last end-of-sequence
        yield _example([], stream)


class Corpus(common.Cache):
    """Windows of packed text and supervised rows, as (source, target) pairs."""

    def __init__(self, paths: list[str], flag_name: str, tokenizer: Any, cfg: Config) -> None:
        self.cfg, self.eos = cfg, tokenizer.eos_token_id
        self.pad, self.unk = tokenizer.pad_token_id, tokenizer.unk_token_id
        S, T = cfg.source_max_token_len, cfg.target_max_token_len
        self.window = max(S, T)
        if cfg.training_objective == "span_corruption":
            self.window = window_length(S, T, cfg.corruption_rate, cfg.mean_span_length)
            self.sentinels = self.find_sentinels(
                tokenizer.get_vocab() if cfg.is_format_1 else _sentinel_vocabulary(tokenizer)
            )
        counts, columns = Counter[str](), _Columns(cfg.fields)
        files = common.text_files(cfg, paths, flag_name, columns)
        markers = cfg.question_marker, cfg.answer_marker
        key = (
            "spans",
            common.tokenizer_key(tokenizer),
            self.window,
            S,
            T,
            markers,
            cfg.paragraphs,
            cfg.reads_sentinels,
        )
        examples = pack(files, tokenizer, self.window, counts, cfg, columns)
        super().__init__(cfg, files, key, np.int32, examples, counts, columns)
        counts = self.counts  # an earlier run may have done the counting
        require(counts["tokens"], f"{flag_name}: {files[0]} holds no text")
        unknown = counts["unknown"] / counts["tokens"]
        of_targets = counts["target_unknown"] / max(1, counts["target_tokens"])
        problem = f"the tokenizer cannot spell this: {unknown:.1%} of its tokens are <unk>, {of_targets:.1%} in targets"
        is_spelled = cfg.is_resuming or max(unknown, of_targets) <= cfg.max_unk_share
        require(is_spelled, f"{flag_name}: {problem}; use a model for its language, or raise --max_unk_share")
        self.summary = (
            f"{counts['tokens']:,} tokens, {unknown:.2%} <unk>; {len(self) - counts['supervised']:,} "
            f"windows of {self.window}; {counts['supervised']:,} supervised rows, with {counts['cut_sources']:,} "
            f"sources and {counts['cut_targets']:,} targets truncated"
        )

    def find_sentinels(self, vocabulary: dict[str, int]) -> list[int]:
        cfg, sentinels = self.cfg, _by_name(vocabulary)
        _, spans = span_counts(self.window, cfg.corruption_rate, cfg.mean_span_length)
        names = (f"<extra_id_{index}>" for index in range(cfg.max_extra_id))
        found = [sentinels[name] for name in takewhile(sentinels.get, names)]  # up to the first gap
        require(
            spans <= len(found),
            f"a window of {self.window:,} tokens needs {spans} sentinels, and --max_extra_id {cfg.max_extra_id} and "
            f"the tokenizer give {len(found)}; lower --source_max_token_len or raise --mean_span_length",
        )
        return found

    def pair(self, index: int, seed: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        cfg, row, rng = self.cfg, self[index], np.random.default_rng([*seed, index, 1])
        source_length, tokens = row[0], row[1:]
        if source_length:
            return tokens[:source_length], tokens[source_length:]
        if cfg.training_objective == "prefix_lm":
            return split_prefix(tokens, cfg.source_max_token_len, cfg.target_max_token_len, self.eos, rng)
        return corrupt_spans(tokens, cfg.corruption_rate, cfg.mean_span_length, self.sentinels, self.eos, rng)

    def batches(self, pairs: list[tuple[np.ndarray, np.ndarray]], size: int, world: World) -> list[Batch]:
        """This rank's micro-batches. Sorting puts short rows together, so that little is padded."""

        def padded(rows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
            mask = np.arange(max(map(len, rows))) < np.array([[len(row)] for row in rows])
            ids = np.full(mask.shape, self.pad)
            ids[mask] = np.concatenate(rows)
            return ids, mask

        batches, device = [], world.device
        for share, weights in common.micro_batches(sorted(pairs, key=lambda p: (len(p[1]), len(p[0]))), size, world):
            (source, source_mask), (target, target_mask) = padded([s for s, _ in share]), padded([t for _, t in share])
            mask = None if source_mask.all() else common.to_device(source_mask, device)
            weights = weights[:, None] * common.to_device(target_mask, device)
            batches.append(Batch(common.to_device(source, device), mask, common.to_device(target, device), weights))
        return batches


def _is_supervised(corpus: Corpus) -> np.ndarray:
    """For each `_example`, whether it has a source."""
    return corpus.values[corpus.offsets[:-1]] > 0


def _load_splits(cfg: Config, tokenizer: Any) -> tuple[Any, Corpus | None]:
    def load(paths: list[str], flag_name: str) -> Corpus:
        corpus = Corpus(paths, flag_name, tokenizer, cfg)
        if not _launches(cfg):  # else rank 0 will say it
            source, target = (tokenizer.decode(ids[:32]) for ids in corpus.pair(0, ()))
            corpus.report(flag_name, corpus.summary, f"source {source!r}, target {target!r}")
        return corpus

    if cfg.num_workers is not None:
        os.environ["RAYON_NUM_THREADS"] = str(max(1, cfg.num_workers))  # the tokenizers library's pool
    common.use_sample(cfg, "prose", common.sample_prose())
    train = None if cfg.only_exports else load(cfg.train_data, "--train_data")
    valid = load(cfg.valid_data, "--valid_data") if cfg.valid_data else None
    if valid:
        valid.keep(cfg.max_valid_samples)
        can_match = cfg.monitor != "exact_match" or _is_supervised(valid).any()
        require(can_match, "--monitor exact_match needs supervised rows among the validation examples")
    return train, valid


# ---------------------------------------------------------------- The model


def _load_config(cfg: Config) -> Any:
    config = common.load_config(cfg)
    require(config.model_type in ("t5", "mt5"), f"--model_name_or_path must be a T5 or mT5, not {config.model_type}")
    require(cfg.model_type in (None, config.model_type), f"--model_type must be {config.model_type} for this model")
    return config


def build_model(cfg: Config, config: Any, world: World) -> Any:
    """Still on the host, since a model that is to be sharded may not fit the device."""
    common.pick_attention(cfg, config, world, None)
    config.decoder_start_token_id = getattr(config, "decoder_start_token_id", None) or config.pad_token_id
    t5 = common.load_model(cfg, AutoModelForSeq2SeqLM, config)
    if cfg.from_scratch and not shares_head(config):
        t5.lm_head.weight = nn.Parameter(torch.randn_like(t5.lm_head.weight) * config.d_model**-0.5)

    def lay_out_bias(_: nn.Module, __: Any, bias: Tensor) -> Tensor:
        """Every layer adds this (S, S, heads) bias to its scores, so store it as they are: by head, in their type."""
        by_head = bias.to(world.dtype).movedim(2, 0).contiguous()  # (heads, S, S)
        return by_head.movedim(0, 2)

    for stack in (t5.encoder, t5.decoder):
        stack.block[0].layer[0].SelfAttention.relative_attention_bias.register_forward_hook(lay_out_bias)
    for name, norm in list(t5.named_modules()):
        if name.endswith("layer_norm") and cfg.strategy == "ddp":  # sharded, its weight and input differ in precision
            fused = nn.RMSNorm(config.d_model, config.layer_norm_epsilon)  # on a GPU one kernel, not six
            fused.weight = norm.weight
            t5.set_submodule(name, fused)
    return t5


def distribute(t5: Any, cfg: Config, world: World) -> Any:
    """The replicated or sharded module around the T5."""
    if cfg.strategy == "ddp":
        return common.replicate(Seq2Seq(t5, world.dtype).to(world.device), world)
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # blocks return a view, the bias; nothing writes to it
    mesh = init_device_mesh(world.device.type, (world.size,))
    # Gather blocks in the compute precision: a copy made by autocast would stay whole until the backward pass.
    policy = MixedPrecisionPolicy(world.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in [*t5.encoder.block, *t5.decoder.block]:
        fully_shard(block, mesh=mesh, mp_policy=policy)
    return fully_shard(Seq2Seq(t5, world.dtype), mesh=mesh)


def _wrap(t5: Any, train: Corpus | None, cfg: Config, world: World) -> Any:
    """Compiled if that is asked for, distributed, and tried on the longest example."""
    if cfg.compile:
        common.compile_blocks(t5, dynamic=True)
    wrapped = distribute(t5, cfg, world)
    if world.device.type == "cpu" and cfg.strategy == "ddp" and t5.lm_head.weight is not t5.shared.weight:
        # A pass adds to its own tokens' rows alone; filling mT5's table for each would take a tenth of a CPU's step.
        # DDP has already taken the table for a dense one, so it gets a dense gradient to add to.
        for table in (t5.encoder.embed_tokens, t5.decoder.embed_tokens):
            table.sparse, table.weight.grad = True, torch.zeros_like(table.weight)
    with common.trial(cfg, t5):
        if train:
            longest = train.pair(int(np.diff(train.offsets).argmax()), ())
            wrapped(train.batches([longest], 1, world)[0])
    if isinstance(wrapped, FSDPModule):
        wrapped.reshard()  # with no backward pass, its parameters would stay the gathered copies
    return wrapped


class _Adafactor(torch.optim.Optimizer):
    """The steps and state of transformers.Adafactor at a given rate.

    That one makes four copies of each weight in a step. This one makes none, since it overwrites the gradient.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                update = self._normalised(weight.grad, self.state[weight])
                rms = update.norm(dim=-1).norm() / math.sqrt(update.numel())  # by rows, or a CPU loses digits
                if group["weight_decay"]:
                    weight *= 1 - group["lr"] * group["weight_decay"]
                weight.addcdiv_(update, rms.clamp(min=1), value=-group["lr"])

    @staticmethod
    def _normalised(gradient: Tensor, state: Json) -> Tensor:
        """Divide by the root of a moving mean square. Of a matrix, only those of its rows and columns are kept."""
        state["step"] = state.get("step", 0) + 1

        def moving(name: str, squares: Tensor) -> Tensor:
            return state.setdefault(name, squares).lerp_(squares + 1e-30, state["step"] ** -0.8)

        if gradient.ndim == 1:
            return gradient.mul_(moving("exp_avg_sq", gradient.square()).rsqrt())
        column_sums = torch.stack([block.square().sum(dim=0) for (block,) in common.row_blocks(gradient)]).sum(dim=0)
        columns = moving("exp_avg_sq_col", column_sums / len(gradient))
        rows = moving("exp_avg_sq_row", gradient.norm(dim=1).square() / len(columns))
        return gradient.mul_((rows / rows.mean()).rsqrt()[:, None]).mul_(columns.rsqrt())


def _build_optimizer(parameters: list[Tensor], cfg: Config) -> torch.optim.Optimizer:
    groups = common.decay_groups(parameters, cfg.weight_decay)
    if cfg.optimizer == "adafactor":  # not torch's, whose steps scale with the size of the parameter
        return _Adafactor(groups, {"lr": cfg.lr})
    if cfg.optimizer == "adamw_rms":  # each tensor has a rate of its own
        groups = [group | {"params": [parameter]} for group in groups for parameter in group["params"]]
    return torch.optim.AdamW(groups, betas=(cfg.beta1, cfg.beta2), fused=True)


@torch.no_grad()
def _scale_rates_by_rms(optimizer: torch.optim.Optimizer) -> None:
    """nanoT5's finding: T5's tensors differ so in size that Adam suits it only with steps in proportion to each."""
    tensors = [group["params"][0] for group in optimizer.param_groups]
    is_sharded = isinstance(tensors[0], DTensor)
    squares = torch.stack([(tensor.to_local() if is_sharded else tensor).norm().square() for tensor in tensors])
    if is_sharded:
        dist.all_reduce(squares)
    for group, tensor, total in zip(optimizer.param_groups, tensors, squares.tolist(), strict=True):
        group["lr"] *= max(1e-3, math.sqrt(total / tensor.numel()))


# ---------------------------------------------------------------- Evaluation and export


def _sums(wrapped: nn.Module, valid: Corpus, chosen: np.ndarray, cfg: Config, world: World) -> list[float]:
    """Over the `chosen` examples: the loss, the right tokens and all tokens, and the rows that are wholly right."""
    totals = torch.zeros(4, dtype=torch.float64, device=world.device)
    for indices in common.batched(np.flatnonzero(chosen).tolist(), 16 * cfg.valid_batch_size * world.size):
        for batch in valid.batches([valid.pair(index, ()) for index in indices], cfg.valid_batch_size, world):
            losses, likeliest = (scores.view_as(batch.target) for scores in wrapped(batch))
            hits, lengths = ((likeliest == batch.target) * batch.weights).sum(dim=1), batch.weights.sum(dim=1)
            # If each token is the likeliest after the true ones before it, greedy decoding writes just this target.
            matches = (hits == lengths) & (lengths > 0) & (batch.target != valid.unk).all(dim=1)
            totals += torch.stack([(losses * batch.weights).sum(), hits.sum(), lengths.sum(), matches.sum()])
    dist.all_reduce(totals)
    return totals.tolist()


@torch.no_grad()
def evaluate(wrapped: nn.Module, valid: Corpus, cfg: Config, world: World) -> dict[str, float]:
    """The masks depend on the example alone, so that all evaluations of all runs compare."""
    is_supervised = _is_supervised(valid)
    wrapped.eval()
    span_loss, span_hits, span_tokens, _ = _sums(wrapped, valid, ~is_supervised, cfg, world)
    row_loss, row_hits, row_tokens, matches = _sums(wrapped, valid, is_supervised, cfg, world)
    wrapped.train()
    tokens = span_tokens + row_tokens
    scores = {"valid_loss": (span_loss + row_loss) / tokens, "valid_accuracy": (span_hits + row_hits) / tokens}
    if span_tokens and row_tokens:
        scores |= {"span_loss": span_loss / span_tokens, "supervised_loss": row_loss / row_tokens}
    if row_tokens:
        scores["exact_match"] = matches / int(is_supervised.sum())
    return scores


@torch.no_grad()
def show_example(wrapped: nn.Module, batch: Batch, tokenizer: Any) -> None:
    """The prediction is of each target token from the true ones before it."""
    length = int(batch.weights[0].sum())
    wrapped.eval()
    prediction = [token for token in wrapped(batch)[1][:length].tolist() if token < len(tokenizer)]
    wrapped.train()
    source = batch.source[0] if batch.source_mask is None else batch.source[0][batch.source_mask[0]]
    for name, ids in (("source", source), ("target", batch.target[0, :length]), ("prediction", prediction)):
        say(f"{name:>10}: {tokenizer.decode(ids)!r}")


def export(t5: Any, tokenizer: Any, cfg: Config, name: str) -> None:
    weights = common.gathered(common.distinct_weights(t5))  # a separate head is a weight of its own, a tied one is not

    @common.on_rank_zero
    def write() -> None:
        is_tied = shares_head(t5.config) and "lm_head.weight" not in weights
        if not is_tied and "lm_head.weight" not in weights:
            weights["lm_head.weight"] = weights["shared.weight"].clone()
        with common.whole_folder(Path(cfg.output_dir, name)) as folder:
            common.save_model(t5, tokenizer, cfg, folder, weights)
            # transformers 5 writes true for every T5, and 4 would then replace a separate head by the embedding.
            common.update_json(folder / "config.json", {"tie_word_embeddings": is_tied})

    write()


class Epochs:
    """Judges a run by --monitor: best/, --patience and --save_top_k. Its state is in the checkpoint, on every rank."""

    def __init__(self, cfg: Config, examples: int, checkpoints: common.Checkpoints) -> None:
        self.cfg, self.examples, self.checkpoints = cfg, examples, checkpoints
        self.sign = -1 if cfg.mode == "max" else 1  # lowest is best
        self.losses: list[float] = checkpoints.progress.setdefault("epoch_losses", [])  # of the epoch under way
        self.scores: dict[int, float] = checkpoints.progress.setdefault("epoch_scores", {})
        if checkpoints.new_judge:
            self.scores.clear()

    def say_disk_needed(self, t5: Any, steps: int) -> None:
        if self.cfg.save_top_k == -1:
            kept = min(steps, steps * self.cfg.global_batch_size // self.examples)
            gigabytes = kept * 4 * t5.num_parameters() / 1e9
            say(f"--save_top_k -1 keeps up to {kept:,} epochs, which take {gigabytes:,.3g} GB of disk")

    def after_step(self, step: int, loss: float) -> Json:
        """If an epoch ends with this step, its number and its mean loss."""
        self.losses.append(loss)
        before, epoch = (steps * self.cfg.global_batch_size // self.examples for steps in (step - 1, step))
        if epoch == before:
            return {}
        scores = {"epoch": epoch, "avg_train_loss": float(np.mean(self.losses))}
        self.losses.clear()
        self.record(scores)
        return scores

    def record(self, scores: Json) -> None:
        if self.cfg.monitor in scores:
            self.scores[scores["epoch"]] = self.sign * scores[self.cfg.monitor]

    def ranked(self) -> list[int]:
        return sorted(self.scores, key=self.scores.__getitem__)

    def out_of_patience(self) -> bool:
        if not self.cfg.patience or not self.scores:
            return False
        best = self.ranked()[0]
        return sum(epoch > best for epoch in self.scores) >= self.cfg.patience

    def needs_evaluation(self, scores: Json) -> bool:
        every = self.cfg.check_val_every_n_epoch
        return bool(scores and every and scores["epoch"] % every == 0) or self.out_of_patience()

    def keep_weights(self, scores: Json, t5: Any, tokenizer: Any) -> None:
        """Export what this step's `scores` earn, and remove the epochs that they outrank."""
        cfg, top_k = self.cfg, self.cfg.save_top_k
        wants_best = cfg.monitor in scores and (cfg.valid_data or "monitor" in cfg.given)
        if wants_best and self.checkpoints.improved(self.sign * scores[cfg.monitor]):
            export(t5, tokenizer, cfg, "best")
        if epoch := scores.get("epoch"):
            self.record(scores)
            if top_k == -1 or epoch in self.ranked()[:top_k]:
                export(t5, tokenizer, cfg, f"epochs/epoch_{epoch:04d}")
            if top_k > 0 and dist.get_rank() == 0:
                for outranked in self.ranked()[top_k:]:
                    common.remove(Path(cfg.output_dir, f"epochs/epoch_{outranked:04d}"))


# ---------------------------------------------------------------- Flags and start-up


def _settle_flags(cfg: Config) -> None:
    """Fill in the defaults that depend on other flags, and refuse what cannot work."""
    require(cfg.question_marker and cfg.answer_marker, "--question_marker and --answer_marker cannot be empty")
    require(cfg.precision != "fp16", "--precision fp16: T5's activations overflow its range; use bf16 or fp32")

    require(cfg.train_data or not cfg.data_dir, "--data_dir needs --train_data; to read all of it, give '.'")
    cfg.train_data = [os.path.join(cfg.data_dir, path) for path in cfg.train_data]
    cfg.valid_data = [os.path.join(cfg.data_dir, path) for path in cfg.valid_data]

    cfg.optimizer = cfg.optimizer or ("adafactor" if cfg.strategy == "ddp" else "adamw")
    sharded_adafactor = cfg.strategy != "ddp" and cfg.optimizer == "adafactor"
    cure = "use --strategy ddp, or begin a new run with adamw (from an earlier run's final/, if there is one)"
    require(not sharded_adafactor, f"--optimizer adafactor needs whole matrices; {cure}")
    lr, decay = {"adafactor": (1e-3, 0.0), "adamw": (1e-4, 0.01), "adamw_rms": (2e-2, 0.0)}[cfg.optimizer]
    cfg.lr = lr if cfg.lr is None else cfg.lr
    cfg.weight_decay = decay if cfg.weight_decay is None else cfg.weight_decay

    validates = cfg.valid_data or not cfg.train_data  # the built-in sample has a validation split
    cfg.monitor = cfg.monitor or ("valid_loss" if validates else "avg_train_loss")
    cfg.mode = cfg.mode or ("min" if cfg.monitor.endswith("loss") else "max")
    can_monitor = validates or cfg.monitor == "avg_train_loss" or cfg.max_steps == 0
    require(can_monitor, f"--monitor {cfg.monitor} needs --valid_data")
    if cfg.monitor != "avg_train_loss" and (cfg.patience or cfg.save_top_k > 0):
        cfg.check_val_every_n_epoch = cfg.check_val_every_n_epoch or 1


def _launches(cfg: Config) -> bool:
    return (cfg.gpus or 1) > 1 and "RANK" not in os.environ


def launch(ranks: int) -> NoReturn:
    """Run this command line as `ranks` processes, pass stop signals on, and leave with the first failure's status."""
    if common.pick_device().type == "cpu":
        say(f"notice: there is no GPU; --gpus starts {ranks} CPU ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
    shared["OMP_NUM_THREADS"] = os.getenv("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    children = []
    for rank in range(ranks):
        env = os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        children.append(subprocess.Popen([sys.executable, __file__, *sys.argv[1:]], env=env))

    def pass_on(number: int, _: Any) -> None:
        children[0].terminate()  # one rank tells the others
        if number == signal.SIGINT:  # a second Ctrl-C leaves at once
            signal.signal(number, lambda *_: children[0].kill())

    common.on_stop_signals(pass_on)
    for _ in children:
        _, outcome = os.wait()  # of whichever child ends next
        status = os.waitstatus_to_exitcode(outcome)
        if status != 0:
            break
    for child in children:
        child.kill()
    sys.exit(status if status >= 0 else 128 - status)  # a shell reports death by signal n as 128 + n


def _open_run(cfg: Config, world: World, train: Any, valid: Corpus | None) -> tuple[common.Checkpoints, int]:
    """Take the output folder and say what will happen. Also returns the number of steps."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # it stalls to make a plan for each new shape
    local_ranks = int(os.getenv("LOCAL_WORLD_SIZE", cfg.gpus or 1))
    require(not cfg.gpus or cfg.gpus == local_ranks, f"--gpus is {cfg.gpus}, but this node runs {local_ranks} ranks")
    fixed = ("optimizer", "training_objective", "source_max_token_len", "corruption_rate", "mean_span_length")
    judge = (cfg.monitor, cfg.mode, valid.digest if valid and cfg.monitor != "avg_train_loss" else None)
    checkpoints = common.Checkpoints(
        cfg, world, fixed, judge, ("lr", "weight_decay"), train_data=train and train.digest
    )
    steps = math.ceil(cfg.max_epochs * len(train) / cfg.global_batch_size) if cfg.max_steps is None else cfg.max_steps
    idle = {
        "max_epochs": cfg.max_steps is not None,
        ("valid_batch_size", "check_val_every_n_epoch"): not valid,
        ("beta1", "beta2"): cfg.optimizer == "adafactor",
        ("corruption_rate", "mean_span_length", "max_extra_id"): cfg.training_objective == "prefix_lm",
    }
    common.announce(cfg, world, steps, len(train or ()), "examples", idle)
    return checkpoints, steps


if __name__ == "__main__":
    main()
