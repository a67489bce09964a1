"""Pre-train a causal model: GPT-2 with no, random or Adversarial Gumbel Dropout (AGD), or a newer family.

Random dropout hides features blindly. In AGD a small generator looks at each token's activation and learns which
features the model would miss most. It may choose where to drop but not how much, so the three arms compare fairly.
One backward pass serves both players: the model descends the loss, and the generator gets the same gradient, through
the mask, with its sign reversed. A bonus for entropy keeps it from always dropping the same features. The masks are
straight-through Gumbel samples: hard in the forward pass, soft in the backward. No arm drops attention weights.
Jang, Gu and Poole, 2017: https://arxiv.org/abs/1611.01144

    python gpt2_pretrain.py --config_overrides n_layer=2,n_embd=128,n_head=4 --block_size 128 --dropout_mode agd
        # on the built-in sample, valid_loss falls from about 10.8 to 8.8
    torchrun --nproc_per_node=4 gpt2_pretrain.py --train_data train.bin --valid_data val.bin --compile

Shapes: B windows, T tokens, D model width, V vocabulary. A site is a place in the model where features are dropped.
"""

import functools
import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

import common
from common import Amount, Count, Json, Share, Size, World, flag, require, say


@dataclass
class Config(common.Flags):
    model_name_or_path: str = flag("gpt2", "a causal model, such as GPT-2, Llama or Qwen3, by name or folder")
    from_scratch: bool = flag(True, "take the model's shape, and not its weights")
    output_dir: str = flag("out/gpt2_pretrain", "where the run's files go")
    lambada_data: str = flag("", "LAMBADA as JSON Lines, to score in every evaluation")
    block_size: Size = flag(None, "tokens in a window; by default all of a GPT-2's positions, and else up to 1,024")
    max_epochs: Amount = flag(1.0, "length of the run, where --max_steps is not given")
    global_batch_size: Size = flag(32, "windows in a step, over all ranks")
    micro_batch_size: Size = flag(4, "windows in one pass of one rank")
    optimizer: Literal["adamw", "muon"] = flag("adamw", "muon takes the blocks' matrices, and leaves AdamW the rest")
    lr: float = flag(6e-4, "peak learning rate")
    min_lr: Amount | None = flag(None, "where the cosine ends; by default a tenth of --lr")
    beta1: Share = flag(0.9, "AdamW's first beta")
    beta2: Share = flag(0.95, "AdamW's second beta")
    weight_decay: float = flag(0.1, "decay of matrices; biases and norms have none")
    dropout_mode: Literal["none", "random", "agd"] = flag("random", "the arm of the study")
    dropout: float = flag(0.1, "share of features dropped; other families than GPT-2 keep their own by default")
    gen_lr: Amount = flag(3e-4, "learning rate of AGD's generator")
    gen_steps: Count = flag(0, "further passes over each batch that train the generator alone")
    gen_entropy: Amount = flag(0.1, "weight of the generator's bonus for entropy; less makes it bolder")
    cooldown: Amount = flag(1.0, "hold the peak rate, and fall only over this last share of the run; above 1, steps")
    fast_loss: bool = flag(True, "let HeadLoss stand in for plain_loss, if a trial shows that they agree")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.dropout_mode != "agd" or 0 < self.dropout <= 0.5, "AGD needs a --dropout above 0 and up to 0.5")


# ---------------------------------------------------------------- The method

LOSS_WEIGHT, ENTROPY_WEIGHT = 0.2, 0.1  # the generator maximises 0.2 loss + 0.1 mean entropy
LOGIT_LIMIT = 4.0  # no feature is ever safe or doomed, and `within_budget` converges in a few steps


def standardise(x: Tensor) -> Tensor:
    """Over the features of one token. Statistics taken across time would show a mask the future."""
    return F.layer_norm(x, x.shape[-1:], eps=1e-20)


def logistic_noise(like: Tensor) -> Tensor:
    """The difference of two Gumbel variables: logit + noise > 0 has probability sigmoid(logit)."""
    return torch.rand_like(like).logit()


def within_budget(logits: Tensor, rate: float) -> Tensor:
    """Shift each token's keep-logits so that it expects to lose the share `rate` of its features.

    A shift divides all odds of a drop by one number. Newton's method finds it, with no step past it.
    """
    odds = (-logits).exp()  # of a drop
    divisor = odds.mean(-1, keepdim=True) * ((1 - rate) / rate)  # right for equal logits, and else too large
    budget = rate * logits.shape[-1]
    for _ in range(4):
        drop = odds / (odds + divisor)  # each feature's probability
        lost = drop.sum(-1, keepdim=True)
        squares = drop.norm(dim=-1, keepdim=True).square()  # the sum of squares, in one pass over `drop`
        # `lost` is concave in 1 / divisor, with the slope divisor * (lost - squares). Follow its tangent to the budget.
        divisor = divisor * (lost - squares) / (budget - squares)
    return logits + divisor.log()


class AdversarialMask(torch.autograd.Function):
    """Forward, a hard sample of the mask. Backward, the generator's whole objective, as a gradient to descend.

    Autograd could derive it, but only by going back through every step of Newton's method.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, noise: Tensor, rate: float, entropy_weight: Tensor, shift: Tensor | None = None
    ) -> Tensor:
        logits = within_budget(logits, rate) if shift is None else logits + shift
        noisy = logits + noise
        ctx.save_for_backward(logits, noisy, entropy_weight)
        return noisy.sign().relu()  # 1 where noisy > 0, else 0

    @staticmethod
    def backward(ctx: Any, d_mask: Tensor) -> Any:  # type: ignore[override]
        logits, noisy, entropy_weight = ctx.saved_tensors
        soft, keep = noisy.sigmoid(), logits.sigmoid()
        slope = keep * (1 - keep)  # of the probability to keep, by its logit
        d_loss = d_mask * soft * (1 - soft)  # straight through: as if the mask were `soft`
        d_entropy = -logits * slope  # of a coin that keeps with probability sigmoid(logit)
        ascent = LOSS_WEIGHT * d_loss + entropy_weight * d_entropy
        # The chain rule through the budget, whose shift has the derivative -slope_i / sum(slope) by logit i.
        ascent = ascent - slope * (ascent.sum(-1, keepdim=True) / slope.sum(-1, keepdim=True))
        return -ascent, None, None, None, None  # the reversal: an optimiser that descends it makes the generator climb


class Generator(nn.Module):
    """One MLP, shared by all sites, from a token's activation to a keep-logit for each of its features."""

    def __init__(self, width: int, sites: int, entropy_weight: float = ENTROPY_WEIGHT) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, width))
        for parameter in self.mlp[-1].parameters():
            nn.init.zeros_(parameter)  # it starts as random dropout
        self.prior_gains = nn.Parameter(torch.full((2, width), 0.5))  # weigh the two `priors` of a site
        self.entropy_weight, self.features = entropy_weight, sites * width  # a token's features, over all sites
        # The entropy joins in the backward pass, so it needs the factor that a token's loss has there. None stands for
        # a plain mean over the pass's tokens. Set it (B, 1, 1) if the loss is accumulated, or scaled for fp16.
        self.token_weight: Tensor | None = None

    def forward(self, x: Tensor, site_embedding: Tensor, priors: Tensor) -> Tensor:
        """`priors` (2, D) hint at which features matter: each one's mean |weight| and mean |gradient|."""
        context = site_embedding + (self.prior_gains * standardise(priors)).sum(dim=0)  # (D,)
        logits = self.mlp(standardise(x) + context).to(context.dtype)  # (B, T, D)
        return LOGIT_LIMIT * torch.tanh(logits / LOGIT_LIMIT)


class AdversarialDropout(nn.Module):
    """One site. It takes the place of an nn.Dropout."""

    def __init__(self, generator: Generator, width: int, rate: float) -> None:
        super().__init__()
        self.generator, self.rate = generator, rate
        self.site = nn.Parameter(torch.randn(width) * 0.5)  # tells the generator where it is
        self.priors = nn.Buffer(torch.zeros(2, width))
        self.dropped = torch.zeros(())  # the share that each window of the last pass really lost (B,)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.rate == 0:
            return x
        token_weight = self.generator.token_weight
        if token_weight is None:
            token_weight = self.site.new_full((), 1 / math.prod(x.shape[:-1]))
        entropy_weight = token_weight * (self.generator.entropy_weight / self.generator.features)
        priors = self.priors.clone()  # `observe` may be called before the backward pass

        def drop(x: Tensor) -> tuple[Tensor, Tensor]:
            logits = self.generator(x.detach(), self.site, priors)
            mask = AdversarialMask.apply(logits, logistic_noise(logits), self.rate, entropy_weight)
            return x * mask.to(x.dtype) / (1 - self.rate), mask.detach()

        # To keep only x in memory, the backward pass runs `drop` again, with the same noise.
        output, mask = checkpoint(drop, x, use_reentrant=False)
        self.dropped = 1 - mask.reshape(len(mask), -1).mean(dim=1)
        return output

    @torch.no_grad()
    def observe(self, weight: Tensor, gradient: Tensor) -> None:
        """Refresh the priors from the (inputs, D) weight that feeds this site, and its gradient."""
        self.priors[0] = weight.abs().mean(dim=0)
        self.priors[1].lerp_(gradient.abs().mean(dim=0), 0.01)


def install_adversary(gpt2: Any, rate: float, entropy_weight: float = ENTROPY_WEIGHT) -> dict[AdversarialDropout, Any]:
    """Replace the dropout of the embedding and of each block's two outputs. Maps each site to its feeding weight."""
    body, width = gpt2.transformer, gpt2.config.n_embd
    places = [(body, "drop", body.wte)]
    for block in body.h:
        places += [(block.attn, "resid_dropout", block.attn.c_proj), (block.mlp, "dropout", block.mlp.c_proj)]
    generator, sites = Generator(width, len(places), entropy_weight), {}
    for parent, name, feeder in places:
        site = AdversarialDropout(generator, width, rate).to(feeder.weight)
        site.observe(feeder.weight, torch.zeros_like(feeder.weight))
        setattr(parent, name, site)
        sites[site] = feeder.weight
    return sites


# ---------------------------------------------------------------- The loss of a batch


def plain_loss(model: Any, windows: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """The summed cross-entropy of `windows` (B, T + 1), each with its weight (B,).

    To change the loss, edit this. Start-up says whether it has noticed; an edit for rare cases needs --fast_loss false.
    """
    with torch.autocast(windows.device.type, dtype, enabled=dtype != torch.float32):
        logits = model(windows[:, :-1].contiguous(), use_cache=False).logits.float()  # (B, T, V)
    targets = windows[:, 1:]  # this is the only shift
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)  # (B, T)
    return (losses * weights[:, None]).sum()


def hidden_states(gpt2: Any, windows: Tensor, dtype: torch.dtype) -> Tensor:
    """From windows (B, T + 1), the states (B, T, D) that predict windows[:, 1:]."""
    with torch.autocast(windows.device.type, dtype, enabled=dtype != torch.float32):
        return gpt2.base_model(windows[:, :-1].contiguous(), use_cache=False).last_hidden_state


class NextTokenLoss(nn.Module):
    """The model and its loss as one module, so that DDP sees the output layer used.

    The `fast` path keeps no logits. `main` takes it only where a trial shows that it equals `plain_loss`.
    """

    def __init__(self, gpt2: Any, dtype: torch.dtype, fast: bool = True) -> None:
        super().__init__()
        self.gpt2, self.dtype, self.fast = gpt2, dtype, fast

    def forward(self, windows: Tensor, weights: Tensor) -> Tensor:
        if not self.fast:
            return plain_loss(self.gpt2, windows, weights, self.dtype)
        hidden = hidden_states(self.gpt2, windows, self.dtype).flatten(0, 1)  # (B T, D)
        head, targets = self.gpt2.get_output_embeddings().weight, windows[:, 1:].flatten()
        weights = weights.repeat_interleave(windows.shape[1] - 1)  # (B T,)
        if not torch.is_grad_enabled():
            return (common.head_scores(hidden, head, targets, self.dtype)[0] * weights).sum()
        return common.HeadLoss.apply(hidden, head, targets, weights, self.dtype)


class Batch(NamedTuple):
    windows: Tensor  # (B, T + 1)
    weights: Tensor  # (B,): 1, or 0 on a filler row, which gives a rank as many passes as the others


def batch_backward(
    wrapped: Any, sites: list[AdversarialDropout], batches: list[Batch], count: int, scaler: Any
) -> Tensor:
    """Put the gradient of the mean over `count` targets in `.grad`. Returns this rank's part of loss and drop rate."""
    wrapped.zero_grad(set_to_none=False)
    mean_loss, drop_rate = batches[0].weights.new_zeros(2)
    for batch in batches:
        token_weight = scaler.scale(batch.weights / count)[:, None, None]
        for site in sites:
            site.generator.token_weight = token_weight
        with nullcontext() if batch is batches[-1] else wrapped.no_sync():  # DDP sums over ranks in the last pass
            loss = wrapped(batch.windows, batch.weights) / count
            scaler.scale(loss).backward()
        mean_loss += loss.detach()
        if sites:
            dropped = torch.stack([site.dropped for site in sites]).mean(0)  # (B,)
            tokens = batch.weights * (batch.windows.shape[1] - 1)  # (B,)
            drop_rate += dropped @ tokens / count
    return torch.stack([mean_loss, drop_rate])


# ---------------------------------------------------------------- Training


def main() -> None:
    # The data comes first, so that no rank times out while another prepares it.
    cfg = common.parse_flags(Config, __doc__)
    config = _load_config(cfg)
    tokenizer = common.load_tokenizer(cfg, config)
    train, valid, lambada = _load_splits(cfg, config, tokenizer)

    # The run. The adversary has an optimiser of its own, at a fixed rate; without AGD these lists are empty.
    world, stop = common.join_ranks(cfg), common.StopFlag()
    checkpoints, steps = _open_run(cfg, world, train, valid)
    model = build_model(cfg, config, world)
    parameters, optimizers = list(model.parameters()), build_optimizers(model, cfg, world)
    sites = install_adversary(model, cfg.dropout, cfg.gen_entropy) if cfg.dropout_mode == "agd" else {}
    gen_parameters = list(nn.ModuleList(sites).parameters())
    gen_optimizers = [torch.optim.AdamW(gen_parameters, cfg.gen_lr, fused=True)] if sites else []
    _speed_up(model, tokenizer, cfg)
    wrapped = common.replicate(NextTokenLoss(model, world.dtype, cfg.fast_loss), world)
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)
    checkpoints.attach(model, [*optimizers, *gen_optimizers], scaler)  # on a resume, this loads them

    # The loop.
    start = checkpoints.step
    log = common.Log(cfg, world, start, steps)
    count = cfg.global_batch_size * cfg.block_size  # targets in a step
    max_norm = cfg.max_grad_norm or math.inf
    min_lr = cfg.lr / 10 if cfg.min_lr is None else cfg.min_lr
    drawn = (training_batches(train, step, cfg, world) for step in range(start + 1, steps + 1))
    upcoming: Any = next(drawn, None)  # batches are built one step ahead
    if (valid or lambada) and (start == 0 or steps == 0):
        log.evaluation(start, evaluate(model, tokenizer, valid, lambada, cfg, world))
    for step in range(start + 1, steps + 1):
        common.seed_step(cfg.seed, step, world.rank)
        batches = upcoming  # this rank's micro-batches
        if sites:
            (gen_optimizer,) = gen_optimizers
            for _ in range(cfg.gen_steps):  # none by default: passes after which only the generator moves
                batch_backward(wrapped, list(sites), batches, count, scaler)
                scaler.unscale_(gen_optimizer)
                nn.utils.clip_grad_norm_(gen_parameters, max_norm)
                scaler.step(gen_optimizer)
                scaler.update()
        totals = batch_backward(wrapped, list(sites), batches, count, scaler)  # the gradients of both players
        dist.all_reduce(totals)
        upcoming = next(drawn, None)  # the device is still busy, and the host first waits for it at .item()

        for optimizer in [*optimizers, *gen_optimizers]:
            scaler.unscale_(optimizer)
        grad_norm = nn.utils.clip_grad_norm_(parameters, max_norm).item()
        gen_grad_norm = nn.utils.clip_grad_norm_(gen_parameters, max_norm).item() if sites else 0.0
        common.require_finite(step, grad_norm + gen_grad_norm, scaler)
        lr = common.learning_rate(step, steps, cfg.warmup, peak=cfg.lr, floor=min_lr, cooldown=cfg.cooldown)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
        if math.isfinite(grad_norm + gen_grad_norm):  # else fp16 overflowed, and every optimiser skips this step
            for optimizer in [*optimizers, *gen_optimizers]:
                scaler.step(optimizer)
            for site, weight in sites.items():
                site.observe(weight, weight.grad)
        scaler.update()

        loss, drop_rate = totals.tolist()
        of_agd = {"drop_rate": drop_rate, "gen_grad_norm": gen_grad_norm} if sites else {}
        log.train(step, loss=loss, grad_norm=grad_norm, lr=lr, **of_agd, tokens_per_sample=cfg.block_size)
        if (valid or lambada) and common.due(step, cfg.eval_steps, steps):
            scores = evaluate(model, tokenizer, valid, lambada, cfg, world)
            log.evaluation(step, scores)
            if valid and checkpoints.improved(scores["valid_loss"]):
                export(model, tokenizer, cfg, "best")
        if step < steps and stop.on_any_rank(world):
            checkpoints.save(step, stopping=True)
            return log.close(finished=False)
        if common.due(step, cfg.save_steps, steps):
            checkpoints.save(step)
    export(model, tokenizer, cfg, "final")
    log.close(finished=True)


# ======================================================================================================================
# You may stop reading here. The rest is support: file formats, the model's set-up, evaluation and export.
# ======================================================================================================================

# ---------------------------------------------------------------- Data

SHARD_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by the first of the 256 int32 that head a shard of llm.c
_TOKEN_FILES = (".bin", ".npy")


def _token_file(path: Path) -> np.memmap:
    """The ids of a .npy file, a headed shard or a raw uint16 file, mapped where they lie."""
    require(path.suffix.lower() in _TOKEN_FILES, f"{path}: a token file cannot be read while compressed; unpack it")
    header, size = np.fromfile(path, "<i4", 256), path.stat().st_size
    if path.suffix.lower() == ".npy" or header.tobytes().startswith(b"\x93NUMPY"):
        with common.or_fail((ValueError, EOFError), f"{path}: cannot be read", "save it again with np.save"):
            ids = np.load(path, mmap_mode="r")
        is_stream = ids.ndim == 1 and ids.size and ids.dtype.kind in "iu" and ids.dtype.isnative
        require(is_stream, f"{path}: holds {ids.dtype} of shape {ids.shape}; save integer token ids of shape (N,)")
        return ids
    require(
        not header.tobytes().startswith(b"LITPKDS"), f"{path}: is a packed set of litgpt; save its ids with np.save"
    )
    headed = len(header) > 0 and int(header[0]) in SHARD_TYPES
    dtype, start = (np.dtype(SHARD_TYPES[int(header[0])]), 1024) if headed else (np.dtype("<u2"), 0)
    count = int(header[2]) if headed and size >= start else max(0, size - start) // dtype.itemsize
    whole = count and size == start + count * dtype.itemsize
    require(whole, f"{path}: is empty or truncated ({size:,} bytes for {count:,} tokens); copy it again")
    ids = np.memmap(path, dtype, "r", start, count)
    # Read in halves, ids of 32 or 64 bits have a tiny number at every second place. No text does that.
    is_wide = not headed and count % 2 == 0 and ids[0 : 2**16 : 2].max() > 3 and ids[1 : 2**16 : 2].max() <= 3
    cure = "save them as .npy, which states their type. A run begun on them exports with --resume --max_steps 0"
    require(not is_wide, f"{path}: its ids are not 16-bit; {cure}")
    return ids


def binary_tokens(path: Path, vocabulary: int) -> Iterator[np.ndarray]:
    """The ids of a token file, in checked blocks."""
    tokens = _token_file(path)
    for first in range(0, len(tokens), 2**22):
        ids = np.array(tokens[first : first + 2**22])
        place = int(ids.argmin() if ids.min() < 0 else ids.argmax())
        problem = f"token {first + place:,} has id {ids[place]}, outside the vocabulary of {vocabulary:,}"
        require(0 <= int(ids[place]) < vocabulary, f"{path}: {problem}; use the model whose tokenizer wrote it")
        yield ids


def text_pieces(
    path: Path, encoding: str, size: int = 20_000, columns: common.Columns | None = None
) -> Iterator[tuple[str, bool]]:
    """Yield (text, whether a document ends there). A text file is one document, in pieces of about `size`."""
    columns = columns or common.Columns()
    if columns.holds_rows(path, encoding):
        for where, row in columns.rows(path, encoding):
            if (text := common.text_field(where, row)).strip():
                *parts, last = common.text_parts(text)
                yield from ((part, False) for part in parts)
                yield last, True
        return
    piece = ""
    for _, line in common.read_lines(path, encoding):
        *parts, piece = common.text_parts(piece + line)  # which cuts only a very long one
        yield from ((part, False) for part in parts)
        words = piece.rstrip()
        # No token of GPT-2 runs from a word into the white space after it, so a cut there changes no id.
        if len(words) > size and piece.startswith((" ", "\t", "\n"), len(words)):
            yield words, False
            piece = piece[len(words) :]
    yield piece, True


def _end_of_text(tokenizer: Any) -> int | None:
    """Chinese GPT-2s have BERT's tokenizer, and end a document with its [SEP]."""
    return tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id


def corpus_tokens(
    files: list[Path],
    tokenizer: Any,
    vocabulary: int,
    encoding: str,
    columns: common.Columns | None = None,
    counts: Counter[str] | None = None,
) -> Iterator[Any]:
    end = _end_of_text(tokenizer)
    unknown = None if tokenizer.unk_token_id == end else tokenizer.unk_token_id  # GPT-2's own can spell anything
    for path in files:
        if common.suffix(path) in _TOKEN_FILES:
            yield from binary_tokens(path, vocabulary)
            continue
        require(end is not None, "the tokenizer has no token to end a document; set its eos_token, or give token files")
        for pieces in common.text_batches(text_pieces(path, encoding, columns=columns)):
            encoded = tokenizer([text for text, _ in pieces], add_special_tokens=False)["input_ids"]
            for ids, (_, ends) in zip(encoded, pieces, strict=True):
                if counts is not None and unknown is not None:
                    counts["unknown"] += ids.count(unknown)
                ids += [end] if ends else []
                common.require_embedded(tokenizer, ids)
                yield ids


class _Place(NamedTuple):
    """Where a file's ids lie."""

    length: int
    offset: int  # bytes into a token file; for a text, ids into the cache
    item_size: int = 0  # bytes of an id in a token file; a text has none


class Windows:
    """A corpus as windows of --block_size inputs and their targets. No target is in two windows.

    Text is tokenised into the cache. Token files stay where they lie, and none is held open.
    """

    def __init__(self, paths: list[str], flag_name: str, tokenizer: Any, vocabulary: int, cfg: Config) -> None:
        counts, columns = Counter[str](), common.Columns(cfg.fields)
        files = common.text_files(
            cfg, paths, flag_name, columns, suffixes=(".txt", ".bin"), newer=(".npy", ".csv", ".tsv")
        )
        dtype, survey = np.uint16 if vocabulary <= 2**16 else np.uint32, Json()
        streams = (
            (path, corpus_tokens([path], tokenizer, vocabulary, cfg.encoding, columns, counts)) for path in files
        )
        key = ("tokens", common.tokenizer_key(tokenizer), _end_of_text(tokenizer), vocabulary)
        self._cache = common.Cache(cfg, files, key, dtype, _survey(streams, dtype, survey), counts, columns, survey)
        self._places = [_Place(*place) for place in self._cache.notes["places"]]
        self._starts = np.cumsum([0, *(place.length for place in self._places)])
        self.size, tokens = cfg.block_size, int(self._starts[-1])
        problem = f"{flag_name}: {files[0]} has {tokens:,} tokens, and one window needs {self.size + 1:,}"
        require(tokens > self.size, f"{problem}; add text or lower --block_size")
        most = cfg.max_valid_samples if flag_name == "--valid_data" else 0
        self._kept, self.digest = common.capped((tokens - 1) // self.size, most, self._cache.notes["digest"])

    def __len__(self) -> int:
        return len(self._kept)

    @functools.cached_property
    def tokens(self) -> np.ndarray:
        """All ids in memory at once, which training never needs."""
        return self._read(0, self._starts[-1])

    def _read(self, start: int, stop: int) -> np.ndarray:
        parts = []
        while start < stop:  # a window may run over the edge of a file
            number = self._starts.searchsorted(start, "right") - 1
            path, (length, offset, size) = self._cache.files[number], self._places[number]
            first = start - self._starts[number]
            count = min(stop - start, length - first)
            if size:
                with common.or_fail((OSError, ValueError), f"{path} has changed", "restore it, then --resume"):
                    parts.append(np.fromfile(path, f"<u{size}", count, offset=offset + first * size).reshape(count))
            else:
                parts.append(self._cache.values[offset + first :][:count])
            start += count
        return np.concatenate(parts).astype(self._cache.values.dtype)

    def _report(self, flag_name: str, tokenizer: Any) -> None:
        cache, tokens = self._cache, self._starts[-1]
        facts = (
            f"{tokens:,} tokens, {cache.counts['unknown'] / tokens:.2%} unknown; the largest id is "
            f"{cache.notes['largest']:,}, in a vocabulary of {tokenizer.table_size:,}; the last "
            f"{(tokens - 1) % self.size:,} tokens fill no window"
        )
        example = [token for token in self._read(0, min(self.size, 48)).tolist() if token < len(tokenizer)]
        cache.report(flag_name, facts, repr(tokenizer.decode(example)))

    def load(self, indices: list[int], device: torch.device) -> Tensor:
        starts = [self._kept[index] * self.size for index in indices]
        windows = [self._read(start, start + self.size + 1) for start in starts]
        return common.to_device(np.array(windows, np.int64), device)  # (B, T + 1)


def _survey(streams: Iterable[tuple[Path, Any]], dtype: Any, found: Json) -> Iterator[np.ndarray]:
    """Go through each file's ids, and yield those of the texts. `found` gets the places, largest id and digest."""
    digest, places, largest, cached = hashlib.sha256(), [], 0, 0
    with common.progress("checked", "B") as bar:
        for path, blocks in streams:
            is_text, start = common.suffix(path) not in _TOKEN_FILES, cached
            for ids in (np.asarray(block, dtype) for block in blocks):
                digest.update(ids.data)
                largest = max(largest, int(ids.max(initial=0)))
                if is_text:
                    cached += len(ids)
                    yield ids
                else:
                    bar.update(ids.nbytes)
            if is_text:
                places.append(_Place(cached - start, start))
            else:
                ids = _token_file(path)
                places.append(_Place(len(ids), ids.offset, ids.itemsize))
    found.update(places=places, largest=largest, digest=digest.hexdigest()[:16])


def training_batches(train: Windows, step: int, cfg: Config, world: World) -> list[Batch]:
    """This rank's micro-batches."""
    indices = [index for _, index in common.global_batch(cfg.seed, step, cfg.global_batch_size, len(train))]
    shares = common.micro_batches(indices, cfg.micro_batch_size, world)
    return [Batch(train.load(share, world.device), weights) for share, weights in shares]


def load_lambada(cfg: Config, tokenizer: Any, positions: int) -> common.Cache:
    """One array a passage: how many tokens its last word has, then the ids."""
    files = common.data_files([cfg.lambada_data], "--lambada_data", (), ())

    def passages() -> Iterator[list[int]]:
        for where, row in (pair for path in files for pair in common.read_rows(path, cfg.encoding)):
            context, _, word = common.text_field(where, row).rstrip()[-500_000:].rpartition(" ")
            before, last = tokenizer([context, " " + word], add_special_tokens=False)["input_ids"]
            require(before and len(last) <= positions, f"{where}: needs a context, a space and a last word")
            common.require_embedded(tokenizer, before + last)
            yield [len(last), *(before + last)[-positions - 1 :]]

    return common.Cache(cfg, files, ("lambada", common.tokenizer_key(tokenizer), positions), np.int32, passages())


def _load_splits(cfg: Config, config: Any, tokenizer: Any) -> tuple[Any, Windows | None, common.Cache | None]:
    def load(paths: list[str], flag_name: str) -> Windows:
        windows = Windows(paths, flag_name, tokenizer, config.vocab_size, cfg)
        windows._report(flag_name, tokenizer)
        return windows

    common.use_sample(cfg, "prose", common.sample_prose())
    train = None if cfg.only_exports else load(cfg.train_data, "--train_data")
    valid = load(cfg.valid_data, "--valid_data") if cfg.valid_data else None
    lambada = load_lambada(cfg, tokenizer, _positions(config)) if cfg.lambada_data else None
    return train, valid, lambada


# ---------------------------------------------------------------- The model


def _positions(config: Any) -> int:
    """Some families have no limit."""
    return getattr(config, "max_position_embeddings", 2**24)


def _load_config(cfg: Config) -> Any:
    """The model's config, which also settles --block_size."""
    if cfg.dropout_mode == "none":
        cfg.dropout = 0.0
    config = common.load_config(cfg)
    family, positions = config.model_type, _positions(config)
    require(type(config) in MODEL_FOR_CAUSAL_LM_MAPPING, f"--model_name_or_path must be causal, not a {family}")
    if family != "gpt2":
        require(cfg.dropout_mode != "agd", f"--dropout_mode agd needs a GPT-2, not a {family}; use random or none")
        cfg.block_size = cfg.block_size or min(positions, 1024)
        if cfg.dropout and "dropout" not in cfg.given:
            config.update(cfg.source_settings)  # its own rates again, in place of the flag's default
    cfg.block_size = cfg.block_size or positions
    require(cfg.block_size <= positions, f"--block_size must be at most the model's {positions}")
    return config


def build_model(cfg: Config, config: Any, world: World) -> Any:
    if "model_name_or_path" in cfg.given and "from_scratch" not in cfg.given and not cfg.is_resuming:
        say("notice: starting from random weights; --from_scratch false loads the model's own")
    common.pick_attention(cfg, config, world, cfg.block_size)
    is_gpt2 = config.model_type == "gpt2"
    if is_gpt2:
        config.attn_pdrop = 0.0  # in no arm: it would leave the fused kernel
        config.embd_pdrop = config.resid_pdrop = 0.0 if cfg.dropout_mode == "none" else cfg.dropout
    model = common.load_model(cfg, AutoModelForCausalLM, config)
    for name, weight in model.named_parameters():
        if is_gpt2 and cfg.from_scratch and name.endswith("c_proj.weight"):  # as in the paper; some releases skip it
            nn.init.normal_(weight, std=config.initializer_range / math.sqrt(2 * config.n_layer))
    if not cfg.from_scratch:  # trained logits can lie near 1,000, where bf16 goes in steps of 4 or 8
        head = model.get_output_embeddings()
        head.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        head.forward = torch.autocast(world.device.type, enabled=False)(head.forward)
    with common.trial(cfg, model.to(world.device)):
        longest = torch.zeros(1, (cfg.block_size or 1) + 1, dtype=torch.int64, device=world.device)
        hidden_states(model, longest, world.dtype)
        if not is_gpt2:
            _require_next_token_loss(model)
    return model


def _require_next_token_loss(model: Any) -> None:
    """Refuse a model that looks ahead, or whose own loss is another, such as one that also balances experts."""
    ids = torch.tensor([[1, 2], [1, 3]], device=model.device)
    output, name = model(ids, labels=ids), f"--model_name_or_path: this {type(model).__name__}"
    first = output.logits[:, 0]
    require((first[0] - first[1]).norm() <= 1e-5 * first.norm(), f"{name} sees later tokens; choose a causal model")
    is_plain = output.loss.isclose(F.cross_entropy(first, ids[:, 1]), rtol=1e-4)
    require(is_plain, f"{name} has a loss of its own, such as a router's; turn that off, or choose another model")


def build_optimizers(gpt2: Any, cfg: Config, world: World) -> list[torch.optim.Optimizer]:
    """Call before the adversary is installed: it has an optimiser of its own."""
    return common.adamw_and_muon(gpt2, cfg, world, gpt2.base_model.modules() if cfg.optimizer == "muon" else ())


def _head_loss_suits(model: Any, tokenizer: Any, length: int) -> bool:
    """Whether the fast path gives the loss and gradients of `plain_loss`, on a few tokens and with no dropout."""
    head, precision = model.get_output_embeddings().weight, torch.get_float32_matmul_precision()
    windows = torch.randint(len(head), (2, min(length, 64) + 1), device=head.device)
    windows[0, 1], windows[1, 1] = _end_of_text(tokenizer) or 0, tokenizer.pad_token_id or 0  # an edit may mask these
    windows %= len(head)

    def outcome(fast: bool) -> Tensor:
        loss = NextTokenLoss(model, torch.float32, fast)(windows, head.new_tensor([1.0, 0.5]))
        trained = [p for p in model.parameters() if p.requires_grad]
        gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
        return torch.stack([loss, *(gradient.norm(dim=-1).norm() for gradient in gradients)])

    kept, head.data = head.data, torch.randn_like(head)  # fresh logits are too small for a soft cap to show
    torch.set_float32_matmul_precision("highest")
    model.base_model.eval()
    plain, suits = outcome(fast=False), False
    with suppress(RuntimeError):  # the states do not even fit the head
        suits = bool(((outcome(fast=True) - plain).abs() <= 1e-4 * (plain.abs() + 1)).all())
    model.train()
    torch.set_float32_matmul_precision(precision)
    head.data = kept
    return suits


def _speed_up(model: Any, tokenizer: Any, cfg: Config) -> None:
    """Choose the path of the loss, build no needless masks, and compile if that is asked for."""
    cfg.fast_loss = cfg.fast_loss and _head_loss_suits(model, tokenizer, cfg.block_size)
    path = "HeadLoss, which equalled plain_loss in a trial" if cfg.fast_loss else "plain_loss"
    say(f"{type(model).__name__} with {model.num_parameters():,} parameters; the loss is {path}")
    if model.config.model_type == "gpt2":  # windows are never padded, but other families may mask a sliding window
        common.skip_masks(model.config)
    if not cfg.compile:
        return
    if cfg.dropout_mode == "agd":
        common.compile_blocks(model.transformer.drop)  # the one site outside the blocks
    if cfg.dropout_mode == "agd" and cfg.gradient_checkpointing:
        for block in model.transformer.h:
            # A site records what it dropped, which a graph that has the recomputation inside it may not do.
            common.compile_blocks(block.attn)
            common.compile_blocks(block.mlp)
    else:
        common.compile_blocks(model)


# ---------------------------------------------------------------- Evaluation and export


@torch.no_grad()
def _mean_loss(model: Any, valid: Windows, chosen: range, cfg: Config, world: World) -> Tensor:
    summed_loss = NextTokenLoss(model, world.dtype, cfg.fast_loss)
    total = torch.zeros((), dtype=torch.float64, device=world.device)
    for indices in common.batched(chosen[world.rank :: world.size], cfg.micro_batch_size):
        total += summed_loss(valid.load(indices, world.device), torch.ones(len(indices), device=world.device))
    dist.all_reduce(total)
    return total / (len(chosen) * valid.size)


def validation_scores(gpt2: Any, valid: Windows, cfg: Config, world: World) -> dict[str, float]:
    loss = _mean_loss(gpt2, valid, range(len(valid)), cfg, world)
    return {"valid_loss": loss.item(), "perplexity": loss.exp().item()}


def _adversary_edge(gpt2: Any, valid: Windows, cfg: Config, world: World) -> float:
    """The loss under the generator's masks, less that under random masks with the same rate, noise and windows."""
    sites: Any = nn.ModuleList(module for module in gpt2.modules() if isinstance(module, AdversarialDropout)).train()
    chosen = range(0, len(valid), math.ceil(len(valid) / 256))
    torch.manual_seed(world.rank)
    edge = _mean_loss(gpt2, valid, chosen, cfg, world)
    torch.manual_seed(world.rank)
    with sites[0].generator.register_forward_hook(lambda _, __, logits: torch.zeros_like(logits)):  # equal: random
        edge -= _mean_loss(gpt2, valid, chosen, cfg, world)
    sites.eval()
    return edge.item()


def lambada_scores(gpt2: Any, passages: common.Cache, world: World) -> dict[str, float]:
    """A last word is right if each of its tokens is the likeliest, in fp32, where few tie. Perplexity is per word."""
    totals = torch.zeros(2, dtype=torch.float64, device=world.device)
    for indices in common.batched(range(world.rank, len(passages), world.size), 8):
        rows = [torch.tensor(passages[index], dtype=torch.int64, device=world.device) for index in indices]
        inputs = nn.utils.rnn.pad_sequence([row[1:-1] for row in rows], batch_first=True)
        for row, logits in zip(rows, gpt2(inputs, use_cache=False).logits, strict=True):
            word = row[-row[0] :]
            logits = logits[: len(row) - 2][-len(word) :]  # those that predict it
            totals[0] += F.cross_entropy(logits, word, reduction="sum")
            totals[1] += (logits.argmax(dim=1) == word).all()
    dist.all_reduce(totals)
    loss, accuracy = totals / len(passages)
    return {"lambada_accuracy": accuracy.item(), "lambada_perplexity": loss.exp().item()}


@torch.no_grad()
def evaluate(
    gpt2: Any, tokenizer: Any, valid: Windows | None, lambada: common.Cache | None, cfg: Config, world: World
) -> Json:
    gpt2.eval()
    scores: Json = validation_scores(gpt2, valid, cfg, world) if valid else {}
    with torch.compiler.set_stance("force_eager"):  # the shapes below are not worth compiling for
        if valid and any(isinstance(module, AdversarialDropout) for module in gpt2.modules()):
            scores["adversary_edge"] = _adversary_edge(gpt2, valid, cfg, world)
        scores |= lambada_scores(gpt2, lambada, world) if lambada else {}
        torch.manual_seed(cfg.seed)
        start = torch.tensor([[_end_of_text(tokenizer) or 0]], device=world.device)
        count = min(31, _positions(gpt2.config) - 1)
        ids = gpt2.generate(
            start, attention_mask=torch.ones_like(start), do_sample=True, top_k=40, max_new_tokens=count
        )
    gpt2.train()
    return scores | {"sample": tokenizer.decode(ids[0, 1:])}


@common.on_rank_zero
def export(gpt2: Any, tokenizer: Any, cfg: Config, name: str) -> None:
    """The plain model: AGD's generator stays behind in the checkpoints."""
    with common.whole_folder(Path(cfg.output_dir, name)) as folder:
        weights = {key: weight for key, weight in gpt2.state_dict().items() if "drop" not in key}
        common.save_model(gpt2, tokenizer, cfg, folder, weights)


# ---------------------------------------------------------------- Flags and start-up


def _open_run(cfg: Config, world: World, train: Any, valid: Windows | None) -> tuple[common.Checkpoints, int]:
    """Take the output folder and say what will happen. Also returns the number of steps."""
    fixed = ("block_size", "optimizer", "dropout_mode")
    checkpoints = common.Checkpoints(cfg, world, fixed, valid and valid.digest, train_data=train and train.digest)
    steps = math.ceil(cfg.max_epochs * len(train) / cfg.global_batch_size) if cfg.max_steps is None else cfg.max_steps
    idle = {
        "max_epochs": cfg.max_steps is not None,
        "dropout": cfg.dropout_mode == "none",
        ("gen_lr", "gen_steps", "gen_entropy"): cfg.dropout_mode != "agd",
        "eval_steps": not (valid or cfg.lambada_data),
    }
    common.announce(cfg, world, steps, len(train or ()), f"windows of {cfg.block_size:,} tokens", idle)
    return checkpoints, steps


if __name__ == "__main__":
    main()
