"""Train a GPT-2 that reads and generates pictures of text, with no tokenizer.

Text is drawn as one long strip and cut into patches. A GPT-2 takes the patches in, and a head predicts the next one.
A head that predicted each pixel on its own would blend all possible next letters into a blur. So the column head
applies the chain rule inside the patch, with one 256-way softmax for each eight pixels. That is an exact likelihood,
and its samples are sharp letters in any font. Two other heads, and an autoencoder of patches, are further down.
Stage 1 trains the layers around a frozen GPT-2, and stage 2 the GPT-2 with them.
Tai, Liao, Suglia and Vergari, 2024 (PIXAR): https://arxiv.org/abs/2401.03321

    python latent_gpt2.py --from_scratch --config_overrides n_layer=2,n_embd=96,n_head=4 --max_seq_length 32 \\
        --pixels_per_patch 16 --dpi 126 --global_batch_size 8 --max_steps 1500
        # on the built-in sample, bits_per_char falls from about 104 to 2.3
    python latent_gpt2.py --model_name_or_path out/latent_gpt2/final --prompt "Return the "

Shapes: B strips, T patches, P pixels of a patch, which has W columns of H pixels, D features of the head, K templates.
"""

import hashlib
import io
import itertools
import json
import math
import os
import re
import string
import struct
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont, features
from torch import Tensor, nn
from transformers import AutoModel, DynamicCache

import common
from common import Amount, Count, Fraction, Json, Size, World, flag, require, say
from trainer_io import FORMAT, cache, disk, kernels, models, readers, sample, splits, stored_flags
from trainer_io.checkpoints import Checkpoints
from trainer_io.exports import Exports, Metric
from trainer_io.fields import Columns
from trainer_io.log import Log


@dataclass
class Config(common.Flags):
    model: Literal["LatentGPT2"] = flag("LatentGPT2", "the one architecture")
    model_name_or_path: str = flag("gpt2", "a GPT-2, or a folder that this script saved", "--backbone_path")
    exp_type: str = flag("", "names the run, and its folder under out/ where --output_dir is not given")
    output_dir: str = flag("", "where the run's files go")
    train_data: list[str] = flag([], "files or folders; with none, a built-in sample", "--dataset_paths")
    stage: Literal[0, 1, 2] = flag(2, "0 trains an autoencoder of patches, 1 the layers around the GPT-2, 2 everything")
    head: Literal["columns", "mixture", "plain"] = flag(None, "by default columns, or plain with an autoencoder")
    templates: Annotated[int, 1, 65_537] = flag(None, "of the mixture head: 256, or more if --monospace needs them")
    coder_path: str = flag("", "an autoencoder from stage 0; the GPT-2 then predicts its latents")
    latent_dim: Annotated[int, 2, 65_537] = flag(24, "size of the latent that stage 0 learns")
    half_coder: bool = flag(False, "run the frozen autoencoder in half precision")

    render_path: str = flag("", "folder in which --font_file is looked up first")
    font_file: str = flag("", "a font's path or installed file name; by default Pillow's own")
    font_size: Annotated[float, 1, math.inf] = flag(8.0, "in points")
    dpi: Size = flag(180, "dots per inch; more gives larger letters")
    pixels_per_patch: Annotated[int, 2, 513] = flag(24, "height of the strip")
    patch_width: Annotated[int, 1, 4097] = flag(None, "by default patches are square")
    max_seq_length: Annotated[int, 2, 65_537] = flag(None, "patches in a strip; by default 529, or a saved model's")
    binary: bool = flag(False, "pixels are 0 or 1, as they always are for the column and mixture heads")
    monospace: bool = flag(False, "one character a patch")
    whole_glyphs: bool = flag(True, "squeeze a glyph that is too tall, instead of cutting it")
    max_missing_share: Amount = flag(0.01, "refuse a corpus if the font lacks more than this fraction of it")
    mp_workers: Annotated[int, 0, 1025] = flag(0, "threads that draw the next step's micro-batches")

    max_steps: int = flag(1000, "length of the run; 0 only evaluates and exports", "--total_steps")
    global_batch_size: Size = flag(16, "strips in a step, over all processes", "--batch_size")
    micro_batch_size: Size = flag(8, "strips in a process's forward pass, for gradient accumulation", "--sub_size")
    optim: Literal["AdamW", "adamw", "muon"] = flag(None, "by default muon for the column head, and else AdamW")
    lr: float = flag(None, "peak learning rate; by default 0.004 to 0.01 for a new column head, and 1.5e-4 for others")
    beta1: Fraction = flag(0.9, "AdamW's first beta")
    beta2: Fraction = flag(0.95, "AdamW's second beta")
    weight_decay: float = flag(0.05, "weight decay of matrices; biases and norms have none", "--decay")
    dropout: float = flag(0.0, "dropout rate of the GPT-2")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = flag("auto", "auto is bf16 where fast", "--mix_precision")
    eval_steps: int = flag(200, "steps between evaluations; 0 is only at the start and the end")
    save_steps: int = flag(1000, "steps between checkpoints; 0 is only at the end", "--save_freq")
    best_save_freq: Count = flag(0, "steps between further evaluations; without validation, only these update best/")
    num_gpu_per_node: Size = flag(None, "checked against the launch")
    num_node: Size = flag(None, "checked against the launch")

    prompt: str = flag(None, "do not train: continue this text with the model in --model_name_or_path")
    new_patches: Size = flag(96, "length of a continuation")
    temperature: Amount = flag(0.7, "of the column and mixture heads' samples; 0 is greedy")

    NOT_RESTORED = (*common.Flags.NOT_RESTORED, "mp_workers", "num_gpu_per_node", "num_node")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.output_dir = self.output_dir or f"out/{self.exp_type or 'latent_gpt2'}"

    @property
    def first_target(self) -> int:
        """A strip's first patch cannot be predicted, but an autoencoder can reconstruct it."""
        return 1 if self.stage else 0


# ---------------------------------------------------------------- The method


class ColumnHead(nn.Module):
    """p(patch) = product over its columns, and over the bytes of each, of softmax(byte | all that came before).

    A byte is eight pixels of a column. It sees the GPT-2's state, the column's position in the patch, the bytes above
    it, and a square window of the columns before it, which reaches back over the patch's edge.
    """

    MAX_FEATURES = 256  # the head runs once a column, so it must stay small

    def __init__(self, width: int, height: int, patch_width: int) -> None:
        super().__init__()
        self.height, self.patch_width = height, patch_width
        self.features = D = min(width, self.MAX_FEATURES)
        byte_sizes = [min(8, height - top) for top in range(0, height, 8)]  # the last may have fewer pixels
        self.encoder = nn.Sequential(nn.Linear(height * height, D), nn.ReLU())
        self.from_window = nn.Linear(D, D)
        self.from_state = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, D))  # a pretrained state is large
        self.places = nn.Parameter(torch.zeros(patch_width, D))  # an embedding of each column's position
        self.mix = nn.Sequential(nn.ReLU(), nn.Linear(D, D), nn.ReLU())
        self.to_bytes = nn.ModuleList(nn.Linear(D, D // 2) for _ in byte_sizes)
        self.from_above = nn.ModuleList(nn.Embedding(256, D // 2) for _ in byte_sizes[:-1])
        self.outputs = nn.ModuleList(nn.Linear(D // 2, 2**size) for size in byte_sizes)
        for table in self.from_above.parameters():
            nn.init.normal_(table, std=0.3)  # about the size of what it is added to

    def windows(self, patches: Tensor) -> Tensor:
        """The window that ends with each column (B, T, W, H * H). Before the strip, all is blank."""
        H = self.height
        pixels = F.pad(patches.flatten(1), ((H - 1) * H, 0))
        windows = pixels.unfold(1, H * H, H)  # pixels are stored column by column, so a step of H is one column
        return windows.unflatten(1, (-1, self.patch_width))

    def logits(self, column: Tensor, above: Sequence[Tensor]) -> Tensor:
        """For a column's next byte, given what is known of the column (..., D) and the values of the bytes above."""
        hidden = self.to_bytes[len(above)](column)
        for index, value in enumerate(above):
            hidden = hidden + self.from_above[index](value)
        return self.outputs[len(above)](hidden.relu())

    def loss(self, hidden: Tensor, encoded: Tensor, target: Tensor) -> Tensor:
        """The exact negative log-likelihood, per pixel. `encoded` begins one patch before `target`."""
        # A column is predicted from the window that ends one column earlier, so move all windows right by one column,
        # over the edges of patches too. The last one wraps around into patch 0, which is not predicted.
        before = encoded.flatten(1, 2).roll(1, dims=1).view_as(encoded)[:, 1:]
        columns = self.mix(self.from_state(hidden)[:, :, None] + self.places + self.from_window(before))  # (B, T, W, D)
        pixels = target.long().unflatten(-1, (self.patch_width, self.height))  # (B, T, W, H)
        shifts = torch.arange(self.height, device=target.device) % 8
        # Each byte as a number from 0 to 255, with its top pixel as the lowest bit.
        values = [byte.sum(dim=-1) for byte in (pixels << shifts).split(8, dim=-1)]  # each (B, T, W)
        losses = []
        for index, value in enumerate(values):
            logits = self.logits(columns, values[:index])
            losses.append(F.cross_entropy(logits.flatten(0, 2), value.flatten(), reduction="none").view_as(value))
        return torch.cat(losses, dim=-1).sum(dim=-1) / target.shape[-1]

    def predict(self, hidden: Tensor, windows: Tensor, temperature: float) -> Tensor:
        """Sample the patch (B, T, P) that follows each patch's last window, a byte at a time."""
        state, window, drawn = self.from_state(hidden), windows[:, :, -1], []
        shifts = torch.arange(8, device=window.device)
        for place in self.places:
            column = self.mix(state + place + self.from_window(self.encoder(window)))
            values: list[Tensor] = []
            for _ in self.outputs:
                values.append(sample_index(self.logits(column, values), temperature))
            bits = (torch.stack(values, dim=-1)[..., None] >> shifts) & 1  # (B, T, bytes, 8)
            drawn.append(bits.flatten(-2)[..., : self.height].to(window.dtype))
            window = torch.cat([window[..., self.height :], drawn[-1]], dim=-1)
        return torch.cat(drawn, dim=-1)


def sample_index(logits: Tensor, temperature: float) -> Tensor:
    """A draw from softmax(logits / temperature), by Gumbel's trick, which also holds at a temperature of 0."""
    gumbel = -torch.empty_like(logits).exponential_().log()
    return (logits + temperature * gumbel).argmax(dim=-1)


class LatentGPT2(nn.Module):
    """A GPT-2 between patches and a head. Every head has `windows`, `encoder`, `loss` and `predict`.

    The head cuts each patch into windows, and encodes them, unless a frozen autoencoder (`coder`) does that. The GPT-2
    reads their maximum, which ignores where in the patch a letter falls.
    """

    def __init__(self, backbone: Any, head: Any, coder: Any = None, binary: bool = True) -> None:
        super().__init__()
        self.backbone, self.head, self.coder, self.binary = backbone, head, coder, binary
        self.embed = PatchEmbedding(head.features, backbone.config.n_embd)

    def forward(self, patches: Tensor) -> Tensor:
        """The loss of each patch but the first, given those before it (B, T - 1)."""
        encoded = self.encode(self.head.windows(patches))  # (B, T, W, D)
        hidden = self.states(encoded.amax(dim=2)[:, :-1])
        return self.head.loss(hidden, encoded, patches[:, 1:])

    def encode(self, windows: Tensor) -> Tensor:
        return self.coder.encode(windows) if self.coder else self.head.encoder(windows)

    def states(self, inputs: Tensor, past: Any = None) -> Tensor:
        # The key-value cache goes in by position, since its name differs between transformers releases.
        return self.backbone(None, past, inputs_embeds=self.embed(inputs), use_cache=past is not None).last_hidden_state

    def predict(self, patches: Tensor, past: Any, temperature: float = 0.0) -> Tensor:
        """The patch that follows each of `patches`, from 0 to 1. Those that the cache `past` has seen are skipped."""
        windows = self.head.windows(patches)[:, past.get_seq_length() :]
        hidden = self.states(self.encode(windows).amax(dim=2), past)
        output = self.head.predict(hidden, windows, temperature)
        return (self.coder.decode(output) if self.coder else output).clamp(0, 1)

    def generate(self, prompt: Tensor, count: int, temperature: float) -> Tensor:
        """`count` patches that continue `prompt` (B, T, P). Each is fed back with the values of a training patch."""
        past, strip = DynamicCache(), prompt
        for _ in range(count):
            patch = self.predict(strip, past, temperature)[:, -1:]
            strip = torch.cat([strip, patch.round() if self.binary else patch], dim=1)
        return strip[:, -count:]


class PatchEmbedding(nn.Module):
    """A linear layer. For the other heads, `start_from_data` centres and scales its inputs."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(size, width, bias=False)
        self.centre, self.scale = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(()))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.linear((inputs - self.centre) * self.scale).to(inputs.dtype)


# ---------------------------------------------------------------- The loss of a batch


class Batch(NamedTuple):
    strips: np.ndarray  # uint8 (B, T, P)
    is_text: np.ndarray  # (B, T): false on padding, which stands only at the end and so needs no attention mask
    weights: Tensor  # (B,): 1, or 0 on a dummy row, which gives a rank as many micro-batches as the others


def batch_backward(wrapped: Any, batches: list[Batch], count: int, cfg: Config, world: World, scaler: Any) -> Tensor:
    """Put the gradient of the mean over `count` targets in `.grad`. Returns this rank's part of that loss."""
    wrapped.zero_grad(set_to_none=False)
    total = torch.zeros((), device=world.device)
    for batch in batches:
        strips = common.to_device(batch.strips, world.device) / 255
        weights = common.to_device(batch.is_text, world.device)[:, cfg.first_target :] * batch.weights[:, None]
        # In the last micro-batch, the DDP of `common.replicate` sums over ranks, where stock DDP would average.
        with nullcontext() if batch is batches[-1] else wrapped.no_sync():
            with world.autocast():
                losses = wrapped(strips)  # (B, T - first_target)
            loss = (losses * weights).sum() / count
            scaler.scale(loss).backward()
        total += loss.detach()
    return total


# ---------------------------------------------------------------- Training


def main() -> None:
    cfg = common.parse_flags(Config, __doc__)
    if cfg.prompt is not None:
        return continue_prompt(cfg)

    # The data comes first, so that no rank times out while another prepares it.
    cfg = stored_flags.restore(cfg)
    check_flags(cfg)
    stored_flags.remember(cfg)  # in run.json, from which --resume restores them
    saved = adopt_saved_model(cfg)  # the weights, font and geometry of an earlier stage, if there is one
    renderer = build_renderer(cfg, saved)
    source = open_source(cfg) if cfg.stage else None
    # `valid[""]` is all validation data, and other keys name its parts. A run that only exports may have no `train`.
    train, valid = load_splits(cfg, renderer)
    settle_defaults(cfg, source, saved, train)

    world = common.join_ranks(cfg.precision, tf32=cfg.head != "mixture")  # TF32 would blur that head's sums
    stop, checkpoints = common.StopFlag(), open_checkpoints(cfg, renderer, train)
    metric = Metric("valid_loss", "min", valid[""].digest) if valid else Metric("avg_train_loss", "min", None)
    exports = Exports(cfg.output_dir, metric, checkpoints.progress)
    alphabet = remember_alphabet(checkpoints.progress, saved, train)  # an export needs it to read pictures as text
    # Checkpoints hold `progress`, so this list outlasts a resume.
    recent_losses = checkpoints.progress.setdefault("recent_losses", [])  # without validation, these choose best/

    model = model_for_training(cfg, source, saved, train, world)  # a LatentGPT2, or in stage 0 an Autoencoder
    wrapped = common.replicate(model, world)
    muon_layers = model.modules() if cfg.optim == "muon" else ()
    # The loss is a mean over hundreds of pixels, so gradients are small, and the usual epsilon would damp many.
    optimizers = common.adamw_and_muon(model, muon_layers, cfg.weight_decay, betas=(cfg.beta1, cfg.beta2), eps=1e-12)
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)
    checkpoints.attach(model, optimizers, scaler)  # on a resume, this loads them
    draw_map: Any = ThreadPoolExecutor(cfg.mp_workers).map if cfg.mp_workers else map

    def load(step: int) -> tuple[list[Batch], int]:
        """This rank's micro-batches, and the number of targets in the global batch."""
        indices = [index for _, index in common.global_batch(cfg, step, train.sizes)]
        mine = common.micro_batches(indices, cfg.micro_batch_size, world)
        drawn = draw_map(train.draw, [rows for rows, _ in mine])
        batches = [Batch(strips, is_text, weights) for (strips, is_text), (_, weights) in zip(drawn, mine, strict=True)]
        return batches, sum(train.record(index).patches - cfg.first_target for index in indices)

    start, steps = checkpoints.step, cfg.max_steps
    log = Log(cfg, world, start, steps, train, cfg.exp_type)
    if valid and (start == 0 or steps == 0):
        log.evaluation(start, evaluate(model, train or valid[""], valid, start, cfg, world))
    batches, count = load(start + 1) if start < steps else ([], 0)
    for step in range(start + 1, steps + 1):
        common.seed_step(cfg.seed, step, world.rank)
        loss = batch_backward(wrapped, batches, count, cfg, world, scaler)
        dist.all_reduce(loss)
        batches, count = load(step + 1)  # the device is still busy, and the host first waits for it at .item()

        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), cfg.max_grad_norm or math.inf).item()
        common.require_finite(step, grad_norm, scaler)
        lr = common.learning_rate(step, steps, cfg.warmup, peak=cfg.lr, floor=cfg.lr / 10)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            if math.isfinite(grad_norm):  # else fp16 overflowed, and every optimiser skips this step
                scaler.step(optimizer)
        scaler.update()

        log.train(step, loss=loss.item(), grad_norm=grad_norm, lr=lr)
        if cfg.best_save_freq and not valid:
            recent_losses.append(loss.item())
        best_is_due = common.due(step, cfg.best_save_freq, steps)
        if best_is_due or common.due(step, cfg.eval_steps, steps):
            scores = evaluate(model, train, valid, step, cfg, world)
            if best_is_due and recent_losses:
                scores["avg_train_loss"] = float(np.mean(recent_losses))
                recent_losses.clear()
            log.evaluation(step, scores)
            if metric.name in scores and exports.is_best(scores[metric.name]):
                export(model, source, renderer, alphabet, cfg, exports.writing("best", step))
        if step < steps and stop.on_any_rank(world):
            checkpoints.save(step, stopping=True)
            return log.close()
        if common.due(step, cfg.save_steps, steps):
            checkpoints.save(step)
    export(model, source, renderer, alphabet, cfg, exports.writing("final", max(start, steps)))
    log.finish(exports)
    stop.restore_handlers()


# ======================================================================================================================
# You may stop reading here. The rest is support: other heads, drawing and reading text, data, saved models, evaluation.
# ======================================================================================================================

# ---------------------------------------------------------------- The other heads, and the autoencoder


def patch_loss(output: Tensor, target: Tensor, binary: bool) -> Tensor:
    """The mean over a patch: cross-entropy of logits for binary pixels, else squared error."""
    loss: Any = F.binary_cross_entropy_with_logits if binary else F.mse_loss
    return loss(output.to(target.dtype), target, reduction="none").mean(dim=-1)


class PatchHead(nn.Module):
    """A head for which a patch is its own only window."""

    def __init__(self, width: int, size: int, outputs: int) -> None:
        super().__init__()
        self.features, self.encoder, self.linear = size, nn.Identity(), nn.Linear(width, outputs)

    def windows(self, patches: Tensor) -> Tensor:
        return patches.unsqueeze(2)


class PlainHead(PatchHead):
    """Predicts each pixel, or each number of a latent, on its own."""

    def __init__(self, width: int, size: int, binary: bool) -> None:
        super().__init__(width, size, size)
        self.binary = binary

    def start_from(self, data: Tensor) -> None:
        """Begin by predicting the mean of sample patches (N, Z)."""
        self.linear.weight.zero_()
        self.linear.bias.copy_(data.mean(0).logit(1e-4) if self.binary else data.mean(0))

    def loss(self, hidden: Tensor, encoded: Tensor, target: Tensor) -> Tensor:
        return patch_loss(self.linear(hidden), encoded[:, 1:, 0], self.binary)

    def predict(self, hidden: Tensor, windows: Tensor, temperature: float) -> Tensor:
        return self.linear(hidden).sigmoid() if self.binary else self.linear(hidden)


class MixtureHead(PatchHead):
    """p(patch) = sum over k of weight_k(hidden) * product over pixels of Bernoulli(pixel | template_k)."""

    GAIN = 10.0  # templates have to reach logits near ±10, at the learning rate of weights that are near 0.02

    def __init__(self, width: int, size: int, templates: int) -> None:
        super().__init__(width, size, templates)
        self.templates = nn.Parameter(torch.zeros(templates, size))

    def start_from(self, data: Tensor) -> None:
        """Begin with distinct sample patches (N, P). From noise, one template would win all, and the rest not learn."""
        _, first_of_each = np.unique(np.packbits(data.numpy() > 0.5, axis=1), axis=0, return_index=True)
        chosen = np.resize(np.sort(first_of_each), len(self.templates))  # if there are too few, they repeat
        self.templates.copy_(data[chosen] - 0.5)

    def start_from_glyphs(self, glyphs: Tensor) -> None:
        """A template for each glyph (N, P). The rest are their mean, which bounds the loss of an unseen character."""
        self.templates[:] = glyphs.mean(dim=0)
        self.templates[: len(glyphs)] = glyphs
        self.templates.logit_(1e-4).div_(self.GAIN)

    def loss(self, hidden: Tensor, encoded: Tensor, target: Tensor) -> Tensor:
        """The exact negative log-likelihood, per pixel."""
        log_weights = self.linear(hidden).to(target.dtype).log_softmax(dim=-1)  # (B, T, K)
        logits = self.GAIN * self.templates  # (K, P)
        # A pixel x has the log-probability x * logit - softplus(logit). The two sums nearly cancel, so they need fp32.
        with torch.autocast(target.device.type, enabled=False):
            log_fits = target @ logits.T - F.softplus(logits).sum(dim=1)  # (B, T, K)
        joint = log_weights + log_fits
        # Terms below e^-60 change no sum, but as denormal numbers they would slow a CPU's backward pass many times.
        floor = joint.detach().amax(dim=-1, keepdim=True) - 60
        return -joint.maximum(floor).logsumexp(dim=-1) / target.shape[-1]

    def predict(self, hidden: Tensor, windows: Tensor, temperature: float) -> Tensor:
        return (self.GAIN * self.templates[sample_index(self.linear(hidden), temperature)]).sigmoid()


class Autoencoder(nn.Module):
    """Of single patches. Its latents are normalised to mean 0 and variance 1."""

    def __init__(self, pixels: int, latent: int, binary: bool, in_half: bool = False) -> None:
        super().__init__()
        normalise = nn.LayerNorm(latent, elementwise_affine=False)
        self.encoder = nn.Sequential(nn.Linear(pixels, 512), nn.GELU(), nn.Linear(512, latent), normalise)
        self.decoder = nn.Sequential(nn.Linear(latent, 512), nn.GELU(), nn.Linear(512, pixels))
        self.binary, self.in_half = binary, in_half

    def forward(self, patches: Tensor) -> Tensor:
        """The loss of each patch (B, T)."""
        return patch_loss(self.decoder(self.encoder(patches)), patches, self.binary)

    def encode(self, patches: Tensor) -> Tensor:
        """Once it is frozen. Its latents are targets, so their precision does not follow the GPT-2's."""
        half = torch.float16 if patches.is_cuda else torch.bfloat16
        with torch.autocast(patches.device.type, half, enabled=self.in_half):
            return self.encoder(patches).to(patches.dtype)

    def decode(self, latents: Tensor) -> Tensor:
        return self.decoder(latents).sigmoid() if self.binary else self.decoder(latents)


# ---------------------------------------------------------------- Drawing and reading, with Pillow and numpy alone

# Letters of these scripts change shape with their neighbours, so they are drawn a word at a time.
SHAPED = "[\u0590-\u109f\u1100-\u11ff\u1780-\u18af\u1900-\u1cff\u200c\u200d\ua800-\uabff\ufb1d-\ufdff\ufe70-\ufefc]"
UNIT = re.compile(SHAPED + "{1,80}|.")  # a script without spaces has to be cut somewhere
# Besides combining marks, these belong to the character before them: joiners, some vowels, and skin tones.
EXTENDER = re.compile("[\u200c\u200d\u0e33\u0eb3\u1160-\u11ff\uff9e\uff9f\U0001f3fb-\U0001f3ff]")
SELECTOR = re.compile("[\ufe00-\ufe0f\U000e0100-\U000e01ef]")  # it chooses a form of the character before it
VIRAMA = 9  # the combining class of the marks that join two consonants
UNREADABLE = "\ufffd"


@lru_cache(maxsize=100_000)
def share_a_cluster(before: str, after: str) -> bool:
    is_mark = unicodedata.category(after).startswith("M") and not SELECTOR.match(after)
    is_linked = before == "\u200d" or unicodedata.combining(before) == VIRAMA
    return bool(is_mark or EXTENDER.match(after) or (is_linked and after != " "))


@lru_cache(maxsize=100_000)
def needs_shaping(character: str) -> bool:
    return bool(re.match(SHAPED, character)) or share_a_cluster("a", character)


def shaping_units(text: str) -> Iterator[str]:
    """What is drawn in one piece: a word of a shaped script, or else a character, up to the end of its last cluster."""
    start = 0
    while unit := UNIT.match(text, start):
        end = unit.end()
        while end < len(text) and share_a_cluster(text[end - 1], text[end]):
            end += 1
        yield text[start:end]
        start = end


@dataclass
class Renderer:
    """Draws text `height` pixels high. Pixels are bytes, column by column, so to draw is to join cached glyphs."""

    font_bytes: bytes
    size: float
    height: int
    patch_width: int
    binary: bool = False
    monospace: bool = False
    whole_glyphs: bool = True  # a glyph that is too tall is squeezed and not cut, and variation selectors are not drawn

    def __post_init__(self) -> None:
        self.font = ImageFont.truetype(io.BytesIO(self.font_bytes), self.size)
        self.patch_pixels = self.height * self.patch_width
        self.separator = b"\xff" * self.patch_pixels
        _, top, _, bottom = self.font.getbbox("Hbgy|中", anchor="ls")
        self.baseline = round((self.height - top - bottom) / 2)
        self.pinned: dict[str, bytes] = {}  # glyphs as a saved model saw them, whatever FreeType would draw today
        self.glyph = lru_cache(maxsize=100_000)(lambda unit: self.pinned.get(unit) or self.draw_unit(unit))

    def draw_unit(self, unit: str) -> bytes:
        """A cell wide enough for all the ink, so that no glyph touches the pixels before it."""
        left, top, right, bottom = self.font.getbbox(unit, anchor="ls")
        above, below = self.baseline, self.height - self.baseline
        if self.whole_glyphs:
            above, below = max(above, math.ceil(-top)), max(below, math.ceil(bottom))
        overhang = max(0, -left)
        image = Image.new("L", (max(1, math.ceil(overhang + right)), above + below))
        ImageDraw.Draw(image).text((overhang, above), unit, 255, self.font, "ls")
        image = image.resize((image.width, self.height), Image.Resampling.BOX)
        if self.monospace:  # centred, and squeezed if it is too wide
            image = image.resize((min(image.width, self.patch_width), self.height), Image.Resampling.BOX)
            margin = (self.patch_width - image.width) // 2
            image = image.crop((-margin, 0, self.patch_width - margin, self.height))
        return self.to_bytes(np.asarray(image).T)

    def to_bytes(self, columns: np.ndarray) -> bytes:
        return ((columns > 100) * np.uint8(255) if self.binary else columns).tobytes()

    def visible(self, text: str) -> str:
        return SELECTOR.sub("", text) if self.whole_glyphs else text

    def units(self, text: str) -> Iterable[str]:
        text = self.visible(text)
        return text if self.monospace or not any(map(needs_shaping, set(text))) else shaping_units(text)

    def draw(self, text: str) -> bytes:
        return b"".join(map(self.glyph, self.units(text)))

    def patches(self, text: str, skip: int = 0) -> np.ndarray:
        """uint8 (T, P), less the first `skip` bytes. A line break ends a patch, and adds the solid separator."""
        drawn = [self.draw(document) for document in text.split("\n")]
        drawn[0] = drawn[0][skip:]
        strip = self.separator.join(part + bytes(-len(part) % self.patch_pixels) for part in drawn)
        return np.frombuffer(strip, np.uint8).reshape(-1, self.patch_pixels)

    def missing(self, characters: Iterable[str]) -> list[str]:
        """Those that the font draws as it draws a character that does not exist."""
        font = self.font.font_variant(font=io.BytesIO(self.font_bytes), layout_engine=ImageFont.Layout.BASIC)
        box = bytes(font.getmask("\U0010ffff"))
        return [c for c in characters if c not in " \n\u200c\u200d" and bytes(font.getmask(c)) == box]


class Reader:
    """Reads a strip as the row of glyphs that matches it best. Of characters that look the same, the first is taken."""

    def __init__(self, renderer: Renderer, alphabet: str) -> None:
        self.monospace = renderer.monospace
        self.step = renderer.patch_pixels if self.monospace else renderer.height  # a glyph may start every so many
        inked = [c for c in alphabet if c != "\n" and any(renderer.draw(c))]  # the others would be read into any gap
        drawn = {renderer.draw(c): c for c in reversed([" ", *inked])} | {renderer.separator: "\n"}
        if not self.monospace:
            drawn[bytes(self.step)] = ""  # one blank column, so that glyphs can fill a strip of any length
        self.alphabet = np.array(list(drawn.values()))
        self.widths = np.array(list(map(len, drawn))) // self.step
        self.widest = self.widths.max()
        padded = np.array(list(drawn))  # numpy pads bytes with zeros to the longest
        self.glyphs = padded[:, None].view(np.uint8) / 255
        self.energies = (self.glyphs**2).sum(axis=1)
        _, self.inks = np.unique(padded, return_inverse=True)  # equal where glyphs differ only in their width

    def read(self, patches: np.ndarray, cut_start: bool = False, cut_end: bool = False) -> str:
        """Patches (T, P) from 0 to 1. A cell that is not much nearer to its glyph than to any other is unreadable.

        If the strip may start or end inside a glyph, say so, and the width of the widest is left unread there.
        """
        if not len(patches):
            return ""
        size = self.glyphs.shape[1]
        ahead = np.lib.stride_tricks.sliding_window_view(np.pad(patches.ravel(), (0, size - 1)), size)[:: self.step]
        starts, chosen = self._best_row(ahead)
        if self.monospace:
            return self._spell(ahead, chosen)
        cells = ahead[starts] * (np.arange(size) < self.widths[chosen, None] * self.step)
        first, end = (self.widest if cut_start else 0), len(ahead) - (self.widest if cut_end else 0)
        kept = (first <= starts) & (starts < end)
        return re.sub(r" +(?=\n|\Z)", "", self._spell(cells[kept], chosen[kept]))  # blanks there only fill a patch

    def _best_row(self, ahead: np.ndarray) -> np.ndarray:
        """The starts and the glyphs that fill a strip with the least squared error, given its pixels from each step."""
        # A glyph's gain is the error that it removes. The small toll makes one wide glyph beat two with the same ink.
        gains = 2 * ahead @ self.glyphs.T - self.energies - 0.01  # (steps, glyphs)
        best = np.full(len(ahead) + self.widest, -np.inf)  # the most that can be gained from each step on
        best[len(ahead)] = 0
        for start in reversed(range(len(ahead))):
            gains[start] += best[start + self.widths]
            best[start] = gains[start].max()
        row, start = [], 0
        while start < len(ahead):
            glyph = gains[start].argmax()
            row.append((start, glyph))
            start += self.widths[glyph]
        return np.transpose(row)

    def _spell(self, cells: np.ndarray, chosen: np.ndarray) -> str:
        distances = (cells**2).sum(axis=1)[:, None] - 2 * cells @ self.glyphs.T + self.energies  # (cells, glyphs)
        own = distances[np.arange(len(cells)), chosen]
        rival = np.where(self.inks[chosen, None] == self.inks, np.inf, distances).min(axis=1)
        return "".join(np.where(own < rival / 3, self.alphabet[chosen], UNREADABLE))


def build_reader(renderer: Renderer, alphabet: str) -> Reader | None:
    """`alphabet` starts with the most frequent characters. There is no reader for a script that is drawn by words."""
    is_shaped = sum(map(needs_shaping, alphabet[:10])) > 5
    return None if is_shaped and not renderer.monospace else Reader(renderer, alphabet)


# ---------------------------------------------------------------- Data

DRAWING = ("font_size", "dpi", "pixels_per_patch", "patch_width", "binary", "monospace")  # flags that shape the pixels
PUNCTUATION = string.punctuation + "‘’“”—"  # stripped from the ends of a word


def clean(text: str) -> str:
    """White space collapsed, accents composed, and marks that have no ink removed."""
    text = unicodedata.normalize("NFC", re.sub("[\u00ad\u200b\u200e\u200f\ufeff]", "", text))
    return re.sub(r"\s{2,}|[^\S ]", " ", text).strip()


def corpus_text(files: list[Path], columns: Columns) -> Iterator[str]:
    """The text in pieces, with a lone line break after each row or paragraph."""
    for path in files:
        if readers.holds_rows(path, columns.encoding):
            for text in filter(None, map(clean, columns.texts(path))):
                yield from (text, "\n")
            continue
        lines = (clean(line) for _, line in readers.read_lines(path, columns.encoding))
        for is_text, paragraph in itertools.groupby(lines, bool):
            if is_text:
                yield next(paragraph)
                yield from (f" {line}" for line in paragraph)
                yield "\n"


def words_of(text: str) -> Iterator[str]:
    return (word[0].lower().strip(PUNCTUATION) for word in re.finditer(r"\S+", text))


def tallied(texts: Iterable[str], characters: Counter[str], words: Counter[str]) -> Iterator[str]:
    """Pass `texts` on, and count what is in them."""
    for text in texts:
        characters.update(text)
        wanted = itertools.takewhile(lambda _: len(words) < 200_000, words_of(text))
        words.update(word[:40] for word in wanted if word)
        yield text


class Record(NamedTuple):
    """What it takes to draw a strip again."""

    skip: int  # bytes of the first glyphs that lie before the strip
    patches: int  # only a source's last strip is short
    text: str


def pack(texts: Iterable[str], renderer: Renderer, length: int) -> Iterator[Record]:
    """Cut the endless strip every `length` patches."""
    P = renderer.patch_pixels
    text, skip, filled = "", 0, 0  # the strip so far, with `filled` bytes of pixels
    for piece in texts:
        if piece == "\n":  # blank up to the end of the patch, then the separator
            parts: Iterable[tuple[str, int]] = [("", -filled % P), ("\n", P)]
        else:
            runs = map("".join, common.batched(renderer.units(piece), 32))
            parts = ((run, len(renderer.draw(run))) for run in runs)
        for run, size in parts:
            text, filled = text + run, filled + size
            while filled >= length * P:
                yield Record(skip, length, text)
                filled -= length * P
                text, skip = (run, size - filled) if filled else ("", 0)
    if filled > P:
        yield Record(skip, math.ceil(filled / P), text)


class Strips(cache.Cache):
    """A corpus as strips of --max_seq_length patches. A record is stored as two int32, then UTF-8."""

    def __init__(self, split: splits.Split, renderer: Renderer, cfg: Config) -> None:
        self.renderer, self.length = renderer, cfg.max_seq_length
        columns, counts = Columns(cfg.fields, cfg.encoding), Json(characters=Counter(), words=Counter())

        def stored(files: list[Path]) -> Iterator[bytearray]:
            texts = tallied(map(renderer.visible, corpus_text(files, columns)), **counts)
            for skip, patches, text in pack(texts, renderer, self.length):
                yield bytearray(struct.pack("ii", skip, patches) + text.encode())

        key = ("strips", renderer, renderer.pinned, self.length, Image.__version__, features.check("raqm"))
        super().__init__(cfg.cache_dir, split, key, np.uint8, map(stored, split.sources), columns, counts)
        require(len(self), f"{split.files[0]} holds no text")
        by_frequency = Counter(self.counts["characters"]).most_common()
        self.characters, self.words = Counter(dict(by_frequency)), self.counts["words"]
        self.missing = renderer.missing(self.characters)
        self.alphabet = "".join(c for c in self.characters if c not in self.missing and c != "\n")
        patches = (len(self) - 1) * self.length + self.record(len(self) - 1).patches
        self.pixels_per_char = patches * renderer.patch_pixels / self.characters.total()

    def fraction(self, characters: Iterable[str]) -> float:
        """How much of the text they are."""
        return sum(self.characters[c] for c in characters) / self.characters.total()

    def record(self, index: int) -> Record:
        stored = self[index].tobytes()
        skip, patches = struct.unpack_from("ii", stored)
        return Record(skip, patches, stored[8:].decode())

    def draw(self, indices: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """uint8 patches (B, T, P), and which of them are text and not padding (B, T)."""
        strips = np.zeros((len(indices), self.length, self.renderer.patch_pixels), np.uint8)
        is_text = np.zeros(strips.shape[:2], bool)
        for row, (skip, patches, text) in enumerate(map(self.record, indices)):
            strips[row, :patches], is_text[row, :patches] = self.renderer.patches(text, skip)[:patches], True
        return strips, is_text

    def sample(self) -> Tensor:
        """About 20,000 patches (N, P), from all over the corpus."""
        shuffled = np.random.default_rng(0).permutation(len(self))
        strips, is_text = self.draw(shuffled[: 1 + 20_000 // self.length].tolist())
        return torch.from_numpy(strips[is_text]) / 255


def load_strips(split: splits.Split, renderer: Renderer, cfg: Config) -> Strips:
    """Report how the text was read, and refuse it if it cannot be drawn."""
    strips, most = Strips(split, renderer, cfg), 1 if split.is_part else cfg.max_missing_share
    lacking = strips.fraction(strips.missing)
    facts = f"{strips.characters.total():,} characters"
    if strips.missing:
        named = ", ".join(f"{c!r} x {strips.characters[c]:,}" for c in strips.missing[:10])
        facts += f", of which the font cannot draw {named} (in all {lacking:.3%})"
    require(lacking <= most, f"{split.flag}: {facts}; add a --font_file that has them (a saved model keeps its font)")
    is_shaped = not cfg.monospace and strips.fraction(filter(needs_shaping, strips.characters)) > most
    require(features.check("raqm") or not is_shaped, f"{split.flag}: Pillow cannot shape this script; install FriBiDi")
    strips.report(f"{facts}; cut into strips of {strips.length} patches", repr(strips.record(0).text[:200]))
    strips.thin_out()
    return strips


def load_splits(cfg: Config, renderer: Renderer) -> tuple[Any, dict[str, Strips]]:
    is_gone = cfg.only_exports and not all(map(os.path.exists, cfg.train_data))
    if is_gone:
        say("notice: --train_data is gone, so any baselines and real words are those of --valid_data")
    train_split, valid_splits = splits.find(cfg, sample.prose(), (".txt",), trains=not is_gone)
    train = train_split and load_strips(train_split, renderer, cfg)
    return train, {name: load_strips(split, renderer, cfg) for name, split in valid_splits.items()}


# ---------------------------------------------------------------- Saved models


class Saved(NamedTuple):
    """What `export` puts beside a backbone. With no arguments, the lack of all that."""

    stage: int | None = None
    strip: int = 0  # its --max_seq_length
    alphabet: str = ""
    flags: Json = {}
    weights: dict[str, Tensor] = {}  # all but the backbone's
    glyphs: dict[str, Tensor] = {}
    font: bytes = b""

    @property
    def has_coder(self) -> bool:
        return "coder.encoder.0.weight" in self.weights


@common.on_rank_zero
def export(model: Any, source: Any, renderer: Renderer, alphabet: str, cfg: Config, destination: Any) -> None:
    """The backbone as a Hugging Face folder, and beside it all else that generation needs."""
    names = (*DRAWING, "latent_dim", "head", "templates") if cfg.stage else (*DRAWING, "latent_dim")
    about = {"format": FORMAT, "stage": cfg.stage, "strip": cfg.max_seq_length, "alphabet": alphabet}
    about |= {"whole_glyphs": cfg.whole_glyphs, "flags": {name: getattr(cfg, name) for name in names}}
    weights = model.state_dict(prefix="" if cfg.stage else "coder.")
    tensors = {
        "weights": {name: weight.cpu() for name, weight in weights.items() if not name.startswith("backbone.")},
        "glyphs": {c: as_tensor(renderer.glyph(c)) for c in alphabet},
    }
    with destination as folder:
        if source:
            source.export(model.backbone, folder)
        torch.save(tensors, folder / "pixels.pt")
        (folder / "pixels.json").write_text(json.dumps(about))
        (folder / "font.ttf").write_bytes(renderer.font_bytes)


def as_tensor(pixels: bytes) -> Tensor:
    return torch.frombuffer(bytearray(pixels), dtype=torch.uint8)


def read_saved(folder: str) -> Saved:
    disk.require_complete(folder)
    if not (about := disk.read_json(Path(folder, "pixels.json"))):
        return Saved()
    with common.or_fail(Exception, f"{folder} is damaged or incomplete", "copy all of it again"):
        require(about.pop("format") <= FORMAT, f"{folder} was written by a newer release; upgrade to load it")
        about["flags"]["whole_glyphs"] = about.pop("whole_glyphs", False)
        tensors = torch.load(Path(folder, "pixels.pt"), weights_only=True)
        return Saved(**about, **tensors, font=Path(folder, "font.ttf").read_bytes())


def earlier_stage(cfg: Config) -> Saved:
    """The saved model in --backbone_path, or else the autoencoder in --coder_path."""
    saved = Saved() if cfg.from_scratch else read_saved(cfg.model_name_or_path)
    require(saved.stage != 0, f"--backbone_path {cfg.model_name_or_path} is an autoencoder; give it as --coder_path")
    if cfg.coder_path:
        coder = read_saved(cfg.coder_path)
        require(coder.stage == 0, f"--coder_path {cfg.coder_path} is not a stage 0 folder, such as RUN/final")
        saved = saved if saved.stage else coder
        same = all(weight.equal(saved.weights.get(name, weight[:0])) for name, weight in coder.weights.items())
        require(same, "--coder_path is not the one that --backbone_path was trained with; leave the flag out")
    return saved


def adopt_saved_model(cfg: Config) -> Saved:
    """What this run builds on. Its flags become those of `cfg`, where only the head and the strip may differ."""
    saved = earlier_stage(cfg) if cfg.stage else Saved()
    if saved.stage and cfg.head not in (None, saved.flags["head"]) and cfg.prompt is None:
        say(f"notice: the saved head is {saved.flags['head']}, so this run keeps the backbone and has its own")
        saved = without_head(saved, cfg.head)
    for name, value in saved.flags.items():
        given = getattr(cfg, name)
        require(name not in cfg.given or given == value, f"--{name} is {given}, but the saved model has {value}")
        setattr(cfg, name, value)
    cfg.max_seq_length = cfg.max_seq_length or (saved.strip if saved.stage else 529)
    cfg.patch_width = cfg.patch_width or cfg.pixels_per_patch
    cfg.head = cfg.head or ("columns" if cfg.stage and not saved.has_coder else "plain")
    if cfg.stage and cfg.head != "plain":
        require(not saved.has_coder, f"--head {cfg.head} predicts pixels, so it takes no autoencoder")
        require(cfg.binary or "binary" not in cfg.given, f"--head {cfg.head} has binary pixels; leave out --binary")
        cfg.binary = True
    return saved


def without_head(saved: Saved, new_head: str) -> Saved:
    """The rest of a saved model. Its grey pixels may turn binary, since a new head may need that."""
    # The column head encodes the GPT-2's input too, so the input layer comes and goes with it.
    dropped = ("head", "templates", "embed") if "columns" in (new_head, saved.flags["head"]) else ("head", "templates")
    flags = {name: value for name, value in saved.flags.items() if name not in dropped}
    flags["binary"] |= new_head != "plain"
    weights = {name: weight for name, weight in saved.weights.items() if not name.startswith(dropped)}
    return saved._replace(flags=flags, weights=weights)


# ---------------------------------------------------------------- Start-up


def check_flags(cfg: Config) -> None:
    ranks = int(os.getenv("WORLD_SIZE", 1))
    local = int(os.getenv("LOCAL_WORLD_SIZE", ranks))
    require(cfg.num_gpu_per_node in (None, local), f"--num_gpu_per_node differs from the launch, which has {local}")
    require(cfg.num_node in (None, ranks // local), f"--num_node differs from the launch, which has {ranks // local}")


def find_font(cfg: Config) -> bytes:
    if not cfg.font_file:
        return ImageFont.load_default(10).font_bytes  # type: ignore[union-attr]
    inside = Path(cfg.render_path, cfg.font_file)
    with common.or_fail(OSError, f"--font_file {cfg.font_file}", "name a font in --render_path, by path, or installed"):
        return Path(str(ImageFont.truetype(str(inside) if inside.is_file() else cfg.font_file).path)).read_bytes()


def build_renderer(cfg: Config, saved: Saved) -> Renderer:
    font = saved.font if saved.font and not cfg.font_file else find_font(cfg)
    require(saved.font in (b"", font), "--font_file is not the saved model's font; leave the flag out")
    size = cfg.font_size * cfg.dpi / 72
    fits = 4 <= size <= 1.25 * cfg.pixels_per_patch
    require(fits, f"--font_size and --dpi give {size:.3g} pixels; that must be from 4 to about --pixels_per_patch")
    renderer = Renderer(font, size, cfg.pixels_per_patch, cfg.patch_width, cfg.binary, cfg.monospace, cfg.whole_glyphs)
    renderer.pinned = {c: renderer.to_bytes(glyph.numpy()) for c, glyph in saved.glyphs.items()}
    return renderer


def open_source(cfg: Config) -> models.Source:
    source = models.Source(cfg)
    config = source.config
    require(config.model_type == "gpt2", f"--backbone_path must be a GPT-2, not a {config.model_type}")
    require(cfg.max_seq_length <= config.n_positions, f"--max_seq_length must be at most {config.n_positions}")
    if cfg.from_scratch:  # there are no tokens, so the table is only there for the folder to load
        config.vocab_size, config.bos_token_id, config.eos_token_id = 1, 0, 0
    return source


def settle_defaults(cfg: Config, source: Any, saved: Saved, train: Strips) -> None:
    """The optimiser and the learning rate that suit the head, and enough templates for the alphabet."""
    has_columns = source and cfg.head == "columns"
    cfg.optim = cfg.optim or ("muon" if has_columns else "AdamW")
    if cfg.lr is None and has_columns:  # by the width of what has most to learn, which is the head until it is trained
        is_head_trained = cfg.stage == 2 and "head" in saved.flags
        width = source.config.n_embd if is_head_trained else min(source.config.n_embd, ColumnHead.MAX_FEATURES)
        cfg.lr = min(0.01, 1 / width)
    elif cfg.lr is None:
        cfg.lr = 1.5e-4
    has_glyph_templates = cfg.head == "mixture" and cfg.monospace
    cfg.templates = cfg.templates or (max(256, len(train.characters) + 1) if has_glyph_templates else 256)


def open_checkpoints(cfg: Config, renderer: Renderer, train: Any) -> Checkpoints:
    return Checkpoints(
        cfg,
        ("stage", "head", "templates", "latent_dim", "max_seq_length", "whole_glyphs", *DRAWING),
        coder_path=disk.model_identity(cfg.coder_path),
        font_file=hashlib.sha256(renderer.font_bytes).hexdigest()[:16],
        optim=cfg.optim.lower(),  # AdamW has two spellings
        train_data=train and train.digest,
    )


def remember_alphabet(progress: Json, saved: Saved, train: Any) -> str:
    """The characters of this stage and the earlier ones. Checkpoints keep them, since data may be gone by an export."""
    characters = saved.alphabet + (train.alphabet if train else "") + progress.get("alphabet", "")
    progress["alphabet"] = "".join(dict.fromkeys(characters))
    return progress["alphabet"]


def build_model(cfg: Config, source: Any, saved: Saved) -> Any:
    """With all the weights that `saved` holds."""
    torch.manual_seed(cfg.seed)
    size, coder = cfg.pixels_per_patch * cfg.patch_width, None
    if not cfg.stage:
        return Autoencoder(size, cfg.latent_dim, cfg.binary)
    if saved.has_coder:
        coder = Autoencoder(size, cfg.latent_dim, cfg.binary, cfg.half_coder).requires_grad_(False)
    backbone, width = source.load_model(AutoModel).requires_grad_(cfg.stage == 2), source.config.n_embd
    backbone.wte.requires_grad_(False)
    if cfg.head == "columns":
        head: Any = ColumnHead(width, cfg.pixels_per_patch, cfg.patch_width)
    elif cfg.head == "mixture":
        head = MixtureHead(width, size, cfg.templates)
    else:
        head = PlainHead(width, cfg.latent_dim, binary=False) if coder else PlainHead(width, size, cfg.binary)
    model = LatentGPT2(backbone, head, coder, cfg.binary)
    model.load_state_dict(saved.weights, strict=False)
    return model


@torch.no_grad()
def start_from_data(model: Any, train: Strips, cfg: Config) -> None:
    """Fit a new plain or mixture head, and the input layer, to the training data."""
    data, embed = model.encode(train.sample()), model.embed
    model.head.start_from(data)
    if cfg.head == "mixture" and cfg.monospace:  # a sample misses the rare characters
        glyphs = dict.fromkeys(train.renderer.patches(c).tobytes() for c in train.characters)
        if len(glyphs) < cfg.templates:
            model.head.start_from_glyphs(torch.stack(list(map(as_tensor, glyphs))) / 255)
    # Adam moves every weight by about the learning rate, and a patch lights dozens of inputs where a token lights one.
    # Patches would soon drown a fresh position embedding, so they are scaled until their absolute values sum to two.
    if cfg.from_scratch:
        embed.centre.copy_(data.mean(0))
        embed.scale.copy_(2 / (data - embed.centre).abs().sum(dim=1).mean())
        embed.linear.weight.mul_(model.backbone.wpe.weight.std() / embed(data).std())


def model_for_training(cfg: Config, source: Any, saved: Saved, train: Any, world: World) -> Any:
    """On the device, with the fastest attention, and compiled if that is asked for."""
    if source:
        kernels.pick_attention(source.config, world, cfg.from_scratch, cfg.max_seq_length)
    model = build_model(cfg, source, saved)
    if source and cfg.head != "columns" and "head" not in saved.flags and not cfg.is_resuming:
        start_from_data(model, train, cfg)
    model.to(world.device)
    if source:
        kernels.skip_needless_masks(model.backbone)
        with source.trial(model.backbone):
            model(torch.zeros(1, cfg.max_seq_length, cfg.pixels_per_patch * cfg.patch_width, device=world.device))
    if cfg.compile:
        kernels.compile_blocks(model)
    return model


# ---------------------------------------------------------------- Evaluation and generation

Sections = list[tuple[str, Tensor]]


def save_picture(sections: Sections, path: Path, height: int, width: int = 768) -> np.ndarray:
    """Labelled strips (T, P), wrapped into rows, dark on light."""
    blocks = []
    for label, patches in sections:
        caption = Image.new("L", (width, 20), 225)
        ImageDraw.Draw(caption).text((4, 3), label, 60, ImageFont.load_default(12))
        columns = F.pad(patches.flatten(), (0, -patches.numel() % (width * height))).view(-1, width, height)
        blocks += [np.asarray(caption), (255 - 255 * columns.mT.flatten(0, 1)).byte().cpu().numpy()]
    picture = np.concatenate(blocks)
    with common.or_fail(OSError, f"could not write {path}", "free some space there, or change --output_dir"):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(path)
    return picture


def writing_scores(texts: list[str], words: Json) -> Json:
    """Blanks are not glyphs, and the cut words at both ends of a text are not words. Nothing written scores 0."""
    glyphs = [c for text in texts for c in text if not c.isspace()]
    written = [word for text in texts for word in list(words_of(f"x{text}x"))[1:-1]]
    real = [word for word in written if word in words]
    return {
        "legibility": sum(c != UNREADABLE for c in glyphs) / max(1, len(glyphs)),
        "real_words": len(real) / max(1, len(written)),
        "distinct_words": len(set(real)) / max(1, len(written)),
    }


def validation_scores(model: Any, train: Strips, valid: Strips, cfg: Config, world: World) -> Json:
    """The loss, beside those of always predicting a blank patch and always predicting the mean patch."""
    coder, patches = getattr(model, "coder", None), train.sample().to(world.device)
    encode, binary = coder.encode if coder else nn.Identity(), cfg.binary and not coder
    guesses = [encode(torch.zeros_like(patches[:1])), encode(patches).mean(0)]
    if binary:  # certainty of a blank has no finite loss, so this guess is the overall fraction of ink
        guesses = [patches.mean().logit(1e-4), guesses[1].logit(1e-4)]
    totals = torch.zeros(4, dtype=torch.float64, device=world.device)
    for indices in common.batched(range(world.rank, len(valid), world.size), cfg.micro_batch_size):
        strips, is_text = (common.to_device(array, world.device) for array in valid.draw(indices))
        strips, is_target = strips / 255, is_text[:, cfg.first_target :]
        with world.autocast():
            losses = model(strips)
        target = encode(strips)[:, cfg.first_target :]
        baselines = [patch_loss(guess.expand_as(target), target, binary) for guess in guesses]
        totals += (torch.stack([losses, *baselines, is_target]) * is_target).sum(dim=(1, 2))
    dist.all_reduce(totals)
    scores = dict(zip(("valid_loss", "blank_loss", "mean_patch_loss"), (totals[:3] / totals[3]).tolist(), strict=True))
    if cfg.stage and cfg.head != "plain":
        scores["bits_per_char"] = scores["valid_loss"] * valid.pixels_per_char / math.log(2)
    return scores


def reconstructions(coder: Autoencoder, patches: Tensor, reader: Any, cfg: Config) -> tuple[Json, Sections]:
    rebuilt, scores = coder.decode(coder.encoder(patches)).clamp(0, 1), {}
    if cfg.monospace:
        pairs = zip(reader.read(patches.cpu().numpy()), reader.read(rebuilt.cpu().numpy()), strict=True)
        scores["read_back"] = float(np.mean([truth == read for truth, read in pairs if truth != UNREADABLE]))
    return scores, [("input", patches[: cfg.new_patches]), ("reconstruction", rebuilt[: cfg.new_patches])]


def continuations(model: Any, strips: Tensor, reader: Any, words: Json, cfg: Config) -> tuple[Json, Sections]:
    shown, cut = strips[0, : cfg.new_patches], min(32, cfg.max_seq_length // 2)
    predicted = torch.cat([shown[:1], model.predict(shown[None], DynamicCache())[0, :-1]])
    prompts = strips[: None if reader else 3, :cut]
    written = model.generate(prompts, min(cfg.new_patches, cfg.max_seq_length - cut), cfg.temperature)
    sections = [("input", shown), ("prediction of each patch from the true ones before it", predicted)]
    sections += [(f"{cut} true patches, then free continuation", s) for s in torch.cat([prompts, written], dim=1)[:3]]
    if not reader:
        return {}, sections
    texts = [reader.read(patches, cut_start=True, cut_end=True) for patches in written.cpu().numpy()]
    return {**writing_scores(texts, words), "sample": texts[0]}, sections


def evaluate(model: Any, train: Strips, valid: dict[str, Strips], step: int, cfg: Config, world: World) -> Json:
    """Scores, and a picture that is also saved. Without validation data there is no loss, and `train` gives prompts."""
    shown = valid.get("", train)
    reader = build_reader(train.renderer, train.alphabet + shown.alphabet + "".join(train.renderer.pinned))
    drawn, is_text = shown.draw(range(0, len(shown), math.ceil(len(shown) / 32)))
    strips = common.to_device(drawn, world.device) / 255
    torch.manual_seed(cfg.seed)
    with common.evaluating(model):
        scores = splits.named({name: validation_scores(model, train, valid[name], cfg, world) for name in valid})
        with torch.compiler.set_stance("force_eager"):  # these shapes are not worth compiling for
            if cfg.stage:
                more, sections = continuations(model, strips, reader, train.words, cfg)
            else:
                more, sections = reconstructions(model, strips[is_text], reader, cfg)
    path = Path(cfg.output_dir, f"pictures/step_{step:06d}.png")
    return scores | more | {"picture": common.on_rank_zero(save_picture)(sections, path, cfg.pixels_per_patch)}


def prompt_patches(renderer: Renderer, text: str) -> Tensor:
    """(T, P) from 0 to 1. The margin goes in front, so that a model goes on from the last column, not from a blank."""
    pixels = renderer.draw(text) or renderer.separator
    margin = bytes(-len(pixels) % renderer.patch_pixels)
    return as_tensor(margin + pixels).view(-1, renderer.patch_pixels) / 255


def load_for_generation(cfg: Config) -> tuple[Any, Renderer, Saved]:
    """The saved model in --backbone_path, on the device."""
    saved = adopt_saved_model(cfg)
    problem = f"{cfg.model_name_or_path} does not exist, or is no pixel model"
    require(saved.stage, f"{problem}; give the folder `final` in the --output_dir of a training run")
    renderer = build_renderer(cfg, saved)
    return build_model(cfg, open_source(cfg), saved).eval().to(common.pick_device()), renderer, saved


@torch.no_grad()
def continue_prompt(cfg: Config) -> None:
    model, renderer, saved = load_for_generation(cfg)
    text = clean(cfg.prompt + "x")[:-1]  # a space at the end is part of the prompt
    missing = renderer.missing(set(renderer.visible(text)))
    require(not missing, f"--prompt: the font lacks {sorted(missing)}; leave those out, or train with a --font_file")
    prompt = prompt_patches(renderer, text)
    room = saved.strip - len(prompt)
    require(room > 0, f"--prompt takes {len(prompt):,} patches, and the model knows {saved.strip}; shorten it")
    written = model.generate(prompt[None].to(model.backbone.device), min(cfg.new_patches, room), cfg.temperature)
    written, path = written[0].cpu(), Path(cfg.output_dir, "continuation.png")
    save_picture([("prompt and continuation", torch.cat([prompt, written]))], path, renderer.height)
    save_picture([("prompt", prompt), ("continuation", written)], path.with_stem("parts"), renderer.height)
    if reader := build_reader(renderer, saved.alphabet):
        say(text + reader.read(written.numpy(), cut_end=True))
    if room < cfg.new_patches:
        say(f"notice: it stopped after {room:,} new patches, at the end of the model's strip of {saved.strip:,}")
    say(f"the picture is in {path}, and parts.png beside it shows the prompt and the continuation separately")


if __name__ == "__main__":
    main()
