"""Check gpu_memory.py on a CPU: its estimate for each trainer, beside the peak that torch's allocator reports."""

import itertools
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
import common
from bench.memory import meta_gpu
from bench.memory.estimate import MB, estimate
from bench.memory.two_steps import two_steps
from bench.tables import header, row
from trainer_io import kernels

TOLERANCE = 0.1
# Narrow models, with their vocabularies shrunk to match. A CPU caps the retriever's chunks at 2,048 tokens.
PIXELS = "--config_overrides n_embd=128,n_head=2,n_layer=4 --batch_size 4 --sub_size 2"
COMMANDS = {
    "grad_cache.py": "--dropout 0 --batch_size 16 --chunk_sizes 8"
    " --config_overrides hidden_size=96,intermediate_size=384,num_hidden_layers=4,vocab_size=4096",
    "gpt2_pretrain.py": "--block_size 256 --dropout_mode agd --global_batch_size 4 --micro_batch_size 2"
    " --config_overrides n_embd=128,n_head=2,n_layer=8,vocab_size=4096",
    "t5_span.py": "--model_name google/mt5-large --source_max_token_len 256 --target_max_token_len 128"
    " --config_overrides d_model=128,d_ff=352,num_heads=2,num_layers=4,num_decoder_layers=4,vocab_size=4096"
    " --global_batch_size 8 --micro_batch_size 4",
    "latent_gpt2.py --head plain": f"{PIXELS} --optim AdamW",
    "latent_gpt2.py --head columns": f"{PIXELS} --optim muon",
}


def cpu_attention(query: Tensor, key: Tensor, value: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """A CPU's fused kernel takes no dropout, and gives a bias no gradient."""
    mask, dropout, *_ = *arguments, None, None
    is_plain = dropout or (mask is not None and mask.requires_grad)
    kernel = meta_gpu.aten.scaled_dot_product_attention.default.decompose if is_plain else meta_gpu.attention
    return kernel(query, key, value, *arguments, **options)


def estimated(script: str, flags: list[str]) -> int:
    """With only those kernels fused that a CPU fuses, and its size for a tile of logits."""
    with (
        patch.dict(meta_gpu.FUSED, scaled_dot_product_attention=cpu_attention, clear=True),
        patch.dict(common.TILE_LOGITS, cuda=common.TILE_LOGITS["cpu"]),
        patch.dict(common.SLICE_LOGITS, cuda=common.SLICE_LOGITS["cpu"]),
    ):
        return estimate(script, flags, ranks=1).total()


def note_the_time(_: Any) -> None:
    with torch.profiler.record_function("between steps"):
        pass


def allocated(script: str, flags: list[str]) -> int:
    """The peak of the same two steps on real tensors. Start-up does not count: it also draws and loads on the host."""
    world, pick = common.World(0, 1, torch.device("cpu"), torch.float32), kernels.pick_attention
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with (
            # In bf16 a CPU would otherwise be given eager attention, which no GPU runs.
            patch.object(kernels, "pick_attention", lambda config, _, *others: pick(config, world, *others)),
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile,
        ):
            two_steps(script, flags, world, note_the_time)
    finally:
        dist.destroy_process_group()
    events: Any = profile.profiler.kineto_results.events()  # type: ignore[union-attr]
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    start = min(event.start_ns() for event in events if event.name() == "between steps")
    totals = itertools.accumulate(size for _, size in changes)
    return max(total for (time, _), total in zip(changes, totals, strict=True) if time >= start)


def main() -> None:
    print(header("Trainer", "Precision", "Estimated MB", "Allocated MB", "Error"))
    errors = []
    for command, precision in itertools.product(COMMANDS, ("fp32", "bf16")):
        script, *flags = f"{command} {COMMANDS[command]} --precision {precision}".split()
        guess, truth = estimated(script, flags), allocated(script, flags)
        errors.append(guess / truth - 1)
        print(row(command, precision, f"{guess / MB:,.1f}", f"{truth / MB:,.1f}", f"{errors[-1]:+.1%}"), flush=True)
    sys.exit(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    main()
