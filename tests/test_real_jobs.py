"""Token files read in place, a cap on validation, the adversary's edge, T5's answers and optimiser, and writing."""

import hashlib
import resource

import numpy as np
import pytest
import tiny
import torch
from launcher import Ranks, checkpoint, metrics
from test_commands import torchrun_arguments
from test_gpt2_pretrain import shard, windows_of
from tiny import Job
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import common
import gpt2_pretrain
import t5_span


def test_the_order_is_the_released_one_in_four_bytes():
    order = common.epoch_order(3, 2, 100_003)
    assert order.itemsize == 4 and np.array_equal(order, np.random.default_rng([3, 2]).permutation(100_003))


def test_windows_run_over_the_edges_of_more_shards_than_may_be_open(assets, tmp_path, monkeypatch):
    rng, tokenizer, stream = np.random.default_rng(0), AutoTokenizer.from_pretrained(assets / "gpt2"), []
    (folder := tmp_path / "shards").mkdir()
    for number in range(600):
        ids = rng.integers(4, 300, 100_000 if number == 7 else rng.integers(1, 9)).tolist()
        content = [np.array(ids, "<u2").tobytes(), shard(ids), shard(ids, 20240801, "<u4")][number % 3]
        if number % 100 == 50:
            (folder / f"{number:03d}.txt").write_text(f"the cat {number}")
            ids = [*tokenizer.encode(f"the cat {number}"), tokenizer.eos_token_id]
        else:
            (folder / f"{number:03d}.bin").write_bytes(content)
        stream += ids
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        windows = windows_of(folder, tokenizer, size=20)
        assert windows.load(range(len(windows)), torch.device("cpu")).equal(torch.tensor(stream).unfold(0, 21, 20))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert windows.digest == hashlib.sha256(np.array(stream, "<u2").tobytes()).hexdigest()[:16]  # as released
    assert sum(path.stat().st_size for path in tmp_path.glob("cache/*/*")) < 25_000
    monkeypatch.setattr(gpt2_pretrain, "_token_file", None)  # a second start opens no shard
    assert windows_of(folder, tokenizer, size=20).digest == windows.digest


def test_slow_preparation_shows_progress(tmp_path, capsys, monkeypatch):
    clock = iter(range(0, 10**6, 4))
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock))
    (tmp_path / "a").touch()
    common.Cache(common.Flags(cache_dir=str(tmp_path)), [tmp_path / "a"], "", np.uint8, np.zeros((20, 1000)))
    assert "prepared | 20.0k" in capsys.readouterr().out


def test_a_cap_on_validation_takes_the_same_examples_and_judges_anew(job, tmp_path):
    flags = "--max_steps 1 --lr 0 --resume --max_valid_samples"
    job.run(tmp_path / "1", flags, 3)
    job.run(tmp_path / "2", flags, 3, ranks=2)
    assert "start anew" in job.run(tmp_path / "1", flags, 0, "--max_steps", 2).out
    (first, second, uncapped), (other, _) = (
        [r["valid_loss"] for r in metrics(tmp_path / n, "valid_loss")] for n in "12"
    )
    assert first == second == pytest.approx(other, rel=1e-5) and first != pytest.approx(uncapped, rel=1e-5)


def test_the_adversarys_edge_starts_at_zero_grows_and_alters_nothing(assets, tmp_path):
    job = Job("gpt2", assets)
    (text := tmp_path / "a.txt").write_text("the red cat sees a small dog near the river " * 30)
    data = ["--train_data", text, "--valid_data", text]
    job.run(tmp_path / "base", "--dropout_mode none --max_steps 40 --lr 1e-2", *data)
    flags = "--dropout_mode agd --from_scratch false --lr 0 --gen_lr 1e-2 --max_steps 30 --model_name_or_path"
    for name, more in (("bold", [0, "--eval_steps", 10]), ("quiet", [0]), ("timid", [1000])):
        job.run(tmp_path / name, flags, tmp_path / "base/final", *data, "--gen_entropy", *more)
    (first, *_, bold), (_, timid) = (
        [r["adversary_edge"] for r in metrics(tmp_path / n, "valid_loss")] for n in ("bold", "timid")
    )
    assert first == 0 and bold > 0.01 and bold > 5 * abs(timid)
    assert metrics(tmp_path / "bold") == metrics(tmp_path / "quiet")


def test_exact_match_is_greedy_decodings_and_the_two_losses_stand_apart(assets, tmp_path):
    rows = [
        {"source": f"the {word}", "target": " ".join([word] * (1 + n % 3))} for n, word in enumerate(tiny.WORDS[:9])
    ]
    train = tiny.write_rows(tmp_path / "train.jsonl", rows[:5])
    valid = tiny.write_rows(tmp_path / "valid.jsonl", [*rows, {"text": "a cat sees a dog"}])
    job, flags = Job("t5", assets), "--max_steps 80 --lr 3e-2 --dropout 0 --monitor exact_match --micro_batch_size 7"
    job.run(tmp_path, flags, "--train_data", train, "--valid_data", valid, ranks=2)
    model, tokenizer = (
        AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "best"),
        AutoTokenizer.from_pretrained(job.model),
    )
    matches, loss, count = [], 0, 0
    for row in rows:
        source, target = (tokenizer(row[name], return_tensors="pt").input_ids for name in ("source", "target"))
        matches.append(model.generate(source, max_new_tokens=8)[:, 1:].equal(target))
        loss += model(source, labels=target).loss.item() * target.numel()
        count += target.numel()
    scores = metrics(tmp_path, "exact_match")[-1]
    assert 0 < scores["exact_match"] == np.mean(matches) < 1
    assert scores["supervised_loss"] == pytest.approx(loss / count, rel=1e-4)
    assert (scores["valid_loss"] - scores["span_loss"]) * (scores["valid_loss"] - scores["supervised_loss"]) < 0
    written = Ranks("run/write.py", ["--model_name_or_path", tmp_path / "best", "--prompt", rows[1]["source"]])
    assert written.succeeds().out.strip() == rows[1]["target"]


def test_the_scaled_adamw_follows_its_formula():
    torch.manual_seed(0)
    tensors = [torch.nn.Parameter(torch.randn(4, 5) * size) for size in (3, 0.1, 1e-5)]
    optimizer = t5_span._build_optimizer(tensors, t5_span.Config(optimizer="adamw_rms"))
    expected, means, squares = [t.detach().clone() for t in tensors], [0] * 3, [0] * 3
    for step in (1, 2, 3):
        for index, (tensor, group) in enumerate(zip(tensors, optimizer.param_groups, strict=True)):
            tensor.grad, group["lr"] = torch.randn(4, 5), 0.02
            means[index] = 0.9 * means[index] + 0.1 * tensor.grad
            squares[index] = 0.95 * squares[index] + 0.05 * tensor.grad**2
            update = means[index] / (1 - 0.9**step) / (squares[index] / (1 - 0.95**step)).sqrt()
            expected[index] -= 0.02 * max(1e-3, expected[index].square().mean().sqrt()) * update
        t5_span._scale_rates_by_rms(optimizer)
        optimizer.step()
    torch.testing.assert_close([t.detach() for t in tensors], expected, rtol=1e-4, atol=1e-9)


def test_the_from_scratch_recipe_gives_the_same_weights_sharded(assets, tmp_path):
    job = Job("t5", assets, valid=False)
    _, argv = torchrun_arguments(["run/t5_from_scratch.sh"], tmp_path, {})
    job.flags = argv + job.flags
    for strategy, ranks in (("ddp", 1), ("fsdp", 3)):
        job.run(tmp_path / strategy, f"--strategy {strategy} --max_steps 3 --warmup 0 --lr 2e-2", ranks=ranks)
    torch.testing.assert_close(*(checkpoint(tmp_path / name)["model"] for name in ("ddp", "fsdp")), rtol=0, atol=1e-3)
    assert [row["lr"] for row in metrics(tmp_path / "fsdp")] == pytest.approx([2e-2, (2e-2 + 1e-5) / 2, 1e-5])


def test_a_gpt2_continues_a_prompt(assets):
    model, tokenizer = (kind.from_pretrained(assets / "gpt2") for kind in (AutoModelForCausalLM, AutoTokenizer))
    ids = tokenizer.encode("the cat")
    for _ in range(5):
        ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
    flags = ["--model_name_or_path", assets / "gpt2", "--max_new_tokens", 5, "--prompt"]
    assert Ranks("run/write.py", [*flags, "the cat"]).succeeds().out == tokenizer.decode(ids) + "\n"
    Ranks("run/write.py", [*flags, "cat " * 2000]).refuses("--prompt", "shorten")
