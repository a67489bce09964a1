"""Tiny sentence-transformers models, and the retriever's jobs and parts as its tests use them."""

import json

import tiny
import torch
import transformers as hf

import grad_cache


def read(path):
    return json.loads(path.read_text())


def sentence_model(base, folder, pooling="cls", dense=(), normalize=True, old=False, length=40, lower=False, **options):
    """Saved by sentence-transformers itself, and with `old` rewritten as its releases before 5.4 saved."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    parts = [modules.Transformer(str(base), max_seq_length=length), modules.Pooling(16, pooling)]
    parts += [modules.Dense(*sizes) for sizes in zip((16, *dense), dense, strict=False)]
    parts += [modules.Normalize()] if normalize else []
    SentenceTransformer(modules=parts, device="cpu", **options).save(str(folder), False, create_model_card=False)
    if old:
        listed = read(folder / "modules.json")
        for module in listed:
            module["type"] = f"sentence_transformers.models.{module['type'].rpartition('.')[2]}"
        (folder / "modules.json").write_text(json.dumps(listed))
        (folder / "sentence_bert_config.json").write_text(
            json.dumps({"max_seq_length": length, "do_lower_case": lower})
        )
        switches = {"mean": "mean_tokens", "cls": "cls_token", "lasttoken": "lasttoken", "max": "max_tokens"}
        settings = {f"pooling_mode_{switch}": name == pooling for name, switch in switches.items()}
        (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 16} | settings))
        for file in folder.glob("*_Dense/model.safetensors"):
            torch.save(hf.modeling_utils.load_state_dict(str(file)), file.with_name("pytorch_model.bin"))
            file.unlink()
    return folder


def retriever(assets, valid=False):
    """A job that leaves the lengths to the model."""
    job = tiny.Job("grad_cache", assets, valid)
    del job.flags[job.flags.index("--q_len") : job.flags.index("--num_negatives")]
    return job


def opened(model, **flags):
    """The flags, as the model settles them, and the source."""
    cfg = grad_cache.Config(str(model), **flags)
    return cfg, grad_cache.open_source(cfg)


def load(assets, path, **flags):
    """A file as --train_data of the tiny BERT."""
    cfg, source = opened(assets / "bert", train_data=[str(path)], cache_dir=str(path.parent / "cache"), **flags)
    return grad_cache.load_splits(cfg, source)[0]
