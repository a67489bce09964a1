"""Train a text retriever with a contrastive batch far larger than memory allows.

A contrastive loss ties every example of a batch to every other, so gradient accumulation cannot split it. A gradient
cache can: embed the batch in chunks and keep no graph; take the loss's gradient with respect to the embeddings, which
is small; then run each chunk again with a graph and push its part of that gradient through the encoder. The result is
the gradient of the full batch, in the memory of one chunk, for one more forward pass.
Gao, Zhang, Han and Callan, 2021: https://arxiv.org/abs/2101.06983

    python grad_cache.py --model_name_or_path sentence-transformers/all-MiniLM-L6-v2 --batch_size 32 --max_steps 20
        # on the built-in sample, ndcg@10 rises from about 0.77 to 0.83
    torchrun --nproc_per_node=4 grad_cache.py --train_data pairs.jsonl --batch_size 4096 --chunk_sizes 256

Shapes: Q queries, P passages, N texts (queries, then passages), C texts of a chunk, T tokens, D embedding width.
"""

import ast
import copy
import hashlib
import importlib.util
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from tokenizers import normalizers
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForTextEncoding, Conv1D
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

import common
from common import Amount, Count, Json, Size, World, flag, require, say


@dataclass
class Config(common.Flags):
    model_name_or_path: str = flag("bert-base-uncased", "Hugging Face encoder, by name or folder")
    output_dir: str = flag("out/grad_cache", "where the run's files go")
    max_steps: int = flag(10_000, "length of the run; 0 only evaluates and exports")
    lr: float = flag(5e-5, "peak learning rate; it falls on a cosine to a tenth")
    batch_size: Size = flag(256, "queries in a step, on each rank")
    global_batch_size: Count = flag(0, "queries in a step, over all ranks; replaces --batch_size")
    chunk_sizes: list[int] = flag(
        [32], "full-length texts in a chunk (32); two numbers are for queries and documents; -1 turns the cache off"
    )
    q_len: Size = flag(128, "most tokens of a query")
    d_len: Size = flag(256, "most tokens of a document")
    num_negatives: Count = flag(1, "most hard negatives drawn from a row in a step")
    pooling: Literal["mean", "cls", "last"] = flag("mean", "how token states become one vector, if not as the model's")
    temperature: Annotated[float, 1e-6, math.inf] = flag(0.05, "cosine similarities are divided by this")
    query_prefix: str = flag("", "text put before every query, such as 'query: '")
    document_prefix: str = flag("", "text put before every document, such as 'passage: '")
    max_epochs: Amount | None = flag(None, "length of the run, where --max_steps is not given")
    matryoshka_dims: list[int] = flag([], "also train these prefixes of the embedding, so that it can be cut short")
    lora_rank: Annotated[int, 0, 4097] = flag(0, "freeze the encoder and train adapters of this rank; needs peft")

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_flags(self)


# ---------------------------------------------------------------- The method

AnyChunk = TypeVar("AnyChunk")


def cached_backward(
    encode: Callable[[AnyChunk], Tensor],
    chunks: Sequence[AnyChunk],
    loss_and_gradient: Callable[[Tensor], tuple[Tensor, Tensor]],
) -> Tensor:
    """Add the whole batch's gradient to the encoder's `.grad`, holding one chunk's graph at a time.

    `loss_and_gradient` maps all embeddings to the loss and its gradient. `encode` maps a chunk to (C, D), and opens its
    own autocast block: a block keeps its casts of the weights, and those of phase 1 would give phase 3 no gradient.
    The rows of a chunk must not see each other, as they do in BatchNorm, or the gradient depends on the chunks.
    """
    seeds = torch.randint(2**62, (len(chunks),)).tolist()  # a chunk's seed gives it the same dropout in both passes
    with torch.random.fork_rng(range(torch.cuda.device_count())):  # afterwards the caller's random stream goes on
        # Phase 1: embed. Without a graph, a chunk leaves only its embeddings behind.
        embeddings = []
        for chunk, seed in zip(chunks, seeds, strict=True):
            torch.manual_seed(seed)
            with torch.no_grad():
                embeddings.append(encode(chunk))

        # Phase 2: differentiate the loss, as far back as the embeddings. This gradient is the cache.
        loss, cache = loss_and_gradient(torch.cat(embeddings))
        gradients = cache.split([len(part) for part in embeddings])

        # Phase 3: replay each chunk with a graph, and let the chain rule carry its part of the cache to the weights.
        for chunk, seed, gradient in zip(chunks, seeds, gradients, strict=True):
            torch.manual_seed(seed)
            replayed = encode(chunk)
            if replayed.requires_grad:  # a frozen tower's embeddings do not
                replayed.backward(gradient)
    return loss


def with_gradient(loss_of: Callable[[Tensor], Tensor]) -> Callable[[Tensor], tuple[Tensor, Any]]:
    """Adapt an ordinary loss of the embeddings. Its own parameters, such as a temperature, get their `.grad` too."""

    def loss_and_gradient(embeddings: Tensor) -> tuple[Tensor, Any]:
        loss = loss_of(embeddings.requires_grad_())
        loss.backward()
        return loss.detach(), embeddings.grad

    return loss_and_gradient


@torch.enable_grad()
def info_nce(
    queries: Tensor, passages: Tensor, positives: Sequence[Sequence[int]], temperature: float, tile: int = 256
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed InfoNCE loss, and its gradients for `queries` (Q, D) and `passages` (P, D).

    It is cross-entropy over a query's scores, where positives[i][0] is the right passage for query i. The rest of
    positives[i] answer it too, so they are left out. Only `tile` rows of the (Q, P) scores exist at a time.
    """

    def indices(values: Any) -> Tensor:  # indexing by a list would make the host wait for the device
        return torch.as_tensor(values, dtype=torch.int64).to(queries.device, non_blocking=True)

    loss = queries.new_zeros(())
    d_queries, d_passages = torch.empty_like(queries), torch.zeros_like(passages)
    passages = passages.detach().requires_grad_()
    passages.grad = d_passages  # so each tile's backward() adds to it
    for start in range(0, len(queries), tile):
        rows = queries[start : start + tile].detach().requires_grad_()
        answers = positives[start : start + tile]
        targets = indices([found[0] for found in answers])
        also_right = [found[1:] for found in answers]
        their_rows = np.repeat(range(len(rows)), [len(others) for others in also_right])

        scores = (rows / temperature) @ passages.T  # (tile, P)
        scores[indices(their_rows), indices(np.concatenate(also_right))] = scores.new_full((), -math.inf)
        tile_loss = F.cross_entropy(scores, targets, reduction="sum")
        tile_loss.backward()
        loss += tile_loss.detach()
        d_queries[start : start + tile] = rows.grad  # type: ignore[assignment]
    return loss, d_queries, d_passages


# ---------------------------------------------------------------- The loss of a batch


class Batch(NamedTuple):
    queries: list[np.ndarray]  # token ids
    passages: list[np.ndarray]  # token ids of the distinct passages
    positives: list[Any]  # for each query, the numbers of the passages that answer it, with its target first


class Chunk(NamedTuple):
    places: Tensor  # (C,) where its texts stand among all N
    ids: Tensor  # (C, T), padded on the right
    lengths: Tensor  # (C,)
    padded: bool = True  # if not, attention needs no mask


def embed(model: Any, pooling: str, dtype: torch.dtype, chunk: Chunk, normalize: bool = True) -> Tensor:
    """The states (C, T, D) pooled to vectors (C, D)."""
    (C, T), device = chunk.ids.shape, chunk.ids.device
    mask = torch.arange(T, device=device) < chunk.lengths[:, None]  # (C, T)
    # A causal model never sees the padding on its right, and a mask would bar it from flash attention.
    needs_mask = chunk.padded and getattr(model, "sees_ahead", True)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        states = model(input_ids=chunk.ids, attention_mask=mask.long() if needs_mask else None).last_hidden_state
    states = states.to(torch.promote_types(states.dtype, torch.float32))  # in half precision, scores would tie
    if pooling == "mean":
        pooled = (states * mask[..., None]).sum(dim=1) / chunk.lengths[:, None]
    elif pooling == "cls":
        pooled = states[:, 0]
    else:
        pooled = states[torch.arange(C, device=device), chunk.lengths - 1]
    if hasattr(model, "dense_layers"):  # some sentence-transformers models end in these
        pooled = model.dense_layers(pooled)
    return F.normalize(pooled, dim=-1) if normalize else pooled


def share(embeddings: Tensor, places: Tensor, texts: int) -> Tensor:
    """The embeddings of all N `texts` in one table (N + 1, D). A rank that has no text puts a filler in row N."""
    table = embeddings.new_zeros(texts + 1, embeddings.shape[1])
    table[places] = embeddings
    dist.all_reduce(table)  # each row is zero on all ranks but one, so the sum is a gather of unequal shares
    return table


def batch_backward(model: Any, batch: Batch, cfg: Config, world: World, scaler: Any, chunks: Any = None) -> Tensor:
    """Add this rank's part of the global batch's gradient to `.grad`, and return its part of the mean loss."""
    chunks = chunks or make_chunks(batch, cfg, world, model.config.pad_token_id or 0)  # this rank's share of the texts
    places = torch.cat([chunk.places for chunk in chunks])
    Q, N = len(batch.queries), len(batch.queries) + len(batch.passages)

    def loss_and_gradient(embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """This rank has embedded the texts at `places`. Whoever embedded them, it scores the queries at `mine`."""
        table = share(embeddings, places, N).requires_grad_()
        mine = slice(world.rank, Q, world.size)
        widths = [table.shape[1], *cfg.matryoshka_dims]  # the loss is a mean over the whole vector and any prefixes
        loss, count = table.new_zeros(()), Q * len(widths)
        for width in widths:
            units = F.normalize(table[:, :width], dim=1)
            queries, passages = units[mine], units[Q:N]
            part, d_queries, d_passages = info_nce(queries, passages, batch.positives[mine], cfg.temperature)
            torch.autograd.backward([queries, passages], [d_queries, d_passages])
            loss += part
        d_table: Any = table.grad
        dist.all_reduce(d_table)  # a passage gets gradient from the queries of every rank
        gradient = d_table[places] / count
        return loss / count, scaler.scale(gradient)  # the backward pass starts here, so fp16's loss scale goes here

    encode = partial(embed, model, cfg.pooling, world.dtype)
    if cfg.chunk_sizes[0] > 0:
        return cached_backward(encode, chunks, loss_and_gradient)
    embeddings = torch.cat([encode(chunk) for chunk in chunks])  # --chunk_sizes -1: no cache, all graphs at once
    loss, gradient = loss_and_gradient(embeddings.detach())
    embeddings.backward(gradient)
    return loss


# ---------------------------------------------------------------- Training


def main() -> None:
    # The data comes first, so that no rank times out while another prepares it.
    cfg = common.parse_flags(Config, __doc__)
    config, tokenizer = adopt_model(cfg)  # a sentence-transformers model brings its pooling, prompts and length
    train, valid = _load_splits(cfg, tokenizer)

    # The run. Ranks run different numbers of chunks, so there is no DDP: the loop sums their gradients itself.
    world = common.join_ranks(cfg, tf32=False)  # TF32 would round the scores
    stop = common.StopFlag()
    checkpoints = _open_run(cfg, world, train, valid)
    model = build_model(cfg, config, world)
    if cfg.compile:
        common.compile_blocks(model, dynamic=True)
    parameters = [p for p in model.parameters() if p.requires_grad]
    gradients = _gradient_buffer(parameters)  # every p.grad is a view of this one tensor
    optimizer = torch.optim.AdamW(common.decay_groups(parameters, cfg.weight_decay), fused=True)
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)
    checkpoints.attach(_adapters(model) if cfg.lora_rank else model, [optimizer], scaler)  # a resume loads them here

    # The loop.
    start, steps = checkpoints.step, cfg.max_steps
    log = common.Log(cfg, world, start, steps)
    batches = (training_batch(train, step, cfg) for step in range(start + 1, steps + 1))
    drawn = ((batch, make_chunks(batch, cfg, world, config.pad_token_id or 0)) for batch in batches)
    upcoming: Any = next(drawn, None)  # batches are built one step ahead
    if valid and (start == 0 or steps == 0):
        log.evaluation(start, evaluate(model, valid, cfg, world))
    for step in range(start + 1, steps + 1):
        common.seed_step(cfg.seed, step, world.rank)
        batch, chunks = upcoming  # the global batch, the same on every rank, and this rank's share of it
        gradients.zero_()
        loss = batch_backward(model, batch, cfg, world, scaler, chunks)
        dist.all_reduce(gradients)  # a sum, since each rank has divided by the global batch
        dist.all_reduce(loss)
        upcoming = next(drawn, None)  # the device is still busy, and the host first waits for it at .item()

        scaler.unscale_(optimizer)
        grad_norm = nn.utils.clip_grad_norm_(parameters, cfg.max_grad_norm or math.inf).item()
        common.require_finite(step, grad_norm, scaler)
        lr = common.learning_rate(step, steps, cfg.warmup, peak=cfg.lr, floor=cfg.lr / 10)
        for group in optimizer.param_groups:
            group["lr"] = lr
        scaler.step(optimizer)
        scaler.update()

        log.train(step, loss=loss.item(), grad_norm=grad_norm, lr=lr)
        if valid and common.due(step, cfg.eval_steps, steps):
            scores = evaluate(model, valid, cfg, world)
            log.evaluation(step, scores)
            if checkpoints.improved(-scores["ndcg@10"]):  # it keeps the lowest score
                export(model, tokenizer, cfg, "best")
        if step < steps and stop.on_any_rank(world):
            checkpoints.save(step, stopping=True)
            return log.close(finished=False)
        if common.due(step, cfg.save_steps, steps):
            checkpoints.save(step)
    export(model, tokenizer, cfg, "final")
    log.close(finished=True)


# ======================================================================================================================
# You may stop reading here. The rest is support: batches, file formats, models, evaluation and export.
# ======================================================================================================================

# ---------------------------------------------------------------- Batches

CPU_CHUNK_TOKENS = 2048  # larger chunks fall out of a CPU's caches and run slower


@dataclass
class _Answers(Sequence[int]):
    """`target`, then the rest of `places`. Thousands of rows with one query can share `places`, and need no copies."""

    target: int
    places: set[int]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        return [self.target, *self.places - {self.target}][index]


def training_batch(data: common.Cache, step: int, cfg: Config) -> Batch:
    """The global batch. Every rank builds the same one, so they agree on the distinct passages without a word."""
    rows = [Row(data[index]) for _, index in common.global_batch(cfg.seed, step, cfg.global_batch_size, len(data))]
    rng = np.random.default_rng([cfg.seed, step, 1])
    queries = [row.text(0) for row in rows]
    drawn = [_draw(row, cfg.num_negatives, rng) for row in rows]
    passages = dict(text for texts in drawn for text in texts)
    place = {passage: index for index, passage in enumerate(passages)}
    answers: dict[bytes, set[int]] = defaultdict(set)  # the batch's passages that any row gives as a query's positive
    for row, (query, _) in zip(rows, queries, strict=True):
        answers[query].update(place[passage] for passage, _ in map(row.text, row.positives) if passage in place)
    positives: list[Sequence[int]] = []
    for (query, _), texts in zip(queries, drawn, strict=True):
        found = _Answers(place[texts[0][0]], answers[query])
        positives.append(found if len(found) > 32 else found[:])
    return Batch([ids for _, ids in queries], list(passages.values()), positives)


def _draw(row: "Row", most: int, rng: np.random.Generator) -> list[tuple[bytes, np.ndarray]]:
    """One of the row's positives, then up to `most` of its negatives."""
    positive, negatives = row.positives[rng.integers(len(row.positives))], list(row.negatives)
    rng.shuffle(negatives)
    return [row.text(number) for number in (positive, *negatives[:most])]


def make_chunks(batch: Batch, cfg: Config, world: World, pad_id: int) -> list[Chunk]:
    """This rank's texts, longest first, in chunks that fill a token budget: like lengths need little padding."""
    Q, N = len(batch.queries), len(batch.queries) + len(batch.passages)
    texts = [*batch.queries, *batch.passages, batch.queries[0]]  # text N is a filler, for a rank that gets no other
    groups = []
    kinds = (range(Q, N), cfg.chunk_sizes[-1], cfg.d_len), (range(Q), cfg.chunk_sizes[0], cfg.q_len)
    for places, size, longest in kinds:
        budget = (size if size > 0 else 64) * longest  # with no cache, chunks only serve to save padding
        budget = min(budget, CPU_CHUNK_TOKENS) if world.device.type == "cpu" else budget
        mine = sorted(places, key=lambda place: -len(texts[place]))[world.rank :: world.size]
        while mine:
            width = min(longest, (len(texts[mine[0]]) + 7) // 8 * 8)  # few shapes, and aligned ones
            count = max(1, budget // width)
            groups.append((mine[:count], width))
            del mine[:count]
    chunks, send = [], partial(common.to_device, device=world.device)
    for group, width in groups or [([N], cfg.q_len)]:
        lengths = np.array([len(texts[place]) for place in group])
        ids = np.full((len(group), width), pad_id)
        ids[np.arange(width) < lengths[:, None]] = np.concatenate([texts[place] for place in group])
        chunks.append(Chunk(send(group), send(ids), send(lengths), padded=bool(lengths.min() < width)))
    return chunks


def _gradient_buffer(parameters: list[Tensor]) -> Tensor:
    """One flat tensor that holds every parameter's `.grad`, so that one all-reduce sums them all."""
    sizes = [parameter.numel() for parameter in parameters]
    buffer = parameters[0].new_zeros(sum(sizes))
    for parameter, part in zip(parameters, buffer.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    return buffer


# ---------------------------------------------------------------- Files

# The names that sentence-transformers, FlagEmbedding, Tevatron and DPR use. A number may follow: negative_1.
FIELDS = {
    "query": ("query", "anchor", "question"),
    "positive": ("positive", "positives", "pos", "positive_passages", "positive_ctxs"),
    "negative": ("negative", "negatives", "neg", "negative_passages", "hard_negative_ctxs", "hard_negative"),
}
TABLES = (".tsv", ".csv")
# In a first row, these are the sign of a column of ids or scores, or of a header with other names.
NOT_A_TEXT = re.compile(r"[-\d. ]+|(sentence|text|passage|document|answer|context|label|score)_?\w?", re.IGNORECASE)


_LABELS = ("label", "labels", "score", "relevance", "relevant", "is_relevant", "is_duplicate")
_WRONG, _RIGHT = {"0", "-1", "false", "no"}, {"1", "true", "yes", "", "none"}  # as values of those
_AN_ID = re.compile(r"(?=.*[0-9])[A-Za-z0-9_.:/#-]+|none")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
table_cells = common.table_cells
_Texts = tuple[str, list[str], list[str]]  # a row's query, positives and negatives


@lru_cache(maxsize=1000)
def role(name: str) -> str | None:
    stem = re.sub(r"[_ ]?\d+$", "", name[:99].strip().lower()).replace(" ", "_")
    if stem == "hard_negatives":
        return "negative"
    return next((role for role, names in FIELDS.items() if stem in names), None)


class _Columns(common.Columns):
    def __init__(self, entries: Sequence[str]) -> None:
        super().__init__(entries, tuple(FIELDS))
        self.unused = ""  # a column of the current file that gets no role by its name

    def by_name(self, row: Json, named: set[str]) -> dict[str, str]:
        return {name: kind for name in row if (kind := role(name)) and name != self.unused}


def _cell_value(cell: Any) -> Any:
    """A table's cell, or the texts in it where JSON, pandas or numpy has written a list there."""
    if not (isinstance(cell, str) and re.fullmatch(r"""\s*(\[\s*(['"{].*)?\]|\('.*['"],?\))\s*""", cell, re.DOTALL)):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if not re.sub(_QUOTED, "", cell).strip("[](), \n"):  # numpy puts no commas between them
            return [ast.literal_eval(text) for text in re.findall(_QUOTED, cell)]
        return ast.literal_eval(cell.strip())
    return cell


def table_rows(path: Path, encoding: str, found: dict[str, str] | None = None, unused: str = "") -> common.Rows:
    """With no header, the columns are query, positive and an optional negative. `found` gets each column's role."""
    roles: Sequence[str | None] = []
    header: list[str] = []
    for where, cells in table_cells(path, encoding):
        named = [role(cell[:99]) for cell in cells]
        if "query" in named and "positive" in named:  # files that were joined have it more than once
            require(header or not roles, f"{where}: the header must be the first line; remove the lines above it")
            roles, header = named, [cell.strip().lower() for cell in cells]
        elif "".join(cells).strip():
            if not roles:
                clear = len(cells) in (2, 3) and not any(named) and not any(map(NOT_A_TEXT.fullmatch, cells))
                cure = "make the first line a header of query, positive and negative, or name its columns with --fields"
                require(clear and all(cells[:2]), f"{where}: the columns are unclear; {cure}")
                roles = [*FIELDS][: len(cells) if common.suffix(path) == ".csv" else 3]
            spare = "".join(cells[len(roles) :]).strip()
            require(not spare, f"{where}: over {len(roles)} fields; quote the texts that hold the separator")
            row = {}
            for place, (kind, cell) in enumerate(zip(roles, cells, strict=False)):
                name = header[place] if header else f"column {place + 1}, with no header"
                if name != unused:
                    row[f"{kind}_{place}" if kind else name] = cell if kind == "query" else _cell_value(cell)
                if found is not None:
                    found[name] = kind if kind and name != unused else "ignored"
            yield where, row


def row_texts(where: str, row: Json) -> _Texts:
    """A row's query, positives and negatives, in any of the spellings."""
    found: dict[str, list[str]] = {name: [] for name in FIELDS}
    for name, value in sorted(row.items()):
        if (kind := role(name)) and value is not None:
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, dict):  # Tevatron and DPR: {"title": ..., "text": ...}
                    item = f"{item.get('title') or ''} {common.text_field(where, item)}"
                text = common.text_field(where, {name: item}, name)
                found[kind] += [text.strip()] if text.strip() else []
    for kind in ("query", "positive"):
        if not found[kind]:
            cure = f"give it in one of {', '.join(FIELDS[kind])}, or name its column with --fields {kind}=COLUMN"
            common.fail(f"{where}: the {kind} is missing or empty; {cure}")
    require(len(set(found["query"])) == 1, f"{where}: there are several queries; keep one in a row")
    return found["query"][0], found["positive"], found["negative"]


def _column_values(path: Path, encoding: str) -> dict[str, set[str]]:
    """Up to a thousand distinct values of each column, as short texts. A table's first line stands for its header."""
    rows: Iterable[Any] = (row.items() for _, row in common.read_rows(path, encoding))
    if not common.holds_rows(path, encoding):
        lines = (cells for _, cells in table_cells(path, encoding) if any(cells))
        header = [name.strip().lower() for name in next(lines, [])]
        rows = (zip(header, cells, strict=False) for cells in lines)
    values: dict[str, set[str]] = defaultdict(set)
    for name, value in chain.from_iterable(rows):
        if len(values[name]) < 1000:
            values[name].add(str(value)[:300].replace('"', "'").strip().lower().removesuffix(".0"))
    return values


def _refuse_mistakes(path: Path, values: dict[str, set[str]]) -> None:
    """Such files would train with a fine-looking loss."""
    insist = "or name the columns, as in --fields query=COLUMN positive=COLUMN"
    for name, seen in values.items():
        is_verdict = name in _LABELS and seen & _WRONG and seen & _RIGHT and seen <= _WRONG | _RIGHT
        require(not is_verdict, f"{path}: {name!r} marks some pairs as wrong; keep only the right ones, {insist}")
        are_numbers = role(name) == "positive" and re.fullmatch(r"[][', ]*\d[][', \d]*", "".join(seen))
        require(not are_numbers, f"{path}: every positive is an id, not a text; put the texts there, {insist}")


def _holds_ids(value: str) -> bool:
    """Such as D12 or ['12', '15'], by its first words. Some data sets give their hard_negatives so."""
    return all(map(_AN_ID.fullmatch, re.findall("[^][,' ]+", value)[:3]))


def _file_texts(path: Path, cfg: Config, columns: _Columns) -> Iterator[_Texts]:
    """The `row_texts` of a file."""
    values = _column_values(path, cfg.encoding)
    if not cfg.is_resuming and all(entry.role == "negative" for entry in columns.named):
        _refuse_mistakes(path, values)
    hard = "hard negatives" if "hard negatives" in values else "hard_negatives"
    columns.unused = hard if all(map(_holds_ids, values[hard])) else ""
    if common.holds_rows(path, cfg.encoding):
        rows = columns.rows(path, cfg.encoding)
    elif columns.named:
        rows = (
            (where, _with_lists(columns.assign(where, row))) for where, row in common.table_rows(path, cfg.encoding)
        )
    else:
        rows = table_rows(path, cfg.encoding, columns.found, columns.unused)
    return starmap(row_texts, rows)


def _with_lists(row: Json) -> Json:
    return {name: cell if name == "query" else _cell_value(cell) for name, cell in row.items()}


def training_texts(cfg: Config) -> Iterator[_Texts]:
    """The query, positives and negatives of each row of --train_data, or without that of --valid_data."""
    columns, flag_name = _Columns(cfg.fields), "--train_data" if cfg.train_data else "--valid_data"
    for path in common.data_files(cfg.train_data or cfg.valid_data, flag_name, TABLES, ()):
        yield from _file_texts(path, cfg, columns)
    columns.require_found()


class Row:
    """A row of the data, read from its int32 array in the cache. `_pack_row` writes that array:

        number of positives | number of texts | where each text starts, and the last ends | the texts

    Text 0 is the query; `positives` and `negatives` number the others. A text is its identity, then its token ids.
    """

    def __init__(self, array: np.ndarray) -> None:
        positive_count, text_count = array[:2].tolist()
        self.array, self.bounds = array, array[2:]
        self.positives = range(1, 1 + positive_count)
        self.negatives = range(1 + positive_count, text_count)

    def text(self, number: int) -> tuple[bytes, np.ndarray]:
        """Its identity and its token ids."""
        text = self.array[self.bounds[number] : self.bounds[number + 1]]
        identity, ids = text[:_IDENTITY_WORDS], text[_IDENTITY_WORDS:]
        return identity.tobytes(), ids


_IDENTITY_WORDS = 2  # of a text's hash. Texts that are equal only after truncation stay distinct


def _pack_row(positive_count: int, texts: list[np.ndarray]) -> np.ndarray:
    first_text = 2 + len(texts) + 1  # after the counts and the bounds
    bounds = np.cumsum([first_text, *map(len, texts)])
    return np.concatenate([[positive_count, len(texts)], bounds, *texts])


def _token_ids(tokenizer: Any, texts: Iterable[str], prefix: str, length: int) -> Iterator[tuple[list[int], bool]]:
    """Each text's ids, and whether it was truncated."""
    most = max(100_000, 100 * length)  # characters; a tokenizer would work through all of a text, and then truncate
    kept = slice(-most, None) if tokenizer.truncation_side == "left" else slice(most)
    for group in common.text_batches((prefix + text)[kept] for text in texts):
        encoded = tokenizer(group, truncation=True, max_length=length)
        for number, ids in enumerate(encoded["input_ids"]):
            is_cut = len(ids) == length and (not tokenizer.is_fast or bool(encoded[number].overflowing))
            common.require_embedded(tokenizer, ids)
            yield ids or [tokenizer.pad_token_id], is_cut  # an embedding needs a token


def encode_rows(
    files: list[Path], tokenizer: Any, cfg: Config, counts: Counter[str] | None = None, columns: Any = None
) -> Iterator[np.ndarray]:
    """The array of each `Row`. `counts` gets the texts of each kind, those truncated, and the unknown tokens."""
    tokenizer = copy.deepcopy(tokenizer)  # truncating leaves its mark on a tokenizer
    tally = Counter[str]() if counts is None else counts
    columns = columns or _Columns(cfg.fields)
    unknown: Any = None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id

    def encode(texts: list[str], kind: str, prefix: str, length: int) -> Iterator[np.ndarray]:
        for text, (ids, is_cut) in zip(texts, _token_ids(tokenizer, texts, prefix, length), strict=True):
            tally.update({kind: 1, f"cut {kind}": int(is_cut), "tokens": len(ids), "unknown": ids.count(unknown)})
            identity = np.frombuffer(hashlib.sha256(text.encode()).digest(), np.int32, _IDENTITY_WORDS)
            yield np.concatenate([identity, ids])

    for rows in common.text_batches(row for file in files for row in _file_texts(file, cfg, columns)):
        queries = encode([query for query, _, _ in rows], "queries", cfg.query_prefix, cfg.q_len)
        texts = [text for _, positives, negatives in rows for text in positives + negatives]
        passages = encode(texts, "passages", cfg.document_prefix, cfg.d_len)
        for _, positives, negatives in rows:
            yield _pack_row(len(positives), [next(queries), *islice(passages, len(positives + negatives))])


def load_data(paths: list[str], flag_name: str, tokenizer: Any, cfg: Config) -> common.Cache:
    files = common.data_files(paths, flag_name, TABLES, (), cfg.valid_data, by_split=not cfg.is_format_1)
    key = ("pairs", common.tokenizer_key(tokenizer), cfg.q_len, cfg.d_len, cfg.query_prefix, cfg.document_prefix)
    counts, columns = Counter[str](), _Columns(cfg.fields)
    rows = encode_rows(files, tokenizer, cfg, counts, columns)
    data = common.Cache(cfg, files, (key, tokenizer.truncation_side), np.int32, rows, counts, columns)
    require(len(data), f"{flag_name}: {files[0]} holds no rows")
    counts, first = data.counts, Row(data[0])  # an earlier run may have done the counting
    cut = " and ".join(f"{counts[f'cut {kind}'] / counts[kind]:.1%} of {kind}" for kind in ("queries", "passages"))
    unknown = counts["unknown"] / max(1, counts["tokens"])
    facts = f"{len(data):,} rows with {counts['passages']:,} passages; {cut} truncated; {unknown:.2%} unknown tokens"
    shown = {"query": [0], "positive": first.positives, "negative": first.negatives}
    example = [f"{kind} {tokenizer.decode(first.text(at[0])[1][:32])!r}" for kind, at in shown.items() if at]
    data.report(flag_name, facts, ", ".join(example))
    data.keep(cfg.max_valid_samples if flag_name == "--valid_data" else 0)
    return data


def sample_pairs() -> Iterator[dict[str, str]]:
    """A docstring's summary, and its function without the docstring."""
    for node in common.stdlib_definitions():
        summary = " ".join((ast.get_docstring(node) or "").split("\n\n")[0].split())
        if isinstance(node, ast.FunctionDef) and node.body[1:]:
            node.body = node.body[1:]
            yield {"query": summary, "positive": ast.unparse(node)}


def _load_splits(cfg: Config, tokenizer: Any) -> tuple[Any, common.Cache | None]:
    common.use_sample(cfg, "docstrings and their functions", sample_pairs())
    train = None if cfg.only_exports else load_data(cfg.train_data, "--train_data", tokenizer, cfg)
    valid = load_data(cfg.valid_data, "--valid_data", tokenizer, cfg) if cfg.valid_data else None
    return train, valid


# ---------------------------------------------------------------- The model


_POOLINGS = {"mean": "mean_tokens", "cls": "cls_token", "last": "lasttoken"}  # as sentence-transformers' files say it
_ENCODER_FILE, _MODEL_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"
# The settings of its modules that we follow, or that do not change a vector. Any other is refused.
_KNOWN_SETTINGS = {
    *("max_seq_length", "query_length", "document_length", "do_lower_case", "unpad_inputs", "modality_config"),
    *("in_features", "out_features", "bias", "activation_function"),
}
_USUAL_VALUES = ("feature-extraction", "token_embeddings", "sentence_embedding")
_LATER_MODULES = "then Pooling, any Dense layers and an optional Normalize"


class _Source(NamedTuple):
    """What sentence-transformers keeps beside an encoder. An export writes the same files again."""

    modules: list[Json]  # modules.json
    files: dict[str, Json]  # the other JSON files, by path
    is_plain: bool = False  # the model has none of this, and gets the usual

    def paths(self, kind: str) -> list[str]:
        return [module["path"] for module in self.modules if module["type"].rpartition(".")[2] == kind]

    @property
    def pooling_file(self) -> str:
        return f"{self.paths('Pooling')[0]}/config.json"

    @property
    def pooling(self) -> str:
        """Our name for it, or else theirs. Old files have a switch for each mode, and new ones a name or a list."""
        settings = self.files[self.pooling_file]
        modes = [name.removeprefix("pooling_mode_") for name in settings if "_mode_" in name and settings[name]]
        modes = settings.get("pooling_mode", modes or "mean")
        ours = {theirs: name for name, theirs in _POOLINGS.items()}
        return " + ".join(ours.get(mode, mode) for mode in ([modes] if isinstance(modes, str) else modes))

    def prompt(self, kind: str) -> str:
        prompts, default = (self.files[_MODEL_FILE].get(name) for name in ("prompts", "default_prompt_name"))
        prompts = prompts or {}
        names = ("query",) if kind == "query" else ("document", "passage", "corpus")
        if any(prompts.get(name) for name in ("query", "document", "passage", "corpus")):
            default = None  # the sides have prompts of their own
        return next((prompts[name] for name in (*names, default) if prompts.get(name)), "")


def _model_file(model: str, name: str) -> str | None:
    with suppress(OSError):
        return cached_file(model, name)
    return None


@lru_cache
def _read_source(model: str, as_plain: bool) -> _Source:
    def read(name: str) -> Any:
        with common.or_fail(ValueError, f"--model_name_or_path {model}: {name} is damaged", "copy it again"):
            path = _model_file(model, name)
            return json.loads(Path(path).read_bytes()) if path else {}

    modules = None if as_plain else read("modules.json")
    if not modules:
        kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
        modules = [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(kinds.items())
        ]
        return _Source(modules, {_ENCODER_FILE: {}, _MODEL_FILE: {}, "1_Pooling/config.json": {}}, is_plain=True)
    problem = f"--model_name_or_path {model} has what this trainer cannot keep"
    with common.or_fail((KeyError, TypeError), f"--model_name_or_path {model}: modules.json is damaged"):
        kinds_found = " ".join(re.sub(r"^sentence_transformers\..*\.", "", module["type"]) for module in modules)
        has_usual_paths = not modules[0]["path"] and all(re.fullmatch(r"\w+", module["path"]) for module in modules[1:])
    known = has_usual_paths and re.fullmatch("Transformer Pooling( Dense)*( Normalize)?", kinds_found)
    require(known, f"{problem}: the modules {kinds_found}; it takes Transformer, in the top folder, {_LATER_MODULES}")
    names = [_ENCODER_FILE, _MODEL_FILE, *(f"{module['path']}/config.json" for module in modules[1:])]
    source = _Source(modules, {name: read(name) for name in names})
    for kind in ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"):  # that file's oldest names
        source.files[_ENCODER_FILE] = source.files[_ENCODER_FILE] or read(f"sentence_{kind}_config.json")
    require(source.files[source.pooling_file], f"--model_name_or_path {model} lacks {source.pooling_file}")
    for name in set(names) - {_MODEL_FILE, source.pooling_file}:
        for key, value in source.files[name].items():
            require(key in _KNOWN_SETTINGS or not value or value in _USUAL_VALUES, f"{problem}: {key} in {name}")
    inputs = list(source.files[_ENCODER_FILE].get("modality_config", ["text"]))
    require(inputs == ["text"], f"{problem}: inputs of the kinds {inputs}, where it takes plain text")
    return source


def source_of(cfg: Config) -> _Source:
    """The first release read every model as a plain one, and its runs stay so."""
    return _read_source(cfg.model_name_or_path, as_plain=cfg.is_format_1)


def _auto_class(config: Any) -> Any:
    """Of a T5 only the encoder is wanted, and one that was saved alone no longer says that it had a decoder."""
    is_encoder = any(name.endswith("EncoderModel") for name in config.architectures or ())
    return AutoModelForTextEncoding if config.is_encoder_decoder or is_encoder else AutoModel


def _positions(cfg: Config, config: Any) -> float:
    """The most tokens that the model can take. RoBERTa and its kin number their positions from the pad id + 1."""
    with common.loading(cfg), torch.device("meta"):
        skeleton = _auto_class(config).from_config(copy.deepcopy(config))
    for name, table in skeleton.named_modules():
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            return table.num_embeddings - table.padding_idx - 1
    positions = getattr(config, "max_position_embeddings", -1)
    return positions if positions > 0 else math.inf


def _stated_length(cfg: Config, config: Any, tokenizer: Any) -> float:
    """Where the source truncates."""
    stated = source_of(cfg).files[_ENCODER_FILE].get("max_seq_length") or tokenizer.model_max_length
    return min(stated, _positions(cfg, config))


def adopt_model(cfg: Config, full_length: bool = False) -> tuple[Any, Any]:
    """The config and the tokenizer. What the model says of itself becomes the default of a new run's flags.

    Its length only lowers the default lengths. With `full_length` it replaces them, up to 8,192, or 512 if it has none.
    """
    source, config = source_of(cfg), common.load_config(cfg)
    tokenizer = common.load_tokenizer(cfg, config)
    stated, encoder = _stated_length(cfg, config, tokenizer), source.files[_ENCODER_FILE]
    q_len, d_len = cfg.q_len, cfg.d_len
    if full_length:
        q_len = d_len = 8192 if stated < 2**24 else 512
    defaults = {
        "pooling": source.pooling,
        "query_prefix": source.prompt("query"),
        "document_prefix": source.prompt("document"),
        "q_len": min(q_len, encoder.get("query_length") or stated),
        "d_len": min(d_len, encoder.get("document_length") or stated),
    }
    for name, value in defaults.items():
        if name not in cfg.given and not cfg.is_resuming:
            setattr(cfg, name, value)
    problem = f"--model_name_or_path {cfg.model_name_or_path} pools"
    require(cfg.pooling in _POOLINGS, f"{problem} by {cfg.pooling}, which this trainer lacks; choose with --pooling")
    skips_prompt = not source.files[source.pooling_file].get("include_prompt", True)
    if skips_prompt and (cfg.query_prefix or cfg.document_prefix) and not cfg.is_resuming:
        require("pooling" in cfg.given, f"{problem} without the prompt (include_prompt); --pooling takes all tokens")
    kinds = ", ".join(module["type"].rpartition(".")[2] for module in source.modules)
    settings = common.describe({name: getattr(cfg, name) for name in defaults})
    say(f"{cfg.model_name_or_path} runs as {kinds}; {settings}")
    return config, _fit_tokenizer(tokenizer, cfg, config)


def _end_every_text(tokenizer: Any) -> None:
    """Else a decoder's last state would be that of whatever word a text ends in, or was truncated at."""
    ids = tokenizer("a")["input_ids"]
    is_open = ids[-1] == tokenizer("a", add_special_tokens=False)["input_ids"][-1]
    if tokenizer.is_fast and tokenizer.eos_token and is_open:
        if tokenizer.num_special_tokens_to_add():  # the next lines rebuild its template, so name what begins a text
            tokenizer.bos_token = tokenizer.bos_token or tokenizer.convert_ids_to_tokens(ids[0])
        tokenizer.add_bos_token = ids[0] == tokenizer.bos_token_id
        tokenizer.add_eos_token = True
        is_right = tokenizer("a")["input_ids"] == [*ids, tokenizer.eos_token_id]
        require(is_right, "--pooling last: this tokenizer's template cannot be extended; make it end in its eos_token")
        del tokenizer.source_files  # an export has to save this one
        say(f"notice: for --pooling last, {tokenizer.eos_token} now ends every text, in the export too")


def load_tokenizer(cfg: Config, config: Any) -> Any:
    return _fit_tokenizer(common.load_tokenizer(cfg, config), cfg, config)


def _fit_tokenizer(tokenizer: Any, cfg: Config, config: Any) -> Any:
    """Set it up for this run's source and pooling, and check the lengths."""
    tokenizer.padding_side = "right"  # as in training: padding on the left would move the first token
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if source_of(cfg).files[_ENCODER_FILE].get("do_lower_case"):
        require(tokenizer.is_fast, f"{cfg.model_name_or_path}: do_lower_case needs a tokenizer.json; convert it")
        backend = tokenizer.backend_tokenizer
        others = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
    if cfg.pooling == "last" and source_of(cfg).is_plain and not cfg.is_format_1:
        _end_every_text(tokenizer)
    least, most = tokenizer.num_special_tokens_to_add() + 1, _positions(cfg, config)
    for name, length in (("q_len", cfg.q_len), ("d_len", cfg.d_len)):
        require(least <= length <= most, f"--{name} must be from {least} to {most} for this model, not {length}")
    return tokenizer


def _dense_layer(cfg: Config, path: str, width: int) -> nn.Sequential:
    """A Dense module of sentence-transformers, with its weights under their own names."""
    settings, layer = source_of(cfg).files[f"{path}/config.json"], nn.Sequential()
    activation = settings.get("activation_function", "torch.nn.Tanh")
    require(activation.startswith("torch.nn."), f"{cfg.model_name_or_path}: {path} needs the code of {activation}")
    with common.loading(cfg):
        layer.add_module("linear", nn.Linear(width, settings["out_features"], settings.get("bias", True)))
        layer.add_module("activation", getattr(nn, activation.rpartition(".")[2])())
        if not cfg.from_scratch:
            file = _model_file(cfg.model_name_or_path, f"{path}/model.safetensors")
            layer.load_state_dict(
                load_state_dict(file or cached_file(cfg.model_name_or_path, f"{path}/pytorch_model.bin"))
            )
    return layer


def _add_adapters(model: Any, rank: int) -> None:
    """Freeze the model, and give each linear layer a LoRA adapter in fp32, whose output is doubled."""
    import peft

    kinds = {name: type(module) for name, module in model.named_modules() if not name.startswith("pooler.")}
    layers = [name for name, kind in kinds.items() if issubclass(kind, nn.Linear | Conv1D)]
    settings = {"r": rank, "lora_alpha": 2 * rank, "fan_in_fan_out": Conv1D in kinds.values()}
    config = peft.LoraConfig(target_modules=layers, base_model_name_or_path=model.name_or_path, **settings)
    peft.inject_adapter_in_model(config, model)
    for module in model.modules():
        module.cast_input_dtype_enabled = False  # or peft copies each input to fp32, for autocast to copy it back
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def _adapters(model: Any) -> nn.Module:
    """What a LoRA run's checkpoints hold. The frozen weights stay in the source."""
    return nn.ParameterDict({name.replace(".", "/"): p for name, p in model.named_parameters() if p.requires_grad})


def _save_adapter(model: Any, folder: Path) -> None:
    """As `peft.PeftModel.from_pretrained` takes it."""
    model.peft_config["default"].save_pretrained(folder)
    adapters = {
        name.replace(".default", ""): p for name, p in model.named_parameters("base_model.model") if "lora_" in name
    }
    safetensors.torch.save_file(adapters, folder / "adapter_model.safetensors")


@torch.no_grad()
def _merged(model: Any, cfg: Config) -> Any:
    """A fresh fp32 copy of the source with the adapters added. Merging into `model` would alter training."""
    config = common.load_config(cfg)
    merged = common.load_model(cfg, _auto_class(config), config)
    for name, layer in model.named_modules():
        if hasattr(layer, "lora_A"):
            weight, frozen = merged.get_submodule(name).weight, layer.base_layer.weight.cpu()
            problem = f"{cfg.model_name_or_path} has changed during the run, and the adapters belong to what it was"
            require(weight.to(frozen.dtype).equal(frozen), f"{problem}; restore it, then --resume")
            weight += layer.get_delta_weight("default").cpu()
    return merged


def build_model(cfg: Config, config: Any, world: World) -> Any:
    common.pick_attention(cfg, config, world, None)
    config.use_cache = False
    model = common.load_model(cfg, _auto_class(config), config, world.dtype if cfg.lora_rank else torch.float32)
    if getattr(model, "pooler", None) is not None:
        model.pooler.requires_grad_(False)  # BERT's; no vector of ours comes from it
    if cfg.lora_rank:
        _add_adapters(model, cfg.lora_rank)
    for name, module in model.named_modules():
        # In BERT's family, autocast would keep a copy of attention's input for each of query, key and value.
        if name.endswith("attention.self") and world.dtype != torch.float32:
            module.register_forward_pre_hook(lambda _, inputs: inputs and (inputs[0].to(world.dtype), *inputs[1:]))
    layers, width = nn.Sequential(), config.hidden_size
    for path in source_of(cfg).paths("Dense"):
        layers.append(_dense_layer(cfg, path, width))
        width = layers[-1].linear.out_features  # type: ignore[union-attr]
    if layers:
        model.dense_layers = layers
    with common.trial(cfg, model.to(world.device)):
        length = min(max(cfg.q_len, cfg.d_len), 8192)  # longer would be slow, and `_positions` has checked the limit
        ids = torch.full((1, length), config.vocab_size - 1, device=world.device)
        chunk = Chunk(ids[0, :1], ids, torch.tensor([length], device=world.device))
        first = embed(model, "cls", world.dtype, chunk)
        ids[0, 1:] = 0  # a causal model's first state does not depend on these
        model.sees_ahead = bool((embed(model, "cls", world.dtype, chunk) != first).any())
    width = first.shape[1]
    require(max(cfg.matryoshka_dims, default=0) <= width, f"--matryoshka_dims must be at most the model's {width}")
    cfg.matryoshka_dims = sorted(set(cfg.matryoshka_dims) - {width})  # the whole vector is always trained
    if cfg.pooling == "cls" and not model.sees_ahead:
        say("notice: a decoder's first token sees none of the text after it; --pooling last suits it")
    # A chunk adds to its own tokens' rows alone. Filling a multilingual table for each would take 40% of a CPU's step.
    model.get_input_embeddings().sparse = world.device.type == "cpu"
    return model


# ---------------------------------------------------------------- Evaluation and export


def evaluation_batch(data: common.Cache) -> Batch:
    """Each distinct query with all of its positives, and every distinct passage, the negatives too."""
    queries: dict[bytes, np.ndarray] = {}
    passages: dict[bytes, np.ndarray] = {}
    answers: dict[bytes, set[bytes]] = defaultdict(set)
    for row in (Row(data[index]) for index in range(len(data))):
        query, ids = row.text(0)
        queries[query] = ids
        passages.update(map(row.text, [*row.positives, *row.negatives]))
        answers[query].update(row.text(number)[0] for number in row.positives)
    place = {passage: index for index, passage in enumerate(passages)}
    positives = [sorted(place[passage] for passage in answers[query]) for query in queries]
    return Batch(list(queries.values()), list(passages.values()), positives)


def query_scores(scores: np.ndarray, positives: list[int]) -> list[float]:
    """Loss, recall@1, recall@10, MRR@10 and nDCG@10 of one query's scores (P,). A positive loses every tie."""
    right, wrong = -np.sort(-scores[positives]), np.delete(scores, positives)
    ranks = np.array([place + np.sum(~(wrong < score)) for place, score in enumerate(right[:10], 1)])
    gain, ideal = 1 / np.log2(1 + ranks[ranks <= 10]), 1 / np.log2(2 + np.arange(len(ranks)))
    loss = np.mean(np.logaddexp(right, torch.from_numpy(wrong).logsumexp(0).item()) - right)
    recall_1, recall_10 = np.sum(ranks <= 1) / len(right), len(gain) / len(right)
    return [loss, recall_1, recall_10, (ranks[0] <= 10) / ranks[0], gain.sum() / ideal.sum()]


@torch.no_grad()
def evaluate(model: Any, data: common.Cache, cfg: Config, world: World) -> dict[str, float]:
    batch = evaluation_batch(data)
    chunks = make_chunks(batch, cfg, world, model.config.pad_token_id or 0)
    model.eval()
    embeddings = torch.cat([embed(model, cfg.pooling, world.dtype, chunk) for chunk in chunks])
    model.train()
    Q, N = len(batch.queries), len(batch.queries) + len(batch.passages)
    table = share(embeddings, torch.cat([chunk.places for chunk in chunks]), N)
    scores = _mean_scores(table[:Q], table[Q:N], batch.positives, cfg, world)
    for width in cfg.matryoshka_dims:
        units = F.normalize(table[:, :width], dim=1)
        scores[f"ndcg@10_dim{width}"] = _mean_scores(units[:Q], units[Q:N], batch.positives, cfg, world)["ndcg@10"]
    return scores


def _mean_scores(
    queries: Tensor, passages: Tensor, positives: list[Any], cfg: Config, world: World
) -> dict[str, float]:
    sums = np.zeros(5)
    for tile in common.batched(range(world.rank, len(queries), world.size), 256):
        scores = (queries[tile] @ passages.T / cfg.temperature).cpu().numpy()
        for query, row in zip(tile, scores, strict=True):
            sums += query_scores(row, positives[query])
    totals = common.to_device(sums / len(queries), world.device)
    dist.all_reduce(totals)
    return dict(zip(("valid_loss", "recall@1", "recall@10", "mrr@10", "ndcg@10"), totals.tolist(), strict=True))


@torch.no_grad()
def embed_texts(
    model: Any, tokenizer: Any, texts: list[str], kind: str, cfg: Config, world: World, normalize: bool = True
) -> Tensor:
    """Vectors (len(texts), D) of the `kind` "query" or "document", computed on this rank alone."""
    prefix, length = (cfg.query_prefix, cfg.q_len) if kind == "query" else (cfg.document_prefix, cfg.d_len)
    ids = [np.array(ids) for ids, _ in _token_ids(tokenizer, texts, prefix, length)]
    as_queries = replace(cfg, q_len=length, chunk_sizes=[cfg.chunk_sizes[0 if kind == "query" else -1]])
    chunks = make_chunks(Batch(ids, [], []), as_queries, world._replace(rank=0, size=1), model.config.pad_token_id or 0)
    vectors = torch.cat([embed(model, cfg.pooling, world.dtype, chunk, normalize) for chunk in chunks])
    return vectors[torch.cat([chunk.places for chunk in chunks]).argsort()]


def _export_lengths(encoder: Json, stated: float, cfg: Config) -> None:
    """The export truncates no earlier than the source or the run did."""
    if cfg.is_format_1:
        encoder["max_seq_length"] = cfg.d_len
    elif stated < 2**24:  # else the source never truncates
        encoder["max_seq_length"] = max(stated, cfg.q_len, cfg.d_len)
    for name, length in (("query_length", cfg.q_len), ("document_length", cfg.d_len)):
        if encoder.get(name):
            encoder[name] = max(encoder[name], length)


def _export_prompts(about: Json, cfg: Config) -> None:
    """The export states both prompts as they were trained, under each name that the source has for them."""
    prompts = about.get("prompts") or {}
    for_documents = dict.fromkeys(["document", *prompts.keys() & {"passage", "corpus"}], cfg.document_prefix)
    about["prompts"] = prompts | {"query": cfg.query_prefix} | for_documents
    if not (cfg.query_prefix or cfg.document_prefix):
        about.pop("default_prompt_name", None)  # it would stand in for them


def _export_pooling(pooling: Json, width: int, cfg: Config) -> Json:
    """The source's own settings, where those describe this run."""
    skips_prompt = not pooling.get("include_prompt", True) and (cfg.query_prefix or cfg.document_prefix)
    stated_width = pooling.get("word_embedding_dimension", pooling.get("embedding_dimension"))
    if cfg.pooling == source_of(cfg).pooling and stated_width == width and not skips_prompt:
        return pooling
    switches = {f"pooling_mode_{mode}": name == cfg.pooling for name, mode in _POOLINGS.items()}
    return {"word_embedding_dimension": width, **switches}


def _export_files(model: Any, tokenizer: Any, cfg: Config, folder: Path) -> None:
    """Write the source's files for sentence-transformers, changed only where this run differs from them."""
    source = source_of(cfg)
    files: Json = copy.deepcopy(source.files) | {"modules.json": source.modules}
    _export_lengths(files[_ENCODER_FILE], _stated_length(cfg, model.config, tokenizer), cfg)
    _export_prompts(files[_MODEL_FILE], cfg)
    files[source.pooling_file] = _export_pooling(files[source.pooling_file], model.config.hidden_size, cfg)
    if (cfg.max_steps or cfg.is_resuming) and not source.paths("Normalize"):
        files[_MODEL_FILE]["similarity_fn_name"] = "cosine"  # training has given the vectors' lengths no meaning
    for module in source.modules:
        (folder / module["path"]).mkdir(exist_ok=True)
    for path, layer in zip(source.paths("Dense"), getattr(model, "dense_layers", ()), strict=True):
        files[f"{path}/config.json"]["in_features"] = layer.linear.in_features
        safetensors.torch.save_file(layer.state_dict(), folder / path / "model.safetensors")
    for path in filter(files.get, files):
        (folder / path).write_text(json.dumps(files[path], indent=2))


@common.on_rank_zero
def export(model: Any, tokenizer: Any, cfg: Config, name: str) -> None:
    """A Hugging Face folder, with the small files that tell sentence-transformers how to pool and normalise."""
    encoder = _merged(model, cfg) if cfg.lora_rank else model
    weights = {key: weight for key, weight in encoder.state_dict().items() if not key.startswith("dense_layers.")}
    with common.whole_folder(Path(cfg.output_dir, name)) as folder:
        common.save_model(encoder, tokenizer, cfg, folder, weights)
        changes = {"padding_side": "right", "pad_token": tokenizer.pad_token}
        if getattr(tokenizer, "add_eos_token", False):  # transformers 4 goes by these two, and 5 leaves them out
            changes |= {"add_bos_token": tokenizer.add_bos_token, "add_eos_token": True}
        common.update_json(folder / "tokenizer_config.json", changes)
        _export_files(model, tokenizer, cfg, folder)
        if cfg.lora_rank:
            _save_adapter(model, folder / "adapter")  # at the top, it would be loaded on top of the merged weights


# ---------------------------------------------------------------- Flags and start-up


def _check_flags(cfg: Config) -> None:
    require(min(cfg.matryoshka_dims, default=1) > 0, "--matryoshka_dims must be at least 1")
    require(not (cfg.lora_rank and cfg.from_scratch), "--lora_rank needs trained weights; leave out --from_scratch")
    require(not cfg.lora_rank or importlib.util.find_spec("peft"), "--lora_rank needs `pip install peft`")
    sizes = cfg.chunk_sizes
    valid = len(sizes) <= 2 and (min(sizes) > 0 or set(sizes) == {-1})
    require(valid, "--chunk_sizes takes one positive number, two (query and document), or -1 for no cache")


def _open_run(cfg: Config, world: World, train: Any, valid: common.Cache | None) -> common.Checkpoints:
    """Settle the global batch and the steps, take the output folder, and say what will happen."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # it stalls to make a plan for each new shape
    is_given = cfg.global_batch_size > 0 and "global_batch_size" in cfg.given
    if not cfg.global_batch_size or ("batch_size" in cfg.given and not is_given):  # else a resume has recalled it
        cfg.global_batch_size = cfg.batch_size * world.size
    rows, has_steps = len(train or ()), "max_steps" in cfg.given
    if cfg.max_epochs is not None and not has_steps:
        cfg.max_steps = math.ceil(cfg.max_epochs * rows / cfg.global_batch_size)
    fixed = ("pooling", "q_len", "d_len", "query_prefix", "document_prefix", "lora_rank")
    checkpoints = common.Checkpoints(cfg, world, fixed, valid and valid.digest, train_data=train and train.digest)
    common.announce(cfg, world, cfg.max_steps, rows, "rows", {"batch_size": is_given, "max_epochs": has_steps})
    say("training and validation score by the cosine of whole vectors, whatever similarity the model names")
    return checkpoints


if __name__ == "__main__":
    main()
