"""From texts to what a causal model or a T5 generates after them, a batch at a time."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import common
import t5_span
from common import Json, require
from trainer_io import kernels, models

USUAL_LENGTH = 512  # a batch of longer sources has fewer rows


def is_t5(config: Any) -> bool:
    return config.model_type in ("t5", "mt5") and config.is_encoder_decoder


class Generator:
    """Generates up to `count` tokens, with the settings in `sampling` and none of the model's own.

    A causal model sees its last `window` tokens, by default as many as it has positions.
    """

    def __init__(self, source: models.Source, window: int | None, count: int, sampling: Json) -> None:
        config, self.count, self.sampling = source.config, count, sampling
        self.is_t5 = is_t5(config)
        is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
        problem = f"--model_name_or_path must be a causal model or a whole T5, and this is {config.architectures}"
        require(is_causal or self.is_t5, problem)
        positions = getattr(config, "max_position_embeddings", sys.maxsize)
        self.window = positions if self.is_t5 else window or positions
        require(self.window <= positions, f"--block_size must be at most the model's {positions:,} positions")

        self.tokenizer = tokenizer = source.load_tokenizer()
        self.require_embedded = source.require_embedded
        self.device = common.pick_device()
        self.dtype = common.pick_dtype(source.cfg.precision, self.device)
        self.model = source.load_model(AutoModelForSeq2SeqLM if self.is_t5 else AutoModelForCausalLM)
        self.model.eval().to(self.device)
        require(self.is_t5 or self._is_causal(), f"--model_name_or_path is a {config.model_type} that is not causal")
        kernels.keep_in_fp32(self.model.get_output_embeddings(), self.device)  # in bf16, the likeliest tokens would tie

        self.opening = [] if self.is_t5 else models.opening_ids(tokenizer)
        self.end: Any = models.end_id(tokenizer)
        self.unknown = models.unknown_id(tokenizer)
        added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.specials = added | set(tokenizer.all_special_ids)
        stated = self.model.generation_config.eos_token_id  # a chat model has more than one end
        self.ends = set(stated if isinstance(stated, list) else [stated]) & self.specials
        self.sentinels = {token for token in self.specials if "<extra_id_" in tokenizer.decode([token])}
        self.encode_sources = t5_span.supervised_encoder(tokenizer) if self.is_t5 else None

    @torch.no_grad()
    def _is_causal(self) -> bool:
        """transformers will also put a causal head on BERT, whose first token goes on seeing the second."""
        one, other = self.model(torch.tensor([[2, 2], [2, 3]], device=self.device)).logits[:, 0]
        return torch.allclose(one, other, rtol=1e-4, atol=1e-4)

    def can_pad(self) -> bool:
        """Whether a row's scores are the same with padding. Some models count positions from the padding's start."""
        row, settings = [3, 4], {"max_new_tokens": 1, "output_scores": True}
        alone, padded = (self._call_model(rows, **settings).scores[0][0] for rows in ([row], [row, row * 3]))
        return torch.allclose(alone, padded, rtol=1e-4, atol=1e-3)

    def encode(self, text: str) -> list[int]:
        """A T5's source as t5_span.py trains on it, or the beginning of a causal model's text."""
        if self.encode_sources:
            ids = [*self.encode_sources([text.strip()])[0], self.end]
        else:
            ids = self.opening + self.tokenizer(text, add_special_tokens=False).input_ids
        require(ids or self.end is not None, "this tokenizer has no token to begin a text with; give --prompt")
        self.require_embedded(ids)
        return ids or [self.end]  # a document begins after an end

    def truncated(self, ids: list[int], length: int) -> list[int]:
        """A T5 keeps the start and the end-of-text token. A causal model keeps the end and the opening token."""
        if len(ids) <= length:
            return ids
        if self.is_t5:
            return ids[: length - 1] + ids[-1:]
        opening = self.opening[: length - 1]
        return opening + ids[len(opening) - length :]

    def decode(self, ids: list[int], left_out: set[int]) -> str:
        """Many models have more outputs than their tokenizer has tokens."""
        size = len(self.tokenizer)
        kept = [token for token in ids if token < size and token not in left_out]
        return self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)

    def prediction(self, prompt: list[int], new: list[int]) -> str:
        """What `new` adds to the prompt. Decoded alone, a SentencePiece model's continuation would lose its space."""
        left_out = self.specials - self.sentinels  # a sentinel says which gap a span fills
        if self.is_t5:
            return self.decode(new, left_out)
        before, whole = self.decode(prompt, left_out), self.decode(prompt + new, left_out)
        return whole.removeprefix(os.path.commonprefix([before, whole]))

    def _call_model(self, rows: Sequence[list[int]], **settings: Any) -> Any:
        """A causal model goes on from the last column, so its rows are padded on the left."""
        tensors = [torch.tensor(row, device=self.device) for row in rows]
        ids, mask = (
            torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_side="right" if self.is_t5 else "left")
            for parts in (tensors, [torch.ones_like(row) for row in tensors])
        )
        settings |= {"eos_token_id": sorted(self.ends) or None, "return_dict_in_generate": True}
        with common.or_fail(torch.OutOfMemoryError, "the GPU is full", "lower --batch_size"):
            return self.model.generate(ids, attention_mask=mask, **settings)

    def generate(self, prompts: Sequence[list[int]]) -> list[list[int]]:
        """The ids that follow each prompt, up to its end token and with that."""
        outputs: list[list[int]] = [[] for _ in prompts]
        unfinished, left = list(range(len(prompts))), self.count
        while unfinished and left:
            rows = [self.truncated(prompts[index] + outputs[index], self.window) for index in unfinished]
            width = max(map(len, rows))
            # Once the window is full, each token moves every position, so no cache outlives it.
            count = min(left, self.window - width + 1)
            with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                sequences = self._call_model(rows, max_new_tokens=count, **self.sampling).sequences
            first_new = 1 if self.is_t5 else width  # a T5's output begins with the decoder's start token
            for index, new in zip(unfinished, sequences[:, first_new:].tolist(), strict=True):
                length = next((number for number, token in enumerate(new, 1) if token in self.ends), len(new))
                outputs[index] += new[:length]
            unfinished = [index for index in unfinished if outputs[index][-1] not in self.ends]
            left -= count
        return outputs

    def generate_all(self, prompts: list[list[int]], batch_size: int) -> list[list[int]]:
        """As `generate`, in batches of like lengths, which need little padding."""
        waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        outputs: dict[int, list[int]] = {}
        while waiting:
            size = max(1, batch_size * USUAL_LENGTH // max(USUAL_LENGTH, len(prompts[waiting[0]])))
            batch, waiting = waiting[:size], waiting[size:]
            outputs.update(zip(batch, self.generate([prompts[index] for index in batch]), strict=True))
        return [outputs[index] for index in range(len(prompts))]
