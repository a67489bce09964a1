"""What is the same in every trainer and teaches nothing about a method. Nothing here calls back into a trainer.

First comes what a training loop needs: the flags, the ranks, a step's helpers, and the loss over a vocabulary.
Below the ruled line is the machinery: messages, files, the data cache, models, checkpoints and the log.
"""

import argparse
import ast
import csv
import ctypes
import fcntl
import functools
import gc
import hashlib
import importlib.util
import inspect
import io
import itertools
import json
import math
import os
import platform
import re
import resource
import shutil
import signal
import sys
import sysconfig
import textwrap
import threading
import time
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, asdict, dataclass, field, fields
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, NamedTuple, NoReturn, TypeVar, get_args, get_type_hints

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from tqdm import tqdm
from transformers.hf_argparser import HfArg, HfArgumentParser
from transformers.masking_utils import eager_mask, sdpa_mask
from transformers.modeling_layers import GradientCheckpointingLayer

FORMAT = 3  # of run.json, checkpoints, caches and exports

T = TypeVar("T")
C = TypeVar("C", bound="Flags")
Json = dict[str, Any]  # a row of a file, a model's settings, flags or scores

# ---------------------------------------------------------------- Flags

# A flag with such a bound on its type is refused unless it is at least the first number and below the second.
Count = Annotated[int, 0, 2**64]
Size = Annotated[int, 1, 2**24]
Amount = Annotated[float, 0, math.inf]
Share = Annotated[float, 0, 1]


def flag(default: Any, help: str, *aliases: str) -> Any:
    if isinstance(default, list):
        return HfArg(default_factory=default.copy, help=help, aliases=list(aliases))
    return HfArg(default=default, help=help, aliases=list(aliases))


@dataclass
class Flags:
    """The flags of every trainer. Each trainer's Config adds its own, and restates those whose default differs."""

    model_name_or_path: str = flag("", "Hugging Face model name or folder")
    from_scratch: bool = flag(False, "take the model's shape, and not its weights")
    config_overrides: str = flag("", "changes to the model's config, such as n_layer=4,n_embd=256")
    train_data: list[str] = flag([], "files or folders; with none, a built-in sample")
    valid_data: list[str] = flag([], "files or folders to evaluate on")
    encoding: str = flag("utf-8", "encoding of the data files")
    cache_dir: str = flag("~/.cache/reference-trainers", "where prepared data is kept")
    output_dir: str = flag("out", "where the run's files go")
    resume: bool = flag(False, "continue from the newest checkpoint, if there is one")
    seed: Count = flag(42, "decides initial weights, sample order and all noise")
    max_steps: Count | None = flag(None, "length of the run; 0 only evaluates and exports")
    global_batch_size: Annotated[int, 0, 2**24] = flag(0, "examples in a step, over all ranks")
    lr: Amount = flag(1e-4, "peak learning rate")
    warmup: Amount = flag(0.1, "a fraction of the run below 1, a number of steps from 1 up")
    weight_decay: Amount = flag(0.01, "decay of matrices; biases and norms have none")
    max_grad_norm: Amount = flag(1.0, "clip the gradient to this norm; 0 does not clip")
    dropout: Share | None = flag(None, "dropout rate; by default the model's own")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = flag("auto", "auto is bf16 where the hardware has it")
    compile: bool = flag(False, "torch.compile the model's blocks")
    gradient_checkpointing: bool = flag(False, "recompute activations to save memory")
    log_steps: Count = flag(10, "steps between training rows")
    eval_steps: Count = flag(1000, "steps between evaluations; 0 is only at the start and the end")
    save_steps: Count = flag(1000, "steps between checkpoints; 0 is only at the end")
    keep_checkpoints: Count = flag(3, "checkpoints to keep; 0 keeps all")
    report_to: list[str] = flag([], "trackers that get the metrics: wandb, tensorboard or both")
    _: KW_ONLY
    fields: list[str] = flag([], "which column plays which role, such as text=body or 'text={title}: {body}'")
    max_valid_samples: Count = flag(0, "evaluate on this many examples, the same ones each time; 0 takes all")
    given: tuple[str, ...] = field(default=(), init=False)  # the flags that stood on this run's command lines
    source_settings: Json = field(default_factory=dict, init=False)  # of the model, that an export gets back

    def __post_init__(self) -> None:
        self._as_parsed = vars(self).copy()  # for checkpoints: the flags before a trainer derives some from others
        _check_flags(self)

    @functools.cached_property
    def begun_in(self) -> int | None:
        """On a resume, the FORMAT under which the run began."""
        return _saved_flags(self.output_dir)[0] if self.resume else None

    @property
    def is_resuming(self) -> bool:
        return self.begun_in is not None

    @property
    def is_format_1(self) -> bool:
        """Such a run goes on as it began, also where a new run would read its model or its files in another way."""
        return self.begun_in == 1

    @property
    def only_exports(self) -> bool:
        """With --resume --max_steps 0 a checkpoint is evaluated and exported, whatever became of its training data."""
        return self.is_resuming and self.max_steps == 0

    def at_least(self, low: float, names: str | Sequence[str], below: float = math.inf) -> None:
        limit = "" if below == math.inf else f" and below {below:,}"
        for name in _names(names):
            value = getattr(self, name)
            require(value is None or low <= value < below, f"--{name} must be at least {low}{limit}, not {value}")


# ---------------------------------------------------------------- Ranks

_started_groups: list[Any] = []  # process groups that are ours to end
_callers_handlers: dict[int, Any] = {}  # of the stop signals, which a finished run puts back


class World(NamedTuple):
    rank: int
    size: int
    device: torch.device
    dtype: torch.dtype  # of matrix products; weights are always fp32


def join_ranks(cfg: Flags, tf32: bool = True) -> World:
    """Start the process group. A lone process gets a group of one, so that no trainer needs a second path."""
    _leave_ranks()  # of an earlier run in this process, if that was refused
    device = pick_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
    else:
        keep_freed_memory()
    if "RANK" in os.environ:
        store, rank, size = next(dist.rendezvous("env://"))
        # torchrun keeps one store over restarts, and the addresses of the dead ranks are still in it.
        store = dist.PrefixStore(f"restart{os.getenv('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    else:
        require(os.getenv("WORLD_SIZE", "1") == "1", "WORLD_SIZE is set and RANK is not; launch with torchrun")
        store, rank, size = dist.HashStore(), 0, 1
    backend, device_id = ("nccl", device) if device.type == "cuda" else ("gloo", None)
    patience = timedelta(minutes=30)  # the others wait while rank 0 saves, and NCCL would give it ten
    dist.init_process_group(backend, timeout=patience, store=store, rank=rank, world_size=size, device_id=device_id)
    # Holding the group here also makes it outlive DDP, which can hang the process if it is the last to let go.
    _started_groups.append(dist.group.WORLD)
    return World(rank, size, device, pick_dtype(cfg.precision, device))


def _leave_ranks() -> None:
    if dist.group.WORLD in _started_groups:
        dist.destroy_process_group()


def replicate(model: nn.Module, world: World) -> DistributedDataParallel:
    """DDP that sums gradients, since trainers divide by the global count themselves, and sums them reproducibly."""

    def add_up(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    # DDP rearranges its buckets after its first step, unless it looks for unused parameters. From three ranks up
    # that changes the order of the sum, and so the last bits after a resume, which we promise on a CPU.
    fixed_buckets = world.device.type == "cpu" and world.size > 2
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True, find_unused_parameters=fixed_buckets)
    ddp.register_comm_hook(None, add_up)
    return ddp


def to_device(array: Any, device: torch.device) -> Tensor:
    """A copy that the host does not wait for."""
    tensor = torch.as_tensor(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def on_stop_signals(handler: Callable[[int, Any], None]) -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
        if number in (signal.SIGTERM, signal.SIGUSR1) or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
            previous = signal.signal(number, handler)
            _callers_handlers.setdefault(number, previous or signal.SIG_DFL)


class StopFlag:
    """Raised when a scheduler, Ctrl-C or a closing terminal asks the run to save and leave."""

    def __init__(self) -> None:
        self.raised = False
        on_stop_signals(self._receive)

    def _receive(self, number: int, _: Any) -> None:
        self.raised = True
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)  # a second Ctrl-C leaves at once

    def on_any_rank(self, world: World) -> bool:
        """A signal may reach one rank alone, yet all have to stop at the same step. So all of them ask."""
        votes = to_device([float(self.raised)], world.device)
        dist.all_reduce(votes)
        return votes.item() > 0


# ---------------------------------------------------------------- A step


def seed_step(seed: int, step: int, rank: int) -> None:
    """Dropout is seeded anew in each step, so checkpoints need no generator state."""
    torch.manual_seed(int(np.random.SeedSequence([seed, step, rank]).generate_state(1, np.uint64)[0]))


@functools.lru_cache(maxsize=2)
def epoch_order(seed: int, epoch: int, examples: int) -> np.ndarray:
    order = np.arange(examples, dtype=np.uint32 if examples <= 2**32 else np.int64)
    np.random.default_rng([seed, epoch]).shuffle(order)
    return order


def global_batch(seed: int, step: int, batch_size: int, examples: int) -> list[tuple[int, int]]:
    """The (epoch, example) pairs of a step: the next slice of an endless row of shuffled epochs."""
    places = [divmod(place, examples) for place in range((step - 1) * batch_size, step * batch_size)]
    return [(epoch, int(epoch_order(seed, epoch, examples)[index])) for epoch, index in places]


def micro_batches(batch: Sequence[T], size: int, world: World) -> list[tuple[list[T], Tensor]]:
    """This rank's share in pieces, each with weights. A short rank repeats a row at weight 0, so that none waits."""
    mine = list(batch[world.rank :: world.size])
    filler = math.ceil(len(batch) / world.size) - len(mine)
    rows = mine + [batch[0]] * filler
    weights = to_device([1.0] * len(mine) + [0.0] * filler, world.device)
    return list(zip(batched(rows, size), weights.split(size), strict=True))


def learning_rate(step: int, steps: int, warmup: float, peak: float, floor: float, cooldown: float = 1.0) -> float:
    """Linear warm-up, already above zero at step 1; the peak; then over the `cooldown` a cosine down to `floor`."""
    warmup = round(warmup * steps if warmup < 1 else warmup)
    if step <= warmup:
        return peak * step / warmup
    held_until = max(warmup, steps - round(cooldown * steps if cooldown <= 1 else cooldown))
    angle = math.pi * max(0, step - held_until - 1) / max(1, steps - held_until - 1)
    return floor + (peak - floor) * (1 + math.cos(angle)) / 2


def decay_groups(parameters: Iterable[Tensor], weight_decay: float) -> list[Json]:
    trained = [p for p in parameters if p.requires_grad]
    return [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]


def adamw_and_muon(model: nn.Module, cfg: Any, world: World, layers: Iterable[Any], eps: float = 1e-8) -> list:
    """Muon for the matrices of the linear ones among `layers`, and AdamW for all else."""
    linear = nn.Linear | transformers.Conv1D
    matrices = {layer.weight: None for layer in layers if isinstance(layer, linear) and layer.weight.requires_grad}
    groups = decay_groups((p for p in model.parameters() if p not in matrices), cfg.weight_decay)
    adamw = torch.optim.AdamW(groups, betas=(cfg.beta1, cfg.beta2), eps=eps, fused=True)
    if not matrices:
        return [adamw]
    muon = torch.optim.Muon if has_bf16(world.device) else _MuonInFp32
    # This scaling lets Muon share AdamW's rate, and does not mind that GPT-2 stores its matrices transposed.
    return [adamw, muon(list(matrices), weight_decay=cfg.weight_decay, adjust_lr_fn="match_rms_adamw")]


def due(step: int, every: int, steps: int) -> bool:
    return step == steps or (every > 0 and step % every == 0)


def require_finite(step: int, grad_norm: float, scaler: torch.amp.GradScaler) -> None:
    """With loss scaling an overflow is routine, and the scaler skips the step; a scale that has collapsed is not."""
    if not math.isfinite(grad_norm) and (not scaler.is_enabled() or scaler.get_scale() <= 2**-10):
        fail(f"the gradient of step {step} is not finite; stopped before the update. Lower --lr, then --resume")


# ---------------------------------------------------------------- The loss over a vocabulary

LOGITS_AT_ONCE = {"cpu": 2**26, "cuda": 2**28}


class HeadLoss(torch.autograd.Function):
    """sum(weights * cross_entropy(hidden @ head.T, targets)), for hidden (N, D) and head (V, D).

    The gradient is taken in the forward pass, while a tile of logits is at hand, so no logits are kept or recomputed.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
        needs_copy = not head.is_cpu or head.dtype != dtype  # a CPU in fp32 gains nothing from padding or centring
        matrix = vocabulary_matrix(head, dtype) if needs_copy else head
        loss, d_hidden, d_head = head.new_zeros(()), torch.empty_like(hidden), head.new_zeros(matrix.shape)
        tiles = logit_tiles(hidden, matrix, len(head), targets, weights, d_hidden)
        with torch.autocast(hidden.device.type, enabled=False):
            for logits, rows, target, weight, d_rows in tiles:
                p = logits.softmax(dim=1)
                loss += (weight * cross_entropy(logits, p, target)).sum()
                # Turn p into the logits' gradient, which is p - 1 at the target and p elsewhere. In bf16, p - 1 rounds
                # to 0 for a confident model, so take it as -(the sum of the other words' p), which is equal.
                at_target = torch.arange(len(p), device=p.device), target
                p[at_target] = p.new_zeros(())  # now the sum covers only the others
                p[at_target] = -p.sum(dim=1)
                d_rows.copy_(weight[:, None] * (p @ matrix))  # d_rows is a view of d_hidden
                weighted = (weight[:, None] * rows).to(dtype)
                for d_block, p_block in row_blocks(d_head, p.T):
                    d_block += p_block @ weighted
        ctx.gradients = [d_hidden, d_head[: len(head)]]
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> Any:  # type: ignore[override]
        if not ctx.gradients:
            raise RuntimeError("HeadLoss gives its gradients away to save memory; for a second backward, run it again")
        d_hidden, d_head = ctx.gradients
        ctx.gradients = None
        return d_hidden.mul_(scale), d_head.mul_(scale), None, None, None


def head_scores(hidden: Tensor, head: Tensor, targets: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """For evaluation: each row's cross-entropy, and its likeliest word."""
    losses, likeliest = [], []
    for logits, _, target in logit_tiles(hidden, vocabulary_matrix(head, dtype), len(head), targets):
        losses.append(cross_entropy(logits, logits.softmax(dim=1), target))
        likeliest.append(logits.argmax(dim=1))
    return torch.cat(losses), torch.cat(likeliest)


def vocabulary_matrix(head: Tensor, dtype: torch.dtype) -> Tensor:
    """The output layer (V, D) in `dtype`, with zero rows up to a multiple of 64, at which matrix products are fastest.

    It is centred, which changes no softmax, but moves GPT-2's logits from about -100 to near 0, where bf16 is precise.
    """
    matrix = head.new_empty(math.ceil(len(head) / 64) * 64, head.shape[1], dtype=dtype)
    matrix[len(head) :] = 0
    mean = head.detach().mean(dim=0)
    for rows, centred in row_blocks(head.detach(), matrix[: len(head)]):
        torch.sub(rows, mean, out=centred)
    return matrix


def logit_tiles(hidden: Tensor, matrix: Tensor, words: int, *beside: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield the logits of a few rows of `hidden` (N, D), those rows, and the same rows of each of `beside`."""
    tiles = math.ceil(len(hidden) * len(matrix) / LOGITS_AT_ONCE[hidden.device.type])
    splits = [tensor.tensor_split(tiles) for tensor in (hidden.to(matrix.dtype), *beside)]
    for rows, *rest in zip(*splits, strict=True):
        logits = rows @ matrix.T
        logits[:, words:].fill_(-math.inf)  # the rows that pad the vocabulary
        yield logits, rows, *rest


def cross_entropy(logits: Tensor, p: Tensor, targets: Tensor) -> Tensor:
    """In fp32, given the softmax `p`. logsumexp = max(logits) - log(max(p)), and max(p) >= 1 / V cannot underflow."""
    return logits.amax(1).float() - p.amax(1).float().log() - logits.gather(1, targets[:, None])[:, 0]


def row_blocks(*matrices: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """For arithmetic that mixes precisions. A CPU first converts a whole operand, which is slow unless it is small."""
    rows = 2048 if matrices[0].device.type == "cpu" else len(matrices[0])
    return zip(*(matrix.split(rows) for matrix in matrices), strict=True)


# ======================================================================================================================
# You may stop reading here. The rest is machinery: it decides nothing about a step.
# ======================================================================================================================

# ---------------------------------------------------------------- Messages and the command line


def _printable(message: str) -> str:
    """Users' names and texts stand in messages, and their control characters must not reach the terminal."""
    controls = "[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(controls, lambda found: ascii(found[0])[1:-1], message)


def say(message: str) -> None:
    if int(os.getenv("RANK", 0)) == 0:
        try:
            tqdm.write(_printable(message))
            sys.stdout.flush()
        except OSError:  # the terminal or the pipe is gone, and the run still has to save
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def progress(label: str, unit: str, total: int | None = None, disable: bool = False) -> Any:
    """For work that takes over five seconds: a bar on a terminal, and in a log file a line now and then."""
    plain: Any = {} if sys.stdout.isatty() else {"mininterval": 10, "bar_format": "{desc} {r_bar}\n"}
    return tqdm(None, label, total, file=sys.stdout, unit=unit, unit_scale=True, delay=5, disable=disable, **plain)


def fail(message: str) -> NoReturn:
    """Leave with one line and status 2."""
    report = functools.partial(print, "error:", *_printable(message).split("\n"), file=sys.stderr, flush=True)
    if int(os.getenv("LOCAL_RANK", 0)):
        # The node's first rank usually has the same complaint, and the launcher ends this one before it repeats it.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Timer(10, report).start()
    else:
        report()
    sys.exit(2)


def require(condition: object, message: str) -> None:
    if not condition:
        fail(message)


@contextmanager
def or_fail(errors: Any, problem: str, cure: str = "") -> Iterator[None]:
    """Turn `errors` into one line: the problem, the error's own words, and the cure."""
    try:
        yield
    except errors as error:
        fail(f"{problem}: {str(getattr(error, 'strerror', None) or error)[:400]}" + (cure and f"; {cure}"))


def _names(names: str | Sequence[str]) -> Sequence[str]:
    return names.split() if isinstance(names, str) else names


def _check_flags(cfg: Flags) -> None:
    for config in (Flags, type(cfg)):
        for name, hint in get_type_hints(config, include_extras=True).items():
            for kind in (hint, *get_args(hint)):  # it may stand in a union with None
                match getattr(kind, "__metadata__", None):
                    case (low, below):
                        cfg.at_least(low, name, below)
    require(set(cfg.report_to) <= {"wandb", "tensorboard"}, "--report_to takes wandb, tensorboard or both")
    with or_fail(LookupError, "--encoding", "try utf-8, utf-16, gb18030 or cp1252"):
        "".encode(cfg.encoding)


def _help(config: type[Flags], groups: Any) -> Iterator[str]:
    """Each flag with its default, under the first title that lists it."""
    flags = {entry.name: entry for entry in fields(config) if entry.init}
    first = ("model_name_or_path", "train_data", "valid_data", "output_dir", "max_steps", "global_batch_size", "lr")
    logs = ("resume", "log_steps", "eval_steps", "max_valid_samples", "save_steps", "keep_checkpoints", "report_to")
    own = {"Of this trainer": [name for name in flags if name not in Flags.__annotations__]}
    titles = {
        "A first run": first,
        **(groups or own),
        "Files": ("fields", "encoding", "cache_dir"),
        "Logs and saves": logs,
    }
    for title, names in (titles | {"More": list(flags)}).items():
        yield f"\n{title}:"
        for entry in (flags.pop(name) for name in names if name in flags):
            default = entry.default if isinstance(entry.default, str | float | int) else ""
            choices = ", ".join(str(choice) for choice in get_args(entry.type) if isinstance(choice, str | int))
            notes = [f"[{choices}]"] if choices else []
            notes += [f"(or {alias})" for alias in entry.metadata.get("aliases", [])]
            line = " ".join([f"  --{entry.name} {default}".ljust(40), entry.metadata.get("help", ""), *notes])
            yield textwrap.fill(line, 120, subsequent_indent=" " * 41)


def parse_flags(config: type[C], description: str | None, argv: Sequence[str] | None = None, groups: Any = None) -> C:
    """`groups` maps titles in --help to flags. Where there is a checkpoint, a flag that is not given comes from it."""
    parser = HfArgumentParser(config, allow_abbrev=False)
    parser.format_help = lambda: "\n".join([description or "", *_help(config, groups), ""])
    parser.error = lambda message: fail(f"{message} (--help lists the flags)")
    names = [entry.name for entry in fields(config) if entry.init]
    unset = argparse.Namespace(**dict.fromkeys(names))  # argparse leaves these as they are
    given = {name: value for name, value in vars(parser.parse_args(argv, unset)).items() if value is not None}
    folder = given.get("output_dir") or config(**given).output_dir
    begun_in, saved = _saved_flags(folder) if given.get("resume") else (None, {})
    if given.get("resume") and not saved:
        say(f"notice: {folder} holds no checkpoint to resume, so this is a new run")
    recalled = {name: saved[name] for name in names if name in saved and not _is_outdated(name, given)}
    recalled["output_dir"] = folder  # else a recalled flag could name another
    cfg = config(**recalled | given)
    cfg.begun_in = begun_in
    earlier = [name for name in saved.get("given", ()) if name in recalled]  # these act as they did then
    cfg.given = tuple(dict.fromkeys([*earlier, *given]))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return cfg


def _is_outdated(name: str, given: Json) -> bool:
    """A new length replaces both old ones, an export evaluates only on given data, and a prompt is no run."""
    if name in ("max_steps", "max_epochs"):
        return "max_steps" in given or "max_epochs" in given
    return "prompt" in given or (given.get("max_steps") == 0 and name.endswith("_data") and name != "train_data")


# ---------------------------------------------------------------- Reading files

MAX_LINE = 16_000_000  # characters in one line or row
_MAX_PACKED_ARRAY = 256_000_000  # characters that a compressed JSON array may unpack to
ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
_TABLES = (".csv", ".tsv")
_PACKINGS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "pyarrow"}  # and the module that unpacks each
_ABOUT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|meta|metadata)(\.|$)", re.IGNORECASE)
_SPLITS = {"train": "train", "training": "train", "test": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "valid")
_BRACED = re.compile(r"\{([^{}]*)\}")
NOT_TEXT = re.compile("[\0\ud800-\udfff]")

Rows = Iterator[tuple[str, Any]]  # each after its place, such as "a.jsonl:7"


def suffix(path: Path) -> str:
    """The suffix under any compression."""
    return Path(path.stem if path.suffix.lower() in _PACKINGS else path.name).suffix.lower()


def holds_rows(path: Path, encoding: str = "utf-8") -> bool:
    """By its suffix, or under an unknown one by its beginning, as for part.jsonl.00."""
    if path.is_dir() or suffix(path) in (*ROW_SUFFIXES, ".arrow"):
        return True
    is_unknown = suffix(path) not in (".txt", *_TABLES)
    return is_unknown and bool(re.match(r'\[?\s*\{\s*"[^"\n]*"\s*:', _beginning(path, encoding)))


def _split_of(path: Path) -> str:
    """By the last word of its name that names one, as in training_data_val.txt."""
    words = [word.removesuffix("set") for word in re.findall("[a-z]+", path.name.lower())]
    return next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), "")


def _of_split(files: list[Path], split: str) -> list[Path]:
    """A folder's files for "train" or "valid". Without a training split among them, a name is only a name."""
    splits = set(map(_split_of, files))
    if "train" not in splits:
        return files
    if split == "valid":
        return [file for file in files if _split_of(file) == ("valid" if "valid" in splits else "test")] or files
    unsplit = [file.with_name("input.txt") for file in files if file.name == "train.bin"]  # nanoGPT's whole text
    return [file for file in files if _split_of(file) in ("train", "") and file not in unsplit]


def _of_known_kind(folder: Path, suffixes: Sequence[str], newer: Sequence[str]) -> list[Path]:
    """The `newer` kinds count only where no data of the others is there, so that a folder keeps its meaning."""
    inside = [file for file in sorted(folder.iterdir()) if file.is_file() and not file.name.startswith(".")]
    known = (*suffixes, *ROW_SUFFIXES)
    older = [file for file in inside if file.name.lower().removesuffix(".gz").endswith(known)]
    data = [file for file in inside if not _ABOUT_DATA.match(file.name)]
    if set(older) & set(data):  # more than a README
        return older
    return [file for file in data if suffix(file) in (*known, *newer) or holds_rows(file)] or older


def data_files(
    paths: Iterable[str],
    flag_name: str,
    suffixes: Sequence[str] = (".txt",),
    newer: Sequence[str] = _TABLES,
    valid_data: Sequence[str] = (),
    by_split: bool = True,
) -> list[Path]:
    """Expand folders into their files of known suffix, and say what is left. A `save_to_disk` folder is one file.

    With `by_split`, a folder gives --train_data its training split, less `valid_data`, and any other flag the rest.
    """

    def files_at(path: Path, split: str) -> list[Path]:
        if not path.is_dir() or (path / "state.json").exists():
            return [path]
        files = _of_known_kind(path, suffixes, newer)
        return _of_split(files, split) if by_split else files

    trains, files = flag_name == "--train_data", []
    avoided = valid_data if trains and by_split else ()
    held_out = {file.resolve() for name in avoided for file in files_at(Path(name).expanduser(), "valid")}
    for path in (Path(name).expanduser() for name in paths):
        require(path.exists(), f"{flag_name}: {path} does not exist")
        require(path.is_dir() or path.is_file(), f"{flag_name}: {path} is a pipe or a device; save it to a file")
        if (path / "dataset_dict.json").exists():
            require(trains and (path / "train").is_dir(), f"{flag_name}: name one split of {path}")
            path /= "train"
        found = files_at(path, "train" if trains else "valid")
        require(found, f"{flag_name}: {path} holds no file, subfolders aside, of {[*suffixes, *ROW_SUFFIXES, *newer]}")
        found = [file for file in found if file.resolve() not in held_out] or found
        if found != [path] and (skipped := sorted(file.name for file in set(path.iterdir()) - set(found))):
            say(f"notice: {flag_name} leaves out {len(skipped)} in {path}, of another split or kind: {skipped[:10]}")
        files += found
    for file in files:
        require(os.access(file, os.R_OK), f"{flag_name}: {file} may not be read; change its permissions")
    suspects = [file.name for file in files if file.resolve() in held_out or _split_of(file) in ("valid", "test")]
    if suspects and trains:
        say(f"notice: --train_data includes what seems to be for evaluation: {suspects[:10]}")
    return files


def _not_text(encoding: str) -> str:
    return f"is not {encoding} text; name its --encoding, or unpack an archive. Token files end in .bin or .npy"


@contextmanager
def _open_text(path: Path, encoding: str) -> Iterator[Any]:
    """Bad bytes come through as surrogates, so that the reader can name their line."""
    name = _PACKINGS.get(path.suffix.lower(), "io")
    try:
        module = importlib.import_module(name)
        raw = module.input_stream(path, "zstd") if name == "pyarrow" else module.open(path, "rb")
        with io.TextIOWrapper(raw, encoding, "surrogateescape") as file:
            yield file
    except UnicodeError:
        fail(f"{path}: {_not_text(encoding)}")
    except Exception as error:  # each decompressor has errors of its own, and zstd's may not be installed
        fail(f"{path}: cannot be read: {error}")


def _beginning(path: Path, encoding: str) -> str:
    with _open_text(path, encoding) as file:
        return file.read(2**14).lstrip("\ufeff \t\n")


def read_lines(path: Path, encoding: str, limit: int = MAX_LINE) -> Rows:
    """Yield ("file:number", line), with the line's end as \\n and no byte order mark."""
    empty = True
    with _open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
            where, line = f"{path}:{number}", line.removeprefix("\ufeff")
            if bad := NOT_TEXT.search(line):
                fail(f"{where}: {'has a NUL, so it ' if bad[0] == chr(0) else ''}{_not_text(encoding)}")
            require(len(line) < limit, f"{where}: the line is over the limit of {limit:,} characters; split it")
            empty = empty and not line.strip()
            yield where, line
    require(not empty, f"{path}:1: the file is empty; fill it or leave it out")


def _parse_json(path: Path, first_line: int, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        where, cause = f"{path}:{first_line + getattr(error, 'lineno', 1) - 1}", getattr(error, "msg", error)
        fail(f"{where}: invalid JSON ({cause}); expected one object a line, or one array of objects")


def json_rows(path: Path, encoding: str) -> Rows:
    """JSON Lines, streamed; or one JSON array, loaded whole."""
    if not _beginning(path, encoding).startswith("["):
        lines = read_lines(path, encoding, _MAX_PACKED_ARRAY if suffix(path) == ".json" else MAX_LINE)
        for number, (where, line) in enumerate(lines, 1):
            if line.strip():
                yield where, _parse_json(path, number, line.rstrip())
        return
    limit = _MAX_PACKED_ARRAY if path.suffix.lower() in _PACKINGS else -1
    with _open_text(path, encoding) as file:
        text = file.read(limit)
    require(len(text) != limit, f"{path}: a compressed JSON array may hold {limit:,} characters; unpack the file")
    require(not NOT_TEXT.search(text), f"{path}: {_not_text(encoding)}")
    rows = _parse_json(path, 1, text.removeprefix("\ufeff"))
    require(rows, f"{path}:1: the array is empty")
    yield from ((f"{path}: row {number}", row) for number, row in enumerate(rows, 1))


def arrow_rows(path: Path) -> Rows:
    require(importlib.util.find_spec("datasets"), f"{path}: reading it needs `pip install datasets`")
    import datasets
    import pyarrow.parquet

    with or_fail((OSError, ValueError, KeyError), f"{path}: cannot be read"):
        if path.is_dir() or suffix(path) == ".arrow":
            rows = (datasets.load_from_disk if path.is_dir() else datasets.Dataset.from_file)(str(path))
        else:
            rows = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches(256) for row in batch.to_pylist())
        yield from ((f"{path}: row {number}", row) for number, row in enumerate(rows, 1))


def table_cells(path: Path, encoding: str) -> Rows:
    """The cells of each row of a CSV or TSV file."""
    lines = functools.partial(read_lines, path, encoding)
    first = next(line for _, line in lines() if line.strip())
    marks = set(re.sub('"[^"]*"', "", first)) & set(",;\t") if suffix(path) == ".csv" else {"\t"}
    require(len(marks) <= 1, f"{path}:1: the separator is unclear; begin the file with a header that names its columns")
    (delimiter,) = marks or {","}
    tabs = first.count("\t")
    if delimiter == "\t" and tabs and all(line.count("\t") == tabs for _, line in lines() if line.strip()):
        # A row a line. Such files are often written with no quoting, so a stray quotation mark is text.
        quoted = re.compile('"[^"]*(""[^"]*)*"')
        for where, line in lines():
            cells = line.rstrip("\n").split("\t")
            yield where, [cell[1:-1].replace('""', '"') if quoted.fullmatch(cell) else cell for cell in cells]
        return
    csv.field_size_limit(MAX_LINE)
    reader = csv.reader((line for _, line in lines()), delimiter=delimiter, strict=True, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            yield f"{path}:{start}", cells
            start = reader.line_num + 1
    except csv.Error as error:
        fail(f"{path}:{start}: {error}; put the field in quotation marks, and double those inside it")


def table_rows(path: Path, encoding: str) -> Rows:
    header: list[str] = []
    for where, cells in table_cells(path, encoding):
        names = [cell.strip().lower() for cell in cells]
        if not any(names):
            continue
        if not header or sorted(names) == sorted(header):  # files that were joined have it more than once
            header = names
            require(len(set(names) - {""}) == len(names) - names.count(""), f"{where}: two columns have the same name")
        else:
            cure = "the header must be the first line, and a text that holds the separator needs quotation marks"
            require(not any(names[len(header) :]), f"{where}: over {len(header)} fields; {cure}")
            yield where, dict(itertools.zip_longest(header, cells[: len(header)], fillvalue=""))


def read_rows(path: Path, encoding: str) -> Rows:
    """Yield (place, row) from JSON, a table with a header, Parquet or Arrow. Keys are lower case."""
    if path.is_dir() or suffix(path) in (".parquet", ".arrow"):
        rows = arrow_rows(path)
    else:
        rows = (table_rows if suffix(path) in _TABLES else json_rows)(path, encoding)
    for where, row in rows:
        require(isinstance(row, dict), f"{where}: a row must be an object with named fields")
        yield where, {key.strip().lower(): value for key, value in row.items()}


class _Field(NamedTuple):
    """An entry of --fields."""

    role: str
    value: str  # a column, or a template
    needs: list[str]  # the columns in that


def _parse_fields(entries: Sequence[str], roles: Sequence[str]) -> list[_Field]:
    parsed: list[_Field] = []
    for role, _, value in (entry.partition("=") for entry in entries):
        require(role in roles and value, f"--fields takes ROLE=COLUMN, with a role of {roles}, not {role!r}")
        is_new = role in ("positive", "negative") or all(role != other.role for other in parsed)
        require(is_new, f"--fields names {role} twice; join columns in a template, as in '{role}={{a}} {{b}}'")
        parsed.append(_Field(role, value, [name.strip().lower() for name in _BRACED.findall(value) or [value]]))
    return parsed


class Columns:
    """Gives the columns of rows their `roles`, by --fields or else by name, and keeps in `found` what it did."""

    def __init__(self, entries: Sequence[str] = (), roles: Sequence[str] = ("text",)) -> None:
        self.roles, self.named = roles, _parse_fields(entries, roles)
        self.found: dict[str, str] = {}  # from a column or a template to its role, or to "ignored"
        self.empty = 0  # rows whose text is empty

    def by_name(self, row: Json, named: set[str]) -> dict[str, str]:
        """The role that each column has without --fields, where the roles in `named` come from --fields."""
        return {name: name for name in self.roles if name in row}

    def holds_rows(self, path: Path, encoding: str) -> bool:
        """A .csv or .tsv file is text, unless its first line or --fields names a column."""
        if suffix(path) not in _TABLES:
            return holds_rows(path, encoding)
        return bool(self.named or set(self.roles) & set(_first_cells(path, encoding)))

    def require_found(self) -> None:
        for role, value, _ in self.named:
            require(value in self.found, f"--fields {role}={value}: no row of the data has that column; check its name")

    def assign(self, where: str, row: Json) -> Json:
        """The part of `row` that has a role."""
        chosen, used = self._by_fields(where, row)
        taken = set(chosen)
        roles = self.by_name(row, taken)
        for name in (name for name in row if name not in used):
            if name in roles and roles[name] not in taken:
                chosen[name], self.found[name] = row[name], roles[name]
            elif len(self.found) < 100:
                self.found.setdefault(name, "ignored")
        if not chosen:
            cure = "name one of those with --fields, or remove any lines above a table's header"
            fail(f"{where}: no field has a role, such as {self.roles[0]!r}; there are {list(row)[:10]}; {cure}")
        self.empty += not str(chosen.get("text", "-")).strip()
        return chosen

    def _by_fields(self, where: str, row: Json) -> tuple[Json, set[str]]:
        """What --fields takes from `row`, and the columns that it used. An entry holds where a row has one of those."""
        chosen, used = Json(), set[str]()
        for role, value, needs in self.named:
            cells = {name: cell for name in needs if (cell := _reach(row, name)) is not None} | row
            if cells.keys() & needs:
                key = f"{role}_{len(chosen)}" if role in chosen else role  # as in negative_2
                chosen[key], self.found[value] = _filled(where, value, cells), role
                used.update(needs, (name.partition(".")[0] for name in needs))
        return chosen, used

    def rows(self, path: Path, encoding: str) -> Rows:
        return ((where, self.assign(where, row)) for where, row in read_rows(path, encoding))


def _first_cells(path: Path, encoding: str) -> list[str]:
    line = _beginning(path, encoding).partition("\n")[0]
    return [cell.strip(' "') for cell in re.split("[,;\t]", line.lower())]


def text_files(cfg: Flags, paths: list[str], flag_name: str, columns: Columns, **kinds: Any) -> list[Path]:
    """The `data_files` of a trainer that takes plain text, which a table must not turn into unnoticed."""
    files = data_files(paths, flag_name, valid_data=cfg.valid_data, by_split=not cfg.is_format_1, **kinds)
    for path in files:
        if suffix(path) in _TABLES and not columns.holds_rows(path, cfg.encoding):
            cure = "name its columns with --fields, as in text=COLUMN, or rename it to .txt"
            is_header = all(re.fullmatch(r"[\w.-]*", cell, re.ASCII) for cell in _first_cells(path, cfg.encoding))
            require(cfg.is_resuming or not is_header, f"{path}:1: this header names none of {columns.roles}; {cure}")
            say(f"notice: {path} is read as plain text; {cure}")
    return files


def _reach(value: Any, name: str) -> Any:
    """What a dotted name, such as answers.text, finds inside a row, or in each item of a list."""
    if isinstance(value, list):
        return [_reach(item, name) for item in value]
    first, _, rest = name.partition(".")
    found = {key.lower(): item for key, item in value.items()}.get(first) if isinstance(value, dict) else None
    return _reach(found, rest) if rest else found


def _filled(where: str, value: str, row: Json) -> Any:
    """A column as it is, or a template with its columns filled in, where a number will do too."""

    def cell(braced: re.Match[str]) -> str:
        name = braced[1].strip().lower()
        return str(row[name]) if isinstance(row.get(name), int | float) else text_field(where, row, name)

    return _BRACED.sub(cell, value) if _BRACED.search(value) else row[value.strip().lower()]


def text_field(where: str, row: Json, name: str = "text") -> str:
    text = row.get(name)
    if not isinstance(text, str):
        found = f"it holds {json.dumps(text, default=str)[:40]}" if name in row else f"there are {list(row)[:10]}"
        fail(f"{where}: needs a field {name!r} that holds text; {found}")
    require(len(text) < MAX_LINE, f"{where}: {name!r} is over the limit of {MAX_LINE:,} characters; split it")
    require(not NOT_TEXT.search(text.replace("\0", "")), f"{where}: {name!r} holds half a surrogate pair; remove it")
    return text


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    return iter(lambda: list(itertools.islice(iterator, size)), [])


def text_parts(text: str, size: int = 500_000) -> Iterator[str]:
    """A tokenizer needs 200 bytes a character, so cut a long text between a word and a space, which changes no id."""
    start = 0
    while len(text) - start > size:
        words = re.compile(r".*\S(?=[ \t\n])", re.DOTALL).match(text, start, start + size)
        end = words.end() if words else start + size
        yield text[start:end]
        start = end
    yield text[start:]


def text_batches(records: Iterable[T]) -> Iterator[list[T]]:
    """Groups of about half a million characters: enough for a tokenizer's threads, and little memory."""
    group, size = [], 0
    for record in records:
        group.append(record)
        if (size := size + len(str(record)) + 100) > 500_000:
            yield group
            group, size = [], 0
    if group:
        yield group


# ---------------------------------------------------------------- Whole folders, and the data cache


def _file_digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(2**24):
                digest.update(block)
    return digest.hexdigest()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def remove(folder: Path) -> None:
    """Rename first, so that a folder under its real name is always whole."""
    doomed = folder.with_name(f".{folder.name}.old")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(doomed), ignore_errors=True)


def _helpers_of(folder: Path) -> tuple[Path, Path, Path]:
    """Where a folder's new content is written, where its old content waits, and the file that marks the swap."""
    name, beside = folder.name, folder.with_name
    return beside(f".{name}.partial"), beside(f"{name}.being-replaced"), beside(f"{name}.INCOMPLETE")


@contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `folder` once all of it is on disk. Only then does an older one go."""
    scratch, older, marker = _helpers_of(folder)
    try:
        marker.unlink(missing_ok=True)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        yield scratch
        for path in [*scratch.rglob("*"), scratch]:
            sync(path)
        # Blob storage renames a folder file by file, so a kill can leave a part of it under the real name.
        marker.write_text(f"While this file exists, {folder.name} may lack files. A run with --resume mends it.\n")
        if folder.exists():
            remove(older)
            folder.rename(older)
        sync(scratch.rename(folder).parent)
        marker.unlink()
        remove(older)
    except Exception as error:  # torch and safetensors each wrap a full disk in an exception of their own
        cause: BaseException = error
        while cause.__context__:
            cause = cause.__context__
        fail(f"could not write {folder}: {cause!r}; if the disk is full, free some space and run again")
    finally:
        if not os.path.exists(marker):
            shutil.rmtree(scratch, ignore_errors=True)


def _mend(folder: Path) -> None:
    """Make a folder whole again, after a kill in the renames of `whole_folder`."""
    say(f"notice: a save of {folder} was cut short; mending it")
    scratch, older, marker = _helpers_of(folder)
    if marker.exists() and folder.exists() and scratch.exists():  # between them, they hold all of the new content
        for path in sorted(scratch.rglob("*")):  # a folder comes before its files
            target = folder / path.relative_to(scratch)
            if path.is_dir():
                target.mkdir(exist_ok=True)
            else:
                path.replace(target)
    elif older.exists() and not folder.exists():
        older.rename(folder)
    marker.unlink(missing_ok=True)
    shutil.rmtree(scratch, ignore_errors=True)
    remove(older)


def require_whole(name: str) -> None:
    is_torn = os.path.exists(f"{os.path.realpath(name)}.INCOMPLETE")
    require(not is_torn, f"{name} is incomplete, since its save was cut short; --resume that run, which mends it")


@contextmanager
def cache_entry(cfg: Flags, key: object) -> Iterator[Path]:
    """Hold the lock of the cache folder for `key`: the first process to come builds it, and the others wait."""
    name = hashlib.sha256(repr((FORMAT, key)).encode()).hexdigest()[:24]
    folder = Path(cfg.cache_dir).expanduser() / name
    if os.path.exists(folder):  # then it is whole, and needs neither a lock nor the right to write
        yield folder
        return
    with or_fail(OSError, f"--cache_dir {cfg.cache_dir}", "choose a folder that can be written and locked"):
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = folder.with_suffix(".lock").open("w")
        fcntl.lockf(lock, fcntl.LOCK_EX)
    with lock:
        yield folder


def _stamps(files: list[Path]) -> list[Any]:
    parts = [part for file in files for part in (sorted(file.iterdir()) if file.is_dir() else [file])]
    return [(str(part.resolve()), part.stat().st_size, part.stat().st_mtime_ns) for part in parts]


def _mapped(path: Path, dtype: Any, checksums: dict[str, str]) -> np.ndarray:
    """A file of the cache. Checking a huge one at every start would take minutes, so that needs a reason."""
    array = np.asarray(np.memmap(path, dtype, "r") if path.stat().st_size else [], dtype)
    is_touched = path.stat().st_mtime > path.with_name("about.json").stat().st_mtime
    if (array.nbytes < 2**30 or is_touched) and hashlib.sha256(array.data).hexdigest() != checksums[path.name]:
        raise ValueError(f"its {path.name} have changed")
    return array


def capped(total: int, most: int, digest: str) -> tuple[Sequence[int], str]:
    """For --max_valid_samples: the examples to keep, evenly spread, and a new digest, so that best/ starts anew."""
    if not 0 < most < total:
        return range(total), digest
    return [index * total // most for index in range(most)], f"{digest}, {most} of it"


class Cache:
    """Arrays of different lengths, end to end in one memory-mapped file.

    `arrays` is a generator, and runs only if no cache exists for these files and this `key` (all else that decides
    its output). What it leaves in `counts`, `columns` and `notes` is stored too. `digest` names the content.
    """

    def __init__(
        self,
        cfg: Flags,
        files: list[Path],
        key: object,
        dtype: Any,
        arrays: Iterable[Any],
        counts: Any = None,
        columns: Columns | None = None,
        notes: Any = None,
    ) -> None:
        self.files, self.columns = files, columns or Columns()
        with cache_entry(cfg, (_stamps(files), cfg.encoding, cfg.fields, key)) as folder:
            if not folder.exists():
                say(f"preparing the data that begins with {files[0]}")
                with whole_folder(folder) as scratch:
                    self.write(scratch, (np.asarray(array, dtype) for array in arrays), counts)
                    update_json(scratch / "about.json", {"notes": [self.columns.found, self.columns.empty, notes]})
        with or_fail((OSError, ValueError, KeyError), f"the cache {folder} is damaged", "delete it"):
            about = json.loads((folder / "about.json").read_text())
            self.columns.found, self.columns.empty, self.notes = about["notes"]
            self.offsets = _mapped(folder / "offsets", np.int64, about["sha256"])
            self.values = _mapped(folder / "values", dtype, about["sha256"])
        self.digest: str = about["sha256"]["values"][:16]
        self.counts: Counter[str] = Counter(about["counts"])

    @staticmethod
    def write(folder: Path, arrays: Iterable[np.ndarray], counts: Counter[str] | None) -> None:
        end, bar = 0, progress("prepared", "B")
        with bar, (folder / "values").open("wb") as values, (folder / "offsets").open("wb") as offsets:
            offsets.write(np.int64(0).tobytes())
            for array in arrays:
                bar.update(values.write(array.tobytes()))
                end += len(array)
                offsets.write(np.int64(end).tobytes())
        checksums = {name: _file_digest([folder / name]) for name in ("values", "offsets")}
        update_json(folder / "about.json", {"format": FORMAT, "sha256": checksums, "counts": counts})

    def keep(self, count: int) -> None:
        """Only the arrays that `capped` keeps."""
        kept, self.digest = capped(len(self), count, self.digest)
        if len(kept) < len(self):
            arrays = [self[index] for index in kept]
            self.values, self.offsets = np.concatenate(arrays), np.cumsum([0, *map(len, arrays)])

    def report(self, flag_name: str, facts: str, example: str = "") -> None:
        """Say how the data was understood."""
        found, names = self.columns.found, ", ".join(map(str, self.files[:3]))
        is_sample = re.fullmatch("[0-9a-f]{24}", self.files[0].parent.name)  # it lies in the cache
        if flag_name == "--train_data" and not is_sample:
            self.columns.require_found()
        say(f"{flag_name}: {names}" + (f" and {len(self.files) - 3:,} more" if self.files[3:] else "") + f": {facts}")
        roles = {role: [name for name in found if found[name] == role] for role in (*self.columns.roles, "ignored")}
        listed = "; ".join(f"{role} {names}" for role, names in roles.items() if names) or "none, so read as it stands"
        say(f"  fields: {listed}" + (f"; {self.columns.empty:,} empty rows left out" if self.columns.empty else ""))
        if example:
            say(f"  example: {example}")

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]


def stdlib_definitions() -> Iterator[Any]:
    """The syntax trees of the standard library's documented functions and classes."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3", "encodings", "pydoc_data"}
    for path in sorted(root.rglob("*.py")):
        if left_out.isdisjoint(path.relative_to(root).parts):
            for node in ast.parse(path.read_bytes()).body:
                for inner in [node, *node.body] if isinstance(node, ast.ClassDef) else [node]:
                    if isinstance(inner, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(inner):
                        yield inner


def sample_prose() -> Iterator[dict[str, str]]:
    """Paragraphs of plain English from the language reference and from docstrings."""
    from pydoc_data.topics import topics

    for text in itertools.chain(topics.values(), map(ast.get_docstring, stdlib_definitions())):
        for paragraph in (" ".join(part.split()) for part in (text or "").split("\n\n")):
            paragraph = paragraph.translate(str.maketrans("‘’“”–—", "''\"\"--"))
            if len(paragraph) > 40 and re.fullmatch(r"[A-Z][a-zA-Z0-9 ,.;:'\"()-]*[.:]", paragraph):
                yield {"text": paragraph}


def use_sample(cfg: Flags, name: str, rows: Iterable[dict[str, str]]) -> None:
    """With no --train_data, point the data flags at `rows`, with one in twenty held out."""
    if cfg.train_data:
        return
    require(not cfg.fields or cfg.valid_data or cfg.is_resuming, "--fields needs --train_data")
    say(f"notice: no --train_data; using the built-in sample ({name} from Python's standard library)")
    with cache_entry(cfg, (name, sys.version, cfg.encoding)) as folder:
        if not folder.exists():
            lines = list(dict.fromkeys(json.dumps(row) + "\n" for row in rows))
            with whole_folder(folder) as scratch:
                (scratch / "valid.jsonl").write_text("".join(lines[::20]), cfg.encoding)
                del lines[::20]
                (scratch / "train.jsonl").write_text("".join(lines), cfg.encoding)
    cfg.train_data = [str(folder / "train.jsonl")]
    cfg.valid_data = cfg.valid_data or [str(folder / "valid.jsonl")]


# ---------------------------------------------------------------- Hardware and models


def pick_device() -> torch.device:
    """This rank's GPU, or the CPU if there is none. A GPU that fails to start is an error, not a cue for the CPU."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "CUDA initialization")  # the refusal below quotes it
        has_gpu = torch.cuda.is_available()
    if has_gpu:
        index = int(os.getenv("LOCAL_RANK", 0))
        require(index < torch.cuda.device_count(), "this node has more ranks than GPUs; start fewer")
        return torch.device("cuda", index)
    if torch.version.cuda and os.getenv("CUDA_VISIBLE_DEVICES") != "":
        try:
            torch.cuda.init()
        except RuntimeError as error:
            has_no_gpu = re.search("no NVIDIA driver|No CUDA GPUs|stub library", str(error))
            problem = f'torch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot start the GPU: "{error}"'
            cure = "install the build of torch that suits the driver, or set CUDA_VISIBLE_DEVICES= to use the CPU"
            require(has_no_gpu, f"{problem}; {cure}")
    return torch.device("cpu")


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "fp16" and device.type == "cpu":
        say("notice: fp16 is very slow on a CPU; using --precision auto")
        precision = "auto"
    if precision == "auto":
        precision = "bf16" if has_bf16(device) else "fp32"
    if precision == "bf16" and not has_bf16(device):
        say("notice: this hardware has no bf16 arithmetic; --precision fp32 would be several times faster")
    return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


class _MuonInFp32(torch.optim.Muon):
    """Muon casts to bf16 to orthogonalise. Hardware without bf16 is tens of times faster if that cast only copies."""

    class _NoCast(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return args[0].clone() if function is Tensor.bfloat16 else function(*args, **(kwargs or {}))

    def step(self, closure: Any = None) -> Any:
        with self._NoCast():
            return super().step(closure)


def keep_freed_memory() -> None:
    """glibc gives freed tensors back to the system, and mapping their pages anew takes a fifth of a CPU's step."""
    mmap_threshold, trim_threshold, libc = -3, -1, ctypes.CDLL(None)
    if platform.libc_ver()[0] == "glibc" and libc.mallopt(mmap_threshold, 200 * 2**20):  # larger ones would fragment
        libc.mallopt(trim_threshold, -1)


def loading(cfg: Flags) -> Any:
    """The hub, the config and the weights each fail in their own way."""
    overrides = f" with --config_overrides {cfg.config_overrides}" if cfg.config_overrides else ""
    is_folder = os.path.exists(os.path.join(cfg.model_name_or_path, "config.json"))
    cure = "" if is_folder else "give a name on the hub, or a folder that holds config.json, such as RUN/final"
    return or_fail(Exception, f"--model_name_or_path {cfg.model_name_or_path}{overrides} does not load", cure)


def _overrides(cfg: Flags) -> Json:
    overrides: Json = {}
    for name, _, value in (item.strip().partition("=") for item in cfg.config_overrides.split(",") if item):
        is_new = name not in overrides or cfg.is_format_1
        require(value and is_new, f"--config_overrides: give {name!r} once, as {name}=VALUE")
        overrides[name] = value
        with suppress(ValueError):
            overrides[name] = json.loads(value.lower())
    return overrides


def load_config(cfg: Flags) -> Any:
    """The model's config, with --config_overrides and --dropout applied."""
    require_whole(cfg.model_name_or_path)
    with loading(cfg):
        kind = type(transformers.AutoConfig.from_pretrained(cfg.model_name_or_path, trust_remote_code=False))
        settings, overrides = kind.get_config_dict(cfg.model_name_or_path)[0], _overrides(cfg)
        if overrides and not cfg.is_format_1:
            # A config.json also holds settings that nothing reads, and ones that were derived from others, which would
            # outvote an override. So build the config without either, before and after, and carry over the difference.
            names = inspect.signature(kind).parameters.keys() & settings.keys() - {
                "layer_types"
            }  # it follows the depth
            declared = {name: settings[name] for name in names}
            before, after = kind(**declared), kind(**declared | overrides).to_dict()
            for name in overrides:
                require(hasattr(before, name), f"--config_overrides: {name!r} is no setting of this model")
            was = before.to_dict()
            settings |= {name: value for name, value in after.items() if value != was.get(name)}
        config = kind.from_dict(settings | overrides)
    problem = f"--model_name_or_path: a {config.model_type} has no vocabulary, or keeps it in a text_config"
    require(hasattr(config, "vocab_size"), f"{problem}; save its text model alone, and give that")
    for name, value in config.to_dict().items():
        is_rate = re.search("dropout|pdrop", name) and type(value) in (int, float)
        if is_rate or name == "use_cache":
            cfg.source_settings[name] = value
        if is_rate and cfg.dropout is not None:
            setattr(config, name, cfg.dropout)
    return config


def load_tokenizer(cfg: Flags, config: Any) -> Any:
    """Its `source_files` are for exports: saved anew, a tokenizer no longer loads in older libraries."""
    with loading(cfg):
        tokenizer = transformers.AutoTokenizer.from_pretrained(cfg.model_name_or_path, trust_remote_code=False)
        folder = Path(transformers.utils.cached_file(cfg.model_name_or_path, "config.json")).parent
        names = ["tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*", "*.model"]
        paths = [path for name in (*names, *tokenizer.vocab_files_names.values()) for path in folder.glob(name)]
        tokenizer.source_files = {path.name: path.read_bytes() for path in paths}
    # For a folder with no tokenizer files, transformers makes up a tokenizer of special tokens alone.
    require(len(tokenizer) > len(tokenizer.all_special_ids) + 1, f"{cfg.model_name_or_path} holds no tokenizer")
    tokenizer.table_size = config.vocab_size
    fits = all(index in tokenizer.added_tokens_decoder for index in range(config.vocab_size, len(tokenizer)))
    cure = "run/vocabulary.py makes a model folder whose tokenizer fits a small vocabulary"
    require(fits, f"the tokenizer's {len(tokenizer)} ids exceed the model's vocab_size; {cure}")
    return tokenizer


def require_embedded(tokenizer: Any, ids: list[int]) -> None:
    """A tokenizer may have added tokens that the model lacks, as long as no text holds them."""
    if max(ids, default=0) >= getattr(tokenizer, "table_size", math.inf):
        fail(f"the data holds {tokenizer.convert_ids_to_tokens(max(ids))!r}, which the model lacks; remove it")


def tokenizer_key(tokenizer: Any) -> str:
    return tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else repr(sorted(tokenizer.get_vocab().items()))


def load_model(cfg: Flags, auto_class: Any, config: Any, dtype: torch.dtype = torch.float32) -> Any:
    """A model in `dtype`, whatever precision its files hold, and the same on every rank."""
    torch.manual_seed(cfg.seed)
    if own_code := vars(config).pop("auto_map", None):
        say("notice: the model's auto_map names code of its own; the stock class is used, and exported without that")
    with loading(cfg):
        if cfg.from_scratch:
            model = auto_class.from_config(config, dtype=dtype)
        else:
            adapter = not cfg.is_resuming and transformers.utils.find_adapter_config_file(cfg.model_name_or_path)
            require(not adapter, f"{cfg.model_name_or_path} holds an adapter; merge it first, with merge_and_unload")
            # By default, transformers would fetch kernels from the hub once the model is on a GPU.
            model, report = auto_class.from_pretrained(
                cfg.model_name_or_path, config=config, dtype=dtype, use_kernels=False, output_loading_info=True
            )
            if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
                is_foreign = own_code or len(missing) > len(model.state_dict()) / 2
                problem = f"{cfg.model_name_or_path} is no stock {type(model).__name__}: it lacks {missing[:2]}"
                require(not is_foreign or cfg.config_overrides or cfg.is_resuming, problem)
                say(f"notice: {len(missing)} weights are not in the model's files and start at random: {missing[:3]}")
            if unused := sorted(report["unexpected_keys"]):
                say(f"notice: {len(unused)} weights of the model's files are not trained or exported: {unused[:3]}")
        if cfg.gradient_checkpointing:
            enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)  # renamed
            enable({"use_reentrant": False})
    for parameter in model.parameters():  # converted files hold transposed views, which fused optimisers misread
        parameter.data = parameter.data.contiguous()
    for module in list(model.modules()):
        if isinstance(getattr(module, "act", None), transformers.activations.NewGELUActivation):
            module.act = nn.GELU("tanh")  # the same function in one kernel, not eight
    return model.train()


@contextmanager
def trial(cfg: Flags, model: Any) -> Iterator[None]:
    """Around one pass at the longest length: refuse now a model that cannot run, or that ignores an override."""
    overrides = {} if cfg.is_format_1 else _overrides(cfg)
    for name, value in overrides.items():
        actual = getattr(model.config, name)
        if name == "tie_word_embeddings" and (head := model.get_output_embeddings()):
            actual = head.weight is model.get_input_embeddings().weight
        require(actual == value, f"--config_overrides: {name} is {actual} in this run, not {value}; leave it out")
    model.eval()
    problem = f"--model_name_or_path {cfg.model_name_or_path} does not run with these settings and lengths"
    with or_fail(Exception, problem), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield
    model.train()


def update_json(path: Path, changes: Json) -> None:
    content = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(content | changes, indent=2) + "\n")


def save_model(model: Any, tokenizer: Any, cfg: Flags, folder: Path, weights: dict[str, Tensor] | None = None) -> None:
    """A Hugging Face folder, with the source's own tokenizer files, and its dropout in place of this run's."""
    model.save_pretrained(folder, state_dict=weights)
    update_json(folder / "config.json", cfg.source_settings)
    if hasattr(tokenizer, "source_files"):
        for name, content in tokenizer.source_files.items():
            (folder / name).write_bytes(content)
    elif tokenizer is not None:
        tokenizer.save_pretrained(folder)


def unchecked_mask(build: Callable[..., Any], **options: Any) -> Any:
    """Trainers pass a mask only where they have padded, so the host need not wait to see whether it is all ones."""
    if options["attention_mask"] is not None:
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return build(**options)


def pick_attention(cfg: Flags, config: Any, world: World, length: int | None) -> None:
    """Set the fastest attention of transformers for causal rows of one `length`, or with None for padded rows.

    It goes under a name of our own, so that other models in the process keep the stock masks.
    """
    if config._attn_implementation or type(config) not in transformers.MODEL_MAPPING:
        return  # the user has chosen, or the model will be refused
    model_class = transformers.MODEL_MAPPING[type(config)]
    code = vars(sys.modules[model_class.__module__])
    # On short rows a CPU's fused bf16 kernel takes two or three times as long as eager attention. But that rounds its
    # scores to bf16, and a trained GPT-2's pass 128, where they would go in steps of 1.
    is_trained_decoder = not cfg.from_scratch and (length or config.model_type == "gpt2")
    needs_precision = is_trained_decoder or getattr(config, "reorder_and_upcast_attn", False)
    eager_suits = not needs_precision and (length or 0) <= 600
    eager = world.device.type == "cpu" and world.dtype == torch.bfloat16 and eager_suits
    if not {"ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"} <= code.keys() or not model_class._supports_sdpa:
        config._attn_implementation = "eager" if eager else None  # such a model knows only the stock names
        return
    name = config._attn_implementation = f"eager_bf16_{config.model_type}" if eager else "sdpa_unchecked"
    attention = code["eager_attention_forward"] if eager else code["ALL_ATTENTION_FUNCTIONS"]["sdpa"]
    build = (lambda **options: eager_mask(**options | {"dtype": torch.bfloat16})) if eager else sdpa_mask
    transformers.AttentionInterface.register(name, attention)
    transformers.AttentionMaskInterface.register(name, functools.partial(unchecked_mask, build))


def skip_masks(config: Any) -> None:
    """Promise that a causal model will get no padding. The host then need not wait to see whether it needs a mask."""
    if config._attn_implementation == "sdpa_unchecked":  # a name with no mask function of its own never gets a mask
        transformers.AttentionInterface.register("sdpa_unmasked", transformers.AttentionInterface()["sdpa"])
        config._attn_implementation = "sdpa_unmasked"


def compile_blocks(model: nn.Module, dynamic: bool | None = None) -> None:
    """Compile in place, block by block: equal blocks share one graph, and the weights keep their names."""
    # Training or not, padded or not, one row or more: each needs a graph, and past the limit of 8 none is compiled.
    torch._dynamo.config.recompile_limit = 64
    # DDP would cut a block's graph at the edges of its buckets. Its sums still overlap the blocks that come after.
    torch._dynamo.config.optimize_ddp = False
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    for block in blocks or [model]:
        # torch's own random numbers: two compiled graphs need not draw the same dropout, and a replay depends on it.
        block.compile(dynamic=dynamic, options={"fallback_random": True})


# ---------------------------------------------------------------- Checkpoints

_NOT_RECALLED = (
    *("output_dir", "cache_dir", "prompt", "compile", "gpus", "num_gpu_per_node", "num_node", "num_workers"),
    *("mp_workers", "batch_size", "micro_batch_size", "valid_batch_size", "chunk_sizes"),
)


def on_rank_zero(function: Callable[..., T]) -> Callable[..., T]:
    """Every rank calls, rank 0 does the work, and all get its result. If it fails, all leave, not just rank 0."""

    @functools.wraps(function)
    def shared(*arguments: Any, **keywords: Any) -> T:
        outcome: list[Any] = [None]
        try:
            outcome[0] = function(*arguments, **keywords) if dist.get_rank() == 0 else None
        except SystemExit as leaving:
            outcome[0] = leaving
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], SystemExit):
            raise outcome[0]
        return outcome[0]

    return shared


def distinct_weights(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, with a tied weight under its first name only."""
    first: dict[Tensor, str] = {}
    for name, weight in model.state_dict(keep_vars=True).items():
        first.setdefault(weight, name)
    return {name: weight.detach() for weight, name in first.items()}


def gathered(state: Any) -> Any:
    """A nest of dicts and lists with every sharded tensor made whole on rank 0. All ranks must call it."""
    if isinstance(state, DTensor):
        whole = state.full_tensor()
        return whole.cpu() if dist.get_rank() == 0 else None
    if isinstance(state, dict):
        return {key: gathered(value) for key, value in state.items()}
    return [gathered(value) for value in state] if isinstance(state, list) else state


def placed_like(saved: Any, parameter: Tensor) -> Any:
    """This rank's part of a saved tensor, sharded as `parameter` is, and no longer tied to the file."""
    if isinstance(parameter, DTensor) and saved.shape == parameter.shape:
        saved = distribute_tensor(saved, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return saved.clone(memory_format=torch.contiguous_format) if isinstance(saved, Tensor) else saved


def intact(checkpoint: Path) -> bool:
    """torch.save writes a zip file with checksums, which torch.load does not look at."""
    try:
        with zipfile.ZipFile(checkpoint / "state.pt") as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, FileNotFoundError, EOFError, ValueError, NotImplementedError):
        return False


def lock_output(folder: Path) -> Any:
    """The lock lasts while the result is held, and ends with the process, however that ends."""
    with or_fail(OSError, f"--output_dir {folder}", "choose a folder that can be written"):
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        fail(f"--output_dir {folder} is in use; end that job or choose another folder. Ranks start by torchrun")
    except OSError as error:
        say(f"notice: --output_dir cannot be locked ({error.strerror}); do not give it to a second job")
    return lock


def _absolute(path: Any) -> Any:
    if isinstance(path, list):
        return list(map(_absolute, path))
    return os.path.abspath(path) if isinstance(path, str) and os.path.exists(path) else path


def _to_recall(flags: Json) -> Json:
    """The flags that are not about the machine, with paths that hold in any directory."""
    return {
        name: _absolute(value) if name.endswith(("_data", "_dir", "_path", "_file")) else value
        for name, value in flags.items()
        if name not in _NOT_RECALLED
    }


def _saved_flags(output_dir: str) -> tuple[int | None, Json]:
    """The format under which the run in `output_dir` began, and the flags that its newest checkpoint hands on."""
    folder = Path(output_dir, "checkpoints")
    unmended = [_helpers_of(marker.with_suffix(""))[0] for marker in folder.glob("step_*.INCOMPLETE")]  # torn saves
    for checkpoint in [*sorted(folder.glob("step_*[0-9]"), reverse=True), *unmended]:
        with suppress(Exception):  # a damaged one; `Checkpoints` says so
            state = _load_state(checkpoint)
            settings = state.get("settings")
            if settings is None:  # format 1 has only what may not change, with digests in place of two flags
                settings = {name: v for name, v in state["fixed"].items() if name not in ("train_data", "font_file")}
            return state.get("begun_in", 1), _flags_of_run_json(output_dir) | settings
    return None, {}


def _load_state(checkpoint: Path) -> Any:
    return torch.load(checkpoint / "state.pt", "cpu", weights_only=True, mmap=True)


def _flags_of_run_json(output_dir: str) -> Json:
    """Those that were given. Checkpoints of formats 1 and 2 hold only a few flags."""
    with suppress(OSError, ValueError, KeyError):
        flags = json.loads(Path(output_dir, "run.json").read_bytes())["flags"]
        names = [name for name in flags["given"] if name != "max_steps" or flags[name] > 0]  # 0 was only an export
        return _to_recall({name: flags[name] for name in names}) | {"given": names}
    return {}


def _model_identity(name: str, weights: bool) -> str:
    """A folder is known by its content, wherever it lies, and a model of the hub by its name."""
    folder, patterns = Path(name), ["config.json"]
    if weights:
        described = [path.name for path in folder.glob("*.pt") if path.with_suffix(".json").exists()]
        patterns += ["*.safetensors", "pytorch_model*.bin", "[0-9]_*/*.*", *described]
    files = sorted(file for pattern in patterns for file in folder.glob(pattern)) if name else []
    return f"files {_file_digest(files)[:16]}" if files else name


class Checkpoints:
    """Owns --output_dir for this job. `step` is the step to go on from, and `progress` is saved with the weights.

    A resumed run may not change the model, the seed, the batch, the flags named in `fixed`, or the content behind
    `digests`. It may change `judge`, which says what its scores measure, and then the best score so far is forgotten.
    Those flags and the `recalled` ones are stored as they are now, and the others as they were parsed.
    """

    def __init__(
        self,
        cfg: Flags,
        world: World,
        fixed: str | Sequence[str],
        judge: object,
        recalled: Sequence[str] = (),
        **digests: str,
    ) -> None:
        self.cfg, self.rank, self.folder = cfg, world.rank, Path(cfg.output_dir)
        names = ("model_name_or_path", "from_scratch", "config_overrides", "seed", "global_batch_size", *_names(fixed))
        data = [name for name in ("train_data", "valid_data") if cfg._as_parsed[name]]  # the built-in sample is none
        current = {name: getattr(cfg, name) for name in (*names, *recalled, *data, "given")}
        self.settings = json.loads(json.dumps(_to_recall(cfg._as_parsed | current)))  # so that it loads without code
        self.fixed = {name: getattr(cfg, name) for name in names} | digests
        self.step: int = self.claim()
        self.progress: Json = self.read()["progress"] if self.step else {}
        self.new_judge = self.progress.get("judge", judge) != judge
        self.progress["judge"] = judge
        if self.new_judge and self.progress.pop("best", None) is not None and not cfg.only_exports:
            say("notice: the validation data or the measure has changed, so best/ and any ranking of epochs start anew")

    def path(self, step: int) -> Path:
        return self.folder / "checkpoints" / f"step_{step:06d}"

    def saved_steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(\d{6,})", path.name) for path in self.folder.glob("checkpoints/*"))
        return sorted(int(name[1]) for name in names if name)

    @on_rank_zero
    def claim(self) -> int:
        """Lock the folder, refuse what would lose work, and return the step of the newest intact checkpoint."""
        self.lock, where = lock_output(self.folder), f"--output_dir {self.folder}"
        for sign in [*self.folder.glob("*"), *self.folder.glob("epochs/*"), *self.folder.glob("checkpoints/*")]:
            if re.fullmatch(r"(final|best|epoch_\d+|step_\d+)\.(being-replaced|INCOMPLETE)", sign.name):
                _mend(sign.with_suffix(""))
        steps = self.saved_steps()
        has_models = any((self.folder / name).exists() for name in ("final", "best", "epochs"))
        if has_models and not steps:
            require((self.folder / "run.json").exists(), f"{where} holds a model from elsewhere; choose another")
            orphaned = (self.folder / ".trained").exists()
            require(not orphaned, f"{where} holds a trained model and no checkpoint to resume; choose another")
        require(self.cfg.resume or not (steps or has_models), f"{where} holds a run; add --resume or choose another")
        self.step = next((step for step in reversed(steps) if intact(self.path(step))), 0)
        require(self.step or not steps, f"every checkpoint in {self.folder} is damaged; restore one or start anew")
        self.fixed = self._with_identities(self.fixed)  # on rank 0 alone, which also writes it
        if self.step:
            self._refuse_changes()
        for step in (step for step in steps if step > self.step):
            say(f"notice: {self.path(step)} is damaged; going back to step {self.step}")
            remove(aside := self.path(step).with_suffix(".damaged"))
            self.path(step).rename(aside)
        for leftover in [*self.folder.glob("*/.step_*"), *self.folder.glob("*/.epoch_*")]:  # of a killed save
            shutil.rmtree(leftover, ignore_errors=True)
        (self.folder / "STOPPED").unlink(missing_ok=True)
        return self.step

    def _with_identities(self, fixed: Json) -> Json:
        """The path of each model replaced by its identity."""
        shape_only = "model_name_or_path" if self.cfg.from_scratch else None
        return fixed | {
            name: _model_identity(fixed[name], name != shape_only) for name in fixed if name.endswith("_path")
        }

    def _refuse_changes(self) -> None:
        state = self.read()
        earlier = self._with_identities(state["fixed"]) if state["format"] == 1 else state["fixed"]
        for name, was in earlier.items():
            now = self.fixed.get(name)
            if was == now or (self.cfg.only_exports and name in ("train_data", "global_batch_size")):
                continue
            cure = (
                "undo that, or name outright the files that the run began on, or export it with --resume --max_steps 0"
            )
            require(
                name != "train_data", f"--resume: --train_data, or the way in which it is read, has changed; {cure}"
            )
            fail(f"--resume: --{name} has changed ({was!r}, now {now!r}); undo that or start anew")

    def read(self) -> Json:
        path = self.path(self.step)
        require(path.exists(), f"rank {self.rank} cannot see {path}; --output_dir must be on a shared file system")
        state = _load_state(path)
        require(state["format"] <= FORMAT, f"{path} was written by a newer release; upgrade to resume it")
        return state

    def attach(self, model: nn.Module, optimizers: Sequence[Any], scaler: torch.amp.GradScaler) -> None:
        """Name what is to be saved, and fill it from the checkpoint if there is one. Flags still set the rates."""
        self.model, self.optimizers, self.scaler = model, optimizers, scaler
        if not self.step:
            return
        state, weights = self.read(), distinct_weights(model)
        same = {name: w.shape for name, w in weights.items()} == {name: w.shape for name, w in state["model"].items()}
        require(same, "--resume: --model_name_or_path has changed its shape; undo that or start anew")
        for name, weight in weights.items():
            weight.copy_(placed_like(state["model"][name], weight))
        for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            mine = {i: {key: placed_like(value, parameters[i]) for key, value in saved[i].items()} for i in saved}
            optimizer.load_state_dict({**optimizer.state_dict(), "state": mine})
        if state["scaler"]:
            scaler.load_state_dict(state["scaler"])
        say(f"resumed from {self.path(self.step)}")

    def save(self, step: int, stopping: bool = False) -> None:
        state = {
            "format": FORMAT,
            "begun_in": self.cfg.begun_in or FORMAT,
            "settings": self.settings,
            "fixed": self.fixed,
            "progress": self.progress,
            "model": gathered(distinct_weights(self.model)),
            "optimizers": gathered([optimizer.state_dict()["state"] for optimizer in self.optimizers]),
            "scaler": self.scaler.state_dict(),
        }
        self.write(step, state, stopping)

    @on_rank_zero
    def write(self, step: int, state: Json, stopping: bool) -> None:
        with whole_folder(self.path(step)) as scratch, (scratch / "state.pt").open("wb") as file:
            torch.save(state, file)
        (self.folder / ".trained").touch()  # stays when the user deletes the checkpoints, and so guards final/
        if self.cfg.keep_checkpoints:
            newest_first = sorted(self.saved_steps(), reverse=True)
            for old in newest_first[self.cfg.keep_checkpoints :]:
                remove(self.path(old))
        if stopping:  # job scripts requeue by this marker, since torchrun's exit status tells them nothing
            (self.folder / "STOPPED").write_text(f"{step}\n")
            say(f"stopped by a signal; saved {self.path(step)}. Continue with --resume")

    def improved(self, score: float) -> bool:
        """Whether `score` is the lowest of the run so far."""
        better = score < self.progress.get("best", math.inf)
        if better:
            self.progress["best"] = score
        return better


# ---------------------------------------------------------------- The log


def peak_memory_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def describe(values: Json) -> str:
    def short(value: Any) -> str:
        return format(value, ".0f" if abs(value) > 999 else ".4g") if isinstance(value, float) else repr(value)

    return "  ".join(f"{name} {short(value)}" for name, value in values.items())


def announce(cfg: Flags, world: World, steps: int, examples: int, unit: str, idle: dict[Any, Any]) -> None:
    """Say what will happen. `idle` maps names of flags to whether they have no effect in this run."""
    batch, precision = cfg.global_batch_size, str(world.dtype).removeprefix("torch.")
    say(
        f"{world.size} x {world.device.type}, {precision}, global batch {batch:,}, {steps:,} steps, "
        f"{examples:,} {unit} ({steps * batch / max(1, examples):.3g} epochs)"
    )
    if steps and batch > examples:
        say("notice: the global batch is larger than the data set, so examples repeat within a step")
    idle = {"eval_steps": not cfg.valid_data, "max_valid_samples": not cfg.valid_data, **idle}
    unused = {name for names, is_idle in idle.items() if is_idle for name in _names(names)}
    if names := [f"--{name}" for name in cfg.given if name in unused]:
        say(f"notice: no effect in this run: {', '.join(names)}")


def _replace(path: Path, text: str) -> None:
    scratch = path.with_name(f".{path.name}")
    scratch.write_text(text)
    sync(scratch)
    scratch.replace(path)


class Wandb:
    def __init__(self, cfg: Flags, run_id: str, name: str) -> None:
        import wandb

        name, folder = os.getenv("WANDB_NAME", name), os.getenv("WANDB_DIR", cfg.output_dir)
        self.run = wandb.init(id=run_id, resume="allow", name=name, dir=folder, config=asdict(cfg))
        self.run.define_metric("*", step_metric="step")  # its own step cannot go back on a resume
        self.image, self.close = wandb.Image, self.run.finish

    def send(self, step: int, values: Json) -> None:
        self.run.log({"step": step} | {name: self.image(v) if name == "picture" else v for name, v in values.items()})


class TensorBoard:
    def __init__(self, cfg: Flags, start: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.board = SummaryWriter(Path(cfg.output_dir, "tensorboard"), purge_step=start + 1 if start else 0)
        self.close = self.board.close

    def send(self, step: int, values: Json) -> None:
        for name, value in values.items():
            if name == "picture":
                self.board.add_image(name, value, step, dataformats="HW")
            else:
                (self.board.add_text if isinstance(value, str) else self.board.add_scalar)(name, value, step)
        self.board.flush()


class Log:
    """run.json, metrics.jsonl, the terminal and the trackers, for a run that goes on from step `start`."""

    def __init__(self, cfg: Flags, world: World, start: int, steps: int, name: str = "") -> None:
        self.cfg, self.device, self.steps, self.folder = cfg, world.device, steps, Path(cfg.output_dir)
        self.trackers: dict[str, Wandb | TensorBoard] = {}
        self.scores: Json = {}  # the latest of each measure
        if start > steps > 0:
            say(f"notice: the run is at step {start:,}, already past {steps:,}, so nothing is trained")
        self.begin(start, name or self.folder.name)
        self.bar = tqdm(initial=start, total=steps, unit="step", disable=world.rank > 0 or None, leave=False)
        gc.collect()
        gc.freeze()  # until `close`; else every few large batches the collector spends 0.25 s on torch's own objects
        self.clock = time.perf_counter()
        self.durations: list[float] = []  # of the steps since the last row

    @on_rank_zero
    def begin(self, start: int, name: str) -> None:
        with self.metrics() as file:
            run_id = self._write_run(start)
            self._cut_back(file, start)
        self._open_trackers(start, run_id, name)

    def _write_run(self, start: int) -> str:
        """Write run.json, and return the run's id, which a resume keeps."""
        run_id, path = os.getenv("WANDB_RUN_ID") or os.urandom(6).hex(), self.folder / "run.json"
        if self.cfg.resume:
            with suppress(OSError, ValueError, KeyError):
                run_id = json.loads(path.read_bytes())["id"]
        versions = {module.__name__: module.__version__ for module in (torch, transformers, np)}
        run = {
            "format": FORMAT,
            "id": run_id,
            "flags": asdict(self.cfg) | {"begun_in": self.cfg.begun_in},
            "versions": versions,
        }
        if not (start and start >= self.steps and path.exists()):  # else its flags are those that trained the model
            _replace(path, json.dumps(run, indent=2) + "\n")
        return run_id

    def _cut_back(self, file: BinaryIO, start: int) -> None:
        """Keep the rows of metrics.jsonl up to step `start`."""
        file.seek(0)
        kept = []
        for line in file if start else ():
            with suppress(ValueError, KeyError, TypeError):  # a blank line, or one that a kill cut short
                row = json.loads(line)
                if row["step"] <= start:
                    kept.append(json.dumps(row) + "\n")
                    if "loss" not in row:
                        self.scores |= row
        _replace(self.folder / "metrics.jsonl", "".join(kept))

    def _open_trackers(self, start: int, run_id: str, name: str) -> None:
        wanted = "wandb" in self.cfg.report_to or (os.getenv("WANDB_PROJECT") and importlib.util.find_spec("wandb"))
        if wanted and os.getenv("WANDB_DISABLED", "").lower() not in ("true", "1", "yes", "on"):
            with self.optional("wandb"):
                self.trackers["wandb"] = Wandb(self.cfg, run_id, name)
        if "tensorboard" in self.cfg.report_to:
            with self.optional("tensorboard"):
                self.trackers["tensorboard"] = TensorBoard(self.cfg, start)

    @contextmanager
    def optional(self, name: str) -> Iterator[None]:
        """A tracker that fails is dropped, and training goes on."""
        try:
            yield
        except Exception as error:
            self.trackers.pop(name, None)
            say(f"notice: going on without {name}: {error!r}")

    @contextmanager
    def metrics(self) -> Iterator[BinaryIO]:
        with (
            or_fail(OSError, f"could not write in {self.folder}", "free some space there, then --resume"),
            (self.folder / "metrics.jsonl").open("a+b") as file,
        ):
            yield file

    @on_rank_zero
    def write(self, step: int, values: Json) -> Json:
        """Returns the row as it was written. A "picture" among the values goes to the trackers alone."""
        values = {name: v.item() if isinstance(v, Tensor | np.generic) else v for name, v in values.items()}
        # JSON has no word for infinity, which is the norm of a step that loss scaling skipped.
        row = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}
        row.pop("picture", None)
        with self.metrics() as file:
            file.write(json.dumps({"step": step, **row}).encode() + b"\n")
        for name, tracker in list(self.trackers.items()):
            with self.optional(name):
                tracker.send(step, values)
        return row

    def train(self, step: int, *, tokens_per_sample: int = 0, **values: Any) -> None:
        """Call after every step; writes a row every --log_steps."""
        self.bar.update()
        self.durations.append(time.perf_counter() - self.clock)
        self.clock += self.durations[-1]
        if not due(step, self.cfg.log_steps, self.steps):
            return
        values["samples_per_s"] = self.cfg.global_batch_size * len(self.durations) / sum(self.durations)
        if tokens_per_sample:
            values["tokens_per_s"] = values["samples_per_s"] * tokens_per_sample
        values["peak_memory_mb"] = peak_memory_mb(self.device)
        self.durations.clear()
        row = self.write(step, values)
        if self.bar.disable:
            say(f"step {step}/{self.steps}  {describe(row)}")
        else:
            self.bar.set_postfix(loss=row["loss"], refresh=False)

    def evaluation(self, step: int, scores: Json) -> None:
        row = {"step": step} | self.write(step, scores)
        self.scores |= row
        say(describe(row))
        self.clock = time.perf_counter()  # the time of an evaluation is not the next step's

    def close(self, finished: bool) -> None:
        self.bar.close()
        for name, tracker in list(self.trackers.items()):
            with self.optional(name):
                tracker.close()
        gc.unfreeze()
        _leave_ranks()
        if finished:
            scores = describe({name: value for name, value in self.scores.items() if not isinstance(value, str)})
            say(f"the model is in {self.folder / 'final'}" + (f"; at {scores}" if scores else ""))
            while _callers_handlers:  # a stopped run keeps ours, since a launcher may repeat its signal
                signal.signal(*_callers_handlers.popitem())
