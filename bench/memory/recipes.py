"""For docs/benchmarks.md: one GPU's estimated peak for each recipe in run/, with the flags that bear on memory.

python bench/memory/recipes.py
python bench/memory/recipes.py --gradient_checkpointing    # any flags are added to each command
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from bench.memory.estimate import KINDS, MB, by_kind, estimate
from bench.tables import header, row

RETRIEVER = "grad_cache.py --model_name_or_path bert-base-uncased --q_len 128 --d_len 256"
T5 = "t5_span.py --model_name google/mt5-large --global_batch_size 128 --micro_batch_size 2 --precision bf16"
PIXELS = (
    "latent_gpt2.py --backbone_path gpt2 --head plain --optim AdamW --batch_size 192 --sub_size 6 --mix_precision fp16"
)
STUDY = "gpt2_pretrain.py --model_name_or_path gpt2-medium --from_scratch --global_batch_size 480 --micro_batch_size 12"
LLAMA = "gpt2_pretrain.py --model_name_or_path meta-llama/Llama-2-7b-hf --block_size 4096 --micro_batch_size 1"
# The command, the flags that tell its lines apart, the GPUs, and the MB that users saw with another trainer.
LINES = (
    (RETRIEVER, "--batch_size 4096 --chunk_sizes 256", 4, 29_922),
    (RETRIEVER, "--batch_size 64 --chunk_sizes 16", 4, 11_818),
    (RETRIEVER, "--batch_size 128 --chunk_sizes 64", 2, 15_742),
    (RETRIEVER, "--batch_size 256 --chunk_sizes 64", 1, 9 * 1024),
    (RETRIEVER, "--batch_size 256 --chunk_sizes 128", 1, 18 * 1024),
    (RETRIEVER, "--batch_size 256 --chunk_sizes -1", 1, 38_012),
    (T5, "--strategy ddp", 4, None),
    (T5, "--strategy fsdp", 4, None),
    (PIXELS, "--stage 1", 16, None),
    (STUDY, "--dropout_mode none", 4, None),
    (STUDY, "--dropout_mode random", 4, None),
    (STUDY, "--dropout_mode agd", 4, None),
    (LLAMA, "--strategy fsdp --gradient_checkpointing", 8, None),
)


def main() -> None:
    print(header("Estimated MB on one GPU", "GPUs", *map(str.capitalize, KINDS), "Peak", "Of what users saw"))
    for command, variant, ranks, seen in LINES:
        script, *flags = f"{command} {variant}".split()
        blocks = estimate(script, flags + sys.argv[1:], ranks)
        sizes = (f"{size / MB:,.0f}" for size in (*by_kind(blocks), blocks.total()))
        ratio = f"{blocks.total() / MB / seen:.2f} of {seen:,}" if seen else ""
        print(row(f"`{script} {variant}`", str(ranks), *sizes, ratio), flush=True)


if __name__ == "__main__":
    main()
