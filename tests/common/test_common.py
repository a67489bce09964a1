import json
import math
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from launcher import ROOT, Ranks
from tiny import Job
from transformers import AutoModel, GPT2Config

import common


@pytest.mark.parametrize("seed", range(20))
def test_every_epoch_holds_every_example_once(seed):
    rng = random.Random(seed)
    examples, size = rng.randint(5, 40), rng.randint(1, 60)
    steps = [common.global_batch(seed, step, size, examples) for step in range(1, math.ceil(3 * examples / size) + 1)]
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


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("spread", [0.3, 10])
def test_the_tiled_loss_on_logits_far_from_zero(dtype, error, spread, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setitem(common.LOGITS_AT_ONCE, "cpu", 1000)
    hidden, head = torch.randn(50, 16), torch.randn(70, 16) * spread
    hidden[:, 0], head[:, 0] = 10, -10  # as in GPT-2
    inputs, targets, weights = (
        (hidden.requires_grad_(), head.requires_grad_()),
        torch.randint(70, (50,)),
        torch.rand(50),
    )
    losses = F.cross_entropy(hidden @ head.T, targets, reduction="none")
    expected, got = losses @ weights, common.HeadLoss.apply(hidden, head, targets, weights, dtype)
    assert got.item() == pytest.approx(expected.item(), rel=error / 10)
    for ours, theirs in zip(
        torch.autograd.grad(3 * got, inputs), torch.autograd.grad(3 * expected, inputs), strict=True
    ):
        assert (ours - theirs).norm() < 2 * error * theirs.norm()
    scores = common.head_scores(hidden.detach(), head, targets, dtype)
    assert (scores[0] - losses).norm() < error * losses.norm()
    assert (scores[1] == (hidden @ head.T).argmax(1)).float().mean() >= (1 if dtype == torch.float32 else 0.95)
    likeliest = (hidden @ head.T).argmax(1)
    answers = torch.cat([likeliest[:25], (likeliest[25:] + 1) % 70])  # 25 hits, then 25 misses
    hits = common.head_scores(hidden.detach(), head, answers, dtype)[1] == answers
    assert hits[:25].sum() >= (25 if dtype == torch.float32 else 23) and not hits[25:].any()


def test_half_precision_files_give_fp32_weights(assets, tmp_path):
    AutoModel.from_pretrained(assets / "bert", dtype=torch.bfloat16).save_pretrained(tmp_path)
    for from_scratch in (False, True):
        cfg = common.Flags(str(tmp_path), from_scratch)
        assert common.load_model(cfg, AutoModel, common.load_config(cfg)).dtype == torch.float32


def test_precision_asks_the_hardware(monkeypatch, capsys):
    cpu = torch.device("cpu")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "avx512_bf16": False}, raising=False)
    assert [common.pick_dtype(name, cpu) for name in ("auto", "fp16", "bf16")] == [torch.float32] * 2 + [torch.bfloat16]
    assert capsys.readouterr().out.count("notice") == 2
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    assert common.pick_dtype("auto", cpu) == torch.bfloat16


def test_config_overrides(assets, refusal):
    config = common.load_config(
        common.Flags(str(assets / "gpt2"), config_overrides="n_inner=7, scale_attn_weights=False")
    )
    assert (config.n_inner, config.scale_attn_weights) == (7, False)
    assert "n_layers" in refusal(common.load_config, common.Flags(str(assets / "gpt2"), config_overrides="n_layers=1"))


def test_flags_without_effect_and_an_oversized_batch_are_announced(assets, tmp_path):
    out = (
        Job("t5", assets, valid=False)
        .run(tmp_path, "--valid_batch_size 3 --beta1 0.5 --global_batch_size 99 --max_steps 1")
        .out
    )
    assert "no effect in this run: --valid_batch_size, --beta1\n" in out and "larger than the data set" in out


def test_the_built_in_sample_has_its_own_validation_split(job, tmp_path):
    del job.flags[2:4], job.flags[4:6]
    assert "--train_data" not in job.flags and "--valid_data" not in job.flags
    flags = "--max_unk_share 1" if job.name == "t5" else ""
    out = job.run(tmp_path, f"--max_steps 0 --max_valid_samples 8 {flags}").out
    assert "built-in sample" in out and "valid_loss" in out


def test_the_speed_leaves_out_evaluations(world, tmp_path, monkeypatch):
    clock = types.SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(common, "time", clock)
    log = common.Log(common.Flags(output_dir=str(tmp_path), global_batch_size=6, log_steps=3), world, 0, 4)
    for step in range(1, 5):
        clock.now += 2
        log.train(step, loss=1.0)
        clock.now += 100
        log.evaluation(step, {"valid_loss": 1.0})
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [row["samples_per_s"] for row in rows if "loss" in row] == [3, 3]


def test_a_fault_that_only_a_later_rank_meets_is_reported(tmp_path):
    (tmp_path / "job.py").write_text("import common\ncommon.fail('only\\nhere')")
    Ranks(tmp_path / "job.py", [], env={"LOCAL_RANK": "1"}).refuses("error: only here")


def test_a_trained_gpt2_keeps_its_large_attention_scores_in_bf16(world):
    config = GPT2Config(vocab_size=50, n_layer=1, n_embd=16, n_head=1, initializer_range=0.4)
    common.pick_attention(common.Flags(from_scratch=False), config, world._replace(dtype=torch.bfloat16), length=32)
    torch.manual_seed(0)
    model, tokens = AutoModel.from_config(config).eval().requires_grad_(False), torch.randint(50, (4, 32))
    projection = model.h[0].attn.c_attn
    projection.weight[:, [0, 16]] = 0
    expected = model(tokens).last_hidden_state
    projection.bias[[0, 16]] = 32  # a query's and a key's first feature: 256 on every score, which softmax ignores
    with torch.autocast("cpu", torch.bfloat16):
        assert (model(tokens).last_hidden_state - expected).norm() < 0.03 * expected.norm()


def test_a_program_that_calls_main_gets_its_process_back(job, tmp_path):
    """After a refusal it can call again. The collector skips its objects during the run, and only then."""
    argv = list(map(str, job.argv(tmp_path / "run", "--max_steps 1")))
    (tmp_path / "caller.py").write_text(f"""
import gc, signal, sys, weakref
sys.path.insert(0, {str(ROOT)!r})
import common, {job.script.removesuffix(".py")} as trainer
signal.signal(signal.SIGUSR1, lambda *_: None)
handlers = lambda: [signal.getsignal(number) for number in signal.valid_signals()]
before, mine, seen = handlers(), common.Flags(), []
mine.itself = mine
common.seed_step = lambda *_: seen.append(any(thing is mine for thing in gc.get_objects()))
sys.argv[1:] = {argv!r}
trainer.main()
try:
    trainer.main()  # the folder holds a run
except SystemExit:
    print("refused; joined:", common.dist.is_initialized())
sys.argv += ["--output_dir", __file__ + ".again"]
trainer.main()
mine = weakref.ref(mine)
gc.collect()
print(seen, mine(), handlers() == before)
""")
    out = Ranks("caller.py", [], root=tmp_path).succeeds().out
    assert "refused; joined: True" in out and out.endswith("[False, False] None True\n"), out


def test_the_order_is_the_released_one_in_four_bytes():
    order = common.epoch_order(3, 2, 100_003)
    assert order.itemsize == 4 and np.array_equal(order, np.random.default_rng([3, 2]).permutation(100_003))


def test_slow_preparation_shows_progress(tmp_path, capsys, monkeypatch):
    clock = iter(range(0, 10**6, 4))
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock))
    (tmp_path / "a").touch()
    common.Cache(common.Flags(cache_dir=str(tmp_path)), [tmp_path / "a"], "", np.uint8, np.zeros((20, 1000)))
    assert "prepared | 20.0k" in capsys.readouterr().out
