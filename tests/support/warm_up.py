"""Imported once by the server that ranks are forked from, so that no rank has to pay for any of this."""

import contextlib
import gc
import importlib

for name in (
    *("torch.distributed.fsdp", "transformers.optimization", "transformers.hf_argparser", "peft", "pytest"),
    *(
        f"transformers.models.{name}.modeling_{name}"
        for name in ("auto", "bert", "gpt2", "llama", "qwen3", "t5", "mt5")
    ),
    *("transformers.models.auto.tokenization_auto", "torch.utils.serialization", "multiprocessing.synchronize"),
    *("PIL.ImageDraw", "PIL.ImageFont", "PIL.PngImagePlugin", "PIL.features", "common"),
    *(f"trainer_io.{name}" for name in ("log", "models", "cache", "kernels", "host_weights")),
):
    importlib.import_module(name)
with contextlib.suppress(ImportError, AttributeError):  # a table of patterns that the first load or save compiles
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("bert")
gc.freeze()  # else each rank's collector would walk, and so copy, all of these modules
