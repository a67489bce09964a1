"""From texts to what a causal model or a T5 writes after them, a batch at a time."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import common
import t5_span
from common import require

_USUAL_LENGTH = 512  # a batch of longer sources has fewer rows


def is_t5(config: Any) -> bool:
    return config.model_type in ("t5", "mt5") and config.is_encoder_decoder


def require_writes(config: Any) -> None:
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    problem = f"--model_name_or_path must be a causal model or a whole T5, and this is {config.architectures}"
    require(is_causal or is_t5(config), problem)


class Writer:
    """A causal model sees its last `window` tokens, by default as many as it has positions."""

    def __init__(self, cfg: common.Flags, config: Any, window: int | None, count: int, temperature: float) -> None:
        self.is_t5, self.count = is_t5(config), count
        self.tokenizer = tokenizer = common.load_tokenizer(cfg, config)
        positions = getattr(config.get_text_config(), "max_position_embeddings", 0)
        positions = positions if positions > 0 else sys.maxsize
        self.window = sys.maxsize if self.is_t5 else window or positions
        require(self.window <= positions, f"--block_size must be at most the model's {positions:,} positions")

        self.device = common.pick_device()
        self.dtype = common.pick_dtype(cfg.precision, self.device)
        auto_class = AutoModelForSeq2SeqLM if self.is_t5 else AutoModelForCausalLM
        self.model = common.load_model(cfg, auto_class, config).eval().to(self.device)
        require(self.is_t5 or self._is_causal(), f"--model_name_or_path is a {config.model_type} that is not causal")

        self.end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        self.unknown = None if tokenizer.unk_token_id == self.end else tokenizer.unk_token_id  # GPT-2 spells anything
        added = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.specials = added | set(tokenizer.all_special_ids)
        # A chat model has more than one end. A config may also name an id that is plain text to this tokenizer.
        stated = self.model.generation_config.eos_token_id
        self.ends = {self.end, *(stated if isinstance(stated, list) else [stated])} & self.specials
        self.sentinels = {token for token in self.specials if "<extra_id_" in tokenizer.decode([token])}
        self._encode_sources = t5_span.supervised_encoder(tokenizer) if self.is_t5 else None
        self.start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
        self.sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}

    @torch.no_grad()
    def _is_causal(self) -> bool:
        """transformers will also put a causal head on BERT, whose first token goes on seeing the second."""
        one, other = self.model(torch.tensor([[2, 2], [2, 3]], device=self.device)).logits[:, 0]
        return torch.allclose(one, other, rtol=1e-4, atol=1e-4)

    def can_pad(self) -> bool:
        """Whether a row's scores are the same with padding. Some models count positions from the padding's start."""
        row, settings = [3, 4], {"max_new_tokens": 1, "output_scores": True}
        alone, padded = (self._generate(rows, **settings).scores[0][0] for rows in ([row], [row, row * 3]))
        return torch.allclose(alone, padded, rtol=1e-4, atol=1e-3)

    def encode(self, text: str) -> list[int]:
        """A T5's source as t5_span.py trains on it, or the beginning of a causal model's text."""
        if self._encode_sources:
            (ids,) = self._encode_sources([text.strip()])
            return [*ids, self.end]
        ids = self.start + self.tokenizer(text, add_special_tokens=False)["input_ids"]
        require(ids or self.end is not None, "this tokenizer has no token to begin a text with; give --prompt")
        return ids or [self.end]  # a document begins after an end

    def decode(self, ids: list[int], left_out: set[int]) -> str:
        """Many models have more outputs than their tokenizer has tokens."""
        size = len(self.tokenizer)
        return self.tokenizer.decode([token for token in ids if token < size and token not in left_out])

    def _generate(self, rows: Sequence[list[int]], **settings: Any) -> Any:
        """A causal model goes on from the last column, so its rows are padded on the left."""
        width = max(map(len, rows))
        ids = torch.zeros(len(rows), width, dtype=torch.int64)
        mask = torch.zeros_like(ids)
        for number, row in enumerate(rows):
            columns = slice(len(row)) if self.is_t5 else slice(-len(row), None)
            ids[number, columns], mask[number, columns] = torch.tensor(row), 1
        usual: dict[str, Any] = {"do_sample": False, "num_return_sequences": 1, "return_dict_in_generate": True}
        usual |= {"eos_token_id": sorted(self.ends) or None}
        with common.or_fail(torch.OutOfMemoryError, "the GPU is full", "lower --batch_size"):
            return self.model.generate(ids.to(self.device), attention_mask=mask.to(self.device), **usual | settings)

    def write(self, prompts: Sequence[list[int]]) -> list[list[int]]:
        """The ids that follow each prompt, up to its end token and with that."""
        written: list[list[int]] = [[] for _ in prompts]
        unfinished, left = list(range(len(prompts))), self.count
        while unfinished and left:
            rows = [(prompts[number] + written[number])[-self.window :] for number in unfinished]
            width = max(map(len, rows))
            # Once the window is full, each token moves every position, so no cache outlives it.
            count = min(left, self.window - width + 1)
            with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                output = self._generate(rows, max_new_tokens=count, **self.sampling).sequences
            first_new = 1 if self.is_t5 else width  # a T5's output begins with the decoder's start token
            for number, new in zip(unfinished, output[:, first_new:].tolist(), strict=True):
                length = next((place for place, token in enumerate(new, 1) if token in self.ends), len(new))
                written[number] += new[:length]
            unfinished = [number for number in unfinished if written[number][-1] not in self.ends]
            left -= count
        return written

    def write_all(self, prompts: list[list[int]], batch_size: int, bar: Any) -> list[list[int]]:
        """As `write`, in batches of like lengths, which need little padding."""
        waiting = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))
        written: dict[int, list[int]] = {}
        while waiting:
            size = max(1, batch_size * _USUAL_LENGTH // max(_USUAL_LENGTH, len(prompts[waiting[0]])))
            batch, waiting = waiting[:size], waiting[size:]
            written.update(zip(batch, self.write([prompts[number] for number in batch]), strict=True))
            bar.update(len(batch))
        return [written[number] for number in range(len(prompts))]
