"""The memory of run/grad_cache.sh's one-GPU lines, on bert-base's shape, with every text at its full length."""

import json
import sys
import tempfile
from pathlib import Path

from transformers import BertConfig

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from bench import stand_ins
from bench.memory.estimate import MB, estimate
from bench.speed import timing
from bench.tables import header, row

BATCH = 8 if stand_ins.TINY else 256
TO_BEAT = {64: "about 9,000", 128: "about 18,000", -1: "38,012"}  # by --chunk_sizes


def main() -> None:
    print(f"grad_cache.py on bert-base's shape, {BATCH} pairs of 128 and 256 tokens. {timing.setting()}\n")
    columns = ("Peak MB", "Estimated MB of tensors", "Seconds a step", "MB that users saw with another trainer")
    print(header("--chunk_sizes", *columns))
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        pairs = zip(stand_ins.texts(BATCH, 600, 0), stand_ins.texts(BATCH, 1200, 1), strict=True)
        (scratch / "pairs.jsonl").write_text("".join(json.dumps({"query": q, "positive": p}) + "\n" for q, p in pairs))
        shared = {
            "model_name_or_path": stand_ins.model_folder(scratch / "bert", stand_ins.sized(BertConfig())),
            "from_scratch": True,
            "train_data": scratch / "pairs.jsonl",
            "cache_dir": scratch,
            "q_len": 128,
            "d_len": 256,
            "batch_size": BATCH,
        }
        all_ran = True
        for chunk, to_beat in TO_BEAT.items():
            flags = shared | {"chunk_sizes": chunk, "output_dir": scratch / f"run{chunk}"}
            variant = timing.Variant("grad_cache.py", timing.ours, ("grad_cache", flags))
            (result,) = timing.measure([variant], rounds=1, steps=2)
            guess = estimate("grad_cache.py", timing.command_line(flags), ranks=1).total() / MB
            peak = f"FAILED: {result.error}" if result.error else f"{result.peak_mb:,.0f}"
            seconds = "" if result.error else f"{result.seconds[0]:.3f}"
            print(row(str(chunk), peak, f"{guess:,.0f}", seconds, to_beat), flush=True)
            all_ran &= not result.error
    sys.exit(0 if all_ran else 1)


if __name__ == "__main__":
    main()
