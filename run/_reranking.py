"""Score pairs of a query and a passage with a cross-encoder, which reads both at once and so judges them better."""

import torch
import torch.distributed as dist
import transformers
from torch import Tensor

import common
from common import World, require
from trainer_io import cache, kernels, models

BLOCK = 256  # pairs; under torchrun the ranks take whole blocks in turn, which leaves the scores the same
MAX_TOKENS = 512  # of a pair


class Reranker:
    def __init__(self, name: str, world: World) -> None:
        cure = "give a cross-encoder, such as cross-encoder/ms-marco-MiniLM-L6-v2"
        source = models.Source(common.Flags(name), "--reranker", cure)
        config = source.config
        is_reranker = "ForSequenceClassification" in str(config.architectures) and config.num_labels == 1
        require(is_reranker, f"{source.label} does not give a pair one score; {cure}")
        require(not hasattr(config, "auto_map"), f"{source.label} needs code of its own; {cure}")
        kernels.pick_attention(config, world, from_scratch=False)
        self.tokenizer, self.world = source.load_tokenizer(), world
        self.length = min(MAX_TOKENS, self.tokenizer.model_max_length)
        self.model = source.load_model(transformers.AutoModelForSequenceClassification).to(world.device)
        with source.trial(self.model):
            self._scores([("a", "a " * MAX_TOKENS), ("a", "a")])
        self.model.eval()

    @torch.no_grad()
    def _scores(self, pairs: list[tuple[str, str]]) -> Tensor:
        queries, passages = ([text[:100_000] for text in texts] for texts in zip(*pairs, strict=True))
        encoded = self.tokenizer(queries, passages, truncation=True, max_length=self.length)
        by_length = sorted(range(len(pairs)), key=lambda index: len(encoded.input_ids[index]))
        scores = torch.zeros(len(pairs), device=self.world.device)
        for batch in common.batched(by_length, 8 if scores.is_cpu else 64):
            inputs = {name: [values[index] for index in batch] for name, values in encoded.items()}
            with self.world.autocast():
                output = self.model(**self.tokenizer.pad(inputs, return_tensors="pt").to(self.world.device))
            scores[batch] = output.logits[:, 0].float()
        return scores

    def scores(self, pairs: list[tuple[str, str]]) -> list[float]:
        """The logit of each pair, on every rank."""
        scores, world = torch.zeros(len(pairs), device=self.world.device), self.world
        starts = range(world.rank * BLOCK, len(pairs), world.size * BLOCK)
        for start in cache.progress(starts, f"reranked blocks of {BLOCK} pairs", disable=world.rank > 0):
            scores[start : start + BLOCK] = self._scores(pairs[start : start + BLOCK])
        dist.all_reduce(scores)  # each is zero on all ranks but one
        require(scores.isfinite().all(), "--reranker gave a score that is not finite; try --precision fp32")
        return scores.tolist()
