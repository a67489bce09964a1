"""Models of the real shapes and texts of realistic lengths, made with no network. Each word is one token."""

from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


def model_folder(folder: Path, config: Any, sentinels: int = 0) -> str:
    """A config and a tokenizer: enough for --from_scratch."""
    extra = [f"<extra_id_{index}>" for index in range(sentinels)]
    words = ["<pad>", "</s>", "<unk>", *(f"w{index}" for index in range(config.vocab_size - 3 - sentinels)), *extra]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    )
    tokenizer.save_pretrained(folder)
    config.save_pretrained(folder)
    return str(folder)


def texts(count: int, median_words: int, seed: int) -> list[str]:
    """Log-normal lengths, spread as SQuAD's questions and passages are."""
    rng = np.random.default_rng(seed)
    lengths = np.ceil(rng.lognormal(np.log(median_words), 0.4, count)).astype(int)
    return [" ".join(f"w{index}" for index in rng.integers(0, 30_000, [length])) for length in lengths]
