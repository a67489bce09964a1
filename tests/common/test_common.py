import io
import math
import random
import sys

import numpy as np
import pytest
import torch
from launcher import Ranks

import common


@pytest.mark.parametrize("seed", range(20))
def test_every_epoch_holds_every_example_once(seed):
    rng = random.Random(seed)
    examples, size = rng.randint(5, 40), rng.randint(1, 60)
    cfg = common.Flags(seed=seed, global_batch_size=size)
    steps = [common.global_batch(cfg, step, [examples]) for step in range(1, math.ceil(3 * examples / size) + 1)]
    assert {len(batch) for batch in steps} == {size}
    epochs = [[index for batch in steps for e, index in batch if e == epoch] for epoch in range(3)]
    assert all(sorted(epoch) == list(range(examples)) for epoch in epochs) and len(set(map(tuple, epochs))) > 1


@pytest.mark.parametrize("seed", range(20))
def test_ranks_run_equally_many_passes_and_count_each_row_once(seed):
    rng = random.Random(seed)
    rows, size, ranks = range(rng.randint(1, 30)), rng.randint(1, 5), rng.randint(1, 7)
    worlds = (common.World(rank, ranks, torch.device("cpu"), torch.float32) for rank in range(ranks))
    shares = [common.micro_batches(rows, size, world) for world in worlds]
    assert len({len(share) for share in shares}) == 1
    counted = [row for share in shares for part in share for row, weight in zip(*part, strict=True) if weight]
    assert sorted(counted) == list(rows)


@pytest.mark.parametrize(
    ("warmup", "rates"),
    [(0, [9, 7, 3, 1]), (0.5, [4.5, 9, 9, 1]), (1, [9, 9, 5, 1]), (4, [2.25, 4.5, 6.75, 9]), (9, [1, 2, 3, 4])],
)
def test_learning_rate(warmup, rates):
    assert [common.learning_rate(step, 4, warmup, 9, 1) for step in (1, 2, 3, 4)] == pytest.approx(rates)


def test_precision_asks_the_hardware(monkeypatch, capsys):
    cpu = torch.device("cpu")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "avx512_bf16": False}, raising=False)
    assert [common.pick_dtype(name, cpu) for name in ("auto", "fp16", "bf16")] == [torch.float32] * 2 + [torch.bfloat16]
    assert capsys.readouterr().out.count("notice") == 2
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    assert common.pick_dtype("auto", cpu) == torch.bfloat16


def test_a_fault_that_only_a_later_rank_meets_is_reported(tmp_path):
    (tmp_path / "job.py").write_text("import common\ncommon.fail('only\\nhere')")
    sooner = "import threading\nthreading.Timer = lambda _, call, timer=threading.Timer: timer(0.5, call)"
    Ranks(tmp_path / "job.py", [], env={"LOCAL_RANK": "1"}, prelude=sooner).refuses("error: only here")


def test_the_order_is_the_released_one_in_four_bytes():
    order = common._orders(3, 0, 100_003)(2)
    assert order.itemsize == 4 and np.array_equal(order, np.random.default_rng([3, 2]).permutation(100_003))


def test_a_terminal_gets_no_control_character_and_none_that_it_cannot_encode(monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    common.say("café \x1b[2J \ud83d")
    assert terminal.buffer.getvalue() == rb"caf\xe9 \x1b[2J \ud83d" + b"\n"


@pytest.mark.parametrize("one_source", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_a_mixture_keeps_its_proportions_and_each_source_its_own_epochs(seed, one_source):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 30) for _ in range(rng.randint(2, 5))]
    weights = [9.0, *(rng.choice([0, 1, 0.3, 2.5]) for _ in sizes[1:])]
    cfg = common.Flags(seed=seed, global_batch_size=rng.randint(1, 9), train_weights=weights)
    steps = [common.global_batch(cfg, step, sizes, one_source) for step in range(1, 301)]
    assert {len(batch) for batch in steps} == {cfg.global_batch_size}
    assert common.global_batch(cfg, 7, sizes, one_source) == steps[6]
    sources = np.repeat(range(len(sizes)), sizes)  # of each example
    assert not one_source or all(len({sources[index] for _, index in batch}) == 1 for batch in steps)
    for source, weight in enumerate(weights):
        drawn = [pair for batch in steps for pair in batch if sources[pair[1]] == source]
        assert len(drawn) / (300 * cfg.global_batch_size) == pytest.approx(weight / sum(weights), abs=0.005)
        assert len(set(drawn)) == len(drawn)
        assert [epoch for epoch, _ in drawn] == [number // sizes[source] for number in range(len(drawn))]
