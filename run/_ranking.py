"""The exact search that scoring and mining share.

The corpus streams past the queries in blocks, and each query keeps its best few, so no table of its vectors is held.
Under torchrun the ranks take whole blocks in turn, which leaves the result the same.

Shapes: Q queries, K hits of a query, D embedding width.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import common
import grad_cache
from common import World, require

BLOCK = 1024  # texts embedded at a time
_SPAN, _ROWS = 32, 128  # blocks and queries ranked at a time; picking the best from long rows costs least for a score
_MODEL_FILE = "config_sentence_transformers.json"


class Encoder:
    """Gives vectors whose dot products rank as sentence-transformers ranks with this model."""

    def __init__(self, cfg: grad_cache.Config, config: Any, tokenizer: Any, world: World) -> None:
        self.world, self._cfg, self._tokenizer = world, cfg, tokenizer
        source = grad_cache.source_of(cfg)
        self._normalizes = bool(source.paths("Normalize"))
        self._width = source.files[_MODEL_FILE].get("truncate_dim")
        self._similarity = source.files[_MODEL_FILE].get("similarity_fn_name")
        if self._similarity == "euclidean" and self._normalizes and self._width is None:
            self._similarity = "cosine"  # which ranks unit vectors in the same order
        problem = f"--model_name_or_path {cfg.model_name_or_path} ranks by {self._similarity}, which this search lacks"
        is_lacking = self._similarity in ("euclidean", "manhattan", "maxsim", "meanmaxsim")
        require(not is_lacking, f"{problem}; set similarity_fn_name to cosine or dot in its {_MODEL_FILE}")
        if self._similarity == "dot":
            common.say("ranking by the dot product, as the model says")
        if self._width is not None:
            common.say(f"ranking by the first {self._width} dimensions, as the model says")
        self._model = grad_cache.build_model(cfg, config, world).eval()

    def embed(self, texts: list[str], kind: str) -> Tensor:
        """Of the `kind` "query" or "document", on this rank alone."""
        vectors = grad_cache.embed_texts(
            self._model, self._tokenizer, texts, kind, self._cfg, self.world, normalize=self._normalizes
        )
        vectors = vectors[:, : self._width]  # sentence-transformers, too, truncates after its Normalize module
        return vectors.contiguous() if self._similarity == "dot" else F.normalize(vectors, dim=1)

    def blocks(self, texts: Iterable[str], kind: str, total: int) -> Iterator[tuple[int, Tensor]]:
        """This rank's blocks: where each starts, and its vectors."""
        with common.progress(f"{kind} vectors", " texts", total, disable=self.world.rank > 0) as bar:
            for number, block in enumerate(common.batched(texts, BLOCK)):
                if number % self.world.size == self.world.rank:
                    yield number * BLOCK, self.embed(block, kind)
                bar.update(len(block))

    def vectors(self, texts: list[str], kind: str) -> Tensor:
        """Of all `texts`, on every rank."""
        table = None
        for start, vectors in self.blocks(texts, kind, len(texts)):
            if table is None:
                table = vectors.new_zeros(len(texts), vectors.shape[1])
            table[start : start + len(vectors)] = vectors
        width = common.to_device([0 if table is None else table.shape[1]], self.world.device)
        dist.all_reduce(width, dist.ReduceOp.MAX)  # a rank that got no block has yet to learn it
        if table is None:
            table = torch.zeros(len(texts), int(width), device=self.world.device)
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


def _in_order(scores: Tensor, places: Tensor, k: int) -> tuple[Tensor, Tensor]:
    places, order = places.sort(dim=1)
    scores, order = scores.gather(1, order).sort(dim=1, descending=True, stable=True)
    return scores[:, :k], places.gather(1, order[:, :k])


def best(scores: Tensor, places: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each row's k highest scores, and their places in the corpus. Of equal scores the earlier place wins."""
    if scores.shape[1] <= k:
        return _in_order(scores, places, k)
    top, columns = scores.topk(k + 1)
    top_places = places.gather(1, columns)
    # topk orders a tie, and cuts through one, as it likes. Only the rows where that happened are sorted.
    is_tie = top[:, :-1] == top[:, 1:]  # (Q, K)
    has_tie, cuts_tie = is_tie.any(dim=1), is_tie[:, -1]
    top_places[has_tie, :k] = _in_order(top[has_tie], top_places[has_tie], k)[1]
    top_places[cuts_tie, :k] = _in_order(scores[cuts_tie], places[cuts_tie], k)[1]
    return top[:, :k], top_places[:, :k]


def nearest(
    queries: Tensor,
    blocks: Iterable[tuple[int, Tensor]],
    k: int,
    ceilings: Tensor | None = None,
    barred: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The scores (Q, K) and places (Q, K) of each query's best documents, among the `blocks` of all ranks.

    Left out are those that score above the query's ceiling (Q,), and the `barred` pairs (N, 2) of a query and a place.
    Where fewer than k remain, the last scores are -inf.
    """
    scores = queries.new_full((len(queries), k), -math.inf)
    places = torch.zeros_like(scores, dtype=torch.int64)
    tiles = [slice(first, first + _ROWS) for first in range(0, len(queries), _ROWS)]

    def keep_best(rows: slice, more_scores: list[Tensor], more_places: list[Tensor]) -> None:
        scores[rows], places[rows] = best(torch.cat(more_scores, dim=1), torch.cat(more_places, dim=1), k)

    for span in common.batched(blocks, _SPAN):
        span_places = torch.cat([torch.arange(start, start + len(vectors)) for start, vectors in span]).to(places)
        if barred is not None:
            barred_rows, barred_places = barred[torch.isin(barred[:, 1], span_places)].T.contiguous()
            barred_columns = torch.searchsorted(span_places, barred_places)
        for rows in tiles:
            # A product for each block, so that its last bits do not depend on which blocks this rank has.
            new = torch.cat([queries[rows] @ vectors.T for _, vectors in span], dim=1)
            if ceilings is not None:
                new.masked_fill_(new > ceilings[rows, None], -math.inf)
            if barred is not None:
                here = (barred_rows >= rows.start) & (barred_rows < rows.stop)
                new[barred_rows[here] - rows.start, barred_columns[here]] = -math.inf
            new_scores, new_places = best(new, span_places.expand_as(new), k)
            keep_best(rows, [scores[rows], new_scores], [places[rows], new_places])
    if dist.get_world_size() > 1:
        for rows in tiles:
            keep_best(rows, _of_all_ranks(scores[rows]), _of_all_ranks(places[rows]))
    return scores, places


def _of_all_ranks(mine: Tensor) -> list[Tensor]:
    parts = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, mine)
    return parts
