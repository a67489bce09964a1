"""The exact search that scoring and mining share.

The corpus streams past the queries in blocks, and each query keeps its best few, so no table of its vectors is held.
Under torchrun the ranks take whole blocks in turn, which leaves the result the same.

Shapes: Q queries, K hits of a query, D embedding width.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import common
import grad_cache
from common import require, say
from trainer_io import cache

BLOCK = 1024  # texts embedded at a time
_SPAN, _ROWS = 32, 128  # blocks and queries ranked at a time; picking the best from long rows costs least for a score


class Encoder:
    """Gives vectors whose dot products rank as sentence-transformers ranks with this model. It joins the ranks."""

    def __init__(self, cfg: grad_cache.Config) -> None:
        source, name = grad_cache.Source(cfg), f"--model_name_or_path {cfg.model_name_or_path}"
        is_cross_encoder = source.is_plain and "ForSequenceClassification" in str(source.config.architectures)
        require(
            not is_cross_encoder, f"{name} is a cross-encoder or a classifier, and gives no vectors; use a bi-encoder"
        )
        longest = 8192 if source.length < 2**24 else 512  # else the model states no limit
        self.cfg, self.source = cfg, grad_cache.open_source(cfg, longest, longest)
        settings = source.files[grad_cache.MODEL_FILE]
        self.normalizes, self.width = "Normalize" in source.layout, settings.get("truncate_dim")
        self.similarity = settings.get("similarity_fn_name") or "cosine"
        if self.similarity == "euclidean" and self.normalizes and self.width is None:
            self.similarity = "cosine"  # which ranks unit vectors in the same order
        problem = f"{name} ranks by {self.similarity}, which this search lacks"
        cure = f"set similarity_fn_name to cosine or dot in its {grad_cache.MODEL_FILE}"
        require(self.similarity not in ("euclidean", "manhattan", "maxsim", "meanmaxsim"), f"{problem}; {cure}")
        say(f"ranking by {self.similarity}" + (f", on the first {self.width} dimensions" if self.width else ""))
        self.world = common.join_ranks(cfg.precision, tf32=False)
        self.model = grad_cache.build_model(cfg, self.source, self.world).eval()
        self.dimensions = self.embed(["a"], "query").shape[1]

    @torch.no_grad()
    def embed(self, texts: list[str], kind: str) -> Tensor:
        """Of the `kind` "query" or "document", on this rank alone."""
        cfg, alone = self.cfg, self.world._replace(rank=0, size=1)
        prefix, length = (cfg.query_prefix, cfg.q_len) if kind == "query" else (cfg.document_prefix, cfg.d_len)
        ids = [np.array(ids) for ids in grad_cache.token_ids(texts, prefix, length, self.source.tokenizer)]
        self.source.require_embedded(np.concatenate(ids).tolist())
        batch = grad_cache.Batch(ids, [], [], []) if kind == "query" else grad_cache.Batch([], ids, [], [])
        chunks = grad_cache.make_chunks(batch, cfg, alone, self.model.config)
        vectors = torch.cat([grad_cache.embed(self.model, cfg.pooling, alone.dtype, chunk) for chunk in chunks])
        vectors = vectors[torch.cat([chunk.indices for chunk in chunks]).argsort()]
        if self.normalizes:
            vectors = F.normalize(vectors)
        vectors = vectors[:, : self.width]  # sentence-transformers, too, truncates after its Normalize module
        return vectors.contiguous() if self.similarity == "dot" else F.normalize(vectors)

    def blocks(self, texts: Iterable[str], kind: str, total: int) -> Iterator[tuple[int, Tensor]]:
        """This rank's blocks: where each starts, and its vectors."""
        texts = cache.progress(texts, f"{kind} vectors", total=total, disable=self.world.rank > 0)
        for number, block in enumerate(common.batched(texts, BLOCK)):
            if number % self.world.size == self.world.rank:
                yield number * BLOCK, self.embed(block, kind)

    def vectors(self, texts: list[str], kind: str) -> Tensor:
        """Of all `texts`, on every rank."""
        table = torch.zeros(len(texts), self.dimensions, device=self.world.device)
        for start, vectors in self.blocks(texts, kind, len(texts)):
            table[start : start + len(vectors)] = vectors
        dist.all_reduce(table)  # each row is zero on all ranks but one
        return table

    def blocks_of(self, table: Tensor) -> Iterator[tuple[int, Tensor]]:
        """As `blocks`, of vectors that every rank has already."""
        for start in range(self.world.rank * BLOCK, len(table), self.world.size * BLOCK):
            yield start, table[start : start + BLOCK]


def distinct(texts: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct texts in their order. Gives each text's number, and whether it is the first to have it."""
    digests = np.fromiter((hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts), "S8")
    _, firsts, groups = np.unique(digests.view(np.int64), return_index=True, return_inverse=True)
    is_first = np.zeros(len(digests), bool)
    is_first[firsts] = True
    return (is_first.cumsum() - 1)[firsts[groups]], is_first


def _in_order(scores: Tensor, indices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    indices, order = indices.sort(dim=1)
    scores, order = scores.gather(1, order).sort(dim=1, descending=True, stable=True)
    return scores[:, :k], indices.gather(1, order[:, :k])


def best(scores: Tensor, indices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each row's k highest scores, and their indices in the corpus. Of equal scores the lower index wins."""
    if scores.shape[1] <= k:
        return _in_order(scores, indices, k)
    top, columns = scores.topk(k + 1)
    top_indices = indices.gather(1, columns)
    # topk orders a tie, and cuts through one, as it likes. Only the rows where that happened are sorted.
    is_tie = top[:, :-1] == top[:, 1:]  # (Q, K)
    has_tie, cuts_tie = is_tie.any(dim=1), is_tie[:, -1]
    top_indices[has_tie, :k] = _in_order(top[has_tie], top_indices[has_tie], k)[1]
    top_indices[cuts_tie, :k] = _in_order(scores[cuts_tie], indices[cuts_tie], k)[1]
    return top[:, :k], top_indices[:, :k]


def nearest(
    queries: Tensor,
    blocks: Iterable[tuple[int, Tensor]],
    k: int,
    ceilings: Tensor | None = None,
    barred: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The scores (Q, K) and indices (Q, K) of each query's best documents, among the `blocks` of all ranks.

    Left out are the `barred` pairs (N, 2) of a query and a document, and what scores above the query's ceiling (Q,).
    Where fewer than k remain, the last scores are -inf. Also gives the number (Q,) that each ceiling left out.
    """
    scores = queries.new_full((len(queries), k), -math.inf)
    indices = torch.zeros_like(scores, dtype=torch.int64)
    skipped = indices.new_zeros(len(queries))
    tiles = [slice(first, first + _ROWS) for first in range(0, len(queries), _ROWS)]

    def keep_best(rows: slice, more_scores: list[Tensor], more_indices: list[Tensor]) -> None:
        scores[rows], indices[rows] = best(torch.cat(more_scores, dim=1), torch.cat(more_indices, dim=1), k)

    for span in common.batched(blocks, _SPAN):
        span_indices = torch.cat([torch.arange(start, start + len(vectors)) for start, vectors in span]).to(indices)
        if barred is not None:
            barred_rows, barred_indices = barred[torch.isin(barred[:, 1], span_indices)].T.contiguous()
            barred_columns = torch.searchsorted(span_indices, barred_indices)
        for rows in tiles:
            # A product for each block, so that its last bits do not depend on which blocks this rank has.
            new = torch.cat([queries[rows] @ vectors.T for _, vectors in span], dim=1)
            if barred is not None:
                here = (barred_rows >= rows.start) & (barred_rows < rows.stop)
                new[barred_rows[here] - rows.start, barred_columns[here]] = -math.inf
            if ceilings is not None:
                is_above = new > ceilings[rows, None]
                skipped[rows] += is_above.sum(dim=1)
                new.masked_fill_(is_above, -math.inf)
            new_scores, new_indices = best(new, span_indices.expand_as(new), k)
            keep_best(rows, [scores[rows], new_scores], [indices[rows], new_indices])
    if dist.get_world_size() > 1:
        for rows in tiles:
            keep_best(rows, _of_all_ranks(scores[rows]), _of_all_ranks(indices[rows]))
    dist.all_reduce(skipped)
    return scores, indices, skipped


def _of_all_ranks(mine: Tensor) -> list[Tensor]:
    parts = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, mine)
    return parts
