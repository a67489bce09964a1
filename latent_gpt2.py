"""Train a GPT-2 that reads and writes pictures of text, with no tokenizer.

Text is drawn as one long strip and cut into patches. A GPT-2 takes the patches in, and a head predicts the next one.
The plain head predicts each pixel on its own, or each number of a latent under a small frozen autoencoder (the coder),
and so blends all possible next letters into mush. The mixture head weighs K learned patch templates, which suits one
character a patch. The column head applies the chain rule inside the patch, with one 256-way softmax for each eight
pixels, and writes in any font. The mixture and column heads train on an exact likelihood.
Stage 0 trains the coder, stage 1 the layers around a frozen GPT-2, and stage 2 the GPT-2 with them.
Tai, Liao, Suglia and Vergari, 2024 (PIXAR): https://arxiv.org/abs/2401.03321

    python latent_gpt2.py --from_scratch --config_overrides n_layer=2,n_embd=96,n_head=4 --max_seq_length 32 \\
        --pixels_per_patch 16 --dpi 126 --head columns --optim muon --lr 1e-2 --batch_size 8 --max_steps 1500
        # on the built-in sample, bits_per_char falls from about 104 to 2.3
    python latent_gpt2.py --backbone_path out/latent_gpt2/final --prompt "Return the "

Shapes: B strips, T patches, P pixels of a patch, which has W columns of H pixels, Z what the GPT-2 takes in (pixels or
a latent), K templates, D the width of the column head.
"""

import hashlib
import io
import json
import math
import os
import re
import string
import unicodedata
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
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
from common import Amount, Count, Json, Share, Size, World, flag, require, say


@dataclass
class Config(common.Flags):
    model: Literal["LatentGPT2"] = flag("LatentGPT2", "the one architecture")
    model_name_or_path: str = flag("gpt2", "a GPT-2, or a folder that this script saved", "--backbone_path")
    exp_type: str = flag("", "names the run, and its folder under out/ where --output_dir is not given")
    output_dir: str = flag("", "where the run's files go")
    train_data: list[str] = flag([], "files or folders; with none, a built-in sample", "--dataset_paths")
    stage: Literal[0, 1, 2] = flag(2, "0 trains the coder, 1 the input layer and the head, 2 everything")
    head: Literal["plain", "mixture", "columns"] = flag("plain", "columns writes in any font; mixture needs --binary")
    templates: Annotated[int, 1, 65_537] = flag(256, "patch templates of the mixture head")
    coder_path: str = flag("", "a stage 0 folder; the GPT-2 then predicts its latents")
    latent_dim: Annotated[int, 2, 65_537] = flag(24, "size of the latent that stage 0 learns")
    half_coder: bool = flag(False, "run the frozen coder in half precision")

    render_path: str = flag("", "folder in which --font_file is looked up first")
    font_file: str = flag("", "a font's path or installed file name; by default Pillow's own")
    font_size: Annotated[float, 1, math.inf] = flag(8.0, "in points")
    dpi: Size = flag(180, "pixels in 72 points")
    pixels_per_patch: Annotated[int, 2, 513] = flag(24, "height of the strip")
    patch_width: Annotated[int, 1, 4097] | None = flag(None, "by default patches are square")
    max_seq_length: Annotated[int, 2, 65_537] = flag(529, "patches in a strip")
    binary: bool = flag(False, "pixels are 0 or 1, and the loss is cross-entropy")
    monospace: bool = flag(False, "one character a patch")
    max_missing_share: Amount = flag(0.01, "refuse a corpus in which the font lacks more than this share")
    mp_workers: Annotated[int, 0, 1025] = flag(0, "threads that render ahead of the step")

    max_steps: int = flag(1000, "length of the run; 0 only evaluates and exports", "--total_steps")
    global_batch_size: Size = flag(16, "strips in a step, over all ranks", "--batch_size")
    micro_batch_size: Size = flag(8, "strips in one pass of one rank", "--sub_size")
    optim: Literal["AdamW", "adamw", "muon"] = flag("AdamW", "muon takes the linear layers, and leaves AdamW the rest")
    lr: float = flag(1.5e-4, "peak learning rate; it falls on a cosine to a tenth")
    beta1: Share = flag(0.9, "AdamW's first beta")
    beta2: Share = flag(0.95, "AdamW's second beta")
    weight_decay: float = flag(0.05, "decay of matrices; biases and norms have none", "--decay")
    dropout: float = flag(0.0, "dropout rate of the GPT-2")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = flag("auto", "auto is bf16 where fast", "--mix_precision")
    save_steps: int = flag(1000, "steps between checkpoints; 0 is only at the end", "--save_freq")
    best_save_freq: Count = flag(0, "steps between looks at whether best/ has been beaten")
    num_gpu_per_node: int | None = flag(None, "checked against the launch")
    num_node: int | None = flag(None, "checked against the launch")

    prompt: str | None = flag(None, "do not train: continue this text with the saved model in --backbone_path")
    new_patches: Size = flag(96, "length of a continuation")
    temperature: Amount = flag(0.7, "of the column and mixture heads' draws; 0 takes the likeliest")

    def __post_init__(self) -> None:
        super().__post_init__()
        _settle_flags(self)

    @property
    def trains_coder(self) -> bool:
        return self.stage == 0

    @property
    def first_target(self) -> int:
        """A strip's first patch can be reconstructed, but not predicted."""
        return 0 if self.trains_coder else 1


# ---------------------------------------------------------------- The method


class LatentGPT2(nn.Module):
    """Patches, through the coder if there is one, into a linear layer, the GPT-2, and a head."""

    def __init__(self, backbone: Any, head: Any, coder: "Coder | None", size: int, binary: bool) -> None:
        super().__init__()
        self.backbone, self.head, self.coder, self.binary = backbone, head, coder, binary
        self.embed = PatchEmbedding(size, backbone.config.n_embd)

    def forward(self, patches: Tensor) -> Tensor:
        """The loss of each patch but the first, given those before it (B, T - 1)."""
        inputs = self.encode(patches)
        return self.head.loss(self.states(inputs[:, :-1]), inputs[:, 1:])

    def encode(self, patches: Tensor) -> Tensor:
        """What the GPT-2 takes in and predicts (B, T, Z)."""
        return self.coder.encode(patches) if self.coder else patches

    def states(self, inputs: Tensor, cache: Any = None) -> Tensor:
        embedded = self.embed(inputs)
        # The cache goes in by position, since its name differs between transformers releases.
        return self.backbone(None, cache, inputs_embeds=embedded, use_cache=cache is not None).last_hidden_state

    def predict(self, patches: Tensor, temperature: float = 0.0, cache: Any = None) -> Tensor:
        """The patch that follows each of `patches`, from 0 to 1."""
        output = self.head.predict(self.states(self.encode(patches), cache), temperature)
        return (self.coder.decode(output) if self.coder else output).clamp(0, 1)

    def generate(self, prompt: Tensor, count: int, temperature: float) -> Tensor:
        """`count` patches that continue `prompt` (B, T, P). Each is fed back with the values of a training patch."""
        cache, patches = DynamicCache(), [prompt]
        for _ in range(count):
            patch = self.predict(patches[-1], temperature, cache)[:, -1:]
            patches.append(patch.round() if self.binary else patch)
        return torch.cat(patches[1:], dim=1)


def patch_loss(output: Tensor, target: Tensor, binary: bool) -> Tensor:
    """The mean over a patch: cross-entropy of logits for binary pixels, else squared error."""
    loss: Any = F.binary_cross_entropy_with_logits if binary else F.mse_loss
    return loss(output.to(target.dtype), target, reduction="none").mean(dim=-1)


class PatchEmbedding(nn.Module):
    """A linear layer that, after `start_from`, learns at the pace of a token table.

    Adam moves every weight by about the learning rate, and a patch lights dozens of inputs where a token lights one. As
    they are, patches would soon drown the position embedding, so they are centred, and scaled until their absolute
    values sum to about two.
    """

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(size, width, bias=False)
        self.centre, self.scale = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(()))

    def start_from(self, data: Tensor, deviation: Tensor) -> None:
        """Fit to sample patches (N, Z), so that embeddings start with the standard `deviation`."""
        self.centre.copy_(data.mean(0))
        self.scale.copy_(2 / (data - self.centre).abs().sum(dim=1).mean())
        self.linear.weight.mul_(deviation / self(data).std())

    def forward(self, inputs: Tensor) -> Tensor:
        return self.linear((inputs - self.centre) * self.scale).to(inputs.dtype)


class PlainHead(nn.Module):
    """Predicts each pixel, or each number of a latent, on its own."""

    def __init__(self, width: int, size: int, binary: bool) -> None:
        super().__init__()
        self.linear, self.binary = nn.Linear(width, size), binary

    def start_from(self, data: Tensor) -> None:
        """Begin by predicting the mean of sample patches (N, Z)."""
        self.linear.weight.zero_()
        self.linear.bias.copy_(data.mean(0).logit(1e-4) if self.binary else data.mean(0))

    def loss(self, hidden: Tensor, target: Tensor) -> Tensor:
        return patch_loss(self.linear(hidden), target, self.binary)

    def predict(self, hidden: Tensor, temperature: float) -> Tensor:
        return self.linear(hidden).sigmoid() if self.binary else self.linear(hidden)


class MixtureHead(nn.Module):
    """p(patch) = sum over k of weight_k(hidden) * product over pixels of Bernoulli(pixel | template_k)."""

    GAIN = 10.0  # templates have to reach logits near ±10, at the learning rate of weights that are near 0.02

    def __init__(self, width: int, size: int, templates: int) -> None:
        super().__init__()
        self.linear, self.templates = nn.Linear(width, templates), nn.Parameter(torch.zeros(templates, size))

    def start_from(self, data: Tensor) -> None:
        """Begin with distinct sample patches (N, P). From noise, one template would win all, and the rest not learn."""
        _, first_of_each = np.unique(np.packbits(data.numpy() > 0.5, axis=1), axis=0, return_index=True)
        chosen = np.resize(np.sort(first_of_each), len(self.templates))  # if there are too few, they repeat
        self.templates.copy_(data[chosen] - 0.5)

    def loss(self, hidden: Tensor, target: Tensor) -> Tensor:
        """The exact negative log-likelihood, per pixel."""
        log_weights = self.linear(hidden).to(target.dtype).log_softmax(dim=-1)  # (B, T, K)
        logits = self.GAIN * self.templates  # (K, P)
        # A pixel x has the log-probability x * logit - softplus(logit). The two sums nearly cancel, so they need fp32.
        with torch.autocast(target.device.type, enabled=False):
            log_fits = target @ logits.T - F.softplus(logits).sum(dim=1)  # (B, T, K)
        joint = log_weights + log_fits
        # Shares below e^-60 change no sum, but as denormal numbers they would slow a CPU's backward pass many times.
        floor = joint.detach().amax(dim=-1, keepdim=True) - 60
        return -joint.maximum(floor).logsumexp(dim=-1) / target.shape[-1]

    def predict(self, hidden: Tensor, temperature: float) -> Tensor:
        chosen = _choose(self.linear(hidden), temperature)
        return (self.GAIN * self.templates[chosen]).sigmoid()


class ColumnHead(nn.Module):
    """p(patch) = product over its columns, and over the bytes of each, of softmax(byte | all that came before).

    A byte is eight pixels of a column. It sees the GPT-2's state, the column's place in the patch, the bytes above it,
    and a square window of the columns before it, which reaches back over the patch's edge.
    """

    def __init__(self, width: int, height: int, patch_width: int) -> None:
        super().__init__()
        self.height, self.patch_width = height, patch_width
        self.inner = inner = min(width, 256)  # the head runs once a column, so it must stay small
        self.byte_sizes = [min(8, height - top) for top in range(0, height, 8)]  # the last may have fewer pixels
        self.encoder = nn.Sequential(nn.Linear(height * height, inner), nn.ReLU())  # of a window, for the GPT-2 too
        self.from_window = nn.Linear(inner, inner)
        self.from_state = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, inner))  # a pretrained state is large
        self.places = nn.Parameter(torch.zeros(patch_width, inner))
        self.mix = nn.Sequential(nn.ReLU(), nn.Linear(inner, inner), nn.ReLU())
        self.to_bytes = nn.ModuleList(nn.Linear(inner, inner // 2) for _ in self.byte_sizes)
        self.from_above = nn.ModuleList(nn.Embedding(256, inner // 2) for _ in self.byte_sizes[:-1])
        self.outputs = nn.ModuleList(nn.Linear(inner // 2, 2**size) for size in self.byte_sizes)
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

    def loss(self, hidden: Tensor, before: Tensor, target: Tensor) -> Tensor:
        """The exact negative log-likelihood, per pixel. `before` (B, T, W, D) encodes the window before each column."""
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

    def predict(self, hidden: Tensor, window: Tensor, temperature: float) -> Tensor:
        """Draw a patch (B, T, P) after each `window` (B, T, H * H), a byte at a time."""
        state, drawn = self.from_state(hidden), []
        shifts = torch.arange(8, device=window.device)
        for place in self.places:
            column = self.mix(state + place + self.from_window(self.encoder(window)))
            values: list[Tensor] = []
            for _ in self.byte_sizes:
                values.append(_choose(self.logits(column, values), temperature))
            bits = (torch.stack(values, dim=-1)[..., None] >> shifts) & 1  # (B, T, bytes, 8)
            drawn.append(bits.flatten(-2)[..., : self.height].to(window.dtype))
            window = torch.cat([window[..., self.height :], drawn[-1]], dim=-1)
        return torch.cat(drawn, dim=-1)


class ColumnGPT2(LatentGPT2):
    """The GPT-2 reads the maximum of a patch's encoded windows.

    One window ends at each column and the maximum ignores which, so a letter looks alike wherever it falls.
    """

    def __init__(self, backbone: Any, head: ColumnHead) -> None:
        super().__init__(backbone, head, coder=None, size=head.inner, binary=True)

    def forward(self, patches: Tensor) -> Tensor:
        encoded = self.head.encoder(self.head.windows(patches))  # (B, T, W, D)
        hidden = self.states(encoded.amax(dim=2)[:, :-1])
        # A column is predicted from the window that ends one column earlier. What wraps lands in the unscored patch 0.
        before = encoded.flatten(1, 2).roll(1, dims=1).view_as(encoded)
        return self.head.loss(hidden, before[:, 1:], patches[:, 1:])

    def predict(self, patches: Tensor, temperature: float = 0.0, cache: Any = None) -> Tensor:
        """Windows reach back, so `patches` is always the whole strip. Those that `cache` has seen are passed over."""
        seen = 0 if cache is None else cache.get_seq_length()
        windows = self.head.windows(patches)[:, seen:]
        hidden = self.states(self.head.encoder(windows).amax(dim=2), cache)
        return self.head.predict(hidden, windows[:, :, -1], temperature)

    def generate(self, prompt: Tensor, count: int, temperature: float) -> Tensor:
        cache, strip = DynamicCache(), prompt
        for _ in range(count):
            patch = self.predict(strip, temperature, cache)[:, -1:]
            strip = torch.cat([strip, patch], dim=1)
        return strip[:, prompt.shape[1] :]


def _choose(logits: Tensor, temperature: float) -> Tensor:
    """A draw from softmax(logits / temperature), by Gumbel's trick, which also holds at a temperature of 0."""
    gumbel = -torch.empty_like(logits).exponential_().log()
    return (logits + temperature * gumbel).argmax(dim=-1)


class Coder(nn.Module):
    """An autoencoder of single patches. Its latents are normalised to mean 0 and variance 1."""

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


# ---------------------------------------------------------------- The loss of a batch


class Batch(NamedTuple):
    strips: np.ndarray  # uint8 (B, T, P)
    is_text: np.ndarray  # (B, T): false on padding
    weights: Tensor  # (B,): 1, or 0 on a filler row, which gives a rank as many passes as the others


def batch_backward(wrapped: Any, batches: list[Batch], count: int, cfg: Config, world: World, scaler: Any) -> Tensor:
    """Put the gradient of the mean over `count` targets in `.grad`. Returns this rank's part of that loss."""
    wrapped.zero_grad(set_to_none=False)
    part = torch.zeros((), device=world.device)
    for batch in batches:
        strips = common.to_device(batch.strips, world.device) / 255
        is_text = common.to_device(batch.is_text, world.device)
        weights = is_text[:, cfg.first_target :] * batch.weights[:, None]
        with nullcontext() if batch is batches[-1] else wrapped.no_sync():  # DDP sums over ranks in the last pass
            with torch.autocast(world.device.type, world.dtype, enabled=world.dtype != torch.float32):
                losses = wrapped(strips)  # (B, T - first_target)
            loss = (losses * weights).sum() / count
            scaler.scale(loss).backward()
        part += loss.detach()
    return part


# ---------------------------------------------------------------- Training


def main() -> None:
    # The data comes first, so that no rank times out while another prepares it.
    cfg = common.parse_flags(Config, __doc__)
    saved = adopt_earlier_stage(cfg)  # the weights, font and geometry that this stage builds on, if any
    renderer = build_renderer(cfg, saved)
    if cfg.prompt is not None:
        return continue_prompt(cfg, renderer, saved)
    config = None if cfg.trains_coder else backbone_config(cfg, saved)
    train, valid = _load_splits(cfg, renderer)

    # The run. In stage 0 the model is a Coder, and otherwise a LatentGPT2.
    world = common.join_ranks(cfg, tf32=cfg.head != "mixture")  # TF32 would blur the mixture's cancelling sums
    stop = common.StopFlag()
    checkpoints = _open_run(cfg, world, renderer, saved, train, valid)
    alphabet = _alphabet_of_run(cfg, checkpoints, saved, train)
    model = _model_for_training(cfg, config, world, renderer, saved, train)
    wrapped = common.replicate(model, world)
    parameters = [p for p in model.parameters() if p.requires_grad]
    # The loss is a mean over hundreds of pixels, so gradients are small, and the usual epsilon would damp many.
    optimizers = common.adamw_and_muon(model, cfg, world, model.modules() if cfg.optim == "muon" else (), eps=1e-12)
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)
    checkpoints.attach(model, optimizers, scaler)  # on a resume, this loads them

    # The loop.
    start, steps = checkpoints.step, cfg.max_steps
    log = common.Log(cfg, world, start, steps, name=cfg.exp_type)
    recent_losses = checkpoints.progress.setdefault("recent_losses", [])  # without validation, these judge best/
    draw = partial(training_batches, train, cfg=cfg, world=world)  # from a step to this rank's micro-batches
    drawn = ahead(draw, range(start + 1, steps + 1), cfg.mp_workers)
    upcoming: Any = next(drawn, None)  # batches are built one step ahead
    if valid and (start == 0 or steps == 0):
        log.evaluation(start, evaluate(model, train or valid, valid, start, cfg, world))
    for step in range(start + 1, steps + 1):
        common.seed_step(cfg.seed, step, world.rank)
        batches, count = upcoming
        loss = batch_backward(wrapped, batches, count, cfg, world, scaler)
        dist.all_reduce(loss)
        upcoming = next(drawn, None)  # the device is still busy, and the host first waits for it at .item()

        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        grad_norm = nn.utils.clip_grad_norm_(parameters, cfg.max_grad_norm or math.inf).item()
        common.require_finite(step, grad_norm, scaler)
        lr = common.learning_rate(step, steps, cfg.warmup, peak=cfg.lr, floor=cfg.lr / 10)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            if math.isfinite(grad_norm):  # after an overflow in fp16, both optimisers must skip the step
                scaler.step(optimizer)
        scaler.update()

        log.train(step, loss=loss.item(), grad_norm=grad_norm, lr=lr)
        best_is_due = cfg.best_save_freq and common.due(step, cfg.best_save_freq, steps)
        if valid and (best_is_due or common.due(step, cfg.eval_steps, steps)):
            scores = evaluate(model, train, valid, step, cfg, world)
            log.evaluation(step, scores)
            if checkpoints.improved(scores["valid_loss"]):
                export(model, renderer, alphabet, cfg, "best")
        if cfg.best_save_freq and not valid:
            recent_losses.append(loss.item())
            if best_is_due:
                if checkpoints.improved(float(np.mean(recent_losses))):
                    export(model, renderer, alphabet, cfg, "best")
                recent_losses.clear()
        if step < steps and stop.on_any_rank(world):
            checkpoints.save(step, stopping=True)
            return log.close(finished=False)
        if common.due(step, cfg.save_steps, steps):
            checkpoints.save(step)
    export(model, renderer, alphabet, cfg, "final")
    log.close(finished=True)


# ======================================================================================================================
# You may stop reading here. The rest is support: drawing and reading text, data, saved models, evaluation and writing.
# ======================================================================================================================

# ---------------------------------------------------------------- Drawing and reading, with Pillow and numpy alone

# Letters of these scripts change shape with their neighbours, so they are drawn a word at a time.
SHAPED = "\u0590-\u109f\u1100-\u11ff\u1780-\u18af\u1900-\u1cff\u200c\u200d\ua800-\uabff\ufb1d-\ufdff\ufe70-\ufefc"
ACCENTS = "\u0300-\u036f"
NEEDS_SHAPING, UNIT = re.compile(f"[{SHAPED}{ACCENTS}]"), re.compile(f"[{SHAPED}]{{1,80}}|.[{ACCENTS}]{{0,8}}")
UNREADABLE = "\ufffd"
_SELECTORS = re.compile("[\ufe00-\ufe0f\U000e0100-\U000e01ef]")  # they choose a form of the character before them


class Renderer:
    """Draws text `height` pixels high. Pixels are bytes, column by column, so to draw is to join cached glyphs.

    With `whole_glyphs`, a glyph that is too tall is squeezed and not cut, and variation selectors are not drawn.
    """

    def __init__(
        self,
        font: bytes,
        size: float,
        height: int,
        patch_width: int,
        binary: bool = False,
        monospace: bool = False,
        whole_glyphs: bool = False,
    ) -> None:
        self.font_bytes, self.font = font, ImageFont.truetype(io.BytesIO(font), size)
        self.height, self.patch_width, self.binary, self.monospace = height, patch_width, binary, monospace
        self.patch_pixels, self.whole_glyphs = height * patch_width, whole_glyphs
        _, top, _, bottom = self.font.getbbox("Hbgy|中", anchor="ls")
        self.baseline = round((height - top - bottom) / 2)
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
        return self._to_bytes(np.asarray(image).T)

    def _to_bytes(self, columns: np.ndarray) -> bytes:
        return ((columns > 100) * np.uint8(255) if self.binary else columns).tobytes()

    def _visible(self, text: str) -> str:
        return _SELECTORS.sub("", text) if self.whole_glyphs else text

    def units(self, text: str) -> Sequence[str]:
        text = self._visible(text)
        return text if self.monospace or not NEEDS_SHAPING.search(text) else UNIT.findall(text)

    def draw(self, text: str) -> bytes:
        return b"".join(map(self.glyph, self.units(text)))

    def patches(self, text: str, skip: int = 0) -> np.ndarray:
        """uint8 (T, P), less the first `skip` bytes. A line break ends a patch, and adds the solid separator."""
        drawn = [self.draw(document) for document in text.split("\n")]
        drawn[0] = drawn[0][skip:]
        strip = (b"\xff" * self.patch_pixels).join(part + bytes(-len(part) % self.patch_pixels) for part in drawn)
        return np.frombuffer(strip, np.uint8).reshape(-1, self.patch_pixels)

    def missing(self, characters: Iterable[str]) -> list[str]:
        """Those that the font draws as it draws a character that does not exist."""
        font = self.font.font_variant(font=io.BytesIO(self.font_bytes), layout_engine=ImageFont.Layout.BASIC)
        box = bytes(font.getmask("\U0010ffff"))
        return [c for c in characters if c not in " \n\u200c\u200d" and bytes(font.getmask(c)) == box]


class Reader:
    """Reads a strip as the row of glyphs that matches it best. Of characters that look the same, the first is taken."""

    def __init__(self, renderer: Renderer, alphabet: str) -> None:
        self.height, self.monospace = renderer.height, renderer.monospace
        inked = [c for c in alphabet if c != "\n" and any(renderer.draw(c))]  # the others would be read into any gap
        drawn = {renderer.draw(c): c for c in reversed([" ", *inked])}
        drawn[b"\xff" * renderer.patch_pixels] = "\n"
        if not self.monospace:
            drawn[bytes(self.height)] = ""  # one blank column, so that glyphs can fill a strip of any length
        self.alphabet = list(drawn.values())
        self.widths = np.array([len(glyph) // self.height for glyph in drawn])
        padded = [glyph.ljust(self.widths.max() * self.height, b"\0") for glyph in drawn]
        self.glyphs = np.stack([np.frombuffer(glyph, np.uint8) for glyph in padded]) / 255
        numbers = {ink: number for number, ink in enumerate(padded)}
        self._inks = np.array([numbers[ink] for ink in padded])  # equal where glyphs differ only in their width

    def read(self, patches: np.ndarray, cut_start: bool = False, cut_end: bool = False) -> str:
        """Patches (T, P) from 0 to 1. A cell that is not much nearer to its glyph than to any other is unreadable.

        If the strip may start or end inside a glyph, say so, and the width of the widest is left unread there.
        """
        if len(patches) == 0:
            return ""
        if self.monospace:
            return self._spell(patches, self._distances(patches).argmin(axis=1))
        columns, widest = patches.reshape(-1, self.height), self.widths.max()
        padded = np.pad(columns, ((0, widest - 1), (0, 0))).ravel()
        ahead = np.lib.stride_tricks.sliding_window_view(padded, widest * self.height)[:: self.height]
        chosen = self._best_row(ahead)
        starts = self.widths[chosen].cumsum() - self.widths[chosen]
        cells = ahead[starts] * (np.arange(ahead.shape[1]) < self.widths[chosen, None] * self.height)
        first, last = (widest if cut_start else 0), len(columns) - (widest if cut_end else 0)
        kept = (first <= starts) & (starts < last)
        return re.sub(r" +(?=\n|\Z)", "", self._spell(cells[kept], chosen[kept]))  # blanks there only fill a patch

    def _best_row(self, ahead: np.ndarray) -> np.ndarray:
        """The glyphs that fill a strip with the least squared error. `ahead` holds the pixels from each column on."""
        # A glyph's gain is the error that it removes. The small toll makes one wide glyph beat two with the same ink.
        gains = 2 * ahead @ self.glyphs.T - (self.glyphs**2).sum(axis=1) - 0.01  # (columns, glyphs)
        length = len(ahead)
        best = np.full(length + self.widths.max(), -np.inf)  # the most that can be gained from each column on
        best[length] = 0
        first_glyph = np.zeros(length, int)
        for start in reversed(range(length)):
            totals = gains[start] + best[start + self.widths]
            first_glyph[start], best[start] = totals.argmax(), totals.max()
        row, start = [], 0
        while start < length:
            row.append(first_glyph[start])
            start += self.widths[row[-1]]
        return np.array(row)

    def _distances(self, cells: np.ndarray) -> np.ndarray:
        return (cells**2).sum(1)[:, None] - 2 * cells @ self.glyphs.T + (self.glyphs**2).sum(1)

    def _spell(self, cells: np.ndarray, chosen: np.ndarray) -> str:
        distances = self._distances(cells)  # (cells, glyphs)
        own = distances[np.arange(len(cells)), chosen]
        rival = np.where(self._inks[chosen, None] == self._inks, np.inf, distances).min(axis=1)
        return "".join(self.alphabet[i] if ok else UNREADABLE for i, ok in zip(chosen, own < rival / 3, strict=True))


def build_reader(renderer: Renderer, alphabet: str) -> Reader | None:
    """`alphabet` starts with the most frequent characters. There is no reader for a script that is drawn by words."""
    shaped = len(NEEDS_SHAPING.findall(alphabet[:10])) > 5
    return None if shaped and not renderer.monospace else Reader(renderer, alphabet)


# ---------------------------------------------------------------- Data

DRAWING = ("font_size", "dpi", "pixels_per_patch", "patch_width", "binary", "monospace")  # flags that shape the pixels
PUNCTUATION = string.punctuation + "‘’“”—"  # stripped from the ends of a word


def clean(text: str) -> str:
    """White space collapsed, accents composed, and marks that have no ink removed."""
    text = unicodedata.normalize("NFC", re.sub("[\u00ad\u200b\u200e\u200f\ufeff]", "", text))
    return re.sub(r"\s{2,}|[^\S ]", " ", text).strip()


def corpus_text(files: list[Path], encoding: str, columns: common.Columns | None = None) -> Iterator[str]:
    """The text in pieces, with a lone line break after each row or paragraph."""
    columns = columns or common.Columns()
    for path in files:
        rows, inside = columns.holds_rows(path, encoding), False
        if rows:
            texts = (common.text_field(where, row) for where, row in columns.rows(path, encoding))
        else:
            texts = (line for _, line in common.read_lines(path, encoding))
        for text in map(clean, texts):
            if text:
                yield f" {text}" if inside else text  # a space joins the lines of a paragraph
                inside = True
            if inside and (rows or not text):
                yield "\n"
                inside = False
        if inside:
            yield "\n"


class _Record(NamedTuple):
    """What it takes to draw a strip again. It is stored as two int32, then UTF-8."""

    skip: int  # bytes of the first glyphs that lie before the strip
    patches: int
    text: str

    def to_array(self) -> np.ndarray:
        header = np.array([self.skip, self.patches], np.int32)
        return np.frombuffer(header.tobytes() + self.text.encode(), np.uint8)

    @classmethod
    def from_array(cls, array: np.ndarray) -> "_Record":
        skip, patches = np.frombuffer(array[:8].tobytes(), np.int32).tolist()
        return cls(skip, patches, array[8:].tobytes().decode())


def pack(texts: Iterable[str], renderer: Renderer, length: int, counts: Counter[str]) -> Iterator[np.ndarray]:
    """Cut the endless strip every `length` patches, and yield the stored record of each part.

    `counts` gets the characters, and the words with a space before them.
    """
    P = renderer.patch_pixels
    text, skip, filled = "", 0, 0  # the strip so far, with `filled` bytes of pixels
    for piece in texts:
        counts.update(piece)
        for part in common.text_parts(piece):
            if len(counts) < 200_000:
                words = (word[:40].strip(PUNCTUATION) for word in part.lower().split())
                counts.update(f" {word}" for word in words if word)
        if piece == "\n":  # blank up to the end of the patch, then the separator
            parts: Iterable[tuple[str, int]] = [("", -filled % P), ("\n", P)]
        else:
            runs = map("".join, common.batched(renderer.units(piece), 32))
            parts = ((run, len(renderer.draw(run))) for run in runs)
        for run, size in parts:
            text, filled = text + run, filled + size
            while filled >= length * P:
                yield _Record(skip, length, text).to_array()
                filled -= length * P
                text, skip = (run, size - filled) if filled else ("", 0)
    if filled > P:
        yield _Record(skip, math.ceil(filled / P), text).to_array()


class Strips(common.Cache):
    """A corpus as strips of --max_seq_length patches, drawn when they are asked for."""

    def __init__(self, paths: list[str], flag_name: str, renderer: Renderer, cfg: Config) -> None:
        self.renderer, self.length = renderer, cfg.max_seq_length
        counts, columns = Counter[str](), common.Columns(cfg.fields)
        files = common.text_files(cfg, paths, flag_name, columns)
        settings = [getattr(cfg, name) for name in DRAWING]
        pillow = Image.__version__, features.check("raqm")
        drawing = renderer.font_bytes, renderer.pinned, renderer.whole_glyphs, settings
        key = ("strips and words", *drawing, self.length, *pillow)
        texts = map(renderer._visible, corpus_text(files, cfg.encoding, columns))
        records = pack(texts, renderer, self.length, counts)
        super().__init__(cfg, files, key, np.uint8, records, counts, columns)
        require(len(self), f"{flag_name}: {files[0]} holds no text")
        self._frequencies = characters = {c: count for c, count in self.counts.most_common() if len(c) == 1}
        self.words = {word[1:] for word in self.counts if len(word) > 1}
        self.characters = sum(characters.values())
        self._pixels = ((len(self) - 1) * self.length + self.count(len(self) - 1)) * renderer.patch_pixels
        missing = renderer.missing(characters)
        self.alphabet = "".join(c for c in characters if c not in missing and c != "\n")
        share = sum(characters[c] for c in missing) / self.characters
        self.summary = f"{self.characters:,} characters, {share:.2%} not in the font; nothing is truncated"
        if missing:
            named = ", ".join(f"{c!r} x {characters[c]:,}" for c in missing[:10])
            problem = f"{flag_name}: the font lacks {len(missing):,} characters, {share:.2%} of the text ({named})"
            cure = "give a --font_file that has them" + (", to a new model" if renderer.pinned else "")
            require(share <= cfg.max_missing_share, f"{problem}; {cure}")
            say(f"notice: {problem}")
        shaped = sum(count for c, count in characters.items() if NEEDS_SHAPING.match(c)) / self.characters
        can_shape = cfg.monospace or features.check("raqm") or shaped <= cfg.max_missing_share
        require(can_shape, f"{flag_name}: this script needs shaping, and Pillow has no Raqm; install libfribidi")

    def count(self, index: int) -> int:
        """The patches of a strip. Only the corpus's last is short."""
        return _Record.from_array(self[index]).patches

    def draw(self, indices: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """uint8 patches (B, T, P), and which of them are text and not padding (B, T)."""
        strips = np.zeros((len(indices), self.length, self.renderer.patch_pixels), np.uint8)
        records = [_Record.from_array(self[index]) for index in indices]
        for strip, record in zip(strips, records, strict=True):
            patches = self.renderer.patches(record.text, record.skip)
            strip[: len(patches)] = patches[: self.length]
        return strips, np.arange(self.length) < np.array([[record.patches] for record in records])

    def sample(self) -> Tensor:
        """About 20,000 patches (N, P), from all over the corpus."""
        shuffled = np.random.default_rng(0).permutation(len(self))
        strips, is_text = self.draw(shuffled[: 1 + 20_000 // self.length].tolist())
        return torch.from_numpy(strips[is_text]) / 255


def training_batches(train: Strips, step: int, cfg: Config, world: World) -> tuple[list[Batch], int]:
    """This rank's micro-batches, and the number of targets in the global batch."""
    indices = [index for _, index in common.global_batch(cfg.seed, step, cfg.global_batch_size, len(train))]
    shares = common.micro_batches(indices, cfg.micro_batch_size, world)
    count = sum(train.count(index) - cfg.first_target for index in indices)
    return [Batch(*train.draw(share), weights) for share, weights in shares], count


def ahead(function: Callable[[int], Any], steps: range, workers: int) -> Iterator[Any]:
    """map(function, steps), kept `workers` steps ahead. Threads will do: drawing is mostly copying."""
    with ThreadPoolExecutor(workers or 1) as pool:
        pending: deque[Any] = deque()
        for step in steps:
            pending.append(pool.submit(function, step))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _load_splits(cfg: Config, renderer: Renderer) -> tuple[Any, Strips | None]:
    """An export needs training strips only for its baselines or, in format 1, its alphabet, and can do without."""

    def load(paths: list[str], flag_name: str) -> Strips:
        strips = Strips(paths, flag_name, renderer, cfg)
        strips.report(flag_name, strips.summary, repr(_Record.from_array(strips[0]).text[:200]))
        return strips

    common.use_sample(cfg, "prose", common.sample_prose())
    is_of_use = (cfg.valid_data or cfg.is_format_1) and all(map(os.path.exists, cfg.train_data))
    train = load(cfg.train_data, "--train_data") if is_of_use or not cfg.only_exports else None
    if not cfg.valid_data:
        return train, None
    valid = load(cfg.valid_data, "--valid_data")
    valid.keep(cfg.max_valid_samples)
    if train is None:
        say("notice: --train_data is gone, so the baselines and real words are those of --valid_data")
    return train, valid


# ---------------------------------------------------------------- Models, new and saved


class Saved(NamedTuple):
    """What `export` puts beside a backbone. With no arguments, the lack of all that."""

    stage: int | None = None
    strip: int = 0  # its --max_seq_length
    alphabet: str = ""
    flags: Json = {}
    weights: dict[str, Tensor] = {}  # all but the backbone's
    glyphs: dict[str, Tensor] = {}
    font: bytes = b""
    whole_glyphs: bool = False  # format 1 lacks it, and cut glyphs that were too tall

    @property
    def has_coder(self) -> bool:
        return any(name.startswith("coder.") for name in self.weights)


@common.on_rank_zero
def export(model: Coder | LatentGPT2, renderer: Renderer, alphabet: str, cfg: Config, name: str) -> None:
    """The backbone as a Hugging Face folder, and beside it all else that writing needs."""
    settings = [*DRAWING, "latent_dim"] + ([] if cfg.trains_coder else ["head", "templates"])
    about = {"format": common.FORMAT, "stage": cfg.stage, "strip": cfg.max_seq_length, "alphabet": alphabet}
    about |= {"whole_glyphs": renderer.whole_glyphs, "flags": {key: getattr(cfg, key) for key in settings}}
    weights = model.state_dict(prefix="coder." if cfg.trains_coder else "")
    tensors = {
        "weights": {key: weight.cpu() for key, weight in weights.items() if not key.startswith("backbone.")},
        "glyphs": {c: torch.frombuffer(bytearray(renderer.glyph(c)), dtype=torch.uint8) for c in alphabet},
    }
    with common.whole_folder(Path(cfg.output_dir, name)) as folder:
        if isinstance(model, LatentGPT2):
            common.save_model(model.backbone, None, cfg, folder)
        torch.save(tensors, folder / "pixels.pt")
        (folder / "pixels.json").write_text(json.dumps(about))
        (folder / "font.ttf").write_bytes(renderer.font_bytes)


def read_saved(folder: str) -> Saved:
    common.require_whole(folder)
    if not Path(folder, "pixels.json").exists():
        return Saved()
    with common.or_fail(Exception, f"{folder} is damaged or incomplete", "copy all of it again"):
        about = json.loads(Path(folder, "pixels.json").read_text())
        require(about.pop("format") <= common.FORMAT, f"{folder} was written by a newer release; upgrade to load it")
        tensors = torch.load(Path(folder, "pixels.pt"), weights_only=True)
        return Saved(**about, **tensors, font=Path(folder, "font.ttf").read_bytes())


def _earlier_stage(cfg: Config) -> Saved:
    """The saved model in --backbone_path, or else the coder in --coder_path."""
    saved = Saved() if cfg.from_scratch else read_saved(cfg.model_name_or_path)
    require(saved.stage != 0, f"--backbone_path {cfg.model_name_or_path} is a coder; give it as --coder_path")
    if cfg.coder_path:
        coder = read_saved(cfg.coder_path)
        require(coder.stage == 0, f"--coder_path {cfg.coder_path} is not a stage 0 folder, such as RUN/final")
        saved = saved if saved.stage else coder
        same = all(weight.equal(saved.weights.get(name, weight[:0])) for name, weight in coder.weights.items())
        require(same, "--coder_path is not the coder that --backbone_path was trained with; leave the flag out")
    return saved


def adopt_earlier_stage(cfg: Config) -> Saved:
    """What this run builds on. Its flags become those of `cfg`, where only the head and the strip may differ."""
    saved = Saved() if cfg.trains_coder else _earlier_stage(cfg)
    chosen = ("head", "max_seq_length") if cfg.is_resuming else cfg.given  # a checkpoint holds both
    if saved.stage and "head" in chosen and cfg.head != saved.flags["head"] and cfg.prompt is None:
        say(f"notice: the saved head is {saved.flags['head']}, so this run keeps the backbone and has its own")
        saved = _without_head(saved, cfg.head)
    if saved.stage and "max_seq_length" not in chosen:
        cfg.max_seq_length = saved.strip
    for name, value in saved.flags.items():
        given = getattr(cfg, name)
        require(name not in cfg.given or given == value, f"--{name} is {given}, but the saved model has {value}")
        setattr(cfg, name, value)
    return saved


def _without_head(saved: Saved, new_head: str) -> Saved:
    """The rest of a saved model. Its grey pixels may turn binary, since a new head may need that."""
    flags = {name: value for name, value in saved.flags.items() if name not in ("head", "templates")}
    if new_head != "plain" and not flags["binary"]:
        del flags["binary"]
    # The column head encodes the GPT-2's input too, so the input layer comes and goes with it.
    dropped = ("head.", "embed.") if "columns" in (new_head, saved.flags["head"]) else ("head.",)
    weights = {name: weight for name, weight in saved.weights.items() if not name.startswith(dropped)}
    return saved._replace(flags=flags, weights=weights)


def find_font(cfg: Config) -> bytes:
    if not cfg.font_file:
        return ImageFont.load_default(10).font_bytes  # type: ignore[union-attr]
    inside = Path(cfg.render_path, cfg.font_file)
    with common.or_fail(OSError, f"--font_file {cfg.font_file}", "name a font in --render_path, by path, or installed"):
        return Path(str(ImageFont.truetype(str(inside) if inside.is_file() else cfg.font_file).path)).read_bytes()


def build_renderer(cfg: Config, saved: Saved) -> Renderer:
    font = saved.font if saved.font and not cfg.font_file else find_font(cfg)
    require(saved.font in (b"", font), "--font_file is not the saved model's font; leave the flag out")
    cfg.patch_width = cfg.patch_width or cfg.pixels_per_patch
    if cfg.head == "columns" and not cfg.trains_coder:
        require(cfg.binary or "binary" not in cfg.given, "--head columns has binary pixels; leave out --binary false")
        cfg.binary = True
    size = cfg.font_size * cfg.dpi / 72
    fits = 4 <= size <= 1.25 * cfg.pixels_per_patch
    require(fits, f"--font_size and --dpi give {size:.3g} pixels; that must be from 4 to about --pixels_per_patch")
    whole_glyphs = saved.whole_glyphs if saved.font else not cfg.is_format_1  # which cut tall glyphs
    renderer = Renderer(font, size, cfg.pixels_per_patch, cfg.patch_width, cfg.binary, cfg.monospace, whole_glyphs)
    renderer.pinned = {c: renderer._to_bytes(glyph.numpy()) for c, glyph in saved.glyphs.items()}
    return renderer


def backbone_config(cfg: Config, saved: Saved) -> Any:
    require(cfg.head == "plain" or not saved.has_coder, f"--head {cfg.head} predicts pixels, so it takes no coder")
    require(cfg.head != "mixture" or cfg.binary, "--head mixture needs --binary")
    config = common.load_config(cfg)
    require(config.model_type == "gpt2", f"--backbone_path must be a GPT-2, not a {config.model_type}")
    require(cfg.max_seq_length <= config.n_positions, f"--max_seq_length must be at most {config.n_positions}")
    if cfg.from_scratch:  # there are no tokens, so the table is only there for the folder to load
        config.vocab_size, config.bos_token_id, config.eos_token_id = 1, 0, 0
    return config


def build_model(cfg: Config, config: Any, size: int, saved: Saved, sample: Tensor | None) -> Any:
    """For patches of `size` pixels. Weights that `saved` holds are loaded, and a new head starts from `sample`."""
    torch.manual_seed(cfg.seed)
    if cfg.trains_coder:
        return Coder(size, cfg.latent_dim, cfg.binary)
    coder, width = None, config.n_embd
    if saved.has_coder:
        coder, size = Coder(size, cfg.latent_dim, cfg.binary, cfg.half_coder).requires_grad_(False), cfg.latent_dim
    backbone = common.load_model(cfg, AutoModel, config).requires_grad_(cfg.stage == 2)
    backbone.wte.requires_grad_(False)
    if cfg.head == "columns":
        column_model = ColumnGPT2(backbone, ColumnHead(width, cfg.pixels_per_patch, size // cfg.pixels_per_patch))
        column_model.load_state_dict(saved.weights, strict=False)
        return column_model
    bits = cfg.binary and not coder  # whether the head predicts them
    head = MixtureHead(width, size, cfg.templates) if cfg.head == "mixture" else PlainHead(width, size, bits)
    model = LatentGPT2(backbone, head, coder, size, cfg.binary)
    model.load_state_dict(saved.weights, strict=False)
    if "head" not in saved.flags and sample is not None:
        with torch.no_grad():
            head.start_from(model.encode(sample))
            if cfg.from_scratch:  # a pretrained GPT-2's activations are large, and it learns faster from loud patches
                model.embed.start_from(model.encode(sample), backbone.wpe.weight.std())
    return model


def _start_from_alphabet(head: MixtureHead, train: Strips) -> None:
    """A template for each monospaced character, where there are enough. A sample would miss the rare ones."""
    glyphs = list(dict.fromkeys(train.renderer.patches(c).tobytes() for c in train._frequencies))
    if len(head.templates) <= len(glyphs):
        say(f"notice: too few templates for the alphabet; it takes --templates {len(glyphs) + 1}")
        return
    patches = torch.frombuffer(bytearray().join(glyphs), dtype=torch.uint8).view(len(glyphs), -1) / 255
    # The other templates are the mean glyph, which bounds the cost of a character that training never saw.
    spare = patches.mean(dim=0).expand(len(head.templates) - len(glyphs), -1)
    with torch.no_grad():
        head.templates.copy_(torch.cat([patches, spare]).logit(1e-4) / head.GAIN)


def _model_for_training(cfg: Config, config: Any, world: World, renderer: Renderer, saved: Saved, train: Any) -> Any:
    """On the device, with the fastest attention, and compiled if that is asked for."""
    if config:
        common.pick_attention(cfg, config, world, cfg.max_seq_length)
        common.skip_masks(config)  # padding stands only at a strip's end, where no real patch attends to it
    model = build_model(cfg, config, renderer.patch_pixels, saved, train.sample() if train else None)
    if config and train and cfg.head == "mixture" and cfg.monospace and "head" not in saved.flags:
        _start_from_alphabet(model.head, train)
    model.to(world.device)
    if config:
        with common.trial(cfg, model.backbone):
            model(torch.zeros(1, cfg.max_seq_length, renderer.patch_pixels, device=world.device))
    if cfg.compile:
        common.compile_blocks(model)
    return model


# ---------------------------------------------------------------- Evaluation and writing

Sections = list[tuple[str, Tensor]]


def picture(sections: Sections, height: int, width: int = 768) -> Image.Image:
    """Labelled strips (T, P), wrapped into rows, dark on light."""
    blocks = []
    for label, patches in sections:
        caption = Image.new("L", (width, 20), 225)
        ImageDraw.Draw(caption).text((4, 3), label, 60, ImageFont.load_default(12))
        columns = F.pad(patches.flatten(), (0, -patches.numel() % (width * height))).view(-1, width, height)
        blocks += [np.asarray(caption), (255 - 255 * columns.mT.flatten(0, 1)).byte().cpu().numpy()]
    return Image.fromarray(np.concatenate(blocks))


def writing_scores(texts: list[str], words: set[str]) -> dict[str, float]:
    """Blanks are not glyphs, and the cut words at both ends of a text are not words. Nothing written scores 0."""
    glyphs = [c for text in texts for c in text if not c.isspace()]
    written = [word.lower().strip(PUNCTUATION) for text in texts for word in f"x{text}x".split()[1:-1]]
    real = [word for word in written if word in words]
    return {
        "legibility": sum(c != UNREADABLE for c in glyphs) / max(1, len(glyphs)),
        "real_words": len(real) / max(1, len(written)),
        "distinct_words": len(set(real)) / max(1, len(written)),
    }


def validation_scores(model: Any, valid: Strips, sample: Tensor, cfg: Config, world: World) -> dict[str, float]:
    """The loss, beside those of always predicting a blank patch and always predicting the mean patch."""
    encode = nn.Identity() if cfg.trains_coder else model.encode
    binary = cfg.binary and not getattr(model, "coder", None)
    guesses = [encode(torch.zeros_like(sample[:1])), encode(sample).mean(0)]
    if binary:  # certainty of a blank has no finite loss, so this guess is the overall share of ink
        guesses = [sample.mean().logit(1e-4), guesses[1].logit(1e-4)]
    first, totals = cfg.first_target, torch.zeros(4, dtype=torch.float64, device=world.device)
    for indices in common.batched(range(world.rank, len(valid), world.size), cfg.micro_batch_size):
        strips, is_text = (common.to_device(array, world.device) for array in valid.draw(indices))
        with torch.autocast(world.device.type, world.dtype, enabled=world.dtype != torch.float32):
            losses = [model(strips / 255)]
        target = encode(strips / 255)[:, first:]
        losses += [patch_loss(guess.expand_as(target), target, binary) for guess in guesses]
        totals += (torch.stack([*losses, torch.ones_like(losses[0])]) * is_text[:, first:]).sum(dim=(1, 2))
    dist.all_reduce(totals)
    scores = dict(zip(("valid_loss", "blank_loss", "mean_patch_loss"), (totals[:3] / totals[3]).tolist(), strict=True))
    if cfg.head != "plain" and not cfg.trains_coder:
        scores["bits_per_char"] = scores["valid_loss"] * valid._pixels / valid.characters / math.log(2)
    return scores


def reconstructions(coder: Coder, patches: Tensor, reader: Reader | None, cfg: Config) -> tuple[Json, Sections]:
    rebuilt, scores = coder.decode(coder.encoder(patches)).clamp(0, 1), {}
    if reader:
        pairs = zip(reader.read(patches.cpu().numpy()), reader.read(rebuilt.cpu().numpy()), strict=True)
        scores["read_back"] = float(np.mean([truth == read for truth, read in pairs if truth != UNREADABLE]))
    return scores, [("input", patches[: cfg.new_patches]), ("reconstruction", rebuilt[: cfg.new_patches])]


def continuations(
    model: LatentGPT2, strips: Tensor, reader: Reader | None, words: set[str], cfg: Config
) -> tuple[Json, Sections]:
    shown, cut = strips[0, : cfg.new_patches], min(32, cfg.max_seq_length // 2)
    predicted = torch.cat([shown[:1], model.predict(shown[None])[0, :-1]])
    prompts = strips[: None if reader else 3, :cut]
    written = model.generate(prompts, min(cfg.new_patches, cfg.max_seq_length - cut), cfg.temperature)
    sections = [("input", shown), ("prediction of each patch from the true ones before it", predicted)]
    sections += [(f"{cut} true patches, then free continuation", s) for s in torch.cat([prompts, written], dim=1)[:3]]
    if not reader:
        return {}, sections
    texts = [reader.read(patches, cut_start=True, cut_end=True) for patches in written.cpu().numpy()]
    return {**writing_scores(texts, words), "sample": texts[0]}, sections


@torch.no_grad()
def evaluate(model: Any, train: Strips, valid: Strips, step: int, cfg: Config, world: World) -> Json:
    """Scores, and a picture that is also saved in pictures/."""
    model.eval()
    scores = validation_scores(model, valid, train.sample().to(world.device), cfg, world)
    of_earlier_stages = "".join(train.renderer.pinned)
    reader = build_reader(train.renderer, train.alphabet + valid.alphabet + of_earlier_stages)
    drawn, is_text = valid.draw(range(0, len(valid), math.ceil(len(valid) / 32)))
    strips = torch.from_numpy(drawn).to(world.device) / 255
    torch.manual_seed(cfg.seed)
    with torch.compiler.set_stance("force_eager"):  # these shapes are not worth compiling for
        if cfg.trains_coder:
            more, sections = reconstructions(model, strips[is_text], reader if cfg.monospace else None, cfg)
        else:
            more, sections = continuations(model, strips, reader, train.words, cfg)
    model.train()
    image = picture(sections, cfg.pixels_per_patch)
    common.on_rank_zero(save_picture)(image, Path(cfg.output_dir, "pictures", f"step_{step:06d}.png"))
    return scores | more | {"picture": np.asarray(image)}


def save_picture(image: Image.Image, path: Path) -> None:
    with common.or_fail(OSError, f"could not write {path}", "free some space there, or change --output_dir"):
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)


def prompt_patches(renderer: Renderer, text: str) -> Tensor:
    """(T, P) from 0 to 1. The margin goes in front, so that a model goes on from the last column, not from a blank."""
    pixels = renderer.draw(text) or b"\xff" * renderer.patch_pixels
    margin = bytes(-len(pixels) % renderer.patch_pixels)
    return torch.frombuffer(bytearray(margin + pixels), dtype=torch.uint8).view(-1, renderer.patch_pixels) / 255


@torch.no_grad()
def continue_prompt(cfg: Config, renderer: Renderer, saved: Saved) -> None:
    require(saved.stage, "--prompt needs --backbone_path to be a folder of stage 1 or 2, such as RUN/final")
    text = clean((cfg.prompt or "") + "x")[:-1]  # a space at the end is part of the prompt
    missing = renderer.missing(set(renderer._visible(text)))
    require(not missing, f"--prompt: the model's font lacks {sorted(missing)}; write it without them")
    prompt = prompt_patches(renderer, text)
    cfg.max_seq_length = saved.strip
    room = cfg.max_seq_length - len(prompt)
    require(room > 0, f"--prompt takes {len(prompt):,} patches, and the model knows {cfg.max_seq_length}; shorten it")
    device = common.pick_device()
    model = build_model(cfg, backbone_config(cfg, saved), renderer.patch_pixels, saved, None).eval().to(device)
    written = model.generate(prompt[None].to(device), min(cfg.new_patches, room), cfg.temperature)[0].cpu()
    path = Path(cfg.output_dir, "continuation.png")
    save_picture(picture([("prompt and continuation", torch.cat([prompt, written]))], cfg.pixels_per_patch), path)
    save_picture(
        picture([("prompt", prompt), ("continuation", written)], cfg.pixels_per_patch), path.with_stem("parts")
    )
    if reader := build_reader(renderer, saved.alphabet):
        say(text + reader.read(written.numpy(), cut_end=True))
    if room < cfg.new_patches:
        say(f"notice: it stopped after {room:,} new patches, at the end of the model's strip of {saved.strip:,}")
    say(f"the picture is in {path}, and in parts.png beside it with the prompt set apart")


# ---------------------------------------------------------------- Flags and start-up


def _settle_flags(cfg: Config) -> None:
    cfg.output_dir = cfg.output_dir or os.path.join("out", cfg.exp_type or "latent_gpt2")
    ranks = int(os.getenv("WORLD_SIZE", 1))
    local = int(os.getenv("LOCAL_WORLD_SIZE", ranks))
    for name, real in (("num_gpu_per_node", local), ("num_node", ranks // local)):
        given = getattr(cfg, name)
        require(given in (None, real), f"--{name} is {given}, but the launch has {real}")


def _open_run(
    cfg: Config, world: World, renderer: Renderer, saved: Saved, train: Strips | None, valid: Strips | None
) -> common.Checkpoints:
    """Take the output folder and say what will happen."""
    require(not cfg.is_format_1 or cfg.optim != "muon", "--resume: --optim has changed; undo that or start anew")
    fixed = ("stage", "head", "templates", "latent_dim", "coder_path", "max_seq_length", *DRAWING)
    digests = {
        "font_file": hashlib.sha256(renderer.font_bytes).hexdigest()[:16],
        "train_data": train.digest if train else "",
        "optim": cfg.optim.lower(),  # AdamW has two spellings
    }
    checkpoints = common.Checkpoints(cfg, world, fixed, valid and valid.digest, **digests)
    idle = {
        "half_coder": not saved.has_coder,
        "latent_dim": not cfg.trains_coder,
        "templates": cfg.head != "mixture",
        "temperature": cfg.head == "plain",
        "render_path": not cfg.font_file,
        ("new_patches", "temperature"): not valid,
        ("model_name_or_path", "from_scratch", "config_overrides", "coder_path"): cfg.trains_coder,
        ("head", "dropout", "gradient_checkpointing"): cfg.trains_coder,
    }
    common.announce(cfg, world, cfg.max_steps, len(train or ()), f"strips of {cfg.max_seq_length} patches", idle)
    if cfg.head == "plain" and not cfg.trains_coder:
        say("notice: the plain head blends all letters that may follow; --head columns is the one that writes")
    return checkpoints


def _alphabet_of_run(cfg: Config, checkpoints: common.Checkpoints, saved: Saved, train: Any) -> str:
    """The characters of this stage and the earlier ones. Checkpoints keep them, since data may be gone by an export."""
    if not cfg.only_exports:
        checkpoints.progress["alphabet"] = "".join(dict.fromkeys(saved.alphabet + train.alphabet))
    if "alphabet" in checkpoints.progress:
        return checkpoints.progress["alphabet"]
    for name in ("final", "best"):  # a checkpoint of format 1 lacks them
        with suppress(OSError, ValueError, KeyError):
            return json.loads(Path(cfg.output_dir, name, "pixels.json").read_text())["alphabet"]
    if train:
        return train.alphabet
    say("notice: the run's alphabet is unknown, so the export reads only ASCII; --train_data would supply it")
    return string.ascii_letters + string.digits + string.punctuation


if __name__ == "__main__":
    main()
