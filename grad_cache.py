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
from common import World, flag, require


@dataclass
class Config(common.Flags):
    model_name_or_path: str = flag("bert-base-uncased", "Hugging Face encoder, by name or folder")
    output_dir: str = flag("out/grad_cache", "where the run's files go")
    max_steps: int = flag(10_000, "length of the run; 0 only evaluates")
    lr: float = flag(5e-5, "peak learning rate; it falls on a cosine to a tenth")
    batch_size: int = flag(256, "queries in a step, on each rank")
    global_batch_size: int = flag(0, "queries in a step, over all ranks; replaces --batch_size")
    chunk_sizes: list[int] = flag(
        [32], "full-length texts in memory at once: one number, or query and document; -1: all"
    )
    q_len: int = flag(128, "most tokens of a query")
    d_len: int = flag(256, "most tokens of a document")
    num_negatives: int = flag(1, "most hard negatives drawn from a row in a step")
    pooling: Literal["mean", "cls", "last"] = flag("mean", "how token states become one vector")
    temperature: float = flag(0.05, "cosine similarities are divided by this")
    query_prefix: str = flag("", "text put before every query, such as 'query: '")
    document_prefix: str = flag("", "text put before every document, such as 'passage: '")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "num_negatives global_batch_size")
        self.at_least(1, "batch_size q_len d_len")
        self.at_least(1e-6, "temperature")
        sizes = self.chunk_sizes
        valid = len(sizes) <= 2 and (min(sizes) > 0 or set(sizes) == {-1})
        require(valid, "--chunk_sizes takes one positive number, two (query and document), or -1 for no cache")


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

    # Phase 1: embed. Without a graph, a chunk leaves only its embeddings behind.
    embeddings = []
    for chunk, seed in zip(chunks, seeds, strict=True):
        torch.manual_seed(seed)
        with torch.no_grad():
            embeddings.append(encode(chunk))

    # Phase 2: differentiate the loss, as far back as the embeddings. This gradient is the cache.
    loss, cache = loss_and_gradient(torch.cat(embeddings))

    # Phase 3: replay each chunk with a graph, and let the chain rule carry its part of the cache to the weights.
    for chunk, seed, gradient in zip(chunks, seeds, cache.split([len(e) for e in embeddings]), strict=True):
        torch.manual_seed(seed)
        encode(chunk).backward(gradient)
    return loss


def info_nce(
    queries: Tensor, passages: Tensor, positives: Sequence[Sequence[int]], temperature: float, tile: int = 256
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed InfoNCE loss, and its gradients for `queries` (Q, D) and `passages` (P, D).

    positives[i][0] is the passage that query i has to find. The rest of positives[i] also answer it, so they are not
    its negatives. Only `tile` rows of the (Q, P) scores exist at a time.
    """

    def cells(pairs: list[tuple[int, int]]) -> tuple[Tensor, ...]:  # indexing by lists would make the host wait
        return torch.tensor(pairs, dtype=torch.int64).view(-1, 2).to(queries.device, non_blocking=True).unbind(1)

    loss, d_queries, d_passages = queries.new_zeros(()), torch.empty_like(queries), torch.zeros_like(passages)
    for start in range(0, len(queries), tile):
        rows, answers = slice(start, start + tile), positives[start : start + tile]
        targets = cells([(row, found[0]) for row, found in enumerate(answers)])
        others = cells([(row, passage) for row, found in enumerate(answers) for passage in found[1:]])
        scores = (queries[rows] / temperature) @ passages.T  # (tile, P)
        scores[others] = scores.new_full((), -math.inf)
        scores = scores.log_softmax(dim=1)
        loss -= scores[targets].sum()
        d_scores = scores.exp_()  # cross-entropy's gradient is the softmax, less one at the target
        d_scores[targets] -= 1
        d_queries[rows] = d_scores @ passages / temperature
        d_passages.addmm_(d_scores.T, queries[rows], alpha=1 / temperature)
    return loss, d_queries, d_passages


# ---------------------------------------------------------------- The loss of a batch

CPU_CHUNK_TOKENS = 2048  # larger chunks fall out of a CPU's caches and run slower


class Batch(NamedTuple):
    queries: list[np.ndarray]  # token ids
    passages: list[np.ndarray]  # token ids of the distinct passages
    positives: list[list[int]]  # for each query, the passages that answer it


class Chunk(NamedTuple):
    places: Tensor  # (C,) where its texts stand among all N
    ids: Tensor  # (C, T), padded on the right
    lengths: Tensor  # (C,)
    padded: bool = True  # if not, attention needs no mask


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


def embed(model: Any, pooling: str, dtype: torch.dtype, chunk: Chunk) -> Tensor:
    """The states (C, T, D) pooled to unit vectors (C, D), in the precision of the weights."""
    mask = torch.arange(chunk.ids.shape[1], device=chunk.ids.device) < chunk.lengths[:, None]  # (C, T)
    with torch.autocast(chunk.ids.device.type, dtype, enabled=dtype != torch.float32):
        states = model(input_ids=chunk.ids, attention_mask=mask.long() if chunk.padded else None).last_hidden_state
    if pooling == "mean":
        pooled = (states.to(model.dtype) * mask[..., None]).sum(dim=1)  # normalising removes the length
    else:
        pooled = states[torch.arange(len(states), device=states.device), chunk.lengths - 1 if pooling == "last" else 0]
    return F.normalize(pooled.to(model.dtype), dim=-1)


def share(embeddings: Tensor, places: Tensor, texts: int) -> Tensor:
    """Every rank's embeddings in one table (N + 1, D). The last row takes the filler."""
    table = embeddings.new_zeros(texts + 1, embeddings.shape[1]).index_copy_(0, places, embeddings)
    dist.all_reduce(table)  # each row is zero on all ranks but one, so the sum is a gather of unequal shares
    return table


def batch_backward(model: Any, batch: Batch, cfg: Config, world: World, scaler: torch.amp.GradScaler) -> Tensor:
    """Add this rank's part of the global batch's gradient to `.grad`, and return its part of the mean loss."""
    chunks = make_chunks(batch, cfg, world, model.config.pad_token_id or 0)
    places = torch.cat([chunk.places for chunk in chunks])
    Q, N = len(batch.queries), len(batch.queries) + len(batch.passages)
    mine = slice(world.rank, Q, world.size)

    def loss_and_gradient(embeddings: Tensor) -> tuple[Tensor, Tensor]:
        table = share(embeddings, places, N)
        gradient = torch.zeros_like(table)
        loss, gradient[mine], gradient[Q:N] = info_nce(table[mine], table[Q:N], batch.positives[mine], cfg.temperature)
        dist.all_reduce(gradient)  # a passage gets gradient from the queries of every rank
        return loss / Q, scaler.scale(gradient[places] / Q)

    encode = partial(embed, model, cfg.pooling, world.dtype)
    if cfg.chunk_sizes[0] > 0:
        return cached_backward(encode, chunks, loss_and_gradient)
    embeddings = torch.cat([encode(chunk) for chunk in chunks])  # no cache: all graphs at once
    loss, gradient = loss_and_gradient(embeddings.detach())
    embeddings.backward(gradient)
    return loss


# ---------------------------------------------------------------- Data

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


def encode_rows(files: list[Path], tokenizer: Any, cfg: Config) -> Iterator[np.ndarray]:
    """One array a row: the number of positives, the number of texts, the bounds of the texts, and the texts.

    The texts are the query, the positives and the negatives. Each is two words of its hash, then its token ids.
    """
    tokenizer = copy.deepcopy(tokenizer)  # truncating leaves its mark on a tokenizer, and this one is exported

    def encode(texts: list[str], prefix: str, length: int) -> dict[str, np.ndarray]:
        texts = list(dict.fromkeys(texts))
        ids = tokenizer([prefix + text for text in texts], truncation=True, max_length=length)["input_ids"]
        hashes = (np.frombuffer(hashlib.sha256(text.encode()).digest(), np.int32, 2) for text in texts)
        ids = [tokens or [tokenizer.pad_token_id] for tokens in ids]  # an embedding needs a token
        return {text: np.concatenate(parts) for text, *parts in zip(texts, hashes, ids, strict=True)}

    readers = ((common.read_rows if common.holds_rows(file) else table_rows)(file, cfg.encoding) for file in files)
    for rows in common.text_batches(row_texts(where, row) for reader in readers for where, row in reader):
        queries = encode([query for query, _, _ in rows], cfg.query_prefix, cfg.q_len)
        passages = encode([text for _, pos, neg in rows for text in pos + neg], cfg.document_prefix, cfg.d_len)
        for query, pos, neg in rows:
            texts = [queries[query], *(passages[text] for text in pos + neg)]
            bounds = np.cumsum([len(texts) + 3, *map(len, texts)])
            yield np.concatenate([[len(pos), len(texts)], bounds, *texts])


class Row:
    """An array of `encode_rows`. Text 0 is the query; `positives` and `negatives` number the others."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.bounds = array, array[2:]
        self.positives, self.negatives = range(1, 1 + array[0]), range(1 + array[0], array[1])

    def text(self, number: int) -> tuple[bytes, np.ndarray]:
        """Its identity and its token ids."""
        text = self.array[self.bounds[number] : self.bounds[number + 1]]
        return text[:2].tobytes(), text[2:]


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
        passages.update(map(row.text, [positive, *rng.permutation(row.negatives)[: cfg.num_negatives]]))
        targets.append(row.text(positive)[0])
        answers[query].update(row.text(number)[0] for number in row.positives)
    place = {passage: index for index, passage in enumerate(passages)}
    positives = [
        [place[target], *(place[other] for other in answers[query] if other != target and other in place)]
        for (query, _), target in zip(queries, targets, strict=True)
    ]
    return Batch([ids for _, ids in queries], list(passages.values()), positives)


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


# ---------------------------------------------------------------- Training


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


def main() -> None:
    # The data, before the ranks meet.
    cfg = common.parse_flags(Config, __doc__)
    config = common.load_config(cfg)
    tokenizer = load_tokenizer(cfg, config)
    common.use_sample(cfg, "docstrings and their functions", sample_pairs())
    train = load_data(cfg.train_data, "--train_data", tokenizer, cfg)
    valid = load_data(cfg.valid_data, "--valid_data", tokenizer, cfg) if cfg.valid_data else None

    # The run.
    world, stop = common.join_ranks(cfg, tf32=False), common.StopFlag()  # TF32 would round the scores
    idle = {"batch_size": cfg.global_batch_size}
    cfg.global_batch_size = cfg.global_batch_size or cfg.batch_size * world.size
    fixed = "pooling q_len d_len query_prefix document_prefix"
    checkpoints = common.Checkpoints(cfg, world, fixed, judge=valid and valid.digest, train_data=train.digest)
    start, steps = checkpoints.step, cfg.max_steps
    common.announce(cfg, world, steps, len(train), "rows", idle)

    # The model. No DDP, since ranks run different numbers of chunks: all gradients are views of one buffer.
    model = build_model(cfg, config, world)
    if cfg.compile:
        common.compile_blocks(model, dynamic=True)
    parameters = [p for name, p in model.named_parameters() if not name.startswith("pooler.")]
    gradients = torch.zeros(sum(p.numel() for p in parameters), device=world.device)
    for parameter, view in zip(parameters, gradients.split([p.numel() for p in parameters]), strict=True):
        parameter.grad = view.view_as(parameter)
    optimizer = torch.optim.AdamW(common.decay_groups(parameters, cfg.weight_decay), fused=True)
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)
    checkpoints.attach(model, [optimizer], scaler)

    # The loop.
    log = common.Log(cfg, world, start, steps)
    if valid and (start == 0 or steps == 0):
        log.evaluation(start, evaluate(model, valid, cfg, world))
    for step in range(start + 1, steps + 1):
        common.seed_step(cfg.seed, step, world.rank)
        gradients.zero_()
        part = batch_backward(model, training_batch(train, step, cfg), cfg, world, scaler)
        dist.all_reduce(gradients)  # a sum: the loss is already divided by the global batch

        scaler.unscale_(optimizer)
        grad_norm = nn.utils.clip_grad_norm_(parameters, cfg.max_grad_norm or math.inf).item()
        common.require_finite(step, grad_norm, scaler)
        lr = common.learning_rate(step, steps, cfg.warmup, cfg.lr, cfg.lr / 10)
        for group in optimizer.param_groups:
            group["lr"] = lr
        scaler.step(optimizer)
        scaler.update()

        totals = torch.stack([part, part.new_full((), stop.raised and step < steps)])
        dist.all_reduce(totals)  # the global batch's loss, and whether any rank got a signal
        loss, stopping = totals.tolist()
        log.train(step, loss=loss, grad_norm=grad_norm, lr=lr)
        if valid and common.due(step, cfg.eval_steps, steps):
            log.evaluation(step, scores := evaluate(model, valid, cfg, world))
            if checkpoints.improved(-scores["ndcg@10"]):
                export(model, tokenizer, cfg, "best")
        if stopping or common.due(step, cfg.save_steps, steps):
            checkpoints.save(step, stopping > 0)
        if stopping:
            return log.close(finished=False)
    export(model, tokenizer, cfg, "final")
    log.close(finished=True)


if __name__ == "__main__":
    main()
