"""Tiny T5s of each family, and a file as t5_span.py reads it."""

import json

import torch
import transformers as hf

import t5_span


def build_t5(kind, folder, assets):
    """With a config.json as transformers 4 wrote it."""
    tokenizer = hf.AutoTokenizer.from_pretrained(assets / ("mt5" if kind == "mt5" else "t5"))
    tokenizer = hf.ByT5Tokenizer() if kind == "byt5" else tokenizer
    shape = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    shape |= {} if kind == "v1.0" else {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    model_class = hf.MT5ForConditionalGeneration if kind == "mt5" else hf.T5ForConditionalGeneration
    model = model_class(model_class.config_class(vocab_size=len(tokenizer), **shape))
    if kind != "v1.0":
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.to(torch.bfloat16 if kind == "flan" else torch.float32).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": kind == "v1.0"}
    config.pop("scale_decoder_outputs", None)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def corpus(model, path, **flags):
    """The `Corpus` of a file or folder, and the model's tokenizer."""
    cfg = t5_span.Config(str(model), **{"cache_dir": str(path.parent / "cache")} | flags)
    source = t5_span.open_source(cfg)
    cfg.train_data = [str(path)]
    return t5_span.load_splits(cfg, source)[0], source.tokenizer
