"""Train a text retriever with a contrastive batch far larger than memory allows.

A contrastive loss ties every example of a batch to every other, so gradient accumulation cannot split it. A gradient
cache can: embed the batch in chunks and keep no graph; take the loss's gradient with respect to the embeddings, which
is small; then run each chunk again with a graph and push its part of that gradient through the encoder. The result is
the gradient of the full batch, in the memory of one chunk, for one more forward pass.
Gao, Zhang, Han and Callan, 2021: https://arxiv.org/abs/2101.06983

    python grad_cache.py --model_name_or_path sentence-transformers/all-MiniLM-L6-v2 --global_batch_size 32 \\
        --max_steps 20
        # on the built-in sample, ndcg@10 rises from about 0.77 to 0.83
    torchrun --nproc_per_node=4 grad_cache.py --train_data pairs.jsonl --batch_size 4096 --chunk_sizes 256

Shapes: Q queries, P passages, N texts (queries, then passages), C texts of a chunk, T tokens, D embedding width.
"""

import ast
import copy
import hashlib
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from tokenizers import normalizers
from torch import Tensor, nn

import common
from common import Amount, Count, Json, Size, World, flag, require, say, to_device
from trainer_io import cache, disk, fields, kernels, models, sample, splits, stored_flags
from trainer_io.checkpoints import Checkpoints
from trainer_io.exports import Exports, Metric
from trainer_io.fields import Columns
from trainer_io.log import Log, describe


@dataclass
class Config(common.Flags):
    model_name_or_path: str = flag("bert-base-uncased", "Hugging Face encoder or decoder, by name or folder")
    output_dir: str = flag("out/grad_cache", "where the run's files go")
    max_epochs: Amount | None = flag(None, "length of the run; by default 3 epochs, and at most 10,000 steps")
    lr: float = flag(5e-5, "peak learning rate; it falls on a cosine to a tenth")
    batch_size: Size = flag(256, "queries in a step, in each process")
    global_batch_size: int = flag(None, "queries in a step, over all processes; replaces --batch_size")
    chunk_sizes: list[int] = flag([32], "full-length texts in a chunk (32), or queries and documents; -1 is no cache")
    q_len: Size = flag(None, "most tokens of a query; by default 128, or the model's limit if that is lower")
    d_len: Size = flag(None, "most tokens of a document; by default 256, or the model's limit if that is lower")
    num_negatives: Count = flag(1, "most hard negatives drawn from a row in a step")
    pooling: Literal["mean", "cls", "last"] = flag(
        None, "how states become one vector; by default the model's, or mean"
    )
    temperature: Annotated[float, 1e-6, math.inf] = flag(0.05, "cosine similarities are divided by this")
    query_prefix: str = flag(None, "text put before every query, such as 'query: '; by default the model's prompt")
    document_prefix: str = flag(None, "the same for every document")
    plain_encoder: bool = flag(False, "ignore sentence-transformers' modules, and append no token for --pooling last")
    matryoshka_dims: list[int] = flag([], "also train these prefixes of the embedding, so that it can be cut short")
    lora_rank: Annotated[int, 0, 4097] = flag(0, "freeze the encoder and train adapters of this rank; needs peft")

    NOT_RESTORED = (*common.Flags.NOT_RESTORED, "batch_size")  # a resume keeps the global batch, on any number of ranks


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
        loss, cached = loss_and_gradient(torch.cat(embeddings))
        gradients = cached.split([len(part) for part in embeddings])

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


# ---------------------------------------------------------------- The loss of a batch

TILE_QUERIES = 256  # of the (Q, P) scores, only this many rows exist at a time


def contrastive_loss(scores: Tensor, targets: Tensor) -> Tensor:
    """InfoNCE, from scores (Q, P) to the loss of each query (Q,). To change the loss, edit this: every path calls it.

    A score is a cosine over the temperature. It is -inf where a passage answers the query and is not its target.
    """
    return F.cross_entropy(scores, targets, reduction="none")


class Batch(NamedTuple):
    queries: list[np.ndarray]  # token ids
    passages: list[np.ndarray]  # token ids of the distinct passages
    positives: list[set[int]]  # for each query, the passages that answer it
    targets: list[int]  # for each query, the one of those that this step trains on


class Chunk(NamedTuple):
    indices: Tensor  # (C,), of its texts among all N
    ids: Tensor  # (C, T), padded on the right
    lengths: Tensor  # (C,)
    padded: bool = True  # if not, attention needs no mask


def embed(model: Any, pooling: str, dtype: torch.dtype, chunk: Chunk) -> Tensor:
    """The states (C, T, D), pooled to vectors (C, D). `build_model` gives the model `sees_ahead` and `dense_layers`."""
    (C, T), device = chunk.ids.shape, chunk.ids.device
    mask = torch.arange(T, device=device) < chunk.lengths[:, None]  # (C, T)
    # A causal model never sees the padding on its right, and a mask would bar it from flash attention.
    attention_mask = mask.long() if chunk.padded and model.sees_ahead else None
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        states = model(chunk.ids, attention_mask=attention_mask).last_hidden_state
    states = states.to(torch.promote_types(states.dtype, torch.float32))  # in half precision, scores would tie
    if pooling == "mean":
        pooled = (states * mask[..., None]).sum(dim=1) / chunk.lengths[:, None]
    elif pooling == "cls":
        pooled = states[:, 0]
    else:
        pooled = states[torch.arange(C, device=device), chunk.lengths - 1]
    return model.dense_layers(pooled)  # most models have none


def gather(embeddings: Tensor, indices: Tensor, batch: Batch) -> Tensor:
    """The embeddings of all ranks in one table (N + 1, D). A rank that has no text puts a dummy in row N."""
    table = embeddings.new_zeros(len(batch.queries) + len(batch.passages) + 1, embeddings.shape[1])
    table[indices] = embeddings
    dist.all_reduce(table)  # each row is zero on all ranks but one, so the sum is a gather of unequal parts
    return table


def tiled_loss(table: Tensor, batch: Batch, cfg: Config, world: World) -> tuple[Tensor, Tensor]:
    """The mean loss of the global batch, and its gradient for `table`. Each rank scores its part of the queries."""
    Q, widths = len(batch.queries), {table.shape[1], *cfg.matryoshka_dims}
    loss = table.new_zeros(())
    table.requires_grad_()
    table.grad = gradient = torch.zeros_like(table)  # each tile's backward() adds to it
    for tile in common.batched(range(world.rank, Q, world.size), TILE_QUERIES):
        others = [(row, p) for row, q in enumerate(tile) for p in batch.positives[q] if p != batch.targets[q]]
        rows, columns = to_device(np.array(others, int).reshape(-1, 2), world.device).T
        queries = to_device(tile, world.device)
        targets = to_device([batch.targets[q] for q in tile], world.device)
        for width in widths:
            units = F.normalize(table[:, :width])
            scores = (units[queries] / cfg.temperature) @ units[Q:-1].T  # (tile, P), less the dummy
            scores[rows, columns] = scores.new_full((), -math.inf)  # a query's other positives are no negatives
            part = contrastive_loss(scores, targets).sum() / (Q * len(widths))
            part.backward()
            loss += part.detach()
    dist.all_reduce(loss)
    dist.all_reduce(gradient)  # a passage gets gradient from the queries of every rank
    return loss, gradient


def batch_backward(model: Any, batch: Batch, chunks: list[Chunk], cfg: Config, world: World, scaler: Any) -> Tensor:
    """Add the gradient of this rank's `chunks` to `.grad`, and return the loss of the global batch."""
    indices = torch.cat([chunk.indices for chunk in chunks])
    encode = partial(embed, model, cfg.pooling, world.dtype)

    def loss_and_gradient(embeddings: Tensor) -> tuple[Tensor, Tensor]:
        loss, gradient = tiled_loss(gather(embeddings, indices, batch), batch, cfg, world)
        return loss, scaler.scale(gradient[indices])  # the backward pass starts here, so fp16's loss scale goes here

    if cfg.chunk_sizes[0] > 0:
        return cached_backward(encode, chunks, loss_and_gradient)
    embeddings = torch.cat([encode(chunk) for chunk in chunks])  # no cache: all graphs at once
    loss, gradient = loss_and_gradient(embeddings.detach())
    embeddings.backward(gradient)
    return loss


# ---------------------------------------------------------------- Training


def main() -> None:
    # The data comes first, so that no rank times out while another prepares it.
    cfg = stored_flags.restore(common.parse_flags(Config, __doc__))
    check_flags(cfg)
    stored_flags.remember(cfg)  # in run.json, from which --resume restores them
    source = open_source(cfg)  # a sentence-transformers model brings its pooling, prompts and length
    # `valid[""]` is all validation data, and other keys name its parts. A run that only exports may have no `train`.
    train, valid = load_splits(cfg, source)

    world, stop = common.join_ranks(cfg.precision, tf32=False), common.StopFlag()  # TF32 would round the scores
    cfg.global_batch_size = count_queries(cfg, world)
    steps = count_steps(cfg, train)
    fixed = ("pooling", "q_len", "d_len", "query_prefix", "document_prefix", "lora_rank")
    checkpoints = Checkpoints(cfg, fixed, train_data=train and train.digest)
    metric = Metric("ndcg@10", "max", valid[""].digest if valid else None)
    exports = Exports(cfg.output_dir, metric, checkpoints.progress)

    # Ranks run different numbers of chunks, so there is no DDP: the loop sums their gradients itself.
    model = build_model(cfg, source, world)
    parameters = [p for p in model.parameters() if p.requires_grad]
    gradients = gradient_buffer(parameters)  # every p.grad is a view of this one tensor
    optimizer = torch.optim.AdamW(common.decay_groups(parameters, cfg.weight_decay), fused=True)
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)
    checkpoints.attach(trained_weights(model) if cfg.lora_rank else model, [optimizer], scaler)  # a resume loads them

    def load(step: int) -> tuple[Batch, list[Chunk]]:
        """The global batch, which is the same on every rank, and this rank's chunks of it."""
        batch = training_batch(train, step, cfg)
        return batch, make_chunks(batch, cfg, world, model.config)

    start = checkpoints.step
    log = Log(cfg, world, start, steps, train)
    if valid and (start == 0 or steps == 0):
        log.evaluation(start, evaluate(model, valid, cfg, world))
    if start < steps:
        batch, chunks = load(start + 1)
    for step in range(start + 1, steps + 1):
        common.seed_step(cfg.seed, step, world.rank)
        gradients.zero_()
        loss = batch_backward(model, batch, chunks, cfg, world, scaler)
        dist.all_reduce(gradients)  # a sum, since each rank has divided by the global batch
        batch, chunks = load(step + 1)  # the device is still busy, and the host first waits for it at .item()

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
            if exports.is_best(scores[metric.name]):
                export(model, source, cfg, exports, "best", step)
        if step < steps and stop.on_any_rank(world):
            checkpoints.save(step, stopping=True)
            return log.close()
        if common.due(step, cfg.save_steps, steps):
            checkpoints.save(step)
    export(model, source, cfg, exports, "final", max(start, steps))
    log.finish(exports)
    stop.restore_handlers()


# ======================================================================================================================
# You may stop reading here. The rest is support: batches, file formats, the model's set-up, evaluation and export.
# ======================================================================================================================

DEFAULT_STEPS, DEFAULT_EPOCHS = 10_000, 3


def check_flags(cfg: Config) -> None:
    is_usable = len(cfg.chunk_sizes) <= 2 and (min(cfg.chunk_sizes) > 0 or set(cfg.chunk_sizes) == {-1})
    require(is_usable, "--chunk_sizes takes one positive number, two (queries and documents), or -1 for no cache")
    require(not (cfg.lora_rank and cfg.from_scratch), "--lora_rank needs trained weights; leave out --from_scratch")
    cure = "score on it with run/search.py --beir, or make rows to train on with run/mine.py --beir"
    for path in cfg.train_data + cfg.valid_data:
        require(not Path(path, "qrels").expanduser().is_dir(), f"{path} is a BEIR folder; {cure}")


def count_queries(cfg: Config, world: World) -> int:
    """The global batch. A resume has restored it, and a --batch_size beside that must lead to the same."""
    is_per_rank = "batch_size" in cfg.given and "global_batch_size" not in cfg.given
    return cfg.batch_size * world.size if is_per_rank or not cfg.global_batch_size else cfg.global_batch_size


def count_steps(cfg: Config, train: cache.Cache) -> int:
    if cfg.max_steps is not None:
        return cfg.max_steps
    epochs = DEFAULT_EPOCHS if cfg.max_epochs is None else cfg.max_epochs
    steps = math.ceil(epochs * len(train) / cfg.global_batch_size)
    if cfg.max_epochs is not None:
        return steps
    return min(steps, DEFAULT_STEPS) if cfg.train_data else DEFAULT_STEPS


def gradient_buffer(parameters: list[Tensor]) -> Tensor:
    """One flat tensor that holds every parameter's `.grad`, so that one all-reduce sums them all."""
    sizes = [parameter.numel() for parameter in parameters]
    buffer = parameters[0].new_zeros(sum(sizes))
    for parameter, part in zip(parameters, buffer.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    return buffer


# ---------------------------------------------------------------- Batches

CPU_CHUNK_TOKENS = 2048  # larger chunks fall out of a CPU's caches and run slower


class Row:
    """A row of the data, in the cache as one int32 array:

        number of positives | number of texts | where each text starts, and the last ends | the texts

    Text 0 is the query. A text is a key of two words, then its ids. The key is a hash of the text before truncation.
    """

    def __init__(self, array: np.ndarray) -> None:
        positives, texts = array[:2].tolist()
        self.array, self.positives, self.negatives = array, range(1, 1 + positives), list(range(1 + positives, texts))

    def text(self, number: int) -> tuple[bytes, np.ndarray]:
        """Its key and its ids."""
        text = self.array[self.array[2 + number] : self.array[3 + number]]
        return text[:2].tobytes(), text[2:]


def collate(rows: list[Row], drawn: list[list[int]]) -> Batch:
    """The rows' queries, and the distinct passages among the texts that were `drawn` from each, its target first."""
    texts = [list(map(row.text, numbers)) for row, numbers in zip(rows, drawn, strict=True)]
    passages = dict(text for of_row in texts for text in of_row)
    index = {key: number for number, key in enumerate(passages)}
    answers: dict[bytes, set[int]] = defaultdict(set)  # rows with the same query share one set
    batch = Batch([], list(passages.values()), [], [index[of_row[0][0]] for of_row in texts])
    for row in rows:
        query, ids = row.text(0)
        answers[query].update(index[key] for key, _ in map(row.text, row.positives) if key in index)
        batch.queries.append(ids)
        batch.positives.append(answers[query])
    return batch


def training_batch(data: cache.Cache, step: int, cfg: Config) -> Batch:
    """Each row gives one of its positives, and up to --num_negatives of its negatives."""
    # In-batch negatives from another task would be too easy, so a batch comes from one source of a mixture.
    rows = [Row(data[index]) for _, index in common.global_batch(cfg, step, data.sizes, one_source=True)]
    rng, drawn = np.random.default_rng([cfg.seed, step, 1]), []
    for row in rows:
        positive = row.positives[rng.integers(len(row.positives))]
        rng.shuffle(row.negatives)
        drawn.append([positive, *row.negatives[: cfg.num_negatives]])
    return collate(rows, drawn)


def evaluation_batch(data: cache.Cache) -> Batch:
    """Each distinct query once, and all passages."""
    rows = [Row(data[index]) for index in range(len(data))]
    batch = collate(rows, [[*row.positives, *row.negatives] for row in rows])
    distinct = {row.text(0)[0]: number for number, row in enumerate(rows)}.values()
    return Batch([batch.queries[q] for q in distinct], batch.passages, [batch.positives[q] for q in distinct], [])


def make_chunks(batch: Batch, cfg: Config, world: World, config: Any) -> list[Chunk]:
    """This rank's texts, longest first, in chunks that fill a token budget: like lengths need little padding."""
    texts = [*batch.queries, *batch.passages, np.zeros(1)]  # text N is a dummy, for a rank that gets no other
    Q, N, groups = len(batch.queries), len(texts) - 1, []
    kinds = (range(Q, N), cfg.chunk_sizes[-1], cfg.d_len), (range(Q), cfg.chunk_sizes[0], cfg.q_len)
    for indices, size, longest in kinds:
        budget = (size if size > 0 else 64) * longest  # with no cache, chunks only serve to save padding
        budget = min(budget, CPU_CHUNK_TOKENS) if world.device.type == "cpu" else budget
        mine = sorted(indices, key=lambda index: -len(texts[index]))[world.rank :: world.size]
        while mine:
            width = min(longest, math.ceil(len(texts[mine[0]]) / 8) * 8)  # few shapes, and aligned ones
            count = max(1, budget // width)
            groups.append((mine[:count], width))
            del mine[:count]
    chunks, send = [], partial(to_device, device=world.device)
    for group, width in groups or [([N], cfg.q_len)]:
        lengths = np.array([len(texts[index]) for index in group])
        ids = np.full((len(group), width), config.pad_token_id or 0)
        ids[np.arange(width) < lengths[:, None]] = np.concatenate([texts[index] for index in group])
        chunks.append(Chunk(send(group), send(ids), send(lengths), padded=bool(lengths.min() < width)))
    return chunks


# ---------------------------------------------------------------- Data

# The names that sentence-transformers, FlagEmbedding, Tevatron and DPR give their columns. A number may follow.
ROLES = {
    "query": r"(query|anchor|question)[_ ]?\d*",
    "positive": r"(pos|positives?|positive[_ ](passages|ctxs))[_ ]?\d*",
    "negative": r"(neg|(hard[_ ])?negatives?|negative[_ ]passages|hard[_ ]negative[_ ]ctxs)[_ ]?\d*",
}
# A column that says how well a pair matches, and what it holds where the pair does not.
LABEL = re.compile(
    r"(?!neg|hard)(.*[_ ])?(labels?|score|rel|relevanc[ey]|similarity|grade|rating|judge?ment)|target|y"
    r"|(is[_ ]?)?(duplicate|relevant|related|similar|match|paraphrase|correct|selected)|is[_ ]?positive"
)
NO_MATCH = re.compile(r"(?i)\s*(-?0(\.0*)?|-1(\.0*)?|false|no)\s*")
DOCUMENT_ID = re.compile(r"(?i)[a-z_:#-]*\d[\d_-]*|[\da-f-]{24,}")  # such as 1017, D12, doc-7 or a hash
LIST_OF_IDS = re.compile(r"""(?a)[][,'"\s]*((?=[^][,'"\s]*\d)[\w.:/#-]+([][,'"\s]+|$))*""")  # words with a digit
Pair = tuple[str, list[str], list[str]]  # a row's query, positives and negatives


def refuse_false_positives(rows: Iterable[fields.Row], path: Path, is_named: bool) -> None:
    """Pairs that are marked as wrong, and ids in the place of texts, would train with a fine-looking loss."""
    are_ids: set[bool] = set()
    first_zeros, cure = None, "keep only the rows that match, or drop that column if it means something else"
    for row in rows:
        are_ids.update(bool(DOCUMENT_ID.fullmatch(str(item))) for item in row.items("positive"))
        zeros = {name for name in filter(LABEL.fullmatch, row.cells) if NO_MATCH.fullmatch(str(row.cells[name]))}
        first_zeros = zeros if first_zeros is None else first_zeros
        for name in zeros ^ first_zeros:  # a label that is 0 in every row tells no pairs apart
            is_text = name in row.sources("query") + row.sources("positive")
            require(is_text, f"{row.where}: {name!r} marks some pairs as wrong, with 0 or false; {cure}")
    cure = "put the texts there, or if these are the texts, name their column with --fields positive=COLUMN"
    require(are_ids != {True} or is_named, f"{path}: every positive is an id; {cure}")


def passage_texts(row: fields.Row, role: str) -> Iterator[str]:
    for item in row.items(role, required=role == "positive"):
        if isinstance(item, dict):  # Tevatron and DPR: {"title": ..., "text": ...}
            item = f"{item.get('title') or ''} {row.checked('text', item.get('text'))}"
        if text := row.checked(role, item).strip():
            yield text


def read_pairs(files: list[Path], columns: Columns, cfg: Config) -> Iterator[Pair]:
    # A first look at a file has its own Columns, so that the start-up report counts nothing twice.
    preview = partial(Columns(cfg.fields, cfg.encoding, ROLES).rows, default_header=[*ROLES])
    if not cfg.is_resuming:  # a run that has begun keeps its data
        refuse_false_positives((row for path in files for row in preview(path)), files[0], is_named=bool(cfg.fields))
    for path in files:
        hard = (row.cells.get("hard_negatives") or row.cells.get("hard negatives", "") for row in preview(path))
        are_ids = all(LIST_OF_IDS.fullmatch(str(cell)) for cell in hard)  # as some data sets give them
        columns.roles = ROLES | {"negative": "(?!hard.negatives$)" + ROLES["negative"]} if are_ids else ROLES
        for row in columns.rows(path, [*ROLES]):
            query, positives = row.text("query").strip(), list(passage_texts(row, "positive"))
            if query and positives:
                yield query, positives, list(passage_texts(row, "negative"))
            else:
                columns.skipped += 1


def token_ids(texts: Iterable[str], prefix: str, length: int, tokenizer: Any) -> Iterator[list[int]]:
    most = max(100_000, 100 * length)  # characters; a tokenizer would work through all of a text, and then truncate
    kept = slice(-most, None) if tokenizer.truncation_side == "left" else slice(most)
    for group in cache.text_batches((prefix + text)[kept] for text in texts):
        for ids in tokenizer(group, truncation=True, max_length=length)["input_ids"]:
            yield ids or [tokenizer.pad_token_id]  # an embedding needs a token


def pack_rows(pairs: Iterable[Pair], source: "Source", cfg: Config, counts: Counter[str]) -> Iterator[np.ndarray]:
    """The array of each `Row`. `counts` gets the figures of the start-up report."""
    tokenizer = copy.deepcopy(source.tokenizer)  # truncating leaves its mark on a tokenizer
    unknown: Any = models.unknown_id(tokenizer)

    def encode(texts: list[str], kind: str, prefix: str, length: int) -> Iterator[np.ndarray]:
        for text, ids in zip(texts, token_ids(texts, prefix, length, tokenizer), strict=True):
            source.require_embedded(ids)
            counts.update({kind: 1, f"cut {kind}": len(ids) == length})
            counts.update(tokens=len(ids), unknown=ids.count(unknown))
            yield np.append(np.frombuffer(hashlib.sha256(text.encode()).digest(), np.int32, 2), ids)

    for rows in cache.text_batches(pairs):
        queries = encode([query for query, _, _ in rows], "queries", cfg.query_prefix, cfg.q_len)
        texts = [text for _, positives, negatives in rows for text in positives + negatives]
        passages = encode(texts, "passages", cfg.document_prefix, cfg.d_len)
        for _, positives, negatives in rows:
            parts = [next(queries), *islice(passages, len(positives + negatives))]
            bounds = np.cumsum([3 + len(parts), *map(len, parts)])
            yield np.concatenate([[len(positives), len(parts)], bounds, *parts])


def load_data(split: splits.Split, source: "Source", cfg: Config) -> cache.Cache:
    tokenizer, columns, counts = source.tokenizer, Columns(cfg.fields, cfg.encoding, ROLES), Counter[str]()
    shaping = cfg.q_len, cfg.d_len, cfg.query_prefix, cfg.document_prefix, tokenizer.truncation_side
    rows = (pack_rows(read_pairs(files, columns, cfg), source, cfg, counts) for files in split.sources)
    key = models.tokenizer_key(tokenizer), shaping
    data = cache.Cache(cfg.cache_dir, split, key, np.int32, rows, columns, counts)
    require(data, f"{split.flag}: {split.files[0]} holds no row with a query and a positive")
    counts, first = data.counts, Row(data[0])  # an earlier run may have done the counting
    cut = " and ".join(f"{counts[f'cut {kind}'] / counts[kind]:.1%} of {kind}" for kind in ("queries", "passages"))
    unknown = counts["unknown"] / counts["tokens"]
    facts = f"{len(data):,} rows; {cut} reach the length limit; {unknown:.2%} of tokens are out of vocabulary"
    shown = zip(ROLES, [0, 1, *first.negatives], strict=False)
    data.report(facts, ", ".join(f"{role} {tokenizer.decode(first.text(n)[1][:32])!r}" for role, n in shown))
    data.thin_out()
    return data


def sample_pairs() -> Iterator[dict[str, str]]:
    """A docstring's summary, and its function without the docstring."""
    for node in sample.stdlib_definitions():
        summary = " ".join((ast.get_docstring(node) or "").split("\n\n")[0].split())
        if isinstance(node, ast.FunctionDef) and node.body[1:]:
            node.body = node.body[1:]
            yield {"query": summary, "positive": ast.unparse(node)}


def load_splits(cfg: Config, source: "Source") -> tuple[Any, dict[str, cache.Cache]]:
    train, valid = splits.find(cfg, sample_pairs(), (), trains=not cfg.only_exports)
    return train and load_data(train, source, cfg), {name: load_data(valid[name], source, cfg) for name in valid}


# ---------------------------------------------------------------- The model

POOLINGS = {"mean": "mean_tokens", "cls": "cls_token", "last": "lasttoken"}  # with sentence-transformers' names
ENCODER_FILE, MODEL_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"
PLAIN_MODULES: list[Json] = [
    {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
    {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    {"idx": 2, "name": "2", "path": "2_Normalize", "type": "sentence_transformers.models.Normalize"},
]
# The settings of a module that are followed here, or that change no vector. Any other must be off, or as usual.
KNOWN_SETTINGS = (
    "(max_seq|query|document)_length|do_lower_case|unpad_inputs|modality_config|"
    "(in|out)_features|bias|activation_function"
)
USUAL_VALUES = ("feature-extraction", "token_embeddings", "sentence_embedding")


class Source(models.Source):
    """A model with the JSON `files` that sentence-transformers keeps beside it. An export writes them again."""

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self.is_plain = cfg.plain_encoder or not self.find("modules.json")
        self._read_modules()
        # Of a T5 only the encoder is wanted, and one that was saved alone no longer says that it had a decoder.
        is_t5 = self.config.is_encoder_decoder or "EncoderModel" in str(self.config.architectures)
        self.auto_class = transformers.AutoModelForTextEncoding if is_t5 else transformers.AutoModel
        self.positions, tokenizer = self._count_positions(), self.load_tokenizer()
        self.length = min(self.files[ENCODER_FILE].get("max_seq_length") or tokenizer.model_max_length, self.positions)

    def _read_modules(self) -> None:
        self.modules = self.read("modules.json") or PLAIN_MODULES
        names = [m["path"] + re.sub(r"^(sentence_transformers\..*\.)?", ":", m["type"]) for m in self.modules]
        self.layout = " ".join(names)  # each module's folder and class, as in ":Transformer 1_Pooling:Pooling"
        problem = f"{self.label} has what this trainer cannot keep"
        is_known = re.fullmatch(r":Transformer \w+:Pooling( \w+:Dense)*( \w+:Normalize)?", self.layout)
        require(is_known, f"{problem}: the modules {self.layout}; --plain_encoder takes its encoder alone")
        self.pooling_file, *later_files = (f"{module['path']}/config.json" for module in self.modules[1:])
        self.dense_paths = re.findall(r"(\w+):Dense", self.layout)
        self.files: Json = {name: self.read(name) for name in (MODEL_FILE, self.pooling_file, *later_files)}
        oldest_name = f"sentence_{self.config.model_type}_config.json"
        self.files[ENCODER_FILE] = self.read(ENCODER_FILE) or self.read(oldest_name)
        require(self.is_plain or self.files[self.pooling_file], f"{self.name} lacks {self.pooling_file}")
        for name in (ENCODER_FILE, *later_files):
            for key, value in self.files[name].items():
                is_known = re.fullmatch(KNOWN_SETTINGS, key)
                require(is_known or not value or value in USUAL_VALUES, f"{problem}: {key} in {name}")
        inputs = list(self.files[ENCODER_FILE].get("modality_config", ["text"]))
        require(inputs == ["text"], f"{problem}: inputs of the kinds {inputs}, where it takes plain text")

    def find(self, name: str) -> str | None:
        return transformers.utils.cached_file(self.name, name, _raise_exceptions_for_missing_entries=False)

    def read(self, name: str) -> Any:
        with self.loading():
            path = None if self.is_plain else self.find(name)
            return json.loads(Path(path).read_bytes()) if path else {}

    def _count_positions(self) -> float:
        """The most tokens that the model can take. RoBERTa and its kin number their positions from the pad id + 1."""
        with self.loading(), torch.device("meta"):
            skeleton = self.auto_class.from_config(copy.deepcopy(self.config), trust_remote_code=False)
        for name, table in skeleton.named_modules():
            if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
                return table.num_embeddings - table.padding_idx - 1
        positions = getattr(self.config, "max_position_embeddings", -1)
        return positions if positions > 0 else math.inf

    def pooling(self) -> str:
        """Old files have a switch for each mode, and new ones a name or a list."""
        settings = self.files[self.pooling_file]
        switches = [name.removeprefix("pooling_mode_") for name in settings if "_mode_" in name and settings[name]]
        modes = settings.get("pooling_mode", switches or "mean")
        mode = modes if isinstance(modes, str) else " + ".join(modes)
        return {theirs: ours for ours, theirs in POOLINGS.items()}.get(mode, mode)

    def prompts(self) -> tuple[str, str]:
        """For queries and documents. The default prompt holds only where neither has one of its own."""
        prompts = defaultdict(str, self.files[MODEL_FILE].get("prompts") or {})
        own = prompts["query"], prompts["document"] or prompts["passage"] or prompts["corpus"]
        default = prompts[self.files[MODEL_FILE].get("default_prompt_name")]
        return own if any(own) else (default, default)


def open_source(cfg: Config, q_len: int = 128, d_len: int = 256) -> Source:
    """What the model says of itself settles the flags that were not given. Its length lowers `q_len` and `d_len`."""
    source = Source(cfg)
    encoder, (query_prompt, document_prompt) = source.files[ENCODER_FILE], source.prompts()
    skips_prompt = not (cfg.pooling or source.files[source.pooling_file].get("include_prompt", True))
    defaults = {
        "pooling": source.pooling(),
        "query_prefix": query_prompt,
        "document_prefix": document_prompt,
        "q_len": min(q_len, encoder.get("query_length") or source.length),
        "d_len": min(d_len, encoder.get("document_length") or source.length),
    }
    for name, value in defaults.items():
        if getattr(cfg, name) is None:
            setattr(cfg, name, value)
    say(f"{source.name}: {describe({name: getattr(cfg, name) for name in defaults})}")
    cure = "which this trainer lacks; choose with --pooling"
    require(cfg.pooling in POOLINGS, f"{source.name} pools by {cfg.pooling}, {cure}")
    if cfg.query_prefix or cfg.document_prefix:
        require(not skips_prompt, f"{source.name} pools without the prompt (include_prompt), {cure}")
    fit_tokenizer(source, cfg)
    least = source.tokenizer.num_special_tokens_to_add() + 1
    fits = least <= min(cfg.q_len, cfg.d_len) and max(cfg.q_len, cfg.d_len) <= source.positions
    require(fits, f"--q_len and --d_len must be from {least} to {source.positions} for this model")
    return source


def fit_tokenizer(source: Source, cfg: Config) -> None:
    tokenizer = source.tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if source.files[ENCODER_FILE].get("do_lower_case"):
        require(tokenizer.is_fast, f"{source.name}: do_lower_case needs a tokenizer.json")
        backend = tokenizer.backend_tokenizer
        others = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
    # Unless every text ends in the same token, the last state is that of whatever word a text was cut at.
    ids = tokenizer.encode("a")
    is_open = tokenizer.eos_token and ids[-1:] == tokenizer.encode("a", add_special_tokens=False)[-1:]
    if cfg.pooling == "last" and is_open and source.is_plain and not cfg.plain_encoder:
        if tokenizer.num_special_tokens_to_add():  # the next lines rebuild its template, so name what opens a text
            tokenizer.bos_token = tokenizer.bos_token or tokenizer.convert_ids_to_tokens(ids[0])
        tokenizer.add_bos_token = ids[0] == tokenizer.bos_token_id
        tokenizer.add_eos_token = True
        problem = f"--pooling last: this tokenizer cannot append {tokenizer.eos_token}"
        require(tokenizer.encode("a") == [*ids, tokenizer.eos_token_id], f"{problem}; --plain_encoder does without")
        source.tokenizer_files = {}  # they no longer describe it, so an export saves it anew


def dense_layers(source: Source, cfg: Config) -> nn.Sequential:
    """The Dense modules of sentence-transformers, with the weights under their own names."""
    layers = nn.Sequential()
    for path in source.dense_paths:
        settings, layer = source.files[f"{path}/config.json"], nn.Sequential()
        activation = settings.get("activation_function", "torch.nn.Tanh")
        require(activation.startswith("torch.nn."), f"{source.name}: {path} needs the code of {activation}")
        with source.loading():
            layer.linear = nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
            layer.activation = getattr(nn, activation.rpartition(".")[2])()
            if not cfg.from_scratch:
                file = source.find(f"{path}/model.safetensors") or source.find(f"{path}/pytorch_model.bin")
                layer.load_state_dict(transformers.modeling_utils.load_state_dict(file))
        layers.append(layer)
    return layers


def add_lora(model: Any, rank: int) -> None:
    """Freeze the model, and give each linear layer an adapter in fp32."""
    with common.or_fail(ImportError, "--lora_rank needs `pip install peft`"):
        import peft
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | transformers.Conv1D) and not name.startswith("pooler.")
    ]
    is_transposed = transformers.Conv1D in map(type, model.modules())
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=layers, fan_in_fan_out=is_transposed)
    with common.or_fail(ValueError, f"--lora_rank does not work with a {type(model).__name__}", "leave it out"):
        peft.inject_adapter_in_model(config, model)
    config.base_model_name_or_path = model.name_or_path
    for module in model.modules():
        module.cast_input_dtype_enabled = False  # or peft copies each input to fp32, for autocast to copy it back
    trained_weights(model).float()


def trained_weights(model: Any) -> nn.Module:
    """What a LoRA run's checkpoints hold. The frozen weights stay in the source."""
    return nn.ParameterDict({name.replace(".", "/"): p for name, p in model.named_parameters() if p.requires_grad})


def build_model(cfg: Config, source: Source, world: World) -> Any:
    kernels.pick_attention(source.config, world, cfg.from_scratch)
    source.config.use_cache = False
    model = source.load_model(source.auto_class, world.dtype if cfg.lora_rank else torch.float32)
    if getattr(model, "pooler", None) is not None:
        model.pooler.requires_grad_(False)  # BERT's; no vector of ours comes from it
    if cfg.lora_rank:
        add_lora(model, cfg.lora_rank)
    for name, module in model.named_modules():
        # In BERT's family, autocast would keep a copy of attention's input for each of query, key and value.
        if name.endswith("attention.self") and world.dtype != torch.float32:
            module.register_forward_pre_hook(lambda _, inputs: inputs and (inputs[0].to(world.dtype), *inputs[1:]))
    model.dense_layers, model.sees_ahead = dense_layers(source, cfg), True
    with source.trial(model.to(world.device)):
        length = min(max(cfg.q_len, cfg.d_len), 8192)  # longer would be slow, and `open_source` has checked the limit
        ids = torch.full((1, length), source.config.vocab_size - 1, device=world.device)
        chunk = Chunk(ids, ids, to_device([length], world.device))
        first = embed(model, "cls", world.dtype, chunk)
        ids[0, 1:] = 0  # a causal model's first state does not depend on these
        model.sees_ahead = not embed(model, "cls", world.dtype, chunk).equal(first)
    width = first.shape[1]
    require(all(0 < dim <= width for dim in cfg.matryoshka_dims), f"--matryoshka_dims must be from 1 to {width}")
    if cfg.pooling == "cls" and not model.sees_ahead:
        say("notice: a decoder's first token sees none of the text after it; --pooling last suits it")
    # A chunk adds to its own tokens' rows alone. Filling a multilingual table for each would take 40% of a CPU's step.
    model.get_input_embeddings().sparse = world.device.type == "cpu"
    if cfg.compile:
        kernels.compile_blocks(model, dynamic=True)
    return model


# ---------------------------------------------------------------- Evaluation and export


def ranking_metrics(found: list[int], relevant: list[int], recall_at: Sequence[int]) -> dict[str, float]:
    """As trec_eval has them, from the grades of the documents `found`, best first, and of all `relevant` ones."""

    def dcg(grades: list[int]) -> float:
        return sum(grade / math.log2(1 + rank) for rank, grade in enumerate(grades[:10], 1))

    metrics = {f"recall@{k}": sum(map(bool, found[:k])) / max(1, len(relevant)) for k in recall_at}
    metrics["mrr@10"] = next((1 / rank for rank, grade in enumerate(found[:10], 1) if grade), 0.0)
    return metrics | {"ndcg@10": dcg(found) / (dcg(sorted(relevant, reverse=True)) or 1)}


def query_metrics(scores: np.ndarray, positives: list[int]) -> dict[str, float]:
    """From one query's scores (P,). Each positive is the target in turn, and loses every tie."""
    right, wrong = torch.tensor(scores[positives]), torch.tensor(np.delete(scores, positives))
    losses = [contrastive_loss(torch.cat([score, wrong])[None], torch.tensor([0])) for score in right.split(1)]
    rivals = wrong.topk(min(10, len(wrong))).values
    found = torch.cat([rivals, right]).argsort(descending=True, stable=True) >= len(rivals)
    return {"valid_loss": torch.cat(losses).mean().item()} | ranking_metrics(found.tolist(), [1] * len(right), (1, 10))


def mean_metrics(table: Tensor, batch: Batch, cfg: Config, world: World) -> dict[str, float]:
    Q, units, sums = len(batch.queries), F.normalize(table), Counter[str]()
    for tile in common.batched(range(world.rank, Q, world.size), TILE_QUERIES):
        for query, scores in zip(tile, (units[tile] @ units[Q:-1].T / cfg.temperature).cpu().numpy(), strict=True):
            sums.update(query_metrics(scores, sorted(batch.positives[query])))
    names = ("valid_loss", "recall@1", "recall@10", "mrr@10", "ndcg@10")
    means = to_device(np.array([sums[name] / Q for name in names]), world.device)
    dist.all_reduce(means)
    return dict(zip(names, means.tolist(), strict=True))


def validation_scores(model: Any, data: cache.Cache, cfg: Config, world: World) -> dict[str, float]:
    batch = evaluation_batch(data)
    chunks = make_chunks(batch, cfg, world, model.config)
    embeddings = torch.cat([embed(model, cfg.pooling, world.dtype, chunk) for chunk in chunks])
    table = gather(embeddings, torch.cat([chunk.indices for chunk in chunks]), batch)
    scores = mean_metrics(table, batch, cfg, world)
    for width in cfg.matryoshka_dims:
        scores[f"ndcg@10_dim{width}"] = mean_metrics(table[:, :width], batch, cfg, world)["ndcg@10"]
    return scores


def evaluate(model: Any, valid: dict[str, cache.Cache], cfg: Config, world: World) -> Json:
    """Each set is ranked among its own passages."""
    with common.evaluating(model):
        return splits.named({name: validation_scores(model, valid[name], cfg, world) for name in valid})


@torch.no_grad()
def merge_lora(model: Any, source: Source, folder: Path) -> Any:
    """Save the adapters in `folder`, as peft does, and add them to a fresh fp32 copy of the source."""
    model.peft_config["default"].save_pretrained(folder)
    adapters = {n.replace(".default", ""): p for n, p in model.named_parameters("base_model.model") if "lora_" in n}
    save_file(adapters, folder / "adapter_model.safetensors")
    merged = source.load_model(source.auto_class)
    for name, layer in model.named_modules():
        if hasattr(layer, "lora_A"):
            weight, frozen = merged.get_submodule(name).weight, layer.base_layer.weight.cpu()
            problem = f"{source.name} has changed during the run, and the adapters belong to what it was"
            require(weight.to(frozen.dtype).equal(frozen), f"{problem}; restore it, then --resume")
            weight += layer.get_delta_weight("default").cpu()
    return merged


def sentence_files(source: Source, cfg: Config, is_trained: bool) -> Json:
    """The source's files for sentence-transformers, with the lengths, prompts and pooling of this run."""
    files: Json = copy.deepcopy(source.files) | {"modules.json": source.modules}
    encoder, about = files[ENCODER_FILE], files[MODEL_FILE]
    if source.length < 2**24:  # else the source never truncates
        encoder["max_seq_length"] = max(source.length, cfg.q_len, cfg.d_len)
    for name, length in (("query_length", cfg.q_len), ("document_length", cfg.d_len)):
        if encoder.get(name):
            encoder[name] = max(encoder[name], length)

    prompts = about.get("prompts") or {}
    for_documents = dict.fromkeys(["document", *prompts.keys() & {"passage", "corpus"}], cfg.document_prefix)
    about["prompts"] = prompts | {"query": cfg.query_prefix} | for_documents
    if is_trained and "Normalize" not in source.layout:
        about["similarity_fn_name"] = "cosine"  # training has given the vectors' lengths no meaning
    pooling = {f"pooling_mode_{theirs}": ours == cfg.pooling for ours, theirs in POOLINGS.items()}
    if not (cfg.query_prefix or cfg.document_prefix):
        about.pop("default_prompt_name", None)  # it would stand in for them
        if files[source.pooling_file].get("include_prompt") is False:
            pooling["include_prompt"] = False
    return files | {source.pooling_file: {"word_embedding_dimension": source.config.hidden_size, **pooling}}


@common.on_rank_zero
def export(model: Any, source: Source, cfg: Config, exports: Exports, name: str, step: int) -> None:
    """A Hugging Face folder that sentence-transformers loads too."""
    with exports.writing(name, step) as folder:
        # In the top folder, the adapters would be loaded on top of the merged weights.
        encoder = merge_lora(model, source, folder / "adapter") if cfg.lora_rank else model
        source.export(encoder, folder, {k: w for k, w in encoder.state_dict().items() if "dense_layers." not in k})
        tokenizer = source.tokenizer
        # Left padding would move the first token.
        settings = {"padding_side": "right", "pad_token": tokenizer.pad_token}
        if not source.tokenizer_files:
            tokenizer.save_pretrained(folder)
            settings |= {"add_bos_token": tokenizer.add_bos_token, "add_eos_token": True}  # for transformers 4
        disk.update_json(folder / "tokenizer_config.json", settings)
        for path, content in sentence_files(source, cfg, is_trained=step > 0).items():
            (folder / path).parent.mkdir(exist_ok=True)
            if content:
                (folder / path).write_text(json.dumps(content, indent=2))
        for path, layer in zip(source.dense_paths, model.dense_layers, strict=True):
            save_file(layer.state_dict(), folder / path / "model.safetensors")


if __name__ == "__main__":
    main()
