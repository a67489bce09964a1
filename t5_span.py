"""Train T5 or mT5 by span corruption, mixed with supervised rows, and sharded when the model is large.

Span corruption cuts spans out of a window of text. The source is what remains, with one sentinel token in each gap;
the target is each sentinel followed by what it hides. The lengths of both depend only on the window's, so the window
is sized to fill the source exactly, and packed text needs no padding.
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
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import Adafactor, AutoModelForSeq2SeqLM

import common
from common import World, flag, require


@dataclass
class Config(common.Flags):
    model_name_or_path: str = flag("t5-small", "a T5, T5 v1.1, Flan-T5 or mT5, by name or folder", "--model_name")
    model_type: Literal["t5", "mt5"] | None = flag(None, "checked against the model")
    output_dir: str = flag("out/t5_span", "where the run's files go", "--save_dir")
    data_dir: str = flag("", "folder in which --train_data and --valid_data are looked up")
    num_workers: int | None = flag(None, "most threads that tokenise; by default one a core")
    question_marker: str = flag("问题：", "a line that starts with this and holds --answer_marker is supervised")
    answer_marker: str = flag("答案：", "stands between a supervised line's source and its target")
    max_unk_share: float = flag(0.05, "refuse a corpus in which more than this share of the tokens is <unk>")

    training_objective: Literal["span_corruption", "prefix_lm"] = flag("span_corruption", "what plain text teaches")
    corruption_rate: float = flag(0.15, "share of a window's tokens that is hidden")
    mean_span_length: float = flag(3.0, "mean length of a hidden span")
    max_extra_id: int = flag(100, "most sentinels in a window")
    source_max_token_len: int = flag(512, "most tokens of a source")
    target_max_token_len: int = flag(512, "most tokens of a target")

    gpus: int | None = flag(None, "start this many ranks on this node")
    strategy: Literal["ddp", "fsdp", "deepspeed_stage_3"] = flag("ddp", "fsdp and deepspeed_stage_3 are the same")
    global_batch_size: int = flag(128, "examples in a step, over all ranks")
    micro_batch_size: int = flag(2, "examples in one pass of one rank")
    valid_batch_size: int = flag(4, "examples in one pass of validation")
    optimizer: Literal["adafactor", "adamw"] | None = flag(None, "by default adafactor, and adamw with fsdp")
    lr: float = flag(None, "fixed rate after warm-up; by default 1e-3 for adafactor and 1e-4 for adamw")
    weight_decay: float = flag(None, "decay of matrices; by default 0 for adafactor and 0.01 for adamw", "--l2")
    beta1: float = flag(0.9, "AdamW's first beta")
    beta2: float = flag(0.95, "AdamW's second beta")
    max_grad_norm: float = flag(1.0, "clip the gradient to this norm; 0 does not clip", "--gradient_clip_val")

    max_epochs: float = flag(1.0, "length of the run, where --max_steps is not given")
    monitor: Literal["avg_train_loss", "valid_loss", "valid_accuracy"] = flag(None, "ranks epochs, picks best/")
    mode: Literal["min", "max"] | None = flag(None, "which way --monitor improves; by default as its name suggests")
    patience: int = flag(0, "stop after this many judged epochs without improvement; 0 never does")
    save_top_k: int = flag(0, "keep the weights of this many best epochs; -1 keeps every epoch's")
    check_val_every_n_epoch: int | None = flag(None, "epochs between evaluations; 1 if epochs are judged by them")
    show_training_ex: int = flag(0, "print a source, its target and the prediction every this many steps")
    log_steps: int = flag(10, "steps between training rows", "--log_every_n_steps")

    def __post_init__(self) -> None:
        self.optimizer = self.optimizer or ("adafactor" if self.strategy == "ddp" else "adamw")
        lr, decay = (1e-3, 0.0) if self.optimizer == "adafactor" else (1e-4, 0.01)
        self.lr = lr if self.lr is None else self.lr
        self.weight_decay = decay if self.weight_decay is None else self.weight_decay
        self.train_data = [os.path.join(self.data_dir, path) for path in self.train_data]
        self.valid_data = [os.path.join(self.data_dir, path) for path in self.valid_data]
        super().__post_init__()
        self.at_least(-1, "save_top_k")
        self.at_least(0, "num_workers max_unk_share gpus beta1 beta2 max_epochs patience show_training_ex")
        self.at_least(1, "mean_span_length max_extra_id global_batch_size micro_batch_size valid_batch_size")
        self.at_least(1, "check_val_every_n_epoch")
        self.at_least(3, "source_max_token_len target_max_token_len")
        require(0 < self.corruption_rate < 1, "--corruption_rate must be above 0 and below 1")
        require(max(self.beta1, self.beta2) < 1, "--beta1 and --beta2 must be below 1")
        require(self.question_marker and self.answer_marker, "--question_marker and --answer_marker cannot be empty")
        require(self.train_data or not self.data_dir, "--data_dir needs --train_data; to read all of it, give '.'")
        require(self.precision != "fp16", "--precision fp16: T5's activations overflow its range; use bf16 or fp32")
        sharded_adafactor = self.strategy != "ddp" and self.optimizer == "adafactor"
        require(not sharded_adafactor, "--optimizer adafactor needs whole matrices; use adamw, or --strategy ddp")

        validates = self.valid_data or not self.train_data  # the built-in sample has a validation split
        self.monitor = self.monitor or ("valid_loss" if validates else "avg_train_loss")
        self.mode = self.mode or ("max" if self.monitor == "valid_accuracy" else "min")
        require(validates or self.monitor == "avg_train_loss", f"--monitor {self.monitor} needs --valid_data")
        if self.monitor != "avg_train_loss" and (self.patience or self.save_top_k > 0):
            self.check_val_every_n_epoch = self.check_val_every_n_epoch or 1


# ---------------------------------------------------------------- The method


def span_counts(length: int, rate: float, mean_span: float) -> tuple[int, int]:
    """How many of a window's tokens are hidden, and in how many spans."""
    hidden = min(max(round(length * rate), 1), length - 1)
    return hidden, min(max(round(hidden / mean_span), 1), length - hidden)


def corrupt_spans(
    tokens: np.ndarray, rate: float, mean_span: float, sentinels: Sequence[int], eos: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Hide random spans of two or more `tokens`. With sentinels X and Y:

    tokens  Thank you for inviting me to your party last week
    source  Thank you X me to your party Y </s>
    target  X for inviting Y last week </s>
    """
    hidden, spans = span_counts(len(tokens), rate, mean_span)

    def random_lengths(total: int) -> np.ndarray:  # `spans` of them, none zero; every such split is equally likely
        cuts = np.sort(rng.choice(total - 1, spans - 1, replace=False)) + 1
        return np.diff(cuts, prepend=0, append=total)

    lengths = np.column_stack([random_lengths(len(tokens) - hidden), random_lengths(hidden)]).ravel()
    runs = np.split(tokens, np.cumsum(lengths)[:-1])  # kept, hidden, kept, hidden, ...
    source, target = [], []
    for span in range(spans):
        source += [*runs[2 * span].tolist(), sentinels[span]]
        target += [sentinels[span], *runs[2 * span + 1].tolist()]
    return np.array([*source, eos]), np.array([*target, eos])


def window_length(source_length: int, target_length: int, rate: float, mean_span: float) -> int:
    """The longest window whose source and target fit: 568 tokens for a source of 512, at rate 0.15 and span 3."""
    length = 2
    while True:
        hidden, spans = span_counts(length + 1, rate, mean_span)
        if length + 1 - hidden + spans + 1 > source_length or hidden + spans + 1 > target_length:
            return length
        length += 1


def split_prefix(
    tokens: np.ndarray, source_length: int, target_length: int, eos: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The prefix language-model objective: cut anywhere that lets both parts fit, and predict the second."""
    cut = rng.integers(max(1, len(tokens) - target_length + 1), min(len(tokens), source_length))
    return np.append(tokens[:cut], eos), np.append(tokens[cut:], eos)


# ---------------------------------------------------------------- The loss of a batch


class Batch(NamedTuple):
    source: Tensor  # (B, S)
    source_mask: Tensor | None  # (B, S); None where nothing is padded
    target: Tensor  # (B, T)
    weights: Tensor  # (B, T): 0 on padding and on filler rows


class Seq2Seq(nn.Module):
    """T5 and its loss as one module, since a sharded output layer is whole only inside `forward`."""

    def __init__(self, t5: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.t5, self.dtype = t5, dtype

    def forward(self, batch: Batch) -> Any:
        """In training, the summed cross-entropy. In evaluation, that of each target, and its likeliest token."""
        t5, config = self.t5, self.t5.config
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
        rows = hidden.flatten(0, 1), t5.lm_head.weight, batch.target.flatten()
        if self.training:
            return common.HeadLoss.apply(*rows, batch.weights.flatten(), self.dtype)
        return common.head_scores(*rows, self.dtype)


def shares_head(config: Any) -> bool:
    """Only the first T5 reads out through its embedding, scaled. transformers 5 calls every T5 tied, so ask this."""
    return getattr(config, "scale_decoder_outputs", False)


def batch_backward(wrapped: Any, batches: list[Batch], count: int, world: World) -> Tensor:
    """Put the gradient of the mean over `count` targets in `.grad`. Returns this rank's part of that loss."""
    wrapped.zero_grad(set_to_none=False)
    part, sharded = torch.zeros((), device=world.device), isinstance(wrapped, FSDPModule)
    for batch in batches:
        # DDP sums over ranks in the last pass. FSDP averages, and in every pass, or each rank would hold all of it.
        with nullcontext() if batch is batches[-1] or sharded else wrapped.no_sync():
            loss = wrapped(batch) / count
            (loss * world.size if sharded else loss).backward()
        part += loss.detach()
    return part


# ---------------------------------------------------------------- Data


def plain_encoder(tokenizer: Any) -> Callable[[list[str]], list[list[int]]]:
    """Encodes a literal </s> or <extra_id_0> as the text that it is.

    It is not enough to stop matching special tokens: T5's vocabulary holds them as ordinary pieces too.
    """
    if not tokenizer.is_fast:
        return lambda texts: tokenizer(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    special = re.compile(r"▁?<(pad|/s|unk|extra_id_\d+)>")
    spec = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    for token in spec["added_tokens"]:
        token["special"] = bool(token["special"] or special.fullmatch(token["content"]))
    if spec["model"]["type"] == "Unigram":
        for index, piece in enumerate(spec["model"]["vocab"]):
            if special.fullmatch(piece[0]):
                piece[0] = f"\0{index}"
    backend = type(tokenizer.backend_tokenizer).from_str(json.dumps(spec))
    backend.encode_special_tokens = True
    return lambda texts: [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]


def records(files: list[Path], cfg: Config) -> Iterator[tuple[str, str]]:
    """Yield (source, target) for a supervised row, and (text, "") for a document."""
    question, answer = (re.sub("[:：]", "[:：]", re.escape(m)) for m in (cfg.question_marker, cfg.answer_marker))
    supervised = re.compile(rf"({question}.*){answer}\s*(\S.*)", re.DOTALL)

    def from_text(text: str) -> Iterator[tuple[str, str]]:
        if match := supervised.fullmatch(text := text.strip()):
            yield match[1].rstrip(), match[2]
        elif text:
            yield text, ""

    for path in files:
        if not common.holds_rows(path):
            for _, line in common.read_lines(path, cfg.encoding):
                yield from from_text(line)
            continue
        for where, row in common.read_rows(path, cfg.encoding):
            # Many corpora use `source` for where a text came from, so it is `target` that makes a row supervised.
            if row.get("target") is None:
                yield from from_text(common.text_field(where, row))
            else:
                source, target = (common.text_field(where, row, name).strip() for name in ("source", "target"))
                require(source and target, f"{where}: the source or the target is empty; fill it or remove the row")
                yield source, target


def pack(files: list[Path], tokenizer: Any, window: int, counts: Counter[str], cfg: Config) -> Iterator[list[int]]:
    """Yield [0, *window] for text, and [length of the source, *source, *target] for a supervised row."""
    encode, eos, unk, stream = plain_encoder(tokenizer), tokenizer.eos_token_id, tokenizer.unk_token_id, []
    for group in common.text_batches(records(files, cfg)):
        sources, targets = encode([source for source, _ in group]), encode([target for _, target in group])
        for (_, is_supervised), source, target in zip(group, sources, targets, strict=True):
            counts.update(tokens=len(source) + len(target), unknown=source.count(unk) + target.count(unk))
            if is_supervised:
                S, T = cfg.source_max_token_len - 1, cfg.target_max_token_len - 1
                counts.update(supervised=1, cut_sources=int(len(source) > S), cut_targets=int(len(target) > T))
                yield [len(source[:S]) + 1, *source[:S], eos, *target[:T], eos]
            else:
                stream += [*source, eos]
                full = len(stream) // window * window
                yield from ([0, *stream[start : start + window]] for start in range(0, full, window))
                del stream[:full]
    if len(stream) > 1:  # the tail, unless it is only the last end-of-sequence
        yield [0, *stream]


class Corpus(common.Cache):
    """Windows of packed text and supervised rows, as (source, target) pairs."""

    def __init__(self, paths: list[str], flag_name: str, tokenizer: Any, cfg: Config) -> None:
        self.cfg, self.eos, self.pad = cfg, tokenizer.eos_token_id, tokenizer.pad_token_id
        S, T = cfg.source_max_token_len, cfg.target_max_token_len
        self.window = max(S, T)
        if cfg.training_objective == "span_corruption":
            self.window = window_length(S, T, cfg.corruption_rate, cfg.mean_span_length)
            self.sentinels = self.find_sentinels(tokenizer.get_vocab())
        files, counts = common.data_files(paths, flag_name), Counter[str]()
        key = ("spans", common.tokenizer_key(tokenizer), self.window, S, T, cfg.question_marker, cfg.answer_marker)
        super().__init__(cfg, files, key, np.int32, pack(files, tokenizer, self.window, counts, cfg), counts)
        counts = self.counts  # an earlier run may have done the counting
        require(counts["tokens"], f"{flag_name}: {files[0]} holds no text")
        unknown = counts["unknown"] / counts["tokens"]
        problem = f"{flag_name}: the tokenizer cannot spell this corpus: {unknown:.1%} of its tokens are <unk>"
        require(unknown <= cfg.max_unk_share, f"{problem}; use a model for its language, or raise --max_unk_share")
        self.summary = (
            f"{flag_name}: {counts['tokens']:,} tokens, {unknown:.2%} <unk>; {len(self) - counts['supervised']:,} "
            f"windows of {self.window}; {counts['supervised']:,} supervised rows, with {counts['cut_sources']:,} "
            f"sources and {counts['cut_targets']:,} targets truncated"
        )

    def find_sentinels(self, vocabulary: dict[str, int]) -> list[int]:
        """By name: mT5 has them inside its vocabulary, with a leading ▁."""
        cfg, found = self.cfg, []
        _, spans = span_counts(self.window, cfg.corruption_rate, cfg.mean_span_length)
        for index in range(cfg.max_extra_id):
            if not (names := [name for name in (f"▁<extra_id_{index}>", f"<extra_id_{index}>") if name in vocabulary]):
                break
            found.append(vocabulary[names[0]])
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


def training_batches(train: Corpus, step: int, cfg: Config, world: World) -> tuple[list[Batch], int]:
    """This rank's micro-batches, and the number of targets in the global batch. Each epoch draws new masks."""
    drawn = common.global_batch(cfg.seed, step, cfg.global_batch_size, len(train))
    pairs = [train.pair(index, (cfg.seed, epoch)) for epoch, index in drawn]
    return train.batches(pairs, cfg.micro_batch_size, world), sum(len(target) for _, target in pairs)


# ---------------------------------------------------------------- Evaluation and export


@torch.no_grad()
def evaluate(wrapped: nn.Module, valid: Corpus, cfg: Config, world: World) -> dict[str, float]:
    """The masks depend on the example alone, so that all evaluations of all runs compare."""
    totals = torch.zeros(3, dtype=torch.float64, device=world.device)
    wrapped.eval()
    for indices in common.batched(range(len(valid)), 16 * cfg.valid_batch_size * world.size):
        for batch in valid.batches([valid.pair(index, ()) for index in indices], cfg.valid_batch_size, world):
            losses, likeliest = wrapped(batch)
            rows = torch.stack([losses, likeliest == batch.target.flatten(), torch.ones_like(losses)])
            totals += (rows * batch.weights.flatten()).sum(dim=1)
    wrapped.train()
    dist.all_reduce(totals)
    loss, hits, count = totals.tolist()
    return {"valid_loss": loss / count, "valid_accuracy": hits / count}


@torch.no_grad()
def show_example(wrapped: nn.Module, batch: Batch, tokenizer: Any) -> None:
    """The prediction is of each target token from the true ones before it."""
    length = int(batch.weights[0].sum())
    wrapped.eval()
    prediction = [token for token in wrapped(batch)[1][:length].tolist() if token < len(tokenizer)]
    wrapped.train()
    source = batch.source[0] if batch.source_mask is None else batch.source[0][batch.source_mask[0]]
    for name, ids in (("source", source), ("target", batch.target[0, :length]), ("prediction", prediction)):
        common.say(f"{name:>10}: {tokenizer.decode(ids)!r}")


def export(t5: Any, tokenizer: Any, cfg: Config, name: str) -> None:
    weights = common.gathered(common.distinct_weights(t5))  # a separate head is a weight of its own, a tied one is not

    @common.on_rank_zero
    def write() -> None:
        with common.whole_folder(Path(cfg.output_dir, name)) as folder:
            t5.save_pretrained(folder, state_dict=weights)
            tokenizer.save_pretrained(folder)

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

    def after_step(self, step: int, loss: float) -> dict[str, Any]:
        """If an epoch ends with this step, its number and its mean loss."""
        self.losses.append(loss)
        before, epoch = (steps * self.cfg.global_batch_size // self.examples for steps in (step - 1, step))
        if epoch == before:
            return {}
        scores = {"epoch": epoch, "avg_train_loss": float(np.mean(self.losses))}
        self.losses.clear()
        self.record(scores)
        return scores

    def record(self, scores: dict[str, Any]) -> None:
        if self.cfg.monitor in scores:
            self.scores[scores["epoch"]] = self.sign * scores[self.cfg.monitor]

    def ranked(self) -> list[int]:
        return sorted(self.scores, key=self.scores.__getitem__)

    def out_of_patience(self) -> bool:
        best = self.ranked()[:1]
        return bool(best) and 0 < self.cfg.patience <= sum(epoch > best[0] for epoch in self.scores)

    def needs_evaluation(self, scores: dict[str, Any]) -> bool:
        every = self.cfg.check_val_every_n_epoch
        return bool(scores and every and scores["epoch"] % every == 0) or self.out_of_patience()

    def keep_weights(self, scores: dict[str, Any], t5: Any, tokenizer: Any) -> None:
        """Export what this step's `scores` earn, and remove the epochs that they outrank."""
        cfg, top_k = self.cfg, self.cfg.save_top_k
        wants_best = cfg.monitor in scores and (cfg.valid_data or "monitor" in cfg.given)
        if wants_best and self.checkpoints.improved(self.sign * scores[cfg.monitor]):
            export(t5, tokenizer, cfg, "best")
        if epoch := scores.get("epoch"):
            self.record(scores)
            if top_k == -1 or epoch in self.ranked()[:top_k]:
                export(t5, tokenizer, cfg, f"epochs/epoch_{epoch:04d}")
            for outranked in self.ranked()[top_k:] if top_k > 0 and dist.get_rank() == 0 else ():
                common.remove(Path(cfg.output_dir, f"epochs/epoch_{outranked:04d}"))


# ---------------------------------------------------------------- Training


def launch(ranks: int) -> NoReturn:
    """Run this command line as `ranks` processes, pass stop signals on, and leave with the first failure's status."""
    if not torch.cuda.is_available():
        common.say(f"notice: there is no GPU; --gpus starts {ranks} CPU ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "WORLD_SIZE": ranks}
    shared["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", max(1, torch.get_num_threads() // ranks))
    children = []
    for rank in range(ranks):
        env = {name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        children.append(subprocess.Popen([sys.executable, __file__, *sys.argv[1:]], env=os.environ | env))
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda received, _: children[0].send_signal(received))  # one rank tells the others
    status = next(filter(None, (os.waitstatus_to_exitcode(os.wait()[1]) for _ in children)), 0)
    for child in children:
        child.kill()
    sys.exit(status if status >= 0 else 128 - status)


def build_model(cfg: Config, config: Any, world: World) -> Any:
    """Still on the host, since a model that is to be sharded may not fit the device."""
    common.pick_attention(cfg, config, world, None)
    config.decoder_start_token_id = getattr(config, "decoder_start_token_id", None) or config.pad_token_id
    t5 = common.load_model(cfg, AutoModelForSeq2SeqLM, config)
    if cfg.from_scratch and not shares_head(config):
        t5.lm_head.weight = nn.Parameter(torch.randn_like(t5.lm_head.weight) * config.d_model**-0.5)
    for stack in (t5.encoder, t5.decoder):
        # Every layer adds this (S, S, heads) bias to its scores. Lay it out as they are: by head, in their type.
        stack.block[0].layer[0].SelfAttention.relative_attention_bias.register_forward_hook(
            lambda _, __, bias: bias.to(world.dtype).movedim(2, 0).contiguous().movedim(0, 2)
        )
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


def main() -> None:
    # The data, before the ranks meet.
    cfg = common.parse_flags(Config, __doc__)
    if cfg.num_workers is not None:
        os.environ["RAYON_NUM_THREADS"] = str(max(1, cfg.num_workers))  # the tokenizers library's pool
    config = common.load_config(cfg)
    require(config.model_type in ("t5", "mt5"), f"--model_name_or_path must be a T5 or mT5, not {config.model_type}")
    require(cfg.model_type in (None, config.model_type), f"--model_type must be {config.model_type} for this model")
    tokenizer = common.load_tokenizer(cfg, config)
    common.use_sample(cfg, "prose", common.sample_prose())
    train = Corpus(cfg.train_data, "--train_data", tokenizer, cfg)
    valid = Corpus(cfg.valid_data, "--valid_data", tokenizer, cfg) if cfg.valid_data else None
    if cfg.gpus and cfg.gpus > 1 and "RANK" not in os.environ:
        launch(cfg.gpus)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", cfg.gpus or 1))
    require(not cfg.gpus or cfg.gpus == local_ranks, f"--gpus is {cfg.gpus}, but this node runs {local_ranks} ranks")

    # The run.
    world, stop = common.join_ranks(cfg), common.StopFlag()
    fixed = "optimizer training_objective source_max_token_len corruption_rate mean_span_length"
    judge = (cfg.monitor, cfg.mode, valid.digest if valid and cfg.monitor != "avg_train_loss" else None)
    checkpoints = common.Checkpoints(cfg, world, fixed, judge=judge, train_data=train.digest)
    start, epochs = checkpoints.step, Epochs(cfg, len(train), checkpoints)
    steps = math.ceil(cfg.max_epochs * len(train) / cfg.global_batch_size) if cfg.max_steps is None else cfg.max_steps
    idle = {
        "max_epochs": cfg.max_steps is not None,
        "valid_batch_size check_val_every_n_epoch": not valid,
        "beta1 beta2": cfg.optimizer != "adamw",
        "corruption_rate mean_span_length max_extra_id": cfg.training_objective == "prefix_lm",
    }
    common.announce(cfg, world, steps, len(train), "examples", idle)
    common.say("\n".join(corpus.summary for corpus in (train, valid) if corpus))

    # The model.
    model = build_model(cfg, config, world)
    if cfg.save_top_k == -1:
        kept, size = min(steps, steps * cfg.global_batch_size // len(train)), 4 * model.num_parameters()
        common.say(f"--save_top_k -1 keeps up to {kept:,} epochs, which take {kept * size / 1e9:,.3g} GB of disk")
    if cfg.compile:
        common.compile_blocks(model, dynamic=True)
    wrapped = distribute(model, cfg, world)
    parameters = list(model.parameters())
    groups = common.decay_groups(parameters, cfg.weight_decay)
    if cfg.optimizer == "adafactor":  # not torch's, whose steps scale with the size of the parameter
        optimizer = Adafactor(groups, cfg.lr, scale_parameter=False, relative_step=False)
    else:
        optimizer = torch.optim.AdamW(groups, betas=(cfg.beta1, cfg.beta2), fused=True)
    scaler = torch.amp.GradScaler(enabled=False)  # there is no fp16 here
    checkpoints.attach(model, [optimizer], scaler)

    # The loop.
    log = common.Log(cfg, world, start, steps)
    if valid and (start == 0 or steps == 0):
        log.evaluation(start, evaluate(wrapped, valid, cfg, world))
    for step in range(start + 1, steps + 1):
        if epochs.out_of_patience():
            common.say(f"stopping early: {cfg.monitor} has not improved since epoch {epochs.ranked()[0]}")
            break
        common.seed_step(cfg.seed, step, world.rank)
        batches, count = training_batches(train, step, cfg, world)
        part = batch_backward(wrapped, batches, count, world)

        norm = nn.utils.clip_grad_norm_(parameters, cfg.max_grad_norm or math.inf)
        grad_norm = (norm.full_tensor() if isinstance(norm, DTensor) else norm).item()
        common.require_finite(step, grad_norm, scaler)
        lr = common.learning_rate(step, steps, cfg.warmup, cfg.lr, cfg.lr)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()

        totals = torch.stack([part, part.new_full((), stop.raised and step < steps)])
        dist.all_reduce(totals)  # the global batch's loss, and whether any rank got a signal
        loss, stopping = totals.tolist()
        log.train(step, loss=loss, grad_norm=grad_norm, lr=lr)
        if cfg.show_training_ex and step % cfg.show_training_ex == 0:
            show_example(wrapped, batches[0], tokenizer)
        if scores := epochs.after_step(step, loss):
            log.evaluation(step, scores)
        if valid and (common.due(step, cfg.eval_steps, steps) or epochs.needs_evaluation(scores)):
            log.evaluation(step, latest := evaluate(wrapped, valid, cfg, world))
            scores |= latest
        epochs.keep_weights(scores, model, tokenizer)
        if stopping or epochs.out_of_patience() or common.due(step, cfg.save_steps, steps):
            checkpoints.save(step, stopping > 0)
        if stopping:
            return log.close(finished=False)
    export(model, tokenizer, cfg, "final")
    log.close(finished=True)


if __name__ == "__main__":
    main()
