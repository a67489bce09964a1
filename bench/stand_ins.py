"""Models of the real shapes and texts of realistic lengths, made with no network. Each word is one token."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import BertConfig, GPT2Config, LlamaConfig, MT5Config, PreTrainedTokenizerFast

TINY = bool(os.environ.get("TINY"))  # a rehearsal, whose figures mean nothing
# The models of the recipes in run/, which are known here with no network.
SHAPES = {
    "bert-base-uncased": BertConfig(),
    "gpt2": GPT2Config(),
    "gpt2-medium": GPT2Config(n_embd=1024, n_layer=24, n_head=16),
    "meta-llama/Llama-2-7b-hf": LlamaConfig(max_position_embeddings=4096),
    "google/mt5-large": MT5Config(d_model=1024, d_ff=2816, num_layers=24, num_decoder_layers=24, num_heads=16),
}
WORDS = 30_000  # of a tokenizer; a model's table may have more rows


def sized(config: Any) -> Any:
    """The model's real shape, or a tiny one for a rehearsal."""
    tiny = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 30_200}
    tiny |= {"bos_token_id": 1, "eos_token_id": 1}
    tiny |= {"intermediate_size": 32, "d_ff": 32, "d_kv": 8, "num_decoder_layers": 1}
    config.update({name: value for name, value in tiny.items() if TINY and hasattr(config, name)})
    return config


def model_folder(folder: Path, config: Any, words: int = WORDS) -> str:
    """A config and a tokenizer: enough for --from_scratch."""
    extra = [f"<extra_id_{index}>" for index in range(100)]
    pieces = ["<pad>", "</s>", "<unk>", *(f"w{index}" for index in range(words)), *extra]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(pieces)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    )
    tokenizer.save_pretrained(folder)
    config.save_pretrained(folder)
    return str(folder)


def known_model(name: str, scratch: Path) -> str:
    """A folder in the place of a name in SHAPES, with the words w0 to w9. Any other model stands for itself."""
    is_known = name in SHAPES and not Path(name).exists()
    return model_folder(scratch / "model", sized(SHAPES[name]), words=10) if is_known else name


def texts(count: int, median_words: int, seed: int) -> list[str]:
    """Log-normal lengths, spread as SQuAD's questions and passages are."""
    rng = np.random.default_rng(seed)
    lengths = np.ceil(rng.lognormal(np.log(median_words), 0.4, count)).astype(int)
    return [" ".join(f"w{index}" for index in rng.integers(0, WORDS, [length])) for length in lengths]
