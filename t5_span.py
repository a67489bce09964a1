"""Train T5 or mT5 by span corruption, mixed with supervised rows, and sharded when the model is large.

Span corruption cuts spans out of a window of text. The source is what remains, with one sentinel token in each gap;
the target is each sentinel followed by what it hides. The lengths of both depend only on the window's, so the window
is sized to fill the source exactly, and packed text needs no padding. A supervised row brings its own source and
target, such as a question and its answer, and is trained on as it is.
Raffel et al., 2020, section 3.3.4: https://arxiv.org/abs/1910.10683

    python t5_span.py --model_name_or_path t5-small --source_max_token_len 128 --global_batch_size 8 --max_steps 20
        # on the built-in sample, valid_loss falls from about 3.3 to 2.8
    python t5_span.py --gpus 4 --strategy fsdp --model_name_or_path google/mt5-large --train_data corpus.txt

Shapes: B examples, S source tokens, T target tokens, N target tokens of several, D model width, V vocabulary.
"""

import json
import math
import os
import re
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSeq2SeqLM, ByT5Tokenizer

import common
from common import Amount, Count, Fraction, Json, Size, World, flag, require, say
from trainer_io import cache, disk, kernels, models, readers, sample, splits, stored_flags
from trainer_io.checkpoints import Checkpoints, distinct_weights, gathered
from trainer_io.exports import Exports, Metric
from trainer_io.fields import Columns, Row
from trainer_io.log import Log


@dataclass
class Config(common.Flags):
    model_name_or_path: str = flag("t5-small", "a T5, T5 v1.1, Flan-T5 or mT5, by name or folder", "--model_name")
    model_type: Literal["t5", "mt5"] | None = flag(None, "checked against the model")
    output_dir: str = flag("out/t5_span", "where the run's files go", "--save_dir")
    data_dir: str = flag("", "folder in which --train_data and --valid_data are looked up")
    num_workers: Count | None = flag(None, "most threads that tokenise; by default one a core")
    paragraphs: bool = flag(False, "in a text file a paragraph is a document, not a line; for wrapped text")
    question_marker: str = flag("问题：", "a line that starts with this and holds --answer_marker is supervised")
    answer_marker: str = flag("答案：", "separates a supervised line's source from its target")
    max_unk_share: Amount = flag(0.05, "refuse a corpus in which more than this fraction of the tokens is <unk>")

    training_objective: Literal["span_corruption", "prefix_lm"] = flag("span_corruption", "what plain text teaches")
    corruption_rate: Annotated[float, 1e-9, 1] = flag(0.15, "fraction of the tokens of plain text that is masked")
    mean_span_length: Annotated[float, 1, math.inf] = flag(3.0, "mean length of a masked span")
    max_extra_id: Size = flag(100, "most masked spans in a sequence; each takes a sentinel token")
    source_max_token_len: Annotated[int, 3, 100_001] = flag(512, "most tokens of a source")
    target_max_token_len: Annotated[int, 3, 100_001] = flag(512, "most tokens of a target")

    gpus: Annotated[int, 0, 257] | None = flag(None, "start this many processes on this node, one for each GPU")
    strategy: Literal["ddp", "fsdp", "deepspeed_stage_3"] = flag("ddp", "fsdp and deepspeed_stage_3 are the same")
    global_batch_size: Size = flag(128, "examples in a step, over all processes")
    micro_batch_size: Size = flag(2, "examples in one forward pass of one process, for gradient accumulation")
    valid_batch_size: Size = flag(4, "examples in one forward pass of validation")
    optimizer: Literal["adafactor", "adamw", "adamw_rms"] = flag(None, "by default adafactor; adamw with fsdp")
    lr: float = flag(None, "peak learning rate; by default 1e-3 for adafactor, 1e-4 for adamw, 2e-2 for adamw_rms")
    min_lr: Amount | None = flag(None, "let the learning rate fall on a cosine to this; by default it stays constant")
    weight_decay: float = flag(None, "weight decay of matrices; by default 0.01 for adamw, and else 0", "--l2")
    beta1: Fraction = flag(0.9, "AdamW's first beta")
    beta2: Fraction = flag(0.95, "AdamW's second beta")
    max_grad_norm: float = flag(1.0, "clip the gradient to this norm; 0 does not clip", "--gradient_clip_val")

    max_epochs: Amount = flag(1.0, "length of the run, where --max_steps is not given")
    monitor: Literal["avg_train_loss", "valid_loss", "valid_accuracy", "exact_match"] = flag(None, "what picks best/")
    mode: Literal["min", "max"] = flag(None, "which way --monitor improves; by default min for a loss, and else max")
    patience: Count = flag(0, "stop when --monitor has not improved for this many epochs; 0 never does")
    save_top_k: Annotated[int, -1, 2**25] = flag(0, "keep the weights of this many best epochs; -1 keeps every epoch's")
    check_val_every_n_epoch: Size | None = flag(None, "epochs between evaluations; 1 if epochs are ranked by them")
    show_training_ex: Count = flag(0, "print a source, its target and the prediction every this many steps")
    log_steps: int = flag(10, "steps between rows of training metrics", "--log_every_n_steps")

    NOT_RESTORED = (*common.Flags.NOT_RESTORED, "gpus", "num_workers")


# ---------------------------------------------------------------- The method


def span_counts(length: int, rate: float, mean_span: float) -> tuple[int, int]:
    """How many of a window's tokens are masked, and in how many spans."""
    masked = min(max(round(length * rate), 1), length - 1)  # mask at least one token, and keep at least one
    spans = min(max(round(masked / mean_span), 1), length - masked)  # a kept token stands before every span
    return masked, spans


def corrupt_spans(
    tokens: Any, rate: float, mean_span: float, sentinels: Sequence[int], eos: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Mask random spans of two or more `tokens`. With sentinels X and Y:

    tokens  Thank you for inviting me to your party last week
    source  Thank you X me to your party Y </s>
    target  X for inviting Y last week </s>

    The first token is never masked and the last always is, so pack short rows into full windows first.
    """
    tokens = np.asarray(tokens)
    masked, spans = span_counts(len(tokens), rate, mean_span)
    if spans > len(sentinels):
        raise ValueError(f"{len(tokens)} tokens need {spans} sentinels, and there are {len(sentinels)}")

    def random_lengths(total: int) -> np.ndarray:  # `spans` of them, none zero; every such split is equally likely
        cuts = np.sort(rng.choice(total - 1, spans - 1, replace=False)) + 1
        return np.diff(cuts, prepend=0, append=total)

    kept_lengths = random_lengths(len(tokens) - masked)
    masked_lengths = random_lengths(masked)
    source, target, start = [], [], 0
    for span in range(spans):  # kept and masked runs take turns; as in T5, the first is kept and the last masked
        gap = start + kept_lengths[span]
        end = gap + masked_lengths[span]
        source += [*tokens[start:gap].tolist(), sentinels[span]]
        target += [sentinels[span], *tokens[gap:end].tolist()]
        start = end
    return np.array([*source, eos]), np.array([*target, eos])


def window_length(source_length: int, target_length: int, rate: float, mean_span: float) -> int:
    """The longest window whose source and target fit: 568 tokens for a source of 512, at rate 0.15 and span 3."""

    def fits(length: int) -> bool:
        masked, spans = span_counts(length, rate, mean_span)
        added = spans + 1  # each side gets a sentinel for every span, and the end-of-sequence token
        return length - masked + added <= source_length and masked + added <= target_length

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

Pair = tuple[np.ndarray, np.ndarray]  # the ids of a source and of its target


def make_pair(corpus: "Corpus", index: int, seed: Sequence[int] = ()) -> Pair:
    """A supervised row as it is, or a window of text with its spans masked."""
    cfg, example = corpus.cfg, corpus[index]
    source_length, tokens = example[0], example[1:]  # a window of text has no source yet, so its length is 0
    if source_length:
        return tokens[:source_length], tokens[source_length:]
    rng = np.random.default_rng([*seed, index, 1])
    if cfg.training_objective == "prefix_lm":
        return split_prefix(tokens, cfg.source_max_token_len, cfg.target_max_token_len, corpus.eos, rng)
    return corrupt_spans(tokens, cfg.corruption_rate, cfg.mean_span_length, corpus.sentinels, corpus.eos, rng)


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """From fp32 logits (N, V) to the loss of each target (N,). To change the loss, edit this: every path calls it."""
    return F.cross_entropy(logits, targets, reduction="none")


class Batch(NamedTuple):
    source: Tensor  # (B, S)
    source_mask: Tensor | None  # (B, S); None where nothing is padded
    target: Tensor  # (B, T)
    weights: Tensor  # (B, T): 1, or 0 on padding and on a dummy row, which gives a rank as many micro-batches as others
    global_count: int  # target tokens in all micro-batches of all ranks


class Seq2SeqLoss(nn.Module):
    """T5 and its loss as one module, since a sharded output layer is whole only inside `forward`."""

    def __init__(self, t5: Any, world: World) -> None:
        super().__init__()
        self.t5, self.world = t5, world
        # It calls `token_losses` on a few rows of logits at a time, which saves memory.
        self.tiled = common.TiledLoss(token_losses, world.dtype, compile=False)

    def forward(self, batch: Batch) -> Any:
        """In training, the summed loss. In evaluation, the loss of each target (N,) and its likeliest token (N,)."""
        t5, config = self.t5, self.t5.config
        # The decoder predicts each target token from those before it, so its input is the target, shifted right.
        shifted = F.pad(batch.target[:, :-1], (1, 0), value=config.decoder_start_token_id)
        with self.world.autocast():
            encoded = t5.encoder(batch.source, batch.source_mask).last_hidden_state  # (B, S, D)
            hidden = t5.decoder(
                shifted, encoder_hidden_states=encoded, encoder_attention_mask=batch.source_mask, use_cache=False
            ).last_hidden_state  # (B, T, D)
        if shares_head(config):
            hidden = hidden * config.d_model**-0.5
        hidden, targets = hidden.flatten(0, 1), batch.target.flatten()
        if self.training:
            return self.tiled(hidden, t5.lm_head.weight, targets, batch.weights.flatten())
        return self.tiled.scores(hidden, t5.lm_head.weight, targets)


def shares_head(config: Any) -> bool:
    """Whether the output layer is the embedding table, with its input scaled down. Only the first T5 is built so."""
    # tie_word_embeddings cannot tell, since transformers 5 sets it on every T5. mT5 never scales, and has no such flag.
    return getattr(config, "scale_decoder_outputs", False)


def batch_backward(wrapped: Any, batches: list[Batch], world: World) -> Tensor:
    """Put the gradient of the global batch's mean loss in `.grad`. Returns this rank's part of that loss."""
    wrapped.zero_grad(set_to_none=False)
    is_sharded, count = isinstance(wrapped, FSDPModule), batches[0].global_count
    # We need the sum over ranks. The DDP of `common.replicate` sums, unlike stock DDP, but FSDP averages.
    scale = (world.size if is_sharded else 1) / count
    total = torch.zeros((), device=world.device)
    for batch in batches:
        # DDP sums over ranks in the last micro-batch. FSDP does in each, or every rank would hold the whole gradient.
        with nullcontext() if is_sharded or batch is batches[-1] else wrapped.no_sync():
            loss = wrapped(batch)
            (loss * scale).backward()
        total += loss.detach()
    return total / count


# ---------------------------------------------------------------- Training


def main() -> None:
    cfg = stored_flags.restore(common.parse_flags(Config, __doc__))
    check_flags(cfg)
    stored_flags.remember(cfg)  # in run.json, from which --resume restores them
    if (cfg.gpus or 1) > 1 and "RANK" not in os.environ:
        launch(cfg.gpus or 1)  # starts this script once for each rank, and waits for those
    # The data comes first, so that no rank times out while another prepares it.
    source = open_source(cfg)
    # `valid[""]` is all validation data, and other keys name its parts. A run that only exports may have no `train`.
    train, valid = load_splits(cfg, source)
    steps = math.ceil(cfg.max_epochs * len(train) / cfg.global_batch_size) if cfg.max_steps is None else cfg.max_steps

    world, stop = common.join_ranks(cfg.precision), common.StopFlag()
    fixed = ("optimizer", "training_objective", "source_max_token_len", "corruption_rate", "mean_span_length")
    checkpoints = Checkpoints(cfg, fixed, train_data=train and train.digest)
    metric = pick_metric(cfg, valid.get(""))
    exports = Exports(cfg.output_dir, metric, checkpoints.progress)
    ranking = restored_ranking(metric, checkpoints.progress)  # each epoch's score, for --patience and --save_top_k
    epoch_losses = checkpoints.progress.setdefault("epoch_losses", [])  # of this epoch; checkpoints hold `progress`

    model = build_model(cfg, source, world)
    wrapped = wrap(model, cfg, world)  # Seq2SeqLoss, inside DDP or FSDP
    parameters = list(model.parameters())
    optimizer = build_optimizer(parameters, cfg)
    scaler = torch.amp.GradScaler(enabled=False)  # never on: T5 overflows in fp16, so that is refused
    checkpoints.attach(model, [optimizer], scaler)  # on a resume, this loads them

    def draw(step: int) -> list[Pair]:
        """The global batch. The epoch is in the seed, so each epoch masks other spans."""
        drawn = common.global_batch(cfg, step, train.sizes)
        return [make_pair(train, index, (cfg.seed, epoch)) for epoch, index in drawn]

    start = checkpoints.step
    last = start if is_out_of_patience(ranking, cfg.patience) else max(start, steps)  # the step that ends the run
    log = Log(cfg, world, start, steps, train)
    say_disk_needed(model, steps, train, cfg)
    min_lr = cfg.lr if cfg.min_lr is None else cfg.min_lr
    if valid and (start == 0 or steps == 0):
        log.evaluation(start, evaluate(wrapped, valid, world))
    batches = collate(draw(start + 1), cfg.micro_batch_size, world) if start < last else []
    for step in range(start + 1, last + 1):
        common.seed_step(cfg.seed, step, world.rank)
        loss = batch_backward(wrapped, batches, world)
        dist.all_reduce(loss)
        batches = collate(draw(step + 1), cfg.micro_batch_size, world)  # the host first waits for the device at .item()

        grad_norm = common.whole(nn.utils.clip_grad_norm_(parameters, cfg.max_grad_norm or math.inf)).item()
        common.require_finite(step, grad_norm, scaler)
        lr = common.learning_rate(step, steps, cfg.warmup, peak=cfg.lr, floor=min_lr)
        for group in optimizer.param_groups:
            group["lr"] = lr
        if cfg.optimizer == "adamw_rms":
            scale_lr_by_rms(optimizer.param_groups)
        optimizer.step()

        epoch_losses.append(loss.item())
        log.train(step, loss=epoch_losses[-1], grad_norm=grad_norm, lr=lr)
        if cfg.show_training_ex and step % cfg.show_training_ex == 0:
            show_example(wrapped, draw(step)[0], source.tokenizer, world)
        epoch = step * cfg.global_batch_size // len(train)
        epoch_ended = epoch > (step - 1) * cfg.global_batch_size // len(train)
        scores = {"epoch": epoch, "avg_train_loss": float(np.mean(epoch_losses))} if epoch_ended else {}
        is_due = common.due(step, cfg.eval_steps, steps)
        if valid and (is_due or (epoch_ended and needs_validation(epoch, ranking, metric, cfg))):
            scores |= evaluate(wrapped, valid, world)
        if scores:
            log.evaluation(step, scores)
        if (valid or cfg.monitor) and metric.name in scores and exports.is_best(scores[metric.name]):
            export(model, source, exports, "best", step)
        if epoch_ended:
            epoch_losses.clear()
            if metric.name in scores:
                ranking[epoch] = scores[metric.name] * (1 if metric.mode == "min" else -1)  # the lowest is best
            if cfg.save_top_k == -1 or epoch in best_first(ranking)[: cfg.save_top_k]:
                export(model, source, exports, f"epochs/epoch_{epoch:04d}", step)
                remove_outranked(ranking, cfg)
            if is_out_of_patience(ranking, cfg.patience):
                say(f"stopping early: {metric.name} has not improved since epoch {best_first(ranking)[0]}")
                last = step
                checkpoints.save(step)
                break
        if step < steps and stop.on_any_rank(world):
            checkpoints.save(step, stopping=True)
            return log.close()
        if common.due(step, cfg.save_steps, steps):
            checkpoints.save(step)
    export(model, source, exports, "final", last)
    log.finish(exports)
    stop.restore_handlers()


# ======================================================================================================================
# You may stop reading here. The rest is support: file formats, the model's set-up, evaluation, export and launching.
# ======================================================================================================================

# ---------------------------------------------------------------- Tokens

Encoder = Callable[[list[str]], list[list[int]]]  # from texts to their ids
SENTINEL = r"<extra_id_\d+>"


def plain_encoder(tokenizer: Any) -> Encoder:
    """Encodes a literal </s> or <extra_id_0> as the text that it is.

    It is not enough to stop matching special tokens: T5's vocabulary holds them as ordinary pieces too.
    """
    if not tokenizer.is_fast:
        return lambda texts: tokenizer(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    names = [re.escape(name) for name in (tokenizer.pad_token, tokenizer.eos_token, tokenizer.unk_token) if name]
    special = re.compile(f"▁?({'|'.join([*names, SENTINEL])})")
    spec = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    pieces = spec["model"]["vocab"] if spec["model"]["type"] == "Unigram" else []
    for token in spec["added_tokens"]:
        if special.fullmatch(token["content"]):
            token["special"] = True
            if pieces:  # it is renamed with its piece, or the ids of later tokens would shift
                token["content"] = f"\0{token['id']}"
    for index, piece in enumerate(pieces):
        if special.fullmatch(piece[0]):
            piece[0] = f"\0{index}"
        elif re.fullmatch("<0x[0-9A-F]{2}>", piece[0]):
            # SentencePiece spells an unknown character in these bytes, and transformers 5 turns that off.
            spec["model"]["byte_fallback"] = True
            piece[1] = -1000.0  # so that a literal <0x41> is not taken for the byte
    backend = tokenizer.backend_tokenizer.from_str(json.dumps(spec))
    backend.encode_special_tokens = True
    return lambda texts: [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]


def sentinel_ids(tokenizer: Any) -> dict[str, int]:
    """By name. mT5 has them inside its vocabulary, with a leading ▁, and those win."""
    if isinstance(tokenizer, ByT5Tokenizer):  # it was pre-trained with its last bytes as sentinels
        return {f"<extra_id_{index}>": 258 - index for index in range(256)}
    found = [(name, index) for name, index in tokenizer.get_vocab().items() if re.search(SENTINEL, name)]
    return {name.lstrip("▁"): index for name, index in sorted(found)}


def supervised_encoder(tokenizer: Any) -> Encoder:
    """As `plain_encoder`, but <extra_id_0> and its kin are sentinels."""
    plain, sentinels = plain_encoder(tokenizer), sentinel_ids(tokenizer)

    def encode(text: str) -> Iterator[int]:
        parts = re.split(f"({SENTINEL})", text)
        for part, ids in zip(parts, plain(parts), strict=True):
            yield from [sentinels[part]] if part in sentinels else ids

    return lambda texts: [list(encode(text)) for text in texts]


def window_sentinels(tokenizer: Any, window: int, cfg: Config) -> list[int]:
    """As many as a full window needs."""
    sentinels, (_, spans) = sentinel_ids(tokenizer), span_counts(window, cfg.corruption_rate, cfg.mean_span_length)
    names = [f"<extra_id_{index}>" for index in range(spans)]
    require(
        spans <= cfg.max_extra_id and sentinels.keys() >= set(names),
        f"a window of {window:,} tokens needs {spans} sentinels, but --max_extra_id is {cfg.max_extra_id} and the "
        f"tokenizer has {len(sentinels)}; lower --source_max_token_len or raise --mean_span_length",
    )
    return [sentinels[name] for name in names]


# ---------------------------------------------------------------- Data

Record = tuple[str, str]  # a source and its target, or a document and ""
ROLES = {"text": "text", "source": "source", "target": "target"}  # each is found under its own name


def documents(path: Path, supervised: re.Pattern[str], cfg: Config) -> Iterator[str]:
    """The lines of a text file, or its paragraphs. A supervised line always stands alone."""
    paragraph = ""
    for where, line in readers.read_lines(path, cfg.encoding):
        line = line.strip()
        if cfg.paragraphs and line and not supervised.fullmatch(line):
            paragraph += f" {line}"
            require(len(paragraph) < readers.MAX_LINE, f"{where}: the paragraph is too long; split it by blank lines")
        else:
            yield from (paragraph.lstrip(), line)
            paragraph = ""
    yield paragraph.lstrip()


def row_record(row: Row) -> Record:
    """Many corpora use `source` for where a text came from, so it is a target that makes a row supervised."""
    named = {role for role, value in row.columns.entries if value in row.sources(role)}  # by --fields
    if named != {"text"} and (answers := row.items("target", required=False)):
        cure = "fill it, name its column with --fields source=COLUMN, or read a document with --fields text=COLUMN"
        source = row.sources("source") and row.text("source").strip()
        require(source, f"{row.where}: the row has a target and no source; {cure}")
        if target := row.checked("target", answers[0]).strip():  # of several right answers, the first
            return str(source), target
    is_document = "text" in named if named else row.sources("text") or not row.sources("target")
    cure = "for pairs give --fields source=COLUMN target=COLUMN, or for plain text --fields text=COLUMN"
    require(row.sources("text") or not is_document, f"{row.where}: has the columns {list(row.cells)[:10]}; {cure}")
    text = row.text("text").strip() if is_document else ""
    row.columns.skipped += not text
    return text, ""


def records(files: list[Path], columns: Columns, cfg: Config) -> Iterator[Record]:
    """A long supervised row is cut short. A document comes in parts, and ("", "") marks its end."""
    question, answer = (re.sub("[:：]", "[:：]", re.escape(m)) for m in (cfg.question_marker, cfg.answer_marker))
    supervised = re.compile(rf"({question}.*){answer}\s*(\S.*)", re.DOTALL)
    for path in files:
        lines = ((text, "") for text in documents(path, supervised, cfg))
        for text, target in map(row_record, columns.rows(path)) if readers.holds_rows(path, cfg.encoding) else lines:
            if not target and (match := supervised.fullmatch(text)):
                text, target = match[1].rstrip(), match[2]
            if target:
                yield next(cache.text_parts(text)), next(cache.text_parts(target))
            elif text:
                yield from ((part, "") for part in (*cache.text_parts(text), ""))


def pack(texts: Iterator[Record], source: models.Source, window: int, cfg: Config, counts: Any) -> Iterator[list[int]]:
    """Yield an example for each supervised row, and for each full window of the documents' tokens.

    An example is the length of its source, the source and the target. A window has no source yet, so it is [0, *text].
    """
    tokenizer = source.tokenizer
    encode_documents, encode_row = plain_encoder(tokenizer), supervised_encoder(tokenizer)
    eos = tokenizer.eos_token_id
    unk: Any = models.unknown_id(tokenizer)  # None where nothing is out of vocabulary
    S, T = cfg.source_max_token_len - 1, cfg.target_max_token_len - 1  # less the end-of-sequence token
    stream: list[int] = []
    for group in cache.text_batches(texts):
        encoded = iter(encode_documents([text for text, answer in group if not answer]))
        for text, answer in group:
            ids, target = encode_row([text, answer]) if answer else (next(encoded), [])
            source.require_embedded(both := ids + target)
            counts.update(tokens=len(both), unknown=both.count(unk))
            if answer:
                counts.update(supervised=1, cut_sources=len(ids) > S, cut_targets=len(target) > T)
                counts.update(target_tokens=len(target), target_unknown=target.count(unk))
                yield [len(ids[:S]) + 1, *ids[:S], eos, *target[:T], eos]
            else:
                stream += ids if text else [eos]
                while len(stream) >= window:
                    yield [0, *stream[:window]]
                    del stream[:window]
    if len(stream) > 1:  # the tail, unless it is only the last end-of-sequence
        yield [0, *stream]


class Corpus(cache.Cache):
    """The examples of `pack`, and what `make_pair` needs for them."""

    def __init__(self, split: splits.Split, source: models.Source, cfg: Config) -> None:
        tokenizer, limits = source.tokenizer, (cfg.source_max_token_len, cfg.target_max_token_len)
        self.cfg, self.eos, self.unk = cfg, tokenizer.eos_token_id, models.unknown_id(tokenizer)
        window = max(limits)
        if cfg.training_objective == "span_corruption":
            window = window_length(*limits, cfg.corruption_rate, cfg.mean_span_length)
            self.sentinels = window_sentinels(tokenizer, window, cfg)
        counts, columns = Counter[str](), Columns(cfg.fields, cfg.encoding, ROLES)
        key = models.tokenizer_key(tokenizer), window, limits, cfg.question_marker, cfg.answer_marker, cfg.paragraphs
        examples = (pack(records(files, columns, cfg), source, window, cfg, counts) for files in split.sources)
        super().__init__(cfg.cache_dir, split, key, np.int32, examples, columns, counts)
        counts = self.counts  # an earlier run may have done the counting
        require(counts["tokens"], f"{split.flag}: {split.files[0]} holds no text, and no row with a target")
        unknown = counts["unknown"] / counts["tokens"]
        in_targets = counts["target_unknown"] / max(1, counts["target_tokens"])
        require(
            cfg.is_resuming or split.is_part or max(unknown, in_targets) <= cfg.max_unk_share,
            f"{split.flag}: {unknown:.1%} of tokens are out of vocabulary (<unk>), and {in_targets:.1%} in targets; "
            "use a model for this language, or raise --max_unk_share",
        )
        facts, rows = f"{counts['tokens']:,} tokens, {unknown:.2%} out of vocabulary", counts["supervised"]
        if len(self) > rows:
            facts += f"; plain text for {len(self) - rows:,} sequences of up to {window} tokens"
        if rows:
            cut = f"{counts['cut_sources']:,} sources and {counts['cut_targets']:,} targets are truncated"
            facts += f"; {rows:,} rows with a source and a target, of which {cut}"
        inputs, target = (tokenizer.decode(ids[:32]) for ids in make_pair(self, 0))
        self.report(facts, f"source {inputs!r}, target {target!r}")
        self.thin_out()

    def is_supervised(self) -> np.ndarray:
        """For each example."""
        return self.values[self.offsets[:-1]] > 0


def load_splits(cfg: Config, source: models.Source) -> tuple[Any, dict[str, Corpus]]:
    if cfg.num_workers is not None:
        os.environ["RAYON_NUM_THREADS"] = str(max(1, cfg.num_workers))  # the tokenizers library's pool
    train, valid = splits.find(cfg, sample.prose(), (".txt",), trains=not cfg.only_exports)
    return train and Corpus(train, source, cfg), {name: Corpus(valid[name], source, cfg) for name in valid}


def collate(pairs: list[Pair], size: int, world: World) -> list[Batch]:
    """This rank's micro-batches of a global batch. Sorting puts short rows together, so that little is padded."""

    def padded(rows: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
        """The ids, on the device, and where they are no padding. That is masked, so any id will do for it."""
        ids = pad_sequence([torch.tensor(row, dtype=torch.int64) for row in rows], batch_first=True, padding_value=-1)
        return common.to_device(ids.clamp(min=0), world.device), ids >= 0

    batches, count = [], sum(len(target) for _, target in pairs)
    for rows, weights in common.micro_batches(sorted(pairs, key=lambda p: (len(p[1]), len(p[0]))), size, world):
        (source, source_mask), (target, target_mask) = map(padded, zip(*rows, strict=True))
        mask = None if source_mask.all() else common.to_device(source_mask, world.device)
        weights = weights[:, None] * common.to_device(target_mask, world.device)
        batches.append(Batch(source, mask, target, weights, count))
    return batches


# ---------------------------------------------------------------- The model


def open_source(cfg: Config) -> models.Source:
    """The model's config and tokenizer."""
    source = models.Source(cfg)
    family = source.config.model_type
    require(family in ("t5", "mt5"), f"--model_name_or_path must be a T5 or mT5, not {family}")
    require(cfg.model_type in (None, family), f"--model_type must be {family} for this model")
    tokenizer = source.load_tokenizer()
    require(tokenizer.eos_token and tokenizer.pad_token, "the tokenizer needs an eos_token and a pad_token; set them")
    return source


def special_ids(config: Any, tokenizer: Any) -> Json:
    """The decoder starts from padding, unless a config that agrees with the tokenizer names another special token."""
    pad, start = tokenizer.pad_token_id, getattr(config, "decoder_start_token_id", None)
    agrees = config.pad_token_id == pad and start in tokenizer.all_special_ids
    return {"pad_token_id": pad, "decoder_start_token_id": start if agrees else pad}


def build_model(cfg: Config, source: models.Source, world: World) -> Any:
    """Still on the host, since a model that is to be sharded may not fit the device."""
    config, ids = source.config, special_ids(source.config, source.tokenizer)
    config.update(ids)
    kernels.pick_attention(config, world, cfg.from_scratch)
    t5 = source.load_model(AutoModelForSeq2SeqLM)
    if cfg.from_scratch and not shares_head(config):
        t5.lm_head.weight = nn.Parameter(torch.randn_like(t5.lm_head.weight) * config.d_model**-0.5)
    # transformers 5 would export every T5 as tied, and 4 would then replace a separate head by the embedding.
    is_tied = shares_head(config) and t5.lm_head.weight is t5.shared.weight
    source.own_settings |= ids | {"tie_word_embeddings": is_tied}
    source.generation_config.update(**ids)
    with source.trial(t5):
        tokens = torch.zeros(1, min(64, cfg.source_max_token_len), dtype=torch.int64)
        t5(tokens, decoder_input_ids=tokens)
    return t5


def use_fast_layers(t5: Any, cfg: Config, world: World) -> None:
    """The same function in fewer kernels."""

    def lay_out_bias(_: nn.Module, __: Any, bias: Tensor) -> Tensor:
        """Every layer adds this (S, S, heads) bias to its scores, so store it as they are: by head, in their type."""
        return bias.to(world.dtype).movedim(2, 0).contiguous().movedim(0, 2)

    for name, layer in list(t5.named_modules()):
        if name.endswith("relative_attention_bias"):
            layer.register_forward_hook(lay_out_bias)
        if name.endswith("layer_norm") and cfg.strategy == "ddp":  # sharded, its weight and input differ in precision
            fused = nn.RMSNorm(t5.config.d_model, t5.config.layer_norm_epsilon)  # on a GPU one kernel, not six
            fused.weight = layer.weight
            t5.set_submodule(name, fused)


def wrap(t5: Any, cfg: Config, world: World) -> Any:
    """The model with its loss, compiled if that is asked for, and replicated or sharded."""
    use_fast_layers(t5, cfg, world)
    if cfg.compile:
        kernels.compile_blocks(t5, dynamic=True)
    module = Seq2SeqLoss(t5, world)
    if cfg.strategy != "ddp":
        return common.shard(module, kernels.blocks_of(t5), world, cast_inputs=False)
    wrapped = common.replicate(module.to(world.device), world)
    if world.device.type == "cpu" and t5.lm_head.weight is not t5.shared.weight:
        # A micro-batch adds to its own tokens' rows alone; filling mT5's table for each takes a tenth of a CPU's step.
        # DDP has already taken the table for a dense one, so it gets a dense gradient to add to.
        for table in (t5.encoder.embed_tokens, t5.decoder.embed_tokens):
            table.sparse, table.weight.grad = True, torch.zeros_like(table.weight)
    return wrapped


class Adafactor(torch.optim.Optimizer):
    """The steps and state of transformers.Adafactor at a given learning rate.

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
        blocks = gradient.split(2048) if gradient.is_cpu else [gradient]  # a CPU squares small blocks faster
        column_sums = torch.stack([block.square().sum(dim=0) for block in blocks]).sum(dim=0)
        columns = moving("exp_avg_sq_col", column_sums / len(gradient))
        rows = moving("exp_avg_sq_row", gradient.norm(dim=1).square() / len(columns))
        return gradient.mul_((rows / rows.mean()).rsqrt()[:, None]).mul_(columns.rsqrt())


def build_optimizer(parameters: list[Tensor], cfg: Config) -> torch.optim.Optimizer:
    groups = common.decay_groups(parameters, cfg.weight_decay)
    if cfg.optimizer == "adafactor":  # not torch's, whose steps scale with the size of the parameter
        return Adafactor(groups, {"lr": cfg.lr})
    if cfg.optimizer == "adamw_rms":  # each tensor has a learning rate of its own
        groups = [group | {"params": [parameter]} for group in groups for parameter in group["params"]]
    return torch.optim.AdamW(groups, betas=(cfg.beta1, cfg.beta2), fused=True)


@torch.no_grad()
def scale_lr_by_rms(groups: list[Json]) -> None:
    """nanoT5's finding: T5's tensors differ so in size that Adam suits it only with steps in proportion to each."""
    norms = common.whole(torch.stack([group["params"][0].norm() for group in groups])).tolist()
    for group, norm in zip(groups, norms, strict=True):
        group["lr"] *= max(1e-3, norm / math.sqrt(group["params"][0].numel()))


# ---------------------------------------------------------------- Evaluation and export


def _sums(wrapped: nn.Module, valid: Corpus, chosen: np.ndarray, world: World) -> list[float]:
    """Over the `chosen` examples: the loss, the right tokens and all tokens, and the rows that are wholly right."""
    totals, size = torch.zeros(4, dtype=torch.float64, device=world.device), valid.cfg.valid_batch_size
    for indices in common.batched(np.flatnonzero(chosen).tolist(), 16 * size * world.size):
        for batch in collate([make_pair(valid, index) for index in indices], size, world):
            target, weights = batch.target, batch.weights
            losses, likeliest = (scores.view_as(target) for scores in wrapped(batch))
            hits = (likeliest == target) * weights
            # If each token is the likeliest after the true ones before it, greedy decoding generates just this target.
            matches = (hits * (target != valid.unk) == weights).all(dim=1) * weights[:, 0]
            totals += torch.stack([part.sum() for part in (losses * weights, hits, weights, matches)])
    dist.all_reduce(totals)
    return totals.tolist()


def validation_scores(wrapped: nn.Module, valid: Corpus, world: World) -> Json:
    """The masks depend on the example alone, so that all evaluations of all runs compare."""
    is_supervised = valid.is_supervised()
    span_loss, span_hits, span_tokens, _ = _sums(wrapped, valid, ~is_supervised, world)
    row_loss, row_hits, row_tokens, matches = _sums(wrapped, valid, is_supervised, world)
    tokens = span_tokens + row_tokens
    scores = {"valid_loss": (span_loss + row_loss) / tokens, "valid_accuracy": (span_hits + row_hits) / tokens}
    if span_tokens and row_tokens:
        scores |= {"span_loss": span_loss / span_tokens, "supervised_loss": row_loss / row_tokens}
    if row_tokens:
        scores["exact_match"] = matches / int(is_supervised.sum())
    return scores


def evaluate(wrapped: nn.Module, valid: dict[str, Corpus], world: World) -> Json:
    with common.evaluating(wrapped):
        return splits.named({name: validation_scores(wrapped, valid[name], world) for name in valid})


def show_example(wrapped: nn.Module, pair: Pair, tokenizer: Any, world: World) -> None:
    """The prediction is of each target token from the true ones before it."""
    with common.evaluating(wrapped):
        _, likeliest = wrapped(*collate([pair], 1, world))
    prediction = likeliest[likeliest < len(tokenizer)]
    for name, ids in (("source", pair[0]), ("target", pair[1]), ("prediction", prediction)):
        say(f"{name:>10}: {tokenizer.decode(ids)!r}")


def export(t5: Any, source: models.Source, exports: Exports, name: str, step: int) -> None:
    weights = gathered(distinct_weights(t5))  # all ranks take part in this

    @common.on_rank_zero
    def write() -> None:
        if not shares_head(t5.config) and "lm_head.weight" not in weights:  # the source's head equalled its embedding
            weights["lm_head.weight"] = weights["shared.weight"].clone()
        with exports.writing(name, step) as folder:
            source.export(t5, folder, weights)

    write()


def remove_outranked(ranking: dict[int, float], cfg: Config) -> None:
    if cfg.save_top_k > 0 and dist.get_rank() == 0:
        for epoch in best_first(ranking)[cfg.save_top_k :]:
            disk.remove(Path(cfg.output_dir, f"epochs/epoch_{epoch:04d}"))


def say_disk_needed(t5: Any, steps: int, train: Corpus, cfg: Config) -> None:
    if steps and cfg.save_top_k == -1:
        gigabytes = min(steps, steps * cfg.global_batch_size // len(train)) * 4 * t5.num_parameters() / 1e9
        say(f"--save_top_k -1 keeps every epoch's weights, which take up to {gigabytes:,.3g} GB of disk")


def pick_metric(cfg: Config, valid: Corpus | None) -> Metric:
    name = cfg.monitor or ("valid_loss" if valid else "avg_train_loss")
    can_match = name != "exact_match" or not valid or valid.is_supervised().any()
    require(can_match, "--monitor exact_match needs supervised rows among the validation examples")
    mode = cfg.mode or ("min" if name.endswith("loss") else "max")
    return Metric(name, mode, valid.digest if valid and name != "avg_train_loss" else None)


def restored_ranking(metric: Metric, progress: Json) -> dict[int, float]:
    """Each epoch's score, signed so that the lowest is best. Those by another metric do not compare, and are let be."""
    if progress.get("epoch_metric") != list(metric):
        progress |= {"epoch_metric": list(metric), "epoch_scores": {}}
    return progress["epoch_scores"]


def best_first(ranking: dict[int, float]) -> list[int]:
    return sorted(ranking, key=ranking.__getitem__)


def needs_validation(epoch: int, ranking: dict[int, float], metric: Metric, cfg: Config) -> bool:
    """At the end of an epoch: if that is asked for, if validation ranks the epochs, or if this one may be the last."""
    every = cfg.check_val_every_n_epoch
    if metric.data:
        return epoch % every == 0 if every else cfg.patience > 0 or cfg.save_top_k > 0
    return bool(every and epoch % every == 0) or is_out_of_patience(ranking | {epoch: math.inf}, cfg.patience)


def is_out_of_patience(ranking: dict[int, float], patience: int) -> bool:
    best = min(ranking, key=ranking.__getitem__, default=0)
    return 0 < patience <= sum(epoch > best for epoch in ranking)


# ---------------------------------------------------------------- Flags and launching


def check_flags(cfg: Config) -> None:
    """Refuse what cannot work, and fill in the defaults that depend on other flags and that a resume keeps."""
    require(cfg.question_marker and cfg.answer_marker, "--question_marker and --answer_marker cannot be empty")
    require(cfg.precision != "fp16", "--precision fp16: T5's activations overflow its range; use bf16 or fp32")
    local_ranks = int(os.getenv("LOCAL_WORLD_SIZE", cfg.gpus or 1))
    require(not cfg.gpus or cfg.gpus == local_ranks, f"--gpus is {cfg.gpus}, but this node runs {local_ranks} ranks")
    validates = cfg.valid_data or not cfg.train_data  # the built-in sample has a validation split
    can_monitor = validates or cfg.monitor in (None, "avg_train_loss") or cfg.max_steps == 0
    require(can_monitor, f"--monitor {cfg.monitor} needs --valid_data")

    if cfg.data_dir:  # a restored path is absolute, and so stays as it is
        require(cfg.train_data, "--data_dir needs --train_data; to read all of it, give '.'")
        folder = Path(cfg.data_dir).expanduser().absolute()
        cfg.train_data = [str(folder / path) for path in cfg.train_data]
        cfg.valid_data = [str(folder / path) for path in cfg.valid_data]

    cfg.optimizer = cfg.optimizer or ("adafactor" if cfg.strategy == "ddp" else "adamw")
    cure = "use --strategy ddp, or begin a new run with adamw (from an earlier run's final/, if there is one)"
    require(cfg.strategy == "ddp" or cfg.optimizer != "adafactor", f"--optimizer adafactor cannot be sharded; {cure}")
    lr, decay = {"adafactor": (1e-3, 0.0), "adamw": (1e-4, 0.01), "adamw_rms": (2e-2, 0.0)}[cfg.optimizer]
    cfg.lr = lr if cfg.lr is None else cfg.lr
    cfg.weight_decay = decay if cfg.weight_decay is None else cfg.weight_decay


def launch(ranks: int) -> NoReturn:
    """Run this command line as `ranks` processes, pass a stop on, and leave with the first failure's status.

    torch.distributed.run would fail after a clean stop too, and turn a refusal into status 1 and a traceback.
    """
    if common.pick_device().type == "cpu":
        say(f"notice: there is no GPU; --gpus starts {ranks} CPU ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    env = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // ranks)), **os.environ, **group}
    command, stop = [sys.executable, __file__, *sys.argv[1:]], common.StopFlag()
    children = [subprocess.Popen(command, env=env | {"RANK": str(n), "LOCAL_RANK": str(n)}) for n in range(ranks)]
    while None in (statuses := [child.poll() for child in children]) and not any(statuses):
        if stop.raised:
            stop.raised = False
            children[0].terminate()  # one rank tells the others
        time.sleep(0.01)
    for child in children:
        child.kill()
    status = next(filter(None, statuses), 0)
    sys.exit(status if status >= 0 else 128 - status)  # a shell reports death by signal n as 128 + n


if __name__ == "__main__":
    main()
