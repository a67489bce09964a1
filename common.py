"""What every training step needs: flags, ranks, the order of examples, the schedule and the loss over a vocabulary.

It opens no file and imports nothing else of this project. What touches the disk is in trainer_io/.
"""

import argparse
import atexit
import ctypes
import functools
import itertools
import math
import os
import platform
import re
import signal
import sys
import textwrap
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, NoReturn, TypeVar, get_args, get_type_hints

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm
from transformers.hf_argparser import HfArg, HfArgumentParser

T = TypeVar("T")
C = TypeVar("C", bound="Flags")
Json = dict[str, Any]  # a row of a file, a model's settings, flags or scores

# ---------------------------------------------------------------- Flags

# A flag of such a type is refused unless it is at least the first number and below the second.
Count = Annotated[int, 0, 2**64]
Size = Annotated[int, 1, 2**24]
Amount = Annotated[float, 0, math.inf]
Fraction = Annotated[float, 0, 1]


def flag(default: Any, help: str, *aliases: str) -> Any:
    initial = {"default_factory": default.copy} if isinstance(default, list) else {"default": default}
    return HfArg(help=help, aliases=list(aliases), **initial)


@dataclass
class Flags:
    """The flags of every trainer. Each trainer's Config adds its own, and restates those whose default differs."""

    model_name_or_path: str = flag("", "Hugging Face model name or folder")
    train_data: list[str] = flag([], "files or folders; with none, a built-in sample")
    valid_data: list[str] = flag([], "files or folders to evaluate on")
    output_dir: str = flag("out", "where the run's files go")
    resume: bool = flag(False, "continue the run in --output_dir, if there is one, with its flags")
    max_steps: Count | None = flag(None, "length of the run; 0 only evaluates and exports")
    global_batch_size: Size = flag(32, "examples in a step, over all processes")
    lr: Amount = flag(1e-4, "peak learning rate")
    warmup: Amount = flag(0.1, "learning rate warm-up: a fraction of the run below 1, a number of steps from 1 up")
    weight_decay: Amount = flag(0.01, "weight decay of matrices; biases and norms have none")
    max_grad_norm: Amount = flag(1.0, "clip the gradient to this norm; 0 does not clip")
    dropout: Fraction | None = flag(None, "dropout rate; by default the model's own")
    seed: Count = flag(42, "decides initial weights, the order of examples and all noise")
    from_scratch: bool = flag(False, "start from random weights, and not from those of the named model")
    config_overrides: str = flag("", "changes to the model's config, such as n_layer=4,n_embd=256")
    keep_layer_types: bool = flag(True, "if an override changes the number of layers, keep the pattern of their kinds")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = flag("auto", "auto is bf16 where the hardware has it")
    compile: bool = flag(False, "use torch.compile")
    gradient_checkpointing: bool = flag(False, "recompute activations to save memory")
    train_weights: list[float] = flag([], "each --train_data path's proportion of the examples, such as 3 1")
    fields: list[str] = flag([], "your names of columns, as in text=body, query=title or 'source=Q: {question}'")
    encoding: str = flag("utf-8", "of all data files; Windows often saves cp1252 or utf-16")
    cache_dir: str = flag("~/.cache/reference-trainers", "where prepared data is kept")
    log_steps: Count = flag(10, "steps between rows of training metrics")
    eval_steps: Count = flag(1000, "steps between evaluations; 0 is only at the start and the end")
    max_valid_samples: Count = flag(0, "evaluate on this many examples, the same ones each time; 0 takes all")
    save_steps: Count = flag(1000, "steps between checkpoints; 0 is only at the end")
    keep_checkpoints: Count = flag(3, "checkpoints to keep; 0 keeps all")
    report_to: list[str] = flag([], "trackers that get the metrics: wandb, tensorboard or both")

    given: list[str] = field(default_factory=list, init=False)  # the flags that stood on this run's command lines
    is_resuming: bool = field(default=False, init=False)  # from a checkpoint
    NOT_RESTORED: ClassVar[tuple[str, ...]] = ("compile", "cache_dir")  # by --resume, since they are about the machine

    def __post_init__(self) -> None:
        for name, hint in (*Flags.__annotations__.items(), *get_type_hints(type(self), include_extras=True).items()):
            value = getattr(self, name)
            for kind in (hint, *get_args(hint)):  # it may stand in a union with None
                if value is not None and hasattr(kind, "__metadata__"):
                    low, below = kind.__metadata__
                    require(low <= value < below, f"--{name} must be at least {low} and below {below:,}, not {value}")
        require(set(self.report_to) <= {"wandb", "tensorboard"}, "--report_to takes wandb, tensorboard or both")
        with or_fail(LookupError, "--encoding", "try utf-8, utf-16, gb18030 or cp1252"):
            "".encode(self.encoding)

    @property
    def only_exports(self) -> bool:
        """With --resume --max_steps 0 a checkpoint is evaluated and exported, whatever became of its training data."""
        return self.is_resuming and self.max_steps == 0


def parse_flags(config: type[C], description: str | None, argv: Sequence[str] | None = None) -> C:
    parser = HfArgumentParser(config, allow_abbrev=False)
    parser.format_help = lambda: "\n".join([description or "", *_help_lines(config), ""])
    parser.error = lambda message: fail(f"{message} (--help lists the flags)")
    unset = argparse.Namespace(**{entry.name: None for entry in fields(config)})  # argparse leaves these as they are
    given = {name: value for name, value in vars(parser.parse_args(argv, unset)).items() if value is not None}
    cfg = config(**given)
    cfg.given = list(given)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return cfg


def _help_lines(config: type[Flags]) -> Iterator[str]:
    """One entry a flag, with its default. argparse's own help would list each under several spellings."""
    for entry in (entry for entry in fields(config) if entry.init):
        default = entry.default if isinstance(entry.default, str | float | int) else ""
        choices = [choice for choice in get_args(entry.type) if isinstance(choice, str | int)]
        aliases = [f"(or {alias})" for alias in entry.metadata.get("aliases", [])]
        words = [f"  --{entry.name} {default}".ljust(40), entry.metadata.get("help", ""), str(choices or ""), *aliases]
        yield textwrap.fill(" ".join(filter(None, words)), 120, subsequent_indent=" " * 41)


# ---------------------------------------------------------------- Messages


def _printable(message: str) -> str:
    """Users' names and texts stand in messages, and their control characters must not reach the terminal."""
    controls = "[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
    message, encoding = re.sub(controls, lambda found: ascii(found[0])[1:-1], message), sys.stdout.encoding or "utf-8"
    return message.encode(encoding, "backslashreplace").decode(encoding)


def say(message: str) -> None:
    if int(os.getenv("RANK", 0)) == 0:
        try:
            tqdm.write(_printable(message))
            sys.stdout.flush()
        except OSError:  # the terminal or the pipe is gone, and the run still has to save
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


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
        # torch wraps a full disk in an error of its own, which does not say so.
        words = getattr(error, "strerror", None) or getattr(error.__context__, "strerror", None) or str(error)[:400]
        fail(f"{problem}: {words}" + (cure and f"; {cure}"))


# ---------------------------------------------------------------- Ranks

_our_groups: list[Any] = []  # held here, a group outlives DDP, which can hang the process if it is the last to let go


class World(NamedTuple):
    rank: int
    size: int
    device: torch.device
    dtype: torch.dtype  # of matrix products; weights are always fp32

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)


def join_ranks(precision: str, tf32: bool = True) -> World:
    """Start the process group. A lone process gets a group of one, so that no trainer needs a second path."""
    leave_ranks()  # of an earlier run in this process, if that was refused
    device = pick_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
    else:
        keep_freed_memory()
    if "RANK" in os.environ:
        store, rank, size = next(dist.rendezvous("env://"))
        # torchrun keeps one store over restarts, and the addresses of the dead ranks are still in it.
        store = dist.PrefixStore(f"attempt{_agree_on_attempt(store, rank, size)}", store)
    else:
        require(os.getenv("WORLD_SIZE", "1") == "1", "WORLD_SIZE is set and RANK is not; launch with torchrun")
        store, rank, size = dist.HashStore(), 0, 1
    backend, device_id = ("nccl", device) if device.type == "cuda" else ("gloo", None)
    timeout = timedelta(minutes=30)  # the others wait while rank 0 saves, and NCCL would give it ten
    dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=size, device_id=device_id)
    _our_groups.append(dist.group.WORLD)
    atexit.register(time.sleep, 0.1)  # gloo's threads free their last tensors late, and abort if Python has gone
    return World(rank, size, device, pick_dtype(precision, device))


def _agree_on_attempt(store: Any, rank: int, size: int) -> int:
    """A number that is new with each restart, and the same on all ranks. torchrun's own count differs by node.

    Rank 0 counts. The others cannot tell its new count from an old one, so each has it sent to a key of its own.
    """
    mailbox = os.urandom(8).hex()
    if rank == 0:
        attempt = store.add("attempts", 1)
        for other in range(1, size):
            store.set(store.get(f"mailbox/{attempt}/{other}"), str(attempt))
        return attempt
    while not store.check([mailbox]):  # until rank 0 has come, the count is an old one, and nobody answers
        store.set(f"mailbox/{store.add('attempts', 0)}/{rank}", mailbox)
        time.sleep(0.05)
    return int(store.get(mailbox))


def leave_ranks() -> None:
    if dist.group.WORLD in _our_groups:
        dist.destroy_process_group()


def pick_device() -> torch.device:
    """This rank's GPU, or the CPU if there is none. A GPU that fails to start is an error, not a cue for the CPU."""
    if not (torch.version.cuda or torch.version.hip) or os.getenv("CUDA_VISIBLE_DEVICES") == "":
        return torch.device("cpu")
    try:
        torch.cuda.init()
    except RuntimeError as error:
        has_no_gpu = re.search("no NVIDIA driver|No CUDA GPUs|stub library", str(error))
        problem = f'torch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot start the GPU: "{error}"'
        cure = "install the build of torch that suits the driver, or set CUDA_VISIBLE_DEVICES= to use the CPU"
        require(has_no_gpu, f"{problem}; {cure}")
        return torch.device("cpu")
    index = int(os.getenv("LOCAL_RANK", 0))
    require(index < torch.cuda.device_count(), "this node has more processes than GPUs; start fewer")
    return torch.device("cuda", index)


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


def keep_freed_memory() -> None:
    """glibc gives freed tensors back to the system, and mapping their pages anew takes a fifth of a CPU's step."""
    mmap_threshold, trim_threshold, libc = -3, -1, ctypes.CDLL(None)
    if platform.libc_ver()[0] == "glibc" and libc.mallopt(mmap_threshold, 200 * 2**20):  # larger ones would fragment
        libc.mallopt(trim_threshold, -1)


def replicate(model: nn.Module, world: World, has_unused_weights: bool = False) -> DistributedDataParallel:
    """DDP that sums gradients, since trainers divide by the global count themselves, and sums them reproducibly."""

    def add_up(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    # DDP rearranges its buckets after its first step, unless it looks for unused parameters. From three ranks up
    # that changes the order of the sum, and so the last bits after a resume, which we promise on a CPU.
    find_unused = has_unused_weights or (world.device.type == "cpu" and world.size > 2)
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True, find_unused_parameters=find_unused)
    ddp.register_comm_hook(None, add_up)
    return ddp


def shard(module: nn.Module, blocks: Iterable[nn.Module], world: World, cast_inputs: bool) -> Any:
    """FSDP: split weights, gradients and optimiser state over the ranks. A block is gathered only while it runs."""
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # some blocks return a view, and nothing writes to it
    mesh = dist.init_device_mesh(world.device.type, (world.size,))
    # Gather blocks in the compute precision: a copy made by autocast would stay whole until the backward pass.
    policy = MixedPrecisionPolicy(world.dtype, reduce_dtype=torch.float32, cast_forward_inputs=cast_inputs)
    for block in blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy)
    return fully_shard(module, mesh=mesh)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    with torch.no_grad():
        module.eval()
        yield
    module.train()
    if isinstance(module, FSDPModule):  # with no backward pass, `zero_grad` would find gathered copies of the weights
        module.reshard()


def whole(tensor: Tensor) -> Tensor:
    """Under FSDP, each rank holds only its part of a norm."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def to_device(array: Any, device: torch.device) -> Tensor:
    """A copy that the host does not wait for."""
    tensor = torch.as_tensor(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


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


class StopFlag:
    """Raised when a scheduler, Ctrl-C or a closing terminal asks the run to save and leave."""

    callers_handlers: ClassVar[dict[int, Any]] = {}  # they outlast a run that was refused

    def __init__(self) -> None:
        self.raised = False
        terminal = [number for number in (signal.SIGINT, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
        for number in (signal.SIGTERM, signal.SIGUSR1, *terminal):  # what nohup ignores stays ignored
            self.callers_handlers.setdefault(number, signal.signal(number, self._receive) or signal.SIG_DFL)

    def _receive(self, number: int, _: Any) -> None:
        self.raised = True
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)  # a second Ctrl-C leaves at once

    def on_any_rank(self, world: World) -> bool:
        """A signal may reach one rank alone, yet all have to stop at the same step. So all of them ask."""
        votes = to_device([float(self.raised)], world.device)
        dist.all_reduce(votes)
        return votes.item() > 0

    def restore_handlers(self) -> None:
        """For a finished run. A stopped one keeps ours, since a launcher may repeat its signal."""
        while self.callers_handlers:
            signal.signal(*self.callers_handlers.popitem())


# ---------------------------------------------------------------- A step


def seed_step(seed: int, step: int, rank: int) -> None:
    """Dropout is seeded anew in each step, so checkpoints need no generator state."""
    torch.manual_seed(int(np.random.SeedSequence([seed, step, rank]).generate_state(1, np.uint64)[0]))


@functools.lru_cache(maxsize=1024)
def _orders(seed: int, source: int, examples: int) -> Callable[[int], np.ndarray]:
    """From an epoch to the order of one source's examples in it. Only the latest order is kept in memory."""

    def shuffled(epoch: int) -> np.ndarray:
        order = np.arange(examples, dtype=np.uint32 if examples <= 2**32 else np.int64)
        np.random.default_rng([seed, epoch, source]).shuffle(order)
        return order

    return functools.lru_cache(maxsize=1)(shuffled)


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers in the proportions of `weights`. None of them falls as `total` grows."""
    counts: list[int] = []
    for index, weight in enumerate(weights):
        fraction = weight / sum(weights[index:]) if weight else 0  # of what the earlier ones have left
        counts.append(round((total - sum(counts)) * fraction))
    return counts


def global_batch(cfg: Flags, step: int, sizes: Sequence[int], one_source: bool = False) -> list[tuple[int, int]]:
    """The (epoch, example) pairs of a step: the next slice of each source's endless row of shuffled epochs.

    The sources have these `sizes`, and their examples are numbered through. With `one_source` they take turns by step.
    """
    unit, batch = cfg.global_batch_size if one_source else 1, []  # examples are apportioned in units of this many
    before, after = (apportion(n * cfg.global_batch_size // unit, cfg.train_weights or [1]) for n in (step - 1, step))
    for source, size in enumerate(sizes):
        order, first = _orders(cfg.seed, source, size), sum(sizes[:source])
        for position in range(before[source] * unit, after[source] * unit):
            epoch, index = divmod(position, size)
            batch.append((epoch, first + int(order(epoch)[index])))
    return batch


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    return iter(lambda: list(itertools.islice(iterator, size)), [])


def micro_batches(batch: Sequence[T], size: int, world: World) -> list[tuple[list[T], Tensor]]:
    """This rank's rows as micro-batches with weights. A short rank adds a dummy row of weight 0, so that none waits."""
    mine = list(batch[world.rank :: world.size])
    dummies = math.ceil(len(batch) / world.size) - len(mine)
    weights = to_device([1.0] * len(mine) + [0.0] * dummies, world.device)
    return list(zip(batched(mine + [batch[0]] * dummies, size), weights.split(size), strict=True))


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


def adamw_and_muon(
    model: nn.Module, muon_layers: Iterable[Any], weight_decay: float, momentum: float = 0.95, **adamw_options: Any
) -> list:
    """Muon, with this `momentum`, for the matrices of the linear layers among `muon_layers`, and AdamW for all else."""
    linear = [layer for layer in muon_layers if isinstance(layer, nn.Linear | transformers.Conv1D)]
    matrices = dict.fromkeys(layer.weight for layer in linear if layer.weight.requires_grad)  # an ordered set
    groups = decay_groups((p for p in model.parameters() if p not in matrices), weight_decay)
    adamw = torch.optim.AdamW(groups, fused=True, **adamw_options)
    return [adamw, Muon(list(matrices), weight_decay, momentum)] if matrices else [adamw]


class Muon(torch.optim.Muon):
    """The steps of torch's Muon with adjust_lr_fn="match_rms_adamw", which lets it share AdamW's learning rate.

    torch's takes one matrix at a time, and always in bf16, which is tens of times slower on hardware that lacks it.
    """

    STACK = 2**22  # matrices of one shape are orthogonalised together, up to this many numbers at a time

    def __init__(self, weights: Iterable[Tensor], weight_decay: float, momentum: float, lr: float = 1e-3) -> None:
        super().__init__(weights, lr, weight_decay, momentum)  # its other options are not followed here

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,), by_shape = self.param_groups, defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        for shape, alike in by_shape.items():
            for weights in batched(alike, max(1, self.STACK // shape.numel())):
                updates = torch.stack([self._nesterov(weight, group["momentum"]) for weight in weights])
                for weight, update in zip(weights, self._orthogonalised(updates), strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.add_(update, alpha=-group["lr"] * 0.2 * math.sqrt(max(shape)))

    def _nesterov(self, weight: Any, momentum: float) -> Tensor:
        if not self.state[weight]:
            self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return weight.grad.lerp(self.state[weight]["momentum_buffer"].lerp_(weight.grad, 1 - momentum), momentum)

    def _orthogonalised(self, matrices: Tensor) -> Tensor:
        """Five Newton-Schulz iterations, which bring the singular values of each matrix near 1."""
        if matrices.shape[1] > matrices.shape[2]:  # the Gram matrix of the shorter side is the smaller one
            return self._orthogonalised(matrices.mT).mT
        a, b, c = self.defaults["ns_coefficients"]
        x = matrices.bfloat16() if has_bf16(matrices.device) else matrices
        x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
        for _ in range(5):
            gram = x @ x.mT
            x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
        return x


def due(step: int, every: int, steps: int) -> bool:
    return step == steps or (every > 0 and step % every == 0)


def require_finite(step: int, grad_norm: float, scaler: torch.amp.GradScaler) -> None:
    """With loss scaling an overflow is routine, and the scaler skips the step; a scale that has collapsed is not."""
    if not math.isfinite(grad_norm) and (not scaler.is_enabled() or scaler.get_scale() <= 2**-10):
        fail(f"the gradient of step {step} is not finite; stopped before the update. Lower --lr, then --resume")


# ---------------------------------------------------------------- The loss over a vocabulary

# A tile of logits is large, for fast matrix products. The loss takes it in slices, whose fp32 copies fit a CPU's cache.
TILE_LOGITS, SLICE_LOGITS = {"cpu": 2**27, "cuda": 2**29}, {"cpu": 2**19, "cuda": 2**26}


class TiledLoss:
    """Calls `token_losses(logits, targets)` on a few rows of hidden @ head.T at a time, and keeps no logits.

    `token_losses` maps fp32 logits (N, V) and targets (N,) to losses (N,). `hidden` is (N, D) and `head` is (V, D).
    """

    def __init__(self, token_losses: Callable[[Tensor, Tensor], Tensor], dtype: torch.dtype, compile: bool) -> None:
        def slice_losses(centred: Tensor, shared: Tensor, targets: Tensor) -> Tensor:
            return token_losses(centred + shared, targets)

        self.dtype, self.slice_losses = dtype, torch.compile(slice_losses, disable=not compile)

    def __call__(self, hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum. As in a gradient cache, autograd differentiates each tile while it is at hand."""
        if not torch.is_grad_enabled():
            return (self.scores(hidden, head, targets)[0] * weights).sum()
        matrix, mean = self._centred(head.detach())
        total, d_hidden = weights.new_zeros(()), []
        d_head: Any = None
        for rows, *labels in _split(TILE_LOGITS, len(head), hidden.detach(), targets, weights):
            tile = rows.requires_grad_().to(self.dtype) @ matrix.requires_grad_().T
            shared = (rows * mean).sum(dim=1, keepdim=True)
            d_tile, d_shared = tile.detach(), shared.detach()  # the same memory, which is about to hold the gradients
            for parts in _split(SLICE_LOGITS, len(head), d_tile[:, : len(head)], d_shared, *labels):
                total += self._replace_by_gradients(*parts)
            d_rows, d_matrix = torch.autograd.grad([tile, shared], [rows, matrix], [d_tile, d_shared])
            d_hidden.append(d_rows)
            d_head = d_matrix.to(head.dtype) if d_head is None else d_head.add_(d_matrix)
        return _KnownGradients.apply(total, [torch.cat(d_hidden), d_head[: len(head)]], hidden, head)

    def _replace_by_gradients(self, centred: Tensor, shared: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Overwrite both parts of a slice's logits with their gradients, and return its loss."""
        leaves = centred.detach().requires_grad_(), shared.detach().requires_grad_()
        loss = (self.slice_losses(*leaves, targets) * weights).sum()
        centred[:], shared[:] = torch.autograd.grad(loss, leaves)
        return loss.detach()

    def scores(self, hidden: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """For evaluation: each row's loss, and its likeliest token."""
        matrix, mean = self._centred(head)
        losses, likeliest = [], []
        for rows, labels in _split(TILE_LOGITS, len(head), hidden, targets):
            tile, shared = (rows.to(self.dtype) @ matrix.T)[:, : len(head)], (rows * mean).sum(dim=1, keepdim=True)
            losses += [self.slice_losses(*parts) for parts in _split(SLICE_LOGITS, len(head), tile, shared, labels)]
            likeliest.append(tile.argmax(dim=1))
        return torch.cat(losses), torch.cat(likeliest)

    def _centred(self, head: Tensor) -> tuple[Tensor, Tensor]:
        """The head less its mean row, in the compute precision, and that mean.

        A trained GPT-2's logits lie near -100, where bf16 goes in steps of 0.5, so what all tokens share stays in fp32.
        """
        if head.is_cpu and self.dtype.itemsize >= 4:
            return head, head.new_zeros(head.shape[1])
        mean = head.mean(dim=0, dtype=torch.float32)
        rows = 2048 if head.is_cpu else len(head)  # a CPU converts small blocks faster
        matrix = head.new_zeros(math.ceil(len(head) / 64) * 64, head.shape[1], dtype=self.dtype)  # a fast size
        for block, centred in zip(head.split(rows), matrix[: len(head)].split(rows), strict=True):
            torch.sub(block, mean, out=centred)
        return matrix, mean


def _split(logits: dict[str, int], vocabulary: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same rows of all `tensors`, about as many at a time as give that many `logits`, and keep all threads busy."""
    rows = max(logits[tensors[0].device.type] / vocabulary, 2 * torch.get_num_threads())
    return zip(*(tensor.tensor_split(math.ceil(len(tensor) / rows)) for tensor in tensors), strict=True)


class _KnownGradients(torch.autograd.Function):
    """Joins a loss to the graph of its inputs, given its gradients for them."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> Any:  # type: ignore[override]
        return None, None, *(gradient.mul_(scale) for gradient in ctx.saved_tensors)
