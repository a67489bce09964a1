"""Pre-train or fine-tune a causal model: GPT-2 with no, random or Adversarial Gumbel Dropout (AGD), or a newer family.

Random dropout drops features blindly. In AGD a small generator looks at each token's activation and learns which
features the model would miss most. It may choose where to drop but not how much, so the three variants compare fairly.
One backward pass serves both players: the model descends the loss, and the generator gets the same gradient, through
the mask, with its sign reversed. A bonus for entropy keeps it from always dropping the same features. The masks are
straight-through Gumbel samples: hard in the forward pass, soft in the backward. No variant drops attention weights.
Jang, Gu and Poole, 2017: https://arxiv.org/abs/1611.01144

    python gpt2_pretrain.py --config_overrides n_layer=2,n_embd=128,n_head=4 --block_size 128 --dropout_mode agd
        # on the built-in sample, valid_loss falls from about 10.8 to 8.8
    torchrun --nproc_per_node=4 gpt2_pretrain.py --train_data train.bin --valid_data val.bin --compile

Shapes: B windows, T tokens of a window, N tokens of several, D model width, V vocabulary.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

import common
from common import Amount, Count, Fraction, Json, Size, World, flag, require, say
from trainer_io import cache, host_weights, kernels, models, readers, sample, splits, stored_flags
from trainer_io.checkpoints import Checkpoints, distinct_weights, gathered
from trainer_io.exports import Exports, Metric
from trainer_io.fields import Columns
from trainer_io.folders import data_files
from trainer_io.log import Log


@dataclass
class Config(common.Flags):
    model_name_or_path: str = flag(
        "", "a causal model, such as Llama or Qwen3, by name or folder; by default a new gpt2"
    )
    from_scratch: bool = flag(None, "start from random weights, which is the default unless a model is named")
    output_dir: str = flag("out/gpt2_pretrain", "where the run's files go")
    lambada_data: str = flag("", "LAMBADA as JSON Lines, to score in every evaluation")
    block_size: Size = flag(
        None, "sequence length in tokens; by default all of a GPT-2's positions, and else up to 1,024"
    )
    max_epochs: Amount = flag(1.0, "length of the run, where --max_steps is not given")
    micro_batch_size: Size = flag(4, "sequences in one forward pass of one process, for gradient accumulation")
    strategy: Literal["ddp", "fsdp"] = flag("ddp", "fsdp shards the weights, gradients and optimiser state")
    optimizer: Literal["adamw", "muon"] = flag("adamw", "muon takes the blocks' matrices, and leaves AdamW the rest")
    lr: float = flag(None, "peak learning rate; by default 6e-4 from scratch, and 1e-4 for fine-tuning")
    min_lr: Amount | None = flag(None, "where the cosine ends; by default a tenth of --lr")
    cooldown: Amount = flag(1.0, "stay at --lr, and decay only over this last fraction of the run; above 1, steps")
    beta1: Fraction = flag(0.9, "AdamW's first beta")
    beta2: Fraction = flag(0.95, "AdamW's second beta")
    muon_momentum: Fraction = flag(0.95, "Muon's momentum; a run of a few hundred steps learns faster with 0.8")
    weight_decay: float = flag(0.1, "weight decay of matrices; biases and norms have none")
    balance_experts: bool = flag(True, "train a mixture of experts with its load-balancing loss")
    dropout_mode: Literal["none", "random", "agd"] = flag("random", "the kind of dropout")
    dropout: float = flag(None, "dropout rate; by default 0.1 for GPT-2, and for other families their own")
    gen_lr: Amount = flag(3e-4, "learning rate of AGD's generator")
    gen_steps: Count = flag(0, "extra updates of the generator alone on each batch")
    gen_entropy: Amount = flag(0.1, "weight of the generator's bonus for entropy; more gives more random masks")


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
    """Shift each token's keep-logits so that it expects to lose the fraction `rate` of its features.

    A shift divides all odds of a drop by one number. Newton's method finds it, with no step past it.
    """
    odds = (-logits).exp()  # of a drop
    divisor = odds.mean(-1, keepdim=True) * ((1 - rate) / rate)  # right for equal logits, and else too large
    budget = rate * logits.shape[-1]
    for _ in range(4):
        drop = odds / (odds + divisor)  # each feature's probability
        lost = drop.sum(-1, keepdim=True)
        squares = drop.norm(dim=-1, keepdim=True).square()  # the sum of squares, in one pass over `drop`
        # As a function of u = 1 / divisor, `lost` is concave, with the slope (lost - squares) / u. Its tangent meets
        # the budget at u + (budget - lost) / slope, which is u * (budget - squares) / (lost - squares).
        divisor = divisor * (lost - squares) / (budget - squares)
    return logits + divisor.log()


class AdversarialMask(torch.autograd.Function):
    """Forward, a hard sample of the mask. Backward, the generator's whole objective, as a gradient to descend.

    Autograd could derive it, but only by going back through every step of Newton's method.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, noise: Tensor, rate: float, entropy_weight: Tensor) -> Tensor:
        logits = within_budget(logits, rate)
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
        return -ascent, None, None, None  # the reversal: an optimiser that descends it makes the generator climb


class Generator(nn.Module):
    """One MLP, shared by all dropout layers, from a token's activation to a keep-logit for each of its features."""

    def __init__(self, width: int, sites: int, entropy_weight: float = ENTROPY_WEIGHT) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, width))
        for parameter in self.mlp[-1].parameters():
            nn.init.zeros_(parameter)  # it starts as random dropout
        self.prior_gains = nn.Parameter(torch.full((2, width), 0.5))  # weigh the two `priors` of a layer
        self.entropy_weight, self.features = entropy_weight, sites * width  # a token's features, over all layers
        # The entropy joins in the backward pass, so it needs the factor that a token's loss has there. None stands for
        # a plain mean over the pass's tokens. Set it (B, 1, 1) if the loss is accumulated, or scaled for fp16.
        self.token_weight: Tensor | None = None

    def forward(self, x: Tensor, layer_embedding: Tensor, priors: Tensor) -> Tensor:
        """`priors` (2, D) hint at which features matter: each one's mean |weight| and mean |gradient|."""
        context = layer_embedding + (self.prior_gains * standardise(priors)).sum(dim=0)  # (D,)
        logits = self.mlp(standardise(x) + context).to(context.dtype)  # (B, T, D)
        return LOGIT_LIMIT * torch.tanh(logits / LOGIT_LIMIT)


class AdversarialDropout(nn.Module):
    """Takes the place of an nn.Dropout."""

    def __init__(self, generator: Generator, width: int, rate: float) -> None:
        super().__init__()
        self.generator, self.rate = generator, rate
        self.site = nn.Parameter(torch.randn(width) * 0.5)  # tells the generator which layer is asking
        self.priors = nn.Buffer(torch.zeros(2, width))
        self.dropped = torch.zeros(())  # the fraction that each window of the last pass really lost (B,)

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
        """Refresh the priors from the (inputs, D) weight that feeds this layer, and its gradient."""
        self.priors[0] = weight.abs().mean(dim=0)
        self.priors[1].lerp_(gradient.abs().mean(dim=0), 0.01)


def install_adversary(gpt2: Any, rate: float, entropy_weight: float = ENTROPY_WEIGHT) -> dict[AdversarialDropout, Any]:
    """Replace the dropout of the embedding and of each block's two outputs. Maps each to the weight that feeds it."""
    body, width = gpt2.transformer, gpt2.config.n_embd
    replaced = [(body, "drop", body.wte)]
    for block in body.h:
        replaced += [(block.attn, "resid_dropout", block.attn.c_proj), (block.mlp, "dropout", block.mlp.c_proj)]
    generator, dropouts = Generator(width, len(replaced), entropy_weight), {}
    for parent, name, feeder in replaced:
        dropout = AdversarialDropout(generator, width, rate).to(feeder.weight)
        dropout.observe(feeder.weight, torch.zeros_like(feeder.weight))
        setattr(parent, name, dropout)
        dropouts[dropout] = feeder.weight
    return dropouts


# ---------------------------------------------------------------- The loss of a batch


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """From fp32 logits (N, V) to the loss of each target (N,). To change the loss, edit this: every path calls it."""
    return F.cross_entropy(logits, targets, reduction="none")


class Batch(NamedTuple):
    windows: Tensor  # (B, T + 1)
    weights: Tensor  # (B,): 1, or 0 on a dummy row, which gives a rank as many micro-batches as the others


class NextTokenLoss(nn.Module):
    """The model and its loss as one module, so that DDP and FSDP see the output layer used."""

    def __init__(self, model: Any, world: World, tiled: common.TiledLoss | None, aux_weight: float) -> None:
        super().__init__()
        self.model, self.world, self.tiled, self.aux_weight = model, world, tiled, aux_weight

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Summed over the targets: their loss, and the load-balancing loss of a mixture of experts."""
        inputs, targets = batch.windows[:, :-1].contiguous(), batch.windows[:, 1:].flatten()  # this is the only shift
        weights = batch.weights.repeat_interleave(inputs.shape[1])  # (N,)
        options = {"output_router_logits": True} if self.aux_weight else {}
        with self.world.autocast():
            output = (self.model.base_model if self.tiled else self.model)(inputs, use_cache=False, **options)
        if self.tiled:  # it calls `token_losses` on a few rows of logits at a time, which saves memory
            head = self.model.get_output_embeddings().weight  # (V, D)
            loss = self.tiled(output.last_hidden_state.flatten(0, 1), head, targets, weights)
        else:  # this model does more after its output layer, such as adding a bias
            loss = (token_losses(output.logits.flatten(0, 1).float(), targets) * weights).sum()
        return loss, weights.sum() * (output.aux_loss if self.aux_weight else 0)


def batch_backward(wrapped: Any, batches: list[Batch], dropouts: Any, count: int, scaler: Any) -> Tensor:
    """Put the gradient of the mean over `count` targets in `.grad`.

    Returns this rank's part of the loss, the load-balancing loss and the fraction that AGD's `dropouts` dropped.
    """
    wrapped.zero_grad(set_to_none=False)
    is_sharded = isinstance(wrapped, FSDPModule)
    total_loss, total_aux_loss, total_dropped = batches[0].weights.new_zeros(3)
    module = wrapped if is_sharded else wrapped.module
    # We need the sum over ranks. The DDP of `common.replicate` sums, unlike stock DDP, but FSDP averages.
    scale = (module.world.size if is_sharded else 1) / count
    for batch in batches:
        token_weight = scaler.scale(batch.weights / count)[:, None, None]
        for dropout in dropouts:
            dropout.generator.token_weight = token_weight
        # DDP sums over ranks in the last micro-batch. FSDP does in each, or every rank would hold the whole gradient.
        with nullcontext() if is_sharded or batch is batches[-1] else wrapped.no_sync():
            loss, aux_loss = wrapped(batch)
            scaler.scale((loss + module.aux_weight * aux_loss) * scale).backward()
        total_loss += loss.detach()
        total_aux_loss += aux_loss.detach()
        if dropouts:
            dropped = torch.stack([dropout.dropped for dropout in dropouts]).mean(0)  # (B,)
            total_dropped += dropped @ batch.weights * (batch.windows.shape[1] - 1)
    return torch.stack([total_loss, total_aux_loss, total_dropped]) / count


# ---------------------------------------------------------------- Training


def main() -> None:
    # The data comes first, so that no rank times out while another prepares it.
    cfg = stored_flags.restore(common.parse_flags(Config, __doc__))
    stored_flags.remember(cfg)  # in run.json, from which --resume restores them
    source = open_source(cfg)
    # `valid[""]` is all validation data, and other keys name its parts. A run that only exports may have no `train`.
    train, valid, lambada = load_splits(cfg, source)
    steps = math.ceil(cfg.max_epochs * len(train) / cfg.global_batch_size) if cfg.max_steps is None else cfg.max_steps

    world, stop = common.join_ranks(cfg.precision), common.StopFlag()
    checkpoints = Checkpoints(cfg, ("block_size", "optimizer", "dropout_mode"), train_data=train and train.digest)
    metric = Metric("valid_loss", "min", valid[""].digest if valid else None)
    exports = Exports(cfg.output_dir, metric, checkpoints.progress)

    # The generator has an optimiser of its own, at a fixed learning rate. Without AGD its lists are empty.
    module = build_model(cfg, source, world)  # a NextTokenLoss, which --strategy fsdp has sharded
    model = module.model
    parameters, optimizers = list(model.parameters()), build_optimizers(model, cfg)
    dropouts = install_adversary(model, cfg.dropout, cfg.gen_entropy) if cfg.dropout_mode == "agd" else {}
    gen_parameters = list(nn.ModuleList(dropouts).parameters())
    gen_optimizers = [torch.optim.AdamW(gen_parameters, cfg.gen_lr, fused=True)] if dropouts else []
    wrapped = wrap(module, cfg)  # compiled if that is asked for, and inside DDP unless it is sharded
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)
    checkpoints.attach(model, optimizers + gen_optimizers, scaler)  # on a resume, this loads them

    def load(step: int) -> list[Batch]:
        """This rank's micro-batches."""
        indices = [index for _, index in common.global_batch(cfg, step, train.sizes)]
        return list(train.micro_batches(indices, world))

    start = checkpoints.step
    log = Log(cfg, world, start, steps, train)
    count = cfg.global_batch_size * cfg.block_size  # targets in a step
    max_norm = cfg.max_grad_norm or math.inf
    min_lr = cfg.lr / 10 if cfg.min_lr is None else cfg.min_lr
    if (valid or lambada) and (start == 0 or steps == 0):
        log.evaluation(start, evaluate(module, source, valid, lambada, cfg))
    batches = load(start + 1) if start < steps else []
    for step in range(start + 1, steps + 1):
        common.seed_step(cfg.seed, step, world.rank)
        for _ in range(cfg.gen_steps if dropouts else 0):  # none by default
            batch_backward(wrapped, batches, dropouts, count, scaler)
            scaler.unscale_(gen_optimizers[0])
            nn.utils.clip_grad_norm_(gen_parameters, max_norm)
            scaler.step(gen_optimizers[0])
            scaler.update()
        totals = batch_backward(wrapped, batches, dropouts, count, scaler)  # the gradients of both players
        dist.all_reduce(totals)
        batches = load(step + 1)  # the device is still busy, and the host first waits for it at .item()

        for optimizer in optimizers + gen_optimizers:
            scaler.unscale_(optimizer)
        grad_norm = common.whole(nn.utils.clip_grad_norm_(parameters, max_norm)).item()
        gen_grad_norm = nn.utils.clip_grad_norm_(gen_parameters, max_norm).item()
        common.require_finite(step, grad_norm + gen_grad_norm, scaler)
        lr = common.learning_rate(step, steps, cfg.warmup, peak=cfg.lr, floor=min_lr, cooldown=cfg.cooldown)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
        if math.isfinite(grad_norm + gen_grad_norm):  # else fp16 overflowed, and every optimiser skips this step
            for optimizer in optimizers + gen_optimizers:
                scaler.step(optimizer)
            for dropout, weight in dropouts.items():
                dropout.observe(weight, weight.grad)
        scaler.update()

        loss, aux_loss, drop_rate = totals.tolist()
        extras = {"aux_loss": aux_loss} if aux_loss else {}
        extras |= {"drop_rate": drop_rate, "gen_grad_norm": gen_grad_norm} if dropouts else {}
        log.train(step, loss=loss, grad_norm=grad_norm, lr=lr, **extras, tokens_per_sample=cfg.block_size)
        if (valid or lambada) and common.due(step, cfg.eval_steps, steps):
            scores = evaluate(module, source, valid, lambada, cfg)
            log.evaluation(step, scores)
            if valid and exports.is_best(scores[metric.name]):
                export(model, source, exports, "best", step)
        if step < steps and stop.on_any_rank(world):
            checkpoints.save(step, stopping=True)
            return log.close()
        if common.due(step, cfg.save_steps, steps):
            checkpoints.save(step)
    export(model, source, exports, "final", max(start, steps))
    log.finish(exports)
    stop.restore_handlers()


# ======================================================================================================================
# You may stop reading here. The rest is support: file formats, the model's set-up, evaluation and export.
# ======================================================================================================================

# ---------------------------------------------------------------- Data

TOKEN_FILES = (".bin", ".npy")
LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by the first of the 256 int32 that a shard of llm.c begins with


def token_file(path: Path) -> np.memmap:
    """The ids of a .npy file, a shard of llm.c or a raw uint16 file, mapped where they lie."""
    require(readers.uncompressed(path) == path, f"{path}: a token file cannot be read while compressed; unpack it")
    header, size = np.fromfile(path, "<i4", 256), path.stat().st_size
    require(header.tobytes()[:7] != b"LITPKDS", f"{path}: is litgpt's format; save its ids with np.save")
    with common.or_fail(Exception, f"{path}: is empty or truncated", "copy it again"):
        if header.tobytes()[:6] == b"\x93NUMPY":
            ids = np.load(path, mmap_mode="r")
        elif header.size and header[0] in LLMC_TYPES:
            ids = np.memmap(path, LLMC_TYPES[header[0]], "r", 1024, int(header[2]))
        else:
            ids = np.memmap(path, "<u2", "r")
            # Read in halves, ids of 32 or 64 bits have a tiny number at every second place. No text does that.
            is_wide = size % 4 == 0 and ids[:65536:2].max() > 3 >= ids[1:65536:2].max()
            require(not is_wide, f"{path}: its ids are not 16-bit; save them as .npy, which states their type")
    is_stream = ids.ndim == 1 and ids.size and ids.dtype.kind in "iu"
    require(is_stream, f"{path}: holds {ids.dtype} of shape {ids.shape}; save integer token ids of shape (N,)")
    require(size == ids.offset + ids.nbytes, f"{path}: is longer than its header says; copy it again")
    return ids


def checked_blocks(path: Path, vocabulary: int) -> Iterator[np.ndarray]:
    blocks = np.array_split(token_file(path), 1 + path.stat().st_size // 2**23)
    for ids in cache.progress(blocks, f"checked blocks of {path}"):
        problem = f"{path}: has ids from {ids.min()} to {ids.max()}, and the vocabulary has {vocabulary:,}"
        require(ids.min() >= 0 and ids.max() < vocabulary, f"{problem}; use the model whose tokenizer wrote it")
        yield ids


def text_pieces(path: Path, columns: Columns, size: int = 20_000) -> Iterator[str | None]:
    """Pieces of text, with None after each document. A row is a document, and so is a whole text file."""
    if readers.holds_rows(path, columns.encoding):
        for text in columns.texts(path):
            yield from cache.text_parts(text)
            yield None
        return
    piece = ""
    for _, line in readers.read_lines(path, columns.encoding):
        *parts, piece = cache.text_parts(piece + line)  # which cuts only a very long one
        yield from parts
        words = piece.rstrip()
        # No token of GPT-2 runs from a word into the white space after it, so a cut there changes no id.
        if len(words) > size and piece.startswith((" ", "\t", "\n"), len(words)):
            yield words
            piece = piece[len(words) :]
    yield from (piece, None)


def text_tokens(path: Path, columns: Columns, source: models.Source) -> Iterator[list[int]]:
    """Each document opens as the tokenizer opens a text, and is followed by the end-of-text token."""
    opening, end, opens = models.opening_ids(source.tokenizer), models.end_id(source.tokenizer), True
    require(end is not None, "the tokenizer has no token to end a document; set its eos_token, or give token files")
    for pieces in cache.text_batches(text_pieces(path, columns)):
        encoded = source.tokenizer([piece or "" for piece in pieces], add_special_tokens=False).input_ids
        for piece, ids in zip(pieces, encoded, strict=True):
            ids = (opening if opens else []) + ([end] if piece is None else ids)
            source.require_embedded(ids)
            opens = piece is None
            yield ids


class Location(NamedTuple):
    length: int
    offset: int  # into the cache, in ids; or into a token file, in bytes
    dtype: str | None = None  # of a token file


def survey(files: list[Path], columns: Columns, source: models.Source, dtype: Any, found: Json) -> Iterator[np.ndarray]:
    """Yield the ids of the texts. `found` gets facts about all ids, and the `Location` of each file's."""
    digest, unknown, cached = hashlib.sha256(), models.unknown_id(source.tokenizer), 0
    for path in files:
        is_text = readers.suffix(path) not in TOKEN_FILES
        start = cached
        for block in text_tokens(path, columns, source) if is_text else checked_blocks(path, source.config.vocab_size):
            ids = np.asarray(block, dtype)
            digest.update(ids.data)
            found["largest"] = int(ids.max(initial=found["largest"]))
            if is_text:
                found["unknown"] += ids.tolist().count(unknown)
                cached += len(ids)
                yield ids
        if is_text:
            found["layout"].append(Location(cached - start, start))
        else:
            ids = token_file(path)
            found["layout"].append(Location(len(ids), ids.offset, ids.dtype.str))
    found["digest"] = digest.hexdigest()[:16]


class Windows:
    """A corpus as windows of --block_size inputs and their targets. No target is in two windows.

    Text is tokenised into the cache. Token files stay where they lie, and none is held open.
    """

    def __init__(self, split: splits.Split, source: models.Source, cfg: Config) -> None:
        self.size, self.micro_batch_size = cfg.block_size, cfg.micro_batch_size
        tokenizer, vocabulary = source.tokenizer, source.config.vocab_size
        # A model that was trained on texts that open with <s> may be useless on a window that does not.
        self.opening = [] if cfg.from_scratch else models.opening_ids(tokenizer)[:1]

        columns, found = Columns(cfg.fields, cfg.encoding), Json(layout=[], unknown=0, largest=0)
        key, dtype = ("tokens", models.tokenizer_key(tokenizer), vocabulary), "<u2" if vocabulary <= 2**16 else "<u4"
        self.files, texts = split.files, survey(split.files, columns, source, dtype, found)
        self.cache = cache.Cache(cfg.cache_dir, split, key, dtype, [texts], columns, found)
        found = self.cache.counts  # an earlier run may have done the survey
        self.starts = np.cumsum([0, *(length for length, _, _ in found["layout"])])

        tokens = self.starts[-1]
        problem = f"{split.flag}: {self.files[0]} has {tokens:,} tokens"
        require(tokens > self.size or split.is_part, f"{problem}; add text or lower --block_size")
        ends = self.starts[np.cumsum([len(files) for files in split.sources])]  # of the sources, in tokens
        self.sizes = np.diff((ends - 1) // self.size, prepend=0).tolist()  # a window belongs where it ends
        self.kept, self.digest = cache.evenly_spread((tokens - 1) // self.size, split.most, found["digest"])
        facts = (
            f"{tokens:,} tokens, {found['unknown'] / tokens:.2%} out of vocabulary; the largest id is "
            f"{found['largest']:,}, in a vocabulary of {vocabulary:,}; cut into sequences of {self.size:,} tokens, "
            f"and the last {(tokens - 1) % self.size:,} tokens are not used"
        )
        if self.opening:
            facts += f"; each sequence opens with {tokenizer.decode(self.opening)} in place of its first token"
        self.cache.report(facts, repr(tokenizer.decode(self.read(0, min(48, tokens)))))

    def __len__(self) -> int:
        return len(self.kept)

    def read(self, start: int, count: int) -> np.ndarray:
        parts = []
        while count:  # a window may run over the edge of a file
            number = self.starts.searchsorted(start, "right") - 1
            path, (length, offset, dtype) = self.files[number], self.cache.counts["layout"][number]
            first = start - self.starts[number]
            taken = min(count, length - first)
            if dtype:  # a token file, whose offset is in bytes
                with common.or_fail(Exception, f"{path} has changed", "restore it, then --resume"):
                    offset += first * np.dtype(dtype).itemsize
                    parts.append(np.fromfile(path, dtype, taken, offset=offset).reshape(taken))
            else:
                parts.append(self.cache.values[offset + first :][:taken])
            start += taken
            count -= taken
        return np.concatenate(parts).astype(np.int64)

    def micro_batches(self, indices: Sequence[int], world: World) -> Iterator[Batch]:
        """This rank's part of these windows."""
        for rows, weights in common.micro_batches(indices, self.micro_batch_size, world):
            windows = np.stack([self.read(self.kept[row] * self.size, self.size + 1) for row in rows])  # (B, T + 1)
            windows[:, : len(self.opening)] = self.opening
            yield Batch(common.to_device(windows, world.device), weights)


Passage = tuple[list[int], list[int]]  # the model's inputs, and the last word


def read_lambada(cfg: Config, source: models.Source) -> Iterator[Passage]:
    opening = models.opening_ids(source.tokenizer)
    room = positions(source.config) - len(opening)
    for path in data_files([cfg.lambada_data], "--lambada_data", ()):
        for row in Columns([], cfg.encoding).rows(path):
            before, _, last = row.text("text").rstrip().rpartition(" ")
            context, word = source.tokenizer([before, " " + last], add_special_tokens=False).input_ids
            require(context and len(word) <= room, f"{row.where}: needs a context, a space and a last word")
            source.require_embedded(context + word)
            yield opening + (context + word)[-room - 1 : -1], word


def load_splits(cfg: Config, source: models.Source) -> tuple[Any, dict[str, Windows], list[Passage]]:
    train_split, valid_splits = splits.find(cfg, sample.prose(), (".txt", *TOKEN_FILES), trains=not cfg.only_exports)
    train = train_split and Windows(train_split, source, cfg)
    valid = {name: windows for name, split in valid_splits.items() if (windows := Windows(split, source, cfg))}
    return train, valid, list(read_lambada(cfg, source)) if cfg.lambada_data else []


# ---------------------------------------------------------------- The model


def positions(config: Any) -> int:
    """Some families have no limit."""
    return getattr(config, "max_position_embeddings", 2**24)


def open_source(cfg: Config) -> models.Source:
    """The model's config and tokenizer. They settle the defaults that depend on the model."""
    if cfg.from_scratch is None:
        cfg.from_scratch = not cfg.model_name_or_path or models.lacks_weights(cfg.model_name_or_path)
    cfg.model_name_or_path = cfg.model_name_or_path or "gpt2"
    if cfg.lr is None:
        cfg.lr = 6e-4 if cfg.from_scratch else 1e-4
    if cfg.strategy == "fsdp":
        require(cfg.optimizer != "muon", "--optimizer muon needs whole matrices; use adamw, or --strategy ddp")
        require(cfg.dropout_mode != "agd", "--dropout_mode agd needs whole matrices; use random, or --strategy ddp")
    if cfg.dropout_mode == "none":
        cfg.dropout = 0.0
    source = models.Source(cfg)
    config = source.config
    family, most = config.model_type, positions(config)
    require(type(config) in MODEL_FOR_CAUSAL_LM_MAPPING, f"--model_name_or_path must be causal, not a {family}")
    if family == "gpt2":
        cfg.dropout = config.embd_pdrop = config.resid_pdrop = 0.1 if cfg.dropout is None else cfg.dropout
        config.attn_pdrop = 0.0  # dropping attention weights would leave the fused kernel
    if cfg.dropout_mode == "agd":
        require(family == "gpt2", f"--dropout_mode agd needs a GPT-2, not a {family}; use random or none")
        require(0 < cfg.dropout <= 0.5, "--dropout_mode agd needs a --dropout above 0 and up to 0.5")
    cfg.block_size = cfg.block_size or (most if family == "gpt2" else min(most, 1024))
    require(cfg.block_size <= most, f"--block_size must be at most the model's {most}")
    source.load_tokenizer()
    return source


def initial_model(cfg: Config, source: models.Source, empty: bool = False) -> Any:
    config = source.config
    model = source.load_model(AutoModelForCausalLM, empty=empty)
    if config.model_type == "gpt2" and cfg.from_scratch:
        for name, weight in model.named_parameters():
            if name.endswith("c_proj.weight"):  # as in the paper; some releases of transformers skip it
                nn.init.normal_(weight, std=config.initializer_range / math.sqrt(2 * config.n_layer))
    return model


def build_model(cfg: Config, source: models.Source, world: World) -> NextTokenLoss:
    """Sharded or not, and on any number of ranks, it starts from the same weights."""
    kernels.pick_attention(source.config, world, cfg.from_scratch, cfg.block_size)
    is_sharded, host = cfg.strategy == "fsdp", None
    model = initial_model(cfg, source, empty=True) if is_sharded else initial_model(cfg, source).to(world.device)
    origin = "random" if cfg.from_scratch else "pretrained"
    if cfg.is_resuming:
        origin = "a checkpoint's"
    say(f"{type(model).__name__} with {model.num_parameters():,} parameters, from {origin} weights")

    @common.on_rank_zero
    def examine() -> bool:
        nonlocal host
        if not is_sharded:
            return _examine(model, source, cfg.block_size)
        with host_weights.kept_in_files(cfg.cache_dir):
            host = initial_model(cfg, source)
        problem = f"{source.name}: its config ties weights that its files do not"
        require(host.num_parameters() == model.num_parameters(), f"{problem}; set tie_word_embeddings to false")
        return _examine(host, source, length=2)  # a whole window would be slow on the host

    own_weight = getattr(model, "router_aux_loss_coef", getattr(model, "aux_loss_coef", 0))
    aux_weight = own_weight if cfg.balance_experts else 0
    is_tiled = examine() and not aux_weight  # only the whole model gives a router's loss
    tiled = common.TiledLoss(token_losses, world.dtype, cfg.compile) if is_tiled else None
    module = NextTokenLoss(model, world, tiled, aux_weight)
    if not cfg.from_scratch:  # trained logits can lie near 1,000, where bf16 goes in steps of 4 or 8
        kernels.keep_in_fp32(model.get_output_embeddings(), world.device)
    kernels.skip_needless_masks(model)
    if is_sharded:
        common.shard(module, kernels.blocks_of(model), world, cast_inputs=True)
        host_weights.fill_shards(model, host, world.device)
    return module


def build_optimizers(model: Any, cfg: Config) -> list[torch.optim.Optimizer]:
    """Call before the adversary is installed: it has an optimiser of its own."""
    head = model.get_output_embeddings()
    muon_layers = [layer for layer in model.base_model.modules() if cfg.optimizer == "muon" and layer is not head]
    return common.adamw_and_muon(model, muon_layers, cfg.weight_decay, cfg.muon_momentum, betas=(cfg.beta1, cfg.beta2))


def wrap(module: NextTokenLoss, cfg: Config) -> Any:
    model = module.model
    has_unused_weights = cfg.strategy == "ddp" and model.config.model_type != "gpt2" and _has_unused_weights(model)
    parts = [model]
    if cfg.dropout_mode == "agd":
        if cfg.gradient_checkpointing:  # a layer records what it dropped, which a graph that recomputes it may not do
            parts = [part for block in model.transformer.h for part in (block.attn, block.mlp)]
        parts.append(model.transformer.drop)  # the one dropout layer outside the blocks
    for part in parts if cfg.compile else ():
        kernels.compile_blocks(part)
    return common.replicate(module, module.world, has_unused_weights) if cfg.strategy == "ddp" else module


def _has_unused_weights(model: Any) -> bool:
    logits = model(torch.tensor([[1, 2]], device=model.device), use_cache=False).logits
    trained = [p for p in model.parameters() if p.requires_grad]
    return None in torch.autograd.grad(logits.sum(), trained, allow_unused=True)


def _examine(model: Any, source: models.Source, length: int) -> bool:
    """Refuse a model that cannot run, looks ahead or has another loss. Returns whether its loss can be tiled."""
    ids = torch.tensor([[1, 2], [1, 3]], device=model.device)
    name = f"--model_name_or_path: this {type(model).__name__}"
    with source.trial(model):
        model.base_model(ids.new_zeros(1, length), use_cache=False)
        if model.config.model_type != "gpt2":
            output = model(ids, labels=ids, use_cache=False)
            first = output.logits[:, 0]  # both rows of `ids` begin alike
            is_causal = (first[0] - first[1]).norm() <= 1e-5 * first.norm()
            require(is_causal, f"{name} sees later tokens; choose a causal model")
            is_plain = output.loss.isclose(F.cross_entropy(first, ids[:, 1]), rtol=1e-4)
            require(is_plain, f"{name} has a loss of its own; turn that off, or choose another model")
        return _logits_are_the_heads(model, ids)


def _logits_are_the_heads(model: Any, ids: Tensor) -> bool:
    """Whether the logits are the last states times the output matrix, with no bias, scale or soft cap."""
    head, are_equal = model.get_output_embeddings(), False
    head.weight *= 1024  # fresh logits are too small for a soft cap to show, and a power of two comes off exactly
    with suppress(AttributeError, RuntimeError):  # there are no such states, or they do not fit the matrix
        states = model.base_model(ids, use_cache=False).last_hidden_state
        are_equal = head.bias is None and model(ids, use_cache=False).logits.equal(F.linear(states, head.weight))
    head.weight /= 1024
    return are_equal


# ---------------------------------------------------------------- Evaluation and export


def _mean_loss(module: NextTokenLoss, valid: Windows, stride: int = 1) -> Tensor:
    chosen = range(0, len(valid), stride)
    total: Any = sum(module(batch)[0].double() for batch in valid.micro_batches(chosen, module.world))
    dist.all_reduce(total)
    return total / (len(chosen) * valid.size)


def _adversary_edge(module: NextTokenLoss, valid: Windows) -> Tensor:
    """The loss under the generator's masks, less that under random masks with the same rate, noise and windows."""
    dropouts: Any = nn.ModuleList(part for part in module.modules() if isinstance(part, AdversarialDropout)).train()
    stride = math.ceil(len(valid) / 256)
    torch.manual_seed(module.world.rank)
    edge = _mean_loss(module, valid, stride)
    torch.manual_seed(module.world.rank)
    with dropouts[0].generator.register_forward_hook(lambda _, __, logits: 0 * logits):  # equal logits: random masks
        edge -= _mean_loss(module, valid, stride)
    dropouts.eval()
    return edge


def lambada_scores(model: Any, passages: list[Passage], world: World) -> Json:
    """A last word is right if each of its tokens is the likeliest, in fp32, where few tie. Perplexity is per word."""
    totals = torch.zeros(2, device=world.device)
    for batch, weights in common.micro_batches(passages, 8, world):
        ids = nn.utils.rnn.pad_sequence([torch.tensor(inputs) for inputs, _ in batch], batch_first=True)
        batch_logits = model(ids.to(world.device), use_cache=False).logits
        for (inputs, word), logits, weight in zip(batch, batch_logits, weights, strict=True):
            logits = logits[: len(inputs)][-len(word) :]  # those that predict the word
            totals[0] += weight * F.cross_entropy(logits, torch.tensor(word, device=world.device), reduction="sum")
            totals[1] += weight * (logits.argmax(dim=1).tolist() == word)
    dist.all_reduce(totals)
    loss, accuracy = totals / len(passages)
    return {"lambada_accuracy": accuracy, "lambada_perplexity": loss.exp()}


def _sample_text(model: Any, tokenizer: Any) -> str:
    start = torch.tensor([models.opening_ids(tokenizer) or [models.end_id(tokenizer) or 0]], device=model.device)
    length = min(32, positions(model.config))
    ids = model.generate(start, attention_mask=torch.ones_like(start), do_sample=True, top_k=40, max_length=length)
    return tokenizer.decode(ids[0, 1:])


def validation_scores(module: NextTokenLoss, valid: Windows) -> Json:
    loss = _mean_loss(module, valid)
    return {"valid_loss": loss.item(), "perplexity": loss.exp()}


def evaluate(
    module: NextTokenLoss, source: models.Source, valid: dict[str, Windows], lambada: Any, cfg: Config
) -> Json:
    with common.evaluating(module):
        scores = splits.named({name: validation_scores(module, valid[name]) for name in valid})
        # The shapes below are not worth compiling for. They run in fp32, unless sharded blocks give half precision.
        with (
            torch.compiler.set_stance("force_eager"),
            module.world.autocast() if cfg.strategy == "fsdp" else nullcontext(),
        ):
            if valid and cfg.dropout_mode == "agd":
                scores["adversary_edge"] = _adversary_edge(module, valid[""])
            if not valid:  # a forward pass of the whole module gathers a sharded model's embeddings for what follows
                ids = torch.ones(1, 2, dtype=torch.int64, device=module.world.device)
                module(Batch(ids, ids[:, 0]))
            if lambada:
                scores |= lambada_scores(module.model, lambada, module.world)
            torch.manual_seed(cfg.seed)
            scores["sample"] = _sample_text(module.model, source.tokenizer)
    return scores


def export(model: Any, source: models.Source, exports: Exports, name: str, step: int) -> None:
    """The plain model: AGD's generator stays behind in the checkpoints."""
    weights = gathered({key: weight for key, weight in distinct_weights(model).items() if "drop" not in key})

    @common.on_rank_zero
    def write() -> None:
        with exports.writing(name, step) as folder:
            source.export(model, folder, weights)

    write()


if __name__ == "__main__":
    main()
