"""Tiny causal models of other families than GPT-2, and the causal trainer's view of a corpus."""

import torch
import transformers as hf
from tiny import save

import common
import gpt2_pretrain
from trainer_io import models

SHAPE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
GROUPED = {"num_key_value_heads": 1, "head_dim": 8}
FAMILIES = {  # the settings of each, and whether its loss can be tiled
    "llama": (GROUPED | {"attention_dropout": 0.3}, True),
    "qwen3": (GROUPED | {"tie_word_embeddings": True}, True),
    "gpt_neox": ({}, True),
    "mistral": (GROUPED | {"sliding_window": 4}, True),
    "gemma2": (GROUPED | {"final_logit_softcapping": 30.0}, False),
    "phi": ({}, False),  # its head has a bias, which starts at zero
    "granite": ({"logits_scaling": 2.0}, False),
}


def build(family, folder, assets, tokenizer=None, **settings):
    tokenizer = tokenizer or hf.AutoTokenizer.from_pretrained(assets / "gpt2")
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = hf.AutoConfig.for_model(family, **SHAPE | ids | settings)
    save(folder, hf.AutoModelForCausalLM.from_config, config, tokenizer)
    return folder


def windows_of(paths, model, size=4, vocabulary=400, **flags):
    """The training windows of one path or a list, under the tokenizer of `model`. The cache goes beside the first."""
    paths = paths if isinstance(paths, list) else [paths]
    cfg = gpt2_pretrain.Config(str(model), cache_dir=str(paths[0].parent / ".cache"), block_size=size, **flags)
    cfg.train_data = list(map(str, paths))
    source = models.Source(cfg)
    source.config.vocab_size = vocabulary
    source.load_tokenizer()
    return gpt2_pretrain.load_splits(cfg, source)[0]


def tokens_of(windows):
    """All ids of the corpus, with those that fill no window."""
    return windows.read(0, windows.starts[-1]).tolist()


def rows_of(windows):
    """All windows (B, T + 1), as the model gets them."""
    alone = common.World(0, 1, torch.device("cpu"), torch.float32)
    return torch.cat([batch.windows for batch in windows.micro_batches(range(len(windows)), alone)])


def opening_tokenizer(assets):
    """It puts <s> before each text, as Llama's does."""
    tokenizer = hf.AutoTokenizer.from_pretrained(assets / "gpt2")
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_bos_token = True
    return tokenizer
