"""latent_gpt2.py's column head beside its plain head, on GPT-2 124M."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import stand_ins
from race import ON_GPU, TINY, Contender, Race, ours
from stand_ins import sized
from transformers import GPT2Config

LENGTH, SIDE = (32 if TINY else 529), 24  # patches of a strip, and pixels along a patch
MICRO_BATCH, BATCH = (24, 96) if ON_GPU else (2, 2)


def races(options: argparse.Namespace, scratch: Path) -> Iterator[Race]:
    config = sized(GPT2Config())
    (scratch / "book.txt").write_text("\n\n".join(stand_ins.texts(300, 150, 0)))
    shared = {
        "backbone_path": stand_ins.model_folder(scratch / "backbone", config),
        "from_scratch": True,
        "train_data": scratch / "book.txt",
        "cache_dir": scratch / "cache",
        "binary": True,
        "max_seq_length": LENGTH,
        "batch_size": BATCH,
        "sub_size": MICRO_BATCH,
        "compile": options.compile,
    }
    contenders = []
    for head in ("plain", "columns"):
        flags = shared | {"head": head, "output_dir": scratch / f"pixels-{head}"}
        contenders.append(Contender(f"latent_gpt2.py --head {head}", ours, ("latent_gpt2", flags), options.compile))
    width, patches = config.n_embd, BATCH * LENGTH
    flops = 6 * patches * (config.n_layer * (12 * width + LENGTH) + 2 * SIDE**2) * width  # with the plain head
    yield Race("Pixels, plain head", "patches", patches, flops, contenders)
