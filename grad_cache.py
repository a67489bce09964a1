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
import csv
import hashlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForTextEncoding

import common
from common import Amount, Count, Size, World, flag, require


@dataclass
class Config(common.Flags):
    model_name_or_path: str = flag("bert-base-uncased", "Hugging Face encoder, by name or folder")
    output_dir: str = flag("out/grad_cache", "where the run's files go")
    max_steps: int = flag(10_000, "length of the run; 0 only evaluates")
    lr: float = flag(5e-5, "peak learning rate; it falls on a cosine to a tenth")
    batch_size: Size = flag(256, "queries in a step, on each rank")
    global_batch_size: Count = flag(0, "queries in a step, over all ranks; replaces --batch_size")
    chunk_sizes: list[int] = flag([32], "full-length texts in memory at once (32), or queries and documents; -1: all")
    q_len: Size = flag(128, "most tokens of a query")
    d_len: Size = flag(256, "most tokens of a document")
    num_negatives: Count = flag(1, "most hard negatives drawn from a row in a step")
    pooling: Literal["mean", "cls", "last"] = flag("mean", "how token states become one vector")
    temperature: Amount = flag(0.05, "cosine similarities are divided by this")
    query_prefix: str = flag("", "text put before every query, such as 'query: '")
    document_prefix: str = flag("", "text put before every document, such as 'passage: '")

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

    `encode` maps a chunk to (C, D) and opens its own autocast block: one block around both passes would reuse weight
    copies that were made without a graph. `loss_and_gradient` maps all embeddings to the loss and its gradient.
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
            encode(chunk).backward(gradient)
    return loss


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

    loss, d_queries, d_passages = queries.new_zeros(()), torch.empty_like(queries), torch.zeros_like(passages)
    passages = passages.detach().requires_grad_()
    passages.grad = d_passages  # every tile adds to it
    for start in range(0, len(queries), tile):
        rows = queries[start : start + tile].detach().requires_grad_()
        answers = positives[start : start + tile]
        targets = indices([found[0] for found in answers])
        other_rows = indices(np.repeat(range(len(rows)), [len(found) - 1 for found in answers]))
        other_columns = indices(np.concatenate([found[1:] for found in answers]))

        scores = (rows / temperature) @ passages.T  # (tile, P)
        scores[other_rows, other_columns] = scores.new_full((), -math.inf)
        tile_loss = F.cross_entropy(scores, targets, reduction="sum")
        tile_loss.backward()
        loss += tile_loss.detach()
        d_queries[start : start + tile] = rows.grad  # type: ignore[assignment]
    return loss, d_queries, d_passages


# ---------------------------------------------------------------- The loss of a batch


class Batch(NamedTuple):
    queries: list[np.ndarray]  # token ids
    passages: list[np.ndarray]  # token ids of the distinct passages
    positives: list[list[int]]  # for each query, the passages that answer it


class Chunk(NamedTuple):
    places: Tensor  # (C,) where its texts stand among all N
    ids: Tensor  # (C, T), padded on the right
    lengths: Tensor  # (C,)
    padded: bool = True  # if not, attention needs no mask


def embed(model: Any, pooling: str, dtype: torch.dtype, chunk: Chunk) -> Tensor:
    """The states (C, T, D) pooled to unit vectors (C, D), in the precision of the weights."""
    (C, T), device = chunk.ids.shape, chunk.ids.device
    mask = torch.arange(T, device=device) < chunk.lengths[:, None]  # (C, T)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        states = model(input_ids=chunk.ids, attention_mask=mask.long() if chunk.padded else None).last_hidden_state
    if pooling == "mean":
        pooled = (states.to(model.dtype) * mask[..., None]).sum(dim=1) / chunk.lengths[:, None]
    elif pooling == "cls":
        pooled = states[:, 0].to(model.dtype)
    else:
        pooled = states[torch.arange(C, device=device), chunk.lengths - 1].to(model.dtype)
    return F.normalize(pooled, dim=-1)


def share(embeddings: Tensor, places: Tensor, texts: int) -> Tensor:
    """Every rank's embeddings in one table (N + 1, D). Row N is spare: a rank with no text embeds a filler there."""
    table = embeddings.new_zeros(texts + 1, embeddings.shape[1])
    table[places] = embeddings
    dist.all_reduce(table)  # each row is zero on all ranks but one, so the sum is a gather of unequal shares
    return table


def batch_backward(model: Any, batch: Batch, cfg: Config, world: World, scaler: torch.amp.GradScaler) -> Tensor:
    """Add this rank's part of the global batch's gradient to `.grad`, and return its part of the mean loss."""
    chunks = make_chunks(batch, cfg, world, model.config.pad_token_id or 0)  # this rank's share of the N texts
    places = torch.cat([chunk.places for chunk in chunks])
    Q, N = len(batch.queries), len(batch.queries) + len(batch.passages)

    def loss_and_gradient(embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """From this rank's embeddings. It scores every world.size-th query, against the passages of all ranks."""
        table = share(embeddings, places, N)
        mine = slice(world.rank, Q, world.size)
        loss, d_queries, d_passages = info_nce(table[mine], table[Q:N], batch.positives[mine], cfg.temperature)
        d_table = torch.zeros_like(table)
        d_table[mine] = d_queries
        d_table[Q:N] = d_passages
        dist.all_reduce(d_table)  # a passage gets gradient from the queries of every rank
        return loss / Q, scaler.scale(d_table[places] / Q)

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
    cfg = common.parse_flags(Config, __doc__, groups=_HELP_GROUPS)
    config = common.load_config(cfg)
    tokenizer = load_tokenizer(cfg, config)
    train, valid = _load_splits(cfg, tokenizer)

    # The run. Ranks run different numbers of chunks, so there is no DDP: the loop sums their gradients itself.
    world = common.join_ranks(cfg, tf32=False)  # TF32 would round the scores
    stop = common.StopFlag()
    checkpoints = _open_run(cfg, world, train, valid)
    model = build_model(cfg, config, world)
    if cfg.compile:
        common.compile_blocks(model, dynamic=True)
    parameters = [p for name, p in model.named_parameters() if not name.startswith("pooler.")]  # BERT's is not used
    gradients = _gradient_buffer(parameters)  # every p.grad is a view of this one tensor
    optimizer = torch.optim.AdamW(common.decay_groups(parameters, cfg.weight_decay), fused=True)
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)
    checkpoints.attach(model, [optimizer], scaler)  # on a resume, this loads them

    # The loop.
    start, steps = checkpoints.step, cfg.max_steps
    log = common.Log(cfg, world, start, steps)
    if valid and (start == 0 or steps == 0):
        log.evaluation(start, evaluate(model, valid, cfg, world))
    for step in range(start + 1, steps + 1):
        common.seed_step(cfg.seed, step, world.rank)
        batch = training_batch(train, step, cfg)  # the global batch, the same on every rank
        gradients.zero_()
        loss = batch_backward(model, batch, cfg, world, scaler)
        dist.all_reduce(gradients)  # a sum, since each rank has divided by the global batch
        dist.all_reduce(loss)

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


def training_batch(data: common.Cache, step: int, cfg: Config) -> Batch:
    """The global batch. Every rank builds the same one, so they agree on the distinct passages without a word."""
    rng = np.random.default_rng([cfg.seed, step, 1])
    rows = [Row(data[index]) for _, index in common.global_batch(cfg.seed, step, cfg.global_batch_size, len(data))]
    queries = [row.text(0) for row in rows]
    passages: dict[bytes, np.ndarray] = {}
    answers: dict[bytes, set[bytes]] = defaultdict(set)  # all that the batch's rows give as a query's positives
    targets = []
    for row, (query, _) in zip(rows, queries, strict=True):
        positive = row.positives[rng.integers(len(row.positives))]
        negatives = rng.permutation(row.negatives)[: cfg.num_negatives]
        passages.update(map(row.text, [positive, *negatives]))
        targets.append(row.text(positive)[0])
        answers[query].update(row.text(number)[0] for number in row.positives)
    place = {passage: index for index, passage in enumerate(passages)}
    positives = [
        [place[target], *(place[other] for other in answers[query] if other != target and other in place)]
        for (query, _), target in zip(queries, targets, strict=True)
    ]
    return Batch([ids for _, ids in queries], list(passages.values()), positives)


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


def role(name: str) -> str | None:
    stem = re.sub(r"[_ ]?\d+$", "", name[:99].strip().lower()).replace(" ", "_")
    return next((role for role, names in FIELDS.items() if stem in names), None)


def table_cells(path: Path, encoding: str) -> Iterator[tuple[str, list[str]]]:
    """The cells of each row of a CSV or TSV file."""
    lines = partial(common.read_lines, path, encoding)
    first = next(line for _, line in lines() if line.strip())
    marks = set(re.sub('"[^"]*"', "", first)) & set(",;\t") if common.suffix(path) == ".csv" else {"\t"}
    require(len(marks) == 1, f"{path}:1: the separator is unclear; begin the file with the header query,positive")
    (delimiter,) = marks
    if delimiter == "\t" and all(line.count("\t") == first.count("\t") for _, line in lines() if line.strip()):
        # A row a line. Such files are often written with no quoting, so a stray quotation mark is text.
        quoted = re.compile('"[^"]*(""[^"]*)*"')
        for where, line in lines():
            cells = line.rstrip("\n").split("\t")
            yield where, [cell[1:-1].replace('""', '"') if quoted.fullmatch(cell) else cell for cell in cells]
        return
    csv.field_size_limit(common.MAX_LINE)
    reader = csv.reader((line for _, line in lines()), delimiter=delimiter, strict=True, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            yield f"{path}:{start}", cells
            start = reader.line_num + 1
    except csv.Error as error:
        common.fail(f"{path}:{start}: {error}; put the field in quotation marks, and double those inside it")


def table_rows(path: Path, encoding: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """With no header, the columns are query, positive and an optional negative."""
    roles: Sequence[str | None] = []
    headed = False
    for where, cells in table_cells(path, encoding):
        named = [role(cell) for cell in cells]
        if "query" in named and "positive" in named:  # files that were joined have it more than once
            require(headed or not roles, f"{where}: the header must be the first line; remove the lines above it")
            roles, headed = named, True
        elif "".join(cells).strip():
            if not roles:
                clear = len(cells) in (2, 3) and not any(named) and not any(map(NOT_A_TEXT.fullmatch, cells))
                problem = f"{where}: the columns are unclear; make the first line a header: query, positive, negative"
                require(clear and all(cells[:2]), problem)
                common.say(f"notice: {path} has no header; its first query is {cells[0][:60]!r}")
                roles = [*FIELDS][: len(cells) if common.suffix(path) == ".csv" else 3]
            spare = "".join(cells[len(roles) :]).strip()
            require(not spare, f"{where}: over {len(roles)} fields; quote the texts that hold the separator")
            yield where, {f"{kind}_{i}": cell for i, (kind, cell) in enumerate(zip(roles, cells, strict=False))}


def row_texts(where: str, row: dict[str, Any]) -> tuple[str, list[str], list[str]]:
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
        require(found[kind], f"{where}: the {kind} is missing or empty; give it in one of {', '.join(FIELDS[kind])}")
    require(len(set(found["query"])) == 1, f"{where}: there are several queries; keep one in a row")
    return found["query"][0], found["positive"], found["negative"]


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


def _pack_text(text: str, ids: list[int]) -> np.ndarray:
    identity = np.frombuffer(hashlib.sha256(text.encode()).digest(), np.int32, _IDENTITY_WORDS)
    return np.concatenate([identity, ids])


def _pack_row(query: np.ndarray, positives: list[np.ndarray], negatives: list[np.ndarray]) -> np.ndarray:
    texts = [query, *positives, *negatives]
    counts = [len(positives), len(texts)]
    first_text = len(counts) + len(texts) + 1  # after the counts and the bounds
    bounds = np.cumsum([first_text, *map(len, texts)])
    return np.concatenate([counts, bounds, *texts])


def encode_rows(files: list[Path], tokenizer: Any, cfg: Config) -> Iterator[np.ndarray]:
    """The array of each `Row`."""
    tokenizer = copy.deepcopy(tokenizer)  # truncating leaves its mark on a tokenizer, and this one is exported

    def encode(texts: list[str], prefix: str, length: int) -> dict[str, np.ndarray]:
        texts = list(dict.fromkeys(texts))
        encoded = tokenizer([prefix + text for text in texts], truncation=True, max_length=length)["input_ids"]
        padding = [tokenizer.pad_token_id]  # an embedding needs a token
        return {text: _pack_text(text, ids or padding) for text, ids in zip(texts, encoded, strict=True)}

    readers = ((common.read_rows if common.holds_rows(file) else table_rows)(file, cfg.encoding) for file in files)
    for rows in common.text_batches(row_texts(where, row) for reader in readers for where, row in reader):
        queries = encode([query for query, _, _ in rows], cfg.query_prefix, cfg.q_len)
        passages = encode([text for _, pos, neg in rows for text in pos + neg], cfg.document_prefix, cfg.d_len)
        for query, pos, neg in rows:
            yield _pack_row(queries[query], [passages[text] for text in pos], [passages[text] for text in neg])


def load_data(paths: list[str], flag_name: str, tokenizer: Any, cfg: Config) -> common.Cache:
    files = common.data_files(paths, flag_name, TABLES)
    key = ("pairs", common.tokenizer_key(tokenizer), cfg.q_len, cfg.d_len, cfg.query_prefix, cfg.document_prefix)
    data = common.Cache(cfg, files, key, np.int32, encode_rows(files, tokenizer, cfg))
    require(len(data), f"{flag_name}: {files[0]} holds no rows")
    return data


def sample_pairs() -> Iterator[dict[str, str]]:
    """A docstring's summary, and its function without the docstring."""
    for node in common.stdlib_definitions():
        summary = " ".join((ast.get_docstring(node) or "").split("\n\n")[0].split())
        if isinstance(node, ast.FunctionDef) and node.body[1:]:
            node.body = node.body[1:]
            yield {"query": summary, "positive": ast.unparse(node)}


def _load_splits(cfg: Config, tokenizer: Any) -> tuple[common.Cache, common.Cache | None]:
    common.use_sample(cfg, "docstrings and their functions", sample_pairs())
    train = load_data(cfg.train_data, "--train_data", tokenizer, cfg)
    valid = load_data(cfg.valid_data, "--valid_data", tokenizer, cfg) if cfg.valid_data else None
    return train, valid


# ---------------------------------------------------------------- The model


def load_tokenizer(cfg: Config, config: Any) -> Any:
    tokenizer = common.load_tokenizer(cfg, config)
    tokenizer.padding_side = "right"  # as in training: padding on the left would move the first token
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    most = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", math.inf))
    least = tokenizer.num_special_tokens_to_add() + 1
    for name, length in (("q_len", cfg.q_len), ("d_len", cfg.d_len)):
        require(least <= length <= most, f"--{name} must be from {least} to {most} for this model, not {length}")
    return tokenizer


def build_model(cfg: Config, config: Any, world: World) -> Any:
    common.pick_attention(cfg, config, world, None)
    config.use_cache = False
    auto_class = AutoModelForTextEncoding if config.is_encoder_decoder else AutoModel
    model = common.load_model(cfg, auto_class, config).to(world.device)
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
    sums = np.zeros(5)
    for tile in common.batched(range(world.rank, Q, world.size), 256):
        for query, scores in zip(tile, (table[tile] @ table[Q:N].T / cfg.temperature).cpu().numpy(), strict=True):
            sums += query_scores(scores, batch.positives[query])
    totals = common.to_device(sums / Q, world.device)
    dist.all_reduce(totals)
    return dict(zip(("valid_loss", "recall@1", "recall@10", "mrr@10", "ndcg@10"), totals.tolist(), strict=True))


@common.on_rank_zero
def export(model: Any, tokenizer: Any, cfg: Config, name: str) -> None:
    """A Hugging Face folder, with the small files that tell sentence-transformers how to pool and normalise."""
    modes = {"mean": "mean_tokens", "cls": "cls_token", "last": "lasttoken"}
    modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(modules.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": cfg.d_len, "do_lower_case": False},
        "config_sentence_transformers.json": {"prompts": {"query": cfg.query_prefix, "document": cfg.document_prefix}},
        "1_Pooling/config.json": {"word_embedding_dimension": model.config.hidden_size}
        | {f"pooling_mode_{mode}": pooling == cfg.pooling for pooling, mode in modes.items()},
    }
    with common.whole_folder(Path(cfg.output_dir, name)) as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        for path in modules:
            (folder / path).mkdir(exist_ok=True)
        for path, content in files.items():
            (folder / path).write_text(json.dumps(content, indent=2))


# ---------------------------------------------------------------- Flags and start-up

_HELP_GROUPS = {
    "The batch": ("batch_size", "chunk_sizes", "num_negatives", "temperature"),
    "From a text to a vector": ("q_len", "d_len", "pooling", "query_prefix", "document_prefix"),
}


def _check_flags(cfg: Config) -> None:
    cfg.at_least(1e-6, "temperature")
    sizes = cfg.chunk_sizes
    valid = len(sizes) <= 2 and (min(sizes) > 0 or set(sizes) == {-1})
    require(valid, "--chunk_sizes takes one positive number, two (query and document), or -1 for no cache")


def _open_run(cfg: Config, world: World, train: common.Cache, valid: common.Cache | None) -> common.Checkpoints:
    """Settle the global batch, take the output folder, and say what will happen."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # it stalls to make a plan for each new shape
    idle = {"batch_size": cfg.global_batch_size > 0}
    cfg.global_batch_size = cfg.global_batch_size or cfg.batch_size * world.size
    fixed = ("pooling", "q_len", "d_len", "query_prefix", "document_prefix")
    checkpoints = common.Checkpoints(cfg, world, fixed, judge=valid and valid.digest, train_data=train.digest)
    common.announce(cfg, world, cfg.max_steps, len(train), "rows", idle)
    return checkpoints


if __name__ == "__main__":
    main()
