"""latent_gpt2.py's column head beside its plain head, on GPT-2 124M."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from transformers import GPT2Config

from bench import stand_ins
from bench.speed.timing import ON_GPU, Job, Variant, ours
from bench.stand_ins import TINY, sized

LENGTH, SIDE = (32 if TINY else 529), 24  # patches of a strip, and pixels along a patch
MICRO_BATCH, BATCH = (24, 96) if ON_GPU else (2, 2)


def jobs(options: argparse.Namespace, scratch: Path) -> Iterator[Job]:
    config = sized(GPT2Config())
    (scratch / "book.txt").write_text("\n\n".join(stand_ins.texts(300, 150, 0)))
    shared = {
        "backbone_path": stand_ins.model_folder(scratch / "backbone", config),
        "from_scratch": True,
        "train_data": scratch / "book.txt",
        "cache_dir": scratch / "cache",
        "binary": True,
        "optim": "AdamW",  # for both, so that only the head differs
        "lr": 1.5e-4,
        "max_seq_length": LENGTH,
        "batch_size": BATCH,
        "sub_size": MICRO_BATCH,
        "compile": options.compile,
    }
    variants = []
    for head in ("plain", "columns"):
        flags = shared | {"head": head, "output_dir": scratch / f"pixels-{head}"}
        variants.append(Variant(f"latent_gpt2.py --head {head}", ours, ("latent_gpt2", flags), options.compile))
    width, patches = config.n_embd, BATCH * LENGTH
    flops = 6 * patches * (config.n_layer * (12 * width + LENGTH) + 2 * SIDE**2) * width  # with the plain head
    yield Job("Pixels, plain head", "patches", patches, flops, variants)
