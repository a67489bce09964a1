"""Run a trainer's real `main` for two steps, on full-length stand-in data, with no weights and no files kept.

It takes two, since DDP holds a second gradient during the first, and an optimiser has its state only in the second.
"""

import contextlib
import importlib
import io
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

import numpy as np

import common
import grad_cache
from bench import stand_ins
from trainer_io import host_weights
from trainer_io.models import Source

# Flags for each trainer, which outvote the command's: they concern the launch, or files that need not be here.
OVERRIDES = {
    "grad_cache": "",
    "gpt2_pretrain": "--lambada_data=",
    "t5_span": "--gpus 1 --show_training_ex 0 --monitor avg_train_loss",
    "latent_gpt2": "--num_node 1 --num_gpu_per_node 1 --font_file= --best_save_freq 0",
}
SHARED_OVERRIDES = "--resume false --compile false --max_steps 3 --encoding utf-8"


class Done(Exception):
    """Ends `main`."""


def full_batch(_: Any, step: int, cfg: Any) -> grad_cache.Batch:
    """Distinct texts at full length, some a token short, since padding costs a mask. Negatives are only as given."""
    queries = cfg.global_batch_size
    passages = queries * (1 + (cfg.num_negatives if "num_negatives" in cfg.given else 0))

    def texts(count: int, length: int) -> list[np.ndarray]:
        return [np.full(length - index % 2, 3) for index in range(count)]

    targets = list(range(queries))
    positives = [{target} for target in targets]
    return grad_cache.Batch(texts(queries, cfg.q_len), texts(passages, cfg.d_len), positives, targets)


def write_data(trainer: str, cfg: Any, scratch: Path) -> Path:
    """A batch that is larger than the data repeats it."""
    if trainer == "grad_cache":
        rows = [{"query": "a query", "positive": "a passage"}]  # `full_batch` takes their place
    elif trainer == "t5_span":  # supervised rows, which can be longer than a corrupted window, and need a mask
        sources = ("w0 " * max(1, cfg.source_max_token_len - 1 - index) for index in range(cfg.global_batch_size))
        rows = [{"source": source, "target": "w1 " * cfg.target_max_token_len} for source in sources]
    else:
        rows = [{"text": "w0 w1 w2 " * 5000}]
    (scratch / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return scratch / "rows.jsonl"


def two_steps(script: str, flags: list[str], world: common.World, watch: Callable[[list[Any]], None]) -> None:
    """`watch` gets the optimisers before the first step, and after each."""
    trainer = importlib.import_module(Path(script).stem)
    parse_flags, load_model, micro_batches = common.parse_flags, Source.load_model, common.micro_batches
    optimizers: list[Any] = []

    def parse(*arguments: Any, **options: Any) -> Any:
        cfg = parse_flags(*arguments, **options)
        model = cfg.model_name_or_path or "gpt2"  # gpt2_pretrain.py fills in its default later
        cfg.model_name_or_path = stand_ins.known_model(model, scratch)
        cfg.train_data, cfg.valid_data, cfg.fields = [str(write_data(trainer.__name__, cfg, scratch))], [], []
        cfg.cache_dir = cfg.output_dir = str(scratch)
        return cfg

    def load(source: Source, *arguments: Any, **options: Any) -> Any:
        source.cfg.from_scratch = True
        with world.device:
            return load_model(source, *arguments, **options)

    def join(precision: str, *_: Any, **__: Any) -> common.World:
        return world._replace(dtype=common.pick_dtype(precision, world.device))

    def attach(model: Any, theirs: list[Any], scaler: Any) -> None:
        optimizers.extend(theirs)
        watch(optimizers)

    def after_step(step: int, **_: Any) -> None:
        watch(optimizers)
        if step == 2:
            raise Done

    of_common: dict[str, Any] = {
        "parse_flags": parse,
        "join_ranks": join,
        "micro_batches": lambda *arguments: micro_batches(*arguments)[-2:],  # a third would repeat the second
        "StopFlag": lambda: Mock(on_any_rank=lambda _: False),
    }
    of_trainer: dict[str, Any] = {
        "Checkpoints": lambda *_, **__: Mock(step=0, progress={}, attach=attach),
        "Exports": lambda *_: Mock(is_best=lambda _: False),
        "Log": lambda *_: Mock(train=after_step),
    }
    overrides = f"{SHARED_OVERRIDES} {OVERRIDES[trainer.__name__]}".split()
    with (
        tempfile.TemporaryDirectory() as name,
        patch.multiple(common, **of_common),
        patch.multiple(trainer, **of_trainer),
        patch.object(Source, "load_model", load),
        patch.multiple(host_weights, kept_in_files=contextlib.nullcontext, fill_shards=lambda *_: None),
        patch.object(grad_cache, "training_batch", full_batch),
        patch.object(sys, "argv", [script, *flags, *overrides]),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(Done),
    ):
        scratch = Path(name)
        trainer.main()
